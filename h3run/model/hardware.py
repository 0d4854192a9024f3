"""The device, the precision that it runs in, and the memory that is free."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from threading import RLock

import torch

from h3run import internals
from h3run.errors import InputError
from h3run.model.driver import why_no_card
from h3run.model.memory.placement import Memory
from h3run.model.memory.ram import free_ram_bytes
from h3run.model.profiles import Profile
from h3run.parallel.group import ALONE, Group
from h3run.parallel.processes import Processes

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
_LEAST_FOR_BF16 = (8, 0)
_LEAST_FOR_FP8 = (8, 9)

TORCH_LOCK = RLock()
"""Held while a model runs: streamed layers share their buffers, and torch's settings are the whole process's."""


def _cpu_threads() -> int:
    """A CPU's matmuls round by their thread count. With one, a run alone and under torchrun give the same bits."""
    with TORCH_LOCK:
        return torch.get_num_threads() if os.environ.get("OMP_NUM_THREADS") else 1


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    group: Group = ALONE
    cpu_threads: int = field(default_factory=_cpu_threads)  # fixed here, since the build names it

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.is_cuda:
            return torch.cuda.get_device_name(self.device)
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, threads: {self.threads})"

    @property
    def threads(self) -> int:
        return torch.get_num_threads() if self.is_cuda else self.cpu_threads

    @property
    def idle_cards(self) -> int:
        """The number of cards that a lone process leaves unused."""
        return torch.cuda.device_count() - 1 if self.is_cuda and Processes.launched().count == 1 else 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """One thread at a time, with no gradients, this device's threads, and this card for streams and kernels."""
        with TORCH_LOCK, torch.no_grad(), ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            if self.is_cuda:
                stack.enter_context(torch.cuda.device(self.device))
            if self.dtype == torch.float32:  # by default a GPU's convolutions keep 10 of float32's 23 bits
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            yield

    def matmuls_for(self, profile: Profile) -> list[str]:
        """The profile's 8-bit matmuls that this device has. A CPU imitates FP8."""
        has_fp8 = not self.is_cuda or torch.cuda.get_device_capability(self.device) >= _LEAST_FOR_FP8
        return [matmul for matmul in profile.matmuls if has_fp8 or matmul != "fp8"]

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def release_memory(self) -> None:
        """Empty torch's caches of GPU memory and pinned RAM, which would otherwise not count as free."""
        if self.is_cuda:
            gc.collect()
            self.synchronize()
            torch.cuda.empty_cache()
            internals.empty_pinned_cache()

    def free_memory(self) -> Memory:
        self.release_memory()
        return Memory(_free_gpu_bytes(self.device) if self.is_cuda else None, free_ram_bytes())


def choose_hardware(device: str | None, precision: str | None, profile: Profile) -> Hardware:
    chosen = choose_device(device)
    precision = (precision or ("bf16" if chosen.type == "cuda" else "fp32")).lower()
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}; choose one of: {', '.join(PRECISIONS)}")
    hardware = Hardware(chosen, precision, Processes.launched().group())
    if hardware.is_cuda:
        capability = torch.cuda.get_device_capability(chosen)
        if precision == "bf16" and capability < _LEAST_FOR_BF16:
            raise InputError(f"the {hardware.name} has no bf16: that needs an A100, an RTX 30 card or newer")
        if profile.matmuls and not hardware.matmuls_for(profile):
            raise InputError(
                f"the {profile.name} profile needs FP8 (an H100, L40, RTX 40 card or newer), which the "
                f"{hardware.name} does not have. Set `profile` to exact, int8 or fast"
            )
        if profile.matmuls and precision != "bf16":
            raise InputError(f"on a GPU the {profile.name} profile needs `precision` bf16")
    return hardware


def choose_device(asked: str | None) -> torch.device:
    name, processes = str(asked or ("cuda" if torch.cuda.is_available() else "cpu")).lower(), Processes.launched()
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (number and not number.isdecimal()):
        raise InputError(f"unknown device {name!r}; give cpu, cuda, or one card such as cuda:1")
    if processes.group_size > 1 and (number or processes.count_on_node > torch.cuda.device_count()):
        raise InputError(
            f"`gpus` needs a card for each of {processes.count_on_node} processes, and torch sees "
            f"{torch.cuda.device_count()}. Choose cards with CUDA_VISIBLE_DEVICES, not with a number in `device`"
        )
    # Under a launcher, each process takes its own card.
    index = int(number or processes.rank_on_node)
    # A driver that is too old still counts its cards.
    if index >= (cards := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        raise InputError(f"there is no cuda:{index}, since torch sees {cards} CUDA cards: {why_no_card()}")
    return torch.device("cuda", index)


def _free_gpu_bytes(device: torch.device) -> int:
    """What this process can still allocate, within any cap on its allocator."""
    free, total = torch.cuda.mem_get_info(device)
    cap = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), cap)) - torch.cuda.memory_allocated(device)
