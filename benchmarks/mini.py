"""How well `mini` follows timelines, on starting views, seeds and switch slots that it was not trained on.

python -m benchmarks.mini [MODEL]
"""

import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import h3run
from h3run.experiment.evaluate import Evaluation
from training import world
from training.examples import picture

MODEL = sys.argv[1] if len(sys.argv) > 1 else "mini"
REVERSALS = [("J+F", "L+F"), ("L+F", "J+F"), ("I", "K"), ("K", "I"), ("J", "L"), ("L", "J"), ("I", "K"), ("K", "I")]
SWITCHES = [slot for slot in range(7, 32) if world.is_held_out(slot)]
CONDITIONS = {"exact": {}, "--patch unrouted": {"patch": "unrouted"}, "--profile fast": {"profile": "fast"}}
CONDITIONS |= {"--checkpoint none": {"checkpoint": "none"}}


def judged(runner: h3run.Runner, trial: int, slots: list[str]) -> Evaluation:
    with tempfile.TemporaryDirectory() as scratch:
        picture(world.random_start(np.random.default_rng([2027, trial]))).save(image := Path(scratch) / "view.png")
        timeline = {"prompt": "Lights at night.", "first_frame": image, "seed": 1000 + trial, "slots": slots}
        return h3run.evaluate(runner.generate(timeline, scratch).video)


for name, options in CONDITIONS.items():
    runner, verdicts = h3run.Runner(MODEL, "cpu", **options), Counter()
    for trial in range(40):
        (first, second), switch = REVERSALS[trial % len(REVERSALS)], SWITCHES[trial % len(SWITCHES)]
        verdicts[judged(runner, trial, [first] * switch + [second] * (37 - switch)).verdict] += 1
    print(f"40 reversals, {name}: {dict(verdicts)}", flush=True)

runner = h3run.Runner(MODEL, "cpu")
for keys in ("J", "J+F", "W", "S", "A", ""):
    stretches = [judged(runner, trial, [keys] * 37).stretches[0] for trial in range(10)]
    flows, growths = [stretch.horizontal_flow for stretch in stretches], [stretch.expansion for stretch in stretches]
    print(
        f"{keys or 'still':5} held, 10 views: {sum(stretch.verdict == 'pass' for stretch in stretches)} pass; "
        f"horizontal flow {statistics.mean(flows):+.0f} px ({min(flows):+.0f} to {max(flows):+.0f}), "
        f"expansion {statistics.mean(growths):+.2f} ({min(growths):+.2f} to {max(growths):+.2f})"
    )
