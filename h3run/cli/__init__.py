"""The `h3run` command. Each command imports what it needs when it runs, so that `plan` starts fast."""

import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from h3run.cli import (
    bench,
    cache,
    convert,
    doctor,
    download,
    evaluate,
    experiment,
    extend,
    generate,
    index,
    plan,
    reference,
    replay,
    serve,
    verify,
)
from h3run.cli.launching import dismiss_group, leave_broken_group
from h3run.cli.options import with_groups
from h3run.cli.output import SayHandler, in_flags, say
from h3run.cli.stopping import STOPPING, stopping_on_signals
from h3run.errors import GroupBroken, H3RunError, InputError
from h3run.progress import log, stop_if


class _BareFlags(TyperCommand):
    """typer would show `<bool>` after a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flags_types(super().get_params(ctx))


class _BareFlagsGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flags_types(super().get_params(ctx))


def _without_flags_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


app = typer.Typer(
    cls=_BareFlagsGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Timelines": (plan.plan, convert.convert, reference.presets, reference.schema),
    "Videos": (generate.generate, extend.extend, serve.serve, index.index),
    "Proof": (verify.verify, replay.replay, evaluate.evaluate, experiment.experiment),
    "This machine": (download.download, doctor.doctor, bench.bench, cache.cache),
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(cls=_BareFlags, rich_help_panel=panel)(with_groups(command))
app.command(hidden=True)(serve.work)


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


def main() -> None:
    # Importing torch and diffusers would set off full collections that free nothing and take half a second.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has an arrow
    log.handlers = [SayHandler()]
    try:
        with stopping_on_signals():
            code = _run_command()
            dismiss_group(code)
    except GroupBroken as broken:
        leave_broken_group(str(broken))
    sys.exit(code)


def _run_command() -> int | str | None:
    """Gives the exit code."""
    try:
        app(prog_name="h3run")
    except SystemExit as ended:
        return ended.code
    except Exception as error:
        stop_if(STOPPING)
        if os.environ.get("H3RUN_DEBUG"):
            raise
        if isinstance(error, H3RunError | OSError):
            say(f"error: {in_flags(str(error))}")
        else:
            say(f"error: {error!r}. Set H3RUN_DEBUG=1 for a traceback.")
        return 2 if isinstance(error, InputError) else 1
    return 0
