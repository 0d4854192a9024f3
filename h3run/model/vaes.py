"""Between pixels and latents: the first frame in, the video and its sound out."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from h3run import internals
from h3run.errors import RunError
from h3run.model.compiling import RunBlock, decoder_block
from h3run.model.hardware import Hardware
from h3run.model.memory.streaming import BlockStack
from h3run.model.weights.tensors import Filler, TensorSource, held_bytes
from h3run.progress import silent

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_TILES_AT_ONCE = 12


def decoder_dtype(hardware: Hardware) -> torch.dtype:
    """The video VAE's makers run it in fp16, whatever the transformer runs in."""
    return torch.float16 if hardware.is_cuda and hardware.dtype != torch.float32 else torch.float32


class _Batch(NamedTuple):
    tiles: Tensor
    run: RunBlock


class _ReachedTheBlocks(Exception):
    """Ends a call of the stock decoder, which has no hook between its embedding and its blocks."""


class Vaes:
    """Takes over the empty stock VAEs of video and audio."""

    def __init__(
        self, video: Any, audio: Any, video_source: TensorSource, audio_source: TensorSource, hardware: Hardware
    ) -> None:
        self.video, self.audio, self.dtype = video, audio, decoder_dtype(hardware)
        self.chunk_slots = video.tokens_chunk_size + video.token_overlap
        self._group, full_precision = hardware.group, internals.full_precision_parts(video)
        self._video_filler = filler = Filler(video_source, hardware.device, self.dtype, full_precision, hardware.group)
        self._audio_filler = Filler(audio_source, hardware.device, torch.float32, readers=hardware.group)

        blocks = video.decoder.transformer_blocks.eval()
        del video.decoder.transformer_blocks  # the blocks run from a BlockStack, between two calls of the decoder
        names = [name for block in blocks[:1] for name in block.state_dict()]
        self._all_blocks, self._is_in_files = range(len(blocks)), True
        self._blocks = BlockStack(
            blocks, lambda indices: filler.read(names, [f"decoder.transformer_blocks.{i}." for i in indices]), hardware
        )

    @property
    def device_bytes(self) -> int:
        return held_bytes([self.video, self.audio]) + self._blocks.device_bytes

    def load_ends(self) -> None:
        """Load everything but the decoder's blocks."""
        self._video_filler.fill(self.video)
        self._audio_filler.fill(self.audio)

    def place_decoder(self, from_files: bool) -> None:
        self._blocks.place((), self._all_blocks if from_files else (), silent)
        self._is_in_files = from_files

    def decode_audio(self, latents: Tensor) -> NDArray[np.float32]:
        """[2, samples]. The VAE is mono, so the channels are its batch."""
        samples = self.audio.decode(_denormalized(self.audio, latents)).sample[:, 0]
        for layer in self.audio.modules():
            if hasattr(layer, "weight_g"):  # weight norm leaves a second copy, which each decoding makes again
                layer.weight = None
        require_finite(samples, "decoded audio samples")
        return samples.cpu().numpy()

    def decode_video(self, latents: Tensor, form: str) -> Iterator[NDArray[np.uint8]]:
        """[frames, height, width, 3], a chunk at a time, so that a file can be encoded while the device works on.

        The same chunks, tiles and blends as the VAE's own `decode`, with the tiles in batches.
        """
        vae = self.video
        latents = _denormalized(vae, latents)
        padding, chunk_frames = vae.frame_pre_padding, vae.tokens_chunk_size * vae.temporal_compression_ratio
        overlap = None
        for decoded in self._decoded_chunks(latents, form):
            chunk = decoded[:, :, padding:chunk_frames]
            yield _bytes(chunk if overlap is None else internals.blend_chunks(vae, overlap, chunk))
            overlap = decoded[:, :, chunk_frames + padding :]
        if overlap is not None:
            yield _bytes(overlap)

    def _decoded_chunks(self, latents: Tensor, form: str) -> Iterator[Tensor]:
        """Each process decodes whole chunks, so a batch of tiles has the same shape and bits as on one process."""
        group = self._group
        starts = range(0, latents.shape[2] - self.video.token_overlap, self.video.tokens_chunk_size)
        rounds = [starts[first : first + group.size] for first in range(0, len(starts), group.size)]
        # A process that is left over repeats another's chunk, and so keeps in step.
        own = [latents[:, :, dealt[group.rank % len(dealt)] :][:, :, : self.chunk_slots] for dealt in rounds]
        for dealt, decoded in zip(rounds, self.decode_chunks(own, [form] * len(own)), strict=True):
            for owner in range(len(dealt)):
                yield group.broadcast(decoded if owner == group.rank else torch.empty_like(decoded), owner)

    def decode_chunks(self, chunks: Sequence[Tensor], forms: Sequence[str]) -> Iterator[Tensor]:
        """Decode chunks of one size, each through its own form of the blocks."""
        vae, ratio = self.video, self.video.spatial_compression_ratio
        height, width = (side * ratio for side in chunks[0].shape[-2:])
        tops, heights, y_overlaps = internals.split_tiles(
            vae, height, vae.tile_sample_min_height, vae.tile_sample_min_overlap_height
        )
        lefts, widths, x_overlaps = internals.split_tiles(
            vae, width, vae.tile_sample_min_width, vae.tile_sample_min_overlap_width
        )
        rows = [slice(top // ratio, (top + heights[0]) // ratio) for top in tops]
        columns = [slice(left // ratio, (left + widths[0]) // ratio) for left in lefts]
        batches = []
        for chunk, form in zip(chunks, forms, strict=True):
            tiles = torch.cat([chunk[..., row, column] for row in rows for column in columns]).to(self.dtype)
            batches += [_Batch(batch, decoder_block(form)) for batch in tiles.chunk(-(-len(tiles) // _TILES_AT_ONCE))]
        decoded = (tile[None].float() for batch in self._decode_batches(batches) for tile in batch)
        for _ in chunks:
            grid = [list(islice(decoded, len(columns))) for _ in rows]
            yield internals.stitch_tiles(vae, grid, y_overlaps, x_overlaps).contiguous()

    def _decode_batches(self, batches: Sequence[_Batch]) -> Iterator[Tensor]:
        """A decoder that stays in its files is read once, since each block then runs on every batch in turn."""
        for sweep in [batches] if self._is_in_files else [[batch] for batch in batches]:
            inputs = [self._block_inputs(batch.tiles) for batch in sweep]
            with closing(iter(self._blocks)) as blocks:
                for block in blocks:
                    with self._autocast():
                        for batch, own in zip(sweep, inputs, strict=True):
                            own[0] = batch.run(block, *own)
            for batch in sweep:
                yield self._around_blocks(batch.tiles, lambda *_: inputs.pop(0)[0])  # noqa: B023

    def _block_inputs(self, tiles: Tensor) -> list[Any]:
        """The hidden states and rotary tables that the stock decoder would give its first block."""
        inputs: list[Any] = []

        def stop(*given: Any) -> Tensor:
            inputs.extend(given)
            raise _ReachedTheBlocks

        with suppress(_ReachedTheBlocks):
            self._around_blocks(tiles, stop)
        return inputs

    def _around_blocks(self, tiles: Tensor, in_their_place: RunBlock) -> Tensor:
        self.video.decoder.transformer_blocks = [in_their_place]
        try:
            with self._autocast():
                return self.video.decoder(self.video.post_quant_conv(tiles))
        finally:
            del self.video.decoder.transformer_blocks

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._video_filler.device.type, torch.float16, enabled=self.dtype == torch.float16)


def encode_image(vae: Any, image: Image.Image) -> Tensor:
    """[1, channels, 1, height, width]: the posterior's mean, with no noise added."""
    pixels = torch.from_numpy(np.array(image)).to(vae.device).permute(2, 0, 1)[None, :, None] / 255
    pixels = (pixels - _by_channel(IMAGENET_MEAN, pixels)) / _by_channel(IMAGENET_STD, pixels)
    latents = vae.encode(pixels).latent_dist.mode()
    return (latents - _by_channel(vae.config.latents_mean, latents)) / _by_channel(vae.config.latents_std, latents)


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise RunError(f"the {what} are not finite. Check cfg_scale and the weights, and try `profile` exact")


def _bytes(chunk: Tensor) -> NDArray[np.uint8]:
    require_finite(chunk, "decoded frames")
    pixels = chunk * _by_channel(IMAGENET_STD, chunk) + _by_channel(IMAGENET_MEAN, chunk)
    return (pixels.clamp(0, 1) * 255).to(torch.uint8)[0].permute(1, 2, 3, 0).contiguous().cpu().numpy()


def _denormalized(vae: Any, latents: Tensor) -> Tensor:
    return latents * _by_channel(vae.config.latents_std, latents) + _by_channel(vae.config.latents_mean, latents)


def _by_channel(values: Any, like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 2))
