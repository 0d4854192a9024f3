"""Which of the files with a video's side names h3run wrote for it. No other is ever replaced or removed."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin
from safetensors import SafetensorError, safe_open

from h3run.errors import InputError
from h3run.files import arrays_sha256, json_sha256
from h3run.media.video import comment_of, streams_of
from h3run.record.record import Record, parse_record
from h3run.record.run_files import RunFiles, record_in
from h3run.record.upgrade import FORMAT
from h3run.routing.layout import audio_steps
from h3run.schedule.grid import slot_count
from h3run.schedule.images import pixels_sha256

_PNG_MARK = "h3run"
_OVERLAY_MARK = "h3run's overlay of the pictures {}"
_RECORD_STARTS = [b'{\n "format": %d,\n "seed": ' % number for number in range(2, FORMAT + 1)]
_PAGE_MARK = b'<meta name="generator" content="h3run">'


def save_image(image: Image.Image, path: Path, video: Path) -> None:
    """With a mark that an editor would not keep right, and that a copy under another name does not fit."""
    mark = PngImagePlugin.PngInfo()
    mark.add_text(_PNG_MARK, f"{pixels_sha256(image)} {json_sha256(video.stem)}")
    image.save(path, pnginfo=mark)


def overlay_mark(record: Record) -> str:
    return _OVERLAY_MARK.format(record.result.pictures_sha256 or record.result.video_sha256)


def is_own_page(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as page:
        return _PAGE_MARK in page.read(1000) and not path.is_symlink()
    return False


class SideFiles:
    """The files beside a video. The record is read once, so make a new one after any change."""

    def __init__(self, files: RunFiles) -> None:
        self.files = files

    @cached_property
    def record(self) -> Record | None:
        if self.files.record.exists():
            return record_in(self.files.record)
        with suppress(InputError):
            return self.files.read_record()
        return None

    def is_ours(self, path: Path) -> bool:
        files = self.files
        tests: dict[Path, Callable[[], bool]] = {
            **{image: partial(self._is_image, name) for name, image in files.images.items()},
            files.latents: self._is_latents,
            files.overlay: self._is_overlay,
        }
        with suppress(OSError, ValueError, SafetensorError, Image.DecompressionBombError):
            return path.is_file() and not path.is_symlink() and (tests[path]() if path in tests else _is_record(path))
        return False

    def shows(self, path: Path, image: Image.Image) -> bool:
        """Whether the file has just these pixels, whoever wrote it. It can then stay."""
        with suppress(OSError, Image.DecompressionBombError), Image.open(path) as there:
            is_plain = there.format == "PNG" and "icc_profile" not in there.info and not there.getexif()
            return (
                is_plain and (there.mode, there.size) == (image.mode, image.size) and there.tobytes() == image.tobytes()
            )
        return False

    def _is_image(self, name: str) -> bool:
        with Image.open(self.files.images[name]) as image:
            pixels = pixels_sha256(image)
            marked_pixels, _, marked_name = str(image.info.get(_PNG_MARK)).partition(" ")
        # The record tells if all were renamed together. Format 1 left no mark, but always wrote this file.
        if self.record and self.record.request.image_sha256s.get(name) == pixels:
            return marked_pixels == pixels or self.record.upgraded_from == 1
        return (marked_pixels, marked_name) == (pixels, json_sha256(self.files.video.stem))

    def _is_latents(self) -> bool:
        if self.record is None or not (passes := self.record.result.passes):
            return False
        with safe_open(self.files.latents, "np") as file:
            if set(file.keys()) != {"video", "audio"}:
                return False
            parts = [file.get_tensor(name) for name in ("video", "audio")]
        lengths = [(slot_count(it.pass_frames), audio_steps(it.pass_frames)) for it in self.record.plan.chain]
        joins = np.cumsum(lengths, axis=0)[:-1].T
        by_pass = zip(*(np.split(part, own, axis=2) for part, own in zip(parts, joins, strict=True)), strict=True)
        return [arrays_sha256(*arrays) for arrays in by_pass] == [made.latents_sha256 for made in passes]

    def _is_overlay(self) -> bool:
        comment = comment_of(self.files.overlay)
        if self.record is None:
            return comment == _OVERLAY_MARK.format(streams_of(self.files.video).pictures_sha256)
        if self.record.upgraded_from == 1 and comment.startswith("{"):  # it had its video's record
            return parse_record(comment).result.passes == self.record.result.passes
        return comment == overlay_mark(self.record)


def _is_record(path: Path) -> bool:
    """A whole one, or the start of one, as an interrupted copy or a power cut leaves it."""
    if record_in(path):
        return True
    content = path.read_bytes().rstrip(b"\0").replace(b"\r\n", b"\n")
    with suppress(ValueError, RecursionError):
        json.loads(content)
        return False  # whole, so a later release or the user wrote it
    return any(start.startswith(content[: len(start)]) for start in _RECORD_STARTS)
