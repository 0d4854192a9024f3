"""How much RAM this process may take. Imports no torch."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from h3run.errors import InputError
from h3run.model.memory.placement import GIB
from h3run.parallel.processes import Processes

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def free_ram_bytes() -> int:
    """The group's share of the free RAM, within the limits of any container, Slurm job or systemd unit."""
    processes = Processes.launched()
    own, groups = [os.getpid(), *processes.peers], processes.count_on_node // processes.group_size
    free = min(psutil.virtual_memory().available, *_room_in_cgroups(), _room_under_own_limit(own))
    if groups == 1:
        return free
    # Count what the node's other groups hold already, so that a share does not depend on who loads first.
    workers = [worker.pid for worker in psutil.Process(os.getppid()).children()]
    return min(free, (free + held_ram_bytes(workers)) // groups - held_ram_bytes(own))


def held_ram_bytes(pids: Iterable[int]) -> int:
    """The RAM that these processes hold. Shared pages count once, where the system reports them."""
    held = 0
    for pid in pids:
        with suppress(psutil.Error):
            memory = psutil.Process(pid).memory_full_info()
            held += getattr(memory, "pss", memory.rss)
    return held


def peak_ram_bytes() -> int:
    """The most RAM that this process has held since it began."""
    try:
        import resource
    except ImportError:  # Windows
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _room_under_own_limit(pids: Iterable[int]) -> int:
    if not (written := os.environ.get("H3RUN_RAM_GIB")):
        return sys.maxsize
    try:
        return int(float(written) * GIB) - held_ram_bytes(pids)
    except (ValueError, OverflowError):
        raise InputError(f"H3RUN_RAM_GIB should be a number of GiB, not {written!r}") from None


def _room_in_cgroups() -> Iterator[int]:
    """The free bytes under each limit of this process's cgroups and their parents. The page cache counts as free."""
    for folder in _cgroup_folders():
        with suppress(OSError):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            if "hierarchical_memory_limit" in counts:  # cgroup v1
                limits, kinds = [counts["hierarchical_memory_limit"]], ("total_rss", "total_shmem")
            else:
                limits = [(folder / name).read_text().strip() for name in ("memory.max", "memory.high")]
                kinds = ("anon", "shmem")
            used = sum(int(counts.get(kind, 0)) for kind in kinds)
            yield from (int(limit) - used for limit in limits if limit != "max")


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroups, up to the mount's root, which may be the only one that a container shows."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (group, *group.parents))
