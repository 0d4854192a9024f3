"""Changes that come too fast for each state to have a slot. Each hand is placed alone, and what must go is named."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from h3run.schedule.keys import CAMERA_KEYS, MOVEMENT_KEYS, KeyState
from h3run.schedule.snap import Change, place_changes
from h3run.schedule.spans import Span

# In frames of movement. Any movement is better than to lose a pause or an overlap, and those than to lose a press.
_WORTH_OF_A_STATE = 1e4
_WORTH_OF_A_PRESS = 1e8


@dataclass(slots=True)
class Placed:
    """A change on a boundary. `spans` are the state that follows, the first beginning where it was asked to."""

    boundary: int
    spans: list[Span]
    dropped: list[KeyState] = field(default_factory=list)  # one hand's states that would have come before it


def place_crowd(before: KeyState, spans: Sequence[Span], boundaries: Sequence[int]) -> list[Placed]:
    """`spans` begin the crowd's states, and `before` is the state that it starts from."""
    moves = [move for hand in (MOVEMENT_KEYS, CAMERA_KEYS) for move in _place_hand(hand, before, spans, boundaries)]
    placed, keys = [], before
    for boundary, together in groupby(sorted(moves, key=lambda move: move[0]), key=lambda move: move[0]):
        dropped, causes = [], []
        for _, hand, span, is_kept in together:
            if is_kept:
                keys = keys - hand | span.keys & hand
                causes.append(span)
            else:
                dropped.append(span.keys & hand)
        farthest = max(causes or spans[-1:], key=lambda span: abs(span.start - boundaries[boundary]))
        source = "input" if keys and farthest.source == "gap" else farthest.source
        placed.append(Placed(boundary, [replace(farthest, keys=keys, source=source)], dropped))
    return placed


def _place_hand(
    hand: KeyState, before: KeyState, spans: Sequence[Span], boundaries: Sequence[int]
) -> Iterator[tuple[int, KeyState, Span, bool]]:
    """For each of its changes: the boundary, the hand, the span that begins there, and whether that keeps a slot."""
    held = [before & hand, *(span.keys & hand for span in spans)]
    changes = [span for span, (old, new) in zip(spans, pairwise(held), strict=True) if old != new]
    frames = [min(span.start, boundaries[-1]) for span in changes]
    lengths = [end - start for start, end in pairwise([*frames, boundaries[-1]])]
    states = [span.keys & hand for span in changes]
    placed = place_changes(list(map(Change, frames, states, _worths(before, states, lengths))), boundaries) or []
    for span, (boundary, following) in zip(changes, pairwise([*placed, len(boundaries) - 1]), strict=True):
        yield boundary, hand, span, following != boundary


def _worths(before: KeyState, states: Sequence[KeyState], lengths: Sequence[int]) -> list[float]:
    """A press is kept by keeping its longest state. Of two presses, the longer is worth more."""
    worths = [_WORTH_OF_A_STATE] * len(states)
    for key in frozenset().union(*states):
        for is_down, run in groupby(range(len(states)), key=[key in state for state in states].__getitem__):
            press = list(run)
            if is_down and not (press[0] == 0 and key in before):
                longest = max(press, key=lengths.__getitem__)
                worths[longest] += _WORTH_OF_A_PRESS + _WORTH_OF_A_STATE * min(lengths[longest], 100)
    return worths
