"""Timeline to plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from h3run import limits
from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.explain import describe_lost_input
from h3run.schedule.keys import NO_KEYS, PRESETS, cancelled_keys, clause_for, clean_keys, format_keys, parse_keys
from h3run.schedule.length import Length, counts_slots, end_seconds, length_after_a_cut, length_of
from h3run.schedule.plan import Plan, Slot
from h3run.schedule.pooling import Pooled, pool_max, pool_snap
from h3run.schedule.presses import Press, close_rollover, presses_of
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.schedule.spans import Span, spans_of
from h3run.schedule.timeline import Pooling, Timeline


def plan(timeline: TimelineSource, *, strict: bool = False, kept_frames: int = 0) -> Plan:
    """What the model will be told. With `strict`, input that does not reach the model is an error.

    With `kept_frames`, the timeline's time 0 comes after so many frames of another video.
    """
    loaded = timeline if isinstance(timeline, Timeline) else load_timeline(timeline)
    with errors_in(place_of(timeline)):
        result = _plan(loaded, kept_frames)
        if strict:
            refuse_lost_input(result)
    return result


def checked_length(timeline: Timeline, kept_frames: int = 0) -> Length:
    """Refuses all that planning would, in a small part of its time."""
    length = length_after_a_cut(timeline) if kept_frames else length_of(timeline)
    if timeline.width and timeline.height:
        with errors_in(None, "width"):
            length.check_size(timeline.width, timeline.height)
    if timeline.segments and timeline.unit == "slots":
        presses_of(timeline)  # the other units' lengths needed them
    if kept_frames + length.video_frames - length.lead_frames > limits.VIDEO_SECONDS * grid.FPS:
        raise InputError(f"the whole video would be longer than the limit, an hour ({limits.VIDEO_SECONDS} s)")
    return length


def _plan(timeline: Timeline, kept_frames: int) -> Plan:
    length, pooling = checked_length(timeline, kept_frames), _pooling(timeline)
    if timeline.clauses is not None:
        slots = [
            Slot(slot=index, pass_index=0, frames=(grid.slot_start(index), grid.slot_start(index + 1)), clause=clause)
            for index, clause in enumerate(timeline.clauses)
        ]
    else:
        slots = _key_slots(timeline, length, pooling)
    if start := kept_frames - length.lead_frames:
        slots = [it.model_copy(update={"frames": (start + it.frames[0], start + it.frames[1])}) for it in slots]
    return Plan(
        level=timeline.level,
        pooling=pooling,
        num_frames=start + length.video_frames,
        passes=length.passes,
        pass_frames=length.pass_frames,
        padding_frames=length.video_frames - length.input_frames,
        clauses=[slot.clause for slot in slots],
        slots=slots,
        notes=[*_padding_notes(timeline, length), *length.notes()],
        kept_frames=kept_frames,
    )


def _pooling(timeline: Timeline) -> Pooling | None:
    if timeline.frames:
        return timeline.pooling or "max"
    return (timeline.pooling or "snap") if timeline.segments else None


def _keeps_last_state(timeline: Timeline, length: Length) -> bool:
    """Whether "5 seconds" means "to the end": the video is only part of a slot longer."""
    in_seconds = bool(timeline.segments) and timeline.unit == "seconds"
    return in_seconds and _pooling(timeline) == "snap" and length.input_frames >= length.slot_starts()[-2]


def _padding_notes(timeline: Timeline, length: Length) -> list[str]:
    padding = length.video_frames - length.input_frames
    if not padding:
        return []
    filling = "its last state is kept" if _keeps_last_state(timeline, length) else "the man stands still"
    return [
        f"The timeline ends at {length.input_frames / grid.FPS:.2f} s (frame {length.input_frames}) and the video "
        f"has {length.video_frames} frames: {filling} for the {padding} frames of padding."
    ]


def _key_slots(timeline: Timeline, length: Length, pooling: Pooling | None) -> list[Slot]:
    starts = length.slot_starts()
    if timeline.preset:
        keys = parse_keys(PRESETS[timeline.preset])
        return list(_slots([Pooled(keys, "input") for _ in starts[1:]], length, None))

    presses = presses_of(timeline)
    if counts_slots(timeline):
        return list(_slots(pool_max(_padded_spans(presses, timeline, length, 0), starts), length, None))

    lead = length.lead_frames
    starts, asked = [start - lead for start in starts[lead:]], _padded_spans(presses, timeline, length, lead)
    if pooling == "max":
        pooled = pool_max(asked, starts)
    else:
        closed, rollovers = close_rollover(presses)
        spans = _padded_spans(closed, timeline, length, lead)
        pooled = pool_snap(spans, rollovers, starts, length.video_frames - lead)
    frame_keys = _frame_keys(asked)
    if lead:  # the kept frame takes the state that follows it
        pooled, frame_keys = [Pooled(pooled[0].keys, pooled[0].source), *pooled], [frame_keys[0], *frame_keys]
    return list(_slots(pooled, length, frame_keys))


def _padded_spans(presses: Sequence[Press], timeline: Timeline, length: Length, lead: int) -> list[Span]:
    """On the timeline's clock, which starts `lead` frames into the first pass."""
    spans = spans_of(presses, end_seconds(timeline), hold=timeline.gaps == "hold")
    last, end = spans[-1] if spans else Span(0, 0, NO_KEYS, "gap"), length.slot_starts()[-1] - lead
    if last.end >= end:
        return spans
    if last.end >= length.video_frames - lead or _keeps_last_state(timeline, length):
        return [*spans, replace(last, start=last.end, end=end, source="gap" if last.source == "gap" else "held")]
    return [*spans, Span(last.end, end, NO_KEYS, "gap")]


def _frame_keys(spans: Sequence[Span]) -> list[str]:
    frames = [NO_KEYS] * spans[-1].end
    for span in spans:
        shared = frames[span.start]
        frames[span.start : span.end] = [span.keys] * (span.end - span.start)
        frames[span.start] |= shared
    return [format_keys(keys) for keys in frames]


def _slots(states: Sequence[Pooled], length: Length, frame_keys: list[str] | None) -> Iterator[Slot]:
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
            pass_index=pass_index,
            frames=(start, end),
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


def refuse_lost_input(result: Plan) -> None:
    lossy = [slot for slot in result.slots if slot.lost_input]
    if lossy:
        first = lossy[0]
        kinds = " and ".join(first.lost_input)
        raise InputError(
            f"strict: input is lost in {len(lossy)} of {len(result.slots)} slots. The first is slot {first.slot} at "
            f"{first.frames[0] / grid.FPS:.2f} s ({kinds}), where {describe_lost_input(first)}"
        )
