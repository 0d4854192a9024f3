"""Where tensors come from, and how they get into modules that were built empty."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from h3run.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]
Wanted = Mapping[str, torch.dtype]


class TensorSource(Protocol):
    @property
    def shapes(self) -> Shapes: ...

    def read(self, groups: Sequence[Wanted], device: torch.device) -> Iterator[dict[str, Tensor]]:
        """Each group's tensors, on the device only once it is asked for."""

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class RandomTensors:
    """A name gives the same values each time, scaled to keep activations near 1."""

    shapes: Shapes

    def read(self, groups: Sequence[Wanted], device: torch.device) -> Iterator[dict[str, Tensor]]:
        for group in groups:
            yield {name: self._draw(name, dtype, device) for name, dtype in group.items()}

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._draw(name, dtype, device)[rows]

    def _draw(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """With no wider copy on the way, which would count in the peak memory that is being measured."""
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

    def read(self, names: Sequence[str], prefixes: Sequence[str]) -> Iterator[dict[str, Tensor]]:
        """The tensors with these names under each prefix in turn."""
        groups = [{prefix + name: self._dtype_of(prefix + name) for name in names} for prefix in prefixes]
        # map keeps no reference to a group, so each is freed before the next arrives.
        return map(lambda read: dict(zip(names, read.values(), strict=True)), self.source.read(groups, self.device))  # noqa: C417

    def fill(self, module: nn.Module, prefix: str = "") -> None:
        assign(module, next(self.read(list(module.state_dict()), [prefix])))
        module.eval().to(self.device)  # computed buffers, which are not in the files

    def each_in_turn(self, layer: nn.Module, prefixes: Sequence[str]) -> Iterator[nn.Module]:
        """One layer as each of several alike, whose weights are on the device only until the next is asked for."""
        arriving = self.read(list(layer.eval().state_dict()), prefixes)
        for _ in prefixes:
            with holding(layer, next(arriving)):
                yield layer

    def _dtype_of(self, name: str) -> torch.dtype:
        return self.dtype if set(self.full_precision).isdisjoint(name.split(".")) else torch.float32


def shapes_of(module: nn.Module, prefix: str = "") -> dict[str, tuple[int, ...]]:
    return {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def check_fit(component: str, wanted: Shapes, source: TensorSource) -> None:
    for name, shape in wanted.items():
        if name not in source.shapes:
            raise InputError(f"the {component}'s files lack the tensor {name}")
        if source.shapes[name] != shape:
            raise InputError(f"the {component}'s {name} has shape {source.shapes[name]}, but its config needs {shape}")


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
