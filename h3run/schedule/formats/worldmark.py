"""One split of the WorldMark benchmark, as the lines of a manifest."""

import re
from pathlib import Path
from typing import Any

from h3run.documents import errors_in, read_text
from h3run.errors import InputError

_VIEWS: dict[str, dict[str, str]] = {"first_view": {"wording": "first-person"}, "third_view": {}}  # and their fields
_OUR_KEYS = {"W": "W", "S": "S", "A": "A", "D": "D", "L": "J", "R": "L"}  # its L turns left, and ours right
_SECONDS_A_KEY = 20
_ACTION = re.compile(r"\s*([0-9]{1,3})\s*:\s*(\S*)")  # as in " 6: WS   (forward -> back)"


def read_split(folder: Path) -> list[dict[str, Any]]:
    """`folder` has the split's pictures. Their paths are absolute, so that the manifest may be saved anywhere."""
    folder = folder.resolve()
    view = folder.parent
    if view.name not in _VIEWS:
        raise InputError(
            f"{folder} is not one of WorldMark's picture folders. "
            f"Give real or style, in {' or '.join(f'arena_inputs/{name}' for name in _VIEWS)}"
        )
    captions = _lines(captions_file := view / f"prompt_{folder.name}.txt")
    rows = _lines(actions_file := view / f"{folder.name}_action.txt")
    actions = _read_protocol(view.parent / "action_protocol.txt")
    pictures = sorted(folder.glob("[0-9][0-9][0-9].jpg"))
    if not len(pictures) == len(captions) == len(rows):
        raise InputError(
            f"{folder} has {len(pictures)} pictures, {captions_file.name} has {len(captions)} lines and "
            f"{actions_file.name} has {len(rows)}. Each picture needs one line in both"
        )
    cases = []
    for index, (picture, caption, row) in enumerate(zip(pictures, captions, rows, strict=True)):
        if int(picture.stem) != index:
            raise InputError(f"{folder} has no {index:03}.jpg, which line {index + 1} of {captions_file.name} is for")
        scene = {"first_frame": str(picture), "prompt": caption, **_VIEWS[view.name], "unit": "seconds"}
        with errors_in(f"{actions_file}, line {index + 1}"):
            cases += [{"id": f"{index:03}_{it:03}", **scene, "segments": actions[it]} for it in _ids(row, actions)]
    return cases


def _lines(path: Path) -> list[str]:
    """A line's number says which picture it is for, so an empty one cannot be skipped."""
    with errors_in(path):
        lines = [line.strip() for line in re.split(r"\r\n?|\n", read_text(path).rstrip())]
        if "" in lines:
            raise InputError(f"line {lines.index('') + 1} is empty")
    return lines


def _read_protocol(path: Path) -> dict[int, list[dict[str, Any]]]:
    """Each action's segments, by its id."""
    actions: dict[int, list[dict[str, Any]]] = {}
    with errors_in(path):
        for match in filter(None, map(_ACTION.match, read_text(path).splitlines())):
            number, keys = int(match[1]), match[2].upper()
            if not keys or set(keys) - set(_OUR_KEYS):
                raise InputError(f"action {number} is {keys!r:.60}, and should be keys out of {''.join(_OUR_KEYS)}")
            if number in actions:
                raise InputError(f"action {number} is given twice")
            actions[number] = [
                {"start": index * _SECONDS_A_KEY, "end": (index + 1) * _SECONDS_A_KEY, "keys": _OUR_KEYS[key]}
                for index, key in enumerate(keys)
            ]
    return actions


def _ids(row: str, actions: dict[int, Any]) -> list[int]:
    ids: list[int] = []
    for word in re.split(r"\s*,\s*|\s+", row):
        if not re.fullmatch("[0-9]{1,3}", word) or int(word) not in actions:
            raise InputError(f"{word!r:.60} is not the id of an action in action_protocol.txt")
        if int(word) in ids:
            raise InputError(f"action {word} is given twice")
        ids.append(int(word))
    return ids
