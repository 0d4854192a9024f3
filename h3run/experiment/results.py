"""What an experiment found."""

from typing import Literal, get_args

from pydantic import BaseModel, computed_field

from h3run.experiment.compare import Difference
from h3run.experiment.definition import Arm, Definition
from h3run.experiment.evaluate import Evaluation
from h3run.experiment.judge import Verdict

Outcome = Literal[Verdict, "run failed"]


class RunResult(BaseModel, frozen=True):
    seed: int
    outcome: Outcome
    video: str | None  # these two are relative to the experiment's folder
    record: str
    error: str | None = None
    evaluation: Evaluation | None = None
    difference: Difference | None = None
    """From the same seed's video in the arm that this one is against."""


class ArmResult(BaseModel, frozen=True):
    arm: Arm
    against: str | None
    runs: list[RunResult]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        return {outcome: sum(run.outcome == outcome for run in self.runs) for outcome in get_args(Outcome)}

    @property
    def mean_horizontal_flow(self) -> list[float]:
        """For each stretch, over the runs that made a video."""
        flows = [
            [stretch.horizontal_flow for stretch in run.evaluation.stretches] for run in self.runs if run.evaluation
        ]
        return [sum(values) / len(values) for values in zip(*flows, strict=True)]

    @property
    def psnr(self) -> str:
        values = [run.difference.psnr for run in self.runs if run.difference]
        finite = [value for value in values if value is not None]
        return f"{sum(finite) / len(finite):.1f} dB" if finite else "identical" if values else ""


class Results(BaseModel, frozen=True):
    name: str
    sha256: str
    """Of all that was fixed before the first run: the definition with its criteria, the inputs and the weights."""
    definition: Definition
    prompt: str
    model_notice: str | None
    pinned: bool | None
    arms: list[ArmResult]
