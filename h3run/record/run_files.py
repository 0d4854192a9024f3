"""The names of the files that go with a video."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Protocol, runtime_checkable

from h3run.documents import errors_in
from h3run.errors import InputError
from h3run.files import scratch_folder
from h3run.media.video import embedded_record
from h3run.record.record import Record, parse_record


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
    def last_frame(self) -> Path:
        return self.video.with_suffix(".last-frame.png")

    @property
    def images(self) -> dict[str, Path]:
        return {"first_frame": self.first_frame, "last_frame": self.last_frame}

    @property
    def latents(self) -> Path:
        return self.video.with_suffix(".latents.safetensors")

    @property
    def overlay(self) -> Path:
        return self.video.with_suffix(".overlay.mp4")

    @property
    def failure_beside_a_video(self) -> Path:
        return self.video.with_suffix(".failed.json")

    @property
    def failure(self) -> Path:
        """Where a failed run's record goes. It never takes the place of a finished video's."""
        earlier = record_in(self.record)
        is_free = not self.video.exists() and (
            earlier.result.status == "failed" if earlier else not self.record.exists()
        )
        return self.record if is_free else self.failure_beside_a_video

    def read_record(self) -> Record:
        """The one beside the video, or else the one inside it."""
        if self.record.is_file():
            with errors_in(self.record):
                return parse_record(self.record.read_bytes())
        if (inside := embedded_record(self.video)) is None:
            raise InputError(f"{self.video} has no record inside it, and {self.record.name} is not beside it")
        with errors_in(self.video):
            return parse_record(inside)


def record_in(path: Path) -> Record | None:
    """Nothing, if there is no such file or it is not a record."""
    with suppress(OSError, InputError):
        return parse_record(path.read_bytes())
    return None


@runtime_checkable
class _Made(Protocol):
    @property
    def video(self) -> Path: ...


@runtime_checkable
class _InMemory(Protocol):
    def save(self, path: Path) -> _Made: ...


AnyVideo = str | PathLike[str] | _Made | _InMemory  # a path, a `Run`, a `Video` or an `Episode`


@contextmanager
def as_file(video: AnyVideo) -> Iterator[Path]:
    """One that is in memory is saved, with its record, for as long as the block lasts."""
    if isinstance(video, str | PathLike):
        yield Path(video).expanduser()
    elif isinstance(video, _Made):
        yield video.video
    elif isinstance(video, _InMemory):
        with scratch_folder() as folder:
            yield video.save(folder / "generated.mp4").video
    else:
        raise InputError(f"a video is a path, a Run, a Video or an Episode, not {type(video).__name__}")
