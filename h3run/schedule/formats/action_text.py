"""Segments as text, such as `0-2: forward; 1-3: pan-left fast`. WAS's ComfyUI editor writes this."""

import re

from h3run.documents import errors_in, validate
from h3run.errors import InputError
from h3run.schedule.formats.conversion import Conversion, without_covered_stops
from h3run.schedule.keys import keys_in_words
from h3run.schedule.timeline import Segment

_TIME = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:s\b(?=\s*[-–:]|\s+\w))?"
_ENTRY = re.compile(rf"{_TIME}\s*[-–]\s*{_TIME}(?:\s*:|\s)\s*([^\s:0-9].*)")


def read_action_text(text: str) -> Conversion:
    segments = []
    for entry in filter(None, map(str.strip, re.split(r"[;\r\n]", text))):
        with errors_in(f"{entry!r:.80}"):
            if not (match := _ENTRY.fullmatch(entry)):
                raise InputError("should be a start and an end in seconds, then the actions, as in 0-2.5: forward")
            segments.append(validate(Segment, {"start": match[1], "end": match[2], "keys": keys_in_words(match[3])}))
    if not segments:
        raise InputError('there are no actions. Write them as in "0-2: forward; 1-3: pan-left fast"')
    return Conversion({"unit": "seconds", "segments": without_covered_stops(segments)})
