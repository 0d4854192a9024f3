"""h3run extend"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from h3run.cli import options
from h3run.cli.launching import take_place
from h3run.cli.output import in_flags, say, table
from h3run.cli.progress import showing_progress
from h3run.cli.runs import run_all, show_runs, summarize
from h3run.loader.card import read_card
from h3run.loader.lora_choices import has_turbo, parse_loras
from h3run.model.profiles import DEFAULT_PROFILE
from h3run.parallel.processes import Processes
from h3run.routing.patch import DEFAULT_PATCH
from h3run.schedule.explain import new_prompts
from h3run.schedule.grid import FPS

if TYPE_CHECKING:
    from h3run.runner.shot import Shot


def extend(
    *,
    video: Annotated[Path, typer.Argument(help="Any video. It is never changed.")],
    timeline: Annotated[
        Path | None, typer.Argument(help="What comes after the cut. With no actions, the recorded ones are retaken.")
    ] = None,
    at: Annotated[
        float | None, typer.Option(help="Keep the frames before this time. Default: all.", metavar="SECONDS")
    ] = None,
    last_frame: options.LastFrame = None,
    actions: options.ActionFlags,
    scene: options.ShotFlags,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    attempts: options.Attempts = 1,
    model: options.ModelFlags,
    allow_different_weights: options.AllowDifferentWeights = False,
    gpus: options.Gpus = None,
    out: options.Out = None,
    saving: options.SavingFlags,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Continue, retake or branch a video from any frame.

    What you leave open is inherited from the video's record, in place of the defaults below: the prompt at the cut, \
the size, steps and guidance, and the model with its LoRAs, patch and profile. A retake also inherits the keys, the \
cues and the last frame, and takes the next seed. The times that you give count from the cut.

    Without a name in --out, takes number themselves: NAME-take.mp4, NAME-take2.mp4, and so on.
    """
    take_place(gpus)
    from h3run.outputs.destination import check_page_path
    from h3run.record.verify import own_record
    from h3run.reports.takes import write_takes_page
    from h3run.runner.recorded_model import recorded_options
    from h3run.runner.take import take

    listed_seeds, record = options.listed_seeds(seed, seeds), own_record(video := video.expanduser())[0]
    is_lead, named = Processes.launched().is_lead, model.given()
    with showing_progress() as progress:
        settings = recorded_options(record, video, named, progress) if record else named
        loras = parse_loras(settings.get("loras", ()))
        card, overrides = read_card(settings.get("model"), loras), asdict(actions) | asdict(scene)
        overrides |= {"seed": seed, "last_frame": last_frame}
        shot = take(video, at, timeline, card.defaults, has_turbo(loras), strict, **overrides).with_attempts(attempts)
        shot.with_seed(max(listed_seeds, default=None))
        meant = {*shot.model} if allow_different_weights else {*named}
        if "model" in named and settings.get("checkpoint") is None:  # another model brings its own
            meant.add("checkpoint")
        shot = replace(shot, model={name: part for name, part in shot.model.items() if name not in meant})
        if is_lead:
            say(*_description(shot, settings, listed_seeds), *map(in_flags, shot.remarks), *filter(None, [card.notice]))

        from h3run.runner.batch import Job
        from h3run.runner.runner import Runner

        runner = Runner(**settings, progress=progress)
        name, videos = runner.take_paths(shot, listed_seeds, out, saving.overwrite)
        if page := name.with_suffix(".takes.html") if len(videos) > 1 else None:
            check_page_path(page)
        jobs = [Job(runner, shot, *it) for it in zip(options.each_seed(listed_seeds), videos, strict=True)]
        runs = run_all(jobs, saving.saving())
    if is_lead:
        if page and (finished := [run.video for run in runs if run.is_finished]):
            write_takes_page(page, video, finished)
            say(f"the takes, side by side: {page}")
        show_runs(runs, as_json)
        summarize(runs)


def _description(shot: "Shot", settings: Mapping[str, Any], seeds: Sequence[int]) -> list[str]:
    """All that the take runs with, whether it was given or inherited."""
    timeline, kept, patch = shot.timeline, shot.kept_frames, settings.get("patch", DEFAULT_PATCH)
    loras = [f"{name}:{strength:g}" for name, strength in parse_loras(settings.get("loras", ()))]
    rows: list[tuple[str, object]] = [
        (f"  from {it.frames[0] / FPS:.2f} s", repr(it.prompt)) for it in new_prompts(shot.plan)
    ]
    rows += [
        ("  settings", f"{shot.size[0]}×{shot.size[1]}, {timeline.steps} steps, guidance {timeline.cfg_scale:g}"),
        ("  seed", ", ".join(map(str, seeds or [shot.seed]))),
        ("  model", settings.get("model") or "the pinned one"),
        ("  LoRAs", ", ".join([settings.get("checkpoint") or "the model's own", *loras])),
        ("  patch, profile", f"{getattr(patch, 'name', patch)}, {settings.get('profile', DEFAULT_PROFILE)}"),
    ]
    rows += [("  last frame", timeline.last_frame)] if isinstance(timeline.last_frame, Path) else []
    lengths = f"Keeping {kept} frames ({kept / FPS:.2f} s), and making {shot.plan.num_frames - kept} new ones"
    return [
        f"{lengths}. What was not given is inherited:" if shot.parent and shot.parent.passes else f"{lengths}:",
        *table(rows),
    ]
