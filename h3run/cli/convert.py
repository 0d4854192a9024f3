"""h3run convert"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from h3run.cli.output import say
from h3run.errors import InputError
from h3run.schedule import convert as formats
from h3run.schedule.formats.conversion import Conversion
from h3run.schedule.formats.worldmark import read_split
from h3run.schedule.reading import load_timeline
from h3run.schedule.timeline import Unit


def convert(
    file: Annotated[
        Path | None, typer.Argument(help="The other tool's file, or a folder of WorldMark's.", show_default=False)
    ] = None,
    actions: Annotated[
        str | None, typer.Option(help='In place of a file, text such as "0-2: forward; 1-3: pan-left".', metavar="TEXT")
    ] = None,
    unit: Annotated[
        Unit | None, typer.Option(help="What a CSV's times or a bare list's entries count.", case_sensitive=False)
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="The rate that frame numbers count in, if the file has none.")
    ] = None,
) -> None:
    """Print another tool's timeline as one of ours.

    It reads T8's list or a saved ComfyUI workflow with it, LightX2V's config, ABot's action.json, h3-hrx's key lists,
    tick lists of move and view, upstream's .npy action matrix, WAS's text, and a CSV of start, end and keys.

    For one of WorldMark's picture folders, such as arena_inputs/third_view/real, it prints a manifest of its cases.
    """
    if file is not None and file.is_dir():
        if (actions, unit, fps) != (None, None, None):
            raise InputError("a folder is read as one of WorldMark's, which takes no `actions`, `unit` or `fps`")
        cases = read_split(file)
        say(f"Read as WorldMark: {len(cases)} cases. Save this as a .jsonl file, and give that to `h3run generate`.")
        print(*map(json.dumps, cases), sep="\n")
        return
    if file is not None and actions is None:
        conversion = formats.convert(file, unit, fps)
    elif actions is not None and (file, unit, fps) == (None, None, None):
        conversion = Conversion(load_timeline({}, actions=actions).model_dump(mode="json", exclude_unset=True))
    else:
        raise InputError("give a file, or else --actions alone")
    say(*conversion.notes)
    print("{\n" + ",\n".join(f'  "{name}": {_value(value)}' for name, value in conversion.fields.items()) + "\n}")


def _value(value: Any) -> str:
    """A segment to a line, and 2 for 2.0, so that the result is easy to edit."""
    if isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(f"    {_value(segment)}" for segment in value) + "\n  ]"
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{name}": {_value(item)}' for name, item in value.items()) + "}"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
