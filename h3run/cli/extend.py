"""h3run extend"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.launching import take_place
from h3run.cli.output import say
from h3run.cli.progress import showing_progress
from h3run.cli.runs import run_all, show_runs, summarize
from h3run.loader.card import read_card
from h3run.loader.lora_choices import has_turbo, parse_loras
from h3run.parallel.processes import Processes
from h3run.schedule.grid import FPS


def extend(
    *,
    video: Annotated[Path, typer.Argument(help="Any video. It is never changed.")],
    timeline: Annotated[
        Path | None, typer.Argument(help="What comes after the cut. With no actions, the recorded ones are retaken.")
    ] = None,
    at: Annotated[
        float | None, typer.Option(help="Keep the frames before this time. Default: all.", metavar="SECONDS")
    ] = None,
    actions: options.ActionFlags,
    shot: options.ShotFlags,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    model: options.ModelFlags,
    gpus: options.Gpus = None,
    out: options.Out = None,
    saving: options.SavingFlags,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Continue, retake or branch a video from any frame. What you leave open comes from its record."""
    take_place(gpus)
    from h3run.outputs.naming import take_paths
    from h3run.reports.pages import check_page_path
    from h3run.reports.takes import takes_page_of, write_takes_page
    from h3run.runner.take import cut_video, model_settings, prepare_take

    listed_seeds, cut = options.listed_seeds(seed, seeds), cut_video(video, at)
    settings = (model_settings(cut.record) if cut.record else {}) | model.given()
    loras = parse_loras(settings.get("loras", ()))
    card, overrides = read_card(settings.get("model"), loras), asdict(actions) | asdict(shot)
    job = prepare_take(cut, timeline, card.defaults, has_turbo(loras), strict, seed=seed, **overrides)
    job.with_seed(max(listed_seeds, default=None))
    videos = take_paths(cut.kept.video, listed_seeds, out)
    if page := takes_page_of(cut.kept.video, out) if len(videos) > 1 else None:
        check_page_path(page)
    is_lead, kept = Processes.launched().is_lead, job.plan.kept_frames
    if is_lead:
        lengths = f"Keeping {kept} frames ({kept / FPS:.2f} s), and making {job.plan.num_frames - kept} new ones."
        say(lengths, *job.remarks, *filter(None, [card.notice]))

    from h3run.runner.batch import Task
    from h3run.runner.runner import Runner

    with showing_progress() as progress:
        runner, prepare = Runner(**settings, progress=progress), lambda: job
        tasks = [Task(runner, prepare, *take) for take in zip(options.each_seed(listed_seeds), videos, strict=True)]
        runs = run_all(tasks, saving.saving())
    if is_lead:
        if page and (finished := [run.video for run in runs if run.is_finished]):
            write_takes_page(page, cut.kept.video, finished)
            say(f"the takes, side by side: {page}")
        show_runs(runs, as_json)
        summarize(runs, is_shared=len(runs) > 1)
