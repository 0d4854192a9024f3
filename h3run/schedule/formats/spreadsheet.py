"""A CSV file of start, end and keys, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from h3run.documents import errors_in, validate
from h3run.errors import InputError
from h3run.schedule.formats.conversion import Conversion, left_out
from h3run.schedule.keys import is_action, keys_in_words
from h3run.schedule.timeline import Segment, Unit

Row = tuple[int, list[str]]  # its line, and its cells

_COLUMNS = ("start", "end", "keys")
_HEADING = re.compile(r"(start|end|key)s?[\W_]*(?:time)?[\W_]*([a-z]*)\W*")
_MORE_KEYS = re.compile(r"(camera|cam|view|look|move|movement|motion|action)s?([\W_]*keys?)?")
_SETTING = re.compile(r"(unit|fps)s?\W*")
_REMARK = re.compile(r"(note|comment|remark|description|label|name|id)s?")
_UNITS: dict[str, Unit] = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("frame", "frames"), "frames"),
    **dict.fromkeys(("slot", "slots", "latent"), "slots"),
}
_TIME = re.compile(r"[-+]?[\d.,:]+(e[-+]?\d+| AM)?", re.IGNORECASE)
# Excel shows the first hour as 12:00:02 AM in some places.
_CLOCK = re.compile(r"(?:12:(?=.* AM$)|(\d{1,2}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)(?: AM)?", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    names: list[str]
    start: int
    end: int
    keys: list[int]
    unit: Unit | None = None

    @property
    def further(self) -> list[int]:
        return [index for index in range(len(self.names)) if index not in (self.start, self.end, *self.keys)]


def read_spreadsheet(text: str, unit: Unit | None) -> Conversion:
    """Without a header the columns are start, end, keys. Times are seconds unless the file or `unit` says otherwise."""
    readings = [_rows(text, delimiter) for delimiter in ("\t", ";", ",")]
    for rows in readings:
        for position, (line, cells) in enumerate(rows):
            with errors_in(f"line {line}"):
                header = _header(cells)
            if header:
                if lost := next((above for above, cells in rows[:position] if _starts_with_times(cells)), None):
                    raise InputError(f"line {lost} has times, but comes before the header in line {line}")
                return _read(rows[:position], header, [row for row in rows[position + 1 :] if row[1] != cells], unit)
    for rows in readings:
        if rows and _starts_with_times(rows[0][1]):
            return _read([], _Header(list(_COLUMNS), 0, 1, [2]), rows, unit)
    raise InputError("found no header of start, end, keys, and the first row does not begin with two times")


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _starts_with_times(cells: list[str]) -> bool:
    return len(cells) >= 2 and all(_TIME.fullmatch(cell) for cell in cells[:2])


def _header(cells: list[str]) -> _Header | None:
    headings = {index: match for index, cell in enumerate(cells) if (match := _HEADING.fullmatch(cell.lower()))}
    starts, ends, keys = ([at for at, match in headings.items() if name.startswith(match[1])] for name in _COLUMNS)
    more_keys = [index for index, cell in enumerate(cells) if _MORE_KEYS.fullmatch(cell.lower())]
    if not (starts and ends and keys + more_keys):
        return None
    if any(len(indices) > 1 for indices in (starts, ends, keys)):
        raise InputError("more than one column could be the start, the end or the keys; keep one of each")
    units = {_UNITS.get(word) for index in starts + ends if (word := headings[index][2])}
    if None in units or len(units) > 1:
        raise InputError(f"{cells[starts[0]]!r} and {cells[ends[0]]!r} must both count seconds, frames or slots")
    return _Header(cells, starts[0], ends[0], keys + more_keys, next(iter(units), None))


def _read(titles: list[Row], header: _Header, rows: list[Row], told_unit: Unit | None) -> Conversion:
    settings: dict[str, Any] = {"unit": header.unit} if header.unit else {}
    unread_lines, unread_columns = [], []
    for line, cells in titles:
        name, _, value = re.sub(r"\s*[:=]\s*", " ", " ".join(filter(None, cells))).partition(" ")
        if not _set(settings, name, line, value.strip()):
            unread_lines.append(str(line))
    for column in header.further:
        name = header.names[column] or f"number {column + 1}"
        for line, value in _filled(rows, column):
            if not _set(settings, name, line, value):
                _refuse_if_it_matters(name, line, value)
                unread_columns.append(name)

    unit, segments = settings.setdefault("unit", told_unit or "seconds"), []
    for line, cells in rows:
        with errors_in(f"line {line}"):
            segments.append(_segment(header, cells, unit))
    notes = left_out("lines above the header", unread_lines) + left_out("columns", unread_columns)
    return Conversion(settings | {"segments": segments}, notes)


def _filled(rows: list[Row], column: int) -> Iterable[tuple[int, str]]:
    return ((line, cells[column]) for line, cells in rows if column < len(cells) and cells[column])


def _set(settings: dict[str, Any], heading: str, line: int, written: str) -> bool:
    """Whether the heading names a setting, which is then taken."""
    if not (setting := _SETTING.fullmatch(heading.lower())):
        return False
    name = setting[1]
    value = _UNITS.get(written.lower(), written) if name == "unit" else written.replace(",", ".")
    if settings.setdefault(name, value) != value:
        raise InputError(f"line {line}: the {name} is {written!r:.60}, but elsewhere {settings[name]!r:.60}")
    return True


def _refuse_if_it_matters(heading: str, line: int, cell: str) -> None:
    if not _REMARK.fullmatch(heading.lower()) and (is_action(cell) or cell.lower() in _UNITS):
        raise InputError(
            f"line {line}: the column {heading!r:.60} has {cell!r:.60}, which looks like an action or a unit. "
            "Name it camera, movement or unit to have it read, or note to have it left out"
        )


def _segment(header: _Header, cells: list[str], unit: Unit) -> Segment:
    if any(cells[len(header.names) :]):
        raise InputError(
            f"has more than {len(header.names)} cells. Join keys with +, and quote a cell that has a comma"
        )
    if len(cells) <= max(header.start, header.end, min(header.keys)):
        raise InputError("should have a start, an end and keys; an empty keys cell is a stop")
    keys = [keys_in_words(cells[column]) for column in header.keys if column < len(cells)]
    return validate(
        Segment, {"start": _time(cells[header.start], unit), "end": _time(cells[header.end], unit), "keys": keys}
    )


def _time(cell: str, unit: Unit) -> str | float:
    if clock := _CLOCK.fullmatch(cell):
        if unit != "seconds":
            raise InputError(f"{cell!r} is a time of minutes and seconds, but the unit is {unit}")
        return round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", ".")), 9)
    grouped = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", cell)
    if grouped and (grouped[1] == "," or unit != "seconds"):
        whole, decimal = cell.replace(grouped[1], ""), cell.replace(",", ".")
        raise InputError(f"{cell!r} could mean {whole} or {float(decimal):g}; write it as one of those")
    return cell.replace(",", ".")
