"""The runner: timelines in, videos and their records out."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any, Literal

from h3run import limits
from h3run.documents import errors_in
from h3run.errors import H3RunError, InputError, RunError
from h3run.files import file_sha256
from h3run.loader.card import is_full_size, read_card
from h3run.loader.lora_choices import LoraChoice, parse_loras
from h3run.loader.weights import locate
from h3run.model.hardware import choose_hardware
from h3run.model.model import Description, Model
from h3run.model.profiles import DEFAULT_PROFILE, load_profile
from h3run.model.sources import open_loras, open_sources, original_lora
from h3run.model.tensor_cache import TensorCache
from h3run.progress import Progress, cancellable, log, silent, stop_if
from h3run.record.differences import build_differences, run_differences
from h3run.record.naming import video_paths
from h3run.record.outputs import RunFiles, Saving
from h3run.record.ownership import SideFiles
from h3run.record.record import Build, Record, Request
from h3run.record.video import embedded_record
from h3run.record.workspace import Workspace
from h3run.resources import cache_folder
from h3run.routing.patch import DEFAULT_PATCH, Patch, load_patch
from h3run.runner.chain import Chain
from h3run.runner.failures import explain_failure
from h3run.runner.job import Job, prepare
from h3run.runner.joining import publish
from h3run.runner.recording import build_of, record_of
from h3run.runner.request import PassRequest, request_of, tokenize
from h3run.runner.sampling import sigmas_of
from h3run.runner.store import PassStore, StoredPass
from h3run.schedule.explain import describe_losses
from h3run.schedule.first_frame import pixels_sha256
from h3run.schedule.reading import TimelineSource

_ANY_PATCH_OR_PROFILE = {"patch_sha256": None, "profile": None}  # they share embeddings and modulation tables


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
        loras: Iterable[LoraChoice] = (),
        video_shift: float | None = None,
        audio_shift: float | None = None,
        patch: str | Path | Patch = DEFAULT_PATCH,
        precision: str | None = None,
        profile: str = DEFAULT_PROFILE,
        resident_blocks: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self._progress = progress
        self._patch = patch if isinstance(patch, Patch) else load_patch(patch)
        loras = parse_loras(loras)
        self.card = read_card(model, loras)
        self.shifts = _given_shifts(video_shift=video_shift, audio_shift=audio_shift)
        chosen_profile = load_profile(profile)
        hardware = choose_hardware(device, precision, chosen_profile)
        if not hardware.is_cuda and is_full_size(model):
            if device is None:
                raise InputError(
                    "H3-World needs a CUDA GPU: on a CPU one clip would take days. "
                    "`h3run doctor` checks this machine, and `model` mini runs anywhere"
                )
            log.warning("the full-size model is to run on a CPU, where a clip of the usual size takes days")
        self._weights = weights = locate(model, checkpoint, loras)
        sources, lora_sources = open_sources(weights), open_loras(weights)  # before hashing, which takes far longer
        self.build = build_of(weights, weights.identify(progress), self._patch, self.card, hardware, chosen_profile)
        description = Description(
            configs=replace(weights.configs, **self.shifts),
            sources=sources,
            loras=lora_sources,
            rules=self._patch.rules,
            hardware=hardware,
            profile=chosen_profile,
            cache=TensorCache(cache_folder() / "tensors", self.build.bearing_on_bits() | _ANY_PATCH_OR_PROFILE),
            resident_blocks=resident_blocks,
            origins={part: paths[0] for part, paths in weights.files.parts.items()},
        )
        self.model = Model(description)
        self.model.loras.refuse_renamed(lambda: original_lora(weights))

    def generate(
        self,
        timeline: TimelineSource,
        out: str | Path | None = None,
        *,
        overwrite: bool = False,
        save_latents: bool = False,
        embed_record: bool = False,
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
        return self.run(job, path, Saving(overwrite, save_latents, embed_record), progress=progress, cancel=cancel)

    def unload(self) -> None:
        """Give back the model's memory. The next video loads it again."""
        self.model.unload()

    def check(self, job: Job, path: Path, saving: Saving, inputs: Collection[Path] = ()) -> bool:
        """Refuse what can be refused before loading. True if the video is there already and is to be kept.

        `inputs` are the resolved paths of the images of a whole batch.
        """
        files = RunFiles(path)
        side, workspace = SideFiles(files), Workspace(files)
        if path.is_file() and not saving.overwrite:
            if reason := self.why_not_finished(job, files, saving):
                raise InputError(f"{path} exists, and {reason}. Choose another `out`, or replace it with `overwrite`")
            return True
        files.check_writable()
        side.check(job.first_frame, saving, inputs or [job.image_path])
        may_replace = saving.overwrite or workspace.finished_passes  # an interrupted run is about to finish its video
        if not may_replace and (orphan := next(filter(side.is_ours, (files.latents, files.overlay)), None)):
            raise InputError(f"{orphan} is left from an earlier video. Move it, or replace it with `overwrite`")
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
        files = RunFiles(path)
        workspace, request = Workspace(files), self._request(job, files)
        if self.check(job, path, saving):
            return keep(path)
        with workspace.claimed():
            if path.exists() and self.check(job, path, saving):  # another process just made it
                return keep(path)
            reporting = cancellable(progress or self._progress, cancel)
            following = [self.first_request(later) for later in upcoming]
            chain = Chain(self.model, PassStore(workspace.passes, self.build), reporting, following)
            passes: list[StoredPass] = []
            try:
                _tell_of_other_builds(workspace, request, self.build, path)
                for stored in chain.passes(job):
                    passes.append(stored)
                    if len(passes) == 1:
                        workspace.note_attempt(record_of(job, request, self.build, passes, "it has not finished"))
                publish(job, record_of(job, request, self.build, passes, None), passes, files, saving)
            except Exception as error:
                stop_if(cancel)  # a library may have turned a signal's exception into one of its own
                message = explain_failure(error)
                workspace.leave_failure(record_of(job, request, self.build, passes, message))
                if isinstance(error, H3RunError):
                    raise
                raise RunError(message) from error
        return Run("ok", path, files.record)

    def first_request(self, job: Job) -> PassRequest:
        return request_of(job, 0, job.first_frame, sigmas_of(self.model.description.configs, job.steps))

    def why_not_finished(self, job: Job, files: RunFiles, saving: Saving) -> str | None:
        side = SideFiles(files)
        if side.record is None:
            return "has no record that can be read"
        if differing := run_differences(side.record, self._request(job, files), self.build):
            return f"was made from another request, which differs in: {', '.join(differing)}"
        if side.record.result.video_sha256 != file_sha256(files.video):
            return "does not match a record beside it"
        if saving.embed_record and embedded_record(files.video) is None:
            return "has no record inside it"
        return "its latents were not saved" if saving.save_latents and not side.is_ours(files.latents) else None

    def _request(self, job: Job, files: RunFiles) -> Request:
        return Request(
            timeline=job.timeline.model_dump(mode="json", exclude_none=True) | {"first_frame": files.first_frame.name},
            first_frame_sha256=pixels_sha256(job.first_frame),
            model=self._weights.model,
            checkpoint=self._weights.checkpoint,
            loras=[lora.name for lora in self._weights.further],
            **self.shifts,
            patch=self._patch.name,
            patch_text=self._patch.text,
        )


def _given_shifts(**shifts: float | None) -> dict[str, Any]:
    given = {name: shift for name, shift in shifts.items() if shift is not None}
    for name, shift in given.items():
        if not 0 < shift <= limits.SHIFT:
            raise InputError(f"`{name}` must be above 0 and at most {limits.SHIFT}, not {shift}")
    return given


def keep(video: Path) -> Run:
    """For a video that is finished already."""
    files = RunFiles(video)
    Workspace(files).tidy()
    return Run("skipped", video, files.record)


def _tell_of_other_builds(workspace: Workspace, request: Request, build: Build, video: Path) -> None:
    """Their passes have other bits, so they are made again. They stay until the video is finished."""
    if not (passes := workspace.finished_passes):
        return
    attempts = workspace.attempts
    differences = [build_differences(it.build, build) for it in attempts if not run_differences(it, request, build)]
    if not attempts:
        differences = [["an earlier release"]]
    if differences and all(differences):
        log.warning(
            f"{video}: its finished passes ({passes}) are from another build ({'; '.join(differences[0])}), so it "
            "starts again. To go on from them, stop now and use that build"
        )
