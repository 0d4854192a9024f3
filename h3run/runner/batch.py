"""Many runs on one load of the model, shared among the processes of torchrun or accelerate if there are several."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, takewhile
from pathlib import Path
from threading import Event

from h3run.errors import H3RunError
from h3run.model.embedder import PASSES_IN_A_SWEEP
from h3run.model.processes import Processes
from h3run.progress import stop_if
from h3run.record.differences import build_differences
from h3run.record.outputs import RunFiles, Saving
from h3run.record.video import embedded_record
from h3run.runner.job import Job
from h3run.runner.runner import Run, Runner, keep


@dataclass(frozen=True)
class Task:
    runner: Runner
    job: Job
    video: Path


def run_batch(
    tasks: Sequence[Task],
    saving: Saving,
    after_each: Callable[[Run], Run] = lambda run: run,
    cancel: Event | None = None,
) -> list[Run]:
    """Checks every task before any is run. A failure does not stop the rest. Every process gets all the results."""
    inputs = {task.job.image_path for task in tasks}
    is_finished = [task.runner.check(task.job, task.video, saving, inputs) for task in tasks]
    if saving.overwrite:
        # A batch that was interrupted goes on. If every video would come out as it is, they must be wanted again.
        is_same = [_would_come_out_the_same(task, saving) for task in tasks]
        is_finished = is_finished if all(is_same) else is_same
    processes, runs, loaded = Processes.launched(), {}, None
    share = processes.share(len(tasks))
    waiting = deque(tasks[index] for index in share if not is_finished[index])
    with processes.connected():
        for index in share:
            stop_if(cancel)
            task = tasks[index]
            if is_finished[index]:
                runs[index] = after_each(keep(task.video))
                continue
            if loaded and loaded is not task.runner:
                loaded.unload()
            loaded = task.runner
            try:
                run = task.runner.run(task.job, task.video, saving, _following(waiting), cancel=cancel)
            except (H3RunError, OSError) as error:
                run = Run("failed", task.video, RunFiles(task.video).failure, str(error))
            waiting.popleft()
            runs[index] = after_each(run)
        # All wait for all, because a launcher stops the rest when one exits badly.
        runs = {index: run for made in processes.gather(runs) for index, run in made.items()}
    return [runs[index] for index in range(len(tasks))]


def _would_come_out_the_same(task: Task, saving: Saving) -> bool:
    files = RunFiles(task.video)
    if not task.video.is_file() or task.runner.why_not_finished(task.job, files, saving):
        return False
    has_record_inside = embedded_record(task.video) is not None
    return has_record_inside == saving.embed_record and not build_differences(
        files.read_record().build, task.runner.build
    )


def _following(waiting: deque[Task]) -> list[Job]:
    """The next jobs on the first one's runner. Those that differ only in their seed share a plan, and count as one."""
    same_runner = takewhile(lambda task: task.runner is waiting[0].runner, waiting)
    by_plan = groupby(same_runner, lambda task: id(task.job.plan))
    return [next(seeds).job for _, seeds in islice(by_plan, 1, PASSES_IN_A_SWEEP)]
