"""A job's place on disk: whether its video is there already, and whether it may be written."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from h3run.errors import InputError
from h3run.files import file_sha256
from h3run.media.video import embedded_record
from h3run.outputs.ownership import SideFiles
from h3run.outputs.workspace import Workspace
from h3run.progress import log
from h3run.record.differences import build_differences, run_differences
from h3run.record.record import Build, Record, Request
from h3run.record.run_files import InTheWay, RunFiles, Saving
from h3run.runner.job import Job, image_paths


@dataclass(frozen=True)
class Run:
    """`skipped`: the video was there already, made from the same request. `busy`: another process is making it."""

    status: Literal["ok", "skipped", "busy", "failed"]
    video: Path
    record: Path
    error: str | None = None
    reused_passes: int = 0

    @property
    def is_finished(self) -> bool:
        return self.status in ("ok", "skipped")

    def read_record(self) -> Record:
        return RunFiles(self.video).read_record()


@dataclass(frozen=True)
class Destination:
    job: Job
    asked: Request
    build: Build
    files: RunFiles
    saving: Saving

    @property
    def request(self) -> Request:
        """As the record beside this video has it."""
        timeline = self.asked.timeline | {"first_frame": self.files.first_frame.name}
        return self.asked.model_copy(update={"timeline": timeline})

    def check(self, inputs: Collection[Path] = ()) -> bool:
        """Refuse a run that would lose a file. True if the video is there already and is to be kept.

        `inputs` are the resolved paths of the images of a whole batch.
        """
        job, files, saving = self.job, self.files, self.saving
        if job.kept:
            refuse_replacing(job.kept.video, files)
        if files.video.is_file() and not saving.overwrite:
            self._require_finished(SideFiles(files))
            return True
        if files.video.is_file() and saving.is_batch and self._would_come_out_the_same():
            return True
        files.check_writable()
        side = SideFiles(files)
        side.check(job.first_frame, saving, inputs or image_paths([job.timeline]))
        may_replace = saving.overwrite or Workspace(files).finished_passes  # an interrupted run is about to finish
        if not may_replace and (orphan := next(filter(side.is_ours, (files.latents, files.overlay)), None)):
            raise InTheWay(f"{orphan} is left from an earlier video. Move it, or replace it with `overwrite`")
        files.check_room(job.disk_bytes)
        return False

    def keep(self) -> Run:
        """For a video that is finished already."""
        Workspace(self.files).tidy()
        return Run("skipped", self.files.video, self.files.record)

    def tell_of_other_builds(self) -> None:
        """Their passes have other bits, so they are made again. They stay until the video is finished."""
        workspace = Workspace(self.files)
        if not (passes := workspace.finished_passes):
            return
        attempts = workspace.attempts
        differences = [build_differences(it.build, self.build) for it in attempts if not self._differences(it)]
        if not attempts:
            differences = [["an earlier release"]]
        if differences and all(differences):
            log.warning(
                f"{self.files.video}: its finished passes ({passes}) are from another build "
                f"({'; '.join(differences[0])}), so it starts again. To go on from them, stop now and use that build"
            )

    def _would_come_out_the_same(self) -> bool:
        side = SideFiles(self.files)
        if side.record is None or build_differences(side.record.build, self.build):
            return False
        with suppress(InputError):
            self._require_finished(side)
            return self.saving.embed_record or embedded_record(self.files.video) is None
        return False

    def _require_finished(self, side: SideFiles) -> None:
        files = self.files

        def refusal(reason: str) -> str:
            return f"{files.video} exists, and {reason}. Choose another `out`, or replace it with `overwrite`"

        if side.record is None:
            raise InTheWay(refusal("has no record that can be read"))
        if differing := self._differences(side.record):
            raise InputError(refusal(f"was made from another request, which differs in: {', '.join(differing)}"))
        if side.record.result.video_sha256 != file_sha256(files.video):
            raise InTheWay(refusal("does not match a record beside it"))
        if self.saving.embed_record and embedded_record(files.video) is None:
            raise InputError(refusal("has no record inside it"))
        if self.saving.save_latents and not side.is_ours(files.latents):
            raise InTheWay(refusal("its latents were not saved"))

    def _differences(self, record: Record) -> list[str]:
        return run_differences(record, self.request, self.build, self.job.parent)


def refuse_replacing(original: Path, files: RunFiles) -> None:
    """For a video that is made from another, which must stay as it is, with its side files."""
    records = {os.path.realpath(RunFiles(video).record) for video in (original, original.resolve())}
    is_written = original.exists() and any(
        path.exists() and path.samefile(original) for path in (files.video, files.overlay)
    )
    if is_written or os.path.realpath(files.record) in records:
        raise InputError(f"{files.video} would replace {original}, or its record. Choose another `out`")
