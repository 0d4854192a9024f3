"""Videos as other tools write them."""

from fractions import Fraction

import av
import numpy as np


def write_foreign(path, frames, times=None, rate=24, rotation=0, sound=None, sound_rate=44100):
    """With B-frames. `times` are in seconds. The frames are stored so that they show upright after `rotation`."""
    stored = np.rot90(frames, -rotation // 90, axes=(1, 2))
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=rate, options={"crf": "12", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = stored.shape[1:3]
        stream.codec_context.time_base = Fraction(1, 12000)
        if rotation:
            stream.set_display_rotation(rotation)
        audio = None if sound is None else file.add_stream("aac", rate=sound_rate, layout="mono")
        for index, pixels in enumerate(stored):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.time_base = Fraction(1, 12000)
            frame.pts = round((index / rate if times is None else times[index]) * 12000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio:
            block = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), format="fltp", layout="mono")
            block.sample_rate, block.pts = sound_rate, 0
            file.mux([*audio.encode(block), *audio.encode()])
    return path


def sound_of(path):
    """The left channel."""
    with av.open(str(path)) as file:
        return np.hstack([block.to_ndarray()[0] for block in file.decode(audio=0)])
