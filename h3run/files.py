"""Whole-or-nothing writes, and hashes."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from h3run.leases import lease_name, leased, remove_abandoned


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that goes when the block ends, or after a kill, when the next one is made in `parent`."""
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    with leased(parent / lease_name(uuid.uuid4().hex), 0o700) as folder:
        yield folder


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Give a path to write to, in a scratch folder. It becomes `path` only if the block ends well."""
    with scratch_folder(path.parent) as folder:
        yield folder / "part"
        move_whole(folder / "part", path)


def move_whole(source: Path, path: Path) -> None:
    """Sync the file before renaming it, so that a power cut cannot leave a partial one at `path`."""
    with source.open("r+b") as written:
        os.fsync(written.fileno())
    source.replace(path)


def write_whole(path: Path, text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def arrays_sha256(*arrays: Any) -> str:
    """The hash of numpy arrays' values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.ravel())
    return digest.hexdigest()


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
