"""h3run replay"""

from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.launching import take_place
from h3run.cli.output import say, show, show_json
from h3run.cli.progress import showing_progress
from h3run.cli.runs import run_as_json


def replay(
    video: Annotated[Path, typer.Argument(help="A video that h3run made.")],
    out: Annotated[Path | None, typer.Option(help="An .mp4 path, or a folder. Default: NAME-replay.mp4.")] = None,
    allow_different_weights: options.AllowDifferentWeights = False,
    first_frame: Annotated[
        Path | None, typer.Option(help="The original image, if NAME.first-frame.png is gone.", metavar="IMAGE")
    ] = None,
    last_frame: Annotated[
        Path | None, typer.Option(help="The original image, if NAME.last-frame.png is gone.", metavar="IMAGE")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Where the model is now.", metavar="FOLDER")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="Where the LoRA is now.", metavar="FILE")] = None,
    loras: Annotated[
        list[str] | None, typer.Option("--lora", help="Where the further LoRAs are now.", metavar="FILE[:STRENGTH]")
    ] = None,
    device: options.Device = None,
    gpus: options.Gpus = None,
    resident_blocks: options.ResidentBlocks = None,
    overwrite: options.Overwrite = False,
    save_latents: options.SaveLatents = False,
    embed_record: options.EmbedRecord = False,
    as_json: options.Json = False,
) -> None:
    """Make a video again from its record, and say whether the latents came out the same."""
    take_place(gpus or _as_recorded(video, device))
    from h3run.outputs.destination import Saving
    from h3run.runner.replay import replay as make_again

    with showing_progress() as progress:
        result = make_again(
            video,
            out or video.with_name(f"{video.stem}-replay.mp4"),
            Saving(overwrite, save_latents, embed_record),
            first_frame=first_frame,
            last_frame=last_frame,
            allow_different_weights=allow_different_weights,
            model=model,
            checkpoint=checkpoint,
            loras=loras,
            device=device,
            resident_blocks=resident_blocks,
            progress=progress,
        )
    say(*(f"the build differs: {difference}" for difference in result.differences))
    say("The latents are the same, bit for bit." if result.identical else "The latents differ from the original's.")
    if as_json:
        show_json(run_as_json(result.run) | {"identical": result.identical, "differences": result.differences})
    else:
        show(str(result.run.video))
    # On the same build, different latents are a fault.
    raise typer.Exit(int(not result.identical and not result.differences))


def _as_recorded(video: Path, device: str | None) -> int:
    """As many processes as made it, if this machine has the cards for them."""
    from h3run.record.run_files import RunFiles

    build = RunFiles(video).read_record().build
    if build.processes == 1 or "cpu" in (device, build.device):
        return build.processes
    import torch

    return build.processes if device in (None, "cuda") and torch.cuda.device_count() >= build.processes else 1
