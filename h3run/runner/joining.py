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
from h3run.outputs.destination import Destination, Run
from h3run.outputs.ownership import save_first_frame
from h3run.outputs.workspace import Workspace
from h3run.runner.recording import with_passes
from h3run.runner.shot import Shot
from h3run.runner.store import StoredPass
from h3run.schedule import grid
from h3run.schedule.plan import Plan


def publish(shot: Shot, passes: Sequence[StoredPass], destination: Destination) -> Run:
    files, saving = destination.files, destination.saving
    record, workspace = with_passes(destination.asked, shot.plan, passes).naming(files.first_frame), Workspace(files)
    staged = workspace.staged
    write_video(staged.video, shot, passes)
    streams = video.streams_of(staged.video)
    record = record.with_result(pictures_sha256=streams.pictures_sha256, sound_sha256=streams.sound_sha256)
    if saving.embed_record:  # which has the streams' hashes, so they had to be made first
        write_video(staged.video, shot, passes, record.without_paths().model_dump_json())
    if shot.kept and file_sha256(shot.kept.video) != shot.kept.file_sha256:
        raise RunError(f"{shot.kept.video} was changed during the run. Put it back, and give the same command again")
    staged.record.write_text(record.with_result(video_sha256=file_sha256(staged.video)).as_file(), encoding="utf-8")
    if saving.save_latents:
        _write_latents(staged.latents, passes)
        shutil.copymode(staged.record, staged.latents)  # safetensors makes its files private

    side = destination.check_again()
    if not side.shows(shot.first_frame) or side.is_ours(files.first_frame):
        save_first_frame(shot.first_frame, staged.first_frame, files.video)
    workspace.publish()
    return Run("ok", files.video, files.record, reused_passes=sum(stored.reused for stored in passes))


def write_video(path: Path, shot: Shot, passes: Sequence[StoredPass], comment: str | None = None) -> None:
    """`path` is in a scratch folder."""
    plan, rate = shot.plan, passes[0].made.sample_rate
    pieces: Iterable[Piece] = (
        Piece(stored.array("mp4").tobytes(), shown_frames_of(plan, index)) for index, stored in enumerate(passes)
    )
    sound = Soundtrack(rate, map(SoundJoiner(plan).add, passes))
    if shot.kept:
        pieces = chain([shot.kept.pictures(shot.first_frame.size, path.with_name("kept.mp4"))], pieces)
        sound = shot.kept.soundtrack(sound.blocks, rate, plan.num_frames)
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
        plan, rate = self._plan, stored.made.sample_rate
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
