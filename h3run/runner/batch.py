"""Many runs on one load of the model, shared among the groups of a launcher's processes if there are several."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, islice, takewhile
from pathlib import Path
from threading import Event

from h3run.errors import Busy, H3RunError
from h3run.model.embedder import PASSES_IN_A_SWEEP
from h3run.parallel.processes import Processes
from h3run.progress import log, stop_if
from h3run.record.run_files import InTheWay, RunFiles, Saving
from h3run.runner.destination import Run
from h3run.runner.job import Job
from h3run.runner.request import tokenize
from h3run.runner.runner import Runner
from h3run.runner.timelines import CHECKED_IN_FULL

_MOST_RUNS_CHECKED = 256
_SECONDS_BETWEEN_TRIES = 2


@dataclass(frozen=True, slots=True)
class Task:
    runner: Runner
    prepare: Callable[[], Job]  # one for all the seeds of a timeline
    seed: int | None
    video: Path


def run_batch(
    tasks: Sequence[Task],
    saving: Saving,
    inputs: Collection[Path] = (),
    after_each: Callable[[Run], Run] = lambda run: run,
    cancel: Event | None = None,
) -> list[Run]:
    """A failure does not stop the rest. Every group's lead gets all the results.

    Several tasks are a batch, as is one whose `saving` says so. A batch waits for the videos that other processes are
    making, and takes over any that they give up.

    `inputs` are the resolved paths of the batch's images, which no run may replace.
    """
    saving = replace(saving, is_batch=saving.is_batch or len(tasks) > 1)
    batch, processes = _Batch(saving, inputs, cancel), Processes.launched()
    batch.check_the_first(tasks)
    # Finding that thousands of videos are finished takes minutes, so the missing ones come first.
    is_there = [task.video.exists() for task in tasks]
    waiting = deque(sorted(processes.share(len(tasks)), key=is_there.__getitem__))
    runs: dict[int, Run] = {}
    busy: list[int] = []
    awaited = 0
    while waiting:
        stop_if(cancel)
        index = waiting[0]
        to_make = takewhile(lambda later: saving.overwrite or not is_there[later], waiting)
        run = batch.run(tasks[index], map(tasks.__getitem__, to_make))
        waiting.popleft()
        if run.status == "busy" and saving.is_batch:
            busy.append(index)
        else:
            runs[index] = after_each(run)
        if busy and not waiting:
            if awaited != (awaited := len(busy)):
                log.warning(f"waiting for the videos that other runs are making ({awaited}): {tasks[busy[0]].video}")
            time.sleep(_SECONDS_BETWEEN_TRIES)
            waiting, busy = deque(busy), []
    # All wait for all, because a launcher stops the rest when one exits badly.
    runs = {index: run for made in processes.gather(runs) for index, run in made.items()}
    return [runs[index] for index in range(len(tasks))]


class _Batch:
    def __init__(self, saving: Saving, inputs: Collection[Path], cancel: Event | None) -> None:
        self._saving, self._inputs, self._cancel = saving, inputs, cancel
        self._prepared = lru_cache(CHECKED_IN_FULL)(lambda prepare: prepare())
        self._loaded: Runner | None = None

    def check_the_first(self, tasks: Sequence[Task]) -> None:
        """For mistakes in the request. A later one, or one with a bad file in its place, fails alone at its turn."""
        timelines = islice(groupby(tasks, lambda task: task.prepare), CHECKED_IN_FULL)
        for task in islice((task for _, seeds in timelines for task in seeds), _MOST_RUNS_CHECKED):
            with suppress(*([InTheWay, OSError] if self._saving.is_batch else [])):
                task.runner.check(self._job(task), task.video, self._saving, self._inputs)

    def run(self, task: Task, waiting: Iterable[Task]) -> Run:
        """`waiting` are those that are still to be made, from this one on."""
        files, runner = RunFiles(task.video), task.runner
        try:
            destination = runner.destination(job := self._job(task), task.video, self._saving)
            if destination.check(self._inputs):
                return destination.keep()
            if self._loaded and self._loaded is not runner:
                self._loaded.unload()
            self._loaded = runner
            return runner.run(job, task.video, self._saving, self._following(runner, waiting), cancel=self._cancel)
        except Busy:
            return Run("busy", task.video, files.record)
        except (H3RunError, OSError) as error:
            return Run("failed", task.video, files.failure, str(error))

    def _job(self, task: Task) -> Job:
        return self._prepared(task.prepare).with_seed(task.seed)

    def _following(self, runner: Runner, waiting: Iterable[Task]) -> list[Job]:
        """The next jobs on this runner. Those that differ only in their seed count as one."""
        timelines = groupby(takewhile(lambda task: task.runner is runner, waiting), lambda task: task.prepare)
        jobs = []
        for prepare, _ in islice(timelines, 1, PASSES_IN_A_SWEEP):
            with suppress(H3RunError):  # it fails at its own turn
                tokenize(runner.model, runner.first_request(job := self._prepared(prepare)))
                jobs.append(job)
        return jobs
