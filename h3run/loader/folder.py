"""A model folder in diffusers' packaging, or MiniMax's FL2VA/: which of its files a run reads, and its configs."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from h3run.errors import InputError

TEXT_LAYERS = 50
WEIGHTED = ("transformer", "text_encoder", "vae", "audio_vae")
CONFIG_FILES = {
    **dict.fromkeys(WEIGHTED, "config.json"),
    "tokenizer": "tokenizer_config.json",
    "processor": "preprocessor_config.json",
    "scheduler": "scheduler_config.json",
    "audio_scheduler": "scheduler_config.json",
}

FL2VA = "FL2VA"
FL2VA_INDEX = "model_index.json"
FL2VA_PARTS = {part: part for part in WEIGHTED} | {"vae": "video_vae/source"}
FL2VA_FOLDERS = (*FL2VA_PARTS.values(), "video_vae", "tokenizer", "processor")

_READ_SUFFIXES = (".json", ".txt", ".safetensors")
_INDEX_SUFFIX = ".safetensors.index.json"
_WIDEST_SMALL_MODEL = 2048


@dataclass(frozen=True)
class Configs:
    """All of a model but its weights."""

    parts: Mapping[str, Mapping[str, Any]]  # as diffusers' and transformers' classes take them
    video_shift: float
    audio_shift: float
    folder: Path  # has the tokenizer and the processor

    @classmethod
    def of_diffusers(cls, folder: Path) -> Self:
        schedulers = (read_json(folder / name / CONFIG_FILES[name]) for name in ("scheduler", "audio_scheduler"))
        video_shift, audio_shift = (config.get("shift", 12.0) for config in schedulers)
        return cls(
            {part: read_json(folder / part / "config.json") for part in WEIGHTED}, video_shift, audio_shift, folder
        )

    @classmethod
    def of_fl2va(cls, folder: Path) -> Self:
        """Read FL2VA/'s configs. diffusers' defaults are the real model's, except for the latents' statistics."""
        try:
            parts = {"transformer": {}, "text_encoder": read_json(folder / "text_encoder/config.json")}
            for part, name in (("vae", "video_vae"), ("audio_vae", "audio_vae")):
                config = read_json(folder / name / "config.json")
                parts[part] = {field: config[field] for field in ("latents_mean", "latents_std")}
            shifts = read_json(folder / FL2VA_INDEX)["_minimax_h3"]["sigma_shift_scales"]
            return cls(parts, shifts["video"], shifts["audio"], folder)
        except KeyError as error:
            raise InputError(f"the configs in {folder} lack {error}") from None

    @property
    def is_full_size(self) -> bool:
        """Whether the model is of the real one's order, judged by its transformer's width."""
        return self.parts["transformer"].get("hidden_size", _WIDEST_SMALL_MODEL + 1) > _WIDEST_SMALL_MODEL


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def is_gguf(path: Path) -> bool:
    """Judged by content, since people rename GGUF files to get past a file picker."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_model_file(name: str) -> bool:
    """Whether a name in MiniMax's repository, which has the diffusers folders at its root, is a model's file."""
    path = PurePosixPath(name)
    folders = (*CONFIG_FILES, *(f"{FL2VA}/{folder}" for folder in FL2VA_FOLDERS))
    is_in_a_part = str(path.parent) in folders and path.suffix in _READ_SUFFIXES and not path.name.startswith(".")
    return is_in_a_part or name == f"{FL2VA}/{FL2VA_INDEX}"


def is_fl2va(name: str) -> bool:
    return name.startswith(f"{FL2VA}/")


def is_index(name: str) -> bool:
    return name.endswith(_INDEX_SUFFIX)


def is_config(name: str) -> bool:
    """Whether a name is one of the diffusers folders' small files, which serve for weights in any packaging."""
    return is_model_file(name) and not (is_fl2va(name) or is_index(name) or name.endswith(".safetensors"))


def needed_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Of the names of files in `folder`, those that a run reads. Only the tensor indexes must be there."""
    needed = set(names)
    for index in sorted(filter(is_index, needed)):
        part = PurePosixPath(index).parent
        needed -= {name for name in needed if PurePosixPath(name).parent == part and name.endswith(".safetensors")}
        shards = {
            shard for tensor, shard in read_json(folder / index).get("weight_map", {}).items() if _is_read(tensor)
        }
        if stray := [shard for shard in shards if not re.fullmatch(r"[^./\\][^/\\]*\.safetensors", str(shard))]:
            raise InputError(f"{folder / index} names {stray[0]}, which is not a safetensors file beside it")
        needed |= {str(part / shard) for shard in shards}
    return sorted(needed)


def _is_read(tensor: str) -> bool:
    if layer := re.search(r"language_model\.layers\.(\d+)\.", tensor):
        return int(layer[1]) < TEXT_LAYERS
    return not tensor.endswith(("lm_head.weight", "language_model.norm.weight"))
