"""The errors that h3run raises on purpose. Each message names its cause and can be shown as it is.

A message writes a setting's name in backticks, as in `overwrite`. The command shows its flag there.
"""

import difflib
import errno
from collections.abc import Iterable


class H3RunError(Exception):
    """Base of every error that h3run raises on purpose."""


class InputError(H3RunError, ValueError):
    """The request cannot be run as given. The command exits 2."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting  # the field that is at fault, where it is one


class RunError(H3RunError, RuntimeError):
    """A valid request failed. The command exits 1."""


class Busy(RunError):
    """Another process is making this video."""


class Cancelled(BaseException):
    """The caller stopped the work. Like KeyboardInterrupt it is no failure, and passes `except Exception`."""


class GroupBroken(BaseException):
    """The processes that share a run can no longer work together. It has no words if the cause lies in another."""


def is_disk_full(error: BaseException) -> bool:
    """Some libraries give only the words."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)


def nearest(word: str, valid: Iterable[str]) -> str | None:
    """The valid name that a word may be a mistyping of."""
    return next(iter(difflib.get_close_matches(word[:100], list(valid), n=1, cutoff=0.8)), None)
