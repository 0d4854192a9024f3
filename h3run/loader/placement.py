"""How many transformer blocks stay on the GPU, chosen from the memory that is free. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from h3run.errors import RunError

GIB = 2**30
STAGING_BUFFERS = 2  # one block runs while the next arrives
_RESERVE_BYTES = GIB  # kernels, workspaces and fragmentation


@dataclass(frozen=True)
class Footprint:
    """A model's needs, in bytes."""

    blocks: Sequence[int]
    others: int  # always on the device: the refiner, the VAEs, the ends of the transformer
    least_working: int  # encoding text or decoding video
    working_per_row: int

    def working(self, rows: int) -> int:
        return max(self.least_working, rows * self.working_per_row) + _RESERVE_BYTES


@dataclass(frozen=True)
class Placement:
    blocks: int
    streamed: tuple[int, ...]  # the blocks that wait in RAM and are copied in for each step
    most_rows: int  # the longest sequence that still fits

    def __str__(self) -> str:
        resident = self.blocks - len(self.streamed)
        return f"{resident} of {self.blocks} blocks resident" + f", {len(self.streamed)} streamed" * bool(self.streamed)


def choose_placement(
    footprint: Footprint, rows: int, free_gpu: int | None, free_ram: int, resident_blocks: int | None = None
) -> Placement:
    """As many resident blocks as fit, or exactly `resident_blocks`. `free_gpu` is None on a CPU."""
    blocks = len(footprint.blocks)
    counts = (
        [resident_blocks] if resident_blocks is not None else [blocks] if free_gpu is None else range(blocks, -1, -1)
    )

    needs = []
    for resident in counts:
        streamed = _spread(blocks, blocks - resident)
        in_ram = sum(footprint.blocks[index] for index in streamed)
        staging = STAGING_BUFFERS * max(footprint.blocks) if streamed else 0
        weights = footprint.others + sum(footprint.blocks) - in_ram + staging
        needs.append(weights + footprint.working(rows))
        if free_gpu is None or needs[-1] <= free_gpu:
            break
    else:
        raise RunError(
            f"too little GPU memory: {rows:,} rows need {min(needs) / GIB:.1f} GiB, and {(free_gpu or 0) / GIB:.1f} "
            "GiB is free. Stop other programs on the card, or ask for fewer frames or pixels"
            + ", or fewer --resident-blocks"
            * bool(resident_blocks)
        )

    ram = in_ram + (needs[-1] if free_gpu is None else footprint.least_working)
    if ram > free_ram:
        raise RunError(
            f"too little RAM: with {len(streamed)} blocks streamed, this process needs {ram / GIB:.1f} GiB, "
            f"and {free_ram / GIB:.1f} GiB is free for it"
        )
    # A slightly longer sequence, such as a later pass's, may borrow from the reserve rather than force a new load.
    room = (free_ram - in_ram if free_gpu is None else free_gpu) - weights - _RESERVE_BYTES * 3 // 4
    return Placement(blocks, streamed, room // footprint.working_per_row)


def _spread(blocks: int, streamed: int) -> tuple[int, ...]:
    """Evenly among the resident blocks, whose work hides the copies."""
    return tuple(index for index in range(blocks) if (index + 1) * streamed // blocks > index * streamed // blocks)
