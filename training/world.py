"""The world that `mini` learns: a wall of soft coloured lights that repeats without end, and a camera facing it."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import cv2
import numpy as np
from numpy.typing import NDArray

from h3run.schedule import grid
from h3run.schedule.keys import KeyState, clean_keys

WIDTH, HEIGHT = 128, 96
PERIOD = 192  # pixels, at the usual distance
FARTHEST, NEAREST = -0.5, 0.9  # log zoom. Farther, the latents cannot hold the lights; nearer, too few are in view
Floats = NDArray[np.float32]

_SLOW_PAN, _SHARP_PAN, _TILT, _STRAFE = 0.6, 1.4, 0.8, 0.45  # pixels a frame
_WALK = 0.004  # growth of the picture in a frame
_NIGHT = (0.05, 0.08, 0.22)
_LIGHTS = ((0.95, 0.62, 0.0), (0.05, 0.68, 0.7), (0.9, 0.85, 0.55))
_SPACING = 39


@cache
def wall() -> Floats:
    random = np.random.default_rng(7)
    centres: list[NDArray[np.float64]] = []
    for place in random.uniform(0, PERIOD, (4000, 2)):
        if all(np.hypot(*_wrapped(place - other)) > _SPACING for other in centres):
            centres.append(place)
    pixels = np.stack(np.meshgrid(np.arange(PERIOD), np.arange(PERIOD)), -1)
    image = np.full((PERIOD, PERIOD, 3), _NIGHT)
    for index, centre in enumerate(centres):
        glow = np.exp(-(_wrapped(pixels - centre) ** 2).sum(-1) / (2 * random.uniform(8.5, 12) ** 2))
        image += glow[..., None] * _LIGHTS[index % len(_LIGHTS)]
    return image.clip(0, 1).astype(np.float32)


def _wrapped(offset: NDArray[np.float64]) -> NDArray[np.float64]:
    return (offset + PERIOD / 2) % PERIOD - PERIOD / 2


def view(camera: Floats, image: Floats) -> Floats:
    """[height, width, 3] of the wall's image, for a camera at (x, y, log zoom)."""
    step = np.exp(-camera[2])
    left, top = camera[0] - step * (WIDTH - 1) / 2, camera[1] - step * (HEIGHT - 1) / 2
    to_wall = np.array([[step, 0, left % PERIOD], [0, step, top % PERIOD]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    seen = cv2.warpAffine(image, to_wall, (WIDTH, HEIGHT), flags=flags, borderMode=cv2.BORDER_WRAP)
    return seen.astype(np.float32, copy=False)


def speed(keys: KeyState) -> Floats:
    """How (x, y, log zoom) changes in a frame."""
    keys = clean_keys(keys)

    def axis(negative: str, positive: str) -> int:
        return (positive in keys) - (negative in keys)

    sideways = axis("J", "L") * (_SHARP_PAN if "F" in keys else _SLOW_PAN) + axis("A", "D") * _STRAFE
    return np.array([sideways, axis("K", "I") * _TILT, axis("S", "W") * _WALK], np.float32)


def camera_path(start: Floats, slots: Sequence[KeyState]) -> Floats:
    """[frames, 3]"""
    widths = np.diff([grid.slot_start(slot) for slot in range(len(slots) + 1)])
    return travel(start, np.repeat([speed(keys) for keys in slots], widths, axis=0))


def travel(start: Floats, speeds: Floats) -> Floats:
    """The camera at each frame, from each frame's speed. Walking stops at the room's ends."""
    path = start + speeds.cumsum(0) - speeds[0]
    path[:, 2] = list(
        accumulate(speeds[1:, 2], lambda zoom, step: min(max(zoom + step, FARTHEST), NEAREST), initial=start[2])
    )
    return path


def random_start(random: np.random.Generator) -> Floats:
    zoom = random.uniform(-0.25, 0.35) if random.random() < 0.5 else 0
    return np.array([*random.uniform(0, PERIOD, 2), zoom], np.float32)


def random_slots(random: np.random.Generator, slots: int) -> list[KeyState]:
    """Up to five states. They never change at a slot that is 3 modulo 4: those are kept for testing."""
    switches = [slot for slot in range(2, slots) if not is_held_out(slot)]
    count = min(random.choice([0, 1, 1, 2, 2, 3, 4]), slots // 6)
    starts = sorted(random.choice(switches, count, replace=False))
    axes = {("W", "S"): 0.36, ("A", "D"): 0.2, ("J", "L", "JF", "LF"): 0.48, ("I", "K"): 0.34}
    states = [_random_keys(random, axes) for _ in range(count + 1)]
    return [states[np.searchsorted(starts, slot, side="right")] for slot in range(slots)]


def start_anywhere(random: np.random.Generator, spread: float = 1.0) -> Floats:
    """Where a later pass of a long shot may start. Players walk forward more than back."""
    zoom = np.clip(spread * random.normal(0.22, 0.38), FARTHEST, NEAREST) if random.random() < 0.8 else 0
    return np.array([*random.uniform(0, PERIOD, 2), zoom], np.float32)


def random_play(random: np.random.Generator, slots: int) -> list[KeyState]:
    """Two hands, each changing its keys in its own time, though never at a held-out slot."""

    def hand(axes: dict[tuple[str, ...], float]) -> list[KeyState]:
        changes, states = random.choice([0.02, 0.1, 0.2]), [_random_keys(random, axes)]
        for slot in range(1, slots):
            is_changing = slot > 1 and not is_held_out(slot) and random.random() < changes
            states.append(_random_keys(random, axes) if is_changing else states[-1])
        return states

    walking = hand({("W", "W", "S"): 0.55, ("A", "D"): 0.25})
    looking = hand({("J", "L", "JF", "LF"): 0.48, ("I", "K"): 0.26})
    return [left | right for left, right in zip(walking, looking, strict=True)]


def is_held_out(switch_slot: int) -> bool:
    return switch_slot % 4 == 3


def _random_keys(random: np.random.Generator, axes: dict[tuple[str, ...], float]) -> KeyState:
    return frozenset("".join(random.choice(keys) for keys, chance in axes.items() if random.random() < chance))
