"""How long a large manifest takes to start its first run, and in how much RAM. mini's own start is included.

python -m benchmarks.manifest [LINES...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

IMAGE = Path(__file__).parent.parent / "examples/lights.png"


def time_start(lines: int, folder: Path) -> None:
    """Each line has its own keys and prompt. There are a thousand images."""
    with (folder / "clips.jsonl").open("w") as manifest:
        for line in range(lines):
            if not (image := folder / f"{line % 1000}.png").exists():
                shutil.copy(IMAGE, image)
            switch = 1 + line % 300 / 100
            spans = [{"start": 0, "end": switch, "keys": "W"}, {"start": switch, "end": 5, "keys": "W+J"}]
            clip = {"id": line, "prompt": f"Lights, {line}.", "first_frame": image.name, "meta": {"line": line}}
            print(json.dumps(clip | {"unit": "seconds", "segments": spans}), file=manifest)
    out = folder / f"of-{lines}"
    command = [sys.executable, "-m", "h3run", "generate", "clips.jsonl", "--model", "mini", "--out", out.name]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as run:
        while not any(out.glob(".*.partial")):
            peak = max(peak, run.memory_info().rss)
            if run.poll() is not None:
                sys.exit("the command ended before its first run")
            time.sleep(0.02)
        print(
            f"{lines:,} lines: the first run starts after {time.perf_counter() - started:.1f} s, in {peak / 1e6:.0f} MB"
        )
        run.terminate()


def main(sizes: Sequence[int] = (1, 10_000, 100_000)) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for lines in sizes:
            time_start(lines, Path(scratch))


if __name__ == "__main__":
    main(*filter(None, [list(map(int, sys.argv[1:]))]))
