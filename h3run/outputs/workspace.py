"""The hidden folder where a video is put together, and the order that keeps every video beside its own record."""

import random
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from h3run import leases
from h3run.errors import Busy
from h3run.files import json_sha256, move_whole, write_whole
from h3run.outputs.ownership import SideFiles
from h3run.progress import log
from h3run.record.differences import run_differences
from h3run.record.record import Record
from h3run.record.run_files import RunFiles, record_in

_HASH = "[0-9a-f]" * 32
_MOST_BACKOFF_SECONDS = 0.05


class Workspace:
    """A run's claim on a video is a leased folder in here.

    Every change to the video's files is a rename into or out of that folder. So a run that stalled until its claim
    expired and was removed can change nothing when it wakes.
    """

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._folder = files.video.with_name(f".{files.video.stem}.partial")
        self.passes = self._folder / "passes"

    @property
    def staged(self) -> RunFiles:
        """Within this thread's claim."""
        return RunFiles(self._claim / "video.mp4")

    @property
    def finished_passes(self) -> int:
        return len(list(self.passes.glob(f"{_HASH}.safetensors")))

    @property
    def runs(self) -> list[Record]:
        """What the finished passes were made for, and on which builds."""
        return list(filter(None, map(record_in, sorted(self.passes.glob("*.json")))))

    @property
    def is_claimed(self) -> bool:
        return any(map(leases.is_held, leases.leases_in(self._folder)))

    def note_run(self, record: Record) -> None:
        """Call once the run has a finished pass."""
        name = json_sha256([record.request.model_dump(), record.build.bearing_on_bits()])[:32]
        write_whole(self.passes / f"{name}.json", record.as_file())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold it against other runs. It stays afterwards only if it has finished passes."""
        try:
            with self._only_claim() as claim:
                try:
                    yield
                except Exception as error:
                    if claim.exists():
                        raise
                    lost = f"this run lost its claim on {self._files.video}"
                    log.warning(f"{lost}: it stalled and another took over, or {self._folder.name} was removed")
                    raise Busy(lost) from error
                finally:
                    if claim.exists() and not self.finished_passes:
                        self._drop_passes()
        finally:
            with suppress(OSError):
                self._folder.rmdir()

    def publish(self) -> None:
        """Remove the old video before its record, and move the new one in last, so none is beside the wrong record.

        The record comes in first, since it shows whose the other files are.
        """
        files, staged, side = self._files, self.staged, SideFiles(self._files)
        extras = [name for name in (*files.images, "latents") if getattr(staged, name).exists()]
        going = [files.overlay, files.latents, files.failure_beside_a_video, *files.images.values()]
        for old in [*filter(side.is_ours, going), files.video]:
            with suppress(FileNotFoundError):
                old.rename(self._claim / f"replaced-{old.name}")
        for name in ("record", *extras, "video"):
            move_whole(getattr(staged, name), getattr(files, name))
        self._drop_passes()

    def tidy(self) -> None:
        """Remove what a run left that was killed with its video finished. Passes of another request stay."""
        if self._folder.exists():
            with suppress(Busy, OSError), self.claimed():
                finished = record_in(self._files.record)
                if finished and any(not run_differences(run, finished) for run in self.runs):
                    self._drop_passes()

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def leave_failure(self, record: Record) -> None:
        path = self._files.failure
        with suppress(OSError):  # a full disk may be the failure
            if not path.exists() or SideFiles(self._files).is_ours(path):
                self.staged.record.write_text(record.as_file(), encoding="utf-8")
                move_whole(self.staged.record, path)

    @property
    def _claim(self) -> Path:
        return self._folder / leases.lease_name(str(threading.get_ident()))

    @contextmanager
    def _only_claim(self) -> Iterator[Path]:
        """A run makes its claim and then looks for others, so of two that come at once at least one gives way."""
        while True:
            for other in leases.leases_in(self._folder):
                if leases.is_held(other):
                    raise Busy(f"another run is making {self._files.video} right now")
                with suppress(FileNotFoundError):
                    shutil.rmtree(other)
            with leases.leased(self._claim) as claim:
                if all(other == claim for other in leases.leases_in(self._folder)):
                    yield claim
                    return
            time.sleep(random.SystemRandom().uniform(0, _MOST_BACKOFF_SECONDS))

    def _drop_passes(self) -> None:
        for path in [*self.passes.glob(f"{_HASH}.safetensors"), *self.passes.glob(f"{_HASH}.json")]:
            with suppress(OSError):
                path.unlink()
        leases.remove_abandoned(self.passes)
        with suppress(OSError):
            self.passes.rmdir()
        with suppress(OSError):  # what a killed run of an earlier release left
            (self._folder / "lock").unlink()
            shutil.rmtree(self._folder / "staged")
