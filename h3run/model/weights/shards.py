"""Tensors from safetensors files, read ahead of their use."""

import json
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from h3run.errors import InputError, RunError
from h3run.loader.digests import version_of
from h3run.model.memory.pinning import read_buffer
from h3run.model.weights.quantized import Format
from h3run.model.weights.tensors import Wanted
from h3run.parallel.group import ALONE, Group
from h3run.parallel.processes import Processes

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32, "I64": torch.int64}
_PIECE_BYTES = 2**24
_PIECES_AHEAD = 64  # more than a block, or a layer of the text encoder
_LEAST_FOR_A_THREAD = 2**20
_THREADS = 8
READ_AHEAD_BYTES = _PIECES_AHEAD * _PIECE_BYTES  # for a whole group


@dataclass(frozen=True)
class _Span:
    """Bytes of a file. Some are read long after the file was hashed, so one that has changed is refused."""

    path: Path
    version: object
    start: int
    size: int

    def part(self, start: int, most: int) -> "_Span":
        return replace(self, start=self.start + start, size=min(most, self.size - start))

    def read_into(self, buffer: Tensor) -> Tensor:
        # Not through a mapping: on a network disk, copies from one are reported 10 to 15 times slower.
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.start)
            file.readinto(buffer.numpy().data[: self.size])
            if version_of(os.fstat(file.fileno())) == self.version:
                return buffer[: self.size]
        raise RunError(f"{self.path} changed after it was hashed. Restore it, and start again")

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.size, dtype=torch.uint8))


class Shards:
    """The safetensors files of one component."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.formats: dict[str, Format] = {}
        self.metadata: dict[str, str] = {}
        self._spans: dict[str, _Span] = {}
        self._dtypes: dict[str, str] = {}
        for path in self.paths:
            self._add(path)

    def read(
        self, groups: Sequence[Wanted], device: torch.device, readers: Group = ALONE
    ) -> Generator[dict[str, Any], None, None]:
        spans = [piece for group in groups for name in group for piece in self._pieces(name)]
        with closing(_on_the_device(spans, device, readers)) as pieces:
            for group in groups:
                yield {name: self._assemble(name, dtype, device, pieces) for name, dtype in group.items()}

    def read_rows(self, name: str, rows: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        span = self._spans[name]
        size = span.size // self.shapes[name][0]
        content = torch.stack([span.part(row * size, size).read() for row in rows.tolist()])
        return content.view(self.dtype(name)).to(device, dtype)

    def _add(self, path: Path) -> None:
        try:
            # safetensors checks the header, but does not tell where a tensor lies.
            with safe_open(path, "np"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start, version = file.tell(), version_of(os.fstat(file.fileno()))
        except SafetensorError as error:
            raise InputError(f"{path} is cut short, damaged or not a safetensors file ({error})") from None
        self.metadata |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if name in self._spans:
                raise InputError(f"the tensor {name} is in both {self._spans[name].path} and {path}")
            start, end = entry["data_offsets"]
            self._spans[name] = _Span(path, version, data_start + start, end - start)
            self.shapes[name], self._dtypes[name] = tuple(entry["shape"]), entry["dtype"]

    def path(self, name: str) -> Path:
        return self._spans[name].path

    def dtype(self, name: str) -> torch.dtype:
        if (stored := self._dtypes[name]) not in _DTYPES:
            raise InputError(f"{self._spans[name].path} has {name} as {stored}, which h3run does not read")
        return _DTYPES[stored]

    def _pieces(self, name: str) -> list[_Span]:
        span = self._spans[name]
        return [span.part(start, _PIECE_BYTES) for start in range(0, span.size, _PIECE_BYTES)]

    def _assemble(self, name: str, dtype: torch.dtype, device: torch.device, pieces: Iterator[Tensor]) -> Tensor:
        tensor = torch.empty(self.shapes[name], dtype=dtype, device=device)
        unfilled = tensor.view(-1)
        while len(unfilled):
            values = next(pieces).view(self.dtype(name))
            unfilled[: len(values)] = values  # converted on the device, which is quicker at it
            unfilled = unfilled[len(values) :]
        return tensor


def _on_the_device(spans: Sequence[_Span], device: torch.device, readers: Group) -> Generator[Tensor, None, None]:
    """Each span's bytes on the device. The processes take turns to read one, so that a node reads its files once."""
    with closing(_read_ahead(spans[readers.rank :: readers.size], device)) as own:
        for owner, span in zip(cycle(range(readers.size)), spans):
            is_own = owner == readers.rank
            piece = next(own).to(device) if is_own else torch.empty(span.size, dtype=torch.uint8, device=device)
            yield readers.broadcast(piece, owner)


def _read_ahead(spans: Sequence[_Span], device: torch.device) -> Generator[Tensor, None, None]:
    """Each span's bytes, which last until the next is asked for. Threads read the large ones into a ring of buffers."""
    large = (span for span in spans if span.size >= _LEAST_FOR_A_THREAD)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        ring: deque[tuple[Tensor, Future[Tensor]]] = deque()
        for span in islice(large, max(_PIECES_AHEAD // Processes.launched().group_size, 1)):
            buffer = read_buffer(_PIECE_BYTES, device)
            ring.append((buffer, pool.submit(span.read_into, buffer)))
        for span in spans:
            if span.size < _LEAST_FOR_A_THREAD:
                yield span.read()
                continue
            buffer, arrival = ring.popleft()
            yield arrival.result()
            if following := next(large, None):
                ring.append((buffer, pool.submit(following.read_into, buffer)))
    finally:
        pool.shutdown(cancel_futures=True)
