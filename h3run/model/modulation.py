"""Modulation tables. AdaLN is 13 of the 33 billion parameters and depends only on the timestep, so it runs once."""

import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from h3run.model.tensor_cache import TensorCache
from h3run.model.transformer import Transformer
from h3run.parallel.group import Group
from h3run.progress import Progress, Stage
from h3run.routing.layout import AUDIO_TAG, TEXT_TAG, VIDEO_TAG

VIDEO_TIME, AUDIO_TIME, FIRST_FRAME_TIME = 0, 1, 2
_LEAST_FIRST_FRAME_TIMESTEP = 0.999

# A table has a line for each pairing of tag and timestep that a row can have. The first three are numbered as the tags.
_LINES = ((VIDEO_TAG, VIDEO_TIME), (TEXT_TAG, VIDEO_TIME), (AUDIO_TAG, AUDIO_TIME), (VIDEO_TAG, FIRST_FRAME_TIME))
FIRST_FRAME_LINE = 3
TABLE_LINES = len(_LINES)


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

    def __init__(self, transformer: Transformer, cache: TensorCache, group: Group) -> None:
        self._transformer, self._cache, self._group = transformer, cache, group
        self._last: tuple[object, Tensor] | None = None

    def tables(self, times: Tensor, progress: Progress) -> Tensor:
        """The tables for these timesteps, which must be on the device."""
        key = times.tolist()
        if self._last is None or self._last[0] != key:
            self._last = None
            self._last = key, self._for_all(key, times, progress)
        return self._last[1]

    def _for_all(self, key: object, times: Tensor, progress: Progress) -> Tensor:
        """The group's one copy of the tables. The lead fills it from its cache, or else all compute a share."""
        module, group = self._transformer.module, self._group
        shape = len(times), module.config.num_layers, TABLE_LINES, 6 * module.config.hidden_size
        dtype = module.context_embedder.weight.dtype
        tables = group.shared_bytes(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        cached = self._cache.get("modulation", key) if group.is_lead else None
        if cached is not None:
            tables.copy_(cached)
        if not group.from_lead(cached is not None):
            self._compute(tables, group.share(shape[1]), times, progress)
            group.barrier()
            if group.is_lead:
                self._cache.put("modulation", key, tables)
        return tables

    def _compute(self, tables: Tensor, blocks: range, times: Tensor, progress: Progress) -> None:
        embedded = embed_times(self._transformer.module, times)
        with closing(self._transformer.adaln_projections(blocks)) as projections:
            for done, adaln in enumerate(projections):
                tables[:, blocks[done]] = block_table(adaln, embedded)
                progress(Stage.MODULATION_TABLES, done + 1, len(blocks))
