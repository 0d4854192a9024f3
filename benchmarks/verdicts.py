"""How well `h3run evaluate` judges play, on rendered third-person scenes that answer late and ease in and out.

python -m benchmarks.verdicts TIMELINES.jsonl [FIRST_SCENE]

Each timeline of the file gets a scene of its own, and so do as many timelines of ten half-second presses.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

import h3run
from h3run.schedule.keys import format_keys, keys_by_clause
from tests.scenes import Scene

PRESS_FRAMES = 12
OPPOSITE = str.maketrans("WSADJLIK", "SWDALJKI")
EASINGS = [(1.0,) * 4, (1.0,) * 7, tuple(0.6 ** np.arange(20)), tuple(0.75 ** np.arange(20))]


def scene_for(seed: int) -> Scene:
    random = np.random.default_rng(seed)
    view, distance, contrast = random.uniform((56, 3, 15), (75, 5, 45))
    easing = EASINGS[seed % len(EASINGS)]
    return Scene(seed, view=view, distance=distance, contrast=contrast, lag=seed % 7, easing=easing)


def told(timeline: dict[str, object]) -> list[str]:
    """The keys that reach the model at each frame."""
    return [format_keys(keys_by_clause()[slot.clause]) for slot in h3run.plan(timeline).frame_slots() if slot]


def timeline_of(keys: list[str]) -> dict[str, object]:
    segments, start = [], 0
    for down, frames in groupby(keys):
        segments.append({"start": start, "end": (start := start + len(list(frames))), "keys": down})
    return {"unit": "frames", "segments": segments}


def ten_presses(seed: int) -> list[str]:
    random, presses = np.random.default_rng([seed, 1]), [""]
    for _ in range(10):
        presses.append(random.choice([key for key in "WSADJLIK" if key != presses[-1]]))
    return [str(key) for key in presses[1:] for _ in range(PRESS_FRAMES)]


def with_a_press_reversed(keys: list[str], seed: int) -> list[str]:
    """For half a second, one key that is down throughout it becomes its opposite."""
    random = np.random.default_rng([seed, 2])
    starts = range(len(keys) - PRESS_FRAMES + 1)
    held = [(at, key) for at in starts for key in "WSADJLIK" if all(key in it for it in keys[at : at + PRESS_FRAMES])]
    start, key = held[random.integers(len(held))]
    press = [down.replace(key, key.translate(OPPOSITE)) for down in keys[start : start + PRESS_FRAMES]]
    return keys[:start] + press + keys[start + PRESS_FRAMES :]


def cases(timelines: Path, first_scene: int) -> Iterator[tuple[str, int, list[str]]]:
    """Each one's kind, the seed of its scene, and each frame's keys."""
    lines = timelines.read_text().splitlines()
    for seed, line in enumerate(lines, first_scene):
        yield timelines.name, seed, told(json.loads(line))
    for seed in range(first_scene + len(lines), first_scene + 2 * len(lines)):
        yield "ten half-second presses", seed, ten_presses(seed)


def main(timelines: str, first_scene: str = "1000") -> None:
    for kind, group in groupby(cases(Path(timelines), int(first_scene)), key=lambda case: case[0]):
        right, wrong, judged, lag_errors = Counter[str](), Counter[str](), [], []
        for _, seed, keys in group:
            scene, timeline = scene_for(seed), timeline_of(keys)
            with tempfile.TemporaryDirectory() as scratch:
                video = scene.film(Path(scratch, "scene.mp4"), told(timeline))
                result = h3run.evaluate(video, timeline)
                wrong[h3run.evaluate(video, timeline_of(with_a_press_reversed(keys, seed))).verdict] += 1
            right[result.verdict] += 1
            judged.append(result.judged)
            if result.lag_frames is not None:
                half_eased = np.searchsorted(np.cumsum(scene.easing), sum(scene.easing) / 2)
                lag_errors.append(abs(result.lag_frames - scene.lag - half_eased))
        print(
            f"{kind}: {np.mean(judged):.1%} of the frames judged; right videos {dict(right)}; "
            f"with a press reversed {dict(wrong)}; "
            f"lag found in {len(lag_errors)}, off by at most {max(lag_errors, default=0)} frames",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
