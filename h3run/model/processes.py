"""This process's place among those that torchrun or accelerate started. Imports no torch until they must talk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

Value = TypeVar("Value")

_LONGEST_WAIT = timedelta(days=30)  # for the slowest process's share


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    rank_on_node: int = 0
    count_on_node: int = 1

    @classmethod
    def launched(cls) -> Self:
        variables = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, alone)) for name, alone in variables.items()))

    @property
    def is_lead(self) -> bool:
        """One process speaks for all."""
        return self.count == 1 or self.rank == 0

    def share(self, tasks: int) -> range:
        return range(self.rank, tasks, self.count) if self.count > 1 else range(tasks)

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        from torch import distributed

        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, once all have given theirs. They must be `connected`."""
        if self.count == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values
