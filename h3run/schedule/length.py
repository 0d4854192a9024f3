"""How long a timeline's video is, and how many passes make it."""

from dataclasses import dataclass

from h3run import limits
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.presses import presses_of, seconds
from h3run.schedule.timeline import Actions

_SLIGHTLY_OVER_FRAMES = 12


@dataclass(frozen=True)
class Length:
    """Frames count from the first pass's first."""

    video_frames: int
    input_frames: int
    pass_frames: int = grid.TRAINED_FRAMES
    passes: int = 1
    lead_frames: int = 0  # before the timeline's time 0: an extension starts on the last frame that it keeps

    @property
    def stride(self) -> int:
        return self.pass_frames - 1

    def slot_starts(self) -> list[int]:
        """The first frame of every slot that makes new frames, then the end of the last."""
        later_slots = range(1, grid.slot_count(self.pass_frames))
        starts = [self.stride * index + grid.slot_start(slot) for index in range(self.passes) for slot in later_slots]
        return [0, *starts, self.stride * (self.passes - 1) + self.pass_frames]

    def check_size(self, width: int, height: int) -> None:
        if width * height > limits.VIDEO_PIXELS:
            raise InputError(f"{width}×{height} is more than the limit of {limits.VIDEO_PIXELS:,} pixels (1920×1088)")
        if (rows := grid.slot_count(self.pass_frames) * width * height // grid.ROW_PIXELS**2) > limits.PASS_VIDEO_ROWS:
            raise InputError(
                f"{self.pass_frames} frames of {width}×{height} are {rows:,} video rows in one pass, "
                f"and the limit is {limits.PASS_VIDEO_ROWS:,}"
            )

    def notes(self) -> list[str]:
        if self.pass_frames < grid.LEAST_DECODED_FRAMES:
            return [f"This cannot be generated: the VAE cannot decode fewer than {grid.LEAST_DECODED_FRAMES} frames."]
        if self.pass_frames > grid.TRAINED_FRAMES:
            return [
                f"This is one pass of {self.pass_frames} frames. The model was trained on {grid.TRAINED_FRAMES}, and "
                "its authors saw hard cuts in longer passes. In seconds or frames, with no num_frames, it is chained."
            ]
        if self.passes == 1:
            return []
        notes = [f"The video is chained from {self.passes} passes of {self.pass_frames} frames."]
        shorter = self.stride * (self.passes - 1) + 1
        if self.video_frames - shorter <= _SLIGHTLY_OVER_FRAMES:
            frame = shorter - self.lead_frames
            notes.append(f"Ending at {frame * 100 // grid.FPS / 100:.2f} s (frame {frame}) would save one pass.")
        return notes


def end_seconds(actions: Actions) -> float:
    """Where a timeline of segments, frames or slots ends."""
    if actions.segments:
        return seconds(max(segment.end for segment in actions.segments), actions.unit, actions.fps)
    return seconds(len(actions.frames or actions.slots or []), actions.level, actions.fps)


def length_of(actions: Actions) -> Length:
    if listed := actions.slots or actions.clauses:
        return _listed_slots(actions, len(listed))
    if actions.segments and actions.unit == "slots":
        slots = _within_one_pass(int(max(segment.end for segment in actions.segments)), "segments")
        frames = actions.num_frames or grid.slot_start(grid.valid_slot_counts(max(slots, grid.TRAINED_SLOTS))[-1])
        if slots > grid.slot_count(frames):
            raise InputError(
                f"the segments run to slot {slots}, but num_frames {frames} has {grid.slot_count(frames)} slots. "
                f"The nearest length that holds them is {grid.slot_start(grid.valid_slot_counts(slots)[-1])} frames"
            )
        return Length(frames, grid.slot_start(slots), frames)
    if actions.segments or actions.frames:
        return _timed(actions)
    if actions.duration is not None:
        frames = max(1, grid.frame_from(actions.duration))
        return Length(frames, frames, passes=grid.passes_for(frames))
    frames = actions.num_frames or grid.TRAINED_FRAMES
    return Length(frames, frames, frames)


def length_after_a_cut(actions: Actions) -> Length:
    """One kept frame, and then only as many as the actions last. Slot 0 is the kept frame's."""
    alone = length_of(actions)
    fills_a_pass = actions.counts_slots or not (actions.segments or actions.frames or actions.duration)
    frames = alone.input_frames if fills_a_pass else alone.input_frames + 1
    if frames == 1:
        raise InputError("slot 0 is the last frame that is kept, so these segments add no frame")
    if frames <= alone.pass_frames:
        return Length(frames, frames, alone.pass_frames, lead_frames=1)
    return Length(frames, frames, passes=grid.passes_for(frames), lead_frames=1)


def keeps_last_state(actions: Actions, length: Length) -> bool:
    """Whether "5 seconds" means "to the end": the video is only part of a slot longer."""
    in_seconds = bool(actions.segments) and actions.unit == "seconds"
    return in_seconds and actions.pooled_by == "snap" and length.input_frames >= length.slot_starts()[-2]


def _within_one_pass(slots: int, level: str) -> int:
    if slots > (most := grid.slot_count(limits.PASS_FRAMES)):
        raise InputError(
            f"{level}: {slots:g} slots would be one pass, and a pass is limited to {most} slots "
            f"({limits.PASS_FRAMES} frames). Give times in seconds or frames, and a long timeline is chained"
        )
    return slots


def _listed_slots(actions: Actions, slots: int) -> Length:
    found = f"{actions.level} has {slots} entries"
    valid = grid.valid_slot_counts(_within_one_pass(slots, actions.level))
    if actions.num_frames and slots != grid.slot_count(actions.num_frames):
        raise InputError(
            f"{found}, but num_frames {actions.num_frames} needs {grid.slot_count(actions.num_frames)}. "
            f"Without num_frames, the nearest valid count is {grid.either(valid)}"
        )
    if valid != [slots]:
        raise InputError(f"{found}, but a pass has 5k+2 slots; the nearest valid count is {grid.either(valid)}")
    frames = grid.slot_start(slots)
    return Length(frames, frames, frames)


def _timed(actions: Actions) -> Length:
    end = end_seconds(actions)
    if end > limits.VIDEO_SECONDS:
        raise InputError(f"the timeline lasts {end:g} s, and the limit is an hour ({limits.VIDEO_SECONDS} s)")
    last_start = max((press.start for press in presses_of(actions)), default=0.0)  # even the briefest has a frame
    frames = max(grid.frame_from(end), grid.frame_around(last_start) + 1)
    if actions.num_frames is None:
        return Length(max(frames, grid.TRAINED_FRAMES), frames, passes=grid.passes_for(frames))
    if frames > actions.num_frames or (actions.frames and frames != actions.num_frames):
        raise InputError(
            f"the timeline has {frames} frames at 24 fps ({end:.2f} s), but num_frames is {actions.num_frames}. "
            f"The nearest valid length is {grid.either(grid.valid_frame_counts(frames))}; "
            "without num_frames, the video fits the timeline"
        )
    return Length(actions.num_frames, frames, actions.num_frames)
