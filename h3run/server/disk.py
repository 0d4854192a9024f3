"""The server's folder on its disk: keeping it private, and outlasting a disk that is full."""

import errno
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from h3run.errors import is_disk_full
from h3run.progress import log
from h3run.resources import free_disk_bytes

Result = TypeVar("Result")

_LEAST_FREE_BYTES = 2**20  # for the queue's own writes
_PROBE_BYTES = 2**16
_SECONDS_BETWEEN_LOOKS = 0.25
_MOST_TRIES_WITH_ROOM = 3


def own_folder_in(out: Path) -> Path:
    """Made if need be, for this user alone. So is `out`, unless it is there already."""
    folder = out / ".server"
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    if os.name == "posix" and folder.stat().st_mode & 0o077:
        try:
            folder.chmod(0o700)
        except OSError as error:
            log.warning(f"other users can read the prompts and images in {folder}: chmod gave {error.strerror}")
    return folder


def require_space(folder: Path, needed_bytes: int = 0) -> None:
    """Raises OSError unless so much can be written. It writes a little, since free space does not show a quota."""
    if free_disk_bytes(folder) < needed_bytes + _LEAST_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(_PROBE_BYTES))


def has_space(folder: Path, needed_bytes: int = 0) -> bool:
    try:
        require_space(folder, needed_bytes)
    except OSError:
        return False
    return True


def outlasting_a_full_disk(
    work: Callable[[], Result], folder: Path, needed_bytes: int = 0, while_waiting: Callable[[], object] = lambda: None
) -> Result:
    """If `work` fails for want of space in `folder`, wait for some and do it again. `while_waiting` may raise."""
    tries = 0
    while True:
        try:
            return work()
        except Exception as error:
            if has_space(folder, needed_bytes):  # either it has just been freed, or another disk is the full one
                tries += 1
                if tries == _MOST_TRIES_WITH_ROOM or not is_disk_full(error.__cause__ or error):
                    raise
        while not has_space(folder, needed_bytes):
            while_waiting()
            time.sleep(_SECONDS_BETWEEN_LOOKS)
