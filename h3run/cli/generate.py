"""h3run generate"""

from dataclasses import asdict, replace
from itertools import islice, product
from pathlib import Path
from typing import Annotated

import typer

from h3run import limits
from h3run.cli import options
from h3run.cli.dry_run import runner_if_possible, show_needs
from h3run.cli.launching import take_place
from h3run.cli.output import say
from h3run.cli.progress import showing_progress
from h3run.cli.remarks import Remarks
from h3run.cli.runs import run_all, show_runs, summarize
from h3run.errors import InputError
from h3run.loader.card import read_card
from h3run.parallel.processes import Processes
from h3run.schedule.reading import is_manifest, load_timeline


def generate(
    *,
    timelines: Annotated[
        list[Path] | None,
        typer.Argument(help="Timelines, or .jsonl manifests of them. With none, the flags give the whole request."),
    ] = None,
    first_frame: options.FirstFrame = None,
    last_frame: options.LastFrame = None,
    actions: options.ActionFlags,
    scene: options.ShotFlags,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    attempts: options.Attempts = 1,
    model: options.ModelFlags,
    gpus: options.Gpus = None,
    out: options.Out = None,
    shard: options.Shard = None,
    saving: options.SavingFlags,
    dry_run: options.DryRun = False,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Make videos, each with its record beside it. Given again, it goes on from what is finished."""
    take_place(gpus)
    from h3run.outputs.destination import check_writable
    from h3run.outputs.naming import video_paths
    from h3run.runner.shares import share_of
    from h3run.runner.shot import image_paths
    from h3run.runner.timelines import CHECKED_IN_FULL, read_shots

    card, (share, shares) = read_card(model.model, model.loras or ()), options.parse_shard(shard)
    listed_seeds = options.listed_seeds(seed, seeds)
    overrides = asdict(actions) | asdict(scene) | {"first_frame": first_frame, "last_frame": last_frame, "seed": seed}
    read = read_shots(timelines or [None], card.defaults, strict, overrides)
    shots = {name: shot.with_attempts(attempts) for name, shot in read.items()}
    if len(shots) * len(listed_seeds) > limits.RUNS:
        raise InputError(f"a batch is limited to {limits.RUNS:,} runs, and this has {len(shots) * len(listed_seeds):,}")
    load_timeline(next(iter(shots.values())).timeline, seed=max(listed_seeds, default=None))
    has_manifest = any(map(is_manifest, timelines or ()))
    all_videos = video_paths(list(shots), listed_seeds, out, has_manifest)
    is_batch = has_manifest or len(all_videos) > 1
    all_runs = list(product(shots.values(), options.each_seed(listed_seeds)))
    wanted = [(*all_runs[place], all_videos[place]) for place in share_of(all_runs, share, shares)]
    remark_on = Remarks(has_manifest or len(shots) > 1)
    for first in islice(dict.fromkeys(shot for shot, _, _ in wanted), 0 if dry_run else CHECKED_IN_FULL):
        remark_on(first)
    if missing := next((video for _, _, video in wanted if not video.is_file()), None):
        check_writable(missing)
    is_lead = Processes.launched().is_lead
    if is_lead:
        say(*filter(None, [card.notice]))

    from h3run.runner.batch import Job
    from h3run.runner.dry_run import needs_of
    from h3run.runner.runner import Runner

    to_save, inputs = replace(saving.saving(), is_batch=is_batch), image_paths(shots.values())
    if dry_run:
        with showing_progress() as progress:
            needs = needs_of(wanted, runner_if_possible(model, progress), to_save, inputs, remark_on, progress)
        if is_lead:
            show_needs(len(wanted), needs, attempts, all_videos[0].parent, as_json)
        return

    with showing_progress() as progress:
        runner = Runner(**model.given(), progress=progress)
        runs = run_all([Job(runner, *run) for run in wanted], to_save, inputs, remark_on)
    if is_lead:
        show_runs(runs, as_json)
        if has_manifest:
            _tell_of_other_lines(all_videos[0].parent, set(shots))
        summarize(runs, is_shared=is_batch)


def _tell_of_other_lines(folder: Path, names: set[str]) -> None:
    from h3run.outputs.manifest import is_of_another_line

    if others := sorted(video.name for video in folder.glob("*.mp4") if is_of_another_line(video, names)):
        say(
            f"{folder} also has videos from lines that are not in this batch ({len(others):,}), such as {others[0]}. "
            "An edited line with no id leaves one. `h3run index` includes them, unless it is given --manifest"
        )
