"""What an experiment found."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from pydantic import BaseModel, computed_field

from h3run.experiment.compare import Difference
from h3run.experiment.definition import Arm, Definition
from h3run.experiment.intervals import Estimate, paired_mean_difference, paired_rate_difference, rate
from h3run.schedule.keys import MOTIONS, PANS, TILTS, parse_keys
from h3run.verdicts.evaluate import Evaluation
from h3run.verdicts.findings import Verdict
from h3run.verdicts.judge import Motion, Stretch
from h3run.verdicts.words import in_numbers, in_words

Outcome = Literal[Verdict, "run failed"]
_PAST_TENSE = {"pass": "passed", "fail": "failed"}


class Speed(NamedTuple):
    field: str  # of `Motion`
    words: str
    scale: int  # from the field's unit to the one in `words`


SPEEDS = {
    "pan_left_deg_per_s": Speed("pan_left", "pan left, °/s", 1),
    "tilt_up_deg_per_s": Speed("tilt_up", "tilt up, °/s", 1),
    "left_distances_per_s": Speed("left", "move left, %/s", 100),
    "forward_distances_per_s": Speed("forward", "move forward, %/s", 100),
}
"""The camera's axes, in order, by their names in the results."""


class RunResult(BaseModel, frozen=True):
    scene: str = ""
    seed: int
    outcome: Outcome
    video: str | None  # the video and the record are relative to the experiment's folder
    record: str
    error: str | None = None
    evaluation: Evaluation | None = None
    difference: Difference | None = None
    """How the video differs from the same seed's in the arm that this arm is against."""

    @property
    def passed(self) -> bool:
        return self.outcome == "pass"

    @property
    def stretches(self) -> list[Stretch]:
        return self.evaluation.stretches if self.evaluation else []


class Summary(BaseModel, frozen=True):
    """One stretch, over several runs."""

    frames: tuple[int, int]
    asked: str
    did: list[tuple[str, str]]
    """Each mean motion in words, and its range over the runs."""
    horizontal_flow: float

    @classmethod
    def of(cls, stretches: Sequence[Stretch]) -> "Summary":
        first, motions = stretches[0], [stretch.motion for stretch in stretches if stretch.motion]
        flow = float(np.mean([stretch.horizontal_flow for stretch in stretches]))
        did = _motions_in_words(motions) if motions else [("cannot be followed", "")]
        return cls(frames=first.frames, asked=_asked_in_words(first), did=did, horizontal_flow=round(flow, 2))


def _asked_in_words(stretch: Stretch) -> str:
    if stretch.keys is None:
        return stretch.clause
    keys = parse_keys(stretch.keys)
    pans = {key: f"{words} {'sharply' if 'F' in keys else 'slowly'}" for key, words in PANS.items()}
    return ", ".join(words for key, words in (pans | TILTS | MOTIONS).items() if key in keys) or "holds steady"


def _motions_in_words(motions: Sequence[Motion]) -> list[tuple[str, str]]:
    """Every motion that is notable in any run, so that opposite motions of two runs do not read as none."""
    speeds, is_flat = np.array([motion.speeds for motion in motions]), any(motion.is_flat for motion in motions)
    did = []
    for axis in sorted({axis for motion in motions for axis in motion.notable_axes}):
        mean = speeds[:, axis].mean()
        values = sorted(np.copysign(1, mean) * speeds[:, axis])
        low, high = (in_numbers(axis, value) for value in (values[0], values[-1]))
        did.append((in_words(axis, mean, is_flat), f"{low} to {high}" if len(motions) > 1 else ""))
    return did or [("holds steady", "")]


class SpeedDifference(BaseModel, frozen=True):
    frames: tuple[int, int]
    speed: str
    """One of `SPEEDS`."""
    difference: Estimate
    is_notable: bool
    """Whether the camera moves along this axis in any run of either arm."""


class Comparison(BaseModel, frozen=True):
    """An arm less the one that it is against, over pairs of runs with the same scene and seed."""

    pass_rate: Estimate
    speeds: list[SpeedDifference]
    """For each stretch that has the same frames in both arms, and that could be followed in two pairs or more."""

    @classmethod
    def of(cls, ours: Sequence[RunResult], theirs: Sequence[RunResult]) -> "Comparison":
        by_frames: dict[tuple[int, int], list[tuple[Motion, Motion]]] = {}
        for one, other in zip(ours, theirs, strict=True):
            their_motions = {it.frames: it.motion for it in other.stretches}
            for it in one.stretches:
                if it.motion and (their_motion := their_motions.get(it.frames)):
                    by_frames.setdefault(it.frames, []).append((it.motion, their_motion))
        speeds = [
            SpeedDifference(
                frames=frames,
                speed=name,
                difference=paired_mean_difference([(getattr(a, it.field), getattr(b, it.field)) for a, b in pairs]),
                is_notable=any(axis in motion.notable_axes for pair in pairs for motion in pair),
            )
            for frames, pairs in sorted(by_frames.items())
            for axis, (name, it) in enumerate(SPEEDS.items())
            if len(pairs) > 1
        ]
        passed = ([run.passed for run in runs] for runs in (ours, theirs))
        return cls(pass_rate=paired_rate_difference(*passed), speeds=speeds)


class ArmResult(BaseModel, frozen=True):
    arm: Arm
    against: str | None
    runs: list[RunResult]
    comparison: Comparison | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pass_rate(self) -> Estimate:
        """Of all runs, so that one that is undecidable or broke counts as not passed."""
        return rate([run.passed for run in self.runs])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        return {outcome: sum(run.outcome == outcome for run in self.runs) for outcome in get_args(Outcome)}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stretches(self) -> list[Summary]:
        """Each stretch, over the runs that made a video."""
        by_run = [run.evaluation.stretches for run in self.runs if run.evaluation]
        return [Summary.of(stretches) for stretches in zip(*by_run, strict=True)]

    @staticmethod
    def outcome_in_words(outcome: str) -> str:
        """The word to put beside a count, where "1 pass" could be taken for a denoising pass."""
        return _PAST_TENSE.get(outcome, outcome)

    @property
    def psnr(self) -> str:
        values = [run.difference.psnr for run in self.runs if run.difference]
        finite = [value for value in values if value is not None]
        return f"{sum(finite) / len(finite):.1f} dB" if finite else "identical" if values else ""


class Results(BaseModel, frozen=True):
    name: str
    sha256: str
    """The hash of all that was fixed before the first run: the criteria, the inputs and the weights."""
    definition: Definition
    prompt: str
    model_notice: str | None
    pinned: bool | None
    arms: list[ArmResult]
