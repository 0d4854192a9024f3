"""h3run download"""

import sys
from typing import Annotated

import typer

from h3run.cli.output import say, show
from h3run.cli.progress import ProgressLines
from h3run.errors import InputError
from h3run.loader.folder import is_fl2va
from h3run.loader.lora_choices import TURBO
from h3run.loader.model_files import COMPACT


def download(
    model: Annotated[
        str | None, typer.Option(help="compact, for the 43 GB set. Default: the pinned model.", metavar="NAME")
    ] = None,
    lora: Annotated[
        str | None, typer.Option(help="turbo, to fetch that too. Nobody has measured it with H3-World.", metavar="NAME")
    ] = None,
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

    if model not in (None, COMPACT) or lora not in (None, TURBO):
        raise InputError(f"download takes only --model {COMPACT} and --lora {TURBO}: others are used in place")
    pin = load_pin()
    say(
        f"Read the licences before you download: {page_of(pin.base)} and {page_of(pin.lora)}",
        "The base model's is reported to exclude use in the US, EU, UK and South Korea, outputs included.",
    )
    files, folder = weights.files_of(model), snapshot_folder(pin.base)
    if any(is_fl2va(file.name) for file in files):
        say("FL2VA/ is in the cache already, and serves as it is.")
    last = files[-1]
    if lora:
        files.append(weights.PinnedFile.of(pin.turbo))
        say(f"turbo is about 1.4 GB more: {page_of(pin.turbo)}")
    missing, total = weights.missing_bytes(files), sum(file.listed.size or 0 for file in files)
    say(
        f"{len(files)} files, {total / 1e9:.1f} GB, of which {missing / 1e9:.1f} GB "
        f"is still to fetch. {free_disk_bytes(folder) / 1e9:.1f} GB is free in {folder.parents[2]}."
    )
    if dry_run:
        return
    if missing and not yes and sys.stdin.isatty():
        typer.confirm("Download?", abort=True, err=True)
    weights.download(files, ProgressLines())  # huggingface_hub draws a bar for each file
    say("Every file matches the pin.")
    show(str(last.path.parents[1] if model else folder))
