"""The denoising loop."""

from collections.abc import Callable, Sequence
from pathlib import Path

from diffusers import MiniMaxH3Scheduler
from torch import Tensor

from h3run.errors import RunError
from h3run.loader.folder import CONFIG_FILES, read_json
from h3run.progress import Progress
from h3run.runner.sequence import Latents

Velocity = Callable[[Latents, int], Latents]


def sigmas(model_folder: Path, scheduler: str, steps: int) -> Tensor:
    """From 1 down to 0: one more than the steps."""
    schedule = MiniMaxH3Scheduler.from_config(read_json(model_folder / scheduler / CONFIG_FILES[scheduler]))
    schedule.set_timesteps(steps + 1)
    return schedule.sigmas


def guided(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return negative + scale * (positive - negative)


def denoise(
    velocity: Velocity,
    latents: Latents,
    video_sigmas: Tensor,
    audio_sigmas: Tensor,
    evaluated_steps: Sequence[int],
    progress: Progress,
) -> Latents:
    """Euler steps for video and audio together. A velocity carries on through any steps that are not evaluated."""
    steps = len(video_sigmas) - 1
    progress("denoise", 0, len(evaluated_steps))
    for done, (step, until) in enumerate(zip(evaluated_steps, [*evaluated_steps[1:], steps], strict=True), 1):
        moving = velocity(latents, step)
        latents = Latents(
            latents.video + (video_sigmas[step] - video_sigmas[until]) * moving.video,
            latents.audio + (audio_sigmas[step] - audio_sigmas[until]) * moving.audio,
        )
        for name, values in latents._asdict().items():
            require_finite(values, f"{name} latents at step {step + 1} of {steps}")
        progress("denoise", done, len(evaluated_steps))
    return latents


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise RunError(f"the {what} are not finite. Check cfg_scale and the weights, and try --profile exact")
