"""h3run experiment"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import in_flags, say, show, show_json, table
from h3run.cli.progress import showing_progress
from h3run.cli.runs import run_all, summarize
from h3run.errors import InputError
from h3run.model.processes import Processes
from h3run.model.profiles import DEFAULT_PROFILE
from h3run.resources import shipped
from h3run.routing.patch import DEFAULT_PATCH


def experiment(
    *,
    name: Annotated[
        str | None, typer.Argument(help="A shipped experiment or a TOML file. With none, lists them.")
    ] = None,
    first_frame: options.FirstFrame = None,
    shot: options.ShotFlags,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    model: options.ModelFlags,
    out: Annotated[Path, typer.Option(help="Where the experiment's own folder is made.", metavar="FOLDER")] = Path(),
    saving: options.SavingFlags,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Make paired runs that differ in one thing, judge them, and write a report. Given again, it goes on."""
    from h3run.experiment.definition import Setting, load_definition

    if name is None:
        paths = sorted(shipped("configs/experiments").glob("*.toml"))
        show(*table((path.stem, load_definition(path)[1].title) for path in paths))
        return
    load_definition(name)
    fields, runner_options = asdict(shot), model.given()
    if not (prompt := fields.pop("prompt")) or not first_frame:
        raise InputError("an experiment needs your picture and words: give --first-frame and --scene-prompt")

    from h3run.experiment.conduct import REPORT, Experiment

    base = Setting(
        runner_options.pop("model", None),
        runner_options.pop("checkpoint", None),
        tuple(runner_options.pop("loras", ())),
        runner_options.pop("patch", DEFAULT_PATCH),
        runner_options.pop("profile", DEFAULT_PROFILE),
    )
    chosen = options.listed_seeds(seed, seeds) or ([] if seed is None else [seed])
    with showing_progress() as progress:
        runner_options["progress"] = progress
        planned = Experiment(name, prompt, first_frame, base, fields, runner_options, chosen, out, strict)
        is_lead = Processes.launched().is_lead
        if is_lead:
            say(*map(in_flags, planned.notes()))
        runs = run_all(planned.begin(), saving.saving(), [first_frame.resolve()])
        if not is_lead:
            return
        results = planned.conclude(runs, progress)

    report = planned.folder / REPORT
    if as_json:
        show_json({"report": report, **results.model_dump(mode="json")})
    else:
        rows = [(arm.arm.name, *arm.counts.values(), arm.psnr) for arm in results.arms]
        show(*table([("arm", *results.arms[0].counts, "PSNR"), *rows]), "", str(report))
    summarize(runs)
