"""Ctrl-C and `docker stop`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from types import FrameType

from h3run.cli.output import say
from h3run.errors import Cancelled
from h3run.parallel.processes import HAS_SPEAKER

STOPPING = Event()
"""A library may swallow the exception that a signal raises, or turn it into another. This still tells."""


def say_stopped() -> None:
    if HAS_SPEAKER not in os.environ:
        say("stopped. What had finished is kept: give the same command to go on.")


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """A signal unwinds the stack, so that scratch files are removed, and the command exits as shells expect."""
    received = []
    STOPPING.clear()

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        STOPPING.set()
        raise Cancelled

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        yield
    finally:
        if received:
            say_stopped()
            sys.exit(128 + received[0])
