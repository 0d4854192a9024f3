"""Which weights a run uses, and whether they are the pinned ones. Imports no torch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h3run.errors import InputError, RunError
from h3run.files import file_sha256, json_sha256
from h3run.loader import hub
from h3run.loader.digests import sha256_of_files
from h3run.loader.folder import CONFIG_FILES, LORA_FILE, MINI, WEIGHTED, is_index, needed_files, own_folder
from h3run.loader.pin import load_pin
from h3run.progress import Progress

NO_LORA = "none"


@dataclass(frozen=True)
class Identity:
    """What hashing the weights showed."""

    weights_sha256: str
    files: dict[str, str]
    lora_sha256: str | None
    pinned: bool | None  # None: the LoRA is the pinned one, but the base model's list of hashes was out of reach


@dataclass(frozen=True)
class Weights:
    model: str | None  # these two are as a record states them; None is the default
    checkpoint: str | None
    folder: Path
    files: list[str]
    lora: Path | None

    def identify(self, progress: Progress, afresh: bool = False) -> Identity:
        """Hash every file. What came from the Hub is refused unless it matches the pin."""
        pin = load_pin()
        paths = [self.folder / name for name in self.files]
        digests = sha256_of_files([*paths, self.lora] if self.lora else paths, progress, afresh)
        files = {name: digests[self.folder / name] for name in self.files}
        lora_sha256 = digests[self.lora] if self.lora else None

        pinned: bool | None = lora_sha256 == pin.lora.sha256
        if not pinned and self.lora == hub.snapshot_folder(pin.lora) / pin.lora.file:
            raise _mismatch(self.lora)
        if self.model is None and (differing := self.differing(files, hub.listing(pin.base))):
            raise _mismatch(self.folder / differing[0])
        if self.model is not None and pinned:
            pinned = None
            with suppress(RunError):
                pinned = not self.differing(files, hub.listing(pin.base, self.folder))
        return Identity(json_sha256(files), files, lora_sha256, pinned)

    def differing(self, files: dict[str, str], listing: hub.Listing) -> list[str]:
        """The files that are changed, extra or missing, against the Hub's list."""
        changed = [
            name for name in files if name not in listing or not listing[name].matches(self.folder / name, files[name])
        ]
        small = [name for name in listing if not name.endswith(".safetensors")]
        return changed + [name for name in small if name not in files]


def locate(model: str | Path | None = None, checkpoint: str | Path | None = None) -> Weights:
    """Find the files, without reading the weights. Only the LoRA, which is small, is ever downloaded unasked."""
    if model is None:
        folder = hub.snapshot_folder(load_pin().base)
        files = _pinned_files(folder)
    else:
        folder = own_folder(model)
        files = _own_files(folder)
    lora = _lora(folder, checkpoint)
    return Weights(
        model=None if model is None else MINI if model == MINI else str(folder),
        checkpoint=None if checkpoint is None else str(lora or NO_LORA),
        folder=folder,
        files=files,
        lora=lora,
    )


def _pinned_files(folder: Path) -> list[str]:
    def refuse(missing: str) -> InputError:
        return InputError(
            f"{missing} in the Hugging Face cache ({folder.parents[2]}). Fetch it with `h3run download` "
            f"(about 135 GB), or try the small built-in model with `model` {MINI}"
        )

    def all_present(names: list[str]) -> list[str]:
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise refuse(f"the pinned model's {missing[0]} is not")
        return names

    if not folder.is_dir():
        raise refuse("the pinned model is not")
    listing = hub.listing(load_pin().base)
    for index in all_present([name for name in listing if is_index(name)]):
        if not listing[index].matches(folder / index, file_sha256(folder / index)):
            raise _mismatch(folder / index)
    files = all_present(needed_files(folder, listing))
    for name in files:
        _require_size(folder / name, listing[name].size)
    return files


def _require_size(path: Path, size: int) -> Path:
    if path.stat().st_size != size:
        raise _mismatch(path)
    return path


def _own_files(folder: Path) -> list[str]:
    names = [f"{part}/{path.name}" for part in CONFIG_FILES for path in (folder / part).iterdir()]
    files = needed_files(folder, names)
    for part in WEIGHTED:
        if not any(name.startswith(f"{part}/") and name.endswith(".safetensors") for name in files):
            raise InputError(f"{folder / part} has no safetensors files, and h3run loads no other kind")
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise InputError(f"{folder / missing[0]} is missing")
    return files


def _lora(folder: Path, checkpoint: str | Path | None) -> Path | None:
    if checkpoint is None:
        pinned = load_pin().lora
        if os.path.lexists(folder / LORA_FILE):
            return _lora(folder, folder / LORA_FILE)
        return _require_size(hub.fetch(pinned, pinned.file), pinned.size)
    if isinstance(checkpoint, str) and checkpoint.lower() == NO_LORA:
        return None
    if not (path := Path(checkpoint).expanduser().absolute()).is_file():
        raise InputError(f"the checkpoint {str(checkpoint)!r} is not a file. Give a LoRA's path, or {NO_LORA!r}")
    return path


def _mismatch(path: Path) -> RunError:
    return RunError(
        f"{path} does not match its pinned hash: it is damaged or was changed. `h3run download` replaces it"
    )
