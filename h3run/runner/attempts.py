"""Make a pass again until it follows its keys."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from h3run.media.frames import read_frames
from h3run.media.video import Frames
from h3run.progress import log
from h3run.record.record import Attempt
from h3run.runner.request import PassRequest
from h3run.runner.store import StoredPass
from h3run.schedule import grid
from h3run.schedule.plan import Plan, PlannedPass

if TYPE_CHECKING:
    from h3run.verdicts.findings import Verdict

Made = tuple[StoredPass, Frames | None]  # a pass from the store has no frames


def best_attempt(request: PassRequest, plan: Plan, index: int, most: int, make: Callable[[PassRequest], Made]) -> Made:
    """The first that does not fail, or else the best. It lists every attempt, and has the seconds of them all."""
    planned = plan.chain[index]
    clauses = [slot.trained_clause for slot in plan.slots[slice(*planned.slots)]]
    attempts, made_now, best_score = [], [], -1.0
    for number in range(most):
        stored, frames = make(replace(request, seed=grid.attempt_seed(request.seed, number)))
        verdict, score = _judged(stored, clauses, planned.shown.stop)
        attempts.append(Attempt(seed=stored.made.seed, verdict=verdict))
        made_now += [] if stored.reused else [stored.made]
        if verdict != "fail" or score > best_score:
            kept, kept_frames, best_score = stored, frames, score
        if verdict != "fail":
            break
        if number + 1 < most:
            when = f"from {planned.frames[0] / grid.FPS:.2f} s"
            log.warning(f"the pass {when} does not follow its keys, so it gets attempt {number + 2} of {most}")
    seconds: Counter[str] = Counter()
    for made in made_now:
        seconds.update(made.seconds)
    kept = replace(kept, made=kept.made.model_copy(update={"seconds": dict(seconds)}), reused=not made_now)
    return replace(kept, attempts=attempts), kept_frames


def failure_notes(planned: PlannedPass, stored: StoredPass) -> list[str]:
    """One, if every attempt failed."""
    if not stored.attempts or stored.attempts[-1].verdict != "fail":
        return []
    start, end = (frame / grid.FPS for frame in planned.frames)
    return [
        f"The pass from {start:.2f} to {end:.2f} s still does not follow its keys after {len(stored.attempts)} "
        "attempts. The best one is kept."
    ]


def _judged(stored: StoredPass, clauses: Sequence[str], shown_frames: int) -> tuple["Verdict", float]:
    """From its H.264, which is all that the store keeps. So a pass is judged alike, whether it was made or found."""
    from h3run.verdicts.passes import judge_pass  # OpenCV is slow to import

    frames = np.stack([*islice(read_frames(stored.array("mp4").tobytes()), shown_frames)])
    told: list[str | None] = [None] * shown_frames
    for slot, clause in enumerate(clauses):
        for frame in range(grid.slot_start(slot), min(grid.slot_start(slot + 1), shown_frames)):
            told[frame] = clause
    return judge_pass(frames, told)
