"""The camera's motions, as they are named to a reader."""

import math

PAN, TILT, LEFT, FORWARD = range(4)
"""The axes of `Measured.camera`."""

_MOTIONS = (("pan", "left", "right"), ("tilt", "up", "down"), ("move", "left", "right"), ("move", "forward", "back"))


def in_words(axis: int, speed: float, is_flat: bool = False) -> str:
    """Such as "pans left at 11.0°/s"."""
    verb, direction = motion_name(axis, speed).split()
    verbs = "pans or moves" if is_flat and axis == PAN else f"{verb}s"
    unit = " of the scenery's distance a second" if axis >= LEFT else ""
    return f"{verbs} {direction} at {in_numbers(axis, abs(speed))}{unit}"


def motion_name(axis: int, speed: float) -> str:
    """Such as "pan left"."""
    verb, *directions = _MOTIONS[axis]
    return f"{verb} {directions[int(speed < 0)]}"


def in_numbers(axis: int, speed: float) -> str:
    return f"{math.degrees(speed):.1f}°/s" if axis < LEFT else f"{speed:.0%}"
