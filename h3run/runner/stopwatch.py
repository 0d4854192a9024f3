"""Seconds for each stage, and the peak of GPU memory."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from h3run.model.hardware import Hardware


class Stopwatch:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.seconds: dict[str, float] = defaultdict(float)
        if hardware.is_cuda:
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(hardware.device)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._hardware.synchronize()
        self.seconds[name] += time.perf_counter() - started

    @property
    def peak_gpu_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._hardware.device) if self._hardware.is_cuda else None
