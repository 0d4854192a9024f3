"""Frames and sound in memory."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from h3run.files import scratch_folder
from h3run.media.video import Frames, Sound
from h3run.outputs.naming import DEFAULT_NAME, video_paths
from h3run.outputs.workspace import Workspace
from h3run.record.record import Record
from h3run.record.run_files import RunFiles, Saving
from h3run.runner.destination import Destination, Run
from h3run.runner.job import Job
from h3run.runner.joining import publish, write_video
from h3run.runner.store import StoredPass
from h3run.schedule.grid import FPS
from h3run.schedule.keys import KEYS
from h3run.schedule.plan import Plan


@dataclass(frozen=True, eq=False, repr=False)
class Footage:
    frames: Frames
    """uint8, [frames, height, width, 3], before any codec."""
    sound: Sound
    """float32, [2, samples]."""
    sample_rate: int
    actions: NDArray[np.bool_]
    """[frames, 9]: the keys that the model was told, in the order W A S D I J K L F."""

    def __repr__(self) -> str:
        frames, height, width, _ = self.frames.shape
        return f"<{type(self).__name__} of {width}×{height}, {frames} frames ({frames / FPS:.2f} s)>"


@dataclass(frozen=True, eq=False, repr=False)
class Video(Footage):
    """Its frames and sound are read-only, since what is saved is what its record describes."""

    record: Record
    _job: Job
    _passes: Sequence[StoredPass]

    def __post_init__(self) -> None:
        self.frames.flags.writeable = self.sound.flags.writeable = False

    def save(
        self, path: str | Path, *, overwrite: bool = False, save_latents: bool = False, embed_record: bool = False
    ) -> Run:
        """The same files as `generate` writes."""
        files, saving = (
            RunFiles(video_paths([DEFAULT_NAME], [], path)[0]),
            Saving(overwrite, save_latents, embed_record),
        )
        destination = Destination(self._job, self.record.request, self.record.build, files, saving)
        if destination.check():
            return destination.keep()
        record = self.record.model_copy(update={"request": destination.request})
        with Workspace(files).claimed():
            publish(self._job, record, self._passes, files, saving)
        return Run("ok", files.video, files.record)

    def _repr_html_(self) -> str:
        with scratch_folder() as scratch:
            write_video(scratch / "video.mp4", self._job, self._passes)
            content = base64.b64encode((scratch / "video.mp4").read_bytes()).decode()
        return f'<video controls playsinline src="data:video/mp4;base64,{content}"></video>'


def actions_of(plan: Plan) -> NDArray[np.bool_]:
    """No key is down where keys do not make the clause."""
    return np.array([[key in (keys or "") for key in KEYS] for keys in plan.frame_keys()])
