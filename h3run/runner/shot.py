"""A shot: a whole video's timeline, the model that must make it, and any frames that are kept. Imports no torch."""

import warnings
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from h3run import limits
from h3run.documents import errors_in, validate
from h3run.errors import InputError
from h3run.media.prefix import Kept
from h3run.outputs.destination import Destination, Saving
from h3run.record.record import Parent, Record
from h3run.record.run_files import RunFiles
from h3run.schedule import grid
from h3run.schedule.editing import with_cues
from h3run.schedule.explain import describe_losses
from h3run.schedule.images import Size, check_image, load_image, notes_on_image
from h3run.schedule.plan import Plan
from h3run.schedule.planner import plan_from, refuse_lost_input
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.schedule.sections import Section, sections_of
from h3run.schedule.timeline import Cue, Defaults, Timeline

_MP4_BYTES_PER_PIXEL = 0.4  # in the passes and again in the video: twice what real footage takes
_PASS_BYTES_PER_ROW = 400


@dataclass(frozen=True, eq=False)
class Shot:
    """It is planned, and its image decoded, only when that is asked for. So a batch of thousands starts at once."""

    timeline: Timeline  # of the whole video, with its size and steps filled in
    place: str | None = None  # where it is written, for messages
    meta: Any = None
    kept: Kept | None = None
    parent: Parent | None = None
    stepped_frames: int = 0  # which an episode's earlier steps made
    model: Mapping[str, Any] = field(default_factory=dict)  # the parts of a `model_identity` that it must be made by
    notes: tuple[str, ...] = ()
    attempts: int = 1  # at each pass, until one follows its keys
    recorded: Record | None = None  # of a video that is made again

    def check(self, strict: bool = False, check_image: Callable[..., None] = check_image) -> "Shot":
        """Refuse what can be refused without the model. Unless `strict`, this is far quicker than planning."""
        with errors_in(self.place):
            sections = sections_of(self.timeline, self.kept_frames)
            frames = min(section.length.pass_frames for section in sections)
            if sections[0].prompt is None:
                raise InputError('a prompt is needed: add "prompt" to the timeline, or give `prompt`', "prompt")
            if self.timeline.first_frame is None:
                advice = 'add "first_frame" to the timeline, or give `first_frame`'
                raise InputError(f"a first frame is needed: {advice}", "first_frame")
            for name, image in self.timeline.images.items():
                check_image(image, self.size, name)
            if frames < grid.LEAST_DECODED_FRAMES:
                least = grid.LEAST_DECODED_FRAMES
                raise InputError(f"the VAE cannot decode fewer than {least} frames, and this has {frames}")
            if strict:
                refuse_lost_input(copy(self).plan)
        return self

    def with_attempts(self, attempts: int) -> "Shot":
        if type(attempts) is not int or not 1 <= attempts <= limits.ATTEMPTS:
            found = f"`attempts` must be a whole number from 1 to {limits.ATTEMPTS}, not {attempts!r:.60}"
            raise InputError(found, "attempts")
        return replace(self, attempts=attempts)

    def with_seed(self, seed: int | None) -> "Shot":
        if seed is None:
            return self
        if self.kept:
            timeline = with_cues(self.timeline, [validate(Cue, {"at": 0, "seed": seed})], self.kept.frames)
        else:
            timeline = load_timeline(self.timeline, seed=seed)
        other = replace(self, timeline=timeline)
        vars(other)["images"] = self.images  # a large photo is slow to decode again
        return other

    @cached_property
    def sections(self) -> list[Section]:
        return sections_of(self.timeline, self.kept_frames)

    @cached_property
    def plan(self) -> Plan:
        return self.recorded.whole_plan() if self.recorded else plan_from(self.timeline, self.kept_frames)

    @cached_property
    def images(self) -> dict[str, Image.Image]:
        """The first frame and any last frame, as the model sees them."""
        with errors_in(self.place):
            return {name: load_image(image, self.size, name) for name, image in self.timeline.images.items()}

    @property
    def first_frame(self) -> Image.Image:
        """In a take it is the last frame that is kept."""
        return self.images["first_frame"]

    @property
    def prompt(self) -> str | None:
        """With `seed`, that of the first frame that is made."""
        return self.sections[0].prompt

    @property
    def seed(self) -> int:
        return self.sections[0].seed

    @property
    def has_written_clauses(self) -> bool:
        """Or written phrases. Either may be refused by the patch, and is its user's own text."""
        return bool(self.timeline.wording) or any(section.actions.clauses is not None for section in self.sections)

    @property
    def size(self) -> Size:
        return self.timeline.size(Defaults())

    @property
    def kept_frames(self) -> int:
        return self.kept.frames if self.kept else self.stepped_frames

    @property
    def remarks(self) -> list[str]:
        """All that its user should know before it runs."""
        return [*describe_losses(self.plan), *self.plan.notes, *self.notes, *self.image_notes]

    @property
    def image_notes(self) -> list[str]:
        names = {name: "picture that is kept" if self.kept and name == "first_frame" else name for name in self.images}
        given = self.timeline.images
        return [note for name in names for note in notes_on_image(given[name], self.size, names[name])]

    @property
    def disk_bytes(self) -> int:
        """A generous guess at the finished video and its passes."""
        pixels = self.size[0] * self.size[1]
        rows = sum(grid.slot_count(it.pass_frames) for it in self.plan.chain) * pixels // grid.ROW_PIXELS**2
        return int(self.plan.num_frames * pixels * _MP4_BYTES_PER_PIXEL + rows * _PASS_BYTES_PER_ROW) * self.attempts

    def require_model(self, identity: Mapping[str, Any]) -> None:
        if differing := [f"`{name}`" for name, own in self.model.items() if identity[name] != own]:
            raise InputError(
                f"the video was made with other settings or files for {' and '.join(differing)}. Give those that its "
                "record names, or give `allow_different_weights` to go on with these",
                "allow_different_weights",
            )

    def destination(self, asked: Record, video: Path, saving: Saving, inputs: Collection[Path] = ()) -> Destination:
        inputs, original = inputs or image_paths([self]), self.kept.video if self.kept else None
        return Destination(RunFiles(video), saving, asked, self.images, original, self.disk_bytes, inputs)


def new_shot(source: TimelineSource, defaults: Defaults, strict: bool = False, **overrides: Any) -> Shot:
    return Shot(load_timeline(source, **overrides).with_defaults(defaults), place_of(source)).check(strict)


def warned(shot: Shot) -> Shot:
    """For Python's callers, who see no plan unless they ask for one."""
    if any(slot.lost_input for slot in shot.plan.slots):
        warnings.warn("\n".join(["some input is lost:", *describe_losses(shot.plan)]), stacklevel=3)
    return shot


def image_paths(shots: Collection[Shot]) -> set[Path]:
    """Resolved. An image in memory has none."""
    images = (image for shot in shots for image in shot.timeline.images.values())
    return {path.resolve() for path in {image for image in images if isinstance(image, Path)}}
