"""h3run verify"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import show, show_json, table


def verify(
    video: Annotated[Path, typer.Argument(help="A video that h3run made.")], as_json: options.Json = False
) -> None:
    """Check a video against its record. Exits 1 only if a check fails. Needs no weights."""
    from h3run.record.verify import verify as run_checks

    checks = run_checks(video)
    failed = any(check.status == "fails" for check in checks)
    if as_json:
        show_json({"ok": not failed, "checks": [asdict(check) for check in checks]})
    else:
        show(*table((check.name, check.status, check.detail) for check in checks))
    raise typer.Exit(int(failed))
