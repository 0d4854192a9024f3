"""Any video's frames, as a player shows them: upright, with square pixels, in SDR, each at its own time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h3run.errors import InputError
from h3run.media.video import opened
from h3run.schedule.grid import FPS

Pixels = NDArray[np.uint8]  # [height, width, 3]

_EXACT_ROUNDING = 0xC2000  # swscale's accurate_rnd, bitexact and full_chroma_int
_ROUNDING_FRAMES = 0.25  # some files keep times in whole milliseconds
_MOST_FRAMES_BETWEEN_IDRS = 250  # x264's. From any other key frame, FFmpeg may drop the first that it decodes
_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG


class _ToSdr:
    """Converts one video's HDR frames. FFmpeg takes a second to build its colour table, so the filter is kept."""

    def __init__(self) -> None:
        self._filters: dict[tuple[Any, ...], Any] = {}

    def __call__(self, frame: Any) -> Any:
        if frame.color_trc not in _HDR_TRANSFERS:
            return frame
        form = frame.width, frame.height, frame.format.name, int(frame.colorspace), int(frame.color_range)
        if form not in self._filters:
            self._filters = {form: self._filter(*form)}
        self._filters[form].push(frame)
        return self._filters[form].pull()

    @staticmethod
    def _filter(width: int, height: int, pixel_format: str, matrix: int, levels: int) -> Any:
        from av.filter import Graph

        graph = Graph()
        source = f"video_size={width}x{height}:pix_fmt={pixel_format}:colorspace={matrix}:range={levels}"
        graph.link_nodes(
            graph.add("buffer", f"{source}:time_base=1/{FPS}"),
            graph.add("scale", f"out_transfer=bt709:out_primaries=bt709:flags=bicubic+{_EXACT_ROUNDING}"),
            graph.add("format", "rgb48le"),  # asked for 8 bits at once, FFmpeg is up to 12 levels off
            graph.add("buffersink"),
        ).configure()
        return graph


@dataclass(frozen=True)
class Shown:
    """A decoded frame. Its pixels are converted only when they are asked for."""

    end: float  # seconds since the first frame began
    _frame: Any
    _pixel_aspect: float
    _to_sdr: _ToSdr

    @property
    def size(self) -> tuple[int, int]:
        size = round(self._frame.width * self._pixel_aspect), self._frame.height
        return size[::-1] if self._turn[0] else size

    def pixels(self, size: tuple[int, int] | None = None, colours: str = "rgb24") -> Pixels:
        from av.video.reformatter import Interpolation

        is_transposed, across, down = self._turn
        width, height = (size or self.size)[:: -1 if is_transposed else 1]
        # FFmpeg's quick rounding darkens by a level, which would add up from take to take.
        how = Interpolation.AREA if size else Interpolation.BICUBIC | _EXACT_ROUNDING
        frame = self._to_sdr(self._frame)
        pixels = frame.to_ndarray(format=colours, width=width, height=height, interpolation=how, threads=1)
        return np.ascontiguousarray((pixels.swapaxes(0, 1) if is_transposed else pixels)[::down, ::across])

    @property
    def is_as_stored(self) -> bool:
        return self._turn == (False, 1, 1) and self._pixel_aspect == 1

    @property
    def _turn(self) -> tuple[bool, int, int]:
        """Whether rows become columns, and then the direction across and down."""
        if "DISPLAYMATRIX" not in self._frame.side_data:
            return False, 1, 1
        a, b, _, c, d = np.frombuffer(bytes(self._frame.side_data["DISPLAYMATRIX"]), np.int32)[:5].tolist()
        across, down = (c, b) if abs(b) > abs(a) else (a, d)
        return abs(b) > abs(a), -1 if across < 0 else 1, -1 if down < 0 else 1


def shown_frames(video: Path | bytes) -> Iterator[Shown]:
    with opened(video) as file:
        stream = file.streams.video[0]
        usual, aspect = 1 / float(stream.guessed_rate or FPS), float(stream.sample_aspect_ratio or 1)
        start, origin, to_sdr = 0.0, None, _ToSdr()
        decoded: Iterator[Any] = chain(file.decode(stream), [None])
        for frame, following in pairwise(decoded):
            origin = frame.time if origin is None else origin
            if following and following.time is not None and origin is not None:
                end = max(start, following.time - origin)
            else:
                end = start + (float(frame.duration * frame.time_base) if frame.duration and frame.time_base else usual)
            yield Shown(end, frame, aspect, to_sdr)
            start = end


def first_shown(video: Path) -> Shown:
    if (first := next(shown_frames(video), None)) is None:
        raise InputError(f"{video} has no frames")
    return first


def own_frame(video: Path | bytes, number: int) -> Shown:
    """One frame of a video that h3run made. Its rate is constant, so decoding can start a little before."""
    with opened(video) as file:
        stream = file.streams.video[0]
        start = stream.start_time or 0
        file.seek(start + int(max(number - _MOST_FRAMES_BETWEEN_IDRS, 0) / stream.time_base / FPS), stream=stream)
        for frame in file.decode(stream):
            if round((frame.pts - start) * stream.time_base * FPS) == number:
                return Shown((number + 1) / FPS, frame, 1, _ToSdr())
    raise InputError(f"{video!s:.300} has no frame {number}")


def at_our_rate(video: Path) -> Iterator[Shown]:
    """The frame that is showing at each 24th of a second."""
    due = 0
    for shown in shown_frames(video):
        while due + _ROUNDING_FRAMES < shown.end * FPS:
            yield shown
            due += 1


def read_frames(video: Path | bytes) -> Iterator[Pixels]:
    return (shown.pixels() for shown in shown_frames(video))
