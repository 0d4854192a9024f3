"""Modulation tables. AdaLN is 13 of the 33 billion parameters and depends only on the timestep, so it runs once."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from h3run.loader.models import Models
from h3run.loader.tensor_cache import TensorCache
from h3run.progress import Progress
from h3run.routing.layout import AUDIO_TAG, TEXT_TAG, VIDEO_TAG

VIDEO_TIME, AUDIO_TIME, FIRST_FRAME_TIME = 0, 1, 2
_LEAST_FIRST_FRAME_TIMESTEP = 0.999

# A table has a line for each pairing of tag and timestep that a row can have. The first three are numbered as the tags.
_LINES = ((VIDEO_TAG, VIDEO_TIME), (TEXT_TAG, VIDEO_TIME), (AUDIO_TAG, AUDIO_TIME), (VIDEO_TAG, FIRST_FRAME_TIME))
FIRST_FRAME_LINE = 3


def timesteps(video_sigmas: Tensor, audio_sigmas: Tensor) -> Tensor:
    """[steps, (video, audio, first frame)]"""
    video = 1 - video_sigmas
    return torch.stack([video, 1 - audio_sigmas, video.clamp(min=_LEAST_FIRST_FRAME_TIMESTEP)], 1)


def embed_times(transformer: Any, times: Tensor) -> Tensor:
    """[steps, 3] to [steps, 3, dim]"""
    return transformer.time_embedder(transformer.time_proj(times.flatten())).unflatten(0, times.shape)


def block_table(adaln: nn.Module, embedded_times: Tensor) -> Tensor:
    """One block's [steps, lines, 6 · hidden]."""
    by_tag = torch.cat(adaln(embedded_times.flatten(0, 1)), -1).unflatten(0, (*embedded_times.shape[:2], -1))
    return torch.stack([by_tag[:, time, tag] for tag, time in _LINES], 1)


class Modulation:
    """The tables of the last schedule used, [steps, blocks, lines, 6 · hidden], in RAM."""

    def __init__(self, models: Models, cache: TensorCache) -> None:
        self._models, self._cache = models, cache
        self._last: tuple[object, Tensor] | None = None

    def tables(self, times: Tensor, progress: Progress) -> Tensor:
        key = times.tolist()
        if self._last is None or self._last[0] != key:
            tables = self._cache.get("modulation", key)
            if tables is None:
                tables = torch.stack(list(self._compute(times, progress)), 1)
                self._cache.put("modulation", key, tables)
            self._last = key, tables
        return self._last[1]

    def _compute(self, times: Tensor, progress: Progress) -> Iterable[Tensor]:
        transformer = self._models.transformer
        embedded = embed_times(transformer, times.to(self._models.hardware.device))
        for index, adaln in enumerate(self._models.adaln_projections()):
            yield block_table(adaln, embedded).cpu()
            progress("modulation tables", index + 1, transformer.config.num_layers)
