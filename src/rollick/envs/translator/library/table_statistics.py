"""Reductions and running values of a column of numbers by the rules of pandas, which passes over NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.library.registry import UnsupportedError
from rollick.spaces.tree import Array


def _float_type(values: Array) -> Any:
    return values.dtype.type if values.dtype.kind == "f" else np.float64


def present(values: Array) -> Array:
    """The values that aren't NaN."""
    if values.dtype.kind == "f":
        for value in values:
            if value != value:
                return values[values == values]  # type: ignore[no-any-return]
    return values


def filled(values: Array, filling: Any) -> Array:
    """The values with a number in place of NaN."""
    if values.dtype.kind != "f":
        return values
    return np.where(values == values, values, values.dtype.type(filling))


def count(values: Array) -> Any:
    return np.int64(len(present(values)))


def total(values: Array) -> Any:
    return np.sum(values if len(present(values)) == len(values) else filled(values, 0))


def product(values: Array) -> Any:
    return np.prod(present(values))


def mean(values: Array) -> Any:
    real = _float_type(values)
    n = count(values)
    if n == 0:
        return real(np.nan)
    return (total(values) if values.dtype.kind == "f" else np.sum(values, dtype=np.float64)) / real(n)


def variance(values: Array, ddof: int) -> Any:
    numbers = present(values)
    if len(numbers) <= ddof or len(numbers) == 0:
        return _float_type(values)(np.nan)
    return _float_type(values)(np.var(numbers.astype(np.float64), ddof=ddof))


def deviation(values: Array, ddof: int) -> Any:
    return np.sqrt(variance(values, ddof))


def _nan_for(values: Array) -> Any:
    return _float_type(values)(np.nan)


def least(values: Array) -> Any:
    numbers = present(values)
    return numbers.min() if len(numbers) > 0 else _nan_for(values)


def greatest(values: Array) -> Any:
    numbers = present(values)
    return numbers.max() if len(numbers) > 0 else _nan_for(values)


def median(values: Array) -> Any:
    numbers = present(values).astype(_float_type(values))
    return np.median(numbers) if len(numbers) > 0 else _nan_for(values)


def quantile(values: Array, share: float) -> Any:
    numbers = present(values).astype(np.float64)
    return np.quantile(numbers, share) if len(numbers) > 0 else np.float64(np.nan)


def any_true(values: Array) -> Any:
    return present(values).any()


def all_true(values: Array) -> Any:
    return present(values).all()


def extreme_position(values: Array, is_greatest: bool) -> Any:
    """The first position of the least or the greatest number."""
    if len(present(values)) == 0:
        raise ValueError("there is no least or greatest of values that are all missing")
    return filled(values, -np.inf).argmax() if is_greatest else filled(values, np.inf).argmin()


def running(values: Array, ufunc: np.ufunc) -> Array:
    """The running sum, product, minimum or maximum. A NaN stays in its place, and doesn't spread."""
    widens = ufunc in (np.add, np.multiply) and values.dtype.kind != "f"
    results = values.astype((np.uint64 if values.dtype.kind == "u" else np.int64) if widens else values.dtype)
    previous = -1
    for i in range(len(results)):
        if results[i] == results[i]:
            if previous >= 0:
                results[i] = ufunc(results[previous], results[i])
            previous = i
    return results


def shifted(values: Array, periods: int, dtype: Any) -> Array:
    """The values of `periods` rows earlier as floats, with NaN where there are none."""
    results = np.full(len(values), np.nan, dtype)
    for i in range(max(periods, 0), len(values) + min(periods, 0)):
        results[i] = values[i - periods]
    return results


def carried_forward(values: Array) -> Array:
    """The values with the latest number in place of each NaN."""
    results = values.copy()
    for i in range(1, len(results)):
        if results[i] != results[i]:
            results[i] = results[i - 1]
    return results


def decaying_mean(values: Array, alpha: float, adjust: bool) -> Array:
    """The mean up to each row, with weights that shrink by `1 - alpha` a row, as pandas's `ewm` has it."""
    results = values.astype(np.float64)
    new_weight = 1.0 if adjust else alpha
    old_weight = 1.0
    for i in range(len(results)):
        has_begun = i > 0 and results[i - 1] == results[i - 1]
        if np.isinf(results[i]) or (has_begun and results[i] != results[i]):
            raise UnsupportedError("`ewm` of values with gaps or infinities", "Fill them first.")
        if has_begun:
            old_weight *= 1 - alpha
            if results[i] != results[i - 1]:
                results[i] = (old_weight * results[i - 1] + new_weight * results[i]) / (old_weight + new_weight)
            old_weight = old_weight + new_weight if adjust else 1.0
    return results


def rolling(values: Array, statistic: Callable[..., Any], window: int, min_periods: int, *arguments: Any) -> Array:
    """A statistic of the `window` rows that end at each row, where at least `min_periods` of them are finite."""
    if not 0 <= min_periods <= window:
        raise ValueError("min_periods must be between 0 and window")
    numbers = values.astype(np.float64)
    numbers[np.isinf(numbers)] = np.nan
    results = np.full(len(numbers), np.nan)
    for i in range(len(numbers)):
        rows = present(numbers[max(i + 1 - window, 0) : i + 1])
        if len(rows) >= min_periods:
            results[i] = statistic(rows, *arguments)
    return results


def window_mean(rows: Array) -> Any:
    """The mean, which for equal values is exactly that value, as in pandas's `rolling`."""
    return rows[0] if len(rows) > 0 and rows.min() == rows.max() else mean(rows)


def window_variance(rows: Array, ddof: int) -> Any:
    """The variance, which for equal values is exactly zero, as in pandas's `rolling`."""
    return np.float64(0) if len(rows) > ddof and rows.min() == rows.max() else variance(rows, ddof)
