"""A second video, with the keys and the clause drawn under the picture."""

import math
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from h3run.files import whole_file
from h3run.record import video as mp4
from h3run.record.outputs import RunFiles
from h3run.record.ownership import SideFiles, overlay_mark
from h3run.record.record import Record
from h3run.schedule.keys import keys_by_clause

_LEAST_WIDTH = 512
_PANEL_HEIGHT, _KEY, _PITCH = 96, 26, 30
_KEY_PLACES = {"W": (1, 0), "A": (0, 1), "S": (1, 1), "D": (2, 1), "F": (3.3, 1)}
_KEY_PLACES |= {"I": (5.6, 0), "J": (4.6, 1), "K": (5.6, 1), "L": (6.6, 1)}
_BACK, _UP, _DOWN, _LOST, _TEXT = "#14171c", "#2b313a", "#2f8cff", "#d1342f", "#e8ebf0"


def ensure_overlay(video: Path) -> Path:
    """Write NAME.overlay.mp4 unless it is there: replacing a video removes its overlay."""
    files = RunFiles(video)
    SideFiles(files).check_replaceable(files.overlay)
    if files.overlay.exists():
        return files.overlay
    record = files.read_record()
    height, width, _ = next(mp4.read_frames(video)).shape
    zoom = math.ceil(_LEAST_WIDTH / width)
    with whole_file(files.overlay) as finished, finished.with_name("silent").open("w+b") as silent:
        with mp4.SilentWriter(silent, width * zoom, height * zoom + _PANEL_HEIGHT) as writer:
            for frames in _frames(video, record, zoom):
                writer.add(frames)
            writer.finish()
        silent.seek(0)
        mp4.with_sound_of(finished, silent, video, overlay_mark(record))
    return files.overlay


def _frames(video: Path, record: Record, zoom: int) -> Iterator[mp4.Frames]:
    slots = (slot for slot in record.plan.as_plan().shown_slots() for _ in range(*slot.frames))
    footer = record.build.model_notice or ""
    for frame in mp4.read_frames(video):
        slot = next(slots, None)
        picture = cv2.resize(frame, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        clause, pooled = (slot.clause, slot.pooled or "") if slot else ("(no clauses)", "")
        yield np.concatenate([picture, _panel(picture.shape[1], clause, pooled, footer)])[None]


@lru_cache(maxsize=16)
def _panel(width: int, clause: str, pooled: str, footer: str) -> np.ndarray:
    panel = Image.new("RGB", (width, _PANEL_HEIGHT), _BACK)
    draw = ImageDraw.Draw(panel)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)
    told = keys_by_clause().get(clause, frozenset())
    for key, (column, row) in _KEY_PLACES.items():
        left, top = 10 + column * _PITCH, 10 + row * _PITCH
        colour = _DOWN if key in told else _LOST if key in pooled else _UP
        draw.rounded_rectangle((left, top, left + _KEY, top + _KEY), 5, colour)
        draw.text((left + _KEY / 2, top + _KEY / 2), key, _TEXT, font, anchor="mm")
    left = 10 + 8 * _PITCH
    lines = textwrap.wrap(clause, (width - left) // 8, max_lines=3, placeholder=" …")
    draw.multiline_text((left, 38), "\n".join(lines), _TEXT, font, anchor="lm")
    footer = textwrap.shorten(footer, width // 6, placeholder=" …")
    draw.text((10, _PANEL_HEIGHT - 13), footer, "#9aa4b2", font.font_variant(size=11), anchor="lm")
    return np.array(panel)
