"""Edits of a whole video's timeline. Each gives another, in which the keys are still those that were asked."""

from collections.abc import Collection, Iterable
from typing import Any

from h3run.schedule import grid
from h3run.schedule.keys import PRESETS, format_keys
from h3run.schedule.length import end_seconds, keeps_last_state, length_after_a_cut, length_of
from h3run.schedule.presses import presses_of
from h3run.schedule.timeline import Actions, Cue, Segment, Timeline

_NO_ACTIONS = {name: field.default for name, field in Actions.model_fields.items()}


def cue_at(frame: int, **fields: Any) -> Cue:
    return Cue(at=round(frame / grid.FPS, 3), **fields)


def with_cues(timeline: Timeline, cues: Iterable[Cue], later_by_frames: int = 0) -> Timeline:
    """Where the timeline has a cue at the same frame, what the new one gives replaces that part of it."""
    by_frame = timeline.cues_by_frame
    for cue in cues:
        frame, given = cue.frame + later_by_frames, {name: it for name, it in cue if name != "at" and it is not None}
        by_frame[frame] = by_frame.get(frame, cue_at(frame) if later_by_frames else cue).model_copy(update=given)
    return timeline.model_copy(update={"cues": [by_frame[frame] for frame in sorted(by_frame)] or None})


def retaken(timeline: Timeline, frame: int, cuts: Collection[int]) -> Timeline:
    """With a cue at the frame. Later `cuts` are cuts no more, so they lose their seeds, and go if that was all."""
    cues = []
    for own_frame, cue in _without_padding(timeline).cues_by_frame.items():
        if own_frame <= frame or own_frame not in cuts:
            cues.append(cue)
        elif cue.prompt or cue.event or cue.actions:
            cues.append(cue.model_copy(update={"seed": None}))
    return with_cues(_without_padding(timeline).model_copy(update={"cues": cues}), [cue_at(frame)])


def extended(timeline: Timeline, frame: int, actions: Actions) -> Timeline:
    """With a cue at the frame, and these actions from there on. Of later cues only a prompt at that frame stays."""
    timeline = _without_padding(timeline)
    cues = [cue for cue in timeline.cues_by_frame.values() if cue.frame < frame]
    cut = cue_at(frame, prompt=timeline.cues_by_frame.get(frame, cue_at(frame)).prompt)
    owner = next((cue for cue in reversed(cues) if cue.actions), None)
    earlier = owner.actions if owner and owner.actions else timeline
    if not (_are_plain(earlier) and _are_plain(actions)):
        own = Actions.model_validate(actions.model_dump(include=set(_NO_ACTIONS), exclude_defaults=True))
        return timeline.model_copy(update={"cues": [*cues, cut.model_copy(update={"actions": own})]})

    # As one list of segments, which is easier to read and to edit.
    at = _seconds(frame - (owner.frame if owner else 0))
    segments = [it.model_copy(update={"end": min(it.end, at)}) for it in _in_seconds(earlier, at) if it.start < at]
    segments += segments_from(actions, frame - (owner.frame if owner else 0))
    if owner:
        joined = owner.model_copy(update={"actions": Actions(unit="seconds", segments=segments)})
        return timeline.model_copy(update={"cues": [*(joined if cue is owner else cue for cue in cues), cut]})
    return timeline.model_copy(update=_NO_ACTIONS | {"unit": "seconds", "segments": segments, "cues": [*cues, cut]})


def segments_from(actions: Actions, frame: int) -> list[Segment]:
    """The actions in seconds, with their time 0 at a frame."""
    own = _in_seconds(actions, _seconds(length_after_a_cut(actions).video_frames - 1))

    def later(seconds: float) -> float:
        """Summed in frames, so that a time on a frame's start comes out the same by any way."""
        return _seconds(frame + round(seconds * grid.FPS, 7))

    return [Segment(start=later(it.start), end=later(it.end), keys=it.keys) for it in own]


def after_unknown_frames(timeline: Timeline, frames: int) -> Timeline:
    """A whole video's, in which this one's time 0 comes after so many frames. Their keys are not known."""
    before = timeline.model_copy(update=_NO_ACTIONS | {"preset": "still", "duration": frames / grid.FPS, "cues": None})
    own_start = Cue(at=0, prompt=timeline.prompt, seed=timeline.seed)
    return with_cues(extended(before, frames, timeline), [own_start, *(timeline.cues or ())], frames)


def _without_padding(timeline: Timeline) -> Timeline:
    """A timeline with cues gets no padding, so what its padding was told is written out."""
    if not timeline.is_padded or (length := length_of(timeline)).input_frames == length.video_frames:
        return timeline
    if timeline.segments and timeline.unit == "slots":
        rest = Segment(start=max(it.end for it in timeline.segments), end=grid.slot_count(length.video_frames), keys="")
        return timeline.model_copy(update={"segments": [*timeline.segments, rest]})
    end, video_end = end_seconds(timeline), _seconds(length.video_frames)
    segments = _in_seconds(timeline, end)
    if keeps_last_state(timeline, length):
        segments = [it.model_copy(update={"end": video_end}) if it.end == end else it for it in segments]
    else:
        segments.append(Segment(start=end, end=video_end, keys=""))
    in_seconds = {"frames": None, "fps": grid.FPS, "unit": "seconds", "segments": segments}
    return timeline.model_copy(update=in_seconds | ({"pooling": timeline.pooled_by} if timeline.frames else {}))


def _are_plain(actions: Actions) -> bool:
    """Whether segments in seconds, with every other field at its default, say the same."""
    is_snapped = actions.pooled_by == "snap" and not actions.counts_slots and actions.gaps == "still"
    return actions.num_frames is None and bool(actions.preset or (actions.segments and is_snapped))


def _in_seconds(actions: Actions, preset_seconds: float) -> list[Segment]:
    if actions.preset:
        return [Segment(start=0, end=preset_seconds, keys=PRESETS[actions.preset])]
    return [Segment(start=it.start, end=it.end, keys=format_keys(it.keys)) for it in presses_of(actions)]


def _seconds(frames: float) -> float:
    return round(frames / grid.FPS, 9)
