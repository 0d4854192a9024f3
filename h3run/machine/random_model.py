"""A model with random weights, made on the device as they are asked for. Time depends on shapes, not on values."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from h3run.files import scratch_folder
from h3run.loader.folder import MINI, own_folder, read_json
from h3run.model.blueprint import LORA, Blueprint
from h3run.model.lora import lora_layers, tensor_names
from h3run.model.tensors import RandomTensors, TensorSource
from h3run.resources import read_config

_LORA_RANK = 32


@contextmanager
def random_model(full_size: bool) -> Iterator[tuple[Path, dict[str, TensorSource]]]:
    """A folder of configs, H3-World's or mini's, with mini's tokenizer; and the tensors to fill it."""
    with scratch_folder() as folder:
        for path in own_folder(MINI).glob("*/*"):
            if path.suffix in (".json", ".txt"):
                (folder / path.parent.name).mkdir(exist_ok=True)
                shutil.copyfile(path, folder / path.parent.name / path.name)
        if full_size:
            _enlarge(folder)
        yield folder, random_sources(folder)


def random_sources(folder: Path) -> dict[str, TensorSource]:
    """For the configs in a folder, with a LoRA like H3-World's."""
    blueprint = Blueprint(folder)
    shapes = blueprint.shapes()
    shapes[LORA] = {}
    for _, layer, inputs, outputs in lora_layers(blueprint.transformer):
        shapes[LORA] |= zip(tensor_names(layer), [(_LORA_RANK, inputs), (outputs, _LORA_RANK)], strict=True)
    return {part: RandomTensors(tensors) for part, tensors in shapes.items()}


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
