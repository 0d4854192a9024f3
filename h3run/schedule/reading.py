"""From a path, a dict or a `Timeline`, and any overrides, to a checked `Timeline`."""

import shlex
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from h3run.documents import errors_in, lower_names, validate
from h3run.errors import InputError
from h3run.schedule.convert import read_any_format
from h3run.schedule.formats.action_text import read_action_text
from h3run.schedule.timeline import LEVELS, Timeline

TimelineSource = Timeline | Mapping[str, Any] | str | PathLike[str]


def load_timeline(source: TimelineSource, **overrides: Any) -> Timeline:
    """Overrides that are not None replace the timeline's fields. `preset` or the text `actions` replaces its keys."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if "actions" in overrides:
        with errors_in("`actions`"):
            overrides |= read_action_text(overrides.pop("actions")).fields
    with errors_in(place_of(source)):
        if isinstance(source, Timeline):
            fields = source.model_dump(exclude_none=True, exclude_unset=True)
        else:
            fields = lower_names(source if isinstance(source, Mapping) else _read_fields(Path(source)))
        replaced = {*overrides, *(LEVELS if overrides.keys() & {"preset", "segments"} else ())}
        if overrides.keys() & {"num_frames", "segments"}:
            replaced.add("duration")
        if "duration" in overrides:
            replaced.add("num_frames")
        kept = {name: value for name, value in fields.items() if name not in replaced}
        timeline = validate(Timeline, kept | overrides)
    folder = Path(source).parent if isinstance(source, str | PathLike) and "first_frame" not in overrides else Path()
    return beside(timeline, folder)


def beside(timeline: Timeline, folder: Path) -> Timeline:
    """With its first frame's path counted from a folder."""
    if not isinstance(image := timeline.first_frame, Path):
        return timeline
    return timeline.model_copy(
        update={"first_frame": folder / (image.expanduser() if image.parts[:1] == ("~",) else image)}
    )


def place_of(source: TimelineSource) -> str | None:
    """For messages: its file, if it has one."""
    return str(source) if isinstance(source, str | PathLike) else None


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _read_fields(path: Path) -> dict[str, Any]:
    if is_manifest(path):
        raise InputError("this is a manifest of many timelines, which only `h3run generate` takes")
    foreign, fields = read_any_format(path)
    if foreign:
        raise InputError(
            f"this file is in another format ({foreign}). Convert it first: h3run convert {shlex.quote(str(path))}"
        )
    if not isinstance(fields, dict):
        raise InputError('a timeline is a JSON object, such as {"preset": "forward"}')
    return fields


def errors_in_timeline(source: TimelineSource) -> Any:  # SHIM
    return errors_in(place_of(source))
