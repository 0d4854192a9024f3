"""The loaded model, and one pass through it: prompt, first frame and clauses in, latents out."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from h3run.loader.models import Models
from h3run.loader.profiles import Profile
from h3run.loader.tensor_cache import TensorCache
from h3run.progress import Progress
from h3run.routing.layout import AUDIO_CHANNELS, Layout
from h3run.routing.patch import Rules
from h3run.runner.conditioning import Embedder
from h3run.runner.modulation import Modulation, embed_times, timesteps
from h3run.runner.noise import upstream_noise
from h3run.runner.pixels import encode_first_frame
from h3run.runner.sampling import Velocity, denoise, guided, sigmas
from h3run.runner.sequence import Branch, Latents
from h3run.runner.tokens import Tokens


def initial_noise(seed: int, layout: Layout, config: Any, device: torch.device) -> Latents:
    """Video and audio each start a fresh stream from the same seed."""
    video = (1, config.in_channels, layout.slots, 2 * layout.rows_high, 2 * layout.rows_wide)
    audio = (AUDIO_CHANNELS, config.audio_in_channels, layout.audio_steps)
    return Latents(*(upstream_noise(seed, shape).to(device) for shape in (video, audio)))


class Engine:
    def __init__(self, models: Models, folder: Path, rules: Rules, profile: Profile, cache: TensorCache) -> None:
        self.models = models
        self._folder, self._rules, self._profile = folder, rules, profile
        self.embedder = Embedder(models, cache)
        self._modulation = Modulation(models, cache)

    def branches(self, tokens: Sequence[Tokens], texts: Sequence[Sequence[Tensor]], image: Image.Image) -> list[Branch]:
        first_frame = encode_first_frame(self.models.vae, image)
        return [
            Branch(self.models.transformer, branch.layout, embeddings, first_frame, self._rules)
            for branch, embeddings in zip(tokens, texts, strict=True)
        ]

    def velocity(self, branches: Sequence[Branch], cfg_scale: float, steps: int, progress: Progress) -> Velocity:
        """The model as the sampler sees it. A second branch is the negative one."""
        device = self.models.hardware.device
        times = timesteps(*(schedule[:-1] for schedule in self._sigmas(steps)))
        tables = self._modulation.tables(times, progress)
        embedded_times = embed_times(self.models.transformer, times.to(device))

        def at(latents: Latents, step: int) -> Latents:
            step_tables = tables[step].to(device)
            positive, *negative = (
                branch.velocity(latents, self.models.blocks, step_tables, embedded_times[step]) for branch in branches
            )
            return Latents(*map(partial(guided, scale=cfg_scale), positive, *negative)) if negative else positive

        return at

    def sample(self, velocity: Velocity, noise: Latents, steps: int, progress: Progress) -> Latents:
        return denoise(velocity, noise, *self._sigmas(steps), self._profile.evaluated_steps(steps), progress)

    def _sigmas(self, steps: int) -> tuple[Tensor, Tensor]:
        return sigmas(self._folder, "scheduler", steps), sigmas(self._folder, "audio_scheduler", steps)
