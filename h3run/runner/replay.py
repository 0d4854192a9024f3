"""Make a video again from its record."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h3run.errors import InputError
from h3run.record.differences import build_differences, differing_names, kernel_differences
from h3run.record.naming import video_paths
from h3run.record.outputs import RunFiles, Saving
from h3run.routing.patch import Patch
from h3run.runner.job import prepare
from h3run.runner.runner import Run, Runner
from h3run.schedule.first_frame import pixels_sha256
from h3run.schedule.timeline import Defaults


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
    allow_different_weights: bool = False,
    **runner_options: Any,
) -> Replay:
    """Options for the `Runner`, such as a `model` that has moved, replace the record's."""
    files = RunFiles(Path(video))
    record = files.read_record()
    request, then = record.request, record.build
    [path] = video_paths([files.video], [], out)
    if RunFiles(path.resolve()).record == RunFiles(files.video.resolve()).record:
        raise InputError("a replay cannot replace its original: choose another `out`")
    if path.exists() and not saving.overwrite:  # to keep it, as `generate` would, proves nothing
        raise InputError(f"{path} exists, and a replay must run again. Choose another `out`, or give `overwrite`")
    if first_frame is None and not files.first_frame.is_file():
        raise InputError(f"{files.first_frame} is missing. Put it back, or give the original image as `first_frame`")
    job = prepare(request.timeline, Defaults(), first_frame=first_frame or files.first_frame)
    if pixels_sha256(job.first_frame) != request.first_frame_sha256:
        raise InputError(f"{job.timeline.first_frame} is not the first frame that {files.video.name} was made from")

    recorded: dict[str, Any] = {
        "model": request.model,
        "checkpoint": request.checkpoint,
        "loras": list(zip(request.loras, (lora.strength for lora in then.loras), strict=False)),
        "video_shift": request.video_shift,
        "audio_shift": request.audio_shift,
        "patch": Patch.parse(request.patch, request.patch_text),
        "precision": then.precision,
        "profile": then.profile,
        "device": "cpu" if then.device == "cpu" else None,
    }
    runner = Runner(**recorded | {name: value for name, value in runner_options.items() if value is not None})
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

    run = runner.run(job, path, saving)
    again = run.read_record()
    differences = build_differences(then, again.build) + kernel_differences(record, again)
    if again.clauses != record.clauses:
        differences.append("this build turns the timeline into other clauses")
    latents, latents_again = ([made.latents_sha256 for made in it.result.passes] for it in (record, again))
    return Replay(run, latents == latents_again, differences)
