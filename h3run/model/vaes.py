"""Between pixels and latents: the first frame in, the video and its sound out."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from h3run import internals
from h3run.errors import RunError
from h3run.model.compiling import decoder_block
from h3run.model.hardware import Hardware
from h3run.model.streaming import BlockStack
from h3run.model.tensors import Filler, TensorSource, held_bytes
from h3run.progress import silent

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_TILES_AT_ONCE = 12


def decoder_dtype(hardware: Hardware) -> torch.dtype:
    """The video VAE's makers run it in fp16, whatever the transformer runs in."""
    return torch.float16 if hardware.is_cuda and hardware.dtype != torch.float32 else torch.float32


class Vaes:
    """Takes over the empty stock VAEs of video and audio."""

    def __init__(
        self, video: Any, audio: Any, video_source: TensorSource, audio_source: TensorSource, hardware: Hardware
    ) -> None:
        self.video, self.audio, self.dtype = video, audio, decoder_dtype(hardware)
        self.clip_slots = video.tokens_chunk_size + video.token_overlap
        self._group, full_precision = hardware.group, internals.full_precision_parts(video)
        self._video_filler = filler = Filler(video_source, hardware.device, self.dtype, full_precision, hardware.group)
        self._audio_filler = Filler(audio_source, hardware.device, torch.float32, readers=hardware.group)

        blocks = video.decoder.transformer_blocks.eval()
        del video.decoder.transformer_blocks  # each decoding puts the stack in its place
        names = [name for block in blocks[:1] for name in block.state_dict()]
        self._all_blocks = range(len(blocks))
        self._blocks = BlockStack(
            blocks, lambda indices: filler.read(names, [f"decoder.transformer_blocks.{i}." for i in indices]), hardware
        )

    @property
    def device_bytes(self) -> int:
        return held_bytes([self.video, self.audio]) + self._blocks.device_bytes

    def load_ends(self) -> None:
        """All but the decoder's blocks."""
        self._video_filler.fill(self.video)
        self._audio_filler.fill(self.audio)

    def place_decoder(self, from_files: bool) -> None:
        self._blocks.place((), self._all_blocks if from_files else (), silent)

    def decode_audio(self, latents: Tensor) -> NDArray[np.float32]:
        """[2, samples]. The VAE is mono, so the channels are its batch."""
        samples = self.audio.decode(_denormalized(self.audio, latents)).sample[:, 0]
        for layer in self.audio.modules():
            if hasattr(layer, "weight_g"):  # weight norm leaves a second copy, which each decoding makes again
                layer.weight = None
        require_finite(samples, "decoded audio samples")
        return samples.cpu().numpy()

    def decode_video(self, latents: Tensor, form: str) -> Iterator[NDArray[np.uint8]]:
        """[frames, height, width, 3], a clip at a time, so that a file can be encoded while the device works on.

        The same clips, tiles and blends as the VAE's own `decode`, with the tiles in batches.
        """
        vae = self.video
        latents = _denormalized(vae, latents)
        padding, clip_frames = vae.frame_pre_padding, vae.tokens_chunk_size * vae.temporal_compression_ratio
        overlap = None
        for decoded in self._decoded_clips(latents, form):
            clip = decoded[:, :, padding:clip_frames]
            yield _bytes(clip if overlap is None else internals.blend_clips(vae, overlap, clip))
            overlap = decoded[:, :, clip_frames + padding :]
        if overlap is not None:
            yield _bytes(overlap)

    def _decoded_clips(self, latents: Tensor, form: str) -> Iterator[Tensor]:
        """The processes are dealt a clip's tiles each, so a batch has the shape, and the bits, that it has alone."""
        group = self._group
        starts = range(0, latents.shape[2] - self.video.token_overlap, self.video.tokens_chunk_size)
        for first in range(0, len(starts), group.size):
            dealt = starts[first : first + group.size]
            start = dealt[group.rank % len(dealt)]  # one that is left over repeats another's, and so keeps in step
            own = self.decode_tiles(latents[:, :, start : start + self.clip_slots], form).contiguous()
            for owner in range(len(dealt)):
                yield group.spread(own if owner == group.rank else torch.empty_like(own), owner)

    def decode_tiles(self, latents: Tensor, form: str) -> Tensor:
        vae, ratio = self.video, self.video.spatial_compression_ratio
        height, width = (side * ratio for side in latents.shape[-2:])
        tops, heights, y_overlaps = internals.split_tiles(
            vae, height, vae.tile_sample_min_height, vae.tile_sample_min_overlap_height
        )
        lefts, widths, x_overlaps = internals.split_tiles(
            vae, width, vae.tile_sample_min_width, vae.tile_sample_min_overlap_width
        )
        tiles = torch.cat(
            [
                latents[..., top // ratio : (top + heights[0]) // ratio, left // ratio : (left + widths[0]) // ratio]
                for top in tops
                for left in lefts
            ]
        )
        batches = tiles.to(self.dtype).chunk(-(-len(tiles) // _TILES_AT_ONCE))
        decoded = [tile[None].float() for batch in batches for tile in self._decode_batch(batch, decoder_block(form))]
        rows = [decoded[first : first + len(lefts)] for first in range(0, len(decoded), len(lefts))]
        return internals.stitch_tiles(vae, rows, y_overlaps, x_overlaps)

    def _decode_batch(self, tiles: Tensor, run: Callable[..., Tensor]) -> Tensor:
        autocast = torch.autocast(tiles.device.type, torch.float16, enabled=self.dtype == torch.float16)
        with autocast, closing(iter(self._blocks)) as blocks:
            self.video.decoder.transformer_blocks = (partial(run, block) for block in blocks)
            return self.video.decoder(self.video.post_quant_conv(tiles))


def encode_first_frame(vae: Any, image: Image.Image) -> Tensor:
    """[1, channels, 1, height, width]: the posterior's mean, with no noise added."""
    pixels = torch.from_numpy(np.array(image)).to(vae.device).permute(2, 0, 1)[None, :, None] / 255
    pixels = (pixels - _by_channel(IMAGENET_MEAN, pixels)) / _by_channel(IMAGENET_STD, pixels)
    latents = vae.encode(pixels).latent_dist.mode()
    return (latents - _by_channel(vae.config.latents_mean, latents)) / _by_channel(vae.config.latents_std, latents)


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise RunError(f"the {what} are not finite. Check cfg_scale and the weights, and try `profile` exact")


def _bytes(clip: Tensor) -> NDArray[np.uint8]:
    require_finite(clip, "decoded frames")
    pixels = clip * _by_channel(IMAGENET_STD, clip) + _by_channel(IMAGENET_MEAN, clip)
    return (pixels.clamp(0, 1) * 255).to(torch.uint8)[0].permute(1, 2, 3, 0).contiguous().cpu().numpy()


def _denormalized(vae: Any, latents: Tensor) -> Tensor:
    return latents * _by_channel(vae.config.latents_std, latents) + _by_channel(vae.config.latents_mean, latents)


def _by_channel(values: Any, like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))
