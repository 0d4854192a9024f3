"""One key state against what the camera did meanwhile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from h3run.schedule.grid import FPS
from h3run.schedule.keys import MOTIONS, PANS, TILTS, KeyState
from h3run.verdicts.camera import FOCAL, Floats
from h3run.verdicts.criteria import Criteria
from h3run.verdicts.words import FORWARD, LEFT, PAN, in_numbers, in_words, motion_name

Verdict = Literal["pass", "fail", "undecidable"]

_KEYS = ("JL", "KI", "AD", "WS")  # for each axis, the key of its positive direction and of its negative one
_FLAT_NOTE = "The picture slides as a whole, so a pan and a strafe look alike"

_LEAK = 0.12  # the share of one motion that may be measured as another
_STRAY_SHARE = 0.25
_DIAGONAL = math.tan(math.radians(22.5))  # the heading half way between a straight walk and a diagonal one
_LEAST_PACE = 0.15  # under this share of the stretch's usual speed, a motion has stopped
# An orbit's radius is the man's distance, against the near scenery's.
_ANY_ORBIT, _LIKELY_ORBIT = (0, 2), (0, 1.5)
_ORBIT_CHANGE = 0.2  # the share by which the radius may differ from one stretch to another
_LEAST_SEEN_TO_FAIL, _LEAST_SEEN_TO_PASS = 0.4, 0.8  # shares of the frames in which corners were followed


class Finding(BaseModel, frozen=True):
    action: str
    verdict: Verdict
    reason: str
    proxy: str | None = None
    """For the man's own movement, which is not measured: what stands in for it."""


@dataclass(frozen=True)
class Observed:
    """The judged frames of one stretch."""

    frames: range
    speeds: Floats  # rows of `Measured.camera`
    is_flat: NDArray[np.bool_]
    easing: Floats  # [2, frames, axes]: the most that is left of the motion before, and begun of the one after
    ends_video: bool
    orbit_radius: float | None  # measured on the video's pans that have no strafe


def directions(keys: KeyState) -> NDArray[np.intp]:
    """The direction that the keys ask for on each axis: 1, -1 or 0."""
    return np.array([(pair[0] in keys) - (pair[1] in keys) for pair in _KEYS])


def least_stray(axis: int, criteria: Criteria) -> float:
    return _in_camera_units(axis, criteria.most_stray)


def findings(keys: KeyState, observed: Observed, criteria: Criteria) -> list[Finding]:
    is_seen, window = np.isfinite(observed.speeds[:, 0]), criteria.window_frames
    actions = [words for key, words in (PANS | TILTS | MOTIONS).items() if key in keys] or ["holds steady"]
    unseen = f"the scene has too little texture to follow in {1 - is_seen.mean():.0%} of the frames"
    if is_seen.mean() < _LEAST_SEEN_TO_FAIL or is_seen.sum() < min(window, len(is_seen)):
        return [Finding(action=action, verdict="undecidable", reason=unseen) for action in actions]
    # Before a switch, the last few frames show whether it came early. At the video's end, more frames are surer.
    last_frames = min(max(window, len(is_seen) // 4), 2 * window) if observed.ends_video else window
    found = list(_Comparison(keys, observed, is_seen, criteria).findings(last_frames))
    if is_seen.mean() < _LEAST_SEEN_TO_PASS:
        doubt = {"verdict": "undecidable", "reason": unseen}
        return [it.model_copy(update=doubt) if it.verdict == "pass" else it for it in found]
    return found


def _without_easing(observed: Observed, asked: NDArray[np.intp]) -> Floats:
    """The speeds, less what the neighbouring stretches explain of any motion that was not asked for."""
    wanted = np.tile(asked, (len(observed.speeds), 1))
    wanted[observed.is_flat, PAN] = asked[PAN] or asked[LEFT]
    eased = np.clip(observed.speeds, observed.easing.clip(max=0).sum(0), observed.easing.clip(min=0).sum(0))
    eased[eased * wanted > 0] = 0
    if asked[PAN] and asked[LEFT]:  # here travel against the strafe may be the stretch's own orbit
        eased[:, LEFT] = 0
    return observed.speeds - eased


class _Comparison:
    def __init__(self, keys: KeyState, observed: Observed, is_seen: NDArray[np.bool_], criteria: Criteria) -> None:
        self._keys, self._criteria, self._asked = keys, criteria, directions(keys)
        self._frames, is_flat = np.array(observed.frames)[is_seen], observed.is_flat[is_seen]
        self._is_flat, self._speeds = bool(is_flat.mean() > 0.5), _without_easing(observed, self._asked)[is_seen]
        # The mean of a few frames is less sure, so limits on unwanted motion are wider for them.
        self._leniency = math.sqrt(max(1, 2 * criteria.window_frames / len(self._frames)))
        radii: tuple[float, float] = _ANY_ORBIT
        if self._asked[LEFT]:
            known = observed.orbit_radius
            radii = _LIKELY_ORBIT if known is None else (known * (1 - _ORBIT_CHANGE), known * (1 + _ORBIT_CHANGE))
        # The camera orbits the man, so a pan comes with travel the other way. Take out the middle radius's travel.
        pans = self._speeds[:, PAN] * abs(self._asked[PAN]) * ~is_flat
        self._speeds[:, LEFT] += pans * np.mean(radii)
        self._orbit_doubt = abs(pans.mean()) * (radii[1] - radii[0]) / 2
        if self._asked[LEFT]:  # a flat picture's slide counts for whichever was asked
            self._speeds[is_flat, LEFT] = self._speeds[is_flat, PAN]
            self._speeds[is_flat, PAN] *= abs(self._asked[PAN])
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
        limits = [_in_camera_units(axis, self._criteria.most_drift) * self._leniency for axis in range(4)]
        means = _rolling(self._speeds, 2 * self._criteria.window_frames)
        at, axis = map(int, np.unravel_index(np.abs(means / limits).argmax(), means.shape))
        if abs(means[at, axis]) <= limits[axis]:
            return Finding(action="holds steady", verdict="pass", reason="the camera neither turns nor travels")
        reason = f"{self._when(at)} the camera {in_words(axis, means[at, axis], self._is_flat)}"
        return Finding(action="holds steady", verdict="fail", reason=reason)

    def _happens(self, axis: int, last_frames: int) -> tuple[Verdict, str]:
        criteria, sign, mean = self._criteria, self._asked[axis], self._means[axis]
        least = _in_camera_units(axis, criteria.least_turn if axis < LEFT else criteria.least_movement)
        others = np.abs(np.delete(self._means, axis))
        needed = max(least, _LEAK * np.linalg.norm(others), _DIAGONAL * others[-1] if axis >= LEFT else 0)
        if self._is_flat and axis in (PAN, LEFT) and self._asked[PAN] * self._asked[LEFT] < 0:
            return "undecidable", "the pan and the strafe slide the picture opposite ways"
        does_not = f"the camera does not {motion_name(axis, sign)}"
        if sign * mean < needed:
            fastest_strafe = sign * self._speeds[:, LEFT].mean() + self._orbit_doubt
            if axis == LEFT and fastest_strafe >= max(needed, least_stray(axis, criteria)):
                return "undecidable", "the camera's orbit, which comes with a pan, could hide the strafe"
            if sign * mean <= -needed:
                return "fail", f"the camera goes the other way: it {in_words(axis, mean)}"
            return "fail", f"{does_not}, or too little to count"

        along, window = sign * self._speeds[:, axis], criteria.window_frames
        paces = _rolling(along, 2 * window)
        pace = max(least, _LEAST_PACE * float(np.median(paces)))
        slowest = int(paces.argmin())
        for at, length in ((0, window), (slowest, 2 * window), (max(len(along) - last_frames, 0), last_frames)):
            if (speed := along[at : at + length].mean()) < pace:
                reverses = f"the camera goes the other way: it {in_words(axis, sign * speed)}"
                return "fail", f"{self._when(at)} {reverses if speed <= -pace else does_not}"
        if axis == PAN and (mismatch := self._wrong_sharpness(along)):
            return "fail", f"the camera {in_words(axis, mean)}, but {mismatch}"
        return "pass", f"the camera {in_words(axis, mean)}"

    def _wrong_sharpness(self, along: Floats) -> str | None:
        # A flat picture gives no hint of its lens, so its margin is wider.
        threshold = math.radians(self._criteria.sharp_pan)
        margin = self._criteria.lens_margin ** (2 if self._is_flat else 1)
        # A short pan may reach its speed only in its second half.
        is_short = len(along) < 2 * self._criteria.window_frames
        speeds = along.mean(), along[len(along) // 2 * is_short :].mean()
        if "F" in self._keys and max(speeds) < threshold / margin:
            return f"a sharp pan is at least {in_numbers(PAN, threshold / margin)}"
        if "F" not in self._keys and min(speeds) > threshold * margin:
            return f"a slow pan is at most {in_numbers(PAN, threshold * margin)}"
        return None

    def _strays(self) -> Iterator[Finding]:
        means = self._without_orbit(_rolling(self._speeds, FPS))
        asked = np.maximum(np.abs(means), np.abs(self._means)) * np.abs(self._asked)
        for axis in np.flatnonzero(self._asked == 0).tolist():
            limits = np.maximum(least_stray(axis, self._criteria), _STRAY_SHARE * np.linalg.norm(asked, axis=1))
            if axis >= LEFT:
                slope = math.tan(math.radians(self._criteria.most_heading_error))
                limits = np.maximum(limits, slope * asked[:, LEFT:].sum(1))
            at = int(np.abs(means[:, axis] / limits).argmax())
            if abs(means[at, axis]) > limits[at] * self._leniency:
                reason = f"{self._when(at)} the camera also {in_words(axis, means[at, axis], self._is_flat)}"
                yield Finding(action="no other motion", verdict="fail", reason=reason)

    def _without_orbit(self, means: Floats) -> Floats:
        """Only the sideways travel that no possible orbit explains."""
        means = means.copy()
        means[..., LEFT] -= np.clip(means[..., LEFT], -self._orbit_doubt, self._orbit_doubt)
        return means

    def _when(self, at: int) -> str:
        return f"from {self._frames[at] / FPS:.2f} s"


def _in_camera_units(axis: int, speed: float) -> float:
    return speed if axis == FORWARD else speed / FOCAL


def _rolling(values: Floats, length: int) -> Floats:
    """The moving average over `length` values, or the mean of all the values if there are fewer."""
    return np.lib.stride_tricks.sliding_window_view(values, min(length, len(values)), axis=0).mean(-1)
