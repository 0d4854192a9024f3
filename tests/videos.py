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


def write_hdr(path, frames, transfer):
    """BT.709 frames as a phone records them: 10 bits, BT.2020, and "hlg" or "pq" by BT.2100, with white at 203 nits."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = (frames / 255) ** 2.4 @ to_bt2020.T * 203
    if transfer == "pq":
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000 + 1e-12)[..., None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene < 1 / 12, np.sqrt(3 * scene), bright)
    tags = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": {"pq": 16, "hlg": 18}[transfer]}
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx265", rate=24, options={"crf": "8", "x265-params": "log-level=none"})
        for name, value in (tags | {"pix_fmt": "yuv420p10le", "height": nits.shape[1], "width": nits.shape[2]}).items():
            setattr(stream.codec_context, name, value)
        for pixels in signal:
            frame = av.VideoFrame.from_ndarray(np.round(pixels * 65535).astype(np.uint16), format="rgb48le")
            file.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)))
        file.mux(stream.encode())
    return path


def damage_sound(path, from_seconds=0):
    """Overwrite its packets, where they lie in the file."""
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as file:
        for packet in file.demux(audio=0):
            if packet.size and packet.pts * packet.time_base >= from_seconds:
                content[packet.pos : packet.pos + packet.size] = b"\x55" * packet.size
    path.write_bytes(content)
