"""A video and its side files, from a list of stored passes."""

import shutil
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from h3run.errors import RunError
from h3run.files import file_sha256
from h3run.media import video
from h3run.media.prefix import faded_in
from h3run.media.video import Piece, Sound, Soundtrack
from h3run.outputs.ownership import SideFiles, save_first_frame
from h3run.outputs.workspace import Workspace
from h3run.record.record import Record
from h3run.record.run_files import RunFiles, Saving
from h3run.runner.job import Job
from h3run.runner.store import StoredPass
from h3run.schedule import grid
from h3run.schedule.plan import Plan


def publish(job: Job, record: Record, passes: Sequence[StoredPass], files: RunFiles, saving: Saving) -> None:
    workspace = Workspace(files)
    staged = workspace.staged
    write_video(staged.video, job, passes)
    streams = video.streams_of(staged.video)
    record = record.with_result(pictures_sha256=streams.pictures_sha256, sound_sha256=streams.sound_sha256)
    if saving.embed_record:  # which has the streams' hashes, so they had to be made first
        write_video(staged.video, job, passes, record.without_paths().model_dump_json())
    if job.kept and file_sha256(job.kept.video) != job.kept.file_sha256:
        raise RunError(f"{job.kept.video} was changed during the run. Put it back, and give the same command again")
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


def write_video(path: Path, job: Job, passes: Sequence[StoredPass], comment: str | None = None) -> None:
    """`path` is in a scratch folder."""
    plan, rate = job.plan, passes[0].notes.sample_rate
    pieces: Iterable[Piece] = (
        Piece(stored.array("mp4").tobytes(), shown_frames_of(plan, index)) for index, stored in enumerate(passes)
    )
    sound = Soundtrack(rate, map(SoundJoiner(plan).add, passes))
    if job.kept:
        pieces = chain([job.kept.pictures(job.first_frame.size, path.with_name("kept.mp4"))], pieces)
        sound = job.kept.soundtrack(sound.blocks, rate, plan.num_frames)
    video.join(path, pieces, sound, comment)


def shown_frames_of(plan: Plan, pass_index: int) -> range:
    """Counted within the pass."""
    return range(*(frame - plan.pass_start(pass_index) for frame in plan.new_frames(pass_index)))


class SoundJoiner:
    """Each pass's sound starts with its first frame, and fades in across the part that the one before also has."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._passes, self._overlap = plan, 0, np.zeros((2, 0), np.float32)

    def add(self, stored: StoredPass) -> Sound:
        """Up to where the next pass's starts."""
        plan, rate = self._plan, stored.notes.sample_rate
        stride, frames = round(grid.PASS_STRIDE * rate / grid.FPS), plan.num_frames - plan.pass_start(0)
        sound, start = faded_in(stored.array("sound"), self._overlap), self._passes * stride
        self._passes, self._overlap = self._passes + 1, sound[:, stride:]
        if self._passes < plan.passes:
            return sound[:, :stride]
        return sound if frames == plan.pass_frames else sound[:, : round(frames * rate / grid.FPS) - start]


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
