"""Statistics of a few runs' scores, after Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (2021).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollick.spaces.tree import Array

CONFIDENCE = 0.95
"""The level of every interval. Two sets of scores are told apart if their p-value is at most 1 minus this."""

_RESAMPLES = 10_000
_MOST_FOR_EXACT_TEST = 100  # scores in all

Scores = Sequence[float] | Array


class Interval(NamedTuple):
    """The ends of a confidence interval."""

    low: float
    high: float


def interquartile_mean(scores: Scores) -> float:
    """The mean without the lowest and the highest quarter of the scores. A quarter is rounded down."""
    return float(_interquartile_means(np.asarray(scores, float)))


def bootstrap_interval(scores: Scores, n_resamples: int = _RESAMPLES) -> Interval | None:
    """The 95% percentile bootstrap interval of the interquartile mean. None for a single score, which has no spread.

    The same scores give the same interval, in whatever order.
    """
    ordered = np.sort(np.asarray(scores, float))
    if len(ordered) < 2:
        return None
    drawn = np.random.default_rng(0).integers(len(ordered), size=(n_resamples, len(ordered)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(_interquartile_means(ordered[drawn]), [tail, 1 - tail])
    return Interval(float(low), float(high))


def probability_of_beating(first: Scores, second: Scores) -> float:
    """The chance that a score drawn from `first` is above one drawn from `second`. A tie counts half."""
    column = np.asarray(first, float)[:, None]
    row = np.asarray(second, float)[None, :]
    return float(np.mean(column > row) + np.mean(column == row) / 2)


def rank_test(first: Scores, second: Scores) -> float:
    """The two-sided p-value of the Mann-Whitney test, whose hypothesis is that all scores have one distribution.

    Up to 100 scores in all it is exact, ties included. Above that it is the normal approximation.
    """
    pooled = np.concatenate([np.asarray(first, float), np.asarray(second, float)])
    ordered = np.sort(pooled)
    # Tied scores share their mean rank. Twice that is a whole number.
    ranks = np.searchsorted(ordered, pooled, "left") + np.searchsorted(ordered, pooled, "right") + 1
    size = len(first)
    observed = int(ranks[:size].sum())
    if len(pooled) <= _MOST_FOR_EXACT_TEST:
        counts = _subset_sum_counts(ranks, size)
        smaller_tail = min(counts[: observed + 1].sum(), counts[observed:].sum()) / counts.sum()
        return min(1.0, 2 * float(smaller_tail))
    variance = size * len(second) * ranks.var() / (len(pooled) - 1)
    if variance == 0:
        return 1.0
    distance = max(abs(observed - size * ranks.mean()) - 1, 0)  # less half a rank, since ranks aren't continuous
    return math.erfc(distance / math.sqrt(2 * variance))


def can_tell_apart(first: Scores, second: Scores) -> bool:
    """Whether `rank_test` finds a difference at the 5% level. With three scores a side or fewer, it never does."""
    return rank_test(first, second) <= round(1 - CONFIDENCE, 10)


def _interquartile_means(scores: Array) -> Array:
    """The interquartile mean along the last axis."""
    count = scores.shape[-1]
    cut = count // 4
    means: Array = np.sort(scores, axis=-1)[..., cut : count - cut].mean(axis=-1)
    return means


def _subset_sum_counts(numbers: Array, size: int) -> Array:
    """For each sum from 0 up, how many subsets of `size` of the positive whole `numbers` have it."""
    counts = np.zeros((size + 1, numbers.sum() + 1))  # by the subset's size, and its sum
    counts[0, 0] = 1
    for number in numbers:
        counts[1:, number:] += counts[:-1, :-number].copy()
    of_size: Array = counts[size]
    return of_size
