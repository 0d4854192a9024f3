"""The caches on disk, and their limit. No result depends on what is in them, and a run works without them."""

import getpass
import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h3run.errors import InputError
from h3run.files import whole_file
from h3run.leases import remove_abandoned
from h3run.resources import cache_folder, free_disk_bytes

_DEFAULT_GIB = 20
_SPARE_DISK_BYTES = 2**30  # a cache must not take the room that a video needs
_MARKED_BYTES = 4096
_SCANS_PER_FILL = 50  # other processes add entries too, so the folder is measured this often as it fills


@dataclass
class Cache:
    """A cache on disk. Each has its own share of the limit, so that a dataset cannot evict what every run needs.

    Its folder may be one that the user had already. A file is removed only if it has an entry's name and mark.
    """

    name: str
    holds: str
    share: float
    entry_names: str  # a regular expression for an entry's path within the folder
    mark: bytes = b""  # what every entry has near its start
    is_private: bool = False
    root: Path | None = None  # in place of the usual cache folder
    _unseen_bytes = math.inf  # added since the folder was last measured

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
        """The path of an entry, which is marked as the most recently used."""
        path = self.opened() / name
        with suppress(OSError):
            os.utime(path)
        return path

    def add(self, name: str, size: int, write: Callable[[Path], object]) -> None:
        """Store an entry, unless the cache's limit or the disk leaves no room for it."""
        with suppress(OSError):
            if size <= min(self.limit_bytes - self._slack_bytes, free_disk_bytes(self.folder) - _SPARE_DISK_BYTES):
                with whole_file(self.opened() / name) as scratch:
                    write(scratch)
                self._unseen_bytes += size
            if self._unseen_bytes > self._slack_bytes:
                self.trim()

    def sizes(self) -> list[int]:
        return [status.st_size for path, status in self._entries() if self._has_mark(path)]

    def trim(self) -> None:
        """Drop the least recently used, until there is room for what may be added before the next scan."""
        entries = sorted(self._entries(), key=lambda entry: max(entry[1].st_atime_ns, entry[1].st_mtime_ns))
        total = sum(status.st_size for _, status in entries)
        for path, status in entries:
            if total <= self.limit_bytes - self._slack_bytes:
                break
            with suppress(OSError):
                if self._has_mark(path):
                    path.unlink(missing_ok=True)
                total -= status.st_size
        self._unseen_bytes = 0

    def clear(self) -> None:
        for folder, _, _ in os.walk(self.folder):
            remove_abandoned(Path(folder))
        for path, _ in list(self._entries()):
            with suppress(OSError):
                if self._has_mark(path):
                    path.unlink()
                    for emptied in path.relative_to(self.folder).parents[:-1]:
                        (self.folder / emptied).rmdir()

    @property
    def _slack_bytes(self) -> int:
        return self.limit_bytes // _SCANS_PER_FILL

    def _entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        """The files with an entry's name. Hidden folders hold what is being written."""
        top = self.folder
        for folder, inner, names in os.walk(top):
            inner[:] = [name for name in inner if not name.startswith(".")]
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    is_named = re.fullmatch(self.entry_names, path.relative_to(top).as_posix())
                    if is_named and stat.S_ISREG((status := path.lstat()).st_mode):
                        yield path, status

    def _has_mark(self, path: Path) -> bool:
        if not self.mark:  # reading would make the file look recently used
            return True
        with suppress(OSError), path.open("rb") as file:
            return self.mark in file.read(_MARKED_BYTES)
        return False


_SEAL = b'"seal":'  # in a safetensors header
_TORCHS_NAMES = r"(.+/)[^/]*([a-zA-Z2-7]{51}|[0-9a-f]{64}).*"  # Inductor and Triton name a file or its folder by a hash

# Passes hold users' pictures and prompts, and compiled blocks are code, so users who share a volume share neither.
PASSES = Cache("passes", "finished passes", 0.6, r"[0-9a-f]{32}\.safetensors", _SEAL, is_private=True)
TENSORS = Cache("tensors", "clause embeddings and modulation tables", 0.29, r"[^/]+/[0-9a-f]{64}\.safetensors", _SEAL)
COMPILED = Cache("compiled", "compiled blocks", 0.1, _TORCHS_NAMES, is_private=True)
DIGESTS = Cache("digests", "weight files' hashes", 0.005, r"[0-9a-f]{64}", b" h3run")
VERDICTS = Cache("verdicts", "indexed videos' verdicts", 0.005, r"[0-9a-f]{2}/[0-9a-f]{64}", b" h3run")
CACHES = (PASSES, TENSORS, COMPILED, DIGESTS, VERDICTS)


def limit_bytes() -> int:
    """The size limit of all the caches together."""
    written = os.environ.get("H3RUN_CACHE_GIB") or _DEFAULT_GIB
    with suppress(ValueError, OverflowError):
        if float(written) >= 0:
            return int(float(written) * 2**30)
    raise InputError(f"H3RUN_CACHE_GIB must be a number of GiB, or 0 to store nothing, not {written!r}")
