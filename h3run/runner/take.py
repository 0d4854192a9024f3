"""A take: a shot that keeps the start of a video, and goes on from there. Imports no torch."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from h3run import limits
from h3run.errors import InputError
from h3run.files import file_sha256
from h3run.loader.lora_choices import TURBO
from h3run.media.frames import Shown, own_frame
from h3run.media.prefix import Kept, can_be_copied, last_frame_before
from h3run.record.record import Parent, Record
from h3run.record.verify import own_record
from h3run.routing.patch import Patch
from h3run.runner.shot import Shot
from h3run.schedule import grid
from h3run.schedule.first_frame import Size
from h3run.schedule.plan import Plan
from h3run.schedule.reading import TimelineSource, load_timeline, place_of
from h3run.schedule.timeline import Defaults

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
    """With no timeline, `preset` or `actions`, it is a retake. What is left open comes from the video's record."""
    record, sha256 = own_record(video)[0], file_sha256(video)
    last_frame, frames = _last_kept(video, record, at)
    given = {name: value for name, value in overrides.items() if value is not None}
    is_retake = source is None and not given.keys() & {"preset", "actions", "segments"}
    notes: list[str] = []
    if is_retake:
        if stray := given.keys() & {"duration", "num_frames"}:
            raise InputError(f"a retake is as long as what it replaces, so `{min(stray)}` needs actions to go with it")
        source, notes = _recorded_actions(video, record, frames)
    own = load_timeline(source or {"preset": "still"}, **given)
    if own.first_frame is not None:
        notes.append("The timeline's first frame is not used: the new part starts from the last frame that is kept.")

    inherited = _inherited(record, last_frame.size, defaults, has_turbo)
    left_open = {name: value for name, value in inherited.items() if getattr(own, name) is None}
    if "cfg_scale" not in own.model_fields_set:
        left_open["cfg_scale"] = inherited.get("cfg_scale")
    if own.prompt is None and record is None:
        raise InputError(f"{video} has no record that matches it, so it needs a prompt: give `prompt`")
    timeline = load_timeline(own, **left_open, first_frame=last_frame.pixels()).with_defaults(defaults)
    if not can_be_copied(video, size := timeline.size(defaults)):
        notes.append(f"The kept frames are encoded again, once, as {size[0]}×{size[1]} at {grid.FPS} frames a second.")
    parent = (
        record.as_parent(sha256, frames) if record else Parent(video_sha256=sha256, frames=frames, slots=[], passes=[])
    )
    most = record.plan.num_frames if record and is_retake else None
    return Shot(timeline, place_of(source or {}), None, Kept(video, sha256, frames), parent, tuple(notes), most).check(
        strict
    )


def _last_kept(video: Path, record: Record | None, at: float | None) -> tuple[Shown, int]:
    """That frame, and how many are kept. The first always stays, since there must be one to go on from."""
    if at is not None and not 0 <= at <= limits.VIDEO_SECONDS:
        raise InputError(f"`at` must be from 0 to the video's length in seconds, not {at}")
    asked = None if at is None else max(1, grid.frame_from(at))
    if record:
        frames = min(asked or record.plan.num_frames, record.plan.num_frames)
        last = own_frame(video, frames - 1)
    else:
        last, frames = last_frame_before(video, asked)
    if asked and frames < asked:
        raise InputError(f"`at` is {at:g} s, but {video} ends at {frames / grid.FPS:.2f} s")
    return last, frames


def model_settings(record: Record) -> dict[str, Any]:
    """The `Runner`'s options that decide what a record's model computes."""
    request, build = record.request, record.build
    return {
        "model": request.model,
        "checkpoint": request.checkpoint,
        "loras": list(zip(request.loras, (lora.strength for lora in build.loras), strict=False)),
        "video_shift": request.video_shift,
        "audio_shift": request.audio_shift,
        "patch": Patch.parse(request.patch, request.patch_text),
        "profile": build.profile,
    }


def _inherited(record: Record | None, size: Size, defaults: Defaults, has_turbo: bool) -> dict[str, Any]:
    if record is None:
        return dict(zip(("width", "height"), _size_for(size, defaults), strict=True))
    request = record.request
    names = ["prompt", "width", "height", "cfg_scale"]
    if has_turbo == (TURBO in request.loras):  # else the recorded steps are far too few, or too many
        names.append("steps")
    return {name: request.timeline.get(name) for name in names}


def _size_for(size: Size, defaults: Defaults) -> Size:
    """Its own if the model takes it, or else its shape at the model's usual area."""
    (width, height), row = size, grid.ROW_PIXELS
    if not (width % row or height % row) and width * height <= limits.VIDEO_PIXELS:
        return size
    scale = math.sqrt(defaults.width * defaults.height / (width * height))
    return max(1, round(width * scale / row)) * row, max(1, round(height * scale / row)) * row


def _recorded_actions(video: Path, record: Record | None, start: int) -> tuple[dict[str, Any], list[str]]:
    """A timeline of what the model was told from the cut on, with the next seed, and notes on it."""
    if record is None:
        raise InputError(f"{video} has no record that matches it, so it needs actions: give a timeline or `actions`")
    if start >= record.plan.num_frames:
        raise InputError(
            f"all of {video} is kept, so there is nothing to take again. "
            "Say where to cut with `at`, or go on with a timeline or `actions`"
        )
    whole, seed = record.whole_plan(), {"seed": (record.seed + 1) % _SEEDS}
    if None in (keys := whole.frame_keys()[start:]):
        actions, notes = _recorded_clauses(whole, start, video)
        return actions | seed, notes
    pass_frames = record.plan.pass_frames
    one_pass = {"num_frames": pass_frames} if len(keys) < pass_frames != grid.TRAINED_FRAMES else {}
    return segments_of(keys) | one_pass | seed, []


def segments_of(frame_keys: Sequence[str | None]) -> dict[str, Any]:
    """A timeline's actions, from each frame's keys. Where those are not known there is a gap."""
    segments, start = [], 0
    for keys, frames in groupby(frame_keys):
        end = start + len(list(frames))
        if keys is not None:
            segments.append({"start": start, "end": end, "keys": keys})
        start = end
    return {"unit": "frames", "segments": segments}


def _recorded_clauses(whole: Plan, start: int, video: Path) -> tuple[dict[str, Any], list[str]]:
    """For clauses that keys cannot make: each new slot takes the one at its middle."""
    told = [slot.clause if slot else None for slot in whole.frame_slots()[start:]]
    frames = grid.valid_frame_counts(max(len(told) + 1, grid.LEAST_DECODED_FRAMES))[-1]
    if not whole.clauses and not any(told):
        return {"clauses": [], "num_frames": frames}, []
    if None in told:
        raise InputError(f"the actions of {video} are not known from the cut on: give a timeline or `actions`")
    middles = [(grid.slot_start(slot) + grid.slot_start(slot + 1)) // 2 - 1 for slot in range(grid.slot_count(frames))]
    clauses = [told[min(max(frame, 0), len(told) - 1)] for frame in middles]
    lost = [clause for clause in dict.fromkeys(told) if clause not in clauses]
    return {"clauses": clauses}, [f"After this cut no slot is left for the clause {clause!r}." for clause in lost]
