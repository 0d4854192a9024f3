"""The runner: timelines in, videos and their records out."""

import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any, Literal

import torch

from h3run.documents import errors_in
from h3run.errors import H3RunError, InputError, RunError, is_disk_full
from h3run.files import file_sha256
from h3run.loader.folder import is_full_size, read_card
from h3run.loader.pin import load_pin
from h3run.loader.weights import locate
from h3run.model.blueprint import open_sources
from h3run.model.hardware import choose_hardware
from h3run.model.model import Description, Model
from h3run.model.profiles import DEFAULT_PROFILE, load_profile
from h3run.model.tensor_cache import TensorCache
from h3run.progress import Progress, cancellable, log, silent, stop_if
from h3run.record import provenance, video
from h3run.record.differences import run_differences
from h3run.record.outputs import RunFiles, Saving, pixels_sha256, video_paths
from h3run.record.record import Build, Record, Request
from h3run.resources import cache_folder
from h3run.routing.patch import DEFAULT_PATCH, Patch, load_patch
from h3run.runner import joining
from h3run.runner.chain import Chain
from h3run.runner.job import Job, prepare
from h3run.runner.recording import record_of
from h3run.runner.request import PassRequest, request_of, tokenize
from h3run.runner.sampling import sigmas_of
from h3run.runner.store import PassStore, StoredPass
from h3run.schedule.explain import describe_losses
from h3run.schedule.reading import TimelineSource

_DECIDES_CACHED_TENSORS = {
    "source_sha256",
    "weights_sha256",
    "lora_sha256",
    "loras",
    "packages",
    "device_name",
    "precision",
}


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
    """Checks and hashes the weights when made, loads them for the first video, and keeps them for the next.

    Threads may share it: they take turns, a pass at a time.
    """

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
            if device is None:
                raise InputError(
                    "H3-World needs a CUDA GPU: on a CPU one clip would take days. "
                    "`h3run doctor` checks this machine, and `model` mini runs anywhere"
                )
            log.warning("the full-size model is to run on a CPU, where a clip of the usual size takes days")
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
        cache = TensorCache(cache_folder() / "tensors", self.build.model_dump(include=_DECIDES_CACHED_TENSORS))
        rules = self._patch.rules
        self.model = Model(
            Description(self._weights.folder, sources, rules, hardware, chosen_profile, cache, resident_blocks)
        )

    def generate(
        self,
        timeline: TimelineSource,
        out: str | Path | None = None,
        *,
        overwrite: bool = False,
        save_latents: bool = False,
        strict: bool = False,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Run:
        """`out` is an .mp4 path or a folder. Overrides, such as `seed=3`, replace the timeline's fields.

        Setting `cancel`, from any thread, raises `Cancelled` here within a step. Finished passes are kept.
        """
        job = prepare(timeline, self.card.defaults, strict, **overrides)
        if any(slot.lost_input for slot in job.plan.slots):
            warnings.warn("\n".join(["some input is lost:", *describe_losses(job.plan)]), stacklevel=2)
        [path] = video_paths([Path(timeline) if isinstance(timeline, str | PathLike) else None], [], out)
        return self.run(job, path, Saving(overwrite, save_latents), progress=progress, cancel=cancel)

    def unload(self) -> None:
        """Give back the model's memory. The next video loads it again."""
        self.model.unload()

    def check(self, job: Job, path: Path, saving: Saving) -> bool:
        """Refuse what can be refused before loading. True if the video is there already and is to be kept."""
        files = RunFiles(path)
        if path.is_file() and not saving.overwrite:
            if reason := self._why_not_finished(job, files, saving.save_latents):
                raise InputError(f"{path} exists, and {reason}. Choose another `out`, or replace it with `overwrite`")
            return True
        files.check_writable()
        if not saving.overwrite and (orphan := files.orphan()):
            raise InputError(f"{orphan} is left from an earlier video. Move it away, or replace it with `overwrite`")
        if job.would_lose_image(files.first_frame):
            raise InputError(
                f"{files.first_frame} is this run's own input, and would be replaced. Choose another `out`"
            )
        with errors_in(path):
            tokenize(self.model, self.first_request(job))
        files.check_room(job.disk_bytes)
        return False

    def run(
        self,
        job: Job,
        path: Path,
        saving: Saving,
        upcoming: Sequence[Job] = (),
        progress: Progress | None = None,
        cancel: Event | None = None,
    ) -> Run:
        """Make one video, going on from any passes that an interrupted run of it finished.

        `upcoming` are checked jobs that may follow. They change no result.
        """
        files, skipped = RunFiles(path), Run("skipped", path, RunFiles(path).record)
        if self.check(job, path, saving):
            return skipped
        with files.claimed():
            if path.exists() and self.check(job, path, saving):  # another process just made it
                return skipped
            request, store = self._request(job, files), PassStore(files.passes, self.build)
            reporting = cancellable(progress or self._progress, cancel)
            chain = Chain(self.model, store, reporting, [self.first_request(later) for later in upcoming])
            passes: list[StoredPass] = []
            try:
                passes.extend(chain.passes(job))
                _publish(job, record_of(job, request, self.build, passes, None), passes, files, saving)
            except Exception as error:
                stop_if(cancel)  # a library may have turned a signal's exception into one of its own
                message = explain_failure(error)
                files.leave_failure(record_of(job, request, self.build, passes, message))
                if isinstance(error, H3RunError):
                    raise
                raise RunError(message) from error
        return Run("ok", path, files.record)

    def first_request(self, job: Job) -> PassRequest:
        return request_of(job, 0, job.first_frame, sigmas_of(self._weights.folder, job.steps))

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


def _publish(job: Job, record: Record, passes: Sequence[StoredPass], files: RunFiles, saving: Saving) -> None:
    staged = RunFiles(files.workspace / "staged.mp4")
    staged.latents.unlink(missing_ok=True)
    video.join(staged.video, joining.pieces(passes, job.plan), passes[0].notes.sample_rate, record.model_dump_json())
    record = record.with_result(video_sha256=file_sha256(staged.video))
    staged.record.write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")
    job.first_frame.save(staged.first_frame)
    if saving.save_latents:
        joining.write_latents(staged.latents, passes)
        shutil.copymode(staged.record, staged.latents)  # safetensors makes its files private
    files.publish(staged)


def explain_failure(error: Exception) -> str:
    again = "then give the same command again: finished passes are kept"
    if isinstance(error, H3RunError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory. Stop other programs on the card or lower `resident_blocks`, {again}"
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"out of RAM. Free some, {again}"
    if is_disk_full(error):
        return f"the disk is full. Free some space, {again}"
    return f"{type(error).__name__}: {error}"
