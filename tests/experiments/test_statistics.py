"""The statistics of a comparison, by hand and against SciPy."""

import math

import numpy as np
import pytest
from scipy import stats

from rollick.experiments.statistics import (
    bootstrap_interval,
    can_tell_apart,
    interquartile_mean,
    probability_of_beating,
    rank_test,
)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([7], 7), ([1, 2, 6], 3), ([100, 2, 4, -50], 3), ([9, 1, 2, 3, 1000], 14 / 3), ([8, 7, 6, 5, 4, 3, -9, 99], 5.5)],
)
def test_interquartile_mean_by_hand(scores, expected):
    assert interquartile_mean(scores) == pytest.approx(expected)


def test_interquartile_mean_is_scipys_trimmed_mean():
    rng = np.random.default_rng(0)
    for count in range(1, 30):
        scores = rng.standard_cauchy(count)
        assert interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_interval_by_hand():
    assert bootstrap_interval([3.0]) is None
    assert bootstrap_interval([5, 5, 5]) == (5, 5)
    assert bootstrap_interval([0, 3, 9]) == (0, 9)  # each end has 1 resample in 27, which is over 2.5%
    # The middle two of four are both 8 if three or four draws are: 13 in 256, over 2.5%.
    assert bootstrap_interval([0, 0, 0, 8]) == (0, 8)
    # With five, the middle three are all 9 in 21 of 3,125 resamples, and two of them or more are in 181.
    assert bootstrap_interval([0, 0, 9, 0, 0]) == (0, 6)


@pytest.mark.parametrize("count", [5, 10, 30])
def test_interval_is_scipys_percentile_bootstrap(count):
    scores = np.random.default_rng(count).normal(100, 10, count)
    expected = stats.bootstrap(
        (scores,),
        lambda sample, axis: stats.trim_mean(sample, 0.25, axis=axis),
        method="percentile",
        n_resamples=100_000,
        rng=1,
    ).confidence_interval
    assert bootstrap_interval(scores) == pytest.approx(tuple(expected), abs=0.03 * (expected.high - expected.low))
    assert bootstrap_interval(scores[::-1]) == bootstrap_interval(scores)


def test_probability_by_hand():
    assert probability_of_beating([1, 3, 5], [2, 3]) == pytest.approx(3.5 / 6)
    assert probability_of_beating([500] * 5, [500] * 4) == 0.5
    assert probability_of_beating([-math.inf, 2], [-math.inf, 1]) == 2.5 / 4


def test_rank_test_by_hand():
    assert rank_test([4, 5, 6], [1, 2, 3]) == pytest.approx(2 / 20)
    assert rank_test([1, 2, 3, 4], [5, 6, 7, 8]) == pytest.approx(2 / 70)
    assert rank_test([1, 1], [1, 1]) == 1
    assert rank_test([1] * 60, [1] * 60) == 1
    assert not can_tell_apart([400, 500, 600], [1, 2, 3])
    assert can_tell_apart([1, 2, 3, 4], [5, 6, 7, 8])
    assert not can_tell_apart([1, 2, 3, 5], [4, 6, 7, 8])  # 4 in 70


@pytest.mark.parametrize(("n_first", "n_second"), [(2, 3), (5, 5), (4, 7), (30, 25), (70, 60)])
def test_probability_and_rank_test_are_scipys_mann_whitney(n_first, n_second):
    rng = np.random.default_rng(n_first)
    for has_ties in (False, True):
        first = rng.normal(0.5, 1, n_first)
        second = rng.normal(0, 1, n_second)
        method = "exact"
        if has_ties:
            first = first.round()
            second = second.round()
            method = stats.PermutationMethod(n_resamples=math.inf)
        if n_first + n_second > 100:
            method = "asymptotic"
        elif has_ties and n_first > 10:
            continue  # too many permutations to list
        expected = stats.mannwhitneyu(first, second, method=method)
        assert probability_of_beating(first, second) == pytest.approx(expected.statistic / (n_first * n_second))
        assert rank_test(first, second) == pytest.approx(expected.pvalue)
