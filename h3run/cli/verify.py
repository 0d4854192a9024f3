"""h3run verify"""

from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import end_with_checks


def verify(
    video: Annotated[Path, typer.Argument(help="A video that h3run made.")], as_json: options.Json = False
) -> None:
    """Check a video against its record. Exits 1 if a check fails, or the video itself cannot be checked."""
    from h3run.record.verify import is_verified
    from h3run.record.verify import verify as run_checks

    checks = run_checks(video)
    end_with_checks(checks, not is_verified(checks), as_json)
