"""Folders that belong to a live process. No file lock is used, since many clusters' mounts have none that work.

A folder's name says which process holds it, so on that machine anyone can tell whether the holder lives. For other
machines the holder renews the folder's time every second.
"""

import hashlib
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from h3run.progress import log

RENEWAL_SECONDS = 1.0
EXPIRY_SECONDS = 60.0
_SCRATCH_EXPIRY_SECONDS = 24 * 3600  # nobody waits for a scratch folder, and its holder may only be suspended
_NAME = re.compile(r"\.h3run-(?P<machine>[0-9a-f]{32})-(?P<pid>[0-9]{1,9})-(?P<started>[0-9]+)-[0-9a-z]+")


def lease_name(unique: str) -> str:
    """`unique` tells apart the folders of this process."""
    return f".h3run-{_machine()}-{os.getpid()}-{_start_time(os.getpid())}-{unique}"


def leases_in(parent: Path) -> list[Path]:
    with suppress(FileNotFoundError):
        return [folder for folder in parent.glob(".h3run-*") if _NAME.fullmatch(folder.name)]
    return []


@contextmanager
def leased(folder: Path, mode: int = 0o777) -> Iterator[Path]:
    """Make a folder that has a `lease_name`, renew it while the block lasts, and then remove it."""
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(folder)

    try:
        try:
            folder.mkdir(mode, parents=True)
        except (FileNotFoundError, FileExistsError):  # another process has just removed the empty parent
            folder.mkdir(mode, parents=True)
        threading.Thread(target=renew, daemon=True).start()
        yield folder
    finally:
        ended.set()
        shutil.rmtree(folder, ignore_errors=True)


def is_held(folder: Path) -> bool:
    """Whether the holder lives. For a quiet one on another machine, wait until the lease is renewed or expires."""
    if (lives := _holder_lives(folder)) is not None:
        return lives
    with suppress(FileNotFoundError):
        renewed = folder.stat().st_mtime
        age = time.time() - renewed
        if abs(age) < 2 * RENEWAL_SECONDS:
            return True
        # The machines' clocks may disagree, so even a lease that looks expired is watched for a few renewals.
        seconds = min(EXPIRY_SECONDS, max(EXPIRY_SECONDS - age, 5 * RENEWAL_SECONDS))
        log.warning(f"the run that holds {folder.parent} has gone quiet. Waiting up to {seconds:.0f} s to take over")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            if folder.stat().st_mtime != renewed:
                return True
    return False


def remove_abandoned(parent: Path) -> None:
    """Remove the scratch folders that killed processes left, without waiting for any lease."""
    for folder in leases_in(parent):
        with suppress(OSError):
            lives = _holder_lives(folder)
            if lives is False or (lives is None and time.time() - folder.stat().st_mtime > _SCRATCH_EXPIRY_SECONDS):
                shutil.rmtree(folder, ignore_errors=True)


def _holder_lives(folder: Path) -> bool | None:
    """Whether the folder's process lives, or None if this machine cannot tell."""
    import psutil

    name = _NAME.fullmatch(folder.name)
    if name is None or name["machine"] != _machine():
        return None
    try:
        process = psutil.Process(int(name["pid"]))
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # Another start time means that the pid was reused, or only that the clock was set.
        return True if round(process.create_time()) == int(name["started"]) else None
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


@cache  # a lease's name must stay the same if the clock is set
def _start_time(pid: int) -> int:
    import psutil  # here, so that planning starts quickly

    return round(psutil.Process(pid).create_time())


@cache
def _machine() -> str:
    """An id of this pid namespace. The host name is not enough: containers may share one, and so may nodes."""
    facts = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these files
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
