"""Results go to standard output, and everything else to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence


def is_lead_process() -> bool:
    """Under torchrun or accelerate, one process speaks for all."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK") == "0"


def _inert(text: str) -> str:
    """Users' text must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


def say(*lines: str) -> None:
    for line in lines:
        print(_inert(line), file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    print(_inert("\n".join(lines)))


def show_json(value: object) -> None:
    print(json.dumps(value, indent=1, default=str))


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned lines that are never wrapped or cut, so that they can be searched and pasted."""
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
