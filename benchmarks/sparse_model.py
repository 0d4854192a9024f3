"""Write a model's weight files with their real names, shapes and shards, but holes where the large matrices are."""

import json
import math
import shutil
import warnings
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio, MiniMaxH3Transformer3DModel
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from h3run import internals
from h3run.loader.folder import CONFIG_FILES, LORA_FILE, WEIGHTED, read_json
from h3run.machine.random_model import random_sources
from h3run.model.blueprint import LORA
from h3run.model.tensors import RandomTensors, shapes_of

Stored = Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and type

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_LEAST_FOR_A_HOLE = 2**20  # values


def write_model(configs: Path, folder: Path) -> None:
    """`configs` is a model's folder, which needs no weights: its indexes say which shard has which tensor."""
    for part in CONFIG_FILES:
        skip = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(configs / part, folder / part, ignore=skip, copy_function=shutil.copyfile)
        (folder / part).chmod(0o755)
    for part in WEIGHTED:
        index = next((folder / part).glob("*.index.json"), None)
        shard_of = (
            read_json(index)["weight_map"] if index else defaultdict(lambda: "diffusion_pytorch_model.safetensors")
        )
        shards: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, described in _stock_tensors(part, read_json(folder / part / "config.json")).items():
            if not index or name in shard_of:
                shards[shard_of[name]][name] = described
        for shard, tensors in shards.items():
            # The audio's weights are normalised, which zeros cannot be.
            write_safetensors(folder / part / shard, tensors, holes=part != "audio_vae")
    lora = random_sources(folder)[LORA].shapes
    write_safetensors(folder / LORA_FILE, {name: (shape, torch.bfloat16) for name, shape in lora.items()}, holes=False)


def write_safetensors(path: Path, tensors: Stored, holes: bool) -> None:
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in tensors.values()]
    spans = dict(zip(tensors, pairwise(accumulate(sizes, initial=0)), strict=True))
    described = {
        name: {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": spans[name]}
        for name, (shape, dtype) in tensors.items()
    }
    header = json.dumps(described).encode()
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for name, (shape, dtype) in tensors.items():
            if not holes or math.prod(shape) < _LEAST_FOR_A_HOLE:
                values = next(RandomTensors({name: shape}).read([{name: dtype}], torch.device("cpu")))[name]
                file.seek(start + spans[name][0])
                file.write(values.flatten().view(torch.uint8).numpy().data)
        file.truncate(start + sum(sizes))


def _stock_tensors(part: str, config: dict[str, Any]) -> Stored:
    """With the parts that a run never reads, in the types that MiniMax stores."""
    with init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = {
            "transformer": MiniMaxH3Transformer3DModel.from_config,
            "vae": AutoencoderKLMiniMaxH3.from_config,
            "audio_vae": AutoencoderKLMiniMaxH3Audio.from_config,
            "text_encoder": lambda fields: Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(fields)),
        }[part](config)
    full_precision = set(internals.full_precision_parts(model) or ())

    def dtype(name: str) -> torch.dtype:
        return torch.float32 if part.endswith("vae") or full_precision & set(name.split(".")) else torch.bfloat16

    return {name: (shape, dtype(name)) for name, shape in shapes_of(model).items()}
