"""The runner: timelines in, videos and their records out."""

import shutil
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch

from h3run.documents import errors_in
from h3run.errors import H3RunError, InputError, RunError, is_disk_full
from h3run.files import file_sha256, json_sha256
from h3run.loader.blueprint import open_sources
from h3run.loader.folder import is_full_size, read_card
from h3run.loader.hardware import choose_hardware
from h3run.loader.pin import load_pin
from h3run.loader.profiles import DEFAULT_PROFILE, load_profile
from h3run.loader.tensor_cache import TensorCache
from h3run.loader.weights import locate
from h3run.progress import Progress, silent
from h3run.record import provenance, video
from h3run.record.outputs import RunFiles, pixels_sha256, video_paths
from h3run.record.record import Build, Record, Request, Result, mask_hashes, run_differences
from h3run.resources import cache_folder
from h3run.routing.patch import DEFAULT_PATCH, Patch, load_patch
from h3run.runner.chain import make_passes
from h3run.runner.job import Job, prepare
from h3run.runner.passes import FinishedPass, PassStore
from h3run.runner.pipeline import Pipeline
from h3run.runner.stopwatch import Stopwatch
from h3run.schedule.explain import describe_losses
from h3run.schedule.reading import TimelineSource


@dataclass(frozen=True)
class Run:
    """`skipped` means that the video was there already, made from the same request."""

    status: Literal["ok", "skipped", "failed"]
    video: Path
    record: Path
    error: str | None = None

    def read_record(self) -> Record:
        return RunFiles(self.video).read_record()


class Runner:
    """Checks and hashes the weights when made, loads them for the first video, and keeps them for the next."""

    def __init__(
        self,
        model: str | Path | None = None,
        device: str | None = None,
        *,
        checkpoint: str | Path | None = None,
        patch: str | Path | Patch = DEFAULT_PATCH,
        precision: str | None = None,
        profile: str = DEFAULT_PROFILE,
        resident_blocks: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self._progress = progress
        self._patch = patch if isinstance(patch, Patch) else load_patch(patch)
        self.card = read_card(model)
        chosen_profile = load_profile(profile)
        hardware = choose_hardware(device, precision, chosen_profile)
        if not hardware.is_cuda and is_full_size(model):
            raise InputError(
                "H3-World needs a CUDA GPU: its 33 billion parameters are too many for a CPU. "
                "`h3run doctor` checks this machine, and `--model mini` runs anywhere"
            )
        self._weights = locate(model, checkpoint)
        sources = open_sources(self._weights)
        identity, pin = self._weights.identify(progress), load_pin()
        self.build = Build(
            version=provenance.version(),
            source_sha256=provenance.source_sha256(),
            commit=provenance.commit(),
            upstream_commit=pin.upstream_commit,
            patch_sha256=self._patch.sha256,
            lora_sha256=identity.lora_sha256,
            weights_sha256=identity.weights_sha256,
            weight_files=identity.files,
            pinned=self._patch.sha256 == pin.patch_sha256 and identity.pinned,
            model_notice=self.card.notice,
            packages=provenance.package_versions(),
            device=str(hardware.device),
            device_name=hardware.name,
            precision=hardware.precision,
            profile=chosen_profile.name,
        )
        context = self.build.model_dump(
            include={"source_sha256", "weights_sha256", "packages", "device_name", "precision"}
        )
        cache = TensorCache(cache_folder() / "tensors", context)
        self.pipeline = Pipeline(
            self._weights.folder, sources, self._patch.rules, hardware, chosen_profile, cache, resident_blocks
        )

    def generate(
        self,
        timeline: TimelineSource,
        out: str | Path | None = None,
        *,
        overwrite: bool = False,
        save_latents: bool = False,
        strict: bool = False,
        **overrides: Any,
    ) -> Run:
        """`out` is an .mp4 path or a folder. Overrides, such as `seed=3`, replace the timeline's fields."""
        job = prepare(timeline, self.card.defaults, strict, **overrides)
        if any(slot.lost_input for slot in job.plan.slots):
            warnings.warn("\n".join(["some input is lost:", *describe_losses(job.plan)]), stacklevel=2)
        [path] = video_paths([Path(timeline) if isinstance(timeline, str | PathLike) else None], [], out)
        return self.run(job, path, overwrite, save_latents)

    def check(self, job: Job, path: Path, overwrite: bool = False, save_latents: bool = False) -> bool:
        """Refuse what can be refused before loading. True if the video is there already and is to be kept."""
        files = RunFiles(path)
        if path.is_file() and not overwrite:
            if reason := self._why_not_finished(job, files, save_latents):
                raise InputError(f"{path} exists, and {reason}. Choose another --out, or replace it with --overwrite")
            return True
        files.check_writable()
        if not overwrite and (orphan := files.orphan()):
            raise InputError(f"{orphan} is left from an earlier video. Move it away, or replace it with --overwrite")
        if job.would_lose_image(files.first_frame):
            raise InputError(
                f"{files.first_frame} is this run's own input, and would be replaced. Choose another --out"
            )
        with errors_in(path):
            self.pipeline.tokens(job, 0, job.first_frame)
        files.check_room(job.disk_bytes)
        return False

    def run(self, job: Job, path: Path, overwrite: bool = False, save_latents: bool = False) -> Run:
        """Make one video, going on from any passes that an interrupted run of it finished."""
        files, skipped = RunFiles(path), Run("skipped", path, RunFiles(path).record)
        if self.check(job, path, overwrite, save_latents):
            return skipped
        with files.claimed():
            if path.exists() and self.check(job, path, overwrite, save_latents):  # another process just made it
                return skipped
            request, watch = self._request(job, files), Stopwatch(self.pipeline.hardware)
            # Passes are reused only by the same request on the same build, whichever card made them.
            key = json_sha256([request.model_dump(), self.build.model_dump(exclude={"device", "commit", "pinned"})])
            store = PassStore(files.workspace / key[:16], job.plan)
            try:
                make_passes(self.pipeline, job, store, watch, self._progress)
                self._publish(job, self._record(job, request, store.finished, watch), store, files, save_latents)
            except Exception as error:
                message = explain_failure(error)
                files.leave_failure(self._record(job, request, store.finished, watch, message))
                if isinstance(error, H3RunError):
                    raise
                raise RunError(message) from error
        return Run("ok", path, files.record)

    def _why_not_finished(self, job: Job, files: RunFiles, save_latents: bool) -> str | None:
        try:
            record = files.read_record()
        except InputError:
            return "has no record that can be read"
        if differing := run_differences(record, self._request(job, files), self.build):
            return f"was made from another request, which differs in: {', '.join(differing)}"
        if record.result.video_sha256 != file_sha256(files.video):
            return "does not match a record beside it"
        return "its latents were not saved" if save_latents and not files.latents.exists() else None

    def _request(self, job: Job, files: RunFiles) -> Request:
        return Request(
            timeline=job.timeline.model_dump(mode="json", exclude_none=True) | {"first_frame": files.first_frame.name},
            first_frame_sha256=pixels_sha256(job.first_frame),
            model=self._weights.model,
            checkpoint=self._weights.checkpoint,
            patch=self._patch.name,
            patch_text=self._patch.text,
        )

    def _record(
        self, job: Job, request: Request, passes: Sequence[FinishedPass], watch: Stopwatch, error: str | None = None
    ) -> Record:
        routing = [branch for finished in passes for branch in finished.routing]
        observed = {
            "attention_kernel": dict.fromkeys(kernel for branch in routing for kernel in branch.kernels),
            "placement": dict.fromkeys(finished.placement for finished in passes),
        }
        seconds: Counter[str] = Counter()
        for finished in passes:
            seconds.update(finished.seconds)
        return Record(
            seed=job.timeline.seed,
            clauses=job.plan.clauses,
            mask_sha256=mask_hashes(routing, job.plan),
            build=self.build.model_copy(update={name: " + ".join(seen) or None for name, seen in observed.items()}),
            request=request,
            plan=job.plan,
            routing=routing,
            result=Result(
                status="failed" if error else "ok",
                error=error,
                ended=datetime.now(UTC).isoformat(timespec="seconds"),
                passes=[finished.result for finished in passes],
                seconds={stage: round(spent, 3) for stage, spent in seconds.items()},
                peak_gpu_bytes=watch.peak_gpu_bytes,
                peak_ram_bytes=watch.peak_ram_bytes,
            ),
        )

    def _publish(self, job: Job, record: Record, store: PassStore, files: RunFiles, save_latents: bool) -> None:
        staged = RunFiles(files.workspace / "staged.mp4")
        staged.latents.unlink(missing_ok=True)
        video.join(staged.video, store.pieces_with_sound(), store.finished[0].sample_rate, record.model_dump_json())
        record = record.with_video_hash(file_sha256(staged.video))
        staged.record.write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")
        job.first_frame.save(staged.first_frame)
        if save_latents:
            store.write_latents(staged.latents)
            shutil.copymode(staged.record, staged.latents)  # safetensors makes its files private
        files.publish(staged)


def explain_failure(error: Exception) -> str:
    again = "then give the same command again: finished passes are kept"
    if isinstance(error, H3RunError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory. Stop other programs on the card or lower --resident-blocks, {again}"
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"out of RAM. Free some, {again}"
    if is_disk_full(error):
        return f"the disk is full. Free some space, {again}"
    return f"{type(error).__name__}: {error}"
