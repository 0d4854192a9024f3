"""The two ways to turn spans of frames into one key state for each slot."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from h3run.schedule import grid
from h3run.schedule.keys import NO_KEYS, KeyState
from h3run.schedule.plan import Loss, Source
from h3run.schedule.presses import Rollover
from h3run.schedule.snap import MAX_SHIFT_FRAMES, Change, place_changes
from h3run.schedule.snap_overflow import Placed, place_crowd
from h3run.schedule.spans import Span


@dataclass(slots=True)
class Pooled:
    keys: KeyState
    source: Source
    losses: set[Loss] = field(default_factory=set)
    shift_frames: int | None = None
    rollover_seconds: float | None = None
    dropped: list[KeyState] = field(default_factory=list)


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
    """Give every state, in order, at least one slot that starts inside the video, wherever there is room for that."""
    states = [list(equal) for _, equal in groupby(spans, key=lambda span: span.keys)]
    boundaries = [*(frame for frame in slot_starts[1:-1] if frame < video_frames), video_frames]
    placed = [Placed(-1, states[0])]
    for group in _groups(states[1:]):
        if alone := place_changes([Change(state[0].start, state[0].keys) for state in group], boundaries):
            placed += map(Placed, alone, group)
        else:
            placed += place_crowd(placed[-1].spans[0].keys, [state[0] for state in group], boundaries)
    past_the_end = placed.pop().dropped if placed[-1].boundary == len(boundaries) - 1 else []
    first_slots = [change.boundary + 1 for change in placed]

    touching = spans_by_slot(spans, slot_starts)
    slots: list[Pooled] = []
    for change, (first, end) in zip(placed, pairwise([*first_slots, len(touching)]), strict=True):
        state, keys = change.spans, change.spans[0].keys
        for slot in range(first, end):
            closest = state[0] if slot_starts[slot] <= state[0].start else state[-1]
            slots.append(Pooled(keys, _source([span for span in touching[slot] if span.keys == keys] or [closest])))
        if (shift := slot_starts[first] - state[0].start) and keys != slots[first - 1].keys:
            slots[first].losses.add("shift")
            slots[first].shift_frames = shift
        slots[first].dropped += change.dropped
    slots[len(boundaries) - 1].dropped += past_the_end

    slot_of_change = {change.spans[0].start: change.boundary + 1 for change in placed[1:]}
    for rollover in rollovers:
        frame = min(max(grid.frame_from(rollover.moved_to), 0), video_frames - 1)
        pooled = slots[slot_of_change.get(frame, bisect_right(slot_starts, frame) - 1)]
        pooled.losses.add("rollover")
        pooled.rollover_seconds = round(rollover.moved_to - rollover.asked, 3)
    return slots


def _source(spans: Sequence[Span]) -> Source:
    sources = {span.source for span in spans}
    return "input" if "input" in sources else "held" if "held" in sources else "gap"


def _groups(states: Sequence[list[Span]]) -> list[list[list[Span]]]:
    """Split where two changes are too far apart to want the same boundary, so that a crowd changes nothing beyond."""
    groups: list[list[list[Span]]] = []
    for state in states:
        if not groups or state[0].start - groups[-1][-1][0].start > 2 * MAX_SHIFT_FRAMES:
            groups.append([])
        groups[-1].append(state)
    return groups
