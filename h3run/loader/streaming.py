"""Run a stack of blocks that does not all fit on the device."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from h3run.loader.placement import STAGING_BUFFERS

_ALIGNMENT = 512
_PIECE_BYTES = 2**25  # torch rounds pinned allocations up to a power of two, so a block is cut into such pieces


@dataclass(frozen=True)
class _Parked:
    block: nn.Module
    pieces: list[Tensor]  # its parameters' bytes, in RAM


class BlockStack:
    """Yields each block when its weights are in place.

    A streamed block's parameters always point into one of two staging buffers, so the block itself cannot tell.
    """

    def __init__(self, blocks: Iterable[nn.Module], streamed: Container[int], device: torch.device) -> None:
        """`blocks` arrive on the device one at a time, and those to be streamed leave it at once."""
        self._device = device
        self._backend: Any = torch.get_device_module(device)
        self._copier = self._backend.Stream()
        self._blocks: list[tuple[nn.Module, bool]] = []
        self._parked: list[_Parked] = []
        for index, block in enumerate(blocks):
            self._blocks.append((block, index in streamed))
            if index in streamed:
                self._parked.append(self._park(block))

        size = max((sum(map(len, parked.pieces)) for parked in self._parked), default=0)
        self._buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(STAGING_BUFFERS)]
        for parked, buffer in zip(self._parked, cycle(self._buffers)):
            _point_into(parked.block, buffer)

    def __iter__(self) -> Iterator[nn.Module]:
        # Lazy: each copy starts when its arrival is drawn.
        copies = map(self._copy_in, self._parked, cycle(self._buffers))
        arrivals = list(islice(copies, STAGING_BUFFERS))
        for block, streamed in self._blocks:
            if streamed:
                self._backend.current_stream().wait_event(arrivals.pop(0))
            yield block
            if streamed:
                arrivals += islice(copies, 1)

    def _park(self, block: nn.Module) -> _Parked:
        contents = [parameter.detach().flatten().view(torch.uint8) for parameter in block.parameters()]
        packed = torch.cat([pad(content, (0, -len(content) % _ALIGNMENT)) for content in contents])
        pinned = self._device.type == "cuda"
        pieces = [
            torch.empty(len(part), dtype=torch.uint8, pin_memory=pinned).copy_(part)
            for part in packed.split(_PIECE_BYTES)
        ]
        block.to("meta")
        return _Parked(block, pieces)

    def _copy_in(self, parked: _Parked, buffer: Tensor) -> Any:
        # The block that last used this buffer may still be running.
        self._copier.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._copier):
            for part, piece in zip(buffer.split(_PIECE_BYTES), parked.pieces, strict=False):
                part[: len(piece)].copy_(piece, non_blocking=True)
        return self._copier.record_event()


def _point_into(block: nn.Module, buffer: Tensor) -> None:
    views, start = {}, 0
    for name, parameter in block.named_parameters():
        views[name] = buffer[start : start + parameter.nbytes].view(parameter.dtype).view(parameter.shape)
        start += parameter.nbytes + -parameter.nbytes % _ALIGNMENT
    block.load_state_dict(views, assign=True)
