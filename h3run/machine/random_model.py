"""A model with random weights, made on the device as they are asked for. Time depends on shapes, not on values."""

import json
import math
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from h3run.loader.blueprint import LORA, Blueprint
from h3run.loader.folder import MINI, own_folder, read_json
from h3run.loader.lora import lora_layers, tensor_names
from h3run.loader.shards import TensorSource
from h3run.resources import read_config

_LORA_RANK = 32


@dataclass(frozen=True)
class RandomTensors:
    """A name gives the same values each time, scaled to keep activations near 1."""

    shapes: Mapping[str, tuple[int, ...]]

    def read(self, dtypes: Mapping[str, torch.dtype], device: torch.device) -> dict[str, Tensor]:
        return {name: self._draw(name, dtype, device) for name, dtype in dtypes.items()}

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._draw(name, dtype, device)[rows]

    def _draw(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """With no wider copy on the way, which would count in the peak memory that is being measured."""
        shape, generator = self.shapes[name], torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        if len(shape) == 1 or name.endswith("weight_g"):
            return values * 0.02 + ("norm" in name and name.endswith("weight"))
        return values.mul_(math.prod(shape[1:]) ** -0.5 * (0.1 if "lora_B" in name else 1))


@contextmanager
def random_model(full_size: bool) -> Iterator[tuple[Path, dict[str, TensorSource]]]:
    """A folder of configs, H3-World's or mini's, with mini's tokenizer; and the tensors to fill it."""
    with tempfile.TemporaryDirectory(prefix="h3run-") as scratch:
        folder = Path(scratch)
        for path in own_folder(MINI).glob("*/*"):
            if path.suffix in (".json", ".txt"):
                (folder / path.parent.name).mkdir(exist_ok=True)
                shutil.copyfile(path, folder / path.parent.name / path.name)
        if full_size:
            _enlarge(folder)
        blueprint = Blueprint(folder)
        shapes = blueprint.shapes()
        shapes[LORA] = {}
        for _, layer, inputs, outputs in lora_layers(blueprint.transformer):
            shapes[LORA] |= zip(tensor_names(layer), [(_LORA_RANK, inputs), (outputs, _LORA_RANK)], strict=True)
        yield folder, {part: RandomTensors(tensors) for part, tensors in shapes.items()}


def _enlarge(folder: Path) -> None:
    text_encoder = read_json(folder / "text_encoder/config.json")
    for section, sizes in read_config("bench").items():
        text_encoder[section] |= sizes
    configs = {
        "transformer/config.json": {},
        "vae/config.json": {},
        "audio_vae/config.json": {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32},
        "scheduler/scheduler_config.json": {},
        "text_encoder/config.json": text_encoder,
    }
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config), encoding="utf-8")
