"""A second video, with the time, the joins, the keys and the clause drawn under the picture."""

import math
import textwrap
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from h3run.files import whole_file
from h3run.media import video as mp4
from h3run.media.frames import first_shown, read_frames
from h3run.outputs.destination import check_side_file
from h3run.outputs.ownership import SideFiles, overlay_mark
from h3run.record.record import Record
from h3run.record.run_files import RunFiles
from h3run.schedule.grid import FPS
from h3run.schedule.keys import NO_KEYS, KeyState

_LEAST_WIDTH = 512
_RULER_HEIGHT, _PANEL_HEIGHT, _KEY, _PITCH, _MARGIN = 48, 96, 26, 30, 10
_PROMPT_HEIGHT = 40  # only a video whose prompt changes shows it
_LEAST_TICK_PITCH = 44
_KEY_PLACES = {"W": (1, 0), "A": (0, 1), "S": (1, 1), "D": (2, 1), "F": (3.3, 1)}
_KEY_PLACES |= {"I": (5.6, 0), "J": (4.6, 1), "K": (5.6, 1), "L": (6.6, 1)}
_BACK, _UP, _DOWN, _LOST, _TEXT = "#14171c", "#2b313a", "#2f8cff", "#d1342f", "#e8ebf0"
_MUTED, _JOIN = "#9aa4b2", "#f5b83d"


def ensure_overlay(video: Path) -> Path:
    """Write NAME.overlay.mp4 unless it is there: replacing a video removes its overlay."""
    files = RunFiles(video)
    check_side_file(SideFiles(files), files.overlay)
    if files.overlay.exists():
        return files.overlay
    record = files.read_record()
    width, height = first_shown(video).size
    zoom = math.ceil(_LEAST_WIDTH / width)
    prompt_height = _PROMPT_HEIGHT if len(record.prompts) > 1 else 0
    with whole_file(files.overlay) as finished, finished.with_name("silent").open("w+b") as silent:
        with mp4.SilentWriter(
            silent, width * zoom, height * zoom + _RULER_HEIGHT + _PANEL_HEIGHT + prompt_height
        ) as writer:
            for frames in _frames(video, record, width, zoom):
                writer.add(frames)
            writer.finish()
        silent.seek(0)
        mp4.with_sound_of(finished, silent, video, overlay_mark(record))
    return files.overlay


def _frames(video: Path, record: Record, width: int, zoom: int) -> Iterator[mp4.Frames]:
    footer, slots = record.build.model_notice or "", record.whole_plan().frame_slots()
    ruler = _Ruler(width * zoom, len(slots), record.joins, record.kept_frames)
    prompts = record.prompts
    for frame, (pixels, slot) in enumerate(zip(read_frames(video), slots, strict=False)):
        picture = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        unknown = "(kept from another video)" if frame < record.kept_frames else "(no clauses)"
        clause, told, pooled = (slot.clause, slot.told_keys, slot.pooled) if slot else (unknown, None, None)
        parts = [picture, ruler.at(frame), _panel(picture.shape[1], clause, told or NO_KEYS, pooled or "", footer)]
        if len(prompts) > 1:
            prompt = next((prompt for (first, end), prompt in prompts if first <= frame < end), "")
            parts.insert(2, _prompt_strip(picture.shape[1], prompt))
        yield np.concatenate(parts)[None]


class _Ruler:
    """The time that it shows is one to give `extend --at`: that frame is then the first to be replaced."""

    def __init__(self, width: int, frames: int, joins: list[int], kept_frames: int) -> None:
        self._width, self._frames, self._joins = width, frames, joins
        self._empty = Image.new("RGB", (width, _RULER_HEIGHT), _BACK)
        draw = ImageDraw.Draw(self._empty)
        draw.rectangle((self._x(0), 26, self._x(frames), 31), _UP)
        if kept_frames:
            draw.rectangle((self._x(0), 26, self._x(kept_frames), 31), _MUTED)
        pitches = (1, 2, 5, 10, 30, 60, 120, 300, 600)
        pitch = next(it for it in pitches if self._x(it * FPS) - self._x(0) >= _LEAST_TICK_PITCH or it == pitches[-1])
        for second in range(0, frames // FPS + 1, pitch):
            draw.text((self._x(second * FPS), 41), str(second), _MUTED, _font(11), anchor="mm")
        for join in joins:
            draw.rectangle((self._x(join) - 1, 23, self._x(join), 34), _JOIN)

    def at(self, frame: int) -> np.ndarray:
        draw = ImageDraw.Draw(ruler := self._empty.copy())
        draw.text((_MARGIN, 12), f"{_seconds(frame)} s   frame {frame}", _TEXT, _font(14), anchor="lm")
        if self._joins:
            nearest = min(self._joins, key=lambda join: abs(join - frame))
            draw.text((self._width - _MARGIN, 12), f"join at {_seconds(nearest)} s", _JOIN, _font(14), anchor="rm")
        draw.circle((self._x(frame), 28.5), 5, _DOWN)
        return np.asarray(ruler)

    def _x(self, frame: int) -> int:
        return _MARGIN + round(frame / self._frames * (self._width - 2 * _MARGIN))


def _seconds(frame: int) -> str:
    return f"{frame / FPS:.2f}"


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


@lru_cache(maxsize=1)
def _prompt_strip(width: int, prompt: str) -> np.ndarray:
    """Of a long prompt it shows the first line and the end, where an event is."""
    columns, words = (width - 2 * _MARGIN) // 7, " ".join(prompt.split())
    if len(lines := textwrap.wrap(words, columns)) > 2:
        lines = [lines[0], f"… {words[2 - columns :]}"]
    strip = Image.new("RGB", (width, _PROMPT_HEIGHT), _BACK)
    ImageDraw.Draw(strip).multiline_text((_MARGIN, _PROMPT_HEIGHT / 2), "\n".join(lines), _JOIN, _font(12), anchor="lm")
    return np.array(strip)


@lru_cache(maxsize=16)
def _panel(width: int, clause: str, told: KeyState, pooled: str, footer: str) -> np.ndarray:
    panel = Image.new("RGB", (width, _PANEL_HEIGHT), _BACK)
    draw = ImageDraw.Draw(panel)
    font = _font(14)
    for key, (column, row) in _KEY_PLACES.items():
        left, top = _MARGIN + column * _PITCH, 10 + row * _PITCH
        colour = _DOWN if key in told else _LOST if key in pooled else _UP
        draw.rounded_rectangle((left, top, left + _KEY, top + _KEY), 5, colour)
        draw.text((left + _KEY / 2, top + _KEY / 2), key, _TEXT, font, anchor="mm")
    left = _MARGIN + 8 * _PITCH
    lines = textwrap.wrap(clause, (width - left) // 8, max_lines=3, placeholder=" …")
    draw.multiline_text((left, 38), "\n".join(lines), _TEXT, font, anchor="lm")
    footer = textwrap.shorten(footer, width // 6, placeholder=" …")
    draw.text((_MARGIN, _PANEL_HEIGHT - 13), footer, _MUTED, _font(11), anchor="lm")
    return np.array(panel)
