"""A video and its side files, from a list of stored passes."""

import shutil
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from h3run.errors import RunError
from h3run.files import file_sha256
from h3run.media import video
from h3run.media.prefix import faded_in
from h3run.media.video import Piece, Sound, Soundtrack
from h3run.outputs.destination import Destination, Run
from h3run.outputs.ownership import save_image
from h3run.outputs.workspace import Workspace
from h3run.runner.recording import with_passes
from h3run.runner.shot import Shot
from h3run.runner.store import StoredPass
from h3run.schedule import grid
from h3run.schedule.plan import Plan

_FADE_SECONDS = 0.05  # all that two chained passes of 124 frames share


def publish(shot: Shot, passes: Sequence[StoredPass], destination: Destination) -> Run:
    files, saving = destination.files, destination.saving
    image_paths, workspace = {name: files.images[name] for name in shot.images}, Workspace(files)
    record = with_passes(destination.asked, shot.plan, passes).naming(image_paths)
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
    for name, image in shot.images.items():
        if not side.shows(image_paths[name], image) or side.is_ours(image_paths[name]):
            save_image(image, staged.images[name], files.video)
    workspace.publish()
    return Run("ok", files.video, files.record, reused_passes=sum(stored.reused for stored in passes))


def write_video(path: Path, shot: Shot, passes: Sequence[StoredPass], comment: str | None = None) -> None:
    """`path` is in a scratch folder."""
    plan, rate = shot.plan, passes[0].made.sample_rate
    pieces: Iterable[Piece] = (
        Piece(stored.array("mp4").tobytes(), planned.shown) for planned, stored in zip(plan.chain, passes, strict=True)
    )
    sound = Soundtrack(rate, map(SoundJoiner(plan).add, passes))
    if shot.kept:
        pieces = chain([shot.kept.pictures(shot.first_frame.size, path.with_name("kept.mp4"))], pieces)
        sound = shot.kept.soundtrack(sound.blocks, rate, plan.num_frames)
    video.join(path, pieces, sound, comment)


class SoundJoiner:
    """Each pass's sound starts with its first frame, and fades in over what the one before has from there on."""

    def __init__(self, plan: Plan) -> None:
        self._chain, self._passes, self._overlap = plan.chain, 0, np.zeros((2, 0), np.float32)

    def add(self, stored: StoredPass) -> Sound:
        """Up to where the next pass's starts."""
        rate, (planned, *following) = stored.made.sample_rate, self._chain[self._passes : self._passes + 2]

        def samples_until(frame: int) -> int:
            """Both ends are rounded on the first pass's clock, so that no error adds up."""
            start, end = (round((it - self._chain[0].start) * rate / grid.FPS) for it in (planned.start, frame))
            return end - start

        sound, self._passes = faded_in(stored.array("sound"), self._overlap), self._passes + 1
        if following:
            end = samples_until(following[0].start)
            self._overlap = sound[:, end : end + round(_FADE_SECONDS * rate)]
            return sound[:, :end]
        is_one_whole_pass = len(self._chain) == 1 and planned.shown.stop == planned.pass_frames
        return sound if is_one_whole_pass else sound[:, : samples_until(planned.frames[1])]


def _write_latents(path: Path, passes: Sequence[StoredPass]) -> None:
    """The passes' latents, one after another along time, gathered on disk beside `path`."""
    gathered = {}
    for name in ("video", "audio"):
        lengths, scratch = [], path.with_name(f"{name}.latents")
        with scratch.open("wb") as file:  # real blocks: a full disk then fails cleanly
            for stored in passes:
                file.write(bytes((latents := stored.array(name)).nbytes))
                lengths.append(latents.shape[2])
        gathered[name] = np.memmap(
            scratch, np.float32, "r+", shape=(*latents.shape[:2], sum(lengths), *latents.shape[3:])
        )
        for stored, (start, end) in zip(passes, pairwise(accumulate(lengths, initial=0)), strict=True):
            gathered[name][:, :, start:end] = stored.array(name)
    save_file(dict(gathered), path)
