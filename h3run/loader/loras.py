"""Which LoRA files a run uses."""

import os
from dataclasses import dataclass
from pathlib import Path

from h3run.errors import InputError
from h3run.loader import hub
from h3run.loader.folder import is_gguf
from h3run.loader.lora_choices import TURBO
from h3run.loader.pin import load_pin

NO_LORA = "none"
LORA_FILE = "lora.safetensors"


@dataclass(frozen=True)
class LoraFile:
    name: str  # as a record states it
    path: Path
    strength: float = 1.0


def further_lora(name: str, strength: float) -> LoraFile:
    if name == TURBO:
        return LoraFile(TURBO, hub.fetch(load_pin().turbo, load_pin().turbo.file), strength)
    if not (path := Path(name).expanduser().absolute()).is_file():
        raise InputError(f"the LoRA {name!r} is not a file. Give FILE, FILE:STRENGTH or {TURBO!r}")
    return LoraFile(str(path), _not_gguf(path), strength)


def checkpoint_file(model_folder: Path, checkpoint: str | Path | None) -> Path | None:
    if checkpoint is None:
        return default_checkpoint(model_folder)
    if isinstance(checkpoint, str) and checkpoint.lower() == NO_LORA:
        return None
    return _existing_checkpoint(checkpoint)


def default_checkpoint(model_folder: Path) -> Path:
    """The model's own LoRA, or H3-World's: from where upstream's README has it put, or else from the Hub."""
    if os.path.lexists(model_folder / LORA_FILE):
        return _existing_checkpoint(model_folder / LORA_FILE)
    pinned = load_pin().lora
    places = (folder / "checkpoints/H3-World" / pinned.file for folder in (model_folder, *model_folder.parents[:5]))
    return next((path for path in places if path.is_file()), None) or hub.fetch(pinned, pinned.file)


def _existing_checkpoint(checkpoint: str | Path) -> Path:
    if not (path := Path(checkpoint).expanduser().absolute()).is_file():
        raise InputError(f"the checkpoint {str(checkpoint)!r} is not a file. Give a LoRA's path, or {NO_LORA!r}")
    return _not_gguf(path)


def _not_gguf(path: Path) -> Path:
    if is_gguf(path):
        raise InputError(f"{path} is a GGUF file, which h3run does not read. Use the LoRA's .safetensors file")
    return path
