"""Timeline to plan: the one way by which a shot becomes passes."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.editing import after_unknown_frames
from h3run.schedule.explain import describe_lost_input
from h3run.schedule.keys import parse_keys
from h3run.schedule.length import keeps_last_state
from h3run.schedule.plan import Plan, PlannedPass, Slot
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.schedule.sections import Section, sections_of
from h3run.schedule.slots import Keys
from h3run.schedule.timeline import Timeline
from h3run.schedule.wording import Wording


def plan(timeline: TimelineSource, *, strict: bool = False, kept_frames: int = 0) -> Plan:
    """What the model will be told. With `strict`, input that does not reach the model is an error.

    With `kept_frames`, the timeline's time 0 comes after so many frames of another video.
    """
    loaded = timeline if isinstance(timeline, Timeline) else load_timeline(timeline)
    with errors_in(place_of(timeline)):
        result = plan_from(after_unknown_frames(loaded, kept_frames) if kept_frames else loaded, kept_frames)
        if strict:
            refuse_lost_input(result)
    return result


def plan_from(timeline: Timeline, kept_frames: int) -> Plan:
    """The passes of a whole video's timeline that follow its kept frames, where it has a cue."""
    sections, chain, notes = sections_of(timeline, kept_frames), list[PlannedPass](), list[str]()
    slots: list[Slot] = []
    for _, sharing in groupby(sections, lambda section: section.actions_first):
        keys = Keys(own_sections := list(sharing))
        for section in own_sections:
            own = keys.slots(section, len(chain))
            chain += _passes(section, len(slots), len(own))
            slots += own
        notes += _notes_on_actions(own_sections, slots)
    if timeline.wording and not timeline.wording.is_trained:
        slots = [_reworded(slot, timeline.wording) for slot in slots]
        notes += _wording_notes(slots)
    if timeline.pass_frames and timeline.pass_frames != grid.TRAINED_FRAMES:
        notes.append(f"The model was trained on passes of {grid.TRAINED_FRAMES} frames, not {timeline.pass_frames}.")
    if timeline.last_frame is not None:
        notes.append("The last pass is given the last frame. H3-World's LoRA never trained with one.")
    first, last = sections[0], sections[-1]
    return Plan(
        level=first.actions.level,
        pooling=first.actions.pooled_by,
        num_frames=last.end,
        passes=len(chain),
        pass_frames=first.length.pass_frames,
        padding_frames=last.length.video_frames - last.length.input_frames,
        chain=chain,
        clauses=[slot.clause for slot in slots],
        slots=slots,
        notes=[*_padding_notes(last), *_length_notes(sections, timeline), *notes],
        kept_frames=kept_frames,
    )


def _passes(section: Section, first_slot: int, slots: int) -> Iterator[PlannedPass]:
    length, each = section.length, slots // section.length.passes
    for index in range(length.passes):
        first, end = grid.new_frames(index, length.passes, length.video_frames, length.stride)
        yield PlannedPass(
            frames=(max(section.start + first, section.first), section.start + end),
            pass_frames=length.pass_frames,
            slots=(first_slot + index * each, first_slot + (index + 1) * each),
            prompt=section.prompt_of(index),
            seed=grid.pass_seed(section.seed, index, section.first),
            is_at_a_cue=bool(section.first) and not index,
        )


def _reworded(slot: Slot, wording: Wording) -> Slot:
    return slot if slot.keys is None else slot.model_copy(update={"clause": wording.clause(parse_keys(slot.keys))})


def _wording_notes(slots: Sequence[Slot]) -> Iterator[str]:
    states = {slot.keys: slot.clause for slot in slots if slot.keys is not None}
    if not states:
        yield "The wording is not used, since written clauses are passed as they are."
        return
    yield "The wording is not the one that the model was trained on."
    first_with: dict[str, str] = {}
    for keys, clause in states.items():
        if (other := first_with.setdefault(clause, keys)) != keys:
            yield f"In this wording {other or 'no keys'} and {keys or 'no keys'} both reach the model as {clause!r}."


def _padding_notes(section: Section) -> list[str]:
    length = section.length
    if not (padding := length.video_frames - length.input_frames):
        return []
    filling = "its last state is kept" if keeps_last_state(section.actions, length) else "the man stands still"
    return [
        f"The timeline ends at {length.input_frames / grid.FPS:.2f} s (frame {length.input_frames}) and the video "
        f"has {length.video_frames} frames: {filling} for the {padding} frames of padding."
    ]


def _length_notes(sections: Sequence[Section], timeline: Timeline) -> list[str]:
    if len(sections) == 1:
        return sections[0].length.notes()
    odd = (note for it in sections if it.length.passes == 1 for note in it.length.notes())
    passes = sum(section.length.passes for section in sections)
    why = "each cue starts one" if timeline.cues else "a whole one must end on the last frame"
    return [*dict.fromkeys(odd), f"The video is chained from {passes} passes, since {why}."]


def _notes_on_actions(sections: Sequence[Section], slots: Sequence[Slot]) -> Iterator[str]:
    """What of some actions is not told: those that a later cue's replace, and written clauses that found no slot."""
    first, last = sections[0], sections[-1]
    if last.is_cut_short:
        yield f"From {last.end / grid.FPS:.2f} s on, a cue's own actions replace those before it."
    told = {slot.clause for slot in slots} if first.actions.clauses else set()
    for index, clause in enumerate(first.actions.clauses or ()):
        if clause not in told and first.first < first.origin + grid.slot_start(index + 1) <= last.end:
            told.add(clause)
            yield f"After a cue, no slot is left for the clause {clause!r}."


def refuse_lost_input(result: Plan) -> None:
    lossy = [slot for slot in result.slots if slot.lost_input]
    if lossy:
        first = lossy[0]
        kinds = " and ".join(first.lost_input)
        raise InputError(
            f"strict: input is lost in {len(lossy)} of {len(result.slots)} slots. The first is slot {first.slot} at "
            f"{first.frames[0] / grid.FPS:.2f} s ({kinds}), where {describe_lost_input(first)}"
        )
