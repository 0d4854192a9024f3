"""Where each transformer block waits, chosen from the memory that is free. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from h3run.errors import RunError

GIB = 2**30
STAGING_BUFFERS = 2  # one block runs while the next arrives
_RESERVE_BYTES = GIB  # kernels, workspaces and fragmentation
_HOST_RESERVE_BYTES = 3 * GIB  # left for the compiler and CUDA's libraries before any block waits in RAM
_TEXT_MARGIN_BYTES = 3 * GIB  # left free where only part of the text encoder fits: a few more layers would gain little
_SLACK_BYTES = _RESERVE_BYTES // 4  # of the reserve, which a slightly larger pass may use rather than move blocks
_FRAME_BYTES_PER_ROW = 2 * 4 * 32 * 32 * 3  # a row decodes to four frames of its square, which are then joined
_GOLDEN_RATIO = 0.618034


class Memory(NamedTuple):
    """Bytes, of one card and of a whole group's RAM. `gpu` is None on a CPU, whose RAM holds everything."""

    gpu: int | None
    ram: int

    def plus(self, on_each_device: int, in_ram: int, processes: int) -> "Memory":
        if self.gpu is None:
            return Memory(None, self.ram + in_ram + on_each_device * processes)
        return Memory(self.gpu + on_each_device, self.ram + in_ram)

    @staticmethod
    def least(memories: Sequence["Memory"]) -> "Memory":
        gpus = [memory.gpu for memory in memories if memory.gpu is not None]
        return Memory(min(gpus, default=None), min(memory.ram for memory in memories))


class Demand(NamedTuple):
    """The sizes of a pass that decide its memory."""

    rows: int
    steps: int


@dataclass(frozen=True)
class Footprint:
    """A model's needs, in bytes."""

    blocks: Sequence[int]
    decoder: int  # the blocks of the video's decoder
    others: int  # always on the device: the refiner, the ends of the transformer, the rest of the VAEs
    least_working: int  # encoding text or decoding video
    working_per_row: int
    reading: int  # in RAM, on its way from a file
    table: int  # in RAM, for each step's modulation
    processes: int
    vision_tower: int
    text_layer: int  # as it is stored
    text_layers: int  # the text encoder layers that each process runs
    vocabulary: int  # in RAM

    def working(self, rows: int) -> int:
        return max(self.least_working, rows * self.working_per_row) + _RESERVE_BYTES

    def working_in_ram(self, demand: Demand) -> int:
        return self.reading + demand.steps * self.table + self.processes * demand.rows * _FRAME_BYTES_PER_ROW


@dataclass(frozen=True)
class Placement:
    """Blocks that are not resident are streamed: copied in for each step, from RAM or else from their files."""

    footprint: Footprint
    demand: Demand
    memory: Memory  # all that the model may take
    from_ram: tuple[int, ...] = ()
    from_files: tuple[int, ...] = ()
    decoder_from_files: bool = False
    text_layers: int = 0  # kept on each device between texts. The vision tower stays with the first

    @property
    def streamed(self) -> int:
        return len(self.from_ram) + len(self.from_files)

    @property
    def resident(self) -> int:
        return len(self.footprint.blocks) - self.streamed

    @property
    def keeps_vocabulary(self) -> bool:
        """Whether the vocabulary stays in RAM. It does when all layers stay, so that a new text reads no file."""
        return self.text_layers == self.footprint.text_layers

    @property
    def text_encoder_bytes(self) -> int:
        return self.text_layers and self.footprint.vision_tower + self.text_layers * self.footprint.text_layer

    def spare(self, demand: Demand) -> Memory:
        """The memory that is left during such a pass, which is negative if it does not fit."""
        footprint, blocks = self.footprint, self.footprint.blocks
        on_device = footprint.others + footprint.working(demand.rows)
        on_device += sum(blocks) - sum(blocks[index] for index in self.from_ram + self.from_files)
        if self.from_ram:
            on_device += STAGING_BUFFERS * max(blocks)
        if self.from_files:
            on_device += max(blocks)
        if not self.decoder_from_files:
            on_device += footprint.decoder
        in_ram = footprint.working_in_ram(demand) + sum(blocks[index] for index in self.from_ram)
        if self.keeps_vocabulary:
            in_ram += footprint.vocabulary
        return self.memory.plus(-on_device - self.text_encoder_bytes, -in_ram, footprint.processes)

    def fits(self, demand: Demand, slack: int = 0) -> bool:
        gpu, ram = self.spare(demand)
        return min(gpu or 0, ram) + slack >= 0

    def suits(self, demand: Demand, largest_ahead: Demand) -> bool:
        """Whether a pass fits, and nothing stays off the device only for the sake of a larger pass that is over."""
        footprint = self.footprint
        unused = footprint.working(self.demand.rows) - footprint.working(largest_ahead.rows)
        next_to_return = max(footprint.blocks) if self.streamed else footprint.text_layer
        has_all = self.keeps_vocabulary and not self.streamed
        return self.fits(demand, _SLACK_BYTES) and (has_all or unused < next_to_return)

    def __str__(self) -> str:
        parts = [f"{self.resident} of {len(self.footprint.blocks)} blocks resident"]
        if self.from_ram:
            parts.append(f"{len(self.from_ram)} streamed")
        if self.from_files:
            parts.append(f"{len(self.from_files)} streamed from their files")
        if self.decoder_from_files:
            parts.append("and the decoder from its files")
        if self.keeps_vocabulary:
            parts.append("and the text encoder too")
        elif self.text_layers:
            parts.append(f"and {self.text_layers} of {self.footprint.text_layers} text encoder layers")
        return ", ".join(parts)


def choose_placement(footprint: Footprint, demand: Demand, memory: Memory, counts: Sequence[int]) -> Placement:
    """The fastest placement that fits, with one of `counts` resident blocks."""
    tried = []
    for placement in _fastest_first(Placement(footprint, demand, memory), counts):
        if placement.fits(demand):
            return placement if placement.streamed or placement.decoder_from_files else _with_text_layers(placement)
        tried.append(placement.spare(demand))

    advice = "ask for fewer frames or pixels" + (", or lower `resident_blocks`" if min(counts) else "")
    if memory.gpu is not None and (spare := max(gpu or 0 for gpu, _ in tried)) < 0:
        raise RunError(
            f"too little GPU memory: {demand.rows:,} rows need {(memory.gpu - spare) / GIB:.1f} GiB, and "
            f"{memory.gpu / GIB:.1f} GiB is free. Stop other programs on the card, or {advice}"
        )
    needed = memory.ram - max(ram for gpu, ram in tried if (gpu or 0) >= 0)
    raise RunError(
        f"too little RAM: {demand.rows:,} rows and {demand.steps} steps need {needed / GIB:.1f} GiB, and "
        f"{memory.ram / GIB:.1f} GiB is free for this run. Free some, or {advice}"
    )


def _with_text_layers(placement: Placement) -> Placement:
    """Keep as many text encoder layers as fit in the memory that is left."""
    for layers in range(placement.footprint.text_layers, 0, -1):
        keeping = replace(placement, text_layers=layers)
        if keeping.fits(placement.demand) and (keeping.keeps_vocabulary or _has_margin(keeping)):
            return keeping
    return placement


def _has_margin(placement: Placement) -> bool:
    gpu, ram = placement.spare(placement.demand)
    return (ram if gpu is None else gpu) >= _TEXT_MARGIN_BYTES


def _fastest_first(resident: Placement, counts: Sequence[int]) -> Iterator[Placement]:
    sizes = resident.footprint.blocks
    # In this order, any number of streamed blocks lie evenly among the resident ones, whose work hides the copies,
    # and streaming one more block moves no other.
    order = sorted(range(len(sizes)), key=lambda index: (index + 1) * _GOLDEN_RATIO % 1)
    for decoder_from_files in (False, True):
        for count in sorted(counts, reverse=True):
            streamed = tuple(order[: len(sizes) - count])
            files_only = replace(resident, from_files=streamed, decoder_from_files=decoder_from_files)
            gpu, room = files_only.spare(resident.demand)
            if gpu is not None:
                room -= _HOST_RESERVE_BYTES * resident.footprint.processes
            fitting = sum(total <= room for total in accumulate(sizes[index] for index in streamed))
            if fitting:
                yield replace(files_only, from_ram=streamed[:fitting], from_files=streamed[fitting:])
            if not fitting or count == min(counts):
                yield files_only
