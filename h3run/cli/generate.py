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
from h3run.schedule.timeline import Defaults

if TYPE_CHECKING:
    from h3run.runner.job import Job
    from h3run.runner.timelines import Clip


def generate(
    *,
    timelines: Annotated[
        list[Path] | None,
        typer.Argument(help="Timelines, or .jsonl manifests of them. With none, the flags give the whole request."),
    ] = None,
    first_frame: options.FirstFrame = None,
    actions: options.ActionFlags,
    shot: options.ShotFlags,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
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
    from h3run.outputs.naming import video_paths
    from h3run.record.run_files import RunFiles
    from h3run.runner.job import image_paths
    from h3run.runner.timelines import CHECKED_IN_FULL, read_clips

    card, share = read_card(model.model, model.loras or ()), options.parse_shard(shard)
    listed_seeds = options.listed_seeds(seed, seeds)
    overrides = asdict(actions) | asdict(shot) | {"first_frame": first_frame, "seed": seed}
    clips = read_clips(timelines or [None], card.defaults, strict, overrides)
    if len(clips) * len(listed_seeds) > limits.RUNS:
        raise InputError(f"a batch is limited to {limits.RUNS:,} runs, and this has {len(clips) * len(listed_seeds):,}")
    load_timeline(clips[0].timeline, seed=max(listed_seeds, default=None))
    has_manifest = any(map(is_manifest, timelines or ()))
    all_videos = video_paths([clip.name for clip in clips], listed_seeds, out, has_manifest)
    videos, is_batch = all_videos[share], has_manifest or len(all_videos) > 1
    preparers = [_preparer(clip, card.defaults, has_manifest or len(clips) > 1) for clip in clips]
    wanted = list(product(preparers, options.each_seed(listed_seeds)))[share]
    for prepare in islice(dict.fromkeys(prepare for prepare, _ in wanted), CHECKED_IN_FULL):
        prepare()
    if missing := next((video for video in videos if not video.is_file()), None):
        RunFiles(missing).check_writable()
    is_lead = Processes.launched().is_lead
    if is_lead:
        say(*filter(None, [card.notice]))

    from h3run.runner.batch import Task
    from h3run.runner.runner import Runner

    with showing_progress() as progress:
        runner = Runner(**model.given(), progress=progress)
        tasks = [Task(runner, *asked, video) for asked, video in zip(wanted, videos, strict=True)]
        images = image_paths(clip.timeline for clip in clips)
        runs = run_all(tasks, replace(saving.saving(), is_batch=is_batch), images)
    if is_lead:
        show_runs(runs, as_json)
        if has_manifest:
            _tell_of_other_lines(all_videos[0].parent, {clip.name for clip in clips})
        summarize(runs, is_shared=is_batch)


def _tell_of_other_lines(folder: Path, names: set[str]) -> None:
    from h3run.outputs.manifest import is_of_another_line

    if others := sorted(video.name for video in folder.glob("*.mp4") if is_of_another_line(video, names)):
        say(
            f"{folder} also has videos from lines that are not in this batch ({len(others):,}), such as {others[0]}. "
            "An edited line with no id leaves one. `h3run index` includes them, unless it is given --manifest"
        )


def _preparer(clip: "Clip", defaults: Defaults, is_one_of_many: bool) -> Callable[[], "Job"]:
    """It says what is lost of the clip, once."""
    is_said = False

    def prepare() -> "Job":
        nonlocal is_said
        job = clip.job(defaults)
        if not is_said and (remarks := job.remarks):
            say(*([f"{clip.place}:"] if is_one_of_many else []), *remarks)
        is_said = True
        return job

    return prepare
