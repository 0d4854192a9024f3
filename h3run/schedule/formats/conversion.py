"""What every reader gives, and what several need."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from h3run.documents import lower_names
from h3run.errors import InputError
from h3run.schedule.timeline import Segment

_NAMES_LISTED = 20


@dataclass
class Conversion:
    fields: dict[str, Any]
    notes: list[str] = field(default_factory=list)


def left_out(what: str, names: Iterable[str]) -> list[str]:
    """The note for anything in a file that did not reach the timeline."""
    distinct = [name[:60] for name in dict.fromkeys(names)]
    more = " and more" if len(distinct) > _NAMES_LISTED else ""
    return [f"These {what} were not carried over: {', '.join(distinct[:_NAMES_LISTED])}{more}."] if distinct else []


def named_fields(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InputError("should be an object with named fields")
    return lower_names(fields)


def keys_down(written: Any) -> list[str]:
    if written is None:
        return []
    if isinstance(written, str):
        return re.findall(r"[^,+\s]+", written)
    if isinstance(written, list) and all(isinstance(key, str) for key in written):
        return written
    if isinstance(written, dict) and all(down in (True, False) for down in written.values()):
        return [key for key, down in written.items() if down]
    raise InputError(f"keys should be text, a list of keys, or true or false for each key, not {written!r:.80}")


def without_covered_stops(segments: list[Segment]) -> list[Segment]:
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
