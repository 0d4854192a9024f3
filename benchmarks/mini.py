"""How well `mini` follows timelines, on starting views, seeds and switch slots that it was not trained on.

python -m benchmarks.mini [--model MODEL] [--play TIMELINES.jsonl]
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import h3run
from h3run.schedule import grid
from h3run.schedule.keys import KEYS
from h3run.verdicts.evaluate import Evaluation
from training import world
from training.examples import picture
from training.registration import PathScore, score_path

REVERSALS = [("J+F", "L+F"), ("L+F", "J+F"), ("I", "K"), ("K", "I"), ("J", "L"), ("L", "J"), ("I", "K"), ("K", "I")]
SWITCHES = [slot for slot in range(7, 32) if world.is_held_out(slot)]
CONDITIONS: dict[str, dict[str, Any]] = {
    "exact": {},
    "--patch unrouted": {"patch": "unrouted"},
    "--profile fast": {"profile": "fast"},
    "--checkpoint none": {"checkpoint": "none"},
}
SHORT_PROMPT = "Lights at night."
LONG_PROMPT = (
    "A third-person view of a traveller in a green jacket, who waits at the edge of a harbour town after the rain. "
    "Paper lanterns in amber, turquoise and ivory hang in rows along the quay, and their glow fills the mist. "
    "Far off, fishing boats rock at their moorings, a bell rings twice, and gulls settle on the tiled roofs. "
    "The image is cinematic and photorealistic, with a shallow depth of field, gentle film grain and deep blue shadows."
)


def start_view(trial: int) -> Image.Image:
    return picture(world.random_start(np.random.default_rng([2027, trial])))


def path_score(video: h3run.Video) -> PathScore:
    """Against the world's true camera path for the keys that the model was told, with no use of the judge."""
    return score_path(video.frames, ["+".join(compress(KEYS, down)) for down in video.actions])


def seam_ratio(frames: NDArray[np.uint8], patch: int = grid.ROW_PIXELS) -> float:
    """The mean step in colour across a patch's edge, against that one pixel to either side."""
    across = beside = 0.0
    for axis in (1, 2):
        steps = np.abs(np.diff(frames.astype(np.int16), axis=axis)).swapaxes(0, axis).sum((1, 2, 3))
        edges = np.arange(patch - 1, len(steps), patch)
        across += steps[edges].sum()
        beside += (steps[edges - 1] + steps[edges + 1]).sum() / 2
    return across / beside


def measure_play(model: str, timelines: list[dict[str, Any]]) -> None:
    runner, verdicts, scores, seams = h3run.Runner(model, "cpu"), Counter[str](), [], []
    for trial, timeline in enumerate(timelines):
        video = runner.render(timeline, prompt=SHORT_PROMPT, first_frame=start_view(trial), seed=1000 + trial)
        with tempfile.TemporaryDirectory() as scratch:
            verdicts[h3run.evaluate(video.save(Path(scratch) / "play.mp4").video).verdict] += 1
        scores.append(path_score(video))
        seams.append([seam_ratio(video.frames, patch) for patch in (grid.ROW_PIXELS, grid.ROW_PIXELS // 2)])
    print(
        f"{len(scores)} videos of play: {dict(verdicts)}; {sum(score.follows for score in scores)} follow the true "
        f"path, and end a median {statistics.median(score.drift for score in scores):.1f} px from its end"
    )
    for patch, ratios in zip((32, 16), zip(*seams, strict=True), strict=True):
        print(f"seams every {patch} px: ratio {statistics.mean(ratios):.2f}, at worst {max(ratios):.2f}", flush=True)


def measure_drift(model: str, views: int) -> None:
    runner = h3run.Runner(model, "cpu")
    for prompt in (SHORT_PROMPT, LONG_PROMPT, " ".join([LONG_PROMPT] * 3)):
        scores = [
            path_score(runner.render({"preset": "still"}, prompt=prompt, first_frame=start_view(trial), seed=trial))
            for trial in range(views)
        ]
        drifts = [score.drift for score in scores]
        print(
            f"still under {len(prompt.split())} words, {views} views: {sum(score.follows for score in scores)} stay; "
            f"drift {statistics.mean(drifts):.1f} px, at worst {max(drifts):.1f}",
            flush=True,
        )


def judged(runner: h3run.Runner, trial: int, slots: list[str]) -> Evaluation:
    with tempfile.TemporaryDirectory() as scratch:
        start_view(trial).save(image := Path(scratch) / "view.png")
        timeline = {"prompt": SHORT_PROMPT, "first_frame": image, "seed": 1000 + trial, "slots": slots}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--play", type=Path, help="a timeline's actions on each line")
    arguments = parser.parse_args()
    if arguments.play:
        lines = arguments.play.read_text(encoding="utf-8").splitlines()
        measure_play(arguments.model, [json.loads(line) for line in lines if line.strip()])
    measure_drift(arguments.model, views=5)
    for condition in CONDITIONS:
        count_reversals(arguments.model, condition, trials=40)
    for keys in ("J", "J+F", "K", "W", "S", "A", "W+J", ""):
        measure_held(arguments.model, keys, views=10)


if __name__ == "__main__":
    main()
