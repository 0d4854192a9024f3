"""Many runs on one load of the model, shared among the processes of torchrun or accelerate if there are several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from torch import distributed

from h3run.errors import H3RunError
from h3run.record.outputs import RunFiles
from h3run.runner.job import Job
from h3run.runner.launch import process_count
from h3run.runner.runner import Run, Runner

_LONGEST_WAIT = timedelta(days=30)  # for the slowest process's share


@dataclass(frozen=True)
class Task:
    runner: Runner
    job: Job
    video: Path


def run_batch(
    tasks: Sequence[Task],
    overwrite: bool = False,
    save_latents: bool = False,
    after_each: Callable[[Run], Run] = lambda run: run,
) -> list[Run]:
    """Checks every task before any is run. A failure does not stop the rest. Every process gets all the results."""
    finished = [task.runner.check(task.job, task.video, overwrite, save_latents) for task in tasks]

    with _process_group() as (rank, processes):
        share = range(rank, len(tasks), processes)
        for index in share:
            if not finished[index]:
                tasks[index].runner.pipeline.upcoming.append(tasks[index].job)
        runs: dict[int, Run] = {}
        loaded = None
        for index in share:
            task = tasks[index]
            if not finished[index]:
                task.runner.pipeline.upcoming.popleft()
            if loaded and loaded is not task.runner:
                loaded.pipeline.unload()
            loaded = task.runner
            try:
                run = task.runner.run(task.job, task.video, overwrite, save_latents)
            except (H3RunError, OSError) as error:
                run = Run("failed", task.video, RunFiles(task.video).failure, str(error))
            runs[index] = after_each(run)
        if processes > 1:
            shares: list[dict[int, Run]] = [{}] * processes
            distributed.all_gather_object(shares, runs)
            runs = {index: run for made in shares for index, run in made.items()}
    return [runs[index] for index in range(len(tasks))]


@contextmanager
def _process_group() -> Iterator[tuple[int, int]]:
    """Only results cross between processes. They all wait, because a launcher stops the rest when one exits badly."""
    if process_count() == 1:
        yield 0, 1
        return
    distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield distributed.get_rank(), distributed.get_world_size()
    finally:
        distributed.destroy_process_group()
