"""Run a stack of blocks that does not all fit on the device."""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from h3run.model.hardware import Hardware
from h3run.model.memory.pinning import PinnedInPlace
from h3run.model.memory.placement import STAGING_BUFFERS
from h3run.model.weights.tensors import Turns, assign, empty, held_bytes, holding
from h3run.progress import Progress, Stage

ReadBlocks = Callable[[Sequence[int]], Iterator[dict[str, Tensor]]]
Home = Literal["device", "RAM", "files"]

_ALIGNMENT = 512


class BlockStack:
    """Yields each block when its weights are in place. At first, every block is in its files.

    The parameters of a block that waits in RAM point into one of two staging buffers, so the block itself cannot tell.
    """

    def __init__(self, blocks: Sequence[nn.Module], read: ReadBlocks, hardware: Hardware) -> None:
        self._blocks, self._read, self._hardware = blocks, read, hardware
        self._copier: Any = None
        self._homes: list[Home] = ["files"] * len(blocks)
        self._parked: dict[int, PinnedInPlace] = {}  # a block's parameters, as bytes in RAM
        self._buffers: list[Tensor] = []

    @property
    def device_bytes(self) -> int:
        return held_bytes(self._blocks[index] for index in self._at("device")) + sum(map(len, self._buffers))

    @property
    def ram_bytes(self) -> int:
        return sum(len(parked.content) for parked in self._parked.values())

    def place(self, from_ram: Container[int], from_files: Container[int], progress: Progress) -> None:
        """Move the blocks whose home changes. After an interruption, this can be called again."""
        homes: list[Home] = [
            "RAM" if index in from_ram else "files" if index in from_files else "device"
            for index in range(len(self._blocks))
        ]
        self._make_way(homes)
        moving = [index for index, home in enumerate(homes) if home != self._homes[index]]
        arriving = self._read(moving)
        for done, index in enumerate(moving):
            progress(Stage.LOAD_BLOCKS, done, len(moving))
            assign(self._blocks[index], next(arriving))
            if homes[index] == "RAM":
                self._parked[index] = self._park(self._blocks[index])
            self._homes[index] = homes[index]
        if self._parked:
            self._stage()
        if moving:
            progress(Stage.LOAD_BLOCKS, len(moving), len(moving))

    def __iter__(self) -> Turns:
        # Lazy: each copy starts when its arrival is drawn.
        copies = map(self._copy_in, self._at("RAM"), cycle(self._buffers))
        arrivals = list(islice(copies, STAGING_BUFFERS))
        from_files = self._read(self._at("files"))
        for block, home in zip(self._blocks, self._homes, strict=True):
            if home == "device":
                yield block
            elif home == "RAM":
                self._backend.current_stream().wait_event(arrivals.pop(0))
                yield block
                arrivals += islice(copies, 1)
            else:
                with holding(block, next(from_files)):
                    yield block

    @property
    def _backend(self) -> Any:
        return torch.get_device_module(self._hardware.device)

    def _at(self, home: Home) -> list[int]:
        return [index for index, its_home in enumerate(self._homes) if its_home == home]

    def _make_way(self, homes: Sequence[Home]) -> None:
        self._hardware.synchronize()  # an interrupted step may have left a copy on its way
        self._buffers = []
        for index, home in enumerate(homes):
            if home != self._homes[index]:
                self._homes[index] = "files"
                self._parked.pop(index, None)
            if self._homes[index] != "device":
                empty(self._blocks[index])
        self._hardware.release_memory()

    def _park(self, block: nn.Module) -> PinnedInPlace:
        """Move a block to RAM. A group keeps one shared copy, of which each process writes a part."""
        contents = (parameter.detach().flatten().view(torch.uint8) for parameter in block.parameters())
        packed = torch.cat([pad(content, (0, -len(content) % _ALIGNMENT)) for content in contents])
        empty(block)
        group = self._hardware.group
        parked, own = PinnedInPlace(group.shared_bytes(len(packed)), self._hardware.device), group.own(len(packed))
        parked.content[own] = packed[own]
        group.barrier()
        return parked

    def _stage(self) -> None:
        size, device = max(len(parked.content) for parked in self._parked.values()), self._hardware.device
        self._copier = self._backend.Stream()
        self._buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(STAGING_BUFFERS)]
        for index, buffer in zip(self._at("RAM"), cycle(self._buffers)):
            _point_into(self._blocks[index], buffer)

    def _copy_in(self, index: int, buffer: Tensor) -> Any:
        # The block that last used this buffer may still be running.
        self._copier.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._copier):
            content = self._parked[index].content
            buffer[: len(content)].copy_(content, non_blocking=True)
        return self._copier.record_event()


def _point_into(block: nn.Module, buffer: Tensor) -> None:
    views, start = {}, 0
    for name, parameter in block.named_parameters():
        views[name] = buffer[start : start + parameter.nbytes].view(parameter.dtype).view(parameter.shape)
        start += parameter.nbytes + -parameter.nbytes % _ALIGNMENT
    assign(block, views)
