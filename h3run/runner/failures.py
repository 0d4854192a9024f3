"""A failure in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

import torch

from h3run.errors import H3RunError, RunError, is_disk_full
from h3run.progress import stop_if


@contextmanager
def explaining_failures(cancel: Event | None) -> Iterator[None]:
    """Every failure leaves as one of h3run's errors."""
    try:
        yield
    except Exception as error:
        stop_if(cancel)  # a library may have turned a signal's exception into one of its own
        if isinstance(error, H3RunError):
            raise
        raise RunError(explain_failure(error)) from error


def explain_failure(error: BaseException) -> str:
    again = "then try again: finished passes are kept"
    if isinstance(error, H3RunError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory. Stop other programs on the card or lower `resident_blocks`, {again}"
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"out of RAM. Free some, {again}"
    if is_disk_full(error):
        return f"the disk is full. Free some space, {again}"
    return f"{type(error).__name__}: {error}"
