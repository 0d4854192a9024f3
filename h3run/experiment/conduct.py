"""Run an experiment: fix its criteria, make each arm's videos, then judge them."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from h3run.documents import errors_in
from h3run.errors import H3RunError, InputError
from h3run.experiment.compare import compare
from h3run.experiment.definition import Arm, Setting, against, load_definition, settings
from h3run.experiment.evaluate import evaluate
from h3run.experiment.report import write_report
from h3run.experiment.results import ArmResult, Results, RunResult
from h3run.files import json_sha256, write_whole
from h3run.loader.card import is_full_size, read_card
from h3run.loader.layouts import COMPACT
from h3run.loader.lora_choices import has_turbo
from h3run.progress import Progress
from h3run.record.outputs import RunFiles
from h3run.record.record import before_any_path
from h3run.runner.batch import Task
from h3run.runner.destination import Run
from h3run.runner.job import Job, prepare
from h3run.runner.runner import Runner
from h3run.schedule.explain import describe_losses
from h3run.schedule.first_frame import pixels_sha256

REPORT, RESULTS, DEFINITION = "report.html", "results.json", "experiment.json"


class Experiment:
    """Its folder is named by a hash of everything fixed beforehand, so changed criteria make a new experiment."""

    def __init__(
        self,
        name: str | Path,
        prompt: str,
        first_frame: Path,
        base: Setting,
        timeline_fields: Mapping[str, Any],
        runner_options: Mapping[str, Any],
        seeds: Sequence[int],
        out: Path,
        strict: bool = False,
    ) -> None:
        path, definition = load_definition(name)
        self.name = path.stem
        self.prompt = prompt

        @cache
        def runner(model: str | None, checkpoint: str | None, loras: Any, patch: str, profile: str) -> Runner:
            return Runner(model, checkpoint=checkpoint, loras=loras, patch=patch, profile=profile, **runner_options)

        arms = settings(definition, base, path.parent)
        self.jobs: dict[str, Job] = {}
        for name, setting in arms.items():
            with errors_in(f"the arm {name}"):
                # Every arm has the size of the experiment's own model. Only its LoRAs may change its steps.
                words = f"{prompt} {setting.prompt_suffix}" if setting.prompt_suffix else prompt
                defaults = read_card(base.model, setting.loras).defaults
                self.jobs[name] = prepare(
                    setting.actions, defaults, strict, prompt=words, first_frame=first_frame, **timeline_fields
                )
        if len(lengths := {job.plan.num_frames for job in self.jobs.values()}) > 1:
            raise InputError(f"the arms must be equally long to be compared, but have {sorted(lengths)} frames")

        self._runners: dict[str, Runner] = {}
        self._left_out: list[str] = []
        for arm in definition.arms:
            it = arms[arm.name]
            try:
                if other := against(definition, arm):
                    _check_can_be_compared(it, arms[other] if other in self._runners else None, base)
                self._runners[arm.name] = runner(it.model, it.checkpoint, it.loras, it.patch, it.profile)
            except H3RunError as error:
                if not arm.optional:
                    raise
                self._left_out.append(f"{arm.name} is left out: {error}")
                del self.jobs[arm.name]
        kept = [arm for arm in definition.arms if arm.name in self.jobs]
        self.definition = definition.model_copy(
            update={"seeds": tuple(dict.fromkeys(seeds or definition.seeds)), "arms": kept}
        )

        self._fixed = {
            "definition": self.definition.model_dump(mode="json"),
            "arms": {arm: self._inputs(arm) for arm in self.jobs},
        }
        self.sha256 = json_sha256(self._fixed)
        self.folder = out / f"{self.name}-{self.sha256[:8]}"

    def notes(self) -> list[str]:
        """What is lost of each arm's input, and of the image; the arms that are left out; the models' notices."""
        losses = [
            f"{arm}: {line}" for arm, job in self.jobs.items() for line in describe_losses(job.plan) + job.plan.notes
        ]
        notices = dict.fromkeys(runner.card.notice for runner in self._runners.values())
        return [*losses, *next(iter(self.jobs.values())).notes, *self._left_out, *filter(None, notices)]

    def begin(self) -> list[Task]:
        """Store the criteria, and give the runs to make."""
        RunFiles(self.folder / "any.mp4").check_writable()
        write_whole(self.folder / DEFINITION, json.dumps({"sha256": self.sha256, **self._fixed}, indent=1))
        by_runner = sorted(self.jobs, key=lambda arm: list(self._runners.values()).index(self._runners[arm]))
        prepared = {arm: partial(self.jobs.__getitem__, arm) for arm in self.jobs}
        return [
            Task(self._runners[arm], prepared[arm], seed, self._video(arm, seed))
            for arm in by_runner
            for seed in self.definition.seeds
        ]

    def conclude(self, runs: Sequence[Run], progress: Progress) -> Results:
        """Judge every run, and write the results and the report."""
        by_video = {run.video: run for run in runs}
        arms, plans = [], {}
        for done, arm in enumerate(self.definition.arms):
            progress("judge", done, len(self.jobs))
            results = [self._judge(arm, seed, by_video) for seed in self.definition.seeds]
            arms.append(ArmResult(arm=arm, against=against(self.definition, arm), runs=results))
            plans[arm.name] = self._judged_by(arm).plan
        progress("judge", len(self.jobs), len(self.jobs))

        build = self._runners[self.definition.arms[0].name].build
        found = Results(
            name=self.name,
            sha256=self.sha256,
            definition=self.definition,
            prompt=self.prompt,
            model_notice=build.model_notice,
            pinned=build.pinned,
            arms=arms,
        )
        write_whole(self.folder / RESULTS, found.model_dump_json(indent=1))
        write_report(self.folder / REPORT, found, plans, next(iter(self.jobs.values())).first_frame)
        return found

    def _inputs(self, arm: str) -> dict[str, Any]:
        job, runner = self.jobs[arm], self._runners[arm]
        settings = {"weights_sha256", "lora_sha256", "loras", "patch_sha256", "precision", "profile"}
        return {
            "timeline": job.timeline.model_dump(mode="json", exclude_none=True, exclude={"first_frame", "seed"}),
            "first_frame_sha256": pixels_sha256(job.first_frame),
            **runner.build.model_dump(include=settings, exclude_defaults=True),
            **runner.shifts,
        }

    def _video(self, arm: str, seed: int) -> Path:
        return self.folder / arm / f"seed{seed}.mp4"

    def _judged_by(self, arm: Arm) -> Job:
        """An arm with no clauses is held to the timeline of the arm that it is against."""
        other = against(self.definition, arm)
        if self.jobs[arm.name].plan.clauses or other is None:
            return self.jobs[arm.name]
        return self._judged_by(next(earlier for earlier in self.definition.arms if earlier.name == other))

    def _judge(self, arm: Arm, seed: int, runs: Mapping[Path, Run]) -> RunResult:
        run, job = runs[self._video(arm.name, seed)], self._judged_by(arm)
        record = run.record.relative_to(self.folder).as_posix()
        if not run.is_finished:
            error = before_any_path(run.error or "another run is making it right now")
            return RunResult(seed=seed, outcome="run failed", video=None, record=record, error=error)
        evaluation = evaluate(run.video, job.timeline, self.definition.criteria)
        other = runs.get(self._video(against(self.definition, arm) or "", seed))
        return RunResult(
            seed=seed,
            outcome=evaluation.verdict,
            video=run.video.relative_to(self.folder).as_posix(),
            record=record,
            evaluation=evaluation,
            difference=compare(run.video, other.video, job.plan) if other and other.is_finished else None,
        )


def _check_can_be_compared(setting: Setting, other: Setting | None, base: Setting) -> None:
    if other is None:
        raise InputError("the arm that it is against is left out")
    if setting == other:
        raise InputError("it is the same as the arm that it is against")
    needs_the_real_one = setting.model == COMPACT or has_turbo(setting.loras)
    if needs_the_real_one and not is_full_size(base.model):
        raise InputError("it is for the full-size model")
