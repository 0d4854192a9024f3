"""A CSV file of start, end and keys, as spreadsheets save it."""

import csv
import io
import re
from typing import Any

from h3run.documents import errors_in, validate
from h3run.errors import InputError
from h3run.schedule.timeline import Segment, Unit

Row = tuple[int, list[str]]  # its line, and its cells

_COLUMNS = ("start", "end", "keys")
_HEADING = re.compile(r"(start|end|key)s?[\W_]*(?:time)?[\W_]*([a-z]*)\W*")
_UNITS: dict[str, Unit] = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("frame", "frames"), "frames"),
    **dict.fromkeys(("slot", "slots", "latent"), "slots"),
}
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


def read_spreadsheet(text: str, unit: Unit | None) -> dict[str, Any]:
    """Timeline fields. Without a header the columns are start, end, keys; times are seconds unless told."""
    readings = [_rows(text, delimiter) for delimiter in ("\t", ";", ",")]
    for rows in readings:
        for position, (line, cells) in enumerate(rows):
            with errors_in(f"line {line}"):
                header = _header(cells)
            if header:
                columns, stated = header
                if lost := next((above for above, cells in rows[:position] if _starts_with_times(cells)), None):
                    raise InputError(f"line {lost} has times, but comes before the header in line {line}")
                body = [row for row in rows[position + 1 :] if row[1] != cells]
                return _fields(body, columns, len(cells), stated or unit or "seconds")
    for rows in readings:
        if rows and _starts_with_times(rows[0][1]):
            return _fields(rows, [0, 1, 2], len(_COLUMNS), unit or "seconds")
    raise InputError("found no header of start, end, keys, and the first row does not begin with two times")


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _starts_with_times(cells: list[str]) -> bool:
    return len(cells) >= 2 and all(_NUMBER.fullmatch(cell) for cell in cells[:2])


def _header(cells: list[str]) -> tuple[list[int], Unit | None] | None:
    """Where start, end and keys are, and the unit that their names state."""
    headings = {index: match for index, cell in enumerate(cells) if (match := _HEADING.fullmatch(cell.lower()))}
    found = [[index for index, match in headings.items() if name.startswith(match[1])] for name in _COLUMNS]
    if not all(found):
        return None
    if any(len(indices) > 1 for indices in found):
        raise InputError("more than one column could be the start, the end or the keys; keep one of each")
    columns = [indices[0] for indices in found]
    units = {_UNITS.get(word) for index in columns[:2] if (word := headings[index][2])}
    if None in units or len(units) > 1:
        raise InputError(f"{cells[columns[0]]!r} and {cells[columns[1]]!r} must both count seconds, frames or slots")
    return columns, next(iter(units), None)


def _fields(rows: list[Row], columns: list[int], width: int, unit: Unit) -> dict[str, Any]:
    segments = []
    for line, cells in rows:
        with errors_in(f"line {line}"):
            if any(cells[width:]):
                raise InputError(f"has more than {width} cells. Join keys with +, and quote a cell that has a comma")
            if len(cells) <= max(columns):
                raise InputError("should have a start, an end and keys; an empty keys cell is a stop")
            start, end, keys = (cells[column] for column in columns)
            segments.append(validate(Segment, {"start": _time(start, unit), "end": _time(end, unit), "keys": keys}))
    return {"unit": unit, "segments": segments}


def _time(cell: str, unit: Unit) -> str:
    grouped = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", cell)
    if grouped and (grouped[1] == "," or unit != "seconds"):
        whole, decimal = cell.replace(grouped[1], ""), cell.replace(",", ".")
        raise InputError(f"{cell!r} could mean {whole} or {float(decimal):g}; write it as one of those")
    return cell.replace(",", ".")
