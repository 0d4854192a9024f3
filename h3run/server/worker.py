"""The process that has the model. It makes the queue's jobs, one after another."""

import io
import time
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from h3run.errors import Cancelled, H3RunError, InputError, RunError
from h3run.progress import Progress, log, stop_if
from h3run.record.outputs import Saving
from h3run.record.record import before_any_path
from h3run.record.video import Frames
from h3run.runner.failures import explain_failure
from h3run.runner.runner import Runner
from h3run.runner.store import StoredPass
from h3run.server.job_folder import JobFolder
from h3run.server.queue import Queue

_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_BETWEEN_SKETCHES = 0.25
_DENOISING_SHARE = 0.9  # of a pass's time
_THUMBNAIL_SIZE = (320, 320)


def work(queue: Queue, runner_options: dict[str, Any], progress: Progress, stopping: Event) -> NoReturn:
    def loading(stage: str, done: int, total: int) -> None:
        queue.worker_state = {"stage": stage, "done": done, "total": total}
        progress(stage, done, total)

    runner = Runner(**runner_options, progress=loading)
    runner.load()
    queue.worker_state = {"is_ready": True, "configs": str(runner.model.description.configs.folder)}
    while True:
        stop_if(stopping)
        if entry := queue.take_next():
            _make(queue, runner, entry.id, entry.facts["passes"], stopping)
        else:
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _make(queue: Queue, runner: Runner, name: str, passes: int, stopping: Event) -> None:
    watcher, folder = _Watcher(queue, name, passes), JobFolder(queue.folder(name))
    try:
        job, video = folder.read_job(runner.card.defaults, runner.has_turbo), queue.files(name).video
        runner.run(job, video, Saving(), (), watcher.progress, watcher.cancel, watcher.on_sketch, watcher.on_pass)
    except Cancelled:
        stop_if(stopping)
        queue.finish(name, None)
    except Exception as error:
        stop_if(stopping)
        message = explain_failure(error).replace("give the same command again", "send it again")
        log.warning(f"{name} failed: {message}")
        code = "invalid_request" if isinstance(error, InputError) else "generation_failed"
        queue.finish(name, {"code": code, "message": before_any_path(message)})
        if isinstance(error, H3RunError) and "CUDA error" in message:
            raise RunError("after such an error a card does no more work for this process") from error
    else:
        queue.finish(name, None)
        folder.drop_working_files()


class _Watcher:
    """Tells the queue how far a job has come, and learns from it whether the job is still wanted."""

    def __init__(self, queue: Queue, name: str, passes: int) -> None:
        self._queue, self._name, self._passes, self._folder = queue, name, passes, JobFolder(queue.folder(name))
        self.cancel = Event()
        self._passes_done = self._sketches = 0
        self._stage, self._denoised = "start", 0.0
        self._denoising_since = self._last_sketch = time.monotonic()
        self._pass_seconds: float | None = None

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage == "denoise":
            self._denoised = done / total
            if done == 0:
                self._denoising_since = time.monotonic()
            else:
                self._pass_seconds = (time.monotonic() - self._denoising_since) / self._denoised / _DENOISING_SHARE
        if stage != "passes":
            self._stage = stage
        self._report()

    def on_sketch(self, slots: Frames) -> None:
        """The slots' pictures, one under another."""
        if time.monotonic() - self._last_sketch >= _SECONDS_BETWEEN_SKETCHES:
            _publish(self._folder.sketch, _encoded(Image.fromarray(np.vstack(list(slots))), "PNG"))
            self._last_sketch, self._sketches = time.monotonic(), self._sketches + 1

    def on_pass(self, stored: StoredPass) -> None:
        last_frame = Image.fromarray(stored.array("last_frame"))
        last_frame.thumbnail(_THUMBNAIL_SIZE)
        _publish(self._folder.thumbnail, _encoded(last_frame, "JPEG"))
        _publish(self._folder.finished_pass(self._passes_done), stored.array("mp4").tobytes())
        self._passes_done, self._denoised = self._passes_done + 1, 0.0
        if not stored.reused:
            self._queue.forgive_deaths(self._name)
        self._report()

    def _report(self) -> None:
        done = self._passes_done + _DENOISING_SHARE * self._denoised
        state = {
            "progress": min(99, int(100 * done / self._passes)),
            "stage": self._stage,
            "passes_done": self._passes_done,
            "sketches": self._sketches,
            "seconds_left": self._pass_seconds and round((self._passes - done) * self._pass_seconds, 1),
        }
        if not self._queue.report(self._name, state):
            self.cancel.set()


def _encoded(image: Image.Image, kind: str) -> bytes:
    image.save(content := io.BytesIO(), kind)
    return content.getvalue()


def _publish(path: Path, content: bytes) -> None:
    """Whole, but with no wait for the disk, and no failure: a job can do without."""
    with suppress(OSError):
        path.with_suffix(".part").write_bytes(content)
        path.with_suffix(".part").replace(path)
