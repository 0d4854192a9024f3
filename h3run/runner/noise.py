"""Upstream's noise for a seed. It drew bf16 normals with torch 2.10, and other releases draw others."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from h3run.model.sequence import Latents
from h3run.routing.layout import AUDIO_CHANNELS, Layout


def initial_noise(seed: int, layout: Layout, config: Any, device: torch.device) -> Latents:
    """Video and audio each start a fresh stream from the same seed."""
    video = (1, config.in_channels, layout.slots, 2 * layout.rows_high, 2 * layout.rows_wide)
    audio = (AUDIO_CHANNELS, config.audio_in_channels, layout.audio_steps)
    return Latents(*(upstream_noise(seed, shape).to(device) for shape in (video, audio)))


def upstream_noise(seed: int, shape: tuple[int, ...]) -> Tensor:
    """Box-Muller over the Mersenne Twister's low bytes, rounding to bf16 where torch did. Returned as float32."""
    outputs = np.random.RandomState(seed & 0xFFFFFFFF).randint(2**32, size=math.prod(shape), dtype=np.uint32)
    radial, angular = torch.from_numpy((outputs & 0xFF).astype(np.float32) / 256).view(-1, 2, 8).unbind(1)
    radius = _bf16(_bf16(-2 * _bf16(_bf16(1 - radial).log())).sqrt())
    angle = _bf16(2 * math.pi * angular)
    pairs = torch.stack([radius * _bf16(angle.cos()), radius * _bf16(angle.sin())], 1)
    return (_bf16(pairs) + 0.0).view(shape)  # adding 0.0 turns -0 into +0


def _bf16(values: Tensor) -> Tensor:
    return values.bfloat16().float()
