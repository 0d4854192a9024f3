"""h3run index"""

import glob
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import say, show, show_json
from h3run.cli.progress import showing_progress


def index(
    folder: Annotated[Path, typer.Argument(help="A folder of videos that h3run made.")],
    manifests: Annotated[
        list[Path] | None,
        typer.Option("--manifest", help="Leave out the old videos of its edited lines; may be repeated."),
    ] = None,
    judge: Annotated[bool, typer.Option("--judge", help="Add each video's verdict, as evaluate gives it.")] = False,
    only: Annotated[
        str | None, typer.Option(help="Judge, and index only these: pass, fail or undecidable.", metavar="VERDICT")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another tool's metadata.jsonl.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write metadata.jsonl, with the keys of every frame, so that the folder opens as a dataset."""
    from h3run.outputs.index import in_words
    from h3run.outputs.index import index as write_index

    with showing_progress() as progress:
        written = write_index(folder, overwrite, progress, manifests or (), judge=judge, only=only)
    say(*(f"left out: {reason}" for reason in written.left_out))
    if written.verdicts:
        say(f"verdicts: {in_words(written.verdicts)} ({written.newly_judged:,} newly judged)")
    say(f"videos indexed: {written.videos:,}")
    if written.unchecked:
        say(
            f"from lines with no id: {written.unchecked:,}. If you edited such a line, its old video is in the index "
            "too: give --manifest to leave it out"
        )
    say(f'open it with datasets.load_dataset("videofolder", data_files={json.dumps(glob.escape(str(written.path)))})')
    if as_json:
        show_json(asdict(written))
    else:
        show(str(written.path))
