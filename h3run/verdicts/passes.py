"""The verdict on one denoising pass, from its frames in memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from h3run.schedule.keys import keys_by_clause
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.findings import Verdict, directions, least_stray
from h3run.verdicts.judge import Coverage, Stretch, judge, overall
from h3run.verdicts.measure import measure
from h3run.verdicts.words import LEFT, PAN


def judge_pass(frames: NDArray[np.uint8], clauses: Sequence[str | None]) -> tuple[Verdict, float]:
    """The verdict, and a score from 0 to 1 that ranks attempts at the same clauses. Higher is better.

    `frames` is [frames, height, width, 3], and starts with the picture that the pass started from.
    `clauses` has what each of those frames was told, or None for a frame that is not to be judged.
    """
    if len(frames) != len(clauses):
        raise ValueError(f"{len(frames)} frames need as many clauses, not {len(clauses)}")
    criteria, count = Criteria(), len(frames)
    stretches = judge(clauses, measure(frames, count), criteria).stretches
    score = sum(len(range(*stretch.frames)) * _score(stretch, criteria) for stretch in stretches) / count
    return overall(stretches, Coverage.of(stretches, count), criteria), score


def _score(stretch: Stretch, criteria: Criteria) -> float:
    """1 if it passed, and a half if undecidable. A failure gets less, by how unlike its mean motion is to the keys."""
    if stretch.verdict != "fail":
        return 1 if stretch.verdict == "pass" else 0.5
    if stretch.motion is None or stretch.clause not in keys_by_clause():
        return 0
    asked, speeds, slight = (
        directions(keys_by_clause()[stretch.clause]),
        stretch.motion.speeds,
        least_stray(PAN, criteria),
    )
    if stretch.motion.is_flat:  # a flat picture's strafe is measured as a pan
        asked[PAN], asked[LEFT] = asked[PAN] or asked[LEFT], 0
    along = asked @ speeds / np.linalg.norm(asked) if asked.any() else slight
    return float(1 + along / (np.linalg.norm(speeds) + slight)) / 4
