"""h3run generate"""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from h3run import limits
from h3run.cli import options
from h3run.cli.launching import take_place
from h3run.cli.output import say
from h3run.cli.progress import showing_progress
from h3run.cli.runs import run_all, show_runs, summarize
from h3run.errors import InputError
from h3run.loader.card import read_card
from h3run.parallel.processes import Processes
from h3run.schedule.reading import is_manifest, load_timeline

if TYPE_CHECKING:
    from h3run.runner.shot import Shot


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
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Make videos, each with its record beside it. Given again, it goes on from what is finished."""
    take_place(gpus)
    from h3run.outputs.destination import check_writable
    from h3run.outputs.naming import video_paths
    from h3run.runner.shot import image_paths
    from h3run.runner.timelines import CHECKED_IN_FULL, read_shots

    card, share = read_card(model.model, model.loras or ()), options.parse_shard(shard)
    listed_seeds = options.listed_seeds(seed, seeds)
    overrides = asdict(actions) | asdict(scene) | {"first_frame": first_frame, "last_frame": last_frame, "seed": seed}
    read = read_shots(timelines or [None], card.defaults, strict, overrides)
    shots = {name: shot.with_attempts(attempts) for name, shot in read.items()}
    if len(shots) * len(listed_seeds) > limits.RUNS:
        raise InputError(f"a batch is limited to {limits.RUNS:,} runs, and this has {len(shots) * len(listed_seeds):,}")
    load_timeline(next(iter(shots.values())).timeline, seed=max(listed_seeds, default=None))
    has_manifest = any(map(is_manifest, timelines or ()))
    all_videos = video_paths(list(shots), listed_seeds, out, has_manifest)
    videos, is_batch = all_videos[share], has_manifest or len(all_videos) > 1
    wanted = list(product(shots.values(), options.each_seed(listed_seeds)))[share]
    remark_on = _remarking(has_manifest or len(shots) > 1)
    for first in islice(dict.fromkeys(shot for shot, _ in wanted), CHECKED_IN_FULL):
        remark_on(first)
    if missing := next((video for video in videos if not video.is_file()), None):
        check_writable(missing)
    is_lead = Processes.launched().is_lead
    if is_lead:
        say(*filter(None, [card.notice]))

    from h3run.runner.batch import Job
    from h3run.runner.runner import Runner

    with showing_progress() as progress:
        runner = Runner(**model.given(), progress=progress)
        jobs = [Job(runner, *asked, video) for asked, video in zip(wanted, videos, strict=True)]
        runs = run_all(jobs, replace(saving.saving(), is_batch=is_batch), image_paths(shots.values()), remark_on)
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


def _remarking(is_one_of_many: bool) -> Callable[["Shot"], None]:
    """It says what is lost of each shot, once."""
    places = set()

    def remark_on(shot: "Shot") -> None:
        if shot.place not in places and (remarks := shot.remarks):
            say(*([f"{shot.place}:"] if is_one_of_many else []), *remarks)
        places.add(shot.place)

    return remark_on
