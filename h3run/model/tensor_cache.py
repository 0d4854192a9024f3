"""Tensors that are slow to compute, kept on disk under everything that they depend on."""

import zlib
from contextlib import suppress
from dataclasses import dataclass

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from h3run.caches import Cache
from h3run.files import json_sha256


@dataclass(frozen=True)
class TensorCache:
    """A cache that never raises: an entry that is damaged, or could not be written, is computed again."""

    cache: Cache
    context: object  # what every entry depends on: the weights, the code and the device

    def get(self, kind: str, key: object) -> Tensor | None:
        with suppress(OSError, SafetensorError), safe_open(self.cache.used(self._name(kind, key)), "pt") as file:
            tensor = file.get_tensor(kind).clone()
            if file.metadata() == _seal(tensor):
                return tensor
        return None

    def put(self, kind: str, key: object, tensor: Tensor) -> None:
        tensor = tensor.cpu().contiguous()
        with suppress(SafetensorError):
            name = self._name(kind, key)
            self.cache.add(name, tensor.nbytes, lambda path: save_file({kind: tensor}, path, _seal(tensor)))

    def _name(self, kind: str, key: object) -> str:
        return f"{kind}/{json_sha256([self.context, key])}.safetensors"


def _seal(tensor: Tensor) -> dict[str, str]:
    return {"seal": f"{tensor.dtype} {list(tensor.shape)} {zlib.crc32(tensor.view(torch.uint8).numpy().data)}"}
