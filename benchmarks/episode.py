"""What a step adds to its pass, and what a long episode holds on to: python -m benchmarks.episode [STEPS]"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h3run
from h3run.model.memory.ram import peak_ram_bytes
from h3run.runner import chain

SCENE: dict[str, Any] = {"first_frame": Path(__file__).parents[1] / "examples/lights.png", "prompt": "Lights."}


def main(steps: str = "1000") -> None:
    in_passes, make = [], chain.Chain._make

    def timed(*given: Any) -> object:
        start = time.perf_counter()
        made = make(*given)
        in_passes.append(time.perf_counter() - start)
        return made

    with patch.object(chain.Chain, "_make", timed):
        measure(int(steps), in_passes)


def measure(steps: int, in_passes: list[float]) -> None:
    """`in_passes` grows by each pass's seconds."""
    runner = h3run.Runner("mini", "cpu")
    for pass_frames in (124, 39, 22):
        shot = runner.start(**SCENE, pass_frames=pass_frames, reuse=False)
        for _ in range(4):
            shot.step("J", seconds=0.875)
        print(f"a step's pass of {pass_frames} frames: {min(in_passes[-3:]):.2f} s")

    shot, added, peaks = runner.start(**SCENE, pass_frames=22, steps=1, reuse=False), [], []
    for step in range(steps):
        start = time.perf_counter()
        shot.step("JL"[step % 2], seconds=0.875)
        added.append(time.perf_counter() - start - in_passes[-1])
        peaks.append(peak_ram_bytes() or 0)
    first, last = statistics.median(added[:20]), statistics.median(added[-20:])
    print(f"a step adds {first * 1000:.0f} ms at the start, and {last * 1000:.0f} ms after {steps} steps")
    print(f"peak RAM grew by {(peaks[-1] - peaks[0]) / 2**20:.0f} MiB")
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = shot.save(folder)
        print(f"saved in {time.perf_counter() - start:.1f} s:", *(it.status for it in h3run.verify(run.video)))


if __name__ == "__main__":
    main(*sys.argv[1:])
