"""The caches on disk, and their limit. No result depends on what is in them, and a run works without them."""

import getpass
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h3run.errors import InputError
from h3run.files import whole_file
from h3run.resources import cache_folder, free_disk_bytes

_DEFAULT_GIB = 20
_SPARE_DISK_BYTES = 2**30  # a cache must not take the room that a video needs
_LOOKS_IN_A_FILLING = 50  # other processes add to it too


@dataclass
class Cache:
    """Each has its own share of the limit, so that a dataset's passes cannot push out what every run needs."""

    name: str
    holds: str
    share: float
    is_private: bool = False
    root: Path | None = None  # in place of the usual one
    _unseen_bytes = math.inf  # added since it was last measured

    @property
    def folder(self) -> Path:
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        return (self.root or cache_folder()) / (f"{self.name}-{user}" if self.is_private else self.name)

    @property
    def limit_bytes(self) -> int:
        return int(limit_bytes() * self.share)

    def opened(self) -> Path:
        """The folder, made if need be. Raises OSError if there is none that can be trusted."""
        folder = self.folder
        folder.mkdir(mode=0o700 if self.is_private else 0o777, parents=True, exist_ok=True)
        if self.is_private and hasattr(os, "getuid"):
            if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
                raise PermissionError(f"{folder} is another user's")
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
        return folder

    def used(self, name: str) -> Path:
        """Where an entry would be. It is now the last to be dropped."""
        path = self.opened() / name
        with suppress(OSError):
            os.utime(path)
        return path

    def add(self, name: str, size: int, write: Callable[[Path], object]) -> None:
        """If there is room."""
        with suppress(OSError):
            if size <= min(self.limit_bytes - self._slack_bytes, free_disk_bytes(self.folder) - _SPARE_DISK_BYTES):
                with whole_file(self.opened() / name) as scratch:
                    write(scratch)
                self._unseen_bytes += size
            if self._unseen_bytes > self._slack_bytes:
                self.trim()

    def sizes(self) -> list[int]:
        return [status.st_size for _, status in self._entries()]

    def trim(self) -> None:
        """Drop the least recently used, until there is room for what may come before the next look."""
        entries = sorted(self._entries(), key=lambda entry: max(entry[1].st_atime_ns, entry[1].st_mtime_ns))
        total = sum(status.st_size for _, status in entries)
        for path, status in entries:
            if total <= self.limit_bytes - self._slack_bytes:
                break
            with suppress(OSError):
                path.unlink(missing_ok=True)
                total -= status.st_size
        self._unseen_bytes = 0

    def clear(self) -> None:
        for entry in self.folder.glob("*"):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                with suppress(OSError):
                    entry.unlink()

    @property
    def _slack_bytes(self) -> int:
        return self.limit_bytes // _LOOKS_IN_A_FILLING

    def _entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Hidden files are being written."""
        for folder, inner, names in os.walk(self.folder):
            inner[:] = [name for name in inner if not name.startswith(".")]
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                with suppress(OSError):
                    yield path, path.lstat()


# Passes hold users' pictures and prompts, and compiled blocks are code, so users who share a volume share neither.
PASSES = Cache("passes", "finished passes", 0.6, is_private=True)
TENSORS = Cache("tensors", "clause embeddings and modulation tables", 0.29)
COMPILED = Cache("compiled", "compiled blocks", 0.1, is_private=True)
DIGESTS = Cache("digests", "weight files' hashes", 0.01)
CACHES = (PASSES, TENSORS, COMPILED, DIGESTS)


def limit_bytes() -> int:
    """Of all the caches together."""
    written = os.environ.get("H3RUN_CACHE_GIB") or _DEFAULT_GIB
    with suppress(ValueError, OverflowError):
        if float(written) >= 0:
            return int(float(written) * 2**30)
    raise InputError(f"H3RUN_CACHE_GIB must be a number of GiB, or 0 to store nothing, not {written!r}")
