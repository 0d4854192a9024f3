"""The names of the files that go with a video."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h3run.documents import errors_in
from h3run.errors import InputError, RunError
from h3run.media.video import embedded_record
from h3run.record.record import Record, parse_record
from h3run.resources import free_disk_bytes, nearest_existing


class InTheWay(InputError):
    """A damaged or foreign file has one of a video's names. In a batch, that fails only this video."""


@dataclass(frozen=True)
class Saving:
    """What a run may replace, what is written besides the video and its record, and whether passes are cached."""

    overwrite: bool = False
    save_latents: bool = False
    embed_record: bool = False
    overlay: bool = False
    reuse: bool = True
    is_batch: bool = False  # `overwrite` then keeps a video that would come out the same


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


def record_in(path: Path) -> Record | None:
    """Nothing, if there is no such file or it is not a record."""
    with suppress(OSError, InputError):
        return parse_record(path.read_bytes())
    return None
