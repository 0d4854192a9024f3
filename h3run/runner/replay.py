"""Make a video again from its record."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from h3run.errors import InputError
from h3run.files import file_sha256
from h3run.media.prefix import Kept
from h3run.outputs.destination import Run, Saving, refuse_replacing
from h3run.outputs.naming import timeline_names, video_paths
from h3run.progress import silent
from h3run.record.differences import build_differences, differing_names, kernel_differences
from h3run.record.record import Record
from h3run.record.run_files import RunFiles
from h3run.record.verify import own_record
from h3run.runner.recorded_model import recorded_options
from h3run.runner.runner import Runner
from h3run.runner.shot import Shot
from h3run.runner.take import recorded_image
from h3run.schedule.reading import load_timeline


@dataclass(frozen=True)
class Replay:
    run: Run
    identical: bool  # the latents, bit for bit
    differences: list[str]


def replay(
    video: str | Path,
    out: str | Path,
    saving: Saving,
    *,
    first_frame: Path | None = None,
    last_frame: Path | None = None,
    allow_different_weights: bool = False,
    **runner_options: Any,
) -> Replay:
    """Options for the `Runner`, such as a `model` that has moved, replace the record's."""
    files = RunFiles(Path(video))
    record = files.read_record()
    request, then = record.request, record.build
    [path] = video_paths(timeline_names([files.video]), [], out)
    refuse_replacing(files.video, RunFiles(path))
    if path.exists() and not saving.overwrite:  # to keep it, as `generate` would, proves nothing
        raise InputError(f"{path} exists, and a replay must run again. Choose another `out`, or give `overwrite`")
    originals = {"first_frame": first_frame, "last_frame": last_frame}
    names = [name for name, image in originals.items() if image or name in request.image_sha256s]
    images = {name: recorded_image(files.video, record, name, originals[name]) for name in names}
    timeline, kept = load_timeline(request.timeline, **images), _kept(files.video, record)
    shot = Shot(timeline, None, request.meta, kept, record.parent, attempts=request.attempts, recorded=record).check()

    given = {name: value for name, value in runner_options.items() if value is not None}
    machine: dict[str, Any] = {"precision": then.precision, "device": "cpu" if then.device == "cpu" else None}
    runner = Runner(**machine | recorded_options(record, files.video, given, given.get("progress", silent)))
    now = runner.build
    changed = differing_names(then.weight_files, now.weight_files)
    if then.lora_sha256 != now.lora_sha256:
        changed.append("the LoRA")
    if then.loras != now.loras:
        changed.append("the further LoRAs")
    if changed and not allow_different_weights:
        raise InputError(
            f"the weights are not those of the record: {', '.join(changed[:5])} differ. "
            "Point `model`, `checkpoint` and `loras` at the originals, or give `allow_different_weights`"
        )

    run = runner.make(shot, runner.destination(shot, path, replace(saving, reuse=False)))
    again = run.read_record()
    differences = build_differences(then, again.build) + kernel_differences(record, again)
    latents, latents_again = ([made.latents_sha256 for made in it.result.passes] for it in (record, again))
    return Replay(run, latents == latents_again, differences)


def _kept(video: Path, record: Record) -> Kept | None:
    """An extension holds the frames that it kept, so it needs no parent."""
    if record.parent is None:
        return None
    if not video.is_file() or own_record(video)[0] is None:
        raise InputError(f"{video} is missing or was changed, and a replay takes the kept frames from it")
    return Kept(video, file_sha256(video), record.parent.frames)
