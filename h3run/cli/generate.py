"""h3run generate"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from h3run.cli import options
from h3run.cli.output import in_flags, say, show, show_json
from h3run.cli.progress import showing_progress
from h3run.cli.stopping import STOPPING
from h3run.errors import H3RunError
from h3run.loader.card import read_card
from h3run.model.processes import Processes
from h3run.model.profiles import DEFAULT_PROFILE
from h3run.routing.patch import DEFAULT_PATCH
from h3run.schedule.explain import describe_losses

if TYPE_CHECKING:
    from h3run.runner.runner import Run


def generate(
    timelines: Annotated[
        list[Path] | None, typer.Argument(help="Timelines. With none, the flags give the whole request.")
    ] = None,
    first_frame: options.FirstFrame = None,
    prompt: options.Prompt = None,
    preset: options.Preset = None,
    actions: options.Actions = None,
    num_frames: options.NumFrames = None,
    duration: options.Duration = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    cfg_scale: options.CfgScale = None,
    width: options.Width = None,
    height: options.Height = None,
    model: options.Model = None,
    checkpoint: options.Checkpoint = None,
    loras: options.Loras = None,
    video_shift: options.VideoShift = None,
    audio_shift: options.AudioShift = None,
    patch: options.Patch = DEFAULT_PATCH,
    device: options.Device = None,
    precision: options.Precision = None,
    profile: options.Profile = DEFAULT_PROFILE,
    resident_blocks: options.ResidentBlocks = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    save_latents: options.SaveLatents = False,
    embed_record: options.EmbedRecord = False,
    overlay: options.Overlay = False,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Make videos, each with its record beside it. Given again, it goes on from what is finished."""
    from h3run.record.naming import video_paths
    from h3run.record.outputs import RunFiles, Saving
    from h3run.runner.job import prepare

    card, chosen_seeds = read_card(model, loras or ()), options.chosen_seeds(seed, seeds)
    sources: list[Path | None] = [*timelines] if timelines else [None]
    videos = video_paths(sources, chosen_seeds, out)
    jobs, notes = [], []
    for source in sources:
        job = prepare(
            source or {"preset": "forward"},
            card.defaults,
            strict,
            first_frame=first_frame,
            prompt=prompt,
            preset=preset,
            actions=actions,
            num_frames=num_frames,
            duration=duration,
            steps=steps,
            cfg_scale=cfg_scale,
            width=width,
            height=height,
        )
        jobs += [job.with_seed(seed) for seed in chosen_seeds] or [job]
        if found := [*describe_losses(job.plan), *job.plan.notes, *job.notes]:
            notes += [f"{source}:", *found] if len(sources) > 1 else found
    for video in videos:
        if not video.is_file():
            RunFiles(video).check_writable()
    is_lead = Processes.launched().is_lead
    if is_lead:
        say(*notes, *filter(None, [card.notice]))

    from h3run.runner.batch import Task, run_batch
    from h3run.runner.runner import Runner

    with showing_progress() as progress:
        runner = Runner(
            model,
            device,
            checkpoint=checkpoint,
            loras=loras or (),
            video_shift=video_shift,
            audio_shift=audio_shift,
            patch=patch,
            precision=precision,
            profile=profile,
            resident_blocks=resident_blocks,
            progress=progress,
        )
        tasks = [Task(runner, job, video) for job, video in zip(jobs, videos, strict=True)]
        runs = run_batch(
            tasks, Saving(overwrite, save_latents, embed_record, overlay), lambda run: finish(run, overlay), STOPPING
        )
    if not is_lead:
        return
    if as_json:
        show_json([asdict(run) | {"video": None if run.error else run.video} for run in runs])
    elif made := [str(run.video) for run in runs if not run.error]:
        show(*made)
    summarize(runs)


def finish(run: "Run", overlay: bool) -> "Run":
    """Draw the overlay if it is asked for, and say how the run went."""
    if run.error:
        run = replace(run, error=in_flags(run.error))
    elif overlay:
        from h3run.experiment.overlay import ensure_overlay

        try:
            say(f"overlay: {ensure_overlay(run.video)}")
        except (H3RunError, OSError) as error:
            run = replace(run, status="failed", error=f"the video is finished, but not its overlay: {error}")
    words = {"ok": "made", "skipped": "already finished, for this same request", "failed": f"failed: {run.error}"}
    say(f"{run.video}: {words[run.status]}")
    return run


def summarize(runs: Sequence["Run"]) -> None:
    counts = Counter(run.status for run in runs)
    if len(runs) > 1:
        say(f"{len(runs)} runs: {counts['ok']} made, {counts['skipped']} already finished, {counts['failed']} failed")
        say(*(f"  failed: {run.video}, see {run.record}" for run in runs if run.error))
    if counts["failed"]:
        raise typer.Exit(1)
