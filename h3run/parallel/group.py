"""The processes that share one pass. Each must make the same calls here, in the same order."""

import ctypes
import io
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


def shares_of(count: int, processes: int) -> list[range]:
    """Split `count` things into a range for each process. Lengths differ by at most one; none exceeds the lead's."""
    return [range(*edges) for edges in pairwise(-(-count * rank // processes) for rank in range(processes + 1))]


@dataclass(eq=False)
class Group:
    """A process group, whose rank 0 is the lead. A lone process is a group too, and sends nothing."""

    rank: int = 0
    size: int = 1
    on_cpu: Any = None  # gloo's process group
    on_cards: Any = None  # NCCL's process group
    calls: int = 0  # collective calls so far
    exchanged_bytes: int = 0  # that this process sent to the others
    _is_in_step: bool = False

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Allow collective calls, while every process runs the same code. At any other time one would hang."""
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False

    def shares(self, count: int) -> list[range]:
        return shares_of(count, self.size)

    def share(self, count: int) -> range:
        return self.shares(count)[self.rank]

    def own(self, count: int) -> slice:
        share = self.share(count)
        return slice(share.start, share.stop)

    def exchange(self, values: Tensor, sending: Sequence[int], receiving: Sequence[int]) -> Tensor:
        """All-to-all of flat `values`. `sending` and `receiving` count the values for and from each process."""
        self.exchanged_bytes += (sum(sending) - sending[self.rank]) * values.itemsize
        received = values.new_empty(sum(receiving))
        self._all_to_all(received, values, list(receiving), list(sending))
        return received

    def all_gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Every process's rows, one after another. `counts` says how many each has."""
        if self.size == 1:
            return rows
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        return torch.cat([part[:count] for part, count in zip(self._all_gather(padded), counts, strict=True)])

    def broadcast(self, values: Tensor, owner: int) -> Tensor:
        """Fill contiguous `values` with the owner's."""
        if self.size > 1:
            # As bytes, since not every backend takes every type.
            channel = self._channel("broadcast", values)
            distributed.broadcast(values.view(-1).view(torch.uint8), group=channel, group_src=owner)
        return values

    def from_lead(self, value: Value, device: torch.device | None = None) -> Value:
        """Broadcast any object from the lead. Its tensors arrive on `device`."""
        if self.size == 1:
            return value
        saved = io.BytesIO()
        if self.is_lead:
            torch.save(value, saved)
        message = [saved.getvalue()]
        distributed.broadcast_object_list(message, group=self._channel("from_lead"), group_src=0)
        return value if self.is_lead else torch.load(io.BytesIO(message[0]), device, weights_only=False)

    def from_each(self, value: Value) -> list[Value]:
        """All-gather a small object that has no tensors."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self._channel("from_each"))
        return values

    def barrier(self) -> None:
        self.from_each(None)

    def shared_bytes(self, size: int) -> Tensor:
        """Whole pages of RAM that every process sees. They are freed when the last process drops them or dies."""
        if self.size == 1:
            return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        with ExitStack() as stack:
            path = None
            if self.is_lead:
                # Not in /dev/shm, which containers keep small. Conda's Python has no os.memfd_create.
                descriptor = ctypes.CDLL(None).memfd_create(b"h3run", 1)
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            mapped = torch.from_file(str(self.from_lead(path)), shared=True, size=size, dtype=torch.uint8)
            self.barrier()
        return mapped

    def _all_to_all(self, received: Tensor, values: Tensor, receiving: list[int], sending: list[int]) -> None:
        distributed.all_to_all_single(received, values, receiving, sending, self._channel("exchange", values))

    def _all_gather(self, values: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(values) for _ in range(self.size)]
        distributed.all_gather(parts, values, self._channel("all_gather", values))
        return parts

    def _channel(self, call: str, values: Tensor | None = None) -> Any:
        if not self._is_in_step:
            raise RuntimeError(f"process {self.rank} called Group.{call} while the others were not running its code")
        self.calls += 1
        return self.on_cards if values is not None and values.is_cuda else self.on_cpu


class FakeGroup(Group):
    """One process's share of a step, with no others: what it would receive is a copy of what it sends."""

    def _all_to_all(self, received: Tensor, values: Tensor, receiving: list[int], sending: list[int]) -> None:
        for part in received.split(max(len(values), 1)):
            part[:] = values[: len(part)] if len(values) else 0

    def _all_gather(self, values: Tensor) -> list[Tensor]:
        return [values] * self.size


ALONE = Group()
