"""Fetch the pinned weights: only the files that a run reads, each checked against its hash. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from h3run.errors import RunError
from h3run.files import file_sha256
from h3run.loader import hub
from h3run.loader.digests import sha256_of_files
from h3run.loader.folder import is_index, needed_files
from h3run.loader.pin import Repository, load_pin
from h3run.progress import Progress
from h3run.resources import free_disk_bytes

WHOLE_DOWNLOAD_BYTES = 135 * 10**9


@dataclass(frozen=True)
class PinnedFile:
    repository: Repository
    name: str
    listed: hub.Listed

    @property
    def path(self) -> Path:
        return hub.snapshot_folder(self.repository) / self.name

    @property
    def is_here(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.listed.size

    @property
    def missing_bytes(self) -> int:
        """Nothing, too, if the cache has the same content under another revision: the client then only links to it."""
        blob = (
            hub.snapshot_folder(self.repository).parents[1] / "blobs" / str(self.listed.sha256 or self.listed.git_sha1)
        )
        return 0 if self.is_here or (blob.is_file() and blob.stat().st_size == self.listed.size) else self.listed.size

    def fetch(self) -> None:
        """Replaces whatever is in the cache."""
        hub.fetch(self.repository, self.name, again=self.path.exists())


def pinned_files() -> list[PinnedFile]:
    """Fetches the tensor indexes, a few hundred kB, because they tell which shards are never read."""
    pin = load_pin()
    listing = hub.listing(pin.base)
    for index in (PinnedFile(pin.base, name, listing[name]) for name in listing if is_index(name)):
        if not index.is_here or not index.listed.matches(index.path, file_sha256(index.path)):
            index.fetch()
    names = needed_files(hub.snapshot_folder(pin.base), listing)
    lora = PinnedFile(pin.lora, pin.lora.file, hub.Listed(size=pin.lora.size, sha256=pin.lora.sha256))
    return [lora, *(PinnedFile(pin.base, name, listing[name]) for name in names)]


def missing_bytes(files: list[PinnedFile]) -> int:
    return sum(file.missing_bytes for file in files)


def bytes_to_fetch() -> int:
    """Where the Hub cannot tell, all of it."""
    try:
        return missing_bytes(pinned_files())
    except RunError:
        return WHOLE_DOWNLOAD_BYTES


def download(files: list[PinnedFile], progress: Progress) -> None:
    """What is here already is kept, unless its hash is wrong."""
    needed, free = missing_bytes(files), free_disk_bytes(files[0].path)
    if needed > free:
        raise RunError(
            f"too little disk: {needed / 1e9:.1f} GB more is needed, and {free / 1e9:.1f} GB is free. "
            "Free some space, or set HF_HOME to a larger disk"
        )
    _fetch([file for file in files if not file.is_here], progress)
    damaged = _damaged(files, progress)
    _fetch(damaged, progress)
    if damaged := _damaged(damaged, progress):
        raise RunError(
            f"{damaged[0].path} does not match its pinned hash, even when fetched again. "
            "Check any proxy or mirror (HF_ENDPOINT); h3run will not run with this file"
        )


def _fetch(files: list[PinnedFile], progress: Progress) -> None:
    done, total = 0, sum(file.listed.size for file in files)
    for file in files:
        progress("download", done, total)
        file.fetch()
        done += file.listed.size
    if files:
        progress("download", done, total)


def _damaged(files: list[PinnedFile], progress: Progress) -> list[PinnedFile]:
    digests = sha256_of_files([file.path for file in files], progress)
    return [file for file in files if not file.listed.matches(file.path, digests[file.path])]
