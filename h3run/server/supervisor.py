"""Keeps a worker running."""

import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from filelock import FileLock

from h3run.errors import Cancelled
from h3run.parallel.processes import HAS_SPEAKER
from h3run.progress import log, stop_if
from h3run.server.disk import has_space, outlasting_a_full_disk
from h3run.server.queue import Queue

_MOST_FAILED_STARTS = 3
_SECONDS_TO_STOP = 6  # `docker stop` allows ten


def worker_lock(queue: Queue) -> FileLock:
    """A worker may outlive a server that was killed, by a moment."""
    return FileLock(queue.own_folder / "worker.lock")


class Supervisor:
    """If no worker can start, it calls `give_up`, and `exit_code` is that of the last one."""

    def __init__(self, queue: Queue, command: Sequence[str], give_up: Callable[[], None]) -> None:
        self._queue, self._command, self._give_up = queue, command, give_up
        self._thread, self._is_stopping = threading.Thread(target=self._supervise), threading.Event()
        self._was_ready = False
        self.exit_code = 0

    def __enter__(self) -> "Supervisor":
        self._take_back(has_died=True)
        self._queue.tidy()
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_stopping.set()
        self._thread.join()

    @property
    def takes_jobs(self) -> bool:
        """Once a worker has loaded the model. While another takes its place, jobs just wait."""
        self._was_ready = self._was_ready or "is_ready" in self._queue.worker_state
        return self._was_ready

    def _supervise(self) -> None:
        """However it ends, the server ends too: one with no supervisor would take jobs that never run."""
        try:
            self._keep_a_worker()
        except Cancelled:
            pass
        except Exception as error:
            log.error(f"error: the server cannot go on: {error}")
            self.exit_code = 1
        finally:
            self._give_up()

    def _keep_a_worker(self) -> None:
        failed_starts, folder = 0, self._queue.own_folder
        while True:
            code = self._run_worker()
            has_died, has_space_now = not self._is_stopping.is_set(), has_space(folder)
            failed_starts = 0 if "is_ready" in self._queue.worker_state else failed_starts + has_space_now
            is_hopeless = failed_starts >= _MOST_FAILED_STARTS or (not self.takes_jobs and code in (1, 2))
            take_back = partial(self._take_back, has_died and has_space_now)
            outlasting_a_full_disk(take_back, folder, while_waiting=partial(stop_if, self._is_stopping))
            stop_if(self._is_stopping)
            if is_hopeless:
                self.exit_code = 2 if code == 2 else 1
                return
            log.warning(f"the model's process ended (code {code}), so another is starting")

    def _run_worker(self) -> int:
        settings = {name: value for name, value in os.environ.items() if name != "H3RUN_TOKEN"} | {HAS_SPEAKER: "1"}
        # In a session of its own, so that Ctrl-C reaches it only through this one.
        with subprocess.Popen(self._command, stdin=subprocess.DEVNULL, env=settings, start_new_session=True) as worker:
            try:
                while worker.poll() is None and not self._is_stopping.wait(0.05):
                    self._queue.scrub()
            finally:
                worker.terminate()
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(_SECONDS_TO_STOP)
                worker.kill()
        return worker.returncode

    def _take_back(self, has_died: bool) -> None:
        with worker_lock(self._queue):
            self._queue.worker_state = {}
            self._queue.take_back(has_died)
