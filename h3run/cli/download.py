"""h3run download"""

import sys
from typing import Annotated

import typer

from h3run.cli.output import say, show
from h3run.cli.progress import ProgressLines


def download(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, even in a terminal.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the size, the free disk and the licence.")
    ] = False,
) -> None:
    """Fetch the pinned weights into the Hugging Face cache, and check them. Given again, it goes on."""
    from h3run.loader import download as weights
    from h3run.loader.hub import page_of, snapshot_folder
    from h3run.loader.pin import load_pin
    from h3run.resources import free_disk_bytes

    pin = load_pin()
    say(
        f"Read the licences before you download: {page_of(pin.base)} and {page_of(pin.lora)}",
        "The base model's is reported to exclude use in the US, EU, UK and South Korea, outputs included.",
    )
    files, folder = weights.pinned_files(), snapshot_folder(pin.base)
    missing = weights.missing_bytes(files)
    say(
        f"{len(files)} files, {sum(file.listed.size for file in files) / 1e9:.1f} GB, of which {missing / 1e9:.1f} GB "
        f"is still to fetch. {free_disk_bytes(folder) / 1e9:.1f} GB is free in {folder.parents[2]}."
    )
    if dry_run:
        return
    if missing and not yes and sys.stdin.isatty():
        typer.confirm("Download?", abort=True, err=True)
    weights.download(files, ProgressLines())  # huggingface_hub draws a bar for each file
    say("Every file matches the pin.")
    show(str(folder))
