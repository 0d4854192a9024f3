"""Results go to standard output, and everything else to standard error."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any, NoReturn

import typer


class SayHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(in_flags(record.getMessage()))


def in_flags(message: str) -> str:
    """Messages name settings, as `first_frame`. Here those are flags."""
    return re.sub(r"`(\w+)`", lambda setting: _flags().get(setting[1], setting[0]), message)


@cache
def _flags() -> dict[str, str]:
    from h3run.cli import app

    commands = typer.main.get_group(app).commands.values()
    return {it.name: it.opts[0] for command in commands for it in command.params if it.name and it.opts[0][0] == "-"}


def _inert(text: str) -> str:
    """Users' text must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


def say(*lines: str) -> None:
    for line in lines:
        print(_inert(line), file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    print(_inert("\n".join(lines)))


def show_json(value: object) -> None:
    print(json.dumps(value, indent=1, default=str))


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned lines that are never wrapped or cut, so that they can be searched and pasted."""
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def end_with_checks(checks: Sequence[Any], failed: bool, as_json: bool) -> NoReturn:
    """Show each check's name, status and detail, and exit."""
    if as_json:
        show_json(
            {"ok": not failed, "checks": [asdict(check) | {"detail": in_flags(check.detail)} for check in checks]}
        )
    else:
        show(*table((check.name, check.status, in_flags(check.detail)) for check in checks))
    raise typer.Exit(int(failed))
