"""Time and peak memory as a timeline grows tenfold, and the Python interface's cost. Runs `mini` on the CPU."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h3run

EXAMPLES = Path(__file__).parent.parent / "examples"

with tempfile.TemporaryDirectory() as scratch:
    for seconds in (5, 20, 200):
        video = Path(scratch) / f"{seconds}.mp4"
        flags = ["--model", "mini", "--device", "cpu", "--duration", str(seconds), "--out", video]
        started = time.perf_counter()
        command = [sys.executable, "-m", "h3run", "generate", EXAMPLES / "preset.json", *flags]
        subprocess.run(command, capture_output=True, check=True)
        wall = time.perf_counter() - started
        result = json.loads(video.with_suffix(".run.json").read_text())["result"]
        print(
            f"{seconds:4} s of video, {len(result['passes']):2} passes: {sum(result['seconds'].values()):5.1f} s in "
            f"passes, {wall:5.1f} s in all, peak RAM {result['peak_ram_bytes'] / 2**20:.0f} MiB"
        )

    runner = h3run.Runner("mini", "cpu")
    for name in ("quickstart", "segments", "slots"):
        started = time.perf_counter()
        runner.generate(EXAMPLES / f"{name}.json", scratch)
        print(f"Python, {name}.json: {time.perf_counter() - started:.2f} s")
