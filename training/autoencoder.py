"""`mini`'s video VAE. Its decoder is set, in closed form, to the principal components of the world's patches."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor

from h3run.model.vaes import IMAGENET_MEAN, IMAGENET_STD
from h3run.schedule import grid
from training import world

CHANNELS, PATCH, PATCH_FRAMES = 24, 16, 4
_DECODER_WIDTH = 64
_LARGE = 200.0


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


class Codec:
    """The linear map between patches and latents."""

    def __init__(self, random: np.random.Generator) -> None:
        paths = [world.camera_path(world.random_start(random), world.random_slots(random, 22)) for _ in range(60)]
        examples = torch.cat([patches(path)[1::4].flatten(0, 2) for path in paths])
        self.mean = examples.mean(0)
        _, strengths, directions = torch.pca_lowrank(examples, q=2 * CHANNELS, niter=4)
        spread = strengths[:CHANNELS] / len(examples) ** 0.5
        # Whitened only halfway, so that the loss cares most about what shows most.
        scale = (spread * spread.mean()).sqrt()
        self.to_latents = directions[:, :CHANNELS] / scale
        self.to_patches = directions[:, :CHANNELS] * scale

    def encode(self, cut: Tensor) -> Tensor:
        """[slots, y, x, patch] to [1, channels, slots, y, x]"""
        return (cut @ self.to_latents - self.mean @ self.to_latents).permute(3, 0, 1, 2)[None]


def build_vae(codec: Codec, random: np.random.Generator, encoder_steps: int) -> AutoencoderKLMiniMaxH3:
    vae = AutoencoderKLMiniMaxH3(
        block_out_channels=(24,) * 4,
        layers_per_block=0,
        spatial_downsample_factors=(2, 2, 2, 2),
        temporal_downsample_factors=(1, 2, 2, 1),
        norm_num_groups=1,
        decoder_num_layers=0,
        decoder_num_attention_heads=1,
        decoder_attention_head_dim=_DECODER_WIDTH,
    )
    _set_decoder(vae, codec)
    _train_encoder(vae, codec, random, encoder_steps)
    return vae.requires_grad_(False).eval()


@torch.no_grad()
def _set_decoder(vae: AutoencoderKLMiniMaxH3, codec: Codec) -> None:
    decoder = vae.decoder
    for parameter in (*vae.post_quant_conv.parameters(), *decoder.proj_in.parameters(), decoder.proj_out.weight):
        parameter.zero_()
    identity = torch.eye(CHANNELS)
    vae.post_quant_conv.weight[..., 0, 0, 0] = identity
    # Each value comes with its negative, beside one large opposite pair: LayerNorm then only divides by a constant.
    decoder.proj_in.weight[: 2 * CHANNELS] = torch.cat([identity, -identity])
    decoder.proj_in.bias[-2:] = torch.tensor([_LARGE, -_LARGE])
    decoder.norm_out.weight.fill_(_LARGE * (2 / _DECODER_WIDTH) ** 0.5)

    def colour_first(patch: Tensor) -> Tensor:
        return patch.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1)

    decoder.proj_out.weight[:, :CHANNELS] = colour_first(codec.to_patches)
    decoder.proj_out.bias.copy_(colour_first(codec.mean))


def _train_encoder(vae: AutoencoderKLMiniMaxH3, codec: Codec, random: np.random.Generator, steps: int) -> None:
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
