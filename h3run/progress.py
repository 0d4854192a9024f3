"""How long work reports itself, and is stopped."""

import logging
from collections.abc import Callable
from threading import Event

from h3run.errors import Cancelled

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done and the units in all."""

log = logging.getLogger("h3run")
"""For what a user should know of a run that goes on."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def stop_if(cancel: Event | None) -> None:
    if cancel and cancel.is_set():
        raise Cancelled


def cancellable(progress: Progress, cancel: Event | None) -> Progress:
    """Work stops at its first report after `cancel` is set."""

    def report(stage: str, done: int, total: int) -> None:
        progress(stage, done, total)
        stop_if(cancel)

    return report
