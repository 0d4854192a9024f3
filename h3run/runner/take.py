"""A take: the shot that keeps the start of a video, and goes on from there. Imports no torch."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from h3run import limits
from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.files import file_sha256
from h3run.loader.lora_choices import TURBO
from h3run.media.frames import Shown, own_frame
from h3run.media.prefix import Kept, can_be_copied, last_frame_before
from h3run.record.differences import model_identity
from h3run.record.record import Parent, Record
from h3run.record.run_files import RunFiles
from h3run.record.verify import own_record
from h3run.runner.shot import Shot
from h3run.schedule import grid
from h3run.schedule.editing import after_unknown_frames, extended, retaken, with_cues
from h3run.schedule.images import Size, load_image, pixels_sha256
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.schedule.sections import Section, sections_of
from h3run.schedule.timeline import LEVELS, Cue, Defaults, Timeline

SETTINGS = (
    "width",
    "height",
    "steps",
    "cfg_scale",
    "pass_frames",
    "wording",
)  # which a take has for its whole timeline
_SEEDS = 2**64


def take(
    video: Path,
    at: float | None,
    source: TimelineSource | None,
    defaults: Defaults,
    has_turbo: bool,
    strict: bool = False,
    **overrides: Any,
) -> Shot:
    """With no actions it is a retake. Times count from the cut, and what is left open is inherited."""
    record, sha256 = own_record(video)[0], file_sha256(video)
    last_kept, frames = _last_kept(video, record, at)
    given = {name: value for name, value in overrides.items() if value is not None}
    is_retake = source is None and not given.keys() & {"actions", *LEVELS}
    if is_retake:
        _check_retake(video, record, frames, given)
    source = {"preset": "still"} if is_retake else {} if source is None else source
    own, place = load_timeline(source, **given), place_of(source)
    if record is None and not (own.prompt or own.cues_by_frame.get(0, Cue(at=0)).prompt):
        raise InputError(f"{video} has no record that matches it, so it needs a prompt: give `prompt`", "prompt")
    with errors_in(place):
        whole = edited_timeline(record, frames, own, is_retake) if record else after_unknown_frames(own, frames)

    settings = _inherited(record, last_kept.size, defaults, has_turbo)
    settings |= {name: it for name, it in own if name in SETTINGS and name in own.model_fields_set and it is not None}
    images = {"first_frame": last_kept.pixels(), "last_frame": own.last_frame}
    notes = list(_notes_on_cues(record, frames, whole, is_retake)) if record else []
    if record and record.request.last_frame_sha256 and own.last_frame is None:
        if is_retake:
            images["last_frame"] = recorded_image(video, record, "last_frame")
        elif frames < record.plan.num_frames:
            notes.append("The video's last frame goes with the actions that are replaced. `last_frame` gives it again.")
    whole = whole.model_copy(update=settings | images).with_defaults(defaults)
    if own.first_frame is not None:
        notes.append("The timeline's first frame is not used: the new part starts from the last frame that is kept.")
    if not can_be_copied(video, size := whole.size(defaults)):
        notes.append(f"The kept frames are encoded again, once, as {size[0]}×{size[1]} at {grid.FPS} frames a second.")
    return Shot(
        whole,
        place,
        kept=Kept(video, sha256, frames),
        parent=record.as_parent(sha256, frames) if record else Parent(video_sha256=sha256, frames=frames),
        model=identity_of(record) if record else {},
        notes=tuple(notes),
    ).check(strict)


def recorded_image(video: Path, record: Record, name: str, given: Path | None = None) -> Path:
    """The first or last frame that a video was made from. It lies beside the video, unless it is `given`."""
    path, size = given or RunFiles(video).images[name], record.timeline.size(Defaults())
    if given is None and not path.is_file():
        raise InputError(f"{path} is missing. Put it back, or give the original image as `{name}`", name)
    if pixels_sha256(load_image(path, size, name)) != record.request.image_sha256s.get(name):
        raise InputError(f"{path} is not the {name.replace('_', ' ')} that {video.name} was made from", name)
    return path


def identity_of(record: Record) -> dict[str, Any]:
    return model_identity(record.build, record.request.video_shift, record.request.audio_shift)


def _last_kept(video: Path, record: Record | None, at: float | None) -> tuple[Shown, int]:
    """That frame, and how many are kept. The first always stays, since there must be one to go on from."""
    if at is not None and not 0 <= at <= limits.VIDEO_SECONDS:
        raise InputError(f"`at` must be from 0 to the video's length in seconds, not {at}", "at")
    asked = None if at is None else max(1, grid.frame_from(at))
    if record:
        frames = min(asked or record.plan.num_frames, record.plan.num_frames)
        last = own_frame(video, frames - 1)
    else:
        last, frames = last_frame_before(video, asked)
    if asked and frames < asked:
        raise InputError(f"`at` is {at:g} s, but {video} ends at {frames / grid.FPS:.2f} s", "at")
    return last, frames


def _check_retake(video: Path, record: Record | None, frames: int, given: dict[str, Any]) -> None:
    if stray := given.keys() & {"duration", "num_frames", "unit", "fps", "gaps", "pooling"}:
        raise InputError(f"a retake has the actions that it replaces, so `{min(stray)}` needs actions to go with it")
    if record is None:
        raise InputError(f"{video} has no record that matches it, so it needs actions: give a timeline or `actions`")
    if frames >= record.plan.num_frames:
        raise InputError(
            f"all of {video} is kept, so there is nothing to take again. "
            "Say where to cut with `at`, or go on with a timeline or `actions`"
        )
    if frames < record.all_passes[0].frames[0]:
        raise InputError(f"the actions of {video} are not known from the cut on: give a timeline or `actions`")


def edited_timeline(record: Record, frames: int, own: Timeline, is_retake: bool) -> Timeline:
    """The parent's timeline with a cue at the cut, and with what `own` gives from there on."""
    parent = record.timeline.model_copy(update={"last_frame": None})
    whole = retaken(parent, frames, record.cuts) if is_retake else extended(parent, frames, own)
    inherited, seed = _section_at(whole, frames), own.seed
    if is_retake and "seed" not in own.model_fields_set:
        seed = next(it for step in (1, 2) if (it := (record.seed + step) % _SEEDS) != inherited.seed)
    cut = Cue(at=0, prompt=None if own.prompt == inherited.prompt else own.prompt, seed=seed)
    return with_cues(whole, [cut, *(own.cues or ())], frames)


def _section_at(timeline: Timeline, frame: int) -> Section:
    return sections_of(timeline.model_copy(update={"width": None}), frame)[0]


def _notes_on_cues(record: Record, frames: int, whole: Timeline, is_retake: bool) -> Iterator[str]:
    """What the parent was asked from the cut on, and this take is not."""
    cues = record.timeline.cues_by_frame
    lost = [cue for frame, cue in cues.items() if (frame >= frames and cue.event) or (frame > frames and cue.prompt)]
    if not is_retake and (lost := [cue for cue in lost if not _says_the_same(cue, whole.cues_by_frame.get(cue.frame))]):
        times = ", ".join(f"{cue.at:g} s" for cue in lost[:5])
        yield f"The prompts and events that came after the cut ({times}) go with the actions that are replaced."
    cut_short = next((made for made in record.all_passes if made.frames[0] < frames < made.frames[1]), None)
    if cut_short and ("<d>" in cut_short.prompt or cues.get(cut_short.frames[0], Cue(at=0)).event):
        yield "The cut is in a pass that had speech or an event, which is not asked for again. `event_at` repeats it."


def _says_the_same(cue: Cue, other: Cue | None) -> bool:
    return other is not None and (cue.prompt or other.prompt, cue.event) == (other.prompt, other.event)


def _inherited(record: Record | None, size: Size, defaults: Defaults, has_turbo: bool) -> dict[str, Any]:
    if record is None:
        return dict(zip(("width", "height"), _size_for(size, defaults), strict=True))
    # With turbo added or taken away, the recorded steps are far too many, or too few.
    return {} if has_turbo == (TURBO in record.request.loras) else {"steps": None}


def _size_for(size: Size, defaults: Defaults) -> Size:
    """Its own if the model takes it, or else its shape at the model's usual area."""
    (width, height), row = size, grid.ROW_PIXELS
    if not (width % row or height % row) and width * height <= limits.VIDEO_PIXELS:
        return size
    scale = math.sqrt(defaults.width * defaults.height / (width * height))
    return max(1, round(width * scale / row)) * row, max(1, round(height * scale / row)) * row
