"""Place changes of state on slot boundaries, moving them as little as possible."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from typing import NamedTuple

MAX_SHIFT_FRAMES = 8


class Change(NamedTuple):
    frame: int
    state: Hashable
    worth: float = math.inf  # what it costs if the state gets no slot of its own, in frames of movement


class _Way(NamedTuple):
    """A placing of one change and all that follow it."""

    cost: float
    boundary: int
    holder: Hashable  # the state that gets the slot after that boundary
    rest: "_Way | None"


def place_changes(changes: Sequence[Change], boundaries: Sequence[int]) -> list[int] | None:
    """For each change, the index of its boundary, in order: least cost, ties going earlier. None if none fits.

    A change that shares the next one's boundary leaves its state no slot. The last boundary is the video's end.
    """
    ways = [_Way(0, len(boundaries) - 1, None, None)]
    for frame, state, worth in reversed(changes):
        best: dict[tuple[int, Hashable], _Way] = {}
        first = bisect_left(boundaries, frame - MAX_SHIFT_FRAMES)
        for boundary in range(first, bisect_right(boundaries, frame + MAX_SHIFT_FRAMES)):
            for rest in (way for way in ways if way.boundary >= boundary):
                holder = rest.holder if rest.boundary == boundary else state
                # Either it has no slot, or it runs into its own next press.
                cost = rest.cost + abs(boundaries[boundary] - frame) + (worth if holder == rest.holder else 0)
                if cost < (best[boundary, holder].cost if (boundary, holder) in best else math.inf):
                    best[boundary, holder] = _Way(cost, boundary, holder, rest)
        ways = list(best.values())
    if not ways:
        return None

    placed, way = [], min(ways, key=lambda way: way.cost)
    while way.rest:
        placed.append(way.boundary)
        way = way.rest
    return placed
