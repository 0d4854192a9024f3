"""Between pixels and latents: the first frame in, the video and its sound out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from h3run.runner.sampling import require_finite

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_TILES_AT_ONCE = 12


def encode_first_frame(vae: Any, image: Image.Image) -> Tensor:
    """[1, channels, 1, height, width]: the posterior's mean, with no noise added."""
    pixels = torch.from_numpy(np.array(image)).to(vae.device).permute(2, 0, 1)[None, :, None] / 255
    pixels = (pixels - _by_channel(IMAGENET_MEAN, pixels)) / _by_channel(IMAGENET_STD, pixels)
    latents = vae.encode(pixels).latent_dist.mode()
    return (latents - _by_channel(vae.config.latents_mean, latents)) / _by_channel(vae.config.latents_std, latents)


def decode_audio(audio_vae: Any, latents: Tensor) -> NDArray[np.float32]:
    """[2, samples]. The VAE is mono, so the channels are its batch."""
    samples = audio_vae.decode(_denormalized(audio_vae, latents)).sample[:, 0]
    require_finite(samples, "decoded audio samples")
    return samples.cpu().numpy()


def decode_video(vae: Any, latents: Tensor) -> Iterator[NDArray[np.uint8]]:
    """[frames, height, width, 3], a clip at a time, so that the file is encoded while the device works on.

    The same clips, tiles and blends as `vae.decode`, with the tiles in batches.
    """
    latents = _denormalized(vae, latents)
    stride, padding = vae.tokens_chunk_size, vae.frame_pre_padding
    clip_frames = stride * vae.temporal_compression_ratio
    overlap = None
    for start in range(0, latents.shape[2] - vae.token_overlap, stride):
        decoded = _decode_tiles(vae, latents[:, :, start : start + stride + vae.token_overlap])
        clip = decoded[:, :, padding:clip_frames]
        yield _bytes(clip if overlap is None else vae._blend(overlap, clip, vae.frame_overlap, dim=2))
        overlap = decoded[:, :, clip_frames + padding :]
    if overlap is not None:
        yield _bytes(overlap)


def _decode_tiles(vae: Any, latents: Tensor) -> Tensor:
    ratio = vae.spatial_compression_ratio
    height, width = (side * ratio for side in latents.shape[-2:])
    tops, heights, y_overlaps = vae._split_tiles(height, vae.tile_sample_min_height, vae.tile_sample_min_overlap_height)
    lefts, widths, x_overlaps = vae._split_tiles(width, vae.tile_sample_min_width, vae.tile_sample_min_overlap_width)
    tiles = torch.cat(
        [
            latents[..., top // ratio : (top + heights[0]) // ratio, left // ratio : (left + widths[0]) // ratio]
            for top in tops
            for left in lefts
        ]
    )
    dtype = vae.post_quant_conv.weight.dtype
    with torch.autocast(latents.device.type, torch.float16, enabled=dtype == torch.float16):
        batches = tiles.to(dtype).chunk(-(-len(tiles) // _TILES_AT_ONCE))
        decoded = [tile[None].float() for batch in batches for tile in vae.decoder(vae.post_quant_conv(batch))]
    rows = [decoded[first : first + len(lefts)] for first in range(0, len(decoded), len(lefts))]
    return vae._stitch_tiles(rows, y_overlaps, x_overlaps)


def _bytes(clip: Tensor) -> NDArray[np.uint8]:
    require_finite(clip, "decoded frames")
    pixels = clip * _by_channel(IMAGENET_STD, clip) + _by_channel(IMAGENET_MEAN, clip)
    return (pixels.clamp(0, 1) * 255).to(torch.uint8)[0].permute(1, 2, 3, 0).contiguous().cpu().numpy()


def _denormalized(vae: Any, latents: Tensor) -> Tensor:
    return latents * _by_channel(vae.config.latents_std, latents) + _by_channel(vae.config.latents_mean, latents)


def _by_channel(values: Any, like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))
