"""How long planning takes, through Python and through the command, as timelines grow to the limit of an hour."""

import json
import random
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import h3run


def typing(seconds: float) -> dict[str, object]:
    """A press every 0.36 s, which is 10,000 an hour, each a little early or late for the next."""
    draw = random.Random(0)
    starts = [round(0.36 * index, 3) for index in range(int(seconds / 0.36))]
    segments = [
        {"start": start, "end": min(seconds, start + 0.36 + draw.uniform(-0.08, 0.08)), "keys": draw.choice("WASD")}
        for start in starts
    ]
    return {"unit": "seconds", "segments": segments}


def recording(seconds: float) -> dict[str, object]:
    """60 frames a second, changing about ten times a second."""
    draw = random.Random(0)
    frames = [keys for _ in range(int(seconds * 10)) for keys in [draw.choice(["W", "S", "W+J", ""])] * 6]
    return {"fps": 60, "frames": frames}


def best(work: Callable[[], object]) -> str:
    return f"{min(timeit.repeat(work, number=1, repeat=3)):8.3f}"


def main(lengths: Sequence[float] = (5, 360, 3600)) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "timeline.json"
        command = [sys.executable, "-m", "h3run", "plan", str(path)]
        runs = [partial(subprocess.run, command + flags, capture_output=True, check=True) for flags in ([], ["--json"])]
        print(f"{'seconds, best of 3':22}  Python command  --json")
        for make in (typing, recording):
            for seconds in lengths:
                path.write_text(json.dumps(make(seconds)))
                times = [best(partial(h3run.plan, path)), *map(best, runs)]
                print(f"{make.__name__ + f', {seconds} s':22}" + "".join(times))


if __name__ == "__main__":
    main()
