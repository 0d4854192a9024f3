"""A section's slots, from its actions."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from h3run.schedule import grid
from h3run.schedule.keys import NO_KEYS, PRESETS, cancelled_keys, clause_for, clean_keys, format_keys, parse_keys
from h3run.schedule.length import end_seconds, keeps_last_state
from h3run.schedule.plan import Slot
from h3run.schedule.pooling import Pooled, pool_max, pool_snap
from h3run.schedule.presses import Press, Rollover, close_rollover, presses_of, seconds
from h3run.schedule.sections import Section
from h3run.schedule.spans import Span, spans_of


class Keys:
    """The key states of the sections that share some actions, on those actions' own clock."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self._actions, origin = sections[0].actions, sections[0].origin
        self._cues = [seconds(section.first - origin, "frames", grid.FPS) for section in sections]

    def slots(self, section: Section, first_pass: int) -> list[Slot]:
        actions, length = self._actions, section.length
        starts, lead = length.slot_starts(), length.lead_frames
        if actions.clauses is not None:
            return _written_slots(section, first_pass)
        if actions.preset:
            held = [Pooled(parse_keys(PRESETS[actions.preset]), "input") for _ in starts[1:]]
            return list(_slots(held, section, first_pass, None))
        if actions.counts_slots and section.first == section.actions_first:
            return list(_slots(pool_max(_padded(self._asked, section, 0), starts), section, first_pass, None))

        starts, asked = [start - lead for start in starts[lead:]], _padded(self._asked, section, lead)
        if actions.pooled_by == "max" and not actions.counts_slots:
            pooled = pool_max(asked, starts)
        else:
            spans, rollovers = self._closed
            own_rollovers = _rollovers_within(rollovers, section)
            pooled = pool_snap(_padded(spans, section, lead), own_rollovers, starts, length.video_frames - lead)
        frame_keys = _frame_keys(asked)
        if lead:  # the frame that the section starts on takes the state that follows it
            pooled, frame_keys = [Pooled(pooled[0].keys, pooled[0].source), *pooled], [frame_keys[0], *frame_keys]
        return list(_slots(pooled, section, first_pass, frame_keys))

    @cached_property
    def _presses(self) -> list[Press]:
        return presses_of(self._actions)

    @cached_property
    def _asked(self) -> list[Span]:
        return self._spans(self._presses)

    @cached_property
    def _closed(self) -> tuple[list[Span], list[Rollover]]:
        if self._actions.counts_slots:
            return self._asked, []
        closed, rollovers = close_rollover(self._presses, self._cues)
        return self._spans(closed), rollovers

    def _spans(self, presses: Sequence[Press]) -> list[Span]:
        return spans_of(presses, end_seconds(self._actions), hold=self._actions.gaps == "hold")


def _written_slots(section: Section, first_pass: int) -> list[Slot]:
    """After a cue the slots lie elsewhere, so each takes the clause at its middle. The last that is shown is held."""
    written, bounds = section.actions.clauses or [], list(pairwise(section.length.slot_starts()))
    if not written:
        return []
    starts = [section.origin + grid.slot_start(slot) for slot in range(len(written))]
    slots = []
    for index, (start, end) in enumerate(bounds):
        middle = section.start + (start + end) // 2
        frame = min(max(middle, section.first), section.end - 1)
        is_as_written = section.first == section.actions_first and section.start + start < section.end
        clause = written[index if is_as_written else bisect_right(starts, frame) - 1]
        frames = section.start + start, section.start + end
        slots.append(Slot(slot=index, pass_index=first_pass, frames=frames, clause=clause))
    return slots


def _padded(spans: Sequence[Span], section: Section, lead: int) -> list[Span]:
    """The section's part, on a clock that starts `lead` frames into its first pass, up to its last pass's end."""
    length, first = section.length, section.start + lead - section.origin
    if first or section.is_cut_short:
        end = section.end - section.origin
        own = spans[
            bisect_right(spans, first, key=lambda it: it.end) : bisect_left(spans, end, key=lambda it: it.start)
        ]
        spans = [replace(span, start=max(span.start - first, 0), end=min(span.end, end) - first) for span in own]
    last, end = spans[-1] if spans else Span(0, 0, NO_KEYS, "gap"), length.slot_starts()[-1] - lead
    if last.end >= end:
        return list(spans)
    if last.end >= length.video_frames - lead or keeps_last_state(section.actions, length):
        return [*spans, replace(last, start=last.end, end=end, source="gap" if last.source == "gap" else "held")]
    return [*spans, Span(last.end, end, NO_KEYS, "gap")]


def _rollovers_within(rollovers: Sequence[Rollover], section: Section) -> list[Rollover]:
    first, end = (seconds(frame - section.origin, "frames", grid.FPS) for frame in (section.first, section.end))
    own = (it for it in rollovers if first < it.asked and (it.asked <= end or not section.is_cut_short))
    return [Rollover(it.asked - first, it.moved_to - first) for it in own]


def _frame_keys(spans: Sequence[Span]) -> list[str]:
    frames = [NO_KEYS] * spans[-1].end
    for span in spans:
        shared = frames[span.start]
        frames[span.start : span.end] = [span.keys] * (span.end - span.start)
        frames[span.start] |= shared
    return [format_keys(keys) for keys in frames]


def _slots(states: Sequence[Pooled], section: Section, first_pass: int, frame_keys: list[str] | None) -> Iterator[Slot]:
    length, offset = section.length, section.start

    def slot(pass_index: int, index: int, start: int, end: int, state: Pooled, losses: bool = True) -> Slot:
        cleaned, found = clean_keys(state.keys), set(state.losses)
        if cancelled_keys(state.keys):
            found.add("conflict")
        if "F" in state.keys - cleaned:
            found.add("ignored")
        if state.dropped:
            found.add("dropped")
        return Slot(
            slot=index,
            pass_index=first_pass + pass_index,
            frames=(offset + start, offset + end),
            raw=frame_keys and frame_keys[start:end],
            pooled=format_keys(state.keys),
            keys=format_keys(cleaned),
            source=state.source,
            clause=clause_for(cleaned),
            losses=sorted(found) if losses else [],
            shift_frames=state.shift_frames if losses else None,
            rollover_seconds=state.rollover_seconds if losses else None,
            dropped=list(map(format_keys, state.dropped)) if losses and state.dropped else None,
        )

    new_slots_in_pass = grid.slot_count(length.pass_frames) - 1
    yield slot(0, 0, 0, 1, states[0])
    for position, (start, end) in enumerate(pairwise(length.slot_starts()[1:])):
        pass_index, index = divmod(position, new_slots_in_pass)
        if pass_index and not index:
            yield slot(pass_index, 0, start - 1, start, states[position], losses=False)
        yield slot(pass_index, index + 1, start, end, states[position + 1])
