"""How well `mini` follows timelines, on starting views, seeds and switch slots that it was not trained on.

python -m benchmarks.mini [MODEL]
"""

import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import h3run
from h3run.verdicts.evaluate import Evaluation
from training import world
from training.examples import picture

REVERSALS = [("J+F", "L+F"), ("L+F", "J+F"), ("I", "K"), ("K", "I"), ("J", "L"), ("L", "J"), ("I", "K"), ("K", "I")]
SWITCHES = [slot for slot in range(7, 32) if world.is_held_out(slot)]
CONDITIONS: dict[str, dict[str, Any]] = {
    "exact": {},
    "--patch unrouted": {"patch": "unrouted"},
    "--profile fast": {"profile": "fast"},
    "--checkpoint none": {"checkpoint": "none"},
}


def judged(runner: h3run.Runner, trial: int, slots: list[str]) -> Evaluation:
    with tempfile.TemporaryDirectory() as scratch:
        picture(world.random_start(np.random.default_rng([2027, trial]))).save(image := Path(scratch) / "view.png")
        timeline = {"prompt": "Lights at night.", "first_frame": image, "seed": 1000 + trial, "slots": slots}
        return h3run.evaluate(runner.generate(timeline, scratch, reuse=False).video)


def count_reversals(model: str, condition: str, trials: int) -> None:
    runner = h3run.Runner(model, "cpu", **CONDITIONS[condition])
    verdicts: Counter[str] = Counter()
    for trial in range(trials):
        (first, second), switch = REVERSALS[trial % len(REVERSALS)], SWITCHES[trial % len(SWITCHES)]
        verdicts[judged(runner, trial, [first] * switch + [second] * (37 - switch)).verdict] += 1
    print(f"{trials} reversals, {condition}: {dict(verdicts)}", flush=True)


def measure_held(model: str, keys: str, views: int) -> None:
    runner = h3run.Runner(model, "cpu")
    stretches = [judged(runner, trial, [keys] * 37).stretches[0] for trial in range(views)]
    flows, growths = [stretch.horizontal_flow for stretch in stretches], [stretch.expansion for stretch in stretches]
    motions = [stretch.motion for stretch in stretches if stretch.motion]
    pans, walks = [motion.pan_left for motion in motions], [motion.forward for motion in motions]
    print(
        f"{keys or 'still':5} held, {views} views: {sum(stretch.verdict == 'pass' for stretch in stretches)} pass; "
        f"pan {min(pans):+.1f} to {max(pans):+.1f}°/s, forward {min(walks):+.2f} to {max(walks):+.2f}/s; "
        f"horizontal flow {statistics.mean(flows):+.0f} px ({min(flows):+.0f} to {max(flows):+.0f}), "
        f"expansion {statistics.mean(growths):+.2f} ({min(growths):+.2f} to {max(growths):+.2f})"
    )


def main(model: str = "mini") -> None:
    for condition in CONDITIONS:
        count_reversals(model, condition, trials=40)
    for keys in ("J", "J+F", "K", "W", "S", "A", "W+J", ""):
        measure_held(model, keys, views=10)


if __name__ == "__main__":
    main(*sys.argv[1:])
