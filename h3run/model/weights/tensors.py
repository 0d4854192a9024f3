"""Where tensors come from, and how they get into modules that were built empty."""

import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from h3run.errors import InputError
from h3run.model.weights.quantized import NVFP4, NVFP4_BLOCK, Format, Quantized, Weight, dense, rotation_matrix, rows_of
from h3run.parallel.group import ALONE, Group
from h3run.routing.kernels import FP8

Shapes = Mapping[str, tuple[int, ...]]
Wanted = Mapping[str, torch.dtype]

Turns = Generator[nn.Module, None, None]
"""Layers that hold weights for their turn. Close it: left to a traceback, it would clean up during a later pass."""


class TensorSource(Protocol):
    @property
    def shapes(self) -> Shapes: ...

    @property
    def formats(self) -> Mapping[str, Format]:
        """The formats of the weights that are read as `Quantized`."""

    def read(
        self, groups: Sequence[Wanted], device: torch.device, readers: Group = ALONE
    ) -> Iterator[dict[str, Weight]]:
        """Each group's tensors, on the device only once it is asked for. `readers` each read a part, for all."""

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class RandomTensors:
    """Random weights. A name gives the same values each time, scaled to keep activations near 1."""

    shapes: Shapes
    formats: Mapping[str, Format] = field(default_factory=dict)

    def read(
        self, groups: Sequence[Wanted], device: torch.device, readers: Group = ALONE
    ) -> Iterator[dict[str, Weight]]:
        for group in groups:
            yield {name: self._weight(name, dtype, device) for name, dtype in group.items()}

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return rows_of(self._weight(name, dtype, device), rows, dtype)

    def _weight(self, name: str, dtype: torch.dtype, device: torch.device) -> Weight:
        values = self._draw(name, dtype, device)
        if not (form := self.formats.get(name)):
            return values
        outputs, inputs = values.shape
        spread, codes, block_scale = 32, values.mul_(32 * inputs**0.5).clamp_(-127, 127), None
        if form.codes == NVFP4:
            spread, codes = 3, codes[:, ::2].to(torch.int8).contiguous().view(NVFP4)
            block_scale = values.new_ones(outputs, inputs // NVFP4_BLOCK).to(FP8)
        return Quantized(
            codes.to(form.codes),
            torch.full((outputs, 1), inputs**-0.5 / spread, device=device),
            block_scale,
            rotation_matrix(form.rotation, dtype, device) if form.rotation else None,
            values.new_ones(inputs) if form.scales_input else None,
        )

    def _draw(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Drawn in `dtype` itself: a wider copy would count in the peak memory that is being measured."""
        shape, generator = self.shapes[name], torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        if len(shape) == 1 or name.endswith("weight_g"):
            is_gain = "norm" in name and name.endswith("weight")
            return values * 0.02 + (1 if is_gain else 0)
        return values.mul_(math.prod(shape[1:]) ** -0.5 * (0.1 if "lora_B" in name else 1))


@dataclass(frozen=True)
class Filler:
    """Fills modules from a source. Submodules named in `full_precision` stay in float32."""

    source: TensorSource
    device: torch.device
    dtype: torch.dtype
    full_precision: Sequence[str] = ()
    readers: Group = ALONE

    def read_as_stored(self, names: Sequence[str], prefixes: Sequence[str]) -> Iterator[dict[str, Weight]]:
        """The weights with these names under each prefix in turn."""
        groups = [{prefix + name: self._dtype_of(prefix + name) for name in names} for prefix in prefixes]
        arriving = self.source.read(groups, self.device, self.readers)
        for _ in prefixes:  # with no reference kept, so that each is freed before the next arrives
            yield dict(zip(names, next(arriving).values(), strict=True))

    def read(self, names: Sequence[str], prefixes: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        """As `read_as_stored`, with quantized weights expanded."""
        arriving = self.read_as_stored(names, prefixes)
        for prefix in prefixes:
            yield {name: dense(weight, self._dtype_of(prefix + name)) for name, weight in next(arriving).items()}

    def fill(self, module: nn.Module, prefix: str = "") -> None:
        assign(module, next(self.read(list(module.state_dict()), [prefix])))
        module.eval().to(self.device)  # computed buffers, which are not in the files

    def each_in_turn(self, layer: nn.Module, prefixes: Sequence[str]) -> Turns:
        """Yield `layer` with each prefix's weights, which are on the device only until the next is asked for."""
        arriving = self.read(list(layer.eval().state_dict()), prefixes)
        for _ in prefixes:
            with holding(layer, next(arriving)):
                yield layer

    def _dtype_of(self, name: str) -> torch.dtype:
        return self.dtype if set(self.full_precision).isdisjoint(name.split(".")) else torch.float32


def shapes_of(module: nn.Module, prefix: str = "") -> dict[str, tuple[int, ...]]:
    return {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def check_fit(wanted: Shapes, source: TensorSource) -> None:
    for name, shape in wanted.items():
        if name not in source.shapes:
            raise InputError(
                f"there is no tensor {name}, so this is another model, or a packaging that h3run does not read"
            )
        if source.shapes[name] != shape:
            raise InputError(f"{name} has shape {source.shapes[name]}, but the model's config needs {shape}")


def assign(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Make these tensors the module's own, with no copy."""
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        layer = module.get_submodule(owner)
        is_buffer = type(getattr(layer, name)) is Tensor
        setattr(layer, name, tensor if is_buffer else nn.Parameter(tensor, requires_grad=False))


def empty(module: nn.Module) -> None:
    """Drop the weights, and keep the computed buffers."""
    assign(module, {name: tensor.to("meta") for name, tensor in module.state_dict().items()})


@contextmanager
def holding(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """The module has the only references to the tensors, for the span of a `with`."""
    assign(module, tensors)
    tensors.clear()
    try:
        yield
    finally:
        empty(module)


def held_bytes(modules: Iterable[nn.Module]) -> int:
    return sum(weight.nbytes for module in modules for weight in module.parameters() if not weight.is_meta)
