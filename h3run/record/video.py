"""MP4 files. av is imported only when one is read or written, so that everything else runs without it."""

import heapq
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h3run.errors import InputError
from h3run.schedule.grid import FPS

Frames = NDArray[np.uint8]  # [frames, height, width, 3]
Sound = NDArray[np.float32]  # [2, samples]

# No B-frames, so that pieces join without being encoded again. A fixed thread count, because the bytes depend on it.
_H264 = {"crf": "16", "preset": "veryfast", "bf": "0", "threads": "4"}
_STREAMABLE = {"movflags": "+faststart"}
_BT601 = 6  # what the conversion from RGB uses; players guess otherwise unless told
_RECORD_TAG = "comment"  # one of the few tags that other tools keep when they remux


def write_silent(path: Path, clips: Iterable[Frames], width: int, height: int) -> None:
    """Each clip is encoded on another thread while the next is being made."""
    import av

    with av.open(str(path), "w", format="mp4") as file, ThreadPoolExecutor(1) as encoder:
        stream: Any = file.add_stream("libx264", rate=FPS, options=_H264)
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601, 1

        def encode(clip: Frames) -> None:
            for pixels in clip:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))

        encoding = encoder.submit(lambda: None)
        for clip in clips:
            encoding.result()
            encoding = encoder.submit(encode, clip)
        encoding.result()
        file.mux(stream.encode())


def join(path: Path, pieces: Iterable[tuple[Path, Sound]], sample_rate: int, record_json: str) -> None:
    """One MP4 from silent pieces and their sound, with the record inside."""
    import av

    with av.open(str(path), "w", format="mp4", options=_STREAMABLE) as file:
        file.metadata[_RECORD_TAG] = record_json
        video: Any = None
        frames = samples = 0
        for piece, sound in pieces:
            with av.open(str(piece)) as source:
                if video is None:
                    video = file.add_stream_from_template(source.streams.video[0])
                    audio: Any = file.add_stream("aac", rate=sample_rate, layout="stereo")
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.stream, packet.time_base = video, Fraction(1, FPS)
                        packet.pts, packet.dts, packet.duration = frames, frames, 1
                        file.mux(packet)
                        frames += 1
            block = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.clip(-1, 1)), format="fltp", layout="stereo")
            block.sample_rate, block.time_base, block.pts = sample_rate, Fraction(1, sample_rate), samples
            file.mux(audio.encode(block))
            samples += sound.shape[1]
        file.mux(audio.encode())


def with_sound_of(path: Path, silent: Path, original: Path) -> None:
    """One MP4 from a silent one, and another's sound and record."""
    import av

    with (
        _opened(silent) as pictures,
        _opened(original) as sound,
        av.open(str(path), "w", format="mp4", options=_STREAMABLE) as file,
    ):
        file.metadata[_RECORD_TAG] = sound.metadata.get(_RECORD_TAG, "")
        sources = [(pictures, pictures.streams.video[0]), (sound, sound.streams.audio[0])]
        copies = {stream.type: file.add_stream_from_template(stream) for _, stream in sources}
        packets = ((packet for packet in source.demux(stream) if packet.size) for source, stream in sources)
        for packet in heapq.merge(*packets, key=lambda packet: packet.dts * packet.time_base):
            packet.stream = copies[packet.stream.type]
            file.mux(packet)


def embedded_record(path: Path) -> str | None:
    with _opened(path) as file:
        text = file.metadata.get(_RECORD_TAG, "")
    return text if text.startswith('{"format"') else None


def frame_rate(path: Path) -> float:
    with _opened(path) as file:
        return float(file.streams.video[0].guessed_rate or FPS)


def read_frames(path: Path) -> Iterator[NDArray[np.uint8]]:
    """Each is [height, width, 3]."""
    with _opened(path) as file:
        for frame in file.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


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
