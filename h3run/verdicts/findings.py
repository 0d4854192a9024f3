"""One key state against what the camera did meanwhile."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from h3run.schedule.grid import FPS
from h3run.schedule.keys import MOTIONS, PANS, TILTS, KeyState
from h3run.verdicts.camera import FOCAL, Floats
from h3run.verdicts.criteria import Criteria

Verdict = Literal["pass", "fail", "undecidable"]

PAN, TILT, LEFT, FORWARD = range(4)
_KEYS = ("JL", "KI", "AD", "WS")  # for each of those, the key of its positive direction and of its negative one
_WORDS = (
    ("pans left", "pans right"),
    ("tilts up", "tilts down"),
    ("moves left", "moves right"),
    ("moves forward", "moves back"),
)
_FLAT_NOTE = "The picture slides as a whole, so a pan and a strafe look alike"

_LEAK = 0.12  # the share of one motion that may be measured as another
_STRAY_SHARE = 0.25
_DIAGONAL = math.tan(math.radians(22.5))  # half way from one key's heading to two keys'
_LEAST_PACE = 0.15  # against the stretch's usual speed
_ORBIT_REACH = 2  # the man's distance against the near scene's, at most
_LEAST_SEEN_TO_FAIL, _LEAST_SEEN_TO_PASS = 0.4, 0.8


class Finding(BaseModel, frozen=True):
    action: str
    verdict: Verdict
    reason: str
    proxy: str | None = None
    """For the man's own movement, which is not measured: what stands in for it."""


def in_words(axis: int, speed: float, is_flat: bool = False) -> str:
    direction = _WORDS[axis][int(speed < 0)]
    if is_flat and axis == PAN:
        direction = direction.replace("pans", "pans or moves")
    return f"{direction} {in_numbers(axis, abs(speed))}" + ("°/s" if axis < LEFT else "/s")


def in_numbers(axis: int, speed: float) -> str:
    return f"{math.degrees(speed):.1f}" if axis < LEFT else f"{speed:.2f}"


def least_stray(axis: int, criteria: Criteria) -> float:
    return _in_camera_units(axis, criteria.most_stray)


def findings(
    keys: KeyState, speeds: Floats, is_flat: NDArray[np.bool_], first: int, is_last: bool, criteria: Criteria
) -> list[Finding]:
    """`speeds` are those of the frames from `first` on, as `Measured.camera` has them. `is_last` of the video."""
    is_seen = np.isfinite(speeds[:, 0])
    actions = [words for key, words in (PANS | TILTS | MOTIONS).items() if key in keys] or ["holds steady"]
    unseen = f"the scene has too little texture to follow in {1 - is_seen.mean():.0%} of the frames"
    if is_seen.mean() < _LEAST_SEEN_TO_FAIL or is_seen.sum() < criteria.window_frames:
        return [Finding(action=action, verdict="undecidable", reason=unseen) for action in actions]
    comparison = _Comparison(keys, speeds[is_seen], is_flat[is_seen], first + np.flatnonzero(is_seen), criteria)
    # Before a switch, the last few frames show whether it came early. Otherwise more of them tell more surely.
    window = criteria.window_frames
    found = list(comparison.findings(min(max(window, len(speeds) // 4), 2 * window) if is_last else window))
    if is_seen.mean() < _LEAST_SEEN_TO_PASS:
        doubt = {"verdict": "undecidable", "reason": unseen}
        return [it.model_copy(update=doubt) if it.verdict == "pass" else it for it in found]
    return found


class _Comparison:
    def __init__(
        self, keys: KeyState, speeds: Floats, is_flat: NDArray[np.bool_], frames: NDArray[np.intp], criteria: Criteria
    ) -> None:
        self._keys, self._frames, self._criteria = keys, frames, criteria
        self._asked = np.array([(pair[0] in keys) - (pair[1] in keys) for pair in _KEYS])
        self._is_flat, self._speeds = bool(is_flat.mean() > 0.5), speeds.copy()
        if self._asked[LEFT]:  # a flat picture's slide counts for whichever was asked
            self._speeds[is_flat, LEFT] = speeds[is_flat, PAN]
            self._speeds[is_flat, PAN] *= abs(self._asked[PAN])
        # The camera orbits the man, so a pan comes with travel the other way.
        orbit = -_ORBIT_REACH * self._speeds[:, PAN].mean() * abs(self._asked[PAN])
        self._orbit = min(orbit, 0), max(orbit, 0)
        self._means = self._without_orbit(self._speeds.mean(0))

    def findings(self, last_frames: int) -> Iterator[Finding]:
        if not self._keys:
            yield self._steady()
            return
        for axis in np.flatnonzero(self._asked).tolist():
            verdict, reason = self._happens(axis, last_frames)
            if self._is_flat and axis in (PAN, LEFT):
                reason += f". {_FLAT_NOTE}"
            action = (PANS | TILTS | MOTIONS)[_KEYS[axis][int(self._asked[axis] < 0)]]
            proxy = "the camera's travel, as it follows him" if axis >= LEFT else None
            yield Finding(action=action, verdict=verdict, reason=reason, proxy=proxy)
        yield from self._strays()

    def _steady(self) -> Finding:
        limits = [_in_camera_units(axis, self._criteria.most_drift) for axis in range(4)]
        means = _rolling(self._speeds, 2 * self._criteria.window_frames)
        at, axis = map(int, np.unravel_index(np.abs(means / limits).argmax(), means.shape))
        if abs(means[at, axis]) <= limits[axis]:
            return Finding(action="holds steady", verdict="pass", reason="the camera neither turns nor travels")
        reason = f"{self._when(at)} the camera {in_words(axis, means[at, axis], self._is_flat)}"
        return Finding(action="holds steady", verdict="fail", reason=reason)

    def _happens(self, axis: int, last_frames: int) -> tuple[Verdict, str]:
        criteria, sign, mean = self._criteria, self._asked[axis], self._speeds[:, axis].mean()
        least = _in_camera_units(axis, criteria.least_turn if axis < LEFT else criteria.least_movement)
        others = np.abs(np.delete(self._means, axis))
        needed = max(least, _LEAK * np.linalg.norm(others), _DIAGONAL * others[-1] if axis >= LEFT else 0)
        if self._is_flat and axis in (PAN, LEFT) and self._asked[PAN] * self._asked[LEFT] < 0:
            return "undecidable", "the pan and the strafe slide the picture opposite ways"
        if sign * self._means[axis] < needed:
            if axis == LEFT and max(sign * (mean - edge) for edge in self._orbit) >= needed:
                return "undecidable", "the camera's orbit, which comes with a pan, could hide it"
            if sign * self._means[axis] <= -needed:
                return "fail", f"the camera {in_words(axis, mean)} instead"
            return "fail", "the camera does not, or too little to count"

        along, window = sign * self._speeds[:, axis], criteria.window_frames
        paces = _rolling(along, 2 * window)
        pace = max(least, _LEAST_PACE * float(np.median(paces)))
        slowest = int(paces.argmin())
        for at, length in ((0, window), (slowest, 2 * window), (max(len(along) - last_frames, 0), last_frames)):
            if (speed := along[at : at + length].mean()) < pace:
                seen = f"goes the other way: it {in_words(axis, sign * speed)}" if speed <= -pace else "does not"
                return "fail", f"{self._when(at)} the camera {seen}"
        if axis == PAN and (mismatch := self._wrong_sharpness(math.degrees(abs(mean)))):
            return "fail", f"the camera {in_words(axis, mean)}, {mismatch}"
        return "pass", f"the camera {in_words(axis, mean)}"

    def _wrong_sharpness(self, degrees: float) -> str | None:
        # A flat picture gives no hint of its lens at all.
        threshold, margin = self._criteria.sharp_pan, self._criteria.lens_margin ** (2 if self._is_flat else 1)
        if "F" in self._keys:
            return f"and a sharp pan has at least {threshold / margin:.1f}" if degrees < threshold / margin else None
        return f"and a slow pan has at most {threshold * margin:.1f}" if degrees > threshold * margin else None

    def _strays(self) -> Iterator[Finding]:
        means = self._without_orbit(_rolling(self._speeds, FPS))
        asked = np.maximum(np.abs(means), np.abs(self._means)) * np.abs(self._asked)
        for axis in np.flatnonzero(self._asked == 0).tolist():
            limits = np.maximum(least_stray(axis, self._criteria), _STRAY_SHARE * np.linalg.norm(asked, axis=1))
            if axis >= LEFT:
                slope = math.tan(math.radians(self._criteria.most_heading_error))
                limits = np.maximum(limits, slope * asked[:, LEFT:].sum(1))
            at = int(np.abs(means[:, axis] / limits).argmax())
            if abs(means[at, axis]) > limits[at]:
                reason = f"{self._when(at)} the camera also {in_words(axis, means[at, axis], self._is_flat)}"
                yield Finding(action="nothing else", verdict="fail", reason=reason)

    def _without_orbit(self, means: Floats) -> Floats:
        means = means.copy()
        means[..., LEFT] -= np.clip(means[..., LEFT], *self._orbit)
        return means

    def _when(self, at: int) -> str:
        return f"from {self._frames[at] / FPS:.2f} s"


def _in_camera_units(axis: int, speed: float) -> float:
    return speed if axis == FORWARD else speed / FOCAL


def _rolling(values: Floats, length: int) -> Floats:
    """The mean of every run of that length, or of all if they are fewer."""
    return np.lib.stride_tricks.sliding_window_view(values, min(length, len(values)), axis=0).mean(-1)
