"""Weights that are kept in 8 or 4 bits, and the matrices that they stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from h3run.routing.kernels import FP8

NVFP4 = torch.uint8  # two codes a byte
NVFP4_BLOCK = 16
_NVFP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_INT8_MAX = 127


@dataclass(frozen=True)
class Format:
    codes: torch.dtype  # torch.int8, FP8 or NVFP4
    rotation: int = 0  # the inputs in each group that was rotated before rounding
    scales_input: bool = False
    full_precision: bool = False  # its file says that an 8-bit matmul would harm this layer

    @property
    def bytes_a_weight(self) -> float:
        return 1 / 2 + 1 / NVFP4_BLOCK if self.codes == NVFP4 else 1


class Quantized(NamedTuple):
    """A quantized matrix. `weight`, `scale` and `block_scale` have a row for each output."""

    weight: Tensor
    scale: Tensor  # [outputs, 1], float32
    block_scale: Tensor | None = None  # [outputs, inputs / 16], FP8
    rotation: Tensor | None = None  # [group, group]
    input_scale: Tensor | None = None  # [inputs]

    def expanded(self, dtype: torch.dtype) -> Tensor:
        values = (
            self.weight.to(dtype) if self.block_scale is None else _nvfp4_values(self.weight, self.block_scale, dtype)
        )
        values = rotated(values, self.rotation).mul_(self.scale)
        return values if self.input_scale is None else values.mul_(self.input_scale)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return self._replace(**{name: _by_bytes(change, getattr(self, name)) for name in self.row_fields})

    @property
    def row_fields(self) -> list[str]:
        return [name for name in self._fields[:3] if getattr(self, name) is not None]


Weight = Tensor | Quantized


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.expanded(dtype) if isinstance(weight, Quantized) else weight


def rows_of(weight: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        weight.with_rows(lambda values: values[rows]).expanded(dtype) if isinstance(weight, Quantized) else weight[rows]
    )


def stacked(parts: Sequence[Weight], dtype: torch.dtype) -> Weight:
    """Concatenate weights' rows. The result stays quantized if all have one format, as a fused layer's parts do."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Quantized) and all(_are_alike(first, part) for part in parts):
        fields = {name: [getattr(part, name) for part in parts] for name in first.row_fields}
        return first._replace(**{name: _by_bytes(lambda *each: torch.cat(each), *it) for name, it in fields.items()})
    return torch.cat([dense(part, dtype) for part in parts])


def rotation_matrix(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Kronecker power of ones with -1 on the anti-diagonal, which is its own inverse. It is not Sylvester's."""
    four = 1 - 2 * torch.eye(4).flip(1)
    return (reduce(torch.kron, [four] * (group.bit_length() // 2)) / group**0.5).to(device, dtype)


def rotated(values: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return values
    return (values.unflatten(-1, (-1, len(rotation))) @ rotation.to(values.dtype)).flatten(-2)


def rows_to_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-9) / _INT8_MAX
    return (matrix / scale).round().clamp(-_INT8_MAX, _INT8_MAX).to(torch.int8), scale


def group_for(inputs: int) -> int:
    return next(group for group in (256, 64, 16, 4, 1) if inputs % group == 0)


def as_int8(weight: Weight, dtype: torch.dtype) -> Quantized:
    """Quantize after a rotation, which spreads an outlier over its group. Otherwise it would take a row's 8 bits."""
    if isinstance(weight, Quantized) and weight.weight.dtype == torch.int8 and weight.input_scale is None:
        return weight
    matrix = dense(weight, dtype)
    group = group_for(matrix.shape[1])
    rotation = rotation_matrix(group, dtype, matrix.device) if group > 1 else None
    return Quantized(*rows_to_int8(rotated(matrix.float(), rotation)), rotation=rotation)


def _nvfp4_values(codes: Tensor, block_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Expand NVFP4 codes. Exact in bf16 too: a code has two bits of mantissa, and its block's scale four."""
    values = torch.tensor([*_NVFP4_SIZES, *(-size for size in _NVFP4_SIZES)], dtype=dtype, device=codes.device)
    pairs = torch.cartesian_prod(values, values).index_select(0, codes.flatten().int())  # the high nibble first
    return pairs.view(len(codes), -1, NVFP4_BLOCK).mul_(block_scale.to(dtype)[..., None]).flatten(1)


def _are_alike(first: Quantized, other: Weight) -> bool:
    if not isinstance(other, Quantized) or other.weight.dtype != first.weight.dtype:
        return False
    groups = [0 if part.rotation is None else len(part.rotation) for part in (first, other)]
    return groups[0] == groups[1] and other.input_scale is first.input_scale


def _by_bytes(change: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply `change` to FP8 tensors as bytes, since not every operator takes FP8."""
    if tensors[0].dtype != FP8:
        return change(*tensors)
    return change(*(tensor.view(torch.uint8) for tensor in tensors)).view(FP8)
