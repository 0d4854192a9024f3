"""MP4 files. av is imported only when one is read or written, so that everything else runs without it."""

import hashlib
import heapq
import io
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h3run.errors import InputError
from h3run.schedule.grid import FPS

Frames = NDArray[np.uint8]  # [frames, height, width, 3]
Sound = NDArray[np.float32]  # [2, samples]

# No B-frames, so that pieces join without being encoded again. A fixed thread count, because the bytes depend on it.
_H264 = {"crf": "10", "preset": "veryfast", "bf": "0", "forced-idr": "1", "threads": "4"}
_AAC_BITS_A_SECOND = 192_000
# What the conversion from sRGB does. Where any is missing, players guess all of them from the picture's size.
_COLOUR_TAGS = {"colorspace": 6, "color_range": 1, "color_primaries": 1, "color_trc": 13}
_COMMENT = "comment"  # one of the few tags that other tools keep when they remux


class Streams(NamedTuple):
    """What is in a video, whatever file holds it. A remux keeps this; a cut, a flip or a new encoding does not."""

    pictures_sha256: str
    sound_sha256: str
    frames: int
    size: tuple[int, int]


class Piece(NamedTuple):
    """Frames of a silent MP4, from its first or its second on, and the sound to go with them."""

    mp4: bytes
    frames: range
    sound: Sound


class SilentWriter(ExitStack):
    """Encodes clips on another thread while the next are being made."""

    def __init__(self, target: IO[bytes], width: int, height: int) -> None:
        import av

        super().__init__()
        self._file = self.enter_context(av.open(target, "w", format="mp4"))
        self._stream: Any = self._file.add_stream("libx264", rate=FPS, options=_H264)
        self._stream.width, self._stream.height, self._stream.pix_fmt = width, height, "yuv420p"
        for tag, value in _COLOUR_TAGS.items():
            setattr(self._stream.codec_context, tag, value)
        self._encoder = self.enter_context(ThreadPoolExecutor(1))
        self._encoding = self._encoder.submit(lambda: None)
        self._frames = count()

    def add(self, clip: Frames) -> None:
        self._encoding.result()
        self._encoding = self._encoder.submit(self._encode, clip)

    def finish(self) -> None:
        self._encoding.result()
        self._file.mux(self._stream.encode())
        self.close()

    def _encode(self, clip: Frames) -> None:
        import av

        for pixels in clip:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            if next(self._frames) == 1:  # a key frame, since a chain leaves out a later pass's first
                frame.pict_type = av.video.frame.PictureType.I
            self._file.mux(self._stream.encode(frame))


def join(path: Path, pieces: Iterable[Piece], sample_rate: int, comment: str | None = None) -> None:
    """One MP4. No picture is encoded again."""
    import av

    with _created(path, comment) as file:
        video: Any = None
        frames = samples = 0
        for piece in pieces:
            with av.open(io.BytesIO(piece.mp4), "r") as source:
                if video is None:
                    video = file.add_stream_from_template(source.streams.video[0])
                    audio: Any = file.add_stream("aac", rate=sample_rate, layout="stereo")
                    audio.bit_rate = _AAC_BITS_A_SECOND
                for packet in islice(source.demux(video=0), piece.frames.start, piece.frames.stop):
                    packet.stream, packet.time_base = video, Fraction(1, FPS)
                    packet.pts, packet.dts, packet.duration = frames, frames, 1
                    file.mux(packet)
                    frames += 1
            sound = np.ascontiguousarray(piece.sound.clip(-1, 1))
            block = av.AudioFrame.from_ndarray(sound, format="fltp", layout="stereo")
            block.sample_rate, block.time_base, block.pts = sample_rate, Fraction(1, sample_rate), samples
            file.mux(audio.encode(block))
            samples += sound.shape[1]
        file.mux(audio.encode())


def with_sound_of(path: Path, silent: IO[bytes], original: Path, comment: str) -> None:
    """One MP4 from a silent one, and another's sound."""
    import av

    with av.open(silent, "r") as pictures, _opened(original) as sound, _created(path, comment) as file:
        sources = [(pictures, pictures.streams.video[0]), (sound, sound.streams.audio[0])]
        copies = {stream.type: file.add_stream_from_template(stream) for _, stream in sources}
        packets = ((packet for packet in source.demux(stream) if packet.size) for source, stream in sources)
        for packet in heapq.merge(*packets, key=lambda packet: packet.dts * packet.time_base):
            packet.stream = copies[packet.stream.type]
            file.mux(packet)


def comment_of(path: Path) -> str:
    with _opened(path) as file:
        return file.metadata.get(_COMMENT, "")


def embedded_record(path: Path) -> str | None:
    return text if (text := comment_of(path)).startswith('{"format"') else None


def streams_of(path: Path) -> Streams:
    pictures, sound, frames = hashlib.sha256(), hashlib.sha256(), 0
    with _opened(path) as file:
        stream, start = file.streams.video[0], None
        for packet in file.demux(stream, *file.streams.audio[:1]):
            if packet.stream is not stream:
                sound.update(packet)
            elif packet.size and not packet.is_discard:  # a cut may only mark frames as not to be shown
                shown_at = (packet.pts or 0) * packet.time_base
                start = shown_at if start is None else start
                pictures.update(b"%d:" % round((shown_at - start) * FPS) + bytes(packet))
                frames += 1
    with _opened(path) as file:
        first = next(file.decode(video=0), None)
        if first is not None and "DISPLAYMATRIX" in first.side_data:  # a turn or a flip may be only a tag
            pictures.update(bytes(first.side_data["DISPLAYMATRIX"]))
    size = (0, 0) if first is None else (first.width, first.height)
    return Streams(pictures.hexdigest(), sound.hexdigest(), frames, size)


def frame_rate(path: Path) -> float:
    with _opened(path) as file:
        return float(file.streams.video[0].guessed_rate or FPS)


def read_frames(path: Path) -> Iterator[NDArray[np.uint8]]:
    """Each is [height, width, 3]."""
    with _opened(path) as file:
        for frame in file.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


def _created(path: Path, comment: str | None) -> Any:
    import av

    # FFmpeg would take whatever comes before a colon for a protocol.
    file = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "+faststart"})
    if comment:
        file.metadata[_COMMENT] = comment
    return file


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import av

    try:
        # Opened here, so that FFmpeg cannot take the name for an address.
        with path.open("rb") as content, av.open(content, "r", options={"protocol_whitelist": "file"}) as file:
            if not file.streams.video:
                raise InputError(f"{path} has no video in it")
            yield file
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"{path} cannot be read as a video: {error.strerror}") from None
