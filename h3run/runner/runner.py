"""The runner: timelines in, videos and their records out."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

from PIL import Image

from h3run import caches, limits
from h3run.documents import errors_in
from h3run.errors import H3RunError, InputError, RunError
from h3run.files import json_sha256
from h3run.loader.card import card_of
from h3run.loader.digests import signature
from h3run.loader.lora_choices import LoraChoice, has_turbo, parse_loras
from h3run.loader.model_files import COMPACT
from h3run.loader.weights import locate
from h3run.model.driver import why_no_card
from h3run.model.hardware import Hardware, choose_hardware
from h3run.model.model import Description, Model
from h3run.model.profiles import DEFAULT_PROFILE, load_profile
from h3run.model.tensor_cache import TensorCache
from h3run.model.weights.sources import open_loras, open_sources, original_lora
from h3run.outputs.destination import Destination, Run, Saving
from h3run.outputs.naming import timeline_names, video_paths
from h3run.outputs.take_names import take_name
from h3run.outputs.workspace import Workspace
from h3run.progress import Progress, cancellable, log, silent
from h3run.record.differences import model_identity
from h3run.record.record import Record, Request
from h3run.record.run_files import AnyVideo, RunFiles, as_file
from h3run.routing.patch import DEFAULT_PATCH, Patch, load_patch
from h3run.runner.chain import Chain
from h3run.runner.distributed import distributed
from h3run.runner.episode import Episode
from h3run.runner.failures import explaining_failures
from h3run.runner.joining import publish
from h3run.runner.one_pass import OnFrames, load_for
from h3run.runner.recording import build_of, record_of, with_passes
from h3run.runner.request import PassRequest, request_of
from h3run.runner.shot import Shot, new_shot, warned
from h3run.runner.store import PassStore, ReadOnlyStore, StoredPass
from h3run.runner.take import take
from h3run.runner.video import Video, parts_of, rendered
from h3run.schedule.images import pixels_sha256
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
        caches.limit_bytes()  # a mistake in it must not wait for a finished pass
        self.shifts = _given_shifts(video_shift=video_shift, audio_shift=audio_shift)
        chosen_profile = load_profile(profile)
        hardware = choose_hardware(device, precision, chosen_profile)
        is_a_download = model in (None, COMPACT)
        if is_a_download:  # before it is found to be missing, which is the lesser trouble
            _check_full_size_can_run(hardware, device)
        self._weights = weights = locate(model, checkpoint, loras)
        if not is_a_download and weights.configs.is_full_size:
            _check_full_size_can_run(hardware, device)
        self.card, self.has_turbo = card_of(model, None if is_a_download else weights.files, loras), has_turbo(loras)
        as_found = {path: signature(path) for path in weights.files.named.values()}
        sources, lora_sources = open_sources(weights, progress), open_loras(weights)  # before the far longer hashing
        self.build = build_of(weights, weights.identify(progress), self._patch, self.card, hardware, chosen_profile)
        self.identity = model_identity(self.build, **self.shifts)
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
        attempts: int = 1,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Run:
        """`out` is an .mp4 path or a folder. Overrides, such as `seed=3`, replace the timeline's fields.

        With `attempts` above 1, a pass that does not follow its keys is made again with another seed.
        Setting `cancel`, from any thread, raises `Cancelled` here within a step. Finished passes are kept.
        """
        shot = warned(new_shot(timeline, self.card.defaults, strict, **overrides).with_attempts(attempts))
        [path] = video_paths(timeline_names([Path(shot.place) if shot.place else None]), [], out)
        saving = Saving(overwrite, save_latents, embed_record, reuse=reuse)
        return self.make(shot, self.destination(shot, path, saving), progress=progress, cancel=cancel)

    def extend(
        self,
        video: AnyVideo,
        timeline: TimelineSource | None = None,
        out: str | Path | None = None,
        *,
        at: float | None = None,
        allow_different_weights: bool = False,
        overwrite: bool = False,
        save_latents: bool = False,
        embed_record: bool = False,
        strict: bool = False,
        attempts: int = 1,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Run:
        """Keep a video's frames before `at` seconds, and go on with a timeline. With no actions it is a retake.

        It is refused if another model than this runner's made the video, unless `allow_different_weights`.
        """
        saving = Saving(overwrite, save_latents, embed_record, reuse=reuse)
        if out is None and isinstance(video, Video | Episode):
            out = Path()
        with as_file(video) as parent:
            shot = take(parent, at, timeline, self.card.defaults, self.has_turbo, strict, **overrides)
            shot = warned((replace(shot, model={}) if allow_different_weights else shot).with_attempts(attempts))
            _, [path] = self.take_paths(shot, [], out, overwrite)
            destination = self.destination(shot, path, saving)
            for note in shot.notes:
                log.warning(note)
            return self.make(shot, destination, progress=progress, cancel=cancel)

    def take_paths(
        self, shot: Shot, seeds: Sequence[int], out: str | Path | None, overwrite: bool
    ) -> tuple[Path, list[Path]]:
        """A take's name, and its video for each seed. Unless `out` names it, it has the first number that is free."""
        assert shot.kept
        name = take_name(shot.kept.video, out, self.asked(shot), bool(seeds), overwrite)
        return name, video_paths([name.stem], seeds, name)

    def render(
        self,
        timeline: TimelineSource,
        *,
        strict: bool = False,
        attempts: int = 1,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Video:
        """As `generate`, but the video stays in memory."""
        shot = warned(new_shot(timeline, self.card.defaults, strict, **overrides).with_attempts(attempts))
        with explaining_failures(cancel):
            passes, video = rendered(shot, self.chain(None, reuse, progress, cancel))
        return replace(video, record=with_passes(self.asked(shot), shot.plan, passes), _made_of=(shot, passes))

    def render_passes(
        self,
        timeline: TimelineSource,
        *,
        strict: bool = False,
        attempts: int = 1,
        reuse: bool = True,
        progress: Progress | None = None,
        cancel: Event | None = None,
        **overrides: Any,
    ) -> Iterator[Video]:
        """As `render`, a pass at a time, each made when it is asked for. One after another, they are the video."""
        shot = warned(new_shot(timeline, self.card.defaults, strict, **overrides).with_attempts(attempts))

        def parts() -> Iterator[Video]:
            with explaining_failures(cancel):
                yield from (part for _, part in parts_of(shot, self.chain(None, reuse, progress, cancel)))

        return parts()

    def start(self, *, strict: bool = False, attempts: int = 1, reuse: bool = True, **fields: Any) -> Episode:
        """A shot to make step by step. `fields` are a timeline's, without actions: `first_frame`, `prompt`, `seed`…"""
        return Episode(self, fields, strict, attempts, reuse)

    def load(self) -> None:
        """Load the model now, for a video of its usual size, and not when the first one is asked for."""
        blank = Image.new("RGB", (self.card.defaults.width, self.card.defaults.height))
        shot = new_shot({"preset": "forward", "prompt": "A man.", "first_frame": blank}, self.card.defaults)
        with explaining_failures(None), self.model.hardware.running():
            distributed(
                load_for, self.model, request=request_of(self.model, shot), upcoming=(), progress=self._progress
            )

    def unload(self) -> None:
        """Give back the model's memory. The next video loads it again."""
        distributed(Model.unload, self.model)

    def destination(self, shot: Shot, path: Path, saving: Saving, inputs: Collection[Path] = ()) -> Destination | Run:
        """Refuses what can be refused before loading. Gives a `Run` if the video is there already and is to be kept."""
        destination = shot.destination(self.asked(shot), path, saving, inputs)
        shot.require_model(self.identity)
        if destination.check():
            return destination.keep()
        if shot.has_written_clauses:  # those that keys make are never too short
            with errors_in(path):
                for index in range(shot.plan.passes):
                    request_of(self.model, shot, index)
        return destination

    def make(
        self,
        shot: Shot,
        destination: Destination | Run,
        upcoming: Sequence[PassRequest] = (),
        progress: Progress | None = None,
        cancel: Event | None = None,
        on_sketch: OnFrames | None = None,
        on_attempt: Callable[[StoredPass], None] = lambda stored: None,
        on_pass: Callable[[StoredPass], None] = lambda stored: None,
    ) -> Run:
        """Make one video, going on from any passes that an interrupted run of it finished.

        `upcoming` are passes that may follow. They change no result.
        """
        if isinstance(destination, Run):
            return destination
        workspace, asked = Workspace(destination.files), destination.asked
        with workspace.claimed():
            if destination.files.video.exists() and destination.check():  # another process just made it
                return destination.keep()
            chain = self.chain(workspace.passes, destination.saving.reuse, progress, cancel)
            chain = replace(chain, upcoming=upcoming, on_sketch=on_sketch, on_attempt=on_attempt)
            passes: list[StoredPass] = []
            try:
                with explaining_failures(cancel):
                    destination.tell_of_other_builds()
                    for stored in chain.passes(shot):
                        passes.append(stored)
                        on_pass(stored)
                        if len(passes) == 1:
                            workspace.note_run(with_passes(asked, shot.plan, passes, "it has not finished"))
                    return publish(shot, passes, destination)
            except H3RunError as error:
                workspace.leave_failure(with_passes(asked, shot.plan, passes, str(error)))
                raise

    def missing_passes(self, shot: Shot, path: Path, saving: Saving) -> set[str]:
        """Those that a run would have to make, each under a name that is the same in any run. It loads nothing."""
        if shot.destination(self.asked(shot), path, saving).check():
            return set()
        return {json_sha256([name, self.build.bearing_on_bits()]) for name in self.unmade_passes(shot, path, saving)}

    def unmade_passes(self, shot: Shot, path: Path, saving: Saving) -> set[str]:
        """Of a video that is not finished: those that are neither cached nor left by an interrupted run."""
        store = ReadOnlyStore(Workspace(RunFiles(path)).passes, self.build, saving.reuse)
        return set(Chain(self.model, store, silent).missing(shot))

    def chain(self, folder: Path | None, reuse: bool, progress: Progress | None, cancel: Event | None) -> Chain:
        """It keeps its passes in `folder`, or else in memory."""
        return Chain(self.model, PassStore(folder, self.build, reuse), cancellable(progress or self._progress, cancel))

    def asked(self, shot: Shot) -> Record:
        """Its record, before any pass is made."""
        request = Request(
            timeline=shot.timeline.without_images(),
            **{f"{name}_sha256": pixels_sha256(image) for name, image in shot.images.items()},
            attempts=shot.attempts,
            model=self._weights.model,
            checkpoint=self._weights.checkpoint,
            loras=[lora.name for lora in self._weights.further],
            **self.shifts,
            patch=self._patch.name,
            patch_text=self._patch.text,
            meta=shot.meta,
        )
        return record_of(shot, request, self.build)


def _check_full_size_can_run(hardware: Hardware, device: str | None) -> None:
    if not hardware.is_cuda:
        if device is None:
            raise InputError(
                f"H3-World needs a CUDA GPU, since on a CPU one clip would take days: {why_no_card()}. "
                "`model` mini runs anywhere"
            )
        log.warning("the full-size model is to run on a CPU, where a clip of the usual size takes days")


def _given_shifts(**shifts: float | None) -> dict[str, Any]:
    given = {name: shift for name, shift in shifts.items() if shift is not None}
    for name, shift in given.items():
        if not 0 < shift <= limits.SHIFT:
            raise InputError(f"`{name}` must be above 0 and at most {limits.SHIFT}, not {shift}")
    return given
