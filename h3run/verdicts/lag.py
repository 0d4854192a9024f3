"""By how many frames a video's motion follows its keys."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from h3run.schedule.grid import SLOT_FRAMES
from h3run.verdicts.camera import Floats

_LEAST_GAIN = 12  # the best delay must beat the worst by so many of a usual frame's squared errors
_LEAST_ERROR = 0.01  # no speed is surer than this, in the units of `Measured.camera`


def find_lag(switches: Sequence[int], speeds: Floats, most_lag: int) -> int | None:
    """The delay at which the switches best split the speeds into steady parts. None if no delay stands out.

    Only the times of the switches count, and not their keys, so a wrong motion cannot choose a lag that excuses it.
    With easing, the delay is that of the middle of each change.
    """
    frames = np.flatnonzero(np.isfinite(speeds[:, 0]))
    if not len(frames):
        return None
    lags = range(-SLOT_FRAMES, most_lag + 2)
    errors = np.array([_error(np.searchsorted(switches, frames - lag, "right"), speeds[frames]) for lag in lags])
    best = int(errors.argmin())
    # Where the first or last delay is as good, the true one may lie beyond it.
    usual = errors[best] / len(frames) + _LEAST_ERROR**2
    stands_out = errors.max() - errors[best] > _LEAST_GAIN * usual and min(errors[[0, -1]]) > errors[best]
    return lags[best] if stands_out else None


def _error(parts: NDArray[np.intp], speeds: Floats) -> float:
    """The sum of the squares by which the speeds leave the mean of their part."""
    starts = np.flatnonzero(np.diff(parts, prepend=-1))
    sums, counts = np.add.reduceat(speeds, starts), np.diff(starts, append=len(parts))
    return float((speeds**2).sum() - (sums**2 / counts[:, None]).sum())
