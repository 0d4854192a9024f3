"""One video, and one file of latents, from a list of stored passes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from h3run.record.video import Piece
from h3run.runner.store import StoredPass
from h3run.schedule import grid
from h3run.schedule.plan import Plan


def pieces(passes: Sequence[StoredPass], plan: Plan) -> Iterator[Piece]:
    """Each pass's sound starts with its first frame, and fades in across the part that the one before also has."""
    rate = passes[0].notes.sample_rate
    stride = round(grid.PASS_STRIDE * rate / grid.FPS)
    overlap = np.zeros((2, 0), np.float32)
    for index, stored in enumerate(passes):
        sound = stored.array("sound").copy()
        fade = np.linspace(0, 1, overlap.shape[1], dtype=np.float32)
        sound[:, : len(fade)] = overlap * (1 - fade) + sound[:, : len(fade)] * fade
        if index < plan.passes - 1:
            sound, overlap = sound[:, :stride], sound[:, stride:]
        elif plan.num_frames != plan.pass_frames:
            sound = sound[:, : round(plan.num_frames * rate / grid.FPS) - index * stride]
        first, end = (
            frame - index * grid.PASS_STRIDE for frame in grid.new_frames(index, plan.passes, plan.num_frames)
        )
        yield Piece(stored.array("mp4").tobytes(), range(first, end), sound)


def write_latents(path: Path, passes: Sequence[StoredPass]) -> None:
    """The passes' latents, one after another along time, gathered on disk beside `path`."""
    gathered = {}
    for name in ("video", "audio"):
        like, scratch = passes[0].array(name), path.with_name(f"{name}.latents")
        first, second, length, *rest = like.shape
        with scratch.open("wb") as file:  # real blocks: a full disk then fails cleanly
            file.writelines([bytes(like.nbytes)] * len(passes))
        gathered[name] = np.memmap(scratch, np.float32, "r+", shape=(first, second, length * len(passes), *rest))
        for index, stored in enumerate(passes):
            gathered[name][:, :, index * length : (index + 1) * length] = stored.array(name)
    save_file(dict(gathered), path)
