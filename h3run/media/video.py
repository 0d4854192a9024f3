"""MP4 files. av is imported only when one is read or written, so that everything else runs without it."""

import hashlib
import heapq
import io
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import chain, count, islice, takewhile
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
# x264's AVX-512 code for its macroblock tree gives other bytes from run to run, even on one thread.
_H264 |= {"x264-params": "cpu-independent=1"}
_AAC_BITS_A_SECOND = 192_000
# The tags that describe the conversion from sRGB. If any is missing, players guess all from the picture's size.
_COLOUR_TAGS = {"colorspace": 6, "color_range": 1, "color_primaries": 1, "color_trc": 13}
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}  # a playlist names other files
_COMMENT = "comment"  # one of the few tags that other tools keep when they remux


class Streams(NamedTuple):
    """What is in a video, whatever file holds it. A remux keeps this; a cut, a flip or a new encoding does not."""

    pictures_sha256: str
    sound_sha256: str
    frames: int
    size: tuple[int, int]


class Piece(NamedTuple):
    """Frames of an MP4 that `SilentWriter` encoded, starting at its first or second frame, which are key frames."""

    mp4: bytes | Path
    frames: range


class Soundtrack(NamedTuple):
    """The blocks' samples count from `start`. What comes before `copied_until` is copied from another file instead."""

    rate: int
    blocks: Iterable[Sound]
    start: int = 0
    copied_from: Path | None = None
    copied_until: int = 0


class SilentWriter(ExitStack):
    """Encodes chunks of frames on another thread while the next are being made."""

    def __init__(self, target: IO[bytes], width: int, height: int) -> None:
        import av

        super().__init__()
        self._file = self.enter_context(av.open(target, "w", format="mp4"))
        self._stream: Any = self._file.add_stream("libx264", rate=FPS, options=_H264)
        for name, value in ({"width": width, "height": height, "pix_fmt": "yuv420p"} | _COLOUR_TAGS).items():
            setattr(self._stream.codec_context, name, value)
        self._encoder = self.enter_context(ThreadPoolExecutor(1))
        self._encoding = self._encoder.submit(lambda: None)
        self._frames = count()

    def add(self, chunk: Frames) -> None:
        self._encoding.result()
        self._encoding = self._encoder.submit(self._encode, chunk)

    def finish(self) -> None:
        self._encoding.result()
        self._file.mux(self._stream.encode())
        self.close()

    def _encode(self, chunk: Frames) -> None:
        import av

        for pixels in chunk:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            if next(self._frames) == 1:  # a key frame, since a chain leaves out a later pass's first
                frame.pict_type = av.video.frame.PictureType.I
            self._file.mux(self._stream.encode(frame))


def join(path: Path, pieces: Iterable[Piece], sound: Soundtrack, comment: str | None = None) -> None:
    """Write the pieces and the sound as one MP4, without encoding any picture again."""
    with _created(path, comment) as file:
        pictures = _copied_pictures(file, pieces)
        pictures = chain([next(pictures)], pictures)  # the first packet adds the video stream, before the audio's
        audio: Any = file.add_stream("aac", rate=sound.rate, layout="stereo")
        audio.codec_context.bit_rate = _AAC_BITS_A_SECOND
        for packet in heapq.merge(pictures, _sound_packets(audio, sound), key=_due):
            file.mux(packet)


def _copied_pictures(file: Any, pieces: Iterable[Piece]) -> Iterator[Any]:
    stream, numbers = None, count()
    for piece in pieces:
        with opened(piece.mp4) as source:
            stream = stream or file.add_stream_from_template(source.streams.video[0])
            for packet in islice(source.demux(video=0), piece.frames.start, piece.frames.stop):
                packet.stream, packet.time_base, packet.duration = stream, Fraction(1, FPS), 1
                packet.pts = packet.dts = next(numbers)
                yield packet


def _sound_packets(stream: Any, sound: Soundtrack) -> Iterator[Any]:
    if sound.copied_from:
        with opened(sound.copied_from) as source:
            for packet in takewhile(lambda it: it.size and it.pts < sound.copied_until, source.demux(audio=0)):
                packet.stream = stream
                yield packet
    for packet in _encoded_sound(stream, sound):
        if sound.copied_from is None or packet.pts >= sound.copied_until:
            yield packet


def _encoded_sound(stream: Any, sound: Soundtrack) -> Iterator[Any]:
    import av

    samples = sound.start
    for values in filter(np.size, sound.blocks):
        block = av.AudioFrame.from_ndarray(np.ascontiguousarray(values.clip(-1, 1)), format="fltp", layout="stereo")
        block.sample_rate, block.time_base, block.pts = sound.rate, Fraction(1, sound.rate), samples
        yield from stream.encode(block)
        samples += values.shape[1]
    yield from stream.encode()


def _due(packet: Any) -> Fraction:
    return packet.dts * packet.time_base


def with_sound_of(path: Path, silent: IO[bytes], original: Path, comment: str) -> None:
    """Write an MP4 with the pictures of `silent` and the sound of `original`."""
    import av

    with av.open(silent, "r") as pictures, opened(original) as sound, _created(path, comment) as file:
        sources = [(pictures, pictures.streams.video[0]), (sound, sound.streams.audio[0])]
        copies = {stream.type: file.add_stream_from_template(stream) for _, stream in sources}
        packets = ((packet for packet in source.demux(stream) if packet.size) for source, stream in sources)
        for packet in heapq.merge(*packets, key=_due):
            packet.stream = copies[packet.stream.type]
            file.mux(packet)


def comment_of(path: Path) -> str:
    with opened(path) as file:
        return file.metadata.get(_COMMENT, "")


def embedded_record(path: Path) -> str | None:
    return text if (text := comment_of(path)).startswith('{"format"') else None


def streams_of(path: Path) -> Streams:
    pictures, sound, frames = hashlib.sha256(), hashlib.sha256(), 0
    with opened(path) as file:
        stream, start = file.streams.video[0], None
        for packet in file.demux(stream, *file.streams.audio[:1]):
            if packet.stream is not stream:
                sound.update(packet)
            elif packet.size and not packet.is_discard:  # a cut may only mark frames as not to be shown
                shown_at = (packet.pts or 0) * packet.time_base
                start = shown_at if start is None else start
                pictures.update(b"%d:" % round((shown_at - start) * FPS) + bytes(packet))
                frames += 1
    with opened(path) as file:
        first = next(file.decode(video=0), None)
        if first is not None and "DISPLAYMATRIX" in first.side_data:  # a turn or a flip may be only a tag
            pictures.update(bytes(first.side_data["DISPLAYMATRIX"]))
    size = (0, 0) if first is None else (first.width, first.height)
    return Streams(pictures.hexdigest(), sound.hexdigest(), frames, size)


def _created(path: Path, comment: str | None) -> Any:
    import av

    # FFmpeg would take whatever comes before a colon for a protocol.
    file = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "+faststart"})
    if comment:
        file.metadata[_COMMENT] = comment
    return file


@contextmanager
def opened(video: Path | bytes) -> Iterator[Any]:
    import av

    try:
        # Opened here, so that FFmpeg cannot take the name for an address.
        with (
            video.open("rb") if isinstance(video, Path) else io.BytesIO(video) as content,
            av.open(content, "r", options=_ONLY_THIS_FILE) as file,
        ):
            if not file.streams.video:
                raise InputError(f"{video!s:.300} has no video in it")
            yield file
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"{video!s:.300} cannot be read as a video: {error.strerror}") from None
