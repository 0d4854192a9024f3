"""The device, the precision that it runs in, and the memory that is free."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from h3run.errors import InputError
from h3run.loader.profiles import Profile

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
_LEAST_FOR_BF16 = (8, 0)
_LEAST_FOR_FP8 = (8, 9)
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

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
        """A CPU's products round by their thread count. With one, a run alone and under torchrun give the same bits."""
        return torch.get_num_threads() if self.is_cuda or os.environ.get("OMP_NUM_THREADS") else 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """No gradients, this device's threads, and this card as the one that streams and kernels use."""
        callers_threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.no_grad(), torch.cuda.device(self.device) if self.is_cuda else nullcontext():
                yield
        finally:
            torch.set_num_threads(callers_threads)

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)


def choose_hardware(device: str | None, precision: str | None, profile: Profile) -> Hardware:
    chosen = _device(str(device or ("cuda" if torch.cuda.is_available() else "cpu")).lower())
    precision = (precision or ("bf16" if chosen.type == "cuda" else "fp32")).lower()
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}; choose one of: {', '.join(PRECISIONS)}")
    hardware = Hardware(chosen, precision)
    if hardware.is_cuda:
        capability = torch.cuda.get_device_capability(chosen)
        if precision == "bf16" and capability < _LEAST_FOR_BF16:
            raise InputError(f"the {hardware.name} has no bf16: that needs an A100, an RTX 30 card or newer")
        if profile.fp8 and capability < _LEAST_FOR_FP8:
            raise InputError(
                f"the {profile.name} profile needs FP8 (an H100, L40, RTX 40 card or newer), which the "
                f"{hardware.name} does not have. Use --profile exact"
            )
        if profile.fp8 and precision != "bf16":
            raise InputError(f"on a GPU the {profile.name} profile needs --precision bf16")
    return hardware


def _device(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (number and not number.isdecimal()):
        raise InputError(f"unknown device {name!r}; give cpu, cuda, or one card such as cuda:1")
    # Under torchrun or accelerate, each process takes its own card.
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= (cards := torch.cuda.device_count()):
        raise InputError(f"there is no cuda:{index}: torch sees {cards} CUDA cards. `h3run doctor` can say why")
    return torch.device("cuda", index)


def free_gpu_bytes(device: torch.device) -> int:
    """What this process can still allocate, within any cap on its allocator."""
    free, total = torch.cuda.mem_get_info(device)
    cap = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), cap)) - torch.cuda.memory_allocated(device)


def free_ram_bytes() -> int:
    """This process's share of the free RAM, within any container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes == 1:
        return free
    # Count what the node's other workers hold already, so that a share does not depend on who loads first.
    held = {}
    for worker in psutil.Process(os.getppid()).children():
        with suppress(psutil.Error):
            held[worker.pid] = worker.memory_info().rss
    return min(free, (free + sum(held.values())) // processes - held.get(os.getpid(), 0))
