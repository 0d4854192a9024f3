"""Finished passes, kept on disk until the video is whole. So a run can resume, and its memory does not grow."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save, save_file

from h3run.files import file_sha256, whole_file
from h3run.record.record import PassResult, Routing
from h3run.record.video import Sound
from h3run.schedule import grid
from h3run.schedule.plan import Plan

Arrays = dict[str, NDArray]  # the latents `video` and `audio`, the decoded `sound`, and the `last_frame`


class FinishedPass(BaseModel):
    result: PassResult
    routing: list[Routing]
    seconds: dict[str, float]
    sample_rate: int
    placement: str


def arrays_sha256(*arrays: NDArray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class PassStore:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self.finished: list[FinishedPass] = []
        while len(self.finished) < plan.passes and (found := self._read(len(self.finished))):
            self.finished.append(found)

    def piece(self, index: int) -> Path:
        """The pass's new frames, as a silent MP4."""
        return self._folder / f"{index}.mp4"

    def add(self, finished: FinishedPass, arrays: Arrays) -> None:
        """Call once the next pass's piece is written."""
        index = len(self.finished)
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        notes = {"pass": finished.model_dump_json(), "seal": self._seal(index, arrays)}
        with whole_file(self._arrays_path(index)) as scratch:
            scratch.write_bytes(save(arrays, notes))
        self.finished.append(finished)

    def last_frame(self) -> Image.Image:
        return Image.fromarray(load_file(self._arrays_path(len(self.finished) - 1))["last_frame"])

    def pieces_with_sound(self) -> Iterator[tuple[Path, Sound]]:
        """Each pass's sound starts with its first frame, and fades in across the part that the one before also has."""
        plan, rate = self._plan, self.finished[0].sample_rate
        stride = round(grid.PASS_STRIDE * rate / grid.FPS)
        overlap = np.zeros((2, 0), np.float32)
        for index in range(plan.passes):
            sound = load_file(self._arrays_path(index))["sound"].copy()
            fade = np.linspace(0, 1, overlap.shape[1], dtype=np.float32)
            sound[:, : len(fade)] = overlap * (1 - fade) + sound[:, : len(fade)] * fade
            if index < plan.passes - 1:
                sound, overlap = sound[:, :stride], sound[:, stride:]
            elif plan.num_frames != plan.pass_frames:
                sound = sound[:, : round(plan.num_frames * rate / grid.FPS) - index * stride]
            yield self.piece(index), sound

    def write_latents(self, path: Path) -> None:
        """The passes' latents, one after another along time, gathered on disk."""
        gathered = {}
        for index in range(self._plan.passes):
            arrays = load_file(self._arrays_path(index))
            for name in ("video", "audio"):
                first, second, length, *rest = arrays[name].shape
                if name not in gathered:
                    shape = (first, second, length * self._plan.passes, *rest)
                    with (self._folder / name).open("wb") as file:  # real blocks: a full disk then fails cleanly
                        file.writelines([bytes(arrays[name].nbytes)] * self._plan.passes)
                    gathered[name] = np.memmap(self._folder / name, np.float32, "r+", shape=shape)
                gathered[name][:, :, index * length : (index + 1) * length] = arrays[name]
        save_file(dict(gathered), path)

    def _arrays_path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"

    def _seal(self, index: int, arrays: Arrays) -> str:
        return file_sha256(self.piece(index)) + arrays_sha256(*(arrays[name] for name in sorted(arrays)))

    def _read(self, index: int) -> FinishedPass | None:
        path = self._arrays_path(index)
        with suppress(OSError, SafetensorError, KeyError, ValueError), safe_open(path, "np") as file:
            if file.metadata()["seal"] == self._seal(index, load_file(path)):
                return FinishedPass.model_validate_json(file.metadata()["pass"])
        return None
