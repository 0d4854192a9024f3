"""Run an experiment: fix its criteria, make each arm's videos, then judge them."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from h3run.errors import H3RunError, InputError
from h3run.experiment.compare import compare
from h3run.experiment.definition import Arm, Setting
from h3run.experiment.design import Design
from h3run.experiment.results import ArmResult, Comparison, Results, RunResult
from h3run.experiment.spreadsheet import write_csv
from h3run.files import json_sha256, write_whole
from h3run.loader.card import is_full_size
from h3run.loader.lora_choices import has_turbo
from h3run.loader.model_files import COMPACT
from h3run.outputs.destination import Run, Saving, check_writable
from h3run.progress import Progress
from h3run.record.record import before_any_path
from h3run.runner.batch import Job
from h3run.runner.runner import Runner
from h3run.schedule.images import pixels_sha256
from h3run.verdicts.evaluate import evaluate

REPORT, RESULTS, CSV, DEFINITION = "report.html", "results.json", "results.csv", "experiment.json"


class Experiment:
    """Its folder is named by a hash of its criteria, inputs and weights, so changed criteria make a new experiment.

    Its words and its seeds are not in the hash: they change no video, and no verdict.
    """

    def __init__(self, design: Design, runner_options: Mapping[str, Any], out: Path) -> None:
        @cache
        def runner(model: str | None, checkpoint: str | None, loras: Any, patch: str, profile: str) -> Runner:
            return Runner(model, checkpoint=checkpoint, loras=loras, patch=patch, profile=profile, **runner_options)

        self._design, definition = design, design.definition
        self._runners: dict[str, Runner] = {}
        self._left_out: list[str] = []
        for arm in definition.arms:
            it = design.settings[arm.name]
            try:
                if other := definition.against(arm):
                    other_setting = design.settings[other] if other in self._runners else None
                    _check_can_be_compared(it, other_setting, design.settings[definition.arms[0].name])
                self._runners[arm.name] = runner(it.model, it.checkpoint, it.loras, it.patch, it.profile)
            except H3RunError as error:
                if not arm.optional:
                    raise
                self._left_out.append(f"{arm.name} is left out: {error}")
        self._arms = [arm for arm in definition.arms if arm.name in self._runners]
        self._fixed = {
            "criteria": definition.criteria.model_dump(mode="json"),
            "arms": {arm.name: self._inputs(arm) for arm in self._arms},
        }
        self.sha256 = json_sha256(self._fixed)
        self.folder = out / f"{design.name}-{self.sha256[:8]}"

    def notes(self) -> list[str]:
        """The arms that are left out, and the models' notices."""
        return [*self._left_out, *filter(None, dict.fromkeys(runner.card.notice for runner in self._runners.values()))]

    def passes_to_make(self, saving: Saving) -> dict[str, int]:
        """By arm. A pass that two runs share is made by the first."""
        counts, counted = dict.fromkeys(self._runners, 0), set[str]()
        for arm, job in self._jobs():
            missing = job.runner.missing_passes(job.shot.with_seed(job.seed), job.video, saving)
            counts[arm] += len(missing - counted if saving.reuse else missing)
            counted |= missing
        return counts

    def begin(self) -> list[Job]:
        """Store the criteria, and give the runs to make."""
        check_writable(self.folder / "any.mp4")
        stored = {"sha256": self.sha256, "definition": self._design.definition.model_dump(mode="json"), **self._fixed}
        write_whole(self.folder / DEFINITION, json.dumps(stored, indent=1))
        return [job for _, job in self._jobs()]

    def conclude(self, runs: Sequence[Run], progress: Progress) -> Results:
        """Judge every run, and write the results."""
        design, by_video = self._design, {run.video: run for run in runs}
        arms: dict[str, ArmResult] = {}
        for done, arm in enumerate(self._arms):
            progress("judge", done, len(self._arms))
            results = [self._judge(arm, *it, by_video) for it in product(design.scenes, design.definition.seeds)]
            other = design.definition.against(arm)
            comparison = Comparison.of(results, arms[other].runs) if other else None
            arms[arm.name] = ArmResult(arm=arm, against=other, runs=results, comparison=comparison)
        progress("judge", len(self._arms), len(self._arms))

        first = self._arms[0].name
        build = self._runners[first].build
        found = Results(
            name=design.name,
            sha256=self.sha256,
            definition=design.definition.model_copy(update={"arms": self._arms}),
            prompt=design.shots[first, design.scenes[0]].prompt or "",
            model_notice=build.model_notice,
            pinned=build.pinned,
            arms=list(arms.values()),
        )
        write_whole(self.folder / RESULTS, found.model_dump_json(indent=1))
        write_csv(self.folder / CSV, found)
        return found

    def _jobs(self) -> list[tuple[str, Job]]:
        """With their arms. Those of one model are together, so that it loads once."""
        design, runners, jobs = self._design, list(self._runners.values()), []
        for arm, scene in product(
            sorted(self._runners, key=lambda it: runners.index(self._runners[it])), design.scenes
        ):
            runner, shot = self._runners[arm], design.shots[arm, scene]
            jobs += [(arm, Job(runner, shot, it, self._video(arm, scene, it))) for it in design.definition.seeds]
        return jobs

    def _inputs(self, arm: Arm) -> dict[str, Any]:
        runner, scenes = self._runners[arm.name], {}
        for scene in self._design.scenes:
            shot = self._design.shots[arm.name, scene]
            timeline = shot.timeline.model_dump(mode="json", exclude_none=True, exclude={"first_frame", "seed"})
            scenes[scene] = {"timeline": timeline, "first_frame_sha256": pixels_sha256(shot.first_frame)}
        settings = {"weights_sha256", "lora_sha256", "loras", "patch_sha256", "precision", "profile"}
        return {
            "against": self._design.definition.against(arm),
            "scenes": scenes,
            **runner.build.model_dump(include=settings),
            **runner.shifts,
        }

    def _video(self, arm: str, scene: str, seed: int) -> Path:
        return self.folder / arm / (f"{scene}-seed{seed}.mp4" if scene else f"seed{seed}.mp4")

    def _judge(self, arm: Arm, scene: str, seed: int, runs: Mapping[Path, Run]) -> RunResult:
        run, shot = runs[self._video(arm.name, scene, seed)], self._design.judged_by(arm.name, scene)
        result = partial(RunResult, scene=scene, seed=seed, record=run.record.relative_to(self.folder).as_posix())
        if not run.is_finished:
            error = before_any_path(run.error or "another run is making it right now")
            return result(outcome="run failed", video=None, error=error)
        evaluation = evaluate(run.video, shot.timeline, self._design.definition.criteria)
        other = runs.get(self._video(self._design.definition.against(arm) or "", scene, seed))
        return result(
            outcome=evaluation.verdict,
            video=run.video.relative_to(self.folder).as_posix(),
            evaluation=evaluation,
            difference=compare(run.video, other.video, shot.plan) if other and other.is_finished else None,
        )


def _check_can_be_compared(setting: Setting, other: Setting | None, base: Setting) -> None:
    if other is None:
        raise InputError("the arm that it is against is left out")
    if setting == other:
        raise InputError("it is the same as the arm that it is against")
    needs_the_real_one = setting.model == COMPACT or has_turbo(setting.loras)
    if needs_the_real_one and not is_full_size(base.model):
        raise InputError("it is for the full-size model")
