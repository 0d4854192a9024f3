"""Pinned RAM, from which a card copies while it computes. Some hosts allow little of it: WSL2 about 1 GiB."""

import weakref
from contextlib import suppress

import torch
from torch import Tensor

from h3run.model.switches import PINNED, switched_on
from h3run.progress import log

_was_refused = False


class PinnedInPlace:
    """RAM that exists already, such as the node's shared copy of a block. It is pinned while this object lives."""

    def __init__(self, content: Tensor, device: torch.device) -> None:
        self.content = content
        if not _may_pin(device):
            return
        if code := int(torch.cuda.cudart().cudaHostRegister(content.data_ptr(), content.nbytes, 0)):
            with suppress(RuntimeError):  # CUDA keeps the error for the next kernel, so one is launched to take it
                torch.ones(1, device=device)
            _give_up(f"CUDA error {code}")
        else:
            weakref.finalize(self, _unpin, content).atexit = False


def read_buffer(size: int, device: torch.device) -> Tensor:
    """A buffer to read a file into. It comes from torch's pool, which saves pinning it for every read."""
    if _may_pin(device):
        try:
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
        except RuntimeError as error:
            _give_up(str(error).partition("\n")[0])
    return torch.empty(size, dtype=torch.uint8)


def _may_pin(device: torch.device) -> bool:
    return device.type == "cuda" and not _was_refused and bool(switched_on([PINNED]))


def _unpin(content: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(content.data_ptr())


def _give_up(why: str) -> None:
    global _was_refused
    _was_refused = True
    log.warning(
        f"this host pins no more RAM ({why}), so weights reach the card from ordinary RAM, which is slower. "
        f"H3RUN_DISABLE={PINNED} pins none"
    )
