"""The verdict on one denoising pass, from its frames in memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from h3run.verdicts.criteria import Criteria
from h3run.verdicts.findings import Verdict
from h3run.verdicts.judge import Coverage, changes_in, judge, overall, stretches_of
from h3run.verdicts.measure import measure


def judge_pass(frames: NDArray[np.uint8], clauses: Sequence[str | None]) -> tuple[Verdict, float]:
    """The verdict, and a score from 0 to 1 that ranks attempts at the same clauses. Higher is better.

    `frames` is [frames, height, width, 3], and starts with the picture that the pass started from.
    `clauses` has what each of those frames was told, or None for a frame that is not to be judged.
    """
    if len(frames) != len(clauses):
        raise ValueError(f"{len(frames)} frames need as many clauses, not {len(clauses)}")
    criteria, count = Criteria(), len(frames)
    asked = stretches_of(clauses, count, criteria)
    stretches = judge(asked, measure(frames, count, changes_in(asked, count, criteria)), criteria)
    passed = sum(
        len(range(*stretch.frames)) * np.mean([finding.verdict == "pass" for finding in stretch.findings])
        for stretch in stretches
    )
    return overall(stretches, Coverage.of(stretches, count), criteria), float(passed / count)
