"""From a path, a dict or a `Timeline`, and any overrides, to a checked `Timeline`."""

import re
import shlex
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from h3run.documents import errors_in, lower_names, validate
from h3run.errors import InputError
from h3run.schedule.convert import read_any_format
from h3run.schedule.editing import with_cues
from h3run.schedule.formats.action_text import read_action_text
from h3run.schedule.timeline import LEVELS, Cue, Timeline


class _Array(Protocol):
    def tolist(self) -> Any: ...


TimelineSource = Timeline | Mapping[str, Any] | str | PathLike[str] | _Array

_TIMED_TEXT = re.compile(r"(?s)\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*s?\s*:(?![0-9]+\s*:)\s*(.*)")


def load_timeline(source: TimelineSource, **overrides: Any) -> Timeline:
    """Overrides that are not None replace the timeline's fields. Any level, or `actions`, replaces its keys.

    `actions` is the text of --actions, or an array of each frame's keys. Such an array is also a timeline by itself.
    `prompt_at` and `event_at` list texts such as "8: It rains.", which add to its cues.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    cues = [cue for field in ("prompt", "event") for cue in _cues_in(overrides.pop(f"{field}_at", ()), field)]
    if isinstance(actions := overrides.pop("actions", None), str):
        with errors_in("`actions`"):
            overrides |= read_action_text(actions).fields
    elif actions is not None:
        overrides["frames"] = actions
    with errors_in(place_of(source)):
        if isinstance(source, Timeline):
            fields = source.model_dump(exclude_none=True, exclude_unset=True)
        elif isinstance(source, Mapping | str | PathLike):
            fields = lower_names(source if isinstance(source, Mapping) else _read_fields(Path(source)))
        else:
            fields = {"frames": source}
        replaced = {*overrides, *(LEVELS if overrides.keys() & {*LEVELS} else ())}
        if overrides.keys() & {"num_frames", "segments", "frames"}:
            replaced.add("duration")
        if "duration" in overrides:
            replaced.add("num_frames")
        kept = {name: value for name, value in fields.items() if name not in replaced}
        timeline = validate(Timeline, kept | overrides)
    if "cues" not in overrides and 0 in timeline.cues_by_frame:  # or that cue would undo an override in silence
        cues.insert(0, Cue(at=0, **{name: getattr(timeline, name) for name in overrides.keys() & {"prompt", "seed"}}))
    timeline = with_cues(timeline, cues) if cues else timeline
    return beside(timeline, Path(source).parent if isinstance(source, str | PathLike) else Path(), overrides)


def beside(timeline: Timeline, folder: Path, overrides: Mapping[str, Any]) -> Timeline:
    """With its images' paths counted from a folder, unless an override gave them."""
    paths = {
        name: (folder if overrides.get(name) is None else Path()) / (it.expanduser() if it.parts[:1] == ("~",) else it)
        for name, it in timeline.images.items()
        if isinstance(it, Path)
    }
    return timeline.model_copy(update=paths)


def place_of(source: TimelineSource) -> str | None:
    """For messages: its file, if it has one."""
    return str(source) if isinstance(source, str | PathLike) else None


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _cues_in(texts: str | Iterable[str], field: str) -> list[Cue]:
    cues: dict[int, Cue] = {}
    for text in [texts] if isinstance(texts, str) else texts:
        with errors_in(f"`{field}_at` {text!r:.60}"):
            if not (match := _TIMED_TEXT.fullmatch(text)):
                raise InputError('should be a time in seconds, a colon and the words, as in "8: It starts to rain."')
            cue = validate(Cue, {"at": match[1], field: match[2]})
            if cues.setdefault(cue.frame, cue) is not cue:
                raise InputError("another one falls on the same frame. Write them as one")
    return list(cues.values())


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
