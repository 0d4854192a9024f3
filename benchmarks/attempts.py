"""What attempts gain on `mini`, by the judge and by its world's true camera path, and the passes that they cost.

python -m benchmarks.attempts TIMELINES.jsonl [SHOTS] [MODEL]

Each line has 5 s of actions in seconds. A shot is three lines in a row.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h3run
from benchmarks.mini import SHORT_PROMPT, path_score, start_view

_SECONDS, _PARTS = 5, 3


def shot_of(timelines: Sequence[dict[str, Any]], first: int) -> dict[str, Any]:
    segments = [
        segment | {"start": segment["start"] + _SECONDS * part, "end": min(segment["end"], _SECONDS) + _SECONDS * part}
        for part in range(_PARTS)
        for segment in timelines[(first + part) % len(timelines)]["segments"]
        if segment["start"] < _SECONDS
    ]
    return {"unit": "seconds", "segments": segments}


def main(path: str, shots: str = "20", model: str = "mini") -> None:
    timelines = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines() if line.strip()]
    runner = h3run.Runner(model, "cpu")
    for attempts in (1, 4):
        passed, planned, made, scores = 0, 0, 0, []
        for trial in range(int(shots)):
            scene: dict[str, Any] = {"prompt": SHORT_PROMPT, "first_frame": start_view(trial), "seed": 2000 + trial}
            video = runner.render(shot_of(timelines, trial), attempts=attempts, **scene)
            passed += h3run.evaluate(video).verdict == "pass"
            scores.append(path_score(video))
            assert video.record
            planned += video.record.plan.passes
            made += sum(len(it.attempts) or 1 for it in video.record.result.passes)
        miss, drift = (statistics.median(getattr(it, name) for it in scores) for name in ("worst_miss", "drift"))
        print(
            f"{attempts} attempts, {shots} shots: {passed} pass the judge; {sum(it.follows for it in scores)} follow "
            f"the true path, with a median worst miss of {miss:.2f} and {drift:.1f} px at its end; "
            f"{made} passes for {planned} that are kept",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
