"""Spans: the one key state of each part of the video, in order, made from presses that may overlap or leave gaps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from h3run.schedule import grid
from h3run.schedule.keys import NO_KEYS, KeyState
from h3run.schedule.plan import Source
from h3run.schedule.presses import Press


@dataclass(frozen=True, slots=True)
class Span:
    """Frames `[start, end)`. Spans tile the video, except that several very short ones can share a frame."""

    start: int
    end: int
    keys: KeyState
    source: Source


def spans_of(presses: Sequence[Press], end_seconds: float, hold: bool) -> list[Span]:
    spans: list[Span] = []
    for span, too_short in _sweep(presses, end_seconds):
        if too_short and spans and spans[-1].start < span.start < spans[-1].end:
            # Taking the frame, rather than adding to it, keeps a clean switch clean.
            spans[-1] = replace(spans[-1], end=span.start)
        elif not too_short and spans and span.start < spans[-1].end < span.end:
            span = replace(span, start=spans[-1].end)
        if hold and span.source == "gap" and spans and spans[-1].source != "gap":
            span = replace(span, keys=spans[-1].keys, source="held")
        spans.append(span)
    return spans


def _sweep(presses: Sequence[Press], end_seconds: float) -> Iterator[tuple[Span, bool]]:
    """Each state that has a frame, or begins a press too short to have one, and whether it is of the second sort."""
    starting: dict[float, list[Press]] = defaultdict(list)
    ending: dict[float, list[Press]] = defaultdict(list)
    for press in presses:
        starting[press.start].append(press)
        ending[press.end].append(press)

    down: Counter[str] = Counter()
    open_presses = 0
    for now, then in pairwise(sorted({0.0, end_seconds, *starting, *ending})):
        for press in starting[now]:
            down.update(press.keys)
        for press in ending[now]:
            down.subtract(press.keys)
        open_presses += len(starting[now]) - len(ending[now])

        start, end = grid.frame_from(now), grid.frame_from(then)
        too_short = start == end
        if too_short:
            if not any(grid.frame_from(press.end) == start for press in starting[now]):
                continue
            start = grid.frame_around(now)
            end = start + 1
        keys = frozenset(key for key, count in down.items() if count) or NO_KEYS
        yield Span(start, end, keys, "input" if open_presses else "gap"), too_short
