"""The runner: timelines in, videos and their records out."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from PIL import Image

from h3run import caches, limits
from h3run.documents import errors_in
from h3run.errors import H3RunError, InputError, RunError
from h3run.files import json_sha256
from h3run.loader.card import is_full_size, read_card
from h3run.loader.digests import signature
from h3run.loader.lora_choices import LoraChoice, has_turbo, parse_loras
from h3run.loader.weights import locate
from h3run.model.driver import why_no_card
from h3run.model.hardware import choose_hardware
from h3run.model.model import Description, Model
from h3run.model.profiles import DEFAULT_PROFILE, load_profile
from h3run.model.tensor_cache import TensorCache
from h3run.model.weights.sources import open_loras, open_sources, original_lora
from h3run.outputs.naming import take_paths, timeline_names, video_paths
from h3run.outputs.workspace import Workspace
from h3run.progress import Progress, cancellable, log, silent
from h3run.record.record import Request
from h3run.record.run_files import RunFiles, Saving
from h3run.routing.patch import DEFAULT_PATCH, Patch, load_patch
from h3run.runner.chain import Chain
from h3run.runner.destination import Destination, Run
from h3run.runner.distributed import distributed
from h3run.runner.failures import explaining_failures
from h3run.runner.footage import Footage, Video, actions_of
from h3run.runner.job import Job, prepare
from h3run.runner.joining import SoundJoiner, publish, shown_frames_of
from h3run.runner.one_pass import OnFrames, load_for
from h3run.runner.recording import build_of, record_of
from h3run.runner.request import PassRequest, request_of, tokenize
from h3run.runner.sampling import sigmas_of
from h3run.runner.store import PassStore, StoredPass
from h3run.runner.take import cut_video, prepare_take
from h3run.schedule.explain import describe_losses
from h3run.schedule.first_frame import pixels_sha256
from h3run.schedule.reading import TimelineSource

_NO_BEARING_ON_TENSORS = dict.fromkeys(("patch_sha256", "profile", "processes"))  # embeddings and modulation tables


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
        self.card, self.has_turbo = read_card(model, loras), has_turbo(loras)
        caches.limit_bytes()  # a mistake in it must not wait for a finished pass
        self.shifts = _given_shifts(video_shift=video_shift, audio_shift=audio_shift)
        chosen_profile = load_profile(profile)
        hardware = choose_hardware(device, precision, chosen_profile)
        if not hardware.is_cuda and is_full_size(model):
            if device is None:
                raise InputError(
                    f"H3-World needs a CUDA GPU, since on a CPU one clip would take days: {why_no_card()}. "
                    "`model` mini runs anywhere"
                )
            log.warning("the full-size model is to run on a CPU, where a clip of the usual size takes days")
        self._weights = weights = locate(model, checkpoint, loras)
        as_found = {path: signature(path) for path in weights.files.named.values()}
        sources, lora_sources = open_sources(weights, progress), open_loras(weights)  # before the far longer hashing
        self.build = build_of(weights, weights.identify(progress), self._patch, self.card, hardware, chosen_profile)
        description = Description(
            configs=replace(weights.configs, **self.shifts),
            sources=sources,
            loras=lora_sources,
            rules=self._patch.rules,
            hardware=hardware,
            profile=chosen_profile,
            cache=TensorCache(caches.TENSORS, self.build.bearing_on_bits() | _NO_BEARING_ON_TENSORS),
            resident_blocks=resident_blocks,
            origins={part: paths[0] for part, paths in weights.files.parts.items()},
        )
        self.model = Model(description)
        # The configs were read before the hashing, and the tokenizer after it. The build must name what was read.
        if changed := next((path for path, found in as_found.items() if signature(path) != found), None):
            raise RunError(f"{changed} changed while the weights were hashed. Give the same command again")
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
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Run:
        """`out` is an .mp4 path or a folder. Overrides, such as `seed=3`, replace the timeline's fields.

        Setting `cancel`, from any thread, raises `Cancelled` here within a step. Finished passes are kept.
        """
        job = _warned(prepare(timeline, self.card.defaults, strict, **overrides))
        [path] = video_paths(
            timeline_names([Path(timeline) if isinstance(timeline, str | PathLike) else None]), [], out
        )
        return self.run(job, path, Saving(overwrite, save_latents, embed_record, reuse=reuse), (), progress, cancel)

    def extend(
        self,
        video: str | Path | Run,
        timeline: TimelineSource | None = None,
        out: str | Path | None = None,
        *,
        at: float | None = None,
        overwrite: bool = False,
        save_latents: bool = False,
        embed_record: bool = False,
        strict: bool = False,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Run:
        """Keep a video's frames before `at` seconds, and go on with a timeline. With no actions it is a retake."""
        cut = cut_video(video.video if isinstance(video, Run) else video, at)
        job = _warned(prepare_take(cut, timeline, self.card.defaults, self.has_turbo, strict, **overrides))
        [path] = take_paths(cut.kept.video, [], out)
        for note in job.notes:
            log.warning(note)
        return self.run(job, path, Saving(overwrite, save_latents, embed_record, reuse=reuse), (), progress, cancel)

    def render(
        self,
        timeline: TimelineSource,
        *,
        strict: bool = False,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Video:
        """As `generate`, but the video stays in memory."""
        job = _warned(prepare(timeline, self.card.defaults, strict, **overrides))
        frames = np.empty((job.plan.num_frames, *job.first_frame.size[::-1], 3), np.uint8)
        passes, sounds = [], []
        for index, (stored, footage) in enumerate(self._footage(job, reuse, progress, cancel)):
            frames[slice(*job.plan.new_frames(index))] = footage.frames
            passes.append(stored)
            sounds.append(footage.sound)
        record = record_of(job, self._request(job), self.build, passes, None)
        return Video(frames, np.hstack(sounds), footage.sample_rate, actions_of(job.plan), record, job, passes)

    def render_passes(
        self,
        timeline: TimelineSource,
        *,
        strict: bool = False,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Iterator[Footage]:
        """As `render`, a pass at a time, each made when it is asked for. One after another, they are the video."""
        job = _warned(prepare(timeline, self.card.defaults, strict, **overrides))
        return (footage for _, footage in self._footage(job, reuse, progress, cancel))

    def load(self) -> None:
        """Load the model now, for a video of its usual size, and not when the first one is asked for."""
        blank = Image.new("RGB", (self.card.defaults.width, self.card.defaults.height))
        job = prepare({"preset": "forward", "prompt": "A man.", "first_frame": blank}, self.card.defaults)
        with explaining_failures(None), self.model.hardware.running():
            distributed(load_for, self.model, request=self.first_request(job), upcoming=(), progress=self._progress)

    def unload(self) -> None:
        """Give back the model's memory. The next video loads it again."""
        distributed(Model.unload, self.model)

    def destination(self, job: Job, path: Path, saving: Saving) -> Destination:
        return Destination(job, self._request(job), self.build, RunFiles(path), saving)

    def check(self, job: Job, path: Path, saving: Saving, inputs: Collection[Path] = ()) -> bool:
        """Refuse what can be refused before loading. True if the video is there already and is to be kept."""
        if self.destination(job, path, saving).check(inputs):
            return True
        with errors_in(path):
            tokenize(self.model, self.first_request(job))
        return False

    def run(
        self,
        job: Job,
        path: Path,
        saving: Saving,
        upcoming: Sequence[Job] = (),
        progress: Progress | None = None,
        cancel: Event | None = None,
        on_sketch: OnFrames | None = None,
        on_pass: Callable[[StoredPass], None] = lambda stored: None,
    ) -> Run:
        """Make one video, going on from any passes that an interrupted run of it finished.

        `upcoming` are checked jobs that may follow. They change no result.
        """
        destination = self.destination(job, path, saving)
        files, request, workspace = destination.files, destination.request, Workspace(destination.files)
        if self.check(job, path, saving):
            return destination.keep()
        with workspace.claimed():
            if path.exists() and destination.check():  # another process just made it
                return destination.keep()
            reporting = cancellable(progress or self._progress, cancel)
            store = PassStore(workspace.passes, self.build, saving.reuse)
            chain = Chain(self.model, store, reporting, [self.first_request(later) for later in upcoming], on_sketch)
            passes: list[StoredPass] = []
            try:
                with explaining_failures(cancel):
                    destination.tell_of_other_builds()
                    for stored in chain.passes(job):
                        passes.append(stored)
                        on_pass(stored)
                        if len(passes) == 1:
                            workspace.note_attempt(record_of(job, request, self.build, passes, "it has not finished"))
                    publish(job, record_of(job, request, self.build, passes, None), passes, files, saving)
            except H3RunError as error:
                workspace.leave_failure(record_of(job, request, self.build, passes, str(error)))
                raise
        return Run("ok", path, files.record, reused_passes=sum(stored.reused for stored in passes))

    def missing_passes(self, job: Job, path: Path, saving: Saving) -> set[str]:
        """Those that a run would have to make, each under a name that is the same in any run. It loads nothing."""
        if self.destination(job, path, saving).check():
            return set()
        chain = Chain(self.model, PassStore(None, self.build, saving.reuse), silent)
        return {json_sha256([name, self.build.bearing_on_bits()]) for name in chain.missing(job)}

    def first_request(self, job: Job) -> PassRequest:
        return request_of(job, 0, job.first_frame, sigmas_of(self.model.description.configs, job.steps))

    def _footage(
        self, job: Job, reuse: bool, progress: Progress | None, cancel: Event | None
    ) -> Iterator[tuple[StoredPass, Footage]]:
        chain = Chain(self.model, PassStore(None, self.build, reuse), cancellable(progress or self._progress, cancel))
        plan, actions, joiner = job.plan, actions_of(job.plan), SoundJoiner(job.plan)
        with explaining_failures(cancel):
            for index, (stored, frames) in enumerate(chain.passes_with_frames(job)):
                shown, told = shown_frames_of(plan, index), actions[slice(*plan.new_frames(index))]
                yield (
                    stored,
                    Footage(frames[shown.start : shown.stop], joiner.add(stored), stored.notes.sample_rate, told),
                )

    def _request(self, job: Job) -> Request:
        return Request(
            timeline=job.timeline.model_dump(mode="json", exclude_none=True, exclude={"first_frame"}),
            first_frame_sha256=pixels_sha256(job.first_frame),
            model=self._weights.model,
            checkpoint=self._weights.checkpoint,
            loras=[lora.name for lora in self._weights.further],
            **self.shifts,
            patch=self._patch.name,
            patch_text=self._patch.text,
            meta=job.meta,
        )


def _warned(job: Job) -> Job:
    if any(slot.lost_input for slot in job.plan.slots):
        warnings.warn("\n".join(["some input is lost:", *describe_losses(job.plan)]), stacklevel=3)
    return job


def _given_shifts(**shifts: float | None) -> dict[str, Any]:
    given = {name: shift for name, shift in shifts.items() if shift is not None}
    for name, shift in given.items():
        if not 0 < shift <= limits.SHIFT:
            raise InputError(f"`{name}` must be above 0 and at most {limits.SHIFT}, not {shift}")
    return given
