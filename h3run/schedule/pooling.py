"""The two ways to turn spans of frames into one key state for each slot."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.keys import NO_KEYS, KeyState
from h3run.schedule.plan import Loss, Source
from h3run.schedule.presses import Rollover
from h3run.schedule.snap import MAX_SHIFT_FRAMES, CrowdedChanges, place_changes
from h3run.schedule.spans import Span

_PLACES_NAMED = 12


@dataclass(slots=True)
class Pooled:
    keys: KeyState
    source: Source
    losses: set[Loss] = field(default_factory=set)
    shift_frames: int | None = None
    rollover_seconds: float | None = None


def spans_by_slot(spans: Iterable[Span], slot_starts: Sequence[int]) -> list[list[Span]]:
    touching: list[list[Span]] = [[] for _ in slot_starts[1:]]
    for span in spans:
        for slot in range(bisect_right(slot_starts, span.start) - 1, bisect_right(slot_starts, span.end - 1)):
            touching[slot].append(span)
    return touching


def pool_max(spans: Sequence[Span], slot_starts: Sequence[int]) -> list[Pooled]:
    """Upstream's rule: a key is down in a slot if it is down in any of its frames."""
    slots = []
    for inside in spans_by_slot(spans, slot_starts):
        states = {span.keys for span in inside}
        pooled = Pooled(NO_KEYS.union(*states), _source(inside))
        if len(states) > 1:
            pooled.losses.add("duration")
        if len(states - {NO_KEYS}) > 1:
            pooled.losses.add("order")
        slots.append(pooled)
    return slots


def pool_snap(
    spans: Sequence[Span], rollovers: Sequence[Rollover], slot_starts: Sequence[int], video_frames: int
) -> list[Pooled]:
    """Give every state, in order, at least one slot that starts inside the video."""
    states = [list(equal) for _, equal in groupby(spans, key=lambda span: span.keys)]
    changes = [state[0].start for state in states[1:]]
    try:
        placed = place_changes(changes, [frame for frame in slot_starts[1:-1] if frame < video_frames])
    except CrowdedChanges as crowd:
        raise InputError(_crowding([state[0] for state in states[crowd.first + 1 : crowd.last + 2]])) from None
    first_slots = [0, *(boundary + 1 for boundary in placed)]

    touching = spans_by_slot(spans, slot_starts)
    slots: list[Pooled] = []
    for state, (first, end) in zip(states, pairwise([*first_slots, len(touching)]), strict=True):
        keys = state[0].keys
        for slot in range(first, end):
            closest = state[0] if slot_starts[slot] <= state[0].start else state[-1]
            slots.append(Pooled(keys, _source([span for span in touching[slot] if span.keys == keys] or [closest])))
        if shift := slot_starts[first] - state[0].start:
            slots[first].losses.add("shift")
            slots[first].shift_frames = shift

    slot_of_change = dict(zip(changes, first_slots[1:], strict=True))
    for rollover in rollovers:
        frame = min(grid.frame_from(rollover.moved_to), video_frames - 1)
        pooled = slots[slot_of_change.get(frame, bisect_right(slot_starts, frame) - 1)]
        pooled.losses.add("rollover")
        pooled.rollover_seconds = round(rollover.moved_to - rollover.asked, 3)
    return slots


def _source(spans: Sequence[Span]) -> Source:
    sources = {span.source for span in spans}
    return "input" if "input" in sources else "held" if "held" in sources else "gap"


def _crowding(spans: Sequence[Span]) -> str:
    places = list(dict.fromkeys(span.place for span in spans if span.place))
    named = ", ".join(places[:_PLACES_NAMED]) + (" and more" if len(places) > _PLACES_NAMED else "")
    return (
        f"{named}: the keys change {len(spans)} times between {spans[0].start / grid.FPS:.2f} s and "
        f"{spans[-1].start / grid.FPS:.2f} s, too often for each state to get a slot within {MAX_SHIFT_FRAMES} frames "
        'of its time. Spread them out, or set "pooling": "max", which merges the states in a slot'
    )
