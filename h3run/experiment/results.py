"""What an experiment found."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from pydantic import BaseModel, computed_field

from h3run.experiment.compare import Difference
from h3run.experiment.definition import Arm, Definition
from h3run.schedule.keys import MOTIONS, PANS, TILTS, keys_by_clause
from h3run.verdicts.evaluate import Evaluation
from h3run.verdicts.findings import Verdict, in_numbers, in_words
from h3run.verdicts.judge import Motion, Stretch

Outcome = Literal[Verdict, "run failed"]


class RunResult(BaseModel, frozen=True):
    scene: str = ""
    seed: int
    outcome: Outcome
    video: str | None  # these two are relative to the experiment's folder
    record: str
    error: str | None = None
    evaluation: Evaluation | None = None
    difference: Difference | None = None
    """From the same seed's video in the arm that this one is against."""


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
        return cls(frames=first.frames, asked=_asked_in_words(first.clause), did=did, horizontal_flow=round(flow, 2))


def _asked_in_words(clause: str) -> str:
    if (keys := keys_by_clause().get(clause)) is None:
        return clause
    pans = {key: f"{words} {'sharply' if 'F' in keys else 'slowly'}" for key, words in PANS.items()}
    return ", ".join(words for key, words in (pans | TILTS | MOTIONS).items() if key in keys) or "holds steady"


def _motions_in_words(motions: Sequence[Motion]) -> list[tuple[str, str]]:
    """What any run did to speak of, so that two opposite ones do not read as none."""
    speeds, is_flat = np.array([motion.speeds for motion in motions]), any(motion.is_flat for motion in motions)
    did = []
    for axis in sorted({axis for motion in motions for axis in motion.notable_axes}):
        mean = speeds[:, axis].mean()
        values = sorted(np.copysign(1, mean) * speeds[:, axis])
        low, high = (in_numbers(axis, value) for value in (values[0], values[-1]))
        did.append((in_words(axis, mean, is_flat), f"{low} to {high}" if len(motions) > 1 else ""))
    return did or [("holds steady", "")]


class ArmResult(BaseModel, frozen=True):
    arm: Arm
    against: str | None
    runs: list[RunResult]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        return {outcome: sum(run.outcome == outcome for run in self.runs) for outcome in get_args(Outcome)}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stretches(self) -> list[Summary]:
        """Over the runs that made a video."""
        by_run = [run.evaluation.stretches for run in self.runs if run.evaluation]
        return [Summary.of(stretches) for stretches in zip(*by_run, strict=True)]

    @property
    def psnr(self) -> str:
        values = [run.difference.psnr for run in self.runs if run.difference]
        finite = [value for value in values if value is not None]
        return f"{sum(finite) / len(finite):.1f} dB" if finite else "identical" if values else ""


class Results(BaseModel, frozen=True):
    name: str
    sha256: str
    """Of all that was fixed before the first run: the criteria, the inputs and the weights."""
    definition: Definition
    prompt: str
    model_notice: str | None
    pinned: bool | None
    arms: list[ArmResult]
