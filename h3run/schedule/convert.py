"""Other tools' timelines, rewritten as ours with the same meaning."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3run.documents import errors_in, lower_names, parse_json, read_text, validate
from h3run.errors import InputError
from h3run.schedule.spreadsheet import read_spreadsheet
from h3run.schedule.timeline import LEVELS, Segment, Timeline, Unit

_LIGHTX2V_FIELDS = {
    "prompt": "prompt",
    "image_path": "first_frame",
    "seed": "seed",
    "num_frames": "num_frames",
    "infer_steps": "steps",
    "target_width": "width",
    "target_height": "height",
}
_ABOT_ONLY_KEYS = ("Q", "E", "SPACE")


@dataclass
class Conversion:
    source_format: str
    fields: dict[str, Any]
    notes: list[str] = field(default_factory=list)


def read_any_format(path: Path) -> tuple[str | None, Any]:
    """The name of the file's format, None for ours, and its content: text for CSV, otherwise parsed JSON."""
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        return "CSV", text
    content = parse_json(text)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        first = _lowered(content[0])
        return "T8" if "start_latent" in first else "LightX2V" if "start_frame" in first else "segment list", content
    if isinstance(content, dict):
        fields = _lowered(content)
        if "world_segments" in fields:
            return "LightX2V", content
        if isinstance(frames := fields.get("frames"), list) and frames and isinstance(frames[0], dict):
            return "ABot", content
    return None, content


def convert(path: Path, unit: Unit | None = None, fps: float | None = None) -> Conversion:
    """`unit` and `fps` say what a file leaves open. They never override what it states."""
    with errors_in(path):
        name, content = read_any_format(path)
        if name is None:
            ours = isinstance(content, dict) and _lowered(content).keys() & set(LEVELS)
            raise InputError(
                "this is an h3run timeline already" if ours else "not a T8, LightX2V or ABot file, nor named .csv"
            )
        if name == "CSV":
            conversion = Conversion(name, read_spreadsheet(content, unit))
        elif name == "segment list":
            if unit is None:
                raise InputError("start and end could count seconds, frames or slots: say which with `unit`")
            conversion = Conversion(name, {"unit": unit, "segments": content})
        else:
            readers: dict[str, Callable[[Any], Conversion]] = {"T8": _t8, "LightX2V": _lightx2v, "ABot": _abot}
            conversion = readers[name](content)
        fields = conversion.fields
        for option, told in (("unit", unit), ("fps", fps)):
            if told is not None and fields.setdefault(option, told) != told:
                raise InputError(f"`{option}` is {told}, but the file's own {option} is {fields[option]}")
        if name == "ABot" and fields.get("fps") is None:
            raise InputError("the file does not give its frame rate: say it with `fps` (ABot records at 30)")
        conversion.fields = validate(Timeline, fields).model_dump(mode="json", exclude_unset=True)
    return conversion


def _t8(content: list[Any]) -> Conversion:
    segments = _segments(content, "", "start_latent", "end_latent")
    return Conversion("T8", {"unit": "slots", "pooling": "max", "segments": segments})


def _lightx2v(content: dict[str, Any] | list[Any]) -> Conversion:
    config = _lowered(content) if isinstance(content, dict) else {"world_segments": content}
    segments = _segments(config.pop("world_segments"), "world_segments", "start_frame", "end_frame")
    settings = {ours: config.pop(theirs) for theirs, ours in _LIGHTX2V_FIELDS.items() if theirs in config}
    notes = [f"These settings were not carried over: {', '.join(config)}."] if config else []
    return Conversion("LightX2V", {**settings, "unit": "frames", "pooling": "max", "segments": segments}, notes)


def _abot(content: dict[str, Any]) -> Conversion:
    recording = _lowered(content)
    frames, dropped = [], dict.fromkeys(_ABOT_ONLY_KEYS, 0)
    for index, frame in enumerate(recording["frames"]):
        with errors_in(f"frames[{index}]"):
            if "keys" not in (fields := _lowered(frame)):
                raise InputError("has no keys")
            down = [key.upper() for key in _keys_down(fields["keys"])]
        for key in dropped.keys() & down:
            dropped[key] += 1
        frames.append([key for key in down if key not in dropped])
    notes = [
        f"H3-World has no {key.title()} key. It is down in {count} of {len(frames)} frames, and was left out."
        for key, count in dropped.items()
        if count
    ]
    rate = {"fps": recording["fps"]} if "fps" in recording else {}
    return Conversion("ABot", {**rate, "pooling": "max", "frames": frames}, notes)


def _segments(entries: Any, place: str, start: str, end: str) -> list[Segment]:
    if not isinstance(entries, list):
        raise InputError(f"{place} should be a list")
    segments = []
    for index, entry in enumerate(entries):
        with errors_in(f"{place}[{index}]"):
            fields = _lowered(entry)
            if not {start, end} <= fields.keys() <= {start, end, "keys"}:
                raise InputError(f"should have {start}, {end} and keys, but has {', '.join(fields) or 'nothing'}")
            keys = _keys_down(fields.get("keys"))
            segments.append(validate(Segment, {"start": fields[start], "end": fields[end], "keys": keys}))
    return _without_covered_stops(segments)


def _without_covered_stops(segments: list[Segment]) -> list[Segment]:
    """In these formats a segment with no keys adds nothing, so it is a stop only where nothing is pressed."""
    pressed = sorted((segment for segment in segments if segment.keys), key=lambda segment: segment.start)
    idle, covered_to = [], 0.0
    for segment in pressed:
        if segment.start > covered_to:
            idle.append((covered_to, segment.start))
        covered_to = max(covered_to, segment.end)
    idle.append((covered_to, float("inf")))

    stops = []
    for stop in (segment for segment in segments if not segment.keys):
        first = bisect_right(idle, stop.start, key=lambda gap: gap[1])
        for start, end in idle[first : bisect_right(idle, stop.end, key=lambda gap: gap[0])]:
            if start < stop.end:
                stops.append(Segment(start=max(start, stop.start), end=min(end, stop.end), keys=""))
    return sorted(pressed + stops, key=lambda segment: segment.start)


def _keys_down(written: Any) -> list[str]:
    if written is None:
        return []
    if isinstance(written, str):
        return re.findall(r"[^,+\s]+", written)
    if isinstance(written, list) and all(isinstance(key, str) for key in written):
        return written
    if isinstance(written, dict) and all(down in (True, False) for down in written.values()):
        return [key for key, down in written.items() if down]
    raise InputError(f"keys should be text, a list of keys, or true or false for each key, not {written!r:.80}")


def _lowered(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InputError("should be an object with named fields")
    return lower_names(fields)
