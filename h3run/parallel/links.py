"""Whether a group's cards can reach each other. A broken link gives no error: it hangs, or delivers zeros."""

from concurrent.futures import Future
from itertools import permutations
from pathlib import Path
from threading import Thread

import torch
from torch import Tensor

from h3run.errors import GroupBroken, InputError, RunError
from h3run.parallel.group import Group
from h3run.resources import free_disk_bytes

_SHARED_MEMORY = Path("/dev/shm")
_SHARED_BYTES_A_CARD = 96 * 2**20  # NCCL's proxy alone takes 33 MiB of it, and Docker gives 64 MiB in all
_SECONDS_TO_ANSWER = 120
_VALUES_TO_EACH = 2**18  # NCCL sends a short message by another protocol than a step's
_ADVICE = "Try again with NCCL_P2P_DISABLE=1, which sends through RAM; NCCL_DEBUG=INFO shows more"


def check_links(group: Group, device: torch.device) -> None:
    """Refuse broken links. Every process of the group calls this, and all get the same answer."""
    if device.type == "cuda":
        require_shared_memory(group.from_each(device.index))
    arrived: Future[bool] = Future()

    def try_links() -> None:
        try:
            arrived.set_result(_values_arrive(group, device))
        except Exception as error:
            arrived.set_exception(error)

    Thread(target=try_links, daemon=True).start()  # a call that hangs cannot be interrupted, only left behind
    try:
        is_right = arrived.result(_SECONDS_TO_ANSWER)
    except TimeoutError:
        raise GroupBroken(f"the cards did not answer each other in {_SECONDS_TO_ANSWER} s. {_ADVICE}") from None
    if not all(group.from_each(is_right)):
        raise RunError(f"the cards received other values than they were sent. {_ADVICE}")


def require_shared_memory(cards: list[int]) -> None:
    """Cards with no access to each other's memory, as GeForce cards are, send everything through /dev/shm."""
    free = free_disk_bytes(_SHARED_MEMORY)
    if free < len(cards) * _SHARED_BYTES_A_CARD and not all(
        torch.cuda.can_device_access_peer(*pair) for pair in permutations(cards, 2)
    ):
        raise InputError(
            f"these cards can only reach each other through {_SHARED_MEMORY}, which has just {free // 2**20} MiB free. "
            "Start the container with --shm-size 8g, or leave out `gpus`"
        )


def _values_arrive(group: Group, device: torch.device) -> bool:
    ranks = range(group.size)

    def message(sender: int, receiver: int) -> Tensor:
        first = (sender * group.size + receiver) * _VALUES_TO_EACH + 1
        return torch.arange(first, first + _VALUES_TO_EACH, dtype=torch.int32, device=device)

    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # each thread has its own current card
        sizes = [_VALUES_TO_EACH] * group.size
        received = group.exchange(torch.cat([message(group.rank, other) for other in ranks]), sizes, sizes)
        from_lead = group.broadcast(message(group.rank, 0), 0)
        expected = torch.cat([message(other, group.rank) for other in ranks])
        return received.equal(expected) and from_lead.equal(message(0, 0))
