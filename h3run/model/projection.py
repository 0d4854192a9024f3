"""A block's matrix products: q, k and v fused, the LoRA unmerged, and FP8 if asked."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from h3run import internals
from h3run.model.lora import Adapter, Lora
from h3run.routing.kernels import to_fp8

_RANK_MULTIPLE = 64  # keeps rows of the widened matrices aligned to 128 bytes

# Each of a block's projections, and the stock layers whose rows it has.
_STOCK_LAYERS = {
    "attn.to_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn.to_out.0": ("attn.to_out.0",),
    "ff.net.0.proj": ("ff.net.0.proj",),
    "ff.net.2": ("ff.net.2",),
}


def padded_rank(rank: int) -> int:
    return rank + -rank % _RANK_MULTIPLE


class Projection(nn.Module):
    """x·Wᵀ + (x·Aᵀ)·Bᵀ as one product, [x, x·Aᵀ]·[W, B]ᵀ. Merging B·A into W would round much of it away."""

    weight: Tensor
    down: Tensor | None
    scale: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        for name in ("weight", "down", "scale"):
            self.register_parameter(name, None)

    @property
    def spare_columns(self) -> int:
        """An input that comes with this many unused columns is not copied to widen it."""
        return 0 if self.down is None else len(self.down)

    def forward(self, x: Tensor) -> Tensor:
        if self.down is not None:
            if x.shape[-1] < self.weight.shape[1]:  # compiled, whatever makes x writes it straight into this
                x = torch.cat([x, x.new_zeros(*x.shape[:-1], self.spare_columns)], -1)
            (_fill_in_a_graph if torch.compiler.is_compiling() else _fill_spare_columns)(x, self.down)
        if self.scale is None:
            return linear(x, self.weight)
        return fp8_product(x.flatten(0, -2), self.weight, self.scale).unflatten(0, x.shape[:-1])


def _fill_spare_columns(wide: Tensor, down: Tensor) -> None:
    inputs = down.shape[1]
    wide[..., inputs:] = linear(wide[..., :inputs], down)


# An operator of its own, because the compiler would turn an assignment to a slice into a copy of the whole.
_fill_in_a_graph = torch.library.custom_op("h3run::fill_spare_columns", _fill_spare_columns, mutates_args=["wide"])


def rows_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return to_fp8(matrix, matrix.abs().amax(1, keepdim=True))


def fp8_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    rows, row_scale = rows_to_fp8(x)
    if x.device.type == "cpu":  # FP8's rounding without its speed
        return (linear(rows.float(), weight.float()) * row_scale * scale.T).to(x.dtype)
    return internals.scaled_product(rows, row_scale, weight, scale, x.dtype)


def install_projections(block: Any) -> None:
    """Replace the linear layers of an empty transformer or refiner block."""
    del block.attn.to_q, block.attn.to_k, block.attn.to_v
    block.attn.to_qkv, block.attn.to_out[0] = Projection(), Projection()
    block.ff.net[0].proj, block.ff.net[2] = Projection(), Projection()


def as_projections(tensors: dict[str, Tensor], prefix: str, lora: Lora | None, fp8: bool) -> dict[str, Tensor]:
    """Turn a stock block's tensors, in place, into those of a block with projections."""
    for layer, stock in _STOCK_LAYERS.items():
        parts = [tensors.pop(f"{name}.weight") for name in stock]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        parts.clear()
        if adapter := lora and lora.adapter(prefix + layer, weight.device, weight.dtype):
            weight, tensors[f"{layer}.down"] = _widened(weight, adapter)
        if fp8:
            weight, tensors[f"{layer}.scale"] = rows_to_fp8(weight)
        tensors[f"{layer}.weight"] = weight
    return tensors


def _widened(weight: Tensor, adapter: Adapter) -> tuple[Tensor, Tensor]:
    spare = padded_rank(len(adapter.down)) - len(adapter.down)
    return torch.cat([weight, pad(adapter.up, (0, spare))], 1), pad(adapter.down, (0, 0, 0, spare))
