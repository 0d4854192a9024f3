"""The hidden folder where a video is put together, and the order that keeps every video beside its own record."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from h3run.errors import Busy
from h3run.files import json_sha256, move_whole, write_whole
from h3run.record.differences import run_differences
from h3run.record.outputs import RunFiles, record_in
from h3run.record.ownership import SideFiles
from h3run.record.record import Record

_EARLIER_RELEASES_PASSES = "[0-9a-f]" * 16


class Workspace:
    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._folder = files.video.with_name(f".{files.video.stem}.partial")
        self.passes = self._folder / "passes"
        self.staged = RunFiles(self._folder / "staged" / "video.mp4")

    @property
    def finished_passes(self) -> int:
        return sum(len(list(folder.glob("*.safetensors"))) for folder in self._pass_folders())

    @property
    def attempts(self) -> list[Record]:
        """What the finished passes were made for, and on which builds."""
        return list(filter(None, map(record_in, sorted(self.passes.glob("*.json")))))

    def note_attempt(self, record: Record) -> None:
        """Call once the run has a finished pass."""
        name = json_sha256([record.request.model_dump(), record.build.bearing_on_bits()])[:32]
        write_whole(self.passes / f"{name}.json", record.as_file())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold it against other processes. It stays afterwards only if it has finished passes."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"another run is making {self._files.video} right now") from None
        try:
            shutil.rmtree(self.staged.video.parent, ignore_errors=True)
            self.staged.video.parent.mkdir()
            yield
        finally:
            shutil.rmtree(self.staged.video.parent, ignore_errors=True)
            if not self.finished_passes:
                self._drop_passes()
                if os.name == "nt":  # which removes no file that is open
                    lock.release()
                with suppress(OSError):
                    (self._folder / "lock").unlink(missing_ok=True)
                    self._folder.rmdir()
            lock.release()

    def publish(self) -> None:
        """The video goes first and comes last. The record comes first, since it shows whose the other files are."""
        files, staged, side = self._files, self.staged, SideFiles(self._files)
        going = [files.overlay, files.latents, files.failure_beside_a_video]
        if staged.first_frame.exists():
            going.append(files.first_frame)
        for old in [*filter(side.is_ours, going), files.video]:
            old.unlink(missing_ok=True)
        for name in ("record", "first_frame", "latents", "video"):
            if (path := getattr(staged, name)).exists():
                move_whole(path, getattr(files, name))
        self._drop_passes()

    def tidy(self) -> None:
        """Remove what a run left that was killed with its video finished. Passes of another request stay."""
        if self._folder.exists():
            with suppress(Busy, OSError), self.claimed():
                finished = record_in(self._files.record)
                asked = finished and (finished.request, finished.build, finished.parent)
                if asked and any(not run_differences(attempt, *asked) for attempt in self.attempts):
                    self._drop_passes()

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def leave_failure(self, record: Record) -> None:
        path = self._files.failure
        with suppress(OSError):  # a full disk may be the failure
            if not path.exists() or SideFiles(self._files).is_ours(path):
                write_whole(path, record.as_file())

    def _pass_folders(self) -> list[Path]:
        return [self.passes, *self._folder.glob(_EARLIER_RELEASES_PASSES)]

    def _drop_passes(self) -> None:
        for folder in self._pass_folders():
            shutil.rmtree(folder, ignore_errors=True)
