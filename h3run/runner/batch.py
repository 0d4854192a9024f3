"""Many runs on one load of the model, shared among the groups of a launcher's processes if there are several."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, islice, takewhile
from pathlib import Path
from threading import Event

from h3run.errors import Busy, H3RunError
from h3run.model.embedder import PASSES_IN_A_SWEEP
from h3run.outputs.destination import Destination, InTheWay, Run, Saving
from h3run.parallel.processes import Processes
from h3run.progress import log, stop_if
from h3run.record.run_files import RunFiles
from h3run.runner.request import PassRequest, request_of
from h3run.runner.runner import Runner
from h3run.runner.shares import share_of
from h3run.runner.shot import Shot
from h3run.runner.timelines import CHECKED_IN_FULL

_MOST_RUNS_CHECKED = 256
_SECONDS_BETWEEN_TRIES = 2


@dataclass(frozen=True, slots=True)
class Job:
    runner: Runner
    shot: Shot  # one for all the seeds of a timeline
    seed: int | None
    video: Path


def run_batch(
    jobs: Sequence[Job],
    saving: Saving,
    inputs: Collection[Path] = (),
    before_each: Callable[[Shot], None] = lambda shot: None,
    after_each: Callable[[Run], Run] = lambda run: run,
    cancel: Event | None = None,
) -> list[Run]:
    """A failure does not stop the rest. Every group's lead gets all the results.

    Several jobs are a batch, as is one whose `saving` says so. A batch waits for the videos that other processes are
    making, and takes over any that they give up.

    `inputs` are the resolved paths of the batch's images, which no run may replace.
    """
    saving = replace(saving, is_batch=saving.is_batch or len(jobs) > 1)
    batch, processes = _Batch(saving, inputs, before_each, cancel), Processes.launched()
    batch.check_the_first(jobs)
    # Finding that thousands of videos are finished takes minutes, so the missing ones come first.
    is_there = [job.video.exists() for job in jobs]
    turn = processes.share(len(jobs))
    own = share_of([(job.shot, job.seed) for job in jobs], turn.start, turn.step)
    waiting = deque(sorted(own, key=is_there.__getitem__))
    runs: dict[int, Run] = {}
    busy: list[int] = []
    awaited = 0
    while waiting:
        stop_if(cancel)
        index = waiting[0]
        to_make = takewhile(lambda later: saving.overwrite or not is_there[later], waiting)
        run = batch.run(jobs[index], map(jobs.__getitem__, to_make))
        waiting.popleft()
        if run.status == "busy" and saving.is_batch:
            busy.append(index)
        else:
            runs[index] = after_each(run)
        if busy and not waiting:
            if awaited != (awaited := len(busy)):
                log.warning(f"waiting for the videos that other runs are making ({awaited}): {jobs[busy[0]].video}")
            time.sleep(_SECONDS_BETWEEN_TRIES)
            waiting, busy = deque(busy), []
    # All wait for all, because a launcher stops the rest when one exits badly.
    runs = {index: run for made in processes.gather(runs) for index, run in made.items()}
    return [runs[index] for index in range(len(jobs))]


class _Batch:
    def __init__(
        self, saving: Saving, inputs: Collection[Path], before_each: Callable[[Shot], None], cancel: Event | None
    ) -> None:
        self._saving, self._inputs, self._before_each, self._cancel = saving, inputs, before_each, cancel
        self._opened = lru_cache(CHECKED_IN_FULL)(copy)  # a copy gets the plan and the image, and is dropped with them
        self._checked: dict[Job, Destination | Run] = {}
        self._loaded: Runner | None = None

    def check_the_first(self, jobs: Sequence[Job]) -> None:
        """For mistakes in the request. A later one, or one with a bad file in its place, fails alone at its turn."""
        timelines = islice(groupby(jobs, lambda job: job.shot), CHECKED_IN_FULL)
        for job in islice((job for _, seeds in timelines for job in seeds), _MOST_RUNS_CHECKED):
            with suppress(*([InTheWay, OSError] if self._saving.is_batch else [])):
                found = self._destination(job, self._opened(job.shot).with_seed(job.seed))
                if job is jobs[0] or isinstance(found, Run):  # for a later one, the disk may have changed by its turn
                    self._checked[job] = found

    def run(self, job: Job, waiting: Iterable[Job]) -> Run:
        """`waiting` are those that are still to be made, from this one on."""
        files, runner = RunFiles(job.video), job.runner
        try:
            self._before_each(opened := self._opened(job.shot))
            shot = opened.with_seed(job.seed)
            destination = self._checked.pop(job, None) or self._destination(job, shot)
            if isinstance(destination, Run):
                return destination
            if self._loaded and self._loaded is not runner:
                self._loaded.unload()
            self._loaded = runner
            return runner.make(shot, destination, self._following(runner, waiting), cancel=self._cancel)
        except Busy:
            return Run("busy", job.video, files.record)
        except (H3RunError, OSError) as error:
            return Run("failed", job.video, files.failure, str(error))

    def _destination(self, job: Job, shot: Shot) -> Destination | Run:
        return job.runner.destination(shot, job.video, self._saving, self._inputs)

    def _following(self, runner: Runner, waiting: Iterable[Job]) -> list[PassRequest]:
        """The first passes of the next shots on this runner. Those that differ only in their seed count as one."""
        shots = groupby(takewhile(lambda job: job.runner is runner, waiting), lambda job: job.shot)
        requests = []
        for shot, _ in islice(shots, 1, PASSES_IN_A_SWEEP):
            with suppress(H3RunError):  # it fails at its own turn
                requests.append(request_of(runner.model, self._opened(shot)))
        return requests
