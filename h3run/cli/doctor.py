"""h3run doctor"""

from typing import Annotated

import typer

from h3run.cli import options
from h3run.cli.output import end_with_checks
from h3run.cli.progress import showing_progress
from h3run.model.profiles import DEFAULT_PROFILE


def doctor(
    rehash: Annotated[bool, typer.Option("--rehash", help="Hash the weights afresh.")] = False,
    model: options.Model = None,
    checkpoint: options.Checkpoint = None,
    device: options.Device = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Check that this machine can run the model, and say what to do if not. Exits 1 if a check fails."""
    from h3run.machine.doctor import Doctor

    with showing_progress() as progress:
        checks = list(Doctor(model, checkpoint, device, profile or DEFAULT_PROFILE, progress).examine(rehash))
    end_with_checks(checks, any(check.status == "fail" for check in checks), as_json)
