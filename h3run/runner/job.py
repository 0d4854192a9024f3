"""A job: a timeline checked for all that can be checked without the model. Imports no torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.first_frame import first_frame_notes, load_first_frame
from h3run.schedule.plan import Plan
from h3run.schedule.planner import plan
from h3run.schedule.reading import TimelineSource, errors_in_timeline, load_timeline
from h3run.schedule.timeline import Defaults, Timeline

_MP4_BYTES_PER_PIXEL = 0.4  # in the passes and again in the video: twice what real footage takes
_PASS_BYTES_PER_ROW = 400


@dataclass(frozen=True)
class Job:
    timeline: Timeline  # with its size and steps filled in
    plan: Plan
    prompt: str
    steps: int
    first_frame: Image.Image
    notes: list[str]

    def with_seed(self, seed: int) -> "Job":
        return replace(self, timeline=load_timeline(self.timeline, seed=seed))

    @property
    def image_path(self) -> Path:
        return Path(self.timeline.first_frame or "").resolve()

    @property
    def disk_bytes(self) -> int:
        """A generous guess at the finished video and its passes."""
        pixels = self.first_frame.width * self.first_frame.height
        rows = self.plan.passes * self.plan.slots_in_pass * pixels // grid.ROW_PIXELS**2
        return int(self.plan.num_frames * pixels * _MP4_BYTES_PER_PIXEL + rows * _PASS_BYTES_PER_ROW)


def prepare(source: TimelineSource, defaults: Defaults, strict: bool = False, **overrides: Any) -> Job:
    timeline = load_timeline(source, **overrides).with_defaults(defaults)
    (width, height), steps = timeline.size(defaults), timeline.steps or defaults.steps
    with errors_in_timeline(source):
        planned = plan(timeline, strict=strict)
        if timeline.prompt is None:
            raise InputError('a prompt is needed: add "prompt" to the timeline, or give `prompt`')
        if timeline.first_frame is None:
            raise InputError('a first frame is needed: add "first_frame" to the timeline, or give `first_frame`')
        if planned.pass_frames < (least := grid.LEAST_DECODED_FRAMES):
            raise InputError(f"the VAE cannot decode fewer than {least} frames, and this has {planned.pass_frames}")
        image = load_first_frame(timeline.first_frame, (width, height))
        notes = first_frame_notes(timeline.first_frame, (width, height))
    return Job(timeline, planned, timeline.prompt, steps, image, notes)
