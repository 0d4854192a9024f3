"""One pass: a request in, frames and sound out. It writes no output file."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from h3run.files import arrays_sha256
from h3run.media.video import Frames, Sound
from h3run.model.memory.placement import Demand
from h3run.model.model import Model
from h3run.model.sequence import Branch
from h3run.model.vaes import encode_image
from h3run.parallel.group import Group
from h3run.progress import Progress, Stage, silent
from h3run.record.record import Part, Probed, StoredLayout
from h3run.routing.layout import Layout
from h3run.routing.probe import probe
from h3run.runner.noise import initial_noise
from h3run.runner.preview import Sketcher
from h3run.runner.request import PassRequest
from h3run.runner.sampling import denoise, velocity_of
from h3run.runner.stopwatch import Stopwatch

OnFrames = Callable[[Frames], None]


class MadePass(Part):
    """What a record says of a pass, in whichever video it is."""

    seed: int
    prompt: str
    first_frame_sha256: str
    latents_sha256: str
    evaluations: int
    kernels: dict[str, str]
    probed: list[Probed]
    seconds: dict[str, float]
    placement: str
    peak_gpu_bytes: int | None
    sample_rate: int


@dataclass(frozen=True)
class Pass:
    frames: Frames
    sound: Sound
    video_latents: NDArray[np.float32]
    audio_latents: NDArray[np.float32]
    made: MadePass


def make_pass(
    model: Model,
    request: PassRequest,
    progress: Progress = silent,
    upcoming: Sequence[PassRequest] = (),
    on_frames: OnFrames = lambda frames: None,
    on_sketch: OnFrames | None = None,
) -> Pass:
    """`upcoming` are passes that may follow: room is left for them, and their texts are encoded along with this one's.

    `on_frames` gets the frames a few at a time, as they are decoded, and `on_sketch` a rough picture of each slot
    after every step. To cancel, raise from `progress`.
    """
    hardware, kernels = model.hardware, model.kernels
    tokens = request.branches
    with hardware.running():
        watch = Stopwatch(hardware)
        with watch.stage("load"):
            load_for(model, request, upcoming, progress)
        vaes = model.vaes

        with watch.stage("encode_text"):
            following = [branch for later in upcoming for branch in later.branches]
            texts = model.embedder.embed(tokens, following, progress)
        with watch.stage("condition"):
            images = torch.cat([encode_image(vaes.video, image) for image in tokens[0].images], dim=2)
            branches = [
                branch_of(model, branch.layout, text, images, hardware.group)
                for branch, text in zip(tokens, texts, strict=True)
            ]
        with watch.stage("probe"):
            probed = [_probed(model, branch, is_negative=index > 0) for index, branch in enumerate(branches)]
        with watch.stage("modulation"):
            velocity = velocity_of(model, branches, request.sigmas, request.guidance, progress)

        with watch.stage("denoise"):
            noise = initial_noise(request.seed, tokens[0].layout, model.config, hardware.device)
            evaluated = model.description.profile.evaluated_steps(request.sigmas.steps)
            on_estimate = on_sketch and _sketching(Sketcher(request.image, images[:, :, :1]), on_sketch)
            latents = denoise(velocity, noise, request.sigmas, evaluated, progress, on_estimate)
        with watch.stage("decode"):
            frames = _decode(model, latents.video, request.frames, progress, on_frames)
        with watch.stage("decode_audio"):
            sound = vaes.decode_audio(latents.audio)

        video_latents, audio_latents = (part.cpu().numpy() for part in latents)
        made = MadePass(
            seed=request.seed,
            prompt=request.prompt,
            first_frame_sha256=request.image_sha256,
            latents_sha256=arrays_sha256(video_latents, audio_latents),
            evaluations=len(evaluated),
            kernels=kernels.names(),
            probed=probed,
            seconds=watch.seconds,
            placement=str(model.placement),
            peak_gpu_bytes=watch.peak_gpu_bytes,
            sample_rate=vaes.audio.config.sampling_rate,
        )
    return Pass(frames, sound, video_latents, audio_latents, made)


def branch_of(model: Model, layout: Layout, texts: Sequence[Tensor], images: Tensor, group: Group) -> Branch:
    merge, form = model.kernels["merge"], model.kernels["blocks"]
    return Branch(model.transformer.module, layout, texts, images, model.rules, merge, form, group)


def decode_again(model: Model, request: PassRequest, latents: NDArray[np.float32], progress: Progress) -> Frames:
    with model.hardware.running():
        load_for(model, request, (), progress)
        return _decode(model, torch.tensor(latents, device=model.hardware.device), request.frames, progress)


def _sketching(sketcher: Sketcher, on_sketch: OnFrames) -> Callable[[Tensor], None]:
    return lambda latents: on_sketch(sketcher.sketch(latents))


def _decode(
    model: Model, latents: Tensor, frames: int, progress: Progress, on_frames: OnFrames = lambda frames: None
) -> Frames:
    clips: list[Frames] = []
    progress(Stage.DECODE, 0, frames)
    for clip in model.vaes.decode_video(latents, model.kernels["decoder"]):
        on_frames(clip)
        clips.append(clip)
        progress(Stage.DECODE, sum(map(len, clips)), frames)
    return np.concatenate(clips)


def load_for(model: Model, request: PassRequest, upcoming: Sequence[PassRequest], progress: Progress) -> None:
    ahead = [Demand(later.largest_layout.rows, later.sigmas.steps) for later in upcoming]
    model.load(request.largest_layout, request.sigmas.steps, ahead, progress)


def _probed(model: Model, branch: Branch, is_negative: bool) -> Probed:
    layout = branch.layout
    seen = probe(model.transformer.module, branch.rows.routes, layout, model.rules)
    return Probed(
        branch="negative" if is_negative else "positive",
        rows=layout.rows,
        layout=StoredLayout.of(layout),
        mask_sha256=layout.mask_sha256(model.rules.reads),
        **asdict(seen),
    )
