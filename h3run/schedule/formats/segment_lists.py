"""T8's ComfyUI node, alone or in a saved workflow, and LightX2V's config."""

from typing import Any

from h3run.documents import errors_in, parse_json, validate
from h3run.errors import InputError, nearest
from h3run.schedule.formats.conversion import Conversion, keys_down, left_out, named_fields, without_covered_stops
from h3run.schedule.timeline import Segment

_LIGHTX2V_FIELDS = {
    "prompt": "prompt",
    "image_path": "first_frame",
    "seed": "seed",
    "num_frames": "num_frames",
    "infer_steps": "steps",
    "target_width": "width",
    "target_height": "height",
}
_T8_NODE = "MiniMaxH3WorldActionTimelineT8Advanced"
_SWITCHED_OFF = (2, 4)  # ComfyUI's modes for a muted and a bypassed node


def read_t8(content: Any) -> Conversion:
    return _segments(content, "", "start_latent", "end_latent", "slots")


def read_workflow(content: dict[str, Any]) -> Conversion:
    nodes = [node for node in named_fields(content)["nodes"] if isinstance(node, dict) and node.get("type") == _T8_NODE]
    nodes = [node for node in nodes if node.get("mode") not in _SWITCHED_OFF]
    if len(nodes) != 1:
        raise InputError(f"the workflow should have one active {_T8_NODE} node, but has {len(nodes)}")
    with errors_in(_T8_NODE):
        match nodes[0].get("widgets_values"):
            case ["custom", str(text), *_]:
                conversion = read_t8(parse_json(text))
            case [str(preset), *_]:  # the list is then not in use
                conversion = Conversion({"preset": preset})
            case _:
                raise InputError('its widgets_values should be "custom", and then the segments as JSON text')
    conversion.notes.append("Only the actions were read. Add the workflow's prompt, image and settings yourself.")
    return conversion


def read_lightx2v(content: dict[str, Any] | list[Any]) -> Conversion:
    config = named_fields(content) if isinstance(content, dict) else {"world_segments": content}
    actions = _segments(config.pop("world_segments"), "world_segments", "start_frame", "end_frame", "frames")
    settings = {ours: config.pop(theirs) for theirs, ours in _LIGHTX2V_FIELDS.items() if theirs in config}
    if (size := config.pop("size", None)) is not None:
        if not isinstance(size, list) or len(size) != 2:
            raise InputError(f"size should be [height, width], not {size!r:.60}")
        for side, pixels in zip(("height", "width"), size, strict=True):
            if settings.setdefault(side, pixels) != pixels:
                raise InputError(f"size gives a {side} of {pixels!r:.20}, but target_{side} is {settings[side]!r:.20}")
    return Conversion(settings | actions.fields, left_out("settings", config) + actions.notes)


def _segments(entries: Any, place: str, start: str, end: str, unit: str) -> Conversion:
    if not isinstance(entries, list):
        raise InputError(f"{place or 'the segments'} should be a list")
    if not entries:
        return Conversion({"preset": "still"})
    segments, unread = [], []
    for index, entry in enumerate(entries):
        with errors_in(f"{place}[{index}]"):
            fields = named_fields(entry)
            further = [name for name in fields if name not in (start, end, "keys")]
            has_mistyped_keys = "keys" not in fields and any(nearest(name, ["keys"]) for name in further)
            if has_mistyped_keys or not {start, end} <= fields.keys():
                raise InputError(f"should have {start}, {end} and keys, but has {', '.join(fields) or 'nothing'}")
            keys = keys_down(fields.get("keys"))
            segments.append(validate(Segment, {"start": fields[start], "end": fields[end], "keys": keys}))
            unread += further
    fields = {"unit": unit, "pooling": "max", "segments": without_covered_stops(segments)}
    return Conversion(fields, left_out("fields of the segments", unread))
