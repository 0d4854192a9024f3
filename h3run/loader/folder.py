"""A model folder in the diffusers layout: which of its files a run reads. Imports no torch."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from h3run.documents import Document, errors_in, parse_toml, read_text, validate
from h3run.errors import InputError
from h3run.resources import PACKAGE
from h3run.schedule.timeline import Defaults

MINI = "mini"
LORA_FILE = "lora.safetensors"
CARD_FILE = "h3run.toml"
TEXT_LAYERS = 50
WEIGHTED = ("transformer", "text_encoder", "vae", "audio_vae")
CONFIG_FILES = {
    **dict.fromkeys(WEIGHTED, "config.json"),
    "tokenizer": "tokenizer_config.json",
    "processor": "preprocessor_config.json",
    "scheduler": "scheduler_config.json",
    "audio_scheduler": "scheduler_config.json",
}

_READ_SUFFIXES = (".json", ".txt", ".safetensors")
_WIDEST_SMALL_MODEL = 2048
_INDEX_SUFFIX = ".safetensors.index.json"


class Card(Document):
    """What a model folder says of itself."""

    notice: str | None = None
    """Shown with every run, and kept in its record."""
    defaults: Defaults = Defaults()


def own_folder(model: str | Path) -> Path:
    """The folder meant by a model other than the pinned one."""
    folder = PACKAGE / MINI if model == MINI else Path(model).expanduser().absolute()
    if not folder.is_dir():
        raise InputError(
            f"the model {str(model)!r} is not a folder. Give a folder in the diffusers layout, or {MINI!r}, "
            "or leave it out for the pinned model"
        )
    missing = [f"{part}/{name}" for part, name in CONFIG_FILES.items() if not (folder / part / name).is_file()]
    if missing and ((folder / "FL2VA").is_dir() or folder.name == "FL2VA"):
        raise InputError(
            f"{folder} holds the FL2VA/ layout that upstream's script uses. h3run needs the diffusers layout, from the "
            f"root of the same repository ({', '.join(CONFIG_FILES)}): run `h3run download`"
        )
    if missing:
        raise InputError(f"{folder} is not a model in the diffusers layout: it lacks {', '.join(missing)}")
    return folder


def read_card(model: str | Path | None) -> Card:
    if model is None or not (path := own_folder(model) / CARD_FILE).exists():
        return Card()
    with errors_in(path):
        return validate(Card, parse_toml(read_text(path)))


def is_full_size(model: str | Path | None) -> bool:
    """Whether a model is of the real one's order, judged by its transformer's width."""
    if model is None:
        return True
    return (
        read_json(own_folder(model) / "transformer/config.json").get("hidden_size", _WIDEST_SMALL_MODEL + 1)
        > _WIDEST_SMALL_MODEL
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def is_model_file(name: str) -> bool:
    path = PurePosixPath(name)
    return str(path.parent) in CONFIG_FILES and path.suffix in _READ_SUFFIXES and not path.name.startswith(".")


def is_index(name: str) -> bool:
    return name.endswith(_INDEX_SUFFIX)


def needed_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Of a model's file names, those that a run reads. The tensor indexes among them must be in `folder`."""
    names = [name for name in names if is_model_file(name)]
    needed = set(names)
    for index in filter(is_index, names):
        part = PurePosixPath(index).parent
        needed -= {name for name in names if PurePosixPath(name).parent == part and name.endswith(".safetensors")}
        shards = read_json(folder / index).get("weight_map", {})
        needed |= {f"{part}/{shard}" for tensor, shard in shards.items() if _is_read(tensor)}
    if stray := [name for name in needed if not is_model_file(name)]:
        raise InputError(f"a tensor index in {folder} names {stray[0]}, which is not a safetensors file beside it")
    return sorted(needed)


def _is_read(tensor: str) -> bool:
    if layer := re.search(r"language_model\.layers\.(\d+)\.", tensor):
        return int(layer[1]) < TEXT_LAYERS
    return not tensor.endswith(("lm_head.weight", "language_model.norm.weight"))
