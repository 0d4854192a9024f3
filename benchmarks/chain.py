"""Time and peak memory as a timeline grows tenfold, and the Python interface's cost. Runs `mini` on the CPU."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import h3run

EXAMPLES = Path(__file__).parent.parent / "examples"


def time_command(seconds: float, folder: Path) -> None:
    video = folder / f"{seconds}.mp4"
    flags = ["--model", "mini", "--device", "cpu", "--duration", str(seconds), "--out", str(video), "--no-reuse"]
    started = time.perf_counter()
    command = [sys.executable, "-m", "h3run", "generate", str(EXAMPLES / "preset.json"), *flags]
    subprocess.run(command, capture_output=True, check=True)
    wall = time.perf_counter() - started
    result = json.loads(video.with_suffix(".run.json").read_text())["result"]
    print(
        f"{seconds:4} s of video, {len(result['passes']):2} passes: {sum(result['seconds'].values()):5.1f} s in "
        f"passes, {wall:5.1f} s in all, peak RAM {result['peak_ram_bytes'] / 2**20:.0f} MiB"
    )


def main(
    lengths: Sequence[float] = (5, 20, 200), examples: Sequence[str] = ("quickstart", "segments", "slots")
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for seconds in lengths:
            time_command(seconds, Path(scratch))
        runner = h3run.Runner("mini", "cpu")
        for name in examples:
            started = time.perf_counter()
            runner.generate(EXAMPLES / f"{name}.json", scratch, reuse=False)
            print(f"Python, {name}.json: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
