"""Fill models that were built empty with tensors, straight from their files to their device."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from h3run.errors import InputError, RunError
from h3run.loader.digests import signature


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, dtypes: Mapping[str, torch.dtype], device: torch.device) -> dict[str, Tensor]: ...

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor: ...


class Shards:
    """The safetensors files of one component. Some are read long after they were hashed, so changes are refused."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._signatures = {path: signature(path) for path in paths}
        self._path_of: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in self._signatures:
            with self._opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if self._path_of.setdefault(name, path) != path:
                        raise InputError(f"the tensor {name} is in both {self._path_of[name]} and {path}")
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())

    def read(self, dtypes: Mapping[str, torch.dtype], device: torch.device) -> dict[str, Tensor]:
        tensors = {}
        for path in dict.fromkeys(self._path_of[name] for name in dtypes):
            with self._opened(path) as file:
                for name in (name for name in dtypes if self._path_of[name] == path):
                    tensors[name] = file.get_tensor(name).to(device, dtypes[name], copy=True)
        return tensors

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self._opened(self._path_of[name]) as file:
            return file.get_tensor(name)[rows].to(device, dtype)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        if not path.exists() or signature(path) != self._signatures[path]:
            raise RunError(f"{path} changed after it was hashed. Restore it, and start again")
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise InputError(f"{path} is cut short, damaged or not a safetensors file ({error})") from None


def shapes_of(module: nn.Module, prefix: str = "") -> dict[str, tuple[int, ...]]:
    return {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def check_fit(component: str, wanted: Mapping[str, tuple[int, ...]], source: TensorSource) -> None:
    for name, shape in wanted.items():
        if name not in source.shapes:
            raise InputError(f"the {component}'s files lack the tensor {name}")
        if source.shapes[name] != shape:
            raise InputError(f"the {component}'s {name} has shape {source.shapes[name]}, but its config needs {shape}")


def fill(
    module: nn.Module,
    source: TensorSource,
    device: torch.device,
    dtype: torch.dtype,
    prefix: str = "",
    fp32: Iterable[str] = (),
) -> None:
    """Read all of a module's tensors. Submodules named in `fp32`, and computed buffers, keep full precision."""
    kept = set(fp32)
    dtypes = {name: torch.float32 if kept & set(name.split(".")) else dtype for name in shapes_of(module, prefix)}
    tensors = source.read(dtypes, device)
    module.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in tensors.items()}, assign=True)
    module.requires_grad_(False).eval().to(device)
