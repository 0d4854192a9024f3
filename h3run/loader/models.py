"""Load the patched model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from h3run.loader.blueprint import Blueprint
from h3run.loader.hardware import Hardware
from h3run.loader.lora import Lora
from h3run.loader.placement import Placement
from h3run.loader.profiles import Profile
from h3run.loader.projection import install_projections
from h3run.loader.shards import TensorSource, fill
from h3run.loader.streaming import BlockStack
from h3run.loader.text_encoder import TextEncoder
from h3run.progress import Progress
from h3run.resources import cache_folder
from h3run.routing.kernels import choose_kernel
from h3run.routing.patch import Rules
from h3run.routing.processor import apply_patch


class TableLookup(nn.Module):
    """Takes the place of a block's AdaLN projection. The block is then handed its modulation table as `temb`."""

    def forward(self, table: Tensor) -> tuple[Tensor, ...]:
        return table.chunk(6, dim=-1)


@dataclass(frozen=True)
class Models:
    transformer: Any
    blocks: BlockStack
    vae: Any
    audio_vae: Any
    text_encoder: TextEncoder
    placement: Placement
    _empty_adaln: list[nn.Module]
    _source: TensorSource
    hardware: Hardware

    def adaln_projections(self) -> Iterator[nn.Module]:
        """Each block's AdaLN projection, on the device only until the next is asked for."""
        for index, projection in enumerate(self._empty_adaln):
            prefix = f"transformer_blocks.{index}.adaln_proj."
            fill(projection, self._source, self.hardware.device, self.hardware.dtype, prefix)
            try:
                yield projection
            finally:
                projection.to("meta")


def load_models(
    blueprint: Blueprint,
    sources: Mapping[str, TensorSource],
    lora: Lora | None,
    rules: Rules,
    hardware: Hardware,
    profile: Profile,
    placement: Placement,
    progress: Progress,
) -> Models:
    """Fills the blueprint's own modules, which uses it up."""
    device, dtype = hardware.device, hardware.dtype
    transformer, source = blueprint.transformer, sources["transformer"]
    blocks = transformer.transformer_blocks
    fp8_blocks = profile.fp8_blocks(len(blocks))
    parts = len(blocks) + 1
    progress("load model", 0, parts)

    head_dim = transformer.config.attention_head_dim
    apply_patch(
        transformer, rules, [choose_kernel(device, dtype, head_dim, i in fp8_blocks) for i in range(len(blocks))]
    )
    for name, part in transformer.named_children():
        if part is not blocks:
            fill(part, source, device, dtype, f"{name}.", transformer._keep_in_fp32_modules)
    for index, block in enumerate(transformer.token_refiner.refiner_blocks):
        install_projections(block, f"token_refiner.refiner_blocks.{index}", lora, fp8=False)

    def loaded_blocks() -> Iterator[nn.Module]:
        for index, block in enumerate(blocks):
            block.adaln_proj = TableLookup()
            fill(block, source, device, dtype, f"transformer_blocks.{index}.")
            install_projections(block, f"transformer_blocks.{index}", lora, index in fp8_blocks)
            yield block
            progress("load model", index + 1, parts)

    empty_adaln = [block.adaln_proj for block in blocks]
    stack = BlockStack(loaded_blocks(), placement.streamed, device)

    vae, audio_vae = blueprint.vae, blueprint.audio_vae
    # The video VAE's makers run it in fp16, whatever the transformer runs in.
    vae_dtype = torch.float16 if hardware.is_cuda and dtype != torch.float32 else torch.float32
    fill(vae, sources["vae"], device, vae_dtype, fp32=vae._keep_in_fp32_modules)
    fill(audio_vae, sources["audio_vae"], device, torch.float32)
    for layer in audio_vae.modules():
        if hasattr(layer, "weight_g"):  # or the first decoding would leave a second copy of its weight
            nn.utils.remove_weight_norm(layer)
    if hardware.is_cuda:
        compile_blocks(transformer, vae)
    progress("load model", parts, parts)

    text_encoder = TextEncoder(blueprint.text_encoder, sources["text_encoder"], hardware)
    return Models(transformer, stack, vae, audio_vae, text_encoder, placement, empty_adaln, source, hardware)


def compile_blocks(transformer: Any, vae: Any) -> None:
    """Equal blocks share one compiled graph, which is kept on disk for the next process."""
    folder = cache_folder() / f"compiled-{os.getuid()}"  # it holds code, so users who share a volume do not share it
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Importing torch's compiler fills the variable in with its default.
        if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()) and os.access(folder, os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
            os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
    # Choosing reduction kernels by timing them would let a replay round differently.
    options: dict[str, Any] = {"deterministic": True}
    for block in transformer.transformer_blocks:
        block.compile(dynamic=False, options=options)
    for block in vae.decoder.transformer_blocks:
        block.compile(options=options)
