"""Fetch the pinned weights: only the files that a run reads, each checked against its hash. Imports no torch."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from h3run.errors import RunError
from h3run.files import file_sha256
from h3run.loader import hub
from h3run.loader.digests import sha256_of_files
from h3run.loader.folder import FL2VA, is_config, is_fl2va, is_index, needed_files
from h3run.loader.model_files import COMPACT
from h3run.loader.pin import HashedFile, Repository, load_pin
from h3run.progress import Progress
from h3run.resources import free_disk_bytes

WHOLE_DOWNLOAD_BYTES = 135 * 10**9


@dataclass(frozen=True)
class PinnedFile:
    repository: Repository
    name: str
    listed: hub.Listed

    @classmethod
    def of(cls, file: HashedFile) -> Self:
        return cls(file, file.file, hub.Listed(size=file.size, sha256=file.sha256))

    @property
    def path(self) -> Path:
        """Its place in the cache. A file that is pinned only by its hash may be under any revision."""
        snapshot = hub.snapshot_folder(self.repository)
        found = snapshot.parent.glob(f"*/{self.name}") if self.repository.revision == "main" else []
        best = max(found, key=lambda path: (path.resolve() == self._blob.resolve(), self._is_whole(path)), default=None)
        return best or snapshot / self.name

    @property
    def is_here(self) -> bool:
        return self._is_whole(self.path)

    @property
    def missing_bytes(self) -> int:
        """The bytes to fetch: none if another revision has the same content, since the client then only links to it."""
        return 0 if self.is_here or self._is_whole(self._blob) else self.listed.size or 0

    def fetch(self) -> None:
        """Download the file, replacing any cached copy."""
        if self.repository.revision == "main":
            hub.require_unchanged(self.repository, self.name, self.listed)
        if is_damaged := self.path.exists():
            self.path.unlink()  # a cache that was copied has files, not links, which the client would leave as they are
        hub.fetch(self.repository, self.name, again=is_damaged)

    @property
    def _blob(self) -> Path:
        return (
            hub.snapshot_folder(self.repository).parents[1] / "blobs" / str(self.listed.sha256 or self.listed.git_sha1)
        )

    def _is_whole(self, path: Path) -> bool:
        return path.is_file() and self.listed.size in (None, path.stat().st_size)


def files_of(model: str | None) -> list[PinnedFile]:
    """The pinned or compact model's files, and H3-World's LoRA. FL2VA/ is chosen if more of that is cached."""
    pin = load_pin()
    if model == COMPACT:
        return [PinnedFile.of(pin.lora), *config_files(), *compact_files().values()]
    packagings: list[list[PinnedFile]] = []
    if any(hub.snapshot_folder(pin.base).parent.glob(f"*/{FL2VA}/*/*.safetensors")):
        with suppress(RunError):
            packagings += filter(None, [_packaging_files(fl2va=True)])
    if not packagings or missing_bytes(packagings[0]):
        packagings.insert(0, _packaging_files(fl2va=False))
    return [PinnedFile.of(pin.lora), *min(packagings, key=missing_bytes)]


def compact_files() -> dict[str, PinnedFile]:
    return {part: PinnedFile.of(file) for part, file in load_pin().compact.items()}


def config_files() -> list[PinnedFile]:
    base = load_pin().base
    return [PinnedFile(base, name, listed) for name, listed in hub.listing(base).items() if is_config(name)]


def pinned_listing(fl2va: bool) -> hub.Listing:
    """The pinned model's files in one of its two packagings: diffusers folders or FL2VA/."""
    listing = hub.listing(load_pin().base, covering=FL2VA if fl2va else "")
    return {name: listed for name, listed in listing.items() if is_fl2va(name) == fl2va}


def _packaging_files(fl2va: bool) -> list[PinnedFile]:
    """The files that a run reads. This fetches the small tensor indexes, which tell the shards that it never does."""
    base, listing = load_pin().base, pinned_listing(fl2va)
    for index in (PinnedFile(base, name, listing[name]) for name in filter(is_index, listing)):
        if not index.is_here or not index.listed.matches(index.path, file_sha256(index.path)):
            index.fetch()
    return [PinnedFile(base, name, listing[name]) for name in needed_files(hub.snapshot_folder(base), listing)]


def missing_bytes(files: Iterable[PinnedFile]) -> int:
    return sum(file.missing_bytes for file in files)


def download(files: list[PinnedFile], progress: Progress) -> None:
    """Fetch the files that are missing from the cache, and those whose hash is wrong."""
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
    done, total = 0, sum(file.listed.size or 0 for file in files)
    for file in files:
        progress("download", done, total)
        file.fetch()
        done += file.listed.size or 0
    if files:
        progress("download", done, total)


def _damaged(files: list[PinnedFile], progress: Progress) -> list[PinnedFile]:
    digests = sha256_of_files([file.path for file in files], progress)
    return [file for file in files if not file.listed.matches(file.path, digests[file.path])]
