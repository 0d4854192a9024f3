"""Progress on standard error: live bars in a terminal, a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from h3run.cli.output import say
from h3run.cli.stopping import STOPPING
from h3run.parallel.processes import Processes
from h3run.progress import Progress, cancellable

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress() -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal or Processes.launched().groups > 1:
        yield cancellable(ProgressLines(), STOPPING)
        return
    columns = (
        bars.TextColumn("{task.description:<17}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(*columns, console=console, redirect_stdout=False, speed_estimate_period=600) as live:
        tasks: dict[str, bars.TaskID] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = live.add_task(stage, total=total, completed=done)
            elif done < live.tasks[tasks[stage]].completed:
                live.reset(tasks[stage])
            live.update(tasks[stage], completed=done, total=total)

        yield cancellable(update, STOPPING)


class ProgressLines:
    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}
        self._last_line = time.monotonic()
        processes = Processes.launched()
        self._who = f"[{processes.rank}] " if processes.groups > 1 else ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0:
            self._starts.pop(stage, None)
        started, first = self._starts.setdefault(stage, (now, done))
        if done == total:
            words = f"done in {now - self._starts.pop(stage)[0]:.1f} s"
        elif done > first and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            left = timedelta(seconds=round((now - started) / (done - first) * (total - done)))
            words = f"{done / total:.0%}, {left} left"
        else:
            return
        self._last_line = now
        say(f"{self._who}{stage}: {words}")
