"""The part of a video that an extension keeps. What h3run encoded is copied; anything else is encoded once."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from h3run import limits
from h3run.errors import InputError
from h3run.media.frames import Pixels, Shown, at_our_rate, first_shown
from h3run.media.video import Piece, SilentWriter, Sound, Soundtrack, opened
from h3run.schedule.grid import FPS
from h3run.schedule.images import Size, load_image

_AAC_SAMPLES = 1024  # from one packet to the next. Each covers twice as many
_SETTLING_SAMPLES = 4 * _AAC_SAMPLES  # for a new encoder to choose the windows that the first one chose
_SILENCE_SAMPLES = 2**16
_FADE_SECONDS = 0.025
_SHORTFALL_SECONDS = 0.0125  # by which a pass's sound may end before its last frame does
_CHECKED_RATE, _CHECKED_PAST_THE_CUT_SECONDS = 32_000, 0.25  # further than any fade reaches


@dataclass(frozen=True)
class Kept:
    video: Path
    file_sha256: str
    frames: int

    def __post_init__(self) -> None:
        """Decode the kept sound now: the join, which needs it, comes only after the denoising."""
        end = round((self.frames / FPS + _CHECKED_PAST_THE_CUT_SECONDS) * _CHECKED_RATE)
        deque(_between(_sound(self.video, _CHECKED_RATE), 0, end), maxlen=0)

    def pictures(self, size: Size, scratch: Path) -> Piece:
        """The kept frames. If they cannot be copied, they are encoded into `scratch`."""
        if can_be_copied(self.video, size):
            return Piece(self.video, range(self.frames))
        with scratch.open("wb") as file, SilentWriter(file, *size) as writer:
            for shown in islice(at_our_rate(self.video), self.frames):
                writer.add(_fitted(shown, size)[None])
            writer.finish()
        return Piece(scratch, range(self.frames))

    def soundtrack(self, new: Iterable[Sound], rate: int, video_frames: int) -> Soundtrack:
        """The kept sound, and then `new`, which starts at the last kept frame.

        `new` fades in after the cut, or before it if the old sound ends there. So retakes copy the kept packets.
        """
        new_start, cut, end = (round(frame * rate / FPS) for frame in (self.frames - 1, self.frames, video_frames))
        fade = round(_FADE_SECONDS * rate)
        last_chance = min(end, round(_sound_seconds(self.video) * rate)) - round(_SHORTFALL_SECONDS * rate) - fade
        # A packet's samples come out right only if its neighbour was encoded from the same ones.
        fade_start = max(new_start, min((-(-cut // _AAC_SAMPLES) + 1) * _AAC_SAMPLES, last_chance))
        copied_until = (fade_start // _AAC_SAMPLES - 1) * _AAC_SAMPLES
        is_copied = copied_until >= 0 and _sound_can_be_copied(self.video, rate, copied_until)
        start = max(0, copied_until - _SETTLING_SAMPLES) if is_copied else 0

        def blocks() -> Iterator[Sound]:
            later = iter(new)
            first = next(later)[:, fade_start - new_start :]
            fading = np.concatenate(list(_between(_sound(self.video, rate), fade_start, fade_start + fade)), axis=1)
            yield from _between(_sound(self.video, rate), start, fade_start)
            yield from chain([faded_in(first, fading)], later)

        return Soundtrack(rate, blocks(), start, self.video if is_copied else None, copied_until)


def faded_in(sound: Sound, over: Sound) -> Sound:
    """`sound`, crossfaded at its start from `over`."""
    length = min(sound.shape[1], over.shape[1])
    rising = np.linspace(0, 1, length, dtype=np.float32)
    return np.concatenate([over[:, :length] * (1 - rising) + sound[:, :length] * rising, sound[:, length:]], axis=1)


def last_frame_before(video: Path, cut: int | None) -> tuple[Shown, int]:
    """The last frame before a cut, and the count of frames up to it: fewer than `cut` if the video ends first."""
    last, frames = first_shown(video), 0
    for last in islice(at_our_rate(video), cut):  # noqa: B007
        if (frames := frames + 1) > limits.VIDEO_SECONDS * FPS:
            raise InputError(f"{video} is longer than the limit, an hour ({limits.VIDEO_SECONDS} s)")
    return last, max(frames, 1)


def can_be_copied(video: Path, size: Size) -> bool:
    """Whether new passes of this size can follow the video's pictures in one stream."""
    with SilentWriter(sample := io.BytesIO(), *size) as writer:
        writer.add(np.zeros((1, size[1], size[0], 3), np.uint8))
        writer.finish()
    with opened(sample.getvalue()) as ours, opened(video) as theirs:
        if theirs.streams.video[0].codec_context.extradata != ours.streams.video[0].codec_context.extradata:
            return False
        packets = (packet for packet in theirs.demux(video=0) if packet.size)
        is_in_step = all(
            it.pts is not None and not it.is_discard and round(it.pts * it.time_base * FPS) == index
            for index, it in enumerate(packets)
        )
    return is_in_step and first_shown(video).is_as_stored


def _fitted(shown: Shown, size: Size) -> Pixels:
    return np.asarray(load_image(Image.fromarray(shown.pixels()), size))


def _sound_seconds(video: Path) -> float:
    """When the video's sound ends. Sound that is absent or of unknown length counts as endless silence."""
    with opened(video) as file:
        stream = next(iter(file.streams.audio), None)
        if stream and stream.duration:
            return float(((stream.start_time or 0) + stream.duration) * stream.time_base) - _first_picture_seconds(file)
        return file.duration / 1e6 if stream and file.duration else 2 * limits.VIDEO_SECONDS


def _first_picture_seconds(file: Any) -> float:
    pictures = file.streams.video[0]
    return float((pictures.start_time or 0) * pictures.time_base)


def _sound_can_be_copied(video: Path, rate: int, until: int) -> bool:
    with opened(video) as file:
        stream = next(iter(file.streams.audio), None)
        if stream is None or _first_picture_seconds(file):
            return False
        codec = stream.codec_context
        found = codec.name, codec.profile, codec.sample_rate, codec.channels, 1 / stream.time_base
        starts = range(-_AAC_SAMPLES, until, _AAC_SAMPLES)
        times = [packet.pts for packet in islice(file.demux(stream), len(starts))]
        return found == ("aac", "LC", rate, 2, rate) and times == list(starts)


def _sound(video: Path, rate: int) -> Iterator[tuple[int, Sound]]:
    """Blocks in stereo, each with its first sample's number, counted from the first picture."""
    with opened(video) as file:
        origin, position = _first_picture_seconds(file), None
        for block in _resampled(file, rate, video) if file.streams.audio else ():
            due = round(((block.time or 0) - origin) * rate)
            if position is None or due - position > rate / FPS:  # a gap, and not just a rounded time
                position = due
            yield position, np.nan_to_num(np.asarray(block.to_ndarray(), np.float32))  # AAC's encoder refuses NaN
            position += block.samples


def _resampled(file: Any, rate: int, video: Path) -> Iterator[Any]:
    import av

    resampler = av.AudioResampler("fltp", "stereo", rate)
    try:
        for decoded in chain(file.decode(audio=0), [None]):
            yield from resampler.resample(decoded)
    except (av.FFmpegError, ValueError) as error:
        raise InputError(
            f"the sound of {video} cannot be decoded: {getattr(error, 'strerror', error)}. "
            "To go on without it, make a copy that has none: ffmpeg -i VIDEO -an -c:v copy silent.mp4"
        ) from None


def _between(blocks: Iterable[tuple[int, Sound]], start: int, end: int) -> Iterator[Sound]:
    """The samples from `start` to `end`, with silence where the blocks have none."""

    def silence(until: int) -> Iterator[Sound]:
        for first in range(start, until, _SILENCE_SAMPLES):
            yield np.zeros((2, min(_SILENCE_SAMPLES, until - first)), np.float32)

    for position, block in blocks:
        if position >= end:
            break
        if position + block.shape[1] > start:
            yield from silence(position)
            yield block[:, max(0, start - position) : end - position]
            start = min(end, position + block.shape[1])
    yield from silence(end)
