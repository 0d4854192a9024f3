"""A video and its side files, from a list of stored passes."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from h3run.errors import RunError
from h3run.files import file_sha256
from h3run.record import video
from h3run.record.outputs import RunFiles, Saving
from h3run.record.ownership import SideFiles, save_first_frame
from h3run.record.record import Record
from h3run.record.video import Piece
from h3run.record.workspace import Workspace
from h3run.runner.job import Job
from h3run.runner.store import StoredPass
from h3run.schedule import grid
from h3run.schedule.plan import Plan


def publish(job: Job, record: Record, passes: Sequence[StoredPass], files: RunFiles, saving: Saving) -> None:
    workspace, rate = Workspace(files), passes[0].notes.sample_rate
    staged = workspace.staged
    video.join(staged.video, _pieces(passes, job.plan), rate)
    streams = video.streams_of(staged.video)
    record = record.with_result(pictures_sha256=streams.pictures_sha256, sound_sha256=streams.sound_sha256)
    if saving.embed_record:  # which has the streams' hashes, so they had to be made first
        video.join(staged.video, _pieces(passes, job.plan), rate, record.without_paths().model_dump_json())
    staged.record.write_text(record.with_result(video_sha256=file_sha256(staged.video)).as_file(), encoding="utf-8")
    if saving.save_latents:
        _write_latents(staged.latents, passes)
        shutil.copymode(staged.record, staged.latents)  # safetensors makes its files private

    # Files may have appeared in the minutes that the passes took.
    side = SideFiles(files)
    side.check(job.first_frame, saving)
    if files.video.exists() and not saving.overwrite:
        raise RunError(f"{files.video} appeared during the run. Move it, and give the same command again")
    if not side.shows(job.first_frame) or side.is_ours(files.first_frame):
        save_first_frame(job.first_frame, staged.first_frame, files.video)
    workspace.publish()


def _pieces(passes: Sequence[StoredPass], plan: Plan) -> Iterator[Piece]:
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


def _write_latents(path: Path, passes: Sequence[StoredPass]) -> None:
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
