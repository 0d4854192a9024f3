"""Finished passes, each whole in one sealed file. So a run can resume or reuse, and its memory does not grow."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from h3run.caches import PASSES
from h3run.files import arrays_sha256, json_sha256, whole_file
from h3run.record.record import Attempt, Build
from h3run.runner.one_pass import MadePass, Pass
from h3run.runner.request import PassRequest

Arrays = Mapping[str, NDArray]


@dataclass(frozen=True)
class StoredPass:
    content: Path | bytes
    made: MadePass
    reused: bool
    attempts: Sequence[Attempt] = ()  # in one video, of which this one was kept

    def array(self, name: str) -> NDArray:
        """The latents `video` and `audio`, the `sound`, the `last_frame`, or the bytes of the silent `mp4`."""
        return load(self.content.read_bytes() if isinstance(self.content, Path) else self.content)[name]


class PassStore:
    """A pass lies under the hash of its request, and of all else that decides its bits.

    A run has its own copy of each, in `folder` or else in memory, since the cache may drop one at any time.
    """

    def __init__(self, folder: Path | None, build: Build, reuse: bool) -> None:
        self._folder, self._build, self._reuse = folder, build.bearing_on_bits(), reuse

    def find(self, request: PassRequest, kernels: Mapping[str, str]) -> StoredPass | None:
        """Nothing, if it is damaged in any way."""
        name = self._name(request, kernels)
        if self._folder and (own := _unsealed(self._folder / name)):
            return StoredPass(self._folder / name, own[1], reused=True)
        cached = None
        with suppress(OSError):
            cached = _unsealed(PASSES.used(name)) if self._reuse else None
        return cached and StoredPass(self._keep(name, cached[0]), cached[1], reused=True)

    def add(self, request: PassRequest, finished: Pass, mp4: bytes) -> StoredPass:
        name = self._name(request, finished.made.kernels)
        arrays = {
            "video": finished.video_latents,
            "audio": finished.audio_latents,
            "sound": finished.sound,
            "last_frame": finished.frames[-1],
            "mp4": np.frombuffer(mp4, np.uint8),
            "made": np.frombuffer(finished.made.model_dump_json().encode(), np.uint8),
        }
        arrays = {part: np.ascontiguousarray(array) for part, array in arrays.items()}
        content = save(arrays | {"seal": np.frombuffer(_seal(name, arrays), np.uint8)})
        try:
            return StoredPass(self._keep(name, content), finished.made, reused=False)
        finally:  # even if the video's own disk is full
            if self._reuse:
                PASSES.add(name, len(content), lambda path: path.write_bytes(content))

    def _keep(self, name: str, content: bytes) -> Path | bytes:
        if self._folder is None:
            return content
        with whole_file(self._folder / name) as scratch:
            scratch.write_bytes(content)
        return self._folder / name

    def _name(self, request: PassRequest, kernels: Mapping[str, str]) -> str:
        # A run that must make its passes afresh does not find those that an interrupted one took from the cache.
        return f"{json_sha256([request.sha256, self._build, kernels, self._reuse])[:32]}.safetensors"


class ReadOnlyStore(PassStore):
    """It finds passes, and copies none into its folder."""

    def _keep(self, name: str, content: bytes) -> bytes:
        return content


def _unsealed(path: Path) -> tuple[bytes, MadePass] | None:
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):
        arrays = load(content := path.read_bytes())
        if arrays.pop("seal").tobytes() == _seal(path.name, arrays):
            return content, MadePass.model_validate_json(arrays["made"].tobytes())
    return None


def _seal(name: str, arrays: Arrays) -> bytes:
    described = {part: [array.shape, str(array.dtype), arrays_sha256(array)] for part, array in arrays.items()}
    return json_sha256([name, described]).encode()
