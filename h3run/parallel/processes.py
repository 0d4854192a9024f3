"""This process's place among those that a launcher started. Imports no torch until they must talk."""

import atexit
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

if TYPE_CHECKING:
    from h3run.parallel.group import Group

Value = TypeVar("Value")

GROUP_SIZE, MEETING_FOLDER = "H3RUN_GROUP_SIZE", "H3RUN_MEETING_FOLDER"  # from h3run's own launcher, not from users
HAS_SPEAKER = "H3RUN_HAS_SPEAKER"  # the process that started this one tells the user why it stopped
_LONGEST_WAIT = timedelta(days=3650)  # for the slowest share, or a server's next job. A death is noticed otherwise
_SECONDS_TO_FAIL_ALIKE = 3


class _Connection(NamedTuple):
    store: Any
    group: "Group"
    leads: Any
    peers: list[int]  # the process ids of the group's others


@dataclass(frozen=True)
class Processes:
    """The launched processes, which form groups. Each group makes its share of a batch, one run at a time."""

    rank: int = 0
    count: int = 1
    rank_on_node: int = 0
    count_on_node: int = 1
    group_size: int = 1

    @classmethod
    def launched(cls) -> Self:
        variables = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, GROUP_SIZE: 1}
        return cls(*(int(os.environ.get(name, alone)) for name, alone in variables.items()))

    @property
    def is_lead(self) -> bool:
        """Whether this is the one process that reports to the user."""
        return self.count == 1 or self.rank == 0

    @property
    def groups(self) -> int:
        return self.count // self.group_size

    @property
    def is_follower(self) -> bool:
        """Whether this process only runs the calls that its group's lead broadcasts."""
        return self.rank % self.group_size > 0

    @property
    def is_connected(self) -> bool:
        return _connect.cache_info().currsize > 0

    def share(self, tasks: int) -> range:
        return range(self.rank // self.group_size, tasks, self.groups) if self.groups > 1 else range(tasks)

    def group(self) -> "Group":
        from h3run.parallel.group import ALONE

        return _connect(self).group if self.group_size > 1 else ALONE

    def gather(self, value: Value) -> list[Value]:
        """All-gather a value from each group's lead."""
        values = [value] * self.groups
        if self.groups > 1:
            from torch import distributed

            distributed.all_gather_object(values, value, _connect(self).leads)
        return values

    @property
    def peers(self) -> list[int]:
        """The process ids of the group's others."""
        return _connect(self).peers if self.is_connected else []

    def has_lost_a_peer(self) -> bool:
        return any(map(is_gone, self.peers))

    def all_failed_alike(self, name: str, failure: str) -> bool:
        """Whether the whole group met this failure at the same point of the work so named, and so can go on."""
        store, group, *_ = _connect(self)
        keys = [f"failure/{name}/{self.rank - group.rank + member}" for member in range(group.size)]
        store.set(keys[group.rank], own := f"{failure} after {group.calls} calls")
        deadline = time.monotonic() + _SECONDS_TO_FAIL_ALIKE
        while not store.check(keys):
            if time.monotonic() > deadline or self.has_lost_a_peer():
                return False
            time.sleep(0.01)
        return all(store.get(key).decode() == own for key in keys)


def is_gone(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@cache
def _connect(processes: Processes) -> _Connection:
    import torch
    from torch import distributed

    from h3run.parallel.group import Group

    rank, count, size = processes.rank, processes.count, processes.group_size
    if folder := os.environ.get(MEETING_FOLDER):  # a file, since torch's TCP store listens on every address
        store: Any = distributed.FileStore(str(Path(folder, "store")))
        store.set_timeout(_LONGEST_WAIT)
    else:
        store = distributed.PrefixStore("h3run", next(distributed.rendezvous("env://", timeout=_LONGEST_WAIT))[0])
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_LONGEST_WAIT)
    atexit.register(distributed.destroy_process_group)

    def own_of(members: list[range], backend: str) -> Any:
        """This process's group among `members`. All must help to make each. NCCL connects only on first use."""
        made = [(ranks, distributed.new_group(list(ranks), _LONGEST_WAIT, backend)) for ranks in members]
        return next((group for ranks, group in made if rank in ranks), None)

    groups = [range(first, first + size) for first in range(0, count, size)] if size > 1 else []
    has_cards = torch.cuda.is_available() and distributed.is_nccl_available()
    group = Group(rank % size, size, own_of(groups, "gloo"), own_of(groups, "nccl") if has_cards else None)
    leads = own_of([range(0, count, size)], "gloo")
    with group.in_step():
        return _Connection(store, group, leads, [pid for pid in group.from_each(os.getpid()) if pid != os.getpid()])
