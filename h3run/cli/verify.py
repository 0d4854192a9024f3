"""h3run verify"""

from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import end_with_checks


def verify(
    video: Annotated[Path, typer.Argument(help="A video that h3run made.")], as_json: options.Json = False
) -> None:
    """Check a video against its record. Exits 1 only if a check fails. Needs no weights."""
    from h3run.record.verify import verify as run_checks

    end_with_checks(run_checks(video), "fails", as_json)
