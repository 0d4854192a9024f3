"""Tensors that are slow to compute, kept on disk under everything that they depend on."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from h3run.files import json_sha256, whole_file


@dataclass(frozen=True)
class TensorCache:
    """Never an error: an entry that is damaged, or could not be written, is computed again."""

    folder: Path
    context: object  # what every entry depends on: the weights, the code and the device

    def get(self, kind: str, key: object) -> Tensor | None:
        with suppress(OSError, SafetensorError), safe_open(self._path(kind, key), "pt") as file:
            tensor = file.get_tensor(kind).clone()
            if file.metadata() == _seal(tensor):
                return tensor
        return None

    def put(self, kind: str, key: object, tensor: Tensor) -> None:
        tensor = tensor.cpu().contiguous()
        with suppress(OSError, SafetensorError), whole_file(self._path(kind, key)) as scratch:
            save_file({kind: tensor}, scratch, _seal(tensor))

    def _path(self, kind: str, key: object) -> Path:
        return self.folder / kind / f"{json_sha256([self.context, key])}.safetensors"


def _seal(tensor: Tensor) -> dict[str, str]:
    return {"seal": f"{tensor.dtype} {list(tensor.shape)} {zlib.crc32(tensor.view(torch.uint8).numpy().data)}"}
