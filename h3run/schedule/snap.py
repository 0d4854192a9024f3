"""Place changes of state on slot boundaries, moving them as little as possible."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

MAX_SHIFT_FRAMES = 8


class CrowdedChanges(Exception):
    """The changes `first` to `last`, both included, are too many for the boundaries near them."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last


def place_changes(changes: Sequence[int], boundaries: Sequence[int]) -> list[int]:
    """For each change's frame, the index of its own boundary, in order: least total movement, ties going earlier."""
    choices = _choices(changes, boundaries)

    # costs[i][b]: the least movement of changes i, i+1, ... if change i takes boundary b.
    costs: list[dict[int, int]] = [{} for _ in changes]
    for index in reversed(range(len(changes))):
        later = costs[index + 1] if index + 1 < len(changes) else {len(boundaries): 0}
        for choice in choices[index]:
            if rest := [cost for boundary, cost in later.items() if boundary > choice]:
                costs[index][choice] = abs(boundaries[choice] - changes[index]) + min(rest)

    placed = [-1]
    for cost_at in costs:
        placed.append(min((cost, boundary) for boundary, cost in cost_at.items() if boundary > placed[-1])[1])
    return placed[1:]


def _choices(changes: Sequence[int], boundaries: Sequence[int]) -> list[range]:
    """The boundaries that each change can reach, given that those before it need one each."""
    choices, free_from, crowd_start = [], 0, 0
    for index, frame in enumerate(changes):
        earliest = bisect_left(boundaries, frame - MAX_SHIFT_FRAMES)
        if earliest >= free_from:
            crowd_start = index
        reach = range(max(earliest, free_from), bisect_right(boundaries, frame + MAX_SHIFT_FRAMES))
        if not reach:
            raise CrowdedChanges(crowd_start, index)
        choices.append(reach)
        free_from = reach.start + 1
    return choices
