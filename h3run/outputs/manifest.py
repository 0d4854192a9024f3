"""A manifest's lines, and the names that they give their videos."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from h3run import limits
from h3run.documents import errors_in, lower_names, parse_json, read_text
from h3run.errors import InputError
from h3run.files import json_sha256
from h3run.outputs.naming import check_name

_NOT_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[.\s]|\s$')  # on any system that a dataset is copied to
_NAMED_BY_CONTENT = re.compile(r"(?:.*-)?([0-9a-f]{16})(?:-seed[0-9]+)?")  # with what `out` and `seeds` add


class Line(NamedTuple):
    name: str
    meta: Any
    timeline: dict[str, Any]


def numbered_lines(manifest: Path) -> list[tuple[int, str]]:
    with errors_in(manifest):
        lines = re.split(r"\r\n?|\n", read_text(manifest, most_bytes=limits.MANIFEST_BYTES))
        # Files that were joined with `cat` keep their byte order marks.
        numbered = [(number, text) for number, line in enumerate(lines, 1) if (text := line.lstrip("\ufeff")).strip()]
        if not 0 < len(numbered) <= limits.RUNS:
            raise InputError(f"a manifest has 1 to {limits.RUNS:,} timelines, and this has {len(numbered):,}")
    return numbered


def parse_line(line: str) -> Line:
    written = parse_json(line, is_one_line=True)
    if not isinstance(written, dict):
        raise InputError('each line is one timeline, a JSON object such as {"preset": "forward"}')
    fields = lower_names(written)
    given_id, meta = fields.pop("id", None), fields.pop("meta", None)
    try:
        json.dumps([given_id, meta], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("id or meta has half of a surrogate pair, which is not text") from None
    # Named by what it says, not by where it stands, so that other lines may come and go.
    return Line(json_sha256([fields, meta])[:16] if given_id is None else _name_from(given_id), meta, fields)


def line_names(manifest: Path) -> set[str]:
    names = set()
    for number, line in numbered_lines(manifest):
        with errors_in(f"{manifest}, line {number}"):
            names.add(parse_line(line).name)
    return names


def is_of_another_line(video: Path, names: Collection[str]) -> bool:
    """Whether it is named as a line with no id names its video, and by no line of these names."""
    if not (match := _NAMED_BY_CONTENT.fullmatch(video.stem)):
        return False
    words = video.stem.split("-")  # an id may itself end in sixteen hex digits
    spans = ("-".join(words[start:end]) for start in range(len(words)) for end in (-1, None))
    return not any(span in names for span in spans if match[1] in span)


def _name_from(given_id: object) -> str:
    if type(given_id) not in (str, int) or given_id == "" or _NOT_IN_A_NAME.search(name := str(given_id)):
        raise InputError(
            f"the id {given_id!r:.60} cannot name a file. Give a whole number, or text that has none of "
            '/ \\ : * ? " < > | and starts with no dot or space'
        )
    check_name(name)
    return name
