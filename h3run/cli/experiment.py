"""h3run experiment"""

from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from h3run.cli import options
from h3run.cli.launching import take_place
from h3run.cli.output import in_flags, say, show, show_json, table
from h3run.cli.progress import showing_progress
from h3run.cli.runs import run_all, summarize
from h3run.errors import H3RunError, InputError
from h3run.parallel.processes import Processes
from h3run.resources import shipped

if TYPE_CHECKING:
    from h3run.experiment.conduct import Experiment
    from h3run.experiment.design import Design
    from h3run.experiment.results import Results


def experiment(
    *,
    name: Annotated[
        str | None, typer.Argument(help="A shipped experiment or a TOML file. With none, lists them.")
    ] = None,
    first_frame: options.FirstFrame = None,
    shot: options.ShotFlags,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    attempts: Annotated[int, typer.Option(hidden=True)] = 1,
    model: options.ModelFlags,
    gpus: options.Gpus = None,
    out: Annotated[Path, typer.Option(help="Where the experiment's own folder is made.", metavar="FOLDER")] = Path(),
    saving: options.SavingFlags,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how many passes it will take.")] = False,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Make paired runs that differ in one thing, judge them, and write a report. Given again, it goes on."""
    if attempts != 1:
        raise InputError("an experiment takes no `attempts`: keeping the passes that the judge likes would bias it")
    take_place(gpus)
    from h3run.experiment.definition import Setting, load_definition
    from h3run.experiment.design import Design
    from h3run.runner.shot import image_paths

    if name is None:
        paths = sorted(shipped("configs/experiments").glob("*.toml"))
        show(*table((path.stem, load_definition(path)[1].title) for path in paths))
        return
    runner_options: dict[str, Any] = model.given() | {"loras": tuple(model.loras or ())}
    by_arm = {it.name: runner_options.pop(it.name) for it in fields(Setting) if it.name in runner_options}
    chosen_seeds = options.listed_seeds(seed, seeds) or ([] if seed is None else [seed])
    design = Design(name, Setting(first_frame=first_frame, **asdict(shot), **by_arm), chosen_seeds, strict)
    is_lead = Processes.launched().is_lead
    if is_lead:
        say(*map(in_flags, design.notes()))

    from h3run.experiment.conduct import REPORT, Experiment
    from h3run.reports.report import write_report

    with showing_progress() as progress:
        runner_options["progress"] = progress
        if dry_run:
            _show_passes(design, lambda: Experiment(design, runner_options, out), saving, as_json)
            return
        planned = Experiment(design, runner_options, out)
        if is_lead:
            say(*map(in_flags, planned.notes()))
        runs = run_all(planned.begin(), saving.saving(), image_paths(design.shots.values()))
        if not is_lead:
            return
        results = planned.conclude(runs, progress)

    write_report(report := planned.folder / REPORT, results, design)
    if as_json:
        show_json({"report": report, **results.model_dump(mode="json")})
    else:
        show(*_in_tables(results), "", str(report))
    summarize(runs)


def _in_tables(results: "Results") -> list[str]:
    outcomes = map(results.arms[0].outcome_in_words, results.arms[0].counts)
    rates = [(it.arm.name, *it.counts.values(), it.pass_rate.in_words(".0%")) for it in results.arms]
    lines = table([("arm", *outcomes, "pass rate (95% interval)"), *rates])
    differences = [
        (it.arm.name, it.against, it.comparison.pass_rate.in_words("+z.0f", 100), it.psnr)
        for it in results.arms
        if it.comparison
    ]
    if differences:
        lines += ["", *table([("arm", "against", "difference in points (95% interval)", "PSNR"), *differences])]
    return lines


def _show_passes(
    design: "Design", with_weights: Callable[[], "Experiment"], saving: options.SavingFlags, as_json: bool
) -> None:
    """It answers on a machine that has no weights or no GPU too."""
    try:
        planned = with_weights()
    except H3RunError as error:
        say(f"Every pass is counted, since the model cannot be run here: {in_flags(str(error))}")
        to_make = {arm: design.passes_of(arm) for arm in design.settings}
    else:
        say(*map(in_flags, planned.notes()))
        to_make = planned.passes_to_make(saving.saving())
    runs = len(design.scenes) * len(design.definition.seeds)
    arms = {arm: {"runs": runs, "passes": design.passes_of(arm), "to_make": count} for arm, count in to_make.items()}
    total = {name: sum(counts[name] for counts in arms.values()) for name in ("runs", "passes", "to_make")}
    if as_json:
        show_json(total | {"arms": arms})
    else:
        rows = [("arm", "runs", "passes", "to make"), *((arm, *counts.values()) for arm, counts in arms.items())]
        show(*table(rows), "", "It will make {to_make} of the {passes} passes of its {runs} runs.".format(**total))
