"""Finished passes on disk, each whole in one file. So a run can resume, and its memory does not grow."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from h3run.files import arrays_sha256, json_sha256, whole_file
from h3run.record.record import Build
from h3run.runner.one_pass import Pass, PassNotes
from h3run.runner.request import PassRequest

Arrays = Mapping[str, NDArray]


@dataclass(frozen=True)
class StoredPass:
    path: Path
    notes: PassNotes
    reused: bool

    def array(self, name: str) -> NDArray:
        """The latents `video` and `audio`, the `sound`, the `last_frame`, or the bytes of the silent `mp4`."""
        with safe_open(self.path, "np") as file:
            return file.get_tensor(name)


class PassStore:
    """A pass lies under the hash of its request, and of all else that decides its bits."""

    def __init__(self, folder: Path, build: Build) -> None:
        self._folder, self._build = folder, build.bearing_on_bits()

    def find(self, request: PassRequest, kernels: Mapping[str, str]) -> StoredPass | None:
        """Nothing, if it is damaged in any way."""
        path = self._path(request, kernels)
        with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError), safe_open(path, "np") as file:
            notes = file.metadata()["notes"]
            if file.metadata()["seal"] == _seal(path, notes, load_file(path)):
                return StoredPass(path, PassNotes.model_validate_json(notes), reused=True)
        return None

    def add(self, request: PassRequest, made: Pass, mp4: bytes) -> StoredPass:
        path, notes = self._path(request, made.notes.made.kernels or {}), made.notes.model_dump_json()
        arrays = {
            "video": made.video_latents,
            "audio": made.audio_latents,
            "sound": made.sound,
            "last_frame": made.frames[-1],
            "mp4": np.frombuffer(mp4, np.uint8),
        }
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        with whole_file(path) as scratch:
            scratch.write_bytes(save(arrays, {"notes": notes, "seal": _seal(path, notes, arrays)}))
        return StoredPass(path, made.notes, reused=False)

    def _path(self, request: PassRequest, kernels: Mapping[str, str]) -> Path:
        return self._folder / f"{json_sha256([request.sha256, self._build, kernels])[:32]}.safetensors"


def _seal(path: Path, notes: str, arrays: Arrays) -> str:
    described = {name: [array.shape, str(array.dtype), arrays_sha256(array)] for name, array in arrays.items()}
    return json_sha256([path.name, notes, described])
