"""Will it run? The pinned and the compact model on this machine, worked out before any weights are fetched."""

from dataclasses import dataclass
from typing import Literal

from h3run.errors import RunError
from h3run.loader import download
from h3run.loader.folder import is_fl2va
from h3run.loader.hub import snapshot_folder
from h3run.loader.model_files import COMPACT, MINI
from h3run.loader.pin import load_pin
from h3run.machine.random_model import random_configs, random_weights
from h3run.model.blueprint import Blueprint
from h3run.model.hardware import Hardware
from h3run.model.kernels import matmuls_of
from h3run.model.memory.footprint import footprint_of
from h3run.model.memory.placement import GIB, Demand, Footprint, Memory, Placement, choose_placement
from h3run.model.profiles import Profile
from h3run.model.weights.lora import Loras
from h3run.resources import free_disk_bytes
from h3run.routing.layout import Layout
from h3run.schedule.timeline import Defaults

# 832×480 and 124 frames, with the longest clauses
DEFAULT_CLIP = Layout(500, (6, 398), (18,) * 37, slots=37, rows_high=15, rows_wide=26, audio_steps=207)


@dataclass(frozen=True)
class Capacity:
    bytes_to_fetch: int
    free_disk: int
    has_fl2va: bool
    placement: Placement | str  # or why there is none

    @property
    def fits_the_disk(self) -> bool:
        return self.bytes_to_fetch <= self.free_disk

    @property
    def will_run(self) -> bool:
        return self.fits_the_disk and isinstance(self.placement, Placement)

    @property
    def bytes_read_a_step(self) -> int:
        placement = self.placement
        return 0 if isinstance(placement, str) else sum(placement.footprint.blocks[it] for it in placement.from_files)

    @property
    def disk(self) -> str:
        words = f"{self.bytes_to_fetch / 1e9:.1f} GB is still to fetch, and {self.free_disk / 1e9:.1f} GB is free"
        return f"FL2VA/ is in the cache; {words}" if self.has_fl2va else words

    def __str__(self) -> str:
        if isinstance(placement := self.placement, str):
            return f"{self.disk}; {placement}"
        ram = placement.memory.ram - placement.spare(placement.demand).ram
        return f"{self.disk}; {placement}; {ram / GIB:.0f} GiB of RAM"


def capacity(model: str | None, hardware: Hardware, profile: Profile, gpu_memory: Memory | None) -> Capacity:
    """Whether the pinned model (None) or the compact one fits this machine."""
    try:
        files = download.files_of(model)
        missing = download.missing_bytes(files)
    except RunError:  # the Hub cannot be asked
        files = []
        missing = download.missing_bytes(download.compact_files().values()) if model else download.WHOLE_DOWNLOAD_BYTES
    placement: Placement | str = "it needs a CUDA card"
    if gpu_memory:
        placement = place_default_pass(full_size_footprint(model == COMPACT, hardware, profile), gpu_memory)
    free = free_disk_bytes(snapshot_folder(load_pin().base))
    return Capacity(missing, free, any(is_fl2va(file.name) for file in files), placement)


def full_size_footprint(compact: bool, hardware: Hardware, profile: Profile) -> Footprint:
    configs = random_configs(full_size=True)
    sources, loras = random_weights(configs, compact)
    blueprint = Blueprint(configs, {"transformer": sources["transformer"].shapes})
    eight_bit = profile.eight_bit_blocks(blueprint.transformer.config.num_layers)
    matmul = next(iter(matmuls_of(hardware, profile, sources["transformer"].formats.values())), None)
    return footprint_of(blueprint, sources, Loras(loras, blueprint.transformer), hardware, matmul, eight_bit)


def place_default_pass(footprint: Footprint, memory: Memory) -> Placement | str:
    demand = Demand(DEFAULT_CLIP.rows, Defaults().steps)
    try:
        return choose_placement(footprint, demand, memory, range(len(footprint.blocks) + 1))
    except RunError as error:
        return str(error)


def choice(pinned: Capacity, compact: Capacity) -> tuple[Literal["ok", "warn"], str]:
    """Recommend the pinned model, unless it does not fit, or its steps would wait for a disk."""
    if pinned.will_run and not (pinned.bytes_read_a_step and compact.will_run):
        return "ok", "the pinned model, which computes what upstream computes: `h3run download`"
    if compact.will_run:
        why = "would read blocks from disk at every step" if pinned.will_run else "does not fit"
        return "ok", f"compact, an approximation, since the pinned model {why}: `h3run download --model {COMPACT}`"
    return "warn", f"neither will run here as things are. `model` {MINI} runs anywhere"
