"""Other tools' timelines, rewritten as ours with the same meaning."""

from pathlib import Path
from typing import Any

from h3run.documents import errors_in, lower_names, parse_json, read_text, validate
from h3run.errors import InputError
from h3run.schedule.formats import recordings, segment_lists
from h3run.schedule.formats.action_text import read_action_text
from h3run.schedule.formats.conversion import Conversion
from h3run.schedule.formats.spreadsheet import read_spreadsheet
from h3run.schedule.timeline import LEVELS, Timeline, Unit

_BY_SUFFIX = {".csv": "CSV", ".tsv": "CSV", ".npy": "action matrix"}
_BY_FIRST_ENTRY = {"start_latent": "T8", "start_frame": "LightX2V", "move": "tick list", "view": "tick list"}


def read_any_format(path: Path) -> tuple[str | None, Any]:
    """The name of the file's format, None for ours, and any text or JSON that had to be read to tell."""
    if name := _BY_SUFFIX.get(path.suffix.lower()):
        return name, None
    text = read_text(path)
    if path.suffix.lower() != ".json" and text.lstrip().startswith(tuple("0123456789.")):
        return "action text", text
    content = parse_json(text)
    if isinstance(content, list) and content:
        if not isinstance(content[0], dict):
            return "h3-hrx", content
        first = lower_names(content[0])
        return next((name for field, name in _BY_FIRST_ENTRY.items() if field in first), "segment list"), content
    fields = lower_names(content) if isinstance(content, dict) else {}
    if "world_segments" in fields:
        return "LightX2V", content
    if isinstance(fields.get("nodes"), list):
        return "ComfyUI workflow", content
    if isinstance(frames := fields.get("frames"), list) and frames and isinstance(frames[0], dict):
        return "ABot", content
    return None, content


def convert(path: Path, unit: Unit | None = None, fps: float | None = None) -> Conversion:
    """`unit` and `fps` say what a file leaves open. They never override what it states."""
    with errors_in(path):
        name, content = read_any_format(path)
        conversion = _read(name, path, content, unit, fps)
        given = {"fps": fps} if fps is not None and "fps" not in conversion.fields else {}
        timeline = validate(Timeline, conversion.fields | given)
        for setting, told, own in (("unit", unit, timeline.unit or timeline.level), ("fps", fps, timeline.fps)):
            if told not in (None, own):
                raise InputError(f"`{setting}` is {told}, but the file's own {setting} is {own}")
        if name == "ABot" and "fps" not in timeline.model_fields_set:
            raise InputError("the file does not give its frame rate: say it with `fps` (ABot records at 30)")
    return Conversion(timeline.model_dump(mode="json", exclude_unset=True), [f"Read as {name}.", *conversion.notes])


def _read(name: str | None, path: Path, content: Any, unit: Unit | None, fps: float | None) -> Conversion:
    match name:
        case "CSV":  # times and keys are ASCII, so they read the same in any code page that Excel saves
            return read_spreadsheet(read_text(path, errors="replace"), unit)
        case "action text":
            return read_action_text(content)
        case "action matrix":
            return recordings.read_action_matrix(path)
        case "ABot":
            return recordings.read_abot(content)
        case "h3-hrx":
            return recordings.read_key_lists(content, unit, fps)
        case "tick list":
            return recordings.read_ticks(content, fps)
        case "T8":
            return segment_lists.read_t8(content)
        case "ComfyUI workflow":
            return segment_lists.read_workflow(content)
        case "LightX2V":
            return segment_lists.read_lightx2v(content)
        case "segment list" if unit is None:
            raise InputError("start and end could count seconds, frames or slots: say which with `unit`")
        case "segment list":
            return Conversion({"unit": unit, "segments": content})
    if isinstance(content, dict) and lower_names(content).keys() & set(LEVELS):
        raise InputError("this is an h3run timeline already")
    raise InputError("this is in none of the formats that `h3run convert --help` lists")
