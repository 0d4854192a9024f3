"""h3run convert"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from h3run.cli.output import say
from h3run.schedule import convert as formats
from h3run.schedule.timeline import Unit


def convert(
    file: Annotated[Path, typer.Argument(help="A T8, LightX2V or ABot JSON file, or a CSV of start, end, keys.")],
    unit: Annotated[
        Unit | None, typer.Option(help="What a CSV's times count. Default: seconds.", case_sensitive=False)
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="The rate that frame numbers count in, if the file has none.")
    ] = None,
) -> None:
    """Print another tool's timeline as one of ours."""
    conversion = formats.convert(file, unit, fps)
    say(f"Read as {conversion.source_format}.", *conversion.notes)
    print("{\n" + ",\n".join(f'  "{name}": {_value(value)}' for name, value in conversion.fields.items()) + "\n}")


def _value(value: Any) -> str:
    """A segment to a line, and 2 for 2.0, so that the result is easy to edit."""
    if isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(f"    {_value(segment)}" for segment in value) + "\n  ]"
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{name}": {_value(item)}' for name, item in value.items()) + "}"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
