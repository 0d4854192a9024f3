"""h3run index"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import say, show, show_json
from h3run.cli.progress import showing_progress


def index(
    folder: Annotated[Path, typer.Argument(help="A folder of videos that h3run made.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another tool's metadata.jsonl.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write metadata.jsonl, with the keys of every frame, so that the folder opens as a dataset."""
    from h3run.record.index import index as write_index

    with showing_progress() as progress:
        written = write_index(folder, overwrite, progress)
    say(*(f"left out: {reason}" for reason in written.left_out), f"videos indexed: {written.videos:,}")
    if as_json:
        show_json(asdict(written))
    else:
        show(str(written.path))
