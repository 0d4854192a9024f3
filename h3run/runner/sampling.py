"""The denoising loop."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from diffusers import MiniMaxH3Scheduler
from torch import Tensor

from h3run.loader.folder import Configs
from h3run.model.model import Model
from h3run.model.modulation import embed_times, timesteps
from h3run.model.sequence import Branch, Latents
from h3run.model.vaes import require_finite
from h3run.progress import Progress, Stage

Velocity = Callable[[Latents, int], Latents]


class Sigmas(NamedTuple):
    """Each goes from 1 down to 0, and has one more than the steps."""

    video: tuple[float, ...]
    audio: tuple[float, ...]

    @property
    def steps(self) -> int:
        return len(self.video) - 1


def sigmas_of(configs: Configs, steps: int) -> Sigmas:
    def schedule(shift: float) -> tuple[float, ...]:
        scheduler = MiniMaxH3Scheduler(shift=shift)
        scheduler.set_timesteps(steps + 1)
        return tuple(scheduler.sigmas.tolist())

    return Sigmas(schedule(configs.video_shift), schedule(configs.audio_shift))


def velocity_of(
    model: Model, branches: Sequence[Branch], sigmas: Sigmas, guidance: float, progress: Progress
) -> Velocity:
    """The model as the sampler sees it. A second branch is the negative one."""
    transformer, device = model.transformer, model.hardware.device
    times = timesteps(*torch.tensor(sigmas)[:, :-1]).to(device)
    tables, embedded_times = model.modulation.tables(times, progress), embed_times(transformer.module, times)

    def velocity(latents: Latents, step: int) -> Latents:
        step_tables = tables[step].to(device)

        def along(branch: Branch) -> Latents:
            with closing(iter(transformer.blocks)) as blocks:
                return branch.velocity(latents, blocks, step_tables, embedded_times[step])

        positive, *negative = map(along, branches)
        return Latents(*map(partial(guided, scale=guidance), positive, *negative)) if negative else positive

    return velocity


def guided(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return negative + scale * (positive - negative)


def denoise(
    velocity: Velocity,
    latents: Latents,
    sigmas: Sigmas,
    evaluated_steps: Sequence[int],
    progress: Progress,
    on_estimate: Callable[[Tensor], None] | None = None,
) -> Latents:
    """Euler steps for video and audio together. A velocity carries on through any steps that are not evaluated.

    `on_estimate` gets the video latents that each step is heading for.
    """
    steps, (video_sigmas, audio_sigmas) = sigmas.steps, torch.tensor(sigmas)
    progress(Stage.DENOISE, 0, len(evaluated_steps))
    for done, (step, until) in enumerate(zip(evaluated_steps, [*evaluated_steps[1:], steps], strict=True), 1):
        moving = velocity(latents, step)
        latents = Latents(
            latents.video + (video_sigmas[step] - video_sigmas[until]) * moving.video,
            latents.audio + (audio_sigmas[step] - audio_sigmas[until]) * moving.audio,
        )
        for name, values in latents._asdict().items():
            require_finite(values, f"{name} latents at step {step + 1} of {steps}")
        if on_estimate:
            on_estimate(latents.video + video_sigmas[until] * moving.video)
        progress(Stage.DENOISE, done, len(evaluated_steps))
    return latents
