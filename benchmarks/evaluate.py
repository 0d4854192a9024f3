"""How long `h3run evaluate` takes, and in how much RAM, on a video that is looped to each length.

python -m benchmarks.evaluate VIDEO [SECONDS...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from h3run.media.frames import read_frames
from h3run.media.video import Piece, SilentWriter, Soundtrack, join
from h3run.schedule.grid import FPS

_RATE = 32_000


def main(video: str, *lengths: str) -> None:
    frames = np.stack(list(read_frames(Path(video))))
    with tempfile.TemporaryDirectory() as scratch:
        once, looped = Path(scratch, "once.mp4"), Path(scratch, "looped.mp4")
        with once.open("wb") as file, SilentWriter(file, frames.shape[2], frames.shape[1]) as writer:
            writer.add(frames)
            writer.finish()
        for seconds in map(int, lengths or ("5", "600")):
            left = range(seconds * FPS, 0, -len(frames))
            pieces = (Piece(once, range(min(count, len(frames)))) for count in left)
            join(looped, pieces, Soundtrack(_RATE, [np.zeros((2, _RATE), np.float32)]))
            command = [sys.executable, "-m", "h3run", "evaluate", str(looped), "--action-preset", "forward"]
            started, peak = time.perf_counter(), 0
            with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
                while run.poll() is None:
                    peak = max(peak, run.memory_info().rss)
                    time.sleep(0.05)
            if run.returncode:
                sys.exit("the command failed")
            print(f"{seconds} s of video: {time.perf_counter() - started:.1f} s, in {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
