"""How long a timeline's video is, and how many passes make it."""

from dataclasses import dataclass

from h3run import limits
from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.presses import presses_of, seconds
from h3run.schedule.timeline import Timeline

_SLIGHTLY_OVER_FRAMES = 12


@dataclass(frozen=True)
class Length:
    """Frames count from the first pass's first."""

    video_frames: int
    input_frames: int
    pass_frames: int = grid.TRAINED_FRAMES
    passes: int = 1
    lead_frames: int = 0  # before the timeline's time 0: an extension starts on the last frame that it keeps

    def slot_starts(self) -> list[int]:
        """The first frame of every slot that makes new frames, then the end of the last."""
        later_slots = range(1, grid.slot_count(self.pass_frames))
        starts = [
            grid.PASS_STRIDE * index + grid.slot_start(slot) for index in range(self.passes) for slot in later_slots
        ]
        return [0, *starts, grid.PASS_STRIDE * (self.passes - 1) + self.pass_frames]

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
        shorter = grid.PASS_STRIDE * (self.passes - 1) + 1
        if self.video_frames - shorter <= _SLIGHTLY_OVER_FRAMES:
            frame = shorter - self.lead_frames
            notes.append(f"Ending at {frame * 100 // grid.FPS / 100:.2f} s (frame {frame}) would save one pass.")
        return notes


def end_seconds(timeline: Timeline) -> float:
    """Where a timeline of segments, frames or slots ends."""
    if timeline.segments:
        return seconds(max(segment.end for segment in timeline.segments), timeline.unit, timeline.fps)
    return seconds(len(timeline.frames or timeline.slots or []), timeline.level, timeline.fps)


def length_of(timeline: Timeline) -> Length:
    if listed := timeline.slots or timeline.clauses:
        return _listed_slots(timeline, len(listed))
    if timeline.segments and timeline.unit == "slots":
        slots = _within_one_pass(int(max(segment.end for segment in timeline.segments)), "segments")
        frames = timeline.num_frames or grid.slot_start(grid.valid_slot_counts(max(slots, grid.TRAINED_SLOTS))[-1])
        if slots > grid.slot_count(frames):
            raise InputError(
                f"the segments run to slot {slots}, but num_frames {frames} has {grid.slot_count(frames)} slots. "
                f"The nearest length that holds them is {grid.slot_start(grid.valid_slot_counts(slots)[-1])} frames"
            )
        return Length(frames, grid.slot_start(slots), frames)
    if timeline.segments or timeline.frames:
        return _timed(timeline)
    if timeline.duration is not None:
        frames = max(1, grid.frame_from(timeline.duration))
        return Length(frames, frames, passes=grid.passes_for(frames))
    frames = timeline.num_frames or grid.TRAINED_FRAMES
    return Length(frames, frames, frames)


def length_after_a_cut(timeline: Timeline) -> Length:
    """One kept frame, and then only as many as the actions last. Slot 0 is the kept frame's."""
    alone = length_of(timeline)
    fills_a_pass = counts_slots(timeline) or not (timeline.segments or timeline.frames or timeline.duration)
    frames = alone.input_frames if fills_a_pass else alone.input_frames + 1
    if frames == 1:
        raise InputError("slot 0 is the last frame that is kept, so these segments add no frame")
    if frames <= alone.pass_frames:
        return Length(frames, frames, alone.pass_frames, lead_frames=1)
    return Length(frames, frames, passes=grid.passes_for(frames), lead_frames=1)


def counts_slots(timeline: Timeline) -> bool:
    return bool(timeline.slots or timeline.clauses or (timeline.segments and timeline.unit == "slots"))


def _within_one_pass(slots: int, level: str) -> int:
    if slots > (most := grid.slot_count(limits.PASS_FRAMES)):
        raise InputError(
            f"{level}: {slots:g} slots would be one pass, and a pass is limited to {most} slots "
            f"({limits.PASS_FRAMES} frames). Give times in seconds or frames, and a long timeline is chained"
        )
    return slots


def _listed_slots(timeline: Timeline, slots: int) -> Length:
    found = f"{timeline.level} has {slots} entries"
    valid = grid.valid_slot_counts(_within_one_pass(slots, timeline.level))
    if timeline.num_frames and slots != grid.slot_count(timeline.num_frames):
        raise InputError(
            f"{found}, but num_frames {timeline.num_frames} needs {grid.slot_count(timeline.num_frames)}. "
            f"Without num_frames, the nearest valid count is {grid.either(valid)}"
        )
    if valid != [slots]:
        raise InputError(f"{found}, but a pass has 5k+2 slots; the nearest valid count is {grid.either(valid)}")
    frames = grid.slot_start(slots)
    return Length(frames, frames, frames)


def _timed(timeline: Timeline) -> Length:
    end = end_seconds(timeline)
    if end > limits.VIDEO_SECONDS:
        raise InputError(f"the timeline lasts {end:g} s, and the limit is an hour ({limits.VIDEO_SECONDS} s)")
    last_start = max((press.start for press in presses_of(timeline)), default=0.0)  # even the briefest has a frame
    frames = max(grid.frame_from(end), grid.frame_around(last_start) + 1)
    if timeline.num_frames is None:
        return Length(max(frames, grid.TRAINED_FRAMES), frames, passes=grid.passes_for(frames))
    if frames > timeline.num_frames or (timeline.frames and frames != timeline.num_frames):
        raise InputError(
            f"the timeline has {frames} frames at 24 fps ({end:.2f} s), but num_frames is {timeline.num_frames}. "
            f"The nearest valid length is {grid.either(grid.valid_frame_counts(frames))}; "
            "without num_frames, the video fits the timeline"
        )
    return Length(timeline.num_frames, frames, timeline.num_frames)
