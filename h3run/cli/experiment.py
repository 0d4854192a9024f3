"""h3run experiment"""

from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.generate import finish, summarize
from h3run.cli.output import in_flags, say, show, show_json, table
from h3run.cli.progress import showing_progress
from h3run.cli.stopping import STOPPING
from h3run.errors import InputError
from h3run.model.processes import Processes
from h3run.model.profiles import DEFAULT_PROFILE
from h3run.resources import shipped
from h3run.routing.patch import DEFAULT_PATCH


def experiment(
    name: Annotated[
        str | None, typer.Argument(help="A shipped experiment or a TOML file. With none, lists them.")
    ] = None,
    first_frame: options.FirstFrame = None,
    prompt: options.Prompt = None,
    num_frames: options.NumFrames = None,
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
    out: Annotated[Path, typer.Option(help="Where the experiment's own folder is made.", metavar="FOLDER")] = Path(),
    overwrite: options.Overwrite = False,
    save_latents: options.SaveLatents = False,
    embed_record: options.EmbedRecord = False,
    overlay: options.Overlay = False,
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
    if not prompt or not first_frame:
        raise InputError("an experiment needs your picture and words: give --first-frame and --scene-prompt")

    from h3run.experiment.conduct import REPORT, Experiment
    from h3run.record.outputs import Saving
    from h3run.runner.batch import run_batch

    fields = {"num_frames": num_frames, "steps": steps, "cfg_scale": cfg_scale, "width": width, "height": height}
    with showing_progress() as progress:
        planned = Experiment(
            name,
            prompt,
            first_frame,
            Setting(model, checkpoint, tuple(loras or ()), patch, profile),
            fields,
            {
                "video_shift": video_shift,
                "audio_shift": audio_shift,
                "device": device,
                "precision": precision,
                "resident_blocks": resident_blocks,
                "progress": progress,
            },
            options.chosen_seeds(seed, seeds),
            out,
            strict,
        )
        is_lead = Processes.launched().is_lead
        if is_lead:
            say(*map(in_flags, planned.notes()))
        runs = run_batch(
            planned.begin(),
            Saving(overwrite, save_latents, embed_record, overlay),
            lambda run: finish(run, overlay),
            STOPPING,
        )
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
