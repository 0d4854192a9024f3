"""The `h3run` command. Each command imports what it needs when it runs, so that `plan` starts fast."""

import gc
import io
import os
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from h3run.cli import bench, convert, doctor, download, evaluate, experiment, generate, plan, reference, replay, verify
from h3run.cli.output import say
from h3run.errors import H3RunError, InputError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel, commands in {
    "Timelines": (plan.plan, convert.convert, reference.presets, reference.schema),
    "Videos": (generate.generate, verify.verify, replay.replay, evaluate.evaluate, experiment.experiment),
    "This machine": (download.download, doctor.doctor, bench.bench),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _show_version(asked: bool) -> None:
    if asked:
        from h3run.record.provenance import version

        print(f"h3run {version()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run the H3-World video world model from a keyboard timeline."""


class _Stopped(BaseException):
    """Ctrl-C or `docker stop`. Unwinds the stack, so that scratch files are removed."""


def _stop(number: int, frame: FrameType | None) -> None:
    raise _Stopped(number)


def main() -> None:
    # Importing torch and diffusers would set off full collections that free nothing and take half a second.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has an arrow
    try:
        app(prog_name="h3run")
    except _Stopped as stopped:
        say("stopped. What had finished is kept: give the same command to go on.")
        sys.exit(128 + stopped.args[0])
    except Exception as error:
        if os.environ.get("H3RUN_DEBUG"):
            raise
        expected = isinstance(error, H3RunError | OSError)
        say(f"error: {error}" if expected else f"error: {error!r}. Set H3RUN_DEBUG=1 for a traceback.")
        sys.exit(2 if isinstance(error, InputError) else 1)
