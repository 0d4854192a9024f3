"""A job: a timeline checked for all that can be checked without the model. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from h3run.errors import InputError
from h3run.media.prefix import Kept
from h3run.record.record import Parent
from h3run.schedule import grid
from h3run.schedule.explain import describe_losses
from h3run.schedule.first_frame import first_frame_notes, load_first_frame
from h3run.schedule.plan import Plan
from h3run.schedule.planner import checked_length, plan
from h3run.schedule.reading import TimelineSource, errors_in_timeline, load_timeline
from h3run.schedule.timeline import Defaults, Picture, Timeline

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
    kept: Kept | None = None
    parent: Parent | None = None
    meta: Any = None

    def with_seed(self, seed: int | None) -> "Job":
        return self if seed is None else replace(self, timeline=load_timeline(self.timeline, seed=seed))

    @property
    def remarks(self) -> list[str]:
        """All that its user should know before it runs."""
        return [*describe_losses(self.plan), *self.plan.notes, *self.notes]

    @property
    def disk_bytes(self) -> int:
        """A generous guess at the finished video and its passes."""
        pixels = self.first_frame.width * self.first_frame.height
        rows = self.plan.passes * self.plan.slots_in_pass * pixels // grid.ROW_PIXELS**2
        return int(self.plan.num_frames * pixels * _MP4_BYTES_PER_PIXEL + rows * _PASS_BYTES_PER_ROW)


def prepare(
    source: TimelineSource, defaults: Defaults, strict: bool = False, kept: Kept | None = None, **overrides: Any
) -> Job:
    timeline = load_timeline(source, **overrides).with_defaults(defaults)
    size, kept_frames = timeline.size(defaults), kept.frames if kept else 0
    with errors_in_timeline(source):
        planned = plan(timeline, strict=strict, kept_frames=kept_frames)
        prompt, picture = require_complete(timeline, kept_frames)
        image, notes = load_first_frame(picture, size), first_frame_notes(picture, size)
    return Job(timeline, planned, prompt, timeline.steps or defaults.steps, image, notes, kept)


def require_complete(timeline: Timeline, kept_frames: int = 0) -> tuple[str, Path | Picture]:
    """Its prompt and first frame. Refuses a timeline that cannot be generated, without planning it."""
    frames = checked_length(timeline, kept_frames).pass_frames
    if timeline.prompt is None:
        raise InputError('a prompt is needed: add "prompt" to the timeline, or give `prompt`')
    if timeline.first_frame is None:
        raise InputError('a first frame is needed: add "first_frame" to the timeline, or give `first_frame`')
    if frames < grid.LEAST_DECODED_FRAMES:
        raise InputError(f"the VAE cannot decode fewer than {grid.LEAST_DECODED_FRAMES} frames, and this has {frames}")
    return timeline.prompt, timeline.first_frame


def image_paths(timelines: Iterable[Timeline]) -> set[Path]:
    """Resolved. An image in memory has none."""
    return {path.resolve() for path in {it.first_frame for it in timelines if isinstance(it.first_frame, Path)}}
