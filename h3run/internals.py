"""Every call to a private function of torch or diffusers. After upgrading either, look here first."""

from typing import Any

import torch
from torch import Tensor

# These operators give the log-sum-exp, which the public attention function drops.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Compile for any size of `dim`."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def allow_graphs(count: int) -> None:
    """Raise the limit of graphs for one function, past which torch quietly stops compiling it."""
    torch._dynamo.config.recompile_limit = max(count, torch._dynamo.config.recompile_limit)


def scaled_matmul(rows: Tensor, row_scale: Tensor, weight: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """rows · weightᵀ in FP8, each with a scale for every row."""
    return torch._scaled_mm(rows, weight.T, row_scale, weight_scale.T, out_dtype=dtype, use_fast_accum=True)


def integer_matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """rows · weightᵀ, from INT8 to exact INT32."""
    return torch._int_mm(rows, weight.T)


def empty_pinned_cache() -> None:
    torch._C._host_emptyCache()


def default_compile_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def full_precision_parts(model: Any) -> list[str]:
    return model._keep_in_fp32_modules


def stock_rotation(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb

    return _apply_rotary_emb(values, cos, sin)


def split_tiles(vae: Any, length: int, tile: int, least_overlap: int) -> tuple[list[int], list[int], list[int]]:
    """The tiles' starts, lengths and overlaps."""
    return vae._split_tiles(length, tile, least_overlap)


def stitch_tiles(vae: Any, rows: list[list[Tensor]], y_overlaps: list[int], x_overlaps: list[int]) -> Tensor:
    return vae._stitch_tiles(rows, y_overlaps, x_overlaps)


def blend_chunks(vae: Any, earlier: Tensor, later: Tensor) -> Tensor:
    return vae._blend(earlier, later, vae.frame_overlap, dim=2)
