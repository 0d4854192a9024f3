"""Where the shipped data and the caches are."""

import os
import shutil
import tomllib
from pathlib import Path
from typing import Any

from h3run.errors import InputError

PACKAGE = Path(__file__).parent


def shipped(folder: str) -> Path:
    """`configs` or `patches`: inside the package in a wheel, beside it in a checkout."""
    inside = PACKAGE / folder
    return inside if inside.is_dir() else PACKAGE.parent / folder


def read_config(name: str) -> dict[str, Any]:
    return tomllib.loads((shipped("configs") / f"{name}.toml").read_text(encoding="utf-8"))


def shipped_or_own(name: str | Path, folder: str, what: str) -> Path:
    """The shipped TOML file of that name, or else the user's file at that path."""
    known = {path.stem: path for path in sorted(shipped(folder).glob("*.toml"))}
    path = known.get(str(name), Path(name).expanduser())
    if not path.is_file():
        raise InputError(f"{what} {str(name)!r} is neither a file nor one of: {', '.join(known)}")
    return path


def cache_folder() -> Path:
    """Beside the Hugging Face cache by default, so that one volume holds the weights and all that derives from them."""
    from huggingface_hub.constants import HF_HOME

    # As for HF_HOME: an env file, a unit file or quotes leave `~` and `$HOME` as they are written.
    written = os.path.expandvars(os.environ.get("H3RUN_CACHE", "")) or Path(HF_HOME) / "h3run"
    try:
        return Path(written).expanduser()
    except RuntimeError:
        raise InputError(f"the cache, {written}, is in an unknown home folder. Set H3RUN_CACHE to a path") from None


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def free_disk_bytes(path: Path) -> int:
    """On the disk where `path` is, or would be."""
    return shutil.disk_usage(nearest_existing(path)).free
