"""The one place that decides whether a video is there already, and whether its paths may be written."""

import os
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

from PIL import Image

from h3run.errors import InputError, RunError
from h3run.files import file_sha256
from h3run.media.video import embedded_record
from h3run.outputs.ownership import SideFiles, is_own_page
from h3run.outputs.workspace import Workspace
from h3run.progress import log
from h3run.record.differences import build_differences, run_differences
from h3run.record.record import Record
from h3run.record.run_files import RunFiles
from h3run.resources import free_disk_bytes, nearest_existing

_MP4_SUFFIXES = [f".{m}{p}4" for m, p in product("mM", "pP")]


class InTheWay(InputError):
    """A damaged or foreign file has one of a video's names. In a batch, that fails only this video."""


@dataclass(frozen=True)
class Saving:
    """What a run may replace, what is written besides the video and its record, and whether passes are cached."""

    overwrite: bool = False
    save_latents: bool = False
    embed_record: bool = False
    overlay: bool = False
    reuse: bool = True
    is_batch: bool = False  # `overwrite` then keeps a video that would come out the same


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
    files: RunFiles
    saving: Saving
    asked: Record  # the run's record, before any pass is made
    images: Mapping[str, Image.Image]  # the first frame, and any last frame
    original: Path | None  # the video that this one is made from
    disk_bytes: int
    inputs: Collection[Path]  # the resolved paths of the images that this run, or its batch, is given

    def check(self) -> bool:
        """Refuse a run that would lose a file. True if the video is there already and is to be kept."""
        files, saving = self.files, self.saving
        if self.original:
            refuse_replacing(self.original, files)
        if files.video.is_file() and not saving.overwrite:
            self._require_finished(SideFiles(files))
            return True
        if files.video.is_file() and saving.is_batch and self._would_come_out_the_same():
            return True
        check_writable(files.video)
        side = self._checked_side_files()
        may_replace = saving.overwrite or Workspace(files).finished_passes  # an interrupted run is about to finish
        if not may_replace and (orphan := next(filter(side.is_ours, (files.latents, files.overlay)), None)):
            raise InTheWay(f"{orphan} is left from an earlier video. Move it, or replace it with `overwrite`")
        if (free := free_disk_bytes(files.video.parent)) < self.disk_bytes:
            raise RunError(
                f"too little disk at {files.video.parent}: this needs up to {self.disk_bytes / 1e6:,.1f} MB, "
                f"and {free / 1e6:,.1f} MB is free"
            )
        return False

    def check_again(self) -> SideFiles:
        """Just before publishing, since files may have appeared in the minutes that the passes took."""
        side = self._checked_side_files()
        if self.files.video.exists() and not self.saving.overwrite:
            raise RunError(f"{self.files.video} appeared during the run. Move it, and give the same command again")
        return side

    def keep(self) -> Run:
        """For a video that is finished already."""
        Workspace(self.files).tidy()
        return Run("skipped", self.files.video, self.files.record)

    def tell_of_other_builds(self) -> None:
        """Their passes have other bits, so they are made again. They stay until the video is finished."""
        workspace = Workspace(self.files)
        if not (passes := workspace.finished_passes):
            return
        same_request = [it for it in workspace.runs if not run_differences(it, self.asked)]
        differences = [build_differences(it.build, self.asked.build) for it in same_request]
        if differences and all(differences):
            log.warning(
                f"{self.files.video}: its finished passes ({passes}) are from another build "
                f"({'; '.join(differences[0])}), so it starts again. To go on from them, stop now and use that build"
            )

    def _checked_side_files(self) -> SideFiles:
        files, saving, side = self.files, self.saving, SideFiles(self.files)
        for twin in (files.video.with_suffix(suffix) for suffix in _MP4_SUFFIXES):
            if twin.exists() and not (files.video.exists() and twin.samefile(files.video)):
                raise InTheWay(f"{files.video} would share its record's name with {twin.name}. Choose another `out`")
        written = {files.record: True, files.latents: saving.save_latents, files.overlay: saving.overlay}
        for name, path in files.images.items():
            written[path] = not side.shows(path, self.images[name]) if name in self.images else side.is_ours(path)
            if written[path] and path.resolve() in self.inputs:
                raise InputError(f"{path} is an input, and {files.video.name} would replace it. Choose another `out`")
        for path in filter(written.get, written):
            check_side_file(side, path)
        return side

    def _would_come_out_the_same(self) -> bool:
        side = SideFiles(self.files)
        if side.record is None or build_differences(side.record.build, self.asked.build):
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
        if differing := run_differences(side.record, self.asked):
            raise InputError(refusal(f"was made from another request, which differs in: {', '.join(differing)}"))
        if side.record.result.video_sha256 != file_sha256(files.video):
            raise InTheWay(refusal("does not match a record beside it"))
        if self.saving.embed_record and embedded_record(files.video) is None:
            raise InputError(refusal("has no record inside it"))
        if self.saving.save_latents and not side.is_ours(files.latents):
            raise InTheWay(refusal("its latents were not saved"))


def check_writable(video: Path) -> None:
    if video.is_dir():
        raise InputError(f"the video's path, {video}, is a folder")
    try:
        tempfile.TemporaryFile(dir=nearest_existing(video.parent)).close()
    except OSError as error:
        raise InputError(f"cannot write to {video.parent}: {error.strerror}") from None


def check_side_file(side: SideFiles, path: Path) -> None:
    if os.path.lexists(path) and not side.is_ours(path):
        raise InTheWay(
            f"{path} is in the way, and is not a file that h3run wrote for {side.files.video.name}. "
            "Move it, or choose another `out`"
        )


def check_page_path(path: Path) -> None:
    if os.path.lexists(path) and not is_own_page(path):
        raise InputError(f"{path} is in the way, and is not a page that h3run wrote. Move it, or choose another name")


def refuse_replacing(original: Path, files: RunFiles) -> None:
    """For a video that is made from another, which must stay as it is, with its side files."""
    records = {os.path.realpath(RunFiles(video).record) for video in (original, original.resolve())}
    is_written = original.exists() and any(
        path.exists() and path.samefile(original) for path in (files.video, files.overlay)
    )
    if is_written or os.path.realpath(files.record) in records:
        raise InputError(f"{files.video} would replace {original}, or its record. Choose another `out`")
