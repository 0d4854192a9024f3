"""`mini`'s video VAE. Its latents are the principal components of the world's patches."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor

from h3run.model.vaes import IMAGENET_MEAN, IMAGENET_STD
from h3run.schedule import grid
from training import decoder, world
from training.decoder import CHANNELS, PATCH, PATCH_FRAMES

_CLIPS = 30
_LATENT_ERROR = 0.1  # about the transformer's


@cache
def _normalized_wall() -> world.Floats:
    return ((world.wall() - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)


def _render(cameras: Iterable[world.Floats]) -> Tensor:
    """[frames, height, width, 3], as the VAE takes its pixels."""
    return torch.from_numpy(np.stack([world.view(camera, _normalized_wall()) for camera in cameras]))


def cameras_by_slot(path: world.Floats) -> world.Floats:
    """[slots, 4, 3]. A slot decodes to the four frames that end with its last."""
    ends = np.array([grid.slot_start(slot + 1) for slot in range(grid.slot_count(len(path)))])
    return path[(ends[:, None] + np.arange(-PATCH_FRAMES, 0)).clip(0)]


def patches(path: world.Floats) -> Tensor:
    """[slots, y, x, (frame, 16, 16, colour)]"""
    return _cut(_render(cameras_by_slot(path).reshape(-1, 3)).unflatten(0, (-1, PATCH_FRAMES)))


def _cut(frames: Tensor) -> Tensor:
    return frames.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH)).permute(0, 2, 4, 1, 3, 5, 6).flatten(3)


@dataclass(frozen=True)
class Codec:
    """The linear map between patches and latents."""

    to_patches: Tensor  # [patch, channels], with orthogonal columns
    mean: Tensor

    @classmethod
    def fit(cls, random: np.random.Generator) -> Self:
        paths = [world.camera_path(world.random_start(random), world.random_slots(random, 22)) for _ in range(60)]
        examples = torch.cat([patches(path)[1::4].flatten(0, 2) for path in paths])
        _, strengths, directions = torch.pca_lowrank(examples, q=2 * CHANNELS, niter=4)
        spread = strengths[:CHANNELS] / len(examples) ** 0.5
        # Whitened only halfway, so that the loss cares most about what shows most.
        return cls(directions[:, :CHANNELS] * (spread * spread.mean()).sqrt(), examples.mean(0))

    @cached_property
    def to_latents(self) -> Tensor:
        return self.to_patches / self.to_patches.square().sum(0)

    def encode(self, cut: Tensor) -> Tensor:
        """[slots, y, x, patch] to [1, channels, slots, y, x]"""
        return (cut @ self.to_latents - self.mean @ self.to_latents).permute(3, 0, 1, 2)[None]


def camera_readout(codec: Codec, path: world.Floats) -> Tensor:
    """[slots, 3, (channels, y, x)]: the move in (x, y, log zoom) that explains a small change in a slot's latents."""
    cameras = cameras_by_slot(path).mean(1)
    frames = _render(cameras)
    down, right = torch.gradient(frames, dim=(1, 2))
    ys, xs = (torch.arange(side) - (side - 1) / 2 for side in frames.shape[1:3])
    zooms = torch.from_numpy(cameras[:, 2]).exp().view(-1, 1, 1, 1)
    changes = torch.stack([right * zooms, down * zooms, -right * xs[:, None] - down * ys[:, None, None]], 1)
    to_latents = codec.to_latents.unflatten(0, (PATCH_FRAMES, -1)).sum(0)
    slopes = (_cut(changes.flatten(0, 1)[:, None]) @ to_latents).permute(0, 3, 1, 2).reshape(len(cameras), 3, -1)
    return torch.linalg.solve(slopes @ slopes.mT, slopes)


def build_vae(codec: Codec, random: np.random.Generator) -> AutoencoderKLMiniMaxH3:
    """Its encoder is yet to be trained."""
    vae = AutoencoderKLMiniMaxH3(
        block_out_channels=(24,) * 4,
        layers_per_block=0,
        spatial_downsample_factors=(2, 2, 2, 2),
        temporal_downsample_factors=(1, 2, 2, 1),
        norm_num_groups=1,
        **decoder.CONFIG,
    )
    slots = vae.tokens_chunk_size + vae.token_overlap
    paths = [world.camera_path(world.start_anywhere(random), world.random_play(random, slots)) for _ in range(_CLIPS)]
    clips = torch.cat([codec.encode(patches(path)) for path in paths])
    decoder.set_decoder(vae, codec.to_patches, codec.mean, clips + _LATENT_ERROR * torch.randn_like(clips))
    return vae


def train_encoder(vae: AutoencoderKLMiniMaxH3, codec: Codec, random: np.random.Generator, steps: int) -> None:
    """The encoder only ever sees single frames, so it learns only those."""
    optimizer = torch.optim.Adam([*vae.encoder.parameters(), *vae.quant_conv.parameters()])
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for _ in range(steps):
        frames = _render(world.random_start(random) for _ in range(4))
        wanted = codec.encode(_cut(frames[:, None].expand(-1, PATCH_FRAMES, -1, -1, -1))).transpose(0, 2)
        loss = (vae.encode(frames.permute(0, 3, 1, 2)[:, :, None]).latent_dist.mode() - wanted).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rate.step()
    print(f"encoder: mean squared error {loss.item():.4f}")
