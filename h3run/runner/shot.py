"""A shot: all that decides one video, besides the machine. Imports no torch."""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.media.prefix import Kept
from h3run.outputs.destination import Destination, Saving
from h3run.record.record import Parent, Record
from h3run.record.run_files import RunFiles
from h3run.schedule import grid
from h3run.schedule.explain import describe_losses
from h3run.schedule.first_frame import Size, check_first_frame, first_frame_notes, load_first_frame
from h3run.schedule.plan import Plan
from h3run.schedule.planner import checked_length, plan, refuse_lost_input
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.schedule.timeline import Defaults, Picture, Timeline

_MP4_BYTES_PER_PIXEL = 0.4  # in the passes and again in the video: twice what real footage takes
_PASS_BYTES_PER_ROW = 400


@dataclass(frozen=True, eq=False)
class Shot:
    """It is planned, and its image decoded, only when that is asked for. So a batch of thousands starts at once."""

    timeline: Timeline  # with its size and steps filled in
    place: str | None = None  # where it is written, for messages
    meta: Any = None
    kept: Kept | None = None
    parent: Parent | None = None
    notes: tuple[str, ...] = ()
    most_frames: int | None = None

    def check(self, strict: bool = False, check_image: Callable[..., None] = check_first_frame) -> "Shot":
        """Refuse what can be refused without the model. Unless `strict`, this is far quicker than planning."""
        with errors_in(self.place):
            frames = checked_length(self.timeline, self.kept_frames).pass_frames
            if self.timeline.prompt is None:
                raise InputError('a prompt is needed: add "prompt" to the timeline, or give `prompt`', "prompt")
            check_image(self._picture, self.size)
            if frames < grid.LEAST_DECODED_FRAMES:
                least = grid.LEAST_DECODED_FRAMES
                raise InputError(f"the VAE cannot decode fewer than {least} frames, and this has {frames}")
            if strict:
                refuse_lost_input(copy(self).plan)
        return self

    def with_seed(self, seed: int | None) -> "Shot":
        if seed is None:
            return self
        other = replace(self, timeline=load_timeline(self.timeline, seed=seed))
        vars(other)["first_frame"] = self.first_frame  # a large photo is slow to decode again
        return other

    @cached_property
    def plan(self) -> Plan:
        planned = plan(self.timeline, kept_frames=self.kept_frames)
        return planned.model_copy(
            update={"num_frames": min(self.most_frames or planned.num_frames, planned.num_frames)}
        )

    @cached_property
    def first_frame(self) -> Image.Image:
        """As the model sees it. In a take it is the last frame that is kept."""
        with errors_in(self.place):
            return load_first_frame(self._picture, self.size)

    @property
    def size(self) -> Size:
        return self.timeline.size(Defaults())

    @property
    def kept_frames(self) -> int:
        return self.kept.frames if self.kept else 0

    @property
    def remarks(self) -> list[str]:
        """All that its user should know before it runs."""
        return [*describe_losses(self.plan), *self.plan.notes, *self.notes, *self.image_notes]

    @property
    def image_notes(self) -> list[str]:
        name = "picture that is kept" if self.kept else "first frame"
        return first_frame_notes(self._picture, self.first_frame.size, name)

    @property
    def disk_bytes(self) -> int:
        """A generous guess at the finished video and its passes."""
        pixels = self.size[0] * self.size[1]
        rows = self.plan.passes * self.plan.slots_in_pass * pixels // grid.ROW_PIXELS**2
        return int(self.plan.num_frames * pixels * _MP4_BYTES_PER_PIXEL + rows * _PASS_BYTES_PER_ROW)

    def destination(self, asked: Record, video: Path, saving: Saving, inputs: Collection[Path] = ()) -> Destination:
        inputs, original = inputs or image_paths([self]), self.kept.video if self.kept else None
        return Destination(RunFiles(video), saving, asked, self.first_frame, original, self.disk_bytes, inputs)

    @property
    def _picture(self) -> Path | Picture:
        if self.timeline.first_frame is None:
            advice = 'add "first_frame" to the timeline, or give `first_frame`'
            raise InputError(f"a first frame is needed: {advice}", "first_frame")
        return self.timeline.first_frame


def new_shot(source: TimelineSource, defaults: Defaults, strict: bool = False, **overrides: Any) -> Shot:
    return Shot(load_timeline(source, **overrides).with_defaults(defaults), place_of(source)).check(strict)


def image_paths(shots: Collection[Shot]) -> set[Path]:
    """Resolved. An image in memory has none."""
    images = (shot.timeline.first_frame for shot in shots)
    return {path.resolve() for path in {image for image in images if isinstance(image, Path)}}
