"""A run's files: their names, and the order that keeps every video beside its own record."""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from PIL import Image

from h3run.documents import errors_in
from h3run.errors import InputError, RunError
from h3run.files import write_whole
from h3run.record.record import Record, parse_record
from h3run.record.video import embedded_record
from h3run.resources import free_disk_bytes, nearest_existing

DEFAULT_NAME = "generated"
_OTHER_VIDEO_SUFFIXES = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".webm")
_FINISHED_PASSES = "passes/*.safetensors"
_LONGEST_NAME_BYTES = 220


@dataclass(frozen=True)
class Saving:
    """What a run may replace, and what it writes besides the video and its record."""

    overwrite: bool = False
    save_latents: bool = False


@dataclass(frozen=True)
class RunFiles:
    video: Path

    @property
    def record(self) -> Path:
        return self.video.with_suffix(".run.json")

    @property
    def first_frame(self) -> Path:
        return self.video.with_suffix(".first-frame.png")

    @property
    def latents(self) -> Path:
        return self.video.with_suffix(".latents.safetensors")

    @property
    def overlay(self) -> Path:
        return self.video.with_suffix(".overlay.mp4")

    @property
    def failure(self) -> Path:
        """Where a failed run's record goes. It never takes the place of an existing video's."""
        return self.video.with_suffix(".failed.json") if self.video.exists() else self.record

    @property
    def workspace(self) -> Path:
        return self.video.with_name(f".{self.video.stem}.partial")

    @property
    def passes(self) -> Path:
        return self.workspace / "passes"

    def read_record(self) -> Record:
        """The one beside the video, or else the one inside it."""
        if self.record.is_file():
            with errors_in(self.record):
                return parse_record(self.record.read_bytes())
        if (inside := embedded_record(self.video)) is None:
            raise InputError(f"{self.video} has no record inside it, and {self.record.name} is not beside it")
        with errors_in(self.video):
            return parse_record(inside)

    def orphan(self) -> Path | None:
        """Latents or an overlay that outlived their video, unless an interrupted run is about to finish it."""
        kept = (path for path in (self.latents, self.overlay) if path.exists())
        return None if any(self.workspace.glob(_FINISHED_PASSES)) else next(kept, None)

    def check_writable(self) -> None:
        if self.video.is_dir():
            raise InputError(f"the video's path, {self.video}, is a folder")
        try:
            tempfile.TemporaryFile(dir=nearest_existing(self.video.parent)).close()
        except OSError as error:
            raise InputError(f"cannot write to {self.video.parent}: {error.strerror}") from None

    def check_room(self, needed_bytes: int) -> None:
        if (free := free_disk_bytes(self.video.parent)) < needed_bytes:
            raise RunError(
                f"too little disk at {self.video.parent}: this needs up to {needed_bytes / 1e6:,.1f} MB, "
                f"and {free / 1e6:,.1f} MB is free"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the workspace against other processes. It stays afterwards only if it has finished passes."""
        self.workspace.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.workspace / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(f"another run is making {self.video} right now") from None
        try:
            yield
        finally:
            if not any(self.workspace.glob(_FINISHED_PASSES)):
                shutil.rmtree(self.workspace, ignore_errors=True)
            lock.release()

    def publish(self, staged: "RunFiles") -> None:
        """The video goes first and comes last, so there is never one without its own record."""
        for old in (self.overlay, self.video, self.latents, self.video.with_suffix(".failed.json")):
            old.unlink(missing_ok=True)
        for name in ("first_frame", "latents", "record", "video"):
            if (path := getattr(staged, name)).exists():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                path.replace(getattr(self, name))
        for passes in self.workspace.glob("*/"):
            shutil.rmtree(passes, ignore_errors=True)

    def leave_failure(self, record: Record) -> None:
        with suppress(OSError):  # a full disk may be the failure
            write_whole(self.failure, record.model_dump_json(indent=1))


def pixels_sha256(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def video_paths(timelines: Sequence[Path | None], seeds: Sequence[int], out: str | Path | None) -> list[Path]:
    """One for each timeline and seed, the seeds varying fastest. None is a timeline that has no file."""
    suffixes = [f"-seed{seed}" for seed in seeds] if len(seeds) > 1 else [""]
    if out is None:
        out = f"{DEFAULT_NAME}.mp4" if len(timelines) * len(suffixes) == 1 else "."
    out = Path(out).expanduser()
    if out.suffix.lower() in _OTHER_VIDEO_SUFFIXES and not out.is_dir():
        raise InputError(f"h3run writes MP4, not {out.suffix}: give a name that ends in .mp4, or a folder")
    names = _distinct_names(timelines)
    folder, extension = out, ".mp4"
    if out.suffix.lower() == ".mp4":
        folder, extension = out.parent, out.suffix
        names = [f"{out.stem}-{name}" for name in names] if len(names) > 1 else [out.stem]
    paths = [folder / f"{name}{suffix}{extension}" for name in names for suffix in suffixes]
    for path in paths:
        if len(os.fsencode(path.name)) > _LONGEST_NAME_BYTES or path.stem.lower().endswith(".overlay"):
            raise InputError(f"{path.name} cannot name a video: it is too long, or is another video's overlay")
    return paths


def _distinct_names(timelines: Sequence[Path | None]) -> list[str]:
    """Each file's stem, with as many of its folders before it as tell it from the others."""
    parts = [path.absolute().with_suffix("").parts[1:] if path else (DEFAULT_NAME,) for path in timelines]
    depths = [1] * len(parts)
    while True:
        names = ["-".join(part[-depth:]) for part, depth in zip(parts, depths, strict=True)]
        uses = Counter(name.casefold() for name in names)
        clashing = [index for index, name in enumerate(names) if uses[name.casefold()] > 1]
        if not clashing:
            return names
        if all(depths[index] >= len(parts[index]) for index in clashing):
            first, second = (timelines[index] for index in clashing[:2])
            raise InputError(f"{first} and {second} would make the same video: give each timeline once")
        for index in clashing:
            depths[index] += 1
