"""Sections: a video from one cue to the next. Each is planned as a take that is cut at its start would be."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from h3run import limits
from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.editing import cue_at, with_cues
from h3run.schedule.length import Length, length_after_a_cut, length_of
from h3run.schedule.presses import presses_of
from h3run.schedule.speech import without_speech
from h3run.schedule.timeline import Actions, Cue, Timeline

_NO_CUE = Cue(at=0)


@dataclass(frozen=True)
class Section:
    first: int  # its first new frame, counted in the whole video
    length: Length
    actions: Actions
    actions_first: int  # the first new frame of the section in which those actions begin
    is_cut_short: bool  # by a cue, before its actions end
    seed: int
    prompt: str | None  # with its speech, if this section is the first that it covers
    event: str | None

    @property
    def start(self) -> int:
        """The frame that its first pass starts on."""
        return self.first - self.length.lead_frames

    @property
    def end(self) -> int:
        return self.start + self.length.video_frames

    @property
    def origin(self) -> int:
        """The frame at its actions' time 0. After a cut, slot 0 is the last frame that is kept."""
        return max(self.actions_first - 1, 0) if self.actions.counts_slots else self.actions_first

    def prompt_of(self, pass_index: int) -> str | None:
        if pass_index:
            return self.prompt and without_speech(self.prompt)
        return " ".join(filter(None, [self.prompt, self.event])) or None


def sections_of(timeline: Timeline, kept_frames: int = 0) -> list[Section]:
    """Those after the frames that are kept. Refuses all that planning would, in a small part of its time."""
    whole = _sections(timeline) if timeline.last_frame is None else _ending_with_a_pass(timeline)
    sections = [section for section in whole if section.first >= kept_frames]
    if sections[-1].end > limits.VIDEO_SECONDS * grid.FPS:
        raise InputError(f"the whole video would be longer than the limit, an hour ({limits.VIDEO_SECONDS} s)")
    if timeline.width and timeline.height:
        with errors_in(None, "width"):
            for section in sections:
                section.length.check_size(timeline.width, timeline.height)
    return sections


def _sections(timeline: Timeline) -> Iterator[Section]:
    cues = {0: _NO_CUE} | timeline.cues_by_frame
    actions: Actions = timeline
    seed, prompt, actions_end = timeline.seed, timeline.prompt, 0
    for (first, cue), following in zip(cues.items(), [*list(cues)[1:], None], strict=True):
        if first and first >= actions_end + bool(cue.actions):
            found = f"the cue at {cue.at:g} s comes too late: the actions end at {actions_end / grid.FPS:.2f} s"
            raise InputError(f"{found}. Make them longer, or move it", "cues")
        if cue.actions or not first:
            actions, actions_first = cue.actions or timeline, first
            whole = length_after_a_cut(actions) if first else length_of(actions)
            actions_end = first - whole.lead_frames + whole.input_frames
            if actions.segments and actions.unit == "slots":
                presses_of(actions)  # refuses overlapped stops, as finding the other units' lengths does
        seed = seed if cue.seed is None else cue.seed
        prompt = cue.prompt or (prompt and without_speech(prompt) if first else prompt)
        end = following or actions_end
        pass_frames = whole.pass_frames if actions.is_one_pass else timeline.pass_frames or whole.pass_frames
        length = whole if timeline.is_padded else _length(actions, pass_frames, first, end, first == actions_first)
        yield Section(first, length, actions, actions_first, end < actions_end, seed, prompt, cue.event)


def _ending_with_a_pass(timeline: Timeline) -> list[Section]:
    """A last frame is what a pass ends on, so the last pass must have no frame that is not shown."""
    *earlier, last = _sections(timeline)
    frames = last.length.video_frames
    if last.length.passes > 1 and (frames - 1) % last.length.stride:
        return list(_sections(with_cues(timeline, [cue_at(last.end - last.length.stride)])))
    if last.length.passes > 1:
        return [*earlier, last]
    if (valid := grid.valid_frame_counts(max(frames, grid.LEAST_DECODED_FRAMES))) != [frames]:
        lengths = [count - last.length.lead_frames for count in valid]
        starts = [last.end - length for length in reversed(lengths) if last.first > 0 and length < last.end]
        raise InputError(
            f"with `last_frame`, the video must end where a pass does. Its last pass lasts "
            f"{(last.end - last.first) / grid.FPS:.2f} s: make that {_as_times(lengths)}"
            + (f", or move its cue or cut to {_as_times(starts)}" if starts else ""),
            "last_frame",
        )
    return [*earlier, replace(last, length=replace(last.length, pass_frames=frames))]


def _as_times(frames: list[int]) -> str:
    """Rounded down, so that each is read back as its frame."""
    return " or ".join(f"{count * 1000 // grid.FPS / 1000}" for count in frames) + " s"


def _length(actions: Actions, pass_frames: int, first: int, end: int, begins_the_actions: bool) -> Length:
    """With no padding."""
    lead = min(first, 1)
    frames = end - first + lead
    if actions.clauses is not None and not begins_the_actions:  # as short as can be: no key state is there to hold
        pass_frames = grid.valid_frame_counts(max(frames, grid.LEAST_DECODED_FRAMES))[-1]
    return Length(frames, frames, pass_frames, grid.passes_for(frames, pass_frames - 1), lead)
