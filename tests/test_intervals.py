"""An experiment's statistics, against SciPy's."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from h3run.experiment.intervals import paired_mean_difference, paired_rate_difference, rate


def wilson(passed, n):
    return stats.binomtest(passed, n).proportion_ci(method="wilson")


def outcomes(both, only_ours, only_theirs, neither):
    pairs = [(True, True)] * both + [(True, False)] * only_ours + [(False, True)] * only_theirs
    return list(zip(*pairs, *[(False, False)] * neither, strict=True))


@pytest.mark.parametrize(("passed", "n"), [(0, 1), (1, 1), (0, 3), (2, 3), (3, 3), (7, 20), (499, 500)])
def test_a_pass_rate_has_wilsons_interval(passed, n):
    found = rate([index < passed for index in range(n)])
    assert (found.value, found.low, found.high, found.n) == pytest.approx((passed / n, *wilson(passed, n), n), rel=1e-9)


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6, 31, 400])
def test_a_paired_mean_has_students_interval(n):
    ours, theirs = np.random.default_rng(n).normal((18, 15), 2, (n, 2)).T
    found = paired_mean_difference(list(zip(ours, theirs, strict=True)))
    expected = (ours - theirs).mean(), *stats.ttest_rel(ours, theirs).confidence_interval(), n
    assert (found.value, found.low, found.high, found.n) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("table", [(0, 3, 0, 0), (3, 0, 0, 0), (1, 4, 3, 1), (20, 12, 2, 16), (2, 1, 1, 1)])
def test_paired_pass_rates_have_newcombes_interval(table):
    """SciPy has no such interval, but has its parts: Wilson's, and the correlation with and without Yates' term."""
    ours, theirs = outcomes(*table)
    n, phi = len(ours), 0
    if len(set(ours)) == len(set(theirs)) == 2:
        phi = stats.pearsonr(ours, theirs).statistic
        if phi > 0:
            phi = (stats.chi2_contingency(np.reshape(table, (2, 2)), correction=True).statistic / n) ** 0.5
    margins = [np.subtract(wilson(sum(it), n), np.mean(it)) for it in (ours, theirs)]
    sides = np.abs([margins[0], margins[1][::-1]]).T
    below, above = (np.sqrt(side @ [[1, -phi], [-phi, 1]] @ side) for side in sides)
    found, value = paired_rate_difference(ours, theirs), np.mean(ours) - np.mean(theirs)
    assert (found.value, found.low, found.high) == pytest.approx((value, value - below, value + above), rel=1e-9)


@pytest.mark.parametrize("n", [3, 12])
def test_the_interval_of_paired_pass_rates_holds_the_truth_95_times_in_100(n):
    """Exactly, over every table of n pairs, and on average over what the truth might be."""
    tables = [(*it, n - sum(it)) for it in product(range(n + 1), repeat=3) if sum(it) <= n]
    found = [paired_rate_difference(*outcomes(*table)) for table in tables]
    lows, highs = np.array([(it.low, it.high) for it in found]).T
    chances = np.random.default_rng(0).dirichlet([1] * 4, (100, 1))
    truth = chances[..., 1] - chances[..., 2]
    coverage = (stats.multinomial.pmf(tables, n, chances) * ((lows <= truth) & (truth <= highs))).sum(1)
    assert 0.945 < coverage.mean() < 0.98
