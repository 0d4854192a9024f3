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
    scene: options.ShotFlags,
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
    from h3run.outputs.destination import check_page_path
    from h3run.outputs.naming import take_paths
    from h3run.record.verify import own_record
    from h3run.reports.takes import takes_page_of, write_takes_page
    from h3run.runner.take import model_settings, take

    listed_seeds, record = options.listed_seeds(seed, seeds), own_record(video := video.expanduser())[0]
    settings = (model_settings(record) if record else {}) | model.given()
    loras = parse_loras(settings.get("loras", ()))
    card, overrides = read_card(settings.get("model"), loras), asdict(actions) | asdict(scene)
    shot = take(video, at, timeline, card.defaults, has_turbo(loras), strict, seed=seed, **overrides)
    shot.with_seed(max(listed_seeds, default=None))
    videos = take_paths(video, listed_seeds, out)
    if page := takes_page_of(video, out) if len(videos) > 1 else None:
        check_page_path(page)
    is_lead, kept = Processes.launched().is_lead, shot.kept_frames
    if is_lead:
        lengths = f"Keeping {kept} frames ({kept / FPS:.2f} s), and making {shot.plan.num_frames - kept} new ones."
        say(lengths, *shot.remarks, *filter(None, [card.notice]))

    from h3run.runner.batch import Job
    from h3run.runner.runner import Runner

    with showing_progress() as progress:
        runner, each_seed = Runner(**settings, progress=progress), options.each_seed(listed_seeds)
        runs = run_all([Job(runner, shot, *it) for it in zip(each_seed, videos, strict=True)], saving.saving())
    if is_lead:
        if page and (finished := [run.video for run in runs if run.is_finished]):
            write_takes_page(page, video, finished)
            say(f"the takes, side by side: {page}")
        show_runs(runs, as_json)
        summarize(runs)
