"""A form as the JSON object that it stands for. OpenAI's SDKs write nested fields as `timeline[segments][][start]`."""

import re
from typing import Any

from fastapi import Request

from h3run import limits
from h3run.errors import InputError

_MOST_FILES = 20
_NAME = re.compile(rf"([^\[\]]+)((?:\[[^\[\]]*\]){{0,{limits.NESTING}}})")
_AS_TEXT = "Send the timeline as JSON text, as json.dumps(timeline) gives"

_Field = tuple[list[str], str | bytes]  # the parts of its name, and its value


async def read_fields(request: Request) -> dict[str, Any] | bytes:
    """A form's fields, with files as their bytes. Anything else is left to be parsed as JSON."""
    kind = request.headers.get("content-type", "").lower()
    if not kind.startswith(("multipart/", "application/x-www-form-urlencoded")):
        return await request.body()
    fields: list[_Field] = []
    most = {"max_files": _MOST_FILES, "max_fields": limits.FORM_FIELDS, "max_part_size": limits.UPLOAD_BYTES}
    async with request.form(**most) as form:
        for written, value in form.multi_items():
            if not (name := _NAME.fullmatch(written)):
                raise InputError(f"{written!r:.60} is not a field's name")
            if name[2] and not isinstance(value, str):
                raise InputError(f"{written!r:.60} cannot be a file. Send an image as input_reference")
            parts = [name[1], *re.findall(r"\[(.*?)\]", name[2], re.DOTALL)]
            fields.append((parts, value if isinstance(value, str) else await value.read()))
    return {name: _value(name, own) for name, own in _by_first_part(fields).items()}


def _by_first_part(fields: list[_Field]) -> dict[str, list[_Field]]:
    grouped: dict[str, list[_Field]] = {}
    for (first, *rest), value in fields:
        grouped.setdefault(first, []).append((rest, value))
    return grouped


def _value(name: str, fields: list[_Field]) -> Any:
    """`fields` are those whose names start with `name`, less that start."""
    if not all(parts for parts, _ in fields):
        if len(fields) > 1:
            raise InputError(f"the field {name!r:.60} is given twice")
        return fields[0][1]
    grouped = _by_first_part(fields)
    if grouped.keys() == {""}:
        return _list(name, grouped[""])
    return {inner: _value(f"{name}[{inner}]", own) for inner, own in grouped.items()}


def _list(name: str, fields: list[_Field]) -> list[Any]:
    """The Python SDK sends objects column by column, and drops every None and any "" that starts a column.

    A list in which such a loss would go unnoticed, and move the keys in time, is refused.
    """
    if name.lower() in ("timeline[frames]", "timeline[slots]"):
        raise InputError(f"{name:.60}: a form loses this list's empty entries. {_AS_TEXT}")
    if not any(parts for parts, _ in fields):
        return [value for _, value in fields]
    if all(len(parts) == 1 for parts, _ in fields):
        columns = {inner: [value for _, value in own] for inner, own in _by_first_part(fields).items()}
        if len({len(column) for column in columns.values()}) == 1:
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    raise InputError(f"{name:.60}: the form does not show which value belongs to which entry. {_AS_TEXT}")
