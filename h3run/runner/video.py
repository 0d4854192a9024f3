"""Frames and sound in memory."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from h3run.errors import InputError
from h3run.files import scratch_folder
from h3run.media.video import Frames, Sound
from h3run.outputs.destination import Run, Saving
from h3run.outputs.naming import DEFAULT_NAME, video_paths
from h3run.outputs.workspace import Workspace
from h3run.record.record import Record
from h3run.runner.chain import Chain
from h3run.runner.joining import SoundJoiner, publish, write_video
from h3run.runner.shot import Shot
from h3run.runner.store import StoredPass
from h3run.schedule.grid import FPS
from h3run.schedule.keys import KEYS
from h3run.schedule.plan import Plan


@dataclass(frozen=True, eq=False, repr=False)
class Video:
    """A whole one, or a pass's or a step's part. A whole one is read-only, since its record describes its frames."""

    frames: Frames
    """uint8, [frames, height, width, 3], before any codec."""
    sound: Sound
    """float32, [2, samples]."""
    sample_rate: int
    actions: NDArray[np.bool_]
    """[frames, 9]: the keys that the model was told, in the order W A S D I J K L F."""
    record: Record | None = None
    _made_of: tuple[Shot, Sequence[StoredPass]] | None = None

    def __post_init__(self) -> None:
        if self.record:
            self.frames.flags.writeable = self.sound.flags.writeable = False

    def __repr__(self) -> str:
        frames, height, width, _ = self.frames.shape
        return f"<Video of {width}×{height}, {frames} frames ({frames / FPS:.2f} s)>"

    def save(
        self, path: str | Path, *, overwrite: bool = False, save_latents: bool = False, embed_record: bool = False
    ) -> Run:
        """The same files as `generate` writes."""
        if self.record is None or self._made_of is None:
            raise InputError("this is only a part of a video, so it has no record. Use a whole one, or its episode")
        return save(*self._made_of, self.record, path, Saving(overwrite, save_latents, embed_record))

    def _repr_html_(self) -> str | None:
        if self._made_of is None:
            return None
        with scratch_folder() as scratch:
            write_video(scratch / "video.mp4", *self._made_of)
            content = base64.b64encode((scratch / "video.mp4").read_bytes()).decode()
        return f'<video controls playsinline src="data:video/mp4;base64,{content}"></video>'


def save(shot: Shot, passes: Sequence[StoredPass], asked: Record, path: str | Path, saving: Saving) -> Run:
    destination = shot.destination(asked, video_paths([DEFAULT_NAME], [], path)[0], saving)
    if destination.check():
        return destination.keep()
    with Workspace(destination.files).claimed():
        return publish(shot, passes, destination)


def parts_of(shot: Shot, chain: Chain) -> Iterator[tuple[StoredPass, Video]]:
    """Each pass, with the part of the video that it shows."""
    plan, actions, joiner = shot.plan, actions_of(shot.plan), SoundJoiner(shot.plan)
    for planned, (stored, frames) in zip(plan.chain, chain.passes_with_frames(shot), strict=True):
        shown, told = planned.shown, actions[slice(*(frame - plan.kept_frames for frame in planned.frames))]
        yield stored, Video(frames[shown.start : shown.stop], joiner.add(stored), stored.made.sample_rate, told)


def rendered(shot: Shot, chain: Chain) -> tuple[list[StoredPass], Video]:
    """All of a shot's new frames, in an array of their own."""
    plan, passes, sounds = shot.plan, [], []
    frames = np.empty((plan.num_frames - plan.kept_frames, *shot.size[::-1], 3), np.uint8)
    for planned, (stored, part) in zip(plan.chain, parts_of(shot, chain), strict=True):
        frames[slice(*(frame - plan.kept_frames for frame in planned.frames))] = part.frames
        passes.append(stored)
        sounds.append(part.sound)
    lead = round(part.sample_rate / FPS) if plan.kept_frames else 0  # the sound of the frame that it starts from
    return passes, Video(frames, np.hstack(sounds)[:, lead:], part.sample_rate, actions_of(plan))


def actions_of(plan: Plan) -> NDArray[np.bool_]:
    """Of the new frames. No key is down where keys do not make the clause."""
    return np.array([[key in (keys or "") for key in KEYS] for keys in plan.frame_keys()[plan.kept_frames :]])
