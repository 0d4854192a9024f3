"""Presses: a timeline's segments or frames on a clock of seconds, and the closing of finger rollover."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from h3run.errors import InputError
from h3run.schedule import grid
from h3run.schedule.keys import CAMERA_KEYS, MOVEMENT_KEYS, KeyState, format_keys, parse_keys
from h3run.schedule.timeline import Actions

ROLLOVER_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Press:
    """Keys that are down for a time. No keys is an explicit stop."""

    start: float
    end: float
    keys: KeyState
    place: str  # where the timeline says it


@dataclass(frozen=True, slots=True)
class Rollover:
    """An end that was moved to meet a start."""

    asked: float
    moved_to: float


def presses_of(actions: Actions) -> list[Press]:
    """The presses of a timeline of segments, frames or slots."""

    def press(start: float, end: float, unit: str | None, keys: str, place: str) -> Press:
        return Press(seconds(start, unit, actions.fps), seconds(end, unit, actions.fps), parse_keys(keys), place)

    if actions.segments:
        presses = [
            press(segment.start, segment.end, actions.unit, segment.keys, f"segments[{index}]")
            for index, segment in enumerate(actions.segments)
        ]
        _refuse_overlapped_stops(presses)
        return presses
    presses, start = [], 0
    for keys, equal in groupby(actions.frames or actions.slots or []):
        end = start + len(list(equal))
        if keys is not None:
            presses.append(press(start, end, actions.level, keys, f"{actions.level}[{start}]"))
        start = end
    return presses


def seconds(count: float, unit: str | None, fps: float) -> float:
    if unit == "slots":
        count, fps = grid.slot_start(int(count)), grid.FPS
    # Rounded so that 0.1 + 0.2, as a script writes it, meets 0.3.
    return round(count if unit == "seconds" else count / fps, 9)


def _refuse_overlapped_stops(presses: Sequence[Press]) -> None:
    last_to_end: dict[bool, Press] = {}
    for press in sorted(presses, key=lambda press: press.start):
        if press.end <= press.start:
            raise InputError(f"{press.place} lasts less than a nanosecond")
        has_keys = bool(press.keys)
        other = last_to_end.get(not has_keys)
        if other and other.end > press.start:
            stop, pressed = (other, press) if has_keys else (press, other)
            raise InputError(
                f"{stop.place} is an explicit stop, but {pressed.place} presses {format_keys(pressed.keys)} "
                "at the same time. Shorten one of them"
            )
        if press.end > last_to_end.setdefault(has_keys, press).end:
            last_to_end[has_keys] = press


def close_rollover(presses: Sequence[Press], cues: Sequence[float]) -> tuple[list[Press], list[Rollover]]:
    """Move each end that just misses a later start of the same hand onto that start.

    A start at or after the next cue does not count, so that a pass does not depend on the presses after it.
    """

    def hands_of(press: Press) -> list[KeyState]:
        return [hand for hand in starts if press.keys & hand or not press.keys]

    starts: dict[KeyState, list[float]] = {MOVEMENT_KEYS: [], CAMERA_KEYS: []}
    for press in sorted(presses, key=lambda press: press.start):
        for hand in hands_of(press):
            starts[hand].append(press.start)

    closed, rollovers = [], []
    for press in presses:
        next_cue = cues[index] if (index := bisect_left(cues, press.end)) < len(cues) else math.inf
        ends = {hand: _nearest_later_start(press, starts[hand], next_cue) for hand in hands_of(press)}
        # Keys of one segment with nothing to roll over to let go with the rest, or a state would be made up.
        together = next((end for end in ends.values() if end is not None), press.end)
        for hand, own_end in ends.items():
            end = together if own_end is None else own_end
            closed.append(replace(press, end=end, keys=press.keys & hand))
            if press.keys and grid.frame_from(end) != grid.frame_from(press.end):
                rollovers.append(Rollover(press.end, end))
    return closed, rollovers


def _nearest_later_start(press: Press, starts: list[float], before: float) -> float | None:
    after_end = bisect_left(starts, press.end)
    around = starts[max(after_end - 1, bisect_right(starts, press.start)) : after_end + 1]
    near = [start for start in around if start < before and round(abs(start - press.end), 6) <= ROLLOVER_SECONDS]
    return min(near, key=lambda start: round(abs(start - press.end), 6), default=None)
