"""The process that has the model. It makes the queue's jobs, one after another."""

import io
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from h3run.caches import PASSES, TENSORS
from h3run.errors import Cancelled, H3RunError, InputError
from h3run.media.video import Frames
from h3run.outputs.destination import Saving
from h3run.progress import Progress, Stage, log, stop_if
from h3run.record.record import before_any_path
from h3run.runner.attempts import failure_notes
from h3run.runner.failures import explain_failure
from h3run.runner.runner import Runner
from h3run.runner.store import StoredPass
from h3run.schedule.plan import Plan
from h3run.server.disk import outlasting_a_full_disk
from h3run.server.job_folder import JobFolder, publish
from h3run.server.model_info import ModelInfo
from h3run.server.queue import Queue

_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_BETWEEN_SKETCHES = 0.25
_DENOISING_SHARE = 0.9  # of a pass's time
_THUMBNAIL_SIZE = (320, 320)


class PatientQueue(Queue):
    """The worker's. On a full disk it waits for room, so that the pass under way is not lost."""

    def _run(self, statement: str, *values: object, is_durable: bool = True) -> list[Any]:
        run = partial(super()._run, statement, *values, is_durable=is_durable)
        return outlasting_a_full_disk(run, self.own_folder)


def work(queue: Queue, runner_options: dict[str, Any], progress: Progress, stopping: Event) -> NoReturn:
    def loading(stage: str, done: int, total: int) -> None:
        queue.worker_state = {"stage": stage, "done": done, "total": total}
        with suppress(OSError):  # the log may be on the full disk
            progress(stage, done, total)

    PASSES.root, model = queue.own_folder, ModelInfo.of(runner_options)
    files_id = None
    with suppress(H3RunError, OSError):  # the runner says better what is wrong
        files_id = model.files_id()
    runner = Runner(**runner_options, progress=loading)
    model_ids = [model.hash_id(runner.build), f"name:{model.name}"]
    if files_id == model.files_id():  # so these are the files that were hashed
        model_ids.append(files_id)
    runner.load()
    state = {"configs": str(runner.model.description.configs.folder), "identity": runner.identity}
    if others := queue.open_for(model_ids, state):
        log.warning(
            f"jobs that were sent to another model, LoRA, patch or shift: {others}. "
            "They wait until the server is started with that again, or they are deleted"
        )
    while True:
        stop_if(stopping)
        if entry := queue.take_next():
            _make(queue, runner, entry.id, stopping)
        else:
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _make(queue: Queue, runner: Runner, name: str, stopping: Event) -> None:
    folder, video, ready = JobFolder(queue.folder(name)), queue.files(name).video, queue.worker_state

    def run() -> None:
        queue.worker_state, watcher = ready, _Watcher(queue, name, shot.plan)
        destination = runner.destination(shot, video, Saving())
        watching = watcher.on_sketch, watcher.on_attempt, watcher.on_pass
        runner.make(shot, destination, (), watcher.progress, watcher.cancel, *watching)

    def while_waiting() -> None:
        stop_if(stopping)
        queue.worker_state = ready | {"needed_bytes": shot.disk_bytes}
        if not queue.report(name, {"stage": "waiting for disk space"}):
            queue.worker_state = ready
            raise Cancelled

    try:
        shot = folder.read_shot(runner.card.defaults, runner.has_turbo)
        TENSORS.root = folder.cache if shot.has_written_clauses else None
        outlasting_a_full_disk(run, queue.own_folder, shot.disk_bytes, while_waiting)
    except Cancelled:
        stop_if(stopping)
        queue.finish(name, None)
    except Exception as error:
        stop_if(stopping)
        message = explain_failure(error)
        if queue.get(name):  # a job also fails when its files are deleted under it
            log.warning(f"{name} failed: {message}")
        code = "invalid_request" if isinstance(error, InputError) else "generation_failed"
        queue.finish(name, {"code": code, "message": before_any_path(message)})
        runner.model.hardware.synchronize()  # if the error ruined the card's context, this ends the worker
    else:
        queue.finish(name, None)
        folder.drop_working_files()


class _Watcher:
    """Tells the queue how far a job has come, and learns from it whether the job is still wanted."""

    def __init__(self, queue: Queue, name: str, plan: Plan) -> None:
        self._queue, self._name, self._plan, self._folder = queue, name, plan, JobFolder(queue.folder(name))
        self.cancel = Event()
        self._passes_done = self._sketches = self._percent = 0
        self._stage, self._denoised = "start", 0.0
        self._denoising_since = self._last_sketch = time.monotonic()
        self._pass_seconds: float | None = None

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage == Stage.DENOISE:
            self._denoised = done / total
            if done == 0:
                self._denoising_since = time.monotonic()
            else:
                self._pass_seconds = (time.monotonic() - self._denoising_since) / self._denoised / _DENOISING_SHARE
        if stage != Stage.PASSES:
            self._stage = stage
        self._report()

    def on_sketch(self, slots: Frames) -> None:
        """The slots' pictures, one under another."""
        if time.monotonic() - self._last_sketch >= _SECONDS_BETWEEN_SKETCHES:
            publish(self._folder.sketch, _encoded(Image.fromarray(np.vstack(list(slots))), "PNG"))
            self._last_sketch, self._sketches = time.monotonic(), self._sketches + 1

    def on_attempt(self, stored: StoredPass) -> None:
        if isinstance(stored.content, Path):
            self._queue.claim_pass(self._name, stored.content.name)
        if not stored.reused:
            self._queue.forgive_deaths(self._name)

    def on_pass(self, stored: StoredPass) -> None:
        for note in failure_notes(self._plan.chain[self._passes_done], stored):
            self._queue.add_note(self._name, note)
        last_frame = Image.fromarray(stored.array("last_frame"))
        last_frame.thumbnail(_THUMBNAIL_SIZE)
        publish(self._folder.thumbnail, _encoded(last_frame, "JPEG"))
        publish(self._folder.finished_pass(self._passes_done), stored.array("mp4").tobytes())
        self._passes_done, self._denoised = self._passes_done + 1, 0.0
        self._report()

    def _report(self) -> None:
        done, passes = self._passes_done + _DENOISING_SHARE * self._denoised, self._plan.passes
        self._percent = max(self._percent, min(99, int(100 * done / passes)))  # another attempt takes none back
        state = {
            "progress": self._percent,
            "stage": self._stage,
            "passes_done": self._passes_done,
            "sketches": self._sketches,
            "seconds_left": self._pass_seconds and round((passes - done) * self._pass_seconds, 1),
        }
        if not self._queue.report(self._name, state):
            self.cancel.set()


def _encoded(image: Image.Image, kind: str) -> bytes:
    image.save(content := io.BytesIO(), kind)
    return content.getvalue()
