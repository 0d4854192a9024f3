"""95% confidence intervals that hold for the few runs that an experiment can afford."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from pydantic import BaseModel

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)


class Estimate(BaseModel, frozen=True):
    value: float
    low: float
    high: float
    n: int
    """The runs, or the pairs of runs, that it rests on."""

    def in_words(self, form: str, scale: float = 1) -> str:
        """Such as "100% (44% to 100%)", for the format ".0%"."""
        value, low, high = (format(scale * it, form) for it in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def rate(passed: Sequence[bool]) -> Estimate:
    """The share that passed, with Wilson's score interval."""
    n, share = len(passed), fmean(passed)
    middle = (n * share + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * math.sqrt(n * share * (1 - share) + _Z**2 / 4) / (n + _Z**2)
    return Estimate(value=share, low=middle - reach if share else 0, high=middle + reach if share < 1 else 1, n=n)


def paired_rate_difference(ours: Sequence[bool], theirs: Sequence[bool]) -> Estimate:
    """With Newcombe's score interval for pairs. Student's would have no width whenever all pairs came out alike."""
    one, other, correlation = rate(ours), rate(theirs), _corrected_phi(ours, theirs)

    def reach(first: float, second: float) -> float:
        return math.sqrt(first**2 - 2 * correlation * first * second + second**2)

    value = one.value - other.value
    low = value - reach(one.value - one.low, other.high - other.value)
    high = value + reach(one.high - one.value, other.value - other.low)
    return Estimate(value=value, low=low, high=high, n=one.n)


def _corrected_phi(ours: Sequence[bool], theirs: Sequence[bool]) -> float:
    """The correlation of paired outcomes, with a continuity correction where it is positive."""
    n, both = len(ours), sum(one and other for one, other in zip(ours, theirs, strict=True))
    excess = n * both - sum(ours) * sum(theirs)
    margins = math.prod(sum(it) * (n - sum(it)) for it in (ours, theirs))
    return (max(excess - n / 2, 0) if excess > 0 else excess) / math.sqrt(margins) if margins else 0


def paired_mean_difference(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """The first less the second, with Student's t interval. It takes two pairs or more."""
    differences = [one - other for one, other in pairs]
    n, mean = len(differences), fmean(differences)
    reach = _critical_t(n - 1) * stdev(differences) / math.sqrt(n)
    return Estimate(value=mean, low=mean - reach, high=mean + reach, n=n)


def _critical_t(degrees: int) -> float:
    """By bisection. With t = √degrees · tan(angle), Student's density is cos(angle) ** (degrees - 1)."""

    def area(angle: float) -> float:
        total = angle if degrees % 2 else math.sin(angle)
        for power in range(3 - degrees % 2, degrees, 2):  # the reduction formula for the integral of cos ** power
            total = (math.cos(angle) ** (power - 1) * math.sin(angle) + (power - 1) * total) / power
        return total

    low, high = 0.0, math.pi / 2
    wanted = _CONFIDENCE * area(high)
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if area(middle) < wanted else (low, middle)
    return math.sqrt(degrees) * math.tan(low)
