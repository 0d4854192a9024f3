"""A block's matmuls: q, k and v fused, the LoRAs unmerged, and 8 bits if they are stored or asked for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from h3run import internals
from h3run.model.weights.lora import Adapter, Loras
from h3run.model.weights.quantized import (
    NVFP4,
    Format,
    Quantized,
    Weight,
    as_int8,
    dense,
    group_for,
    rotated,
    rows_to_int8,
    stacked,
)
from h3run.routing.kernels import to_fp8

_RANK_MULTIPLE = 64  # keeps rows of the widened matrices aligned to 128 bytes

# Each of a block's projections, and the stock layers whose rows it has.
STOCK_LAYERS = {
    "attn.to_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn.to_out.0": ("attn.to_out.0",),
    "ff.net.0.proj": ("ff.net.0.proj",),
    "ff.net.2": ("ff.net.2",),
}
Matmuls = Mapping[str, str | None]  # by projection


class Projection(nn.Module):
    """x·Wᵀ + (x·Aᵀ)·Bᵀ as one matmul, [x, x·Aᵀ]·[W, B]ᵀ. Merging B·A into W would round much of it away.

    `matmul` is "fp8", "int8" or None. With None, a quantized weight is expanded during each call.
    """

    weight: Tensor
    scale: Tensor | None
    down: Tensor | None
    up: Tensor | None  # if it is not in `weight` already

    def __init__(self) -> None:
        super().__init__()
        self.matmul: str | None = None
        for name in (*Quantized._fields, "down", "up"):
            self.register_parameter(name, None)

    @property
    def spare_columns(self) -> int:
        """An input that comes with this many unused columns is not copied to widen it."""
        return 0 if self.down is None or self.matmul == "int8" else len(self.down)

    def forward(self, x: Tensor) -> Tensor:
        return self._matmul(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    def _matmul(self, x: Tensor) -> Tensor:
        if self.matmul == "int8":  # beside W's columns, B's would round to nothing
            out = int8_matmul(x, self._quantized())
            return out if self.down is None or self.up is None else torch.addmm(out, linear(x, self.down), self.up.T)
        if self.down is not None:
            if x.shape[1] == self.down.shape[1]:  # compiled, whatever makes x writes it straight into this
                x = torch.cat([x, x.new_zeros(len(x), self.spare_columns)], 1)
            (_fill_in_a_graph if torch.compiler.is_compiling() else _fill_spare_columns)(x, self.down)
        if self.scale is None:
            return linear(x, self.weight)
        if self.matmul == "fp8":
            return fp8_matmul(x, self.weight, self.scale)
        weight = self._quantized()
        if torch.compiler.is_compiling() and weight.weight.dtype != torch.int8:
            return linear(x, _expand_in_a_graph(*weight, self.up, x.dtype))
        return linear(x, _expand(*weight, self.up, x.dtype))

    def _quantized(self) -> Quantized:
        return Quantized(*(getattr(self, name) for name in Quantized._fields))


def _fill_spare_columns(wide: Tensor, down: Tensor) -> None:
    inputs = down.shape[1]
    wide[:, inputs:] = linear(wide[:, :inputs], down)


def _expand(
    weight: Tensor,
    scale: Tensor,
    block_scale: Tensor | None,
    rotation: Tensor | None,
    input_scale: Tensor | None,
    up: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    matrix = Quantized(weight, scale, block_scale, rotation, input_scale).expanded(dtype)
    return matrix if up is None else torch.cat([matrix, up], 1)


# An operator of its own, because the compiler would turn an assignment to a slice into a copy of the whole.
_fill_in_a_graph = torch.library.custom_op("h3run::fill_spare_columns", _fill_spare_columns, mutates_args=["wide"])
# An operator of its own, because Triton refuses FP8 before sm89, and NVFP4's scales are FP8 too.
_expand_in_a_graph = torch.library.custom_op("h3run::expand", _expand, mutates_args=())


@_expand_in_a_graph.register_fake
def _expanded_shape(weight: Tensor, *others: Any) -> Tensor:
    *_, up, dtype = others
    inputs = weight.shape[1] * (2 if weight.dtype == NVFP4 else 1)
    return weight.new_empty(len(weight), inputs + (0 if up is None else up.shape[1]), dtype=dtype)


def rows_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return to_fp8(matrix, matrix.abs().amax(1, keepdim=True))


def fp8_matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    rows, row_scale = rows_to_fp8(x)
    if x.device.type == "cpu":  # FP8's rounding without its speed
        return (linear(rows.float(), weight.float()) * row_scale * scale.T).to(x.dtype)
    return internals.scaled_matmul(rows, row_scale, weight, scale, x.dtype)


def int8_matmul(x: Tensor, weight: Quantized) -> Tensor:
    """The rotation is its own inverse, so to rotate the input undoes the weight's."""
    rows, row_scale = rows_to_int8(rotated(x, weight.rotation))
    return internals.integer_matmul(rows, weight.weight).float().mul_(row_scale).mul_(weight.scale.T).to(x.dtype)


def install_projections(block: Any) -> None:
    """Replace the linear layers of an empty transformer or refiner block."""
    del block.attn.to_q, block.attn.to_k, block.attn.to_v
    block.attn.to_qkv, block.attn.to_out[0] = Projection(), Projection()
    block.ff.net[0].proj, block.ff.net[2] = Projection(), Projection()


def layer_matmuls(prefix: str, formats: Mapping[str, Format], matmul: str | None) -> Matmuls:
    """A block's 8-bit matmul, for each projection whose file does not ask for full precision."""
    spared = {name for name, stored in formats.items() if name.startswith(prefix) and stored.full_precision}
    return {
        layer: matmul if spared.isdisjoint(f"{prefix}{name}.weight" for name in stock) else None
        for layer, stock in STOCK_LAYERS.items()
    }


def set_matmuls(block: nn.Module, matmuls: Matmuls) -> None:
    for layer, matmul in matmuls.items():
        block.get_submodule(layer).matmul = matmul  # type: ignore[assignment]


def as_projections(
    weights: dict[str, Weight], prefix: str, loras: Loras, matmuls: Matmuls, dtype: torch.dtype
) -> dict[str, Tensor]:
    """From a stock block's weights, which are used up, to the tensors of a block with projections."""
    tensors: dict[str, Tensor] = {}
    for layer, stock in STOCK_LAYERS.items():
        weight = stacked([weights.pop(f"{name}.weight") for name in stock], dtype)
        device = (weight.weight if isinstance(weight, Quantized) else weight).device
        adapter = loras.adapter([prefix + name for name in stock], device, dtype)
        own = _tensors(weight, adapter, matmuls[layer], dtype)
        tensors |= {f"{layer}.{name}": it for name, it in own.items() if it is not None}
    return tensors | {name: dense(weight, dtype) for name, weight in weights.items()}


def projection_bytes(outputs: int, inputs: int, rank: int, stored: Format | None, matmul: str | None, size: int) -> int:
    """The size of a projection that `as_projections` makes. `size` is the bytes of a full-precision value."""
    rank += -rank % _RANK_MULTIPLE
    weight_size = 1 if matmul else stored.bytes_a_weight if stored else size
    group = group_for(inputs) if matmul == "int8" else stored.rotation if stored and not matmul else 0
    scales = 4 * outputs + group**2 * size if matmul or stored else 0
    lora = rank * (inputs * size + outputs * (1 if matmul == "fp8" else size))
    return int(outputs * inputs * weight_size) + scales + lora


def _tensors(
    weight: Weight, adapter: Adapter | None, matmul: str | None, dtype: torch.dtype
) -> dict[str, Tensor | None]:
    down = up = None
    if adapter:
        spare = -len(adapter.down) % _RANK_MULTIPLE
        down, up = pad(adapter.down, (0, 0, 0, spare)), pad(adapter.up, (0, spare))
    if matmul == "int8":
        weight = as_int8(weight, dtype)
    if isinstance(weight, Quantized) and matmul != "fp8":
        return weight._asdict() | {"down": down, "up": up}
    matrix = dense(weight, dtype) if up is None else torch.cat([dense(weight, dtype), up], 1)
    matrix, scale = rows_to_fp8(matrix) if matmul == "fp8" else (matrix, None)
    return {"weight": matrix, "scale": scale, "down": down}
