"""Functions of each element that aren't ufuncs, and comparisons of whole arrays."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    BOOL,
    FLOAT,
    NUMBERS,
    adaptable_zero,
    as_array,
    dtype_of,
    is_foreign,
    operand,
    promotion_key,
    scalar_or_array,
)
from rollick.envs.translator.library.array_indexing import assign
from rollick.envs.translator.library.array_primitives import element
from rollick.envs.translator.library.array_searching import insertion_point, nonzero
from rollick.envs.translator.library.array_ufuncs import mapped, require_same_kind
from rollick.envs.translator.library.primitives import cast
from rollick.envs.translator.library.registry import replaces
from rollick.spaces.tree import Array


@replaces(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    if out is not None:
        return _written(as_array(clip(a, low, high)), out)
    if is_foreign(a) and hasattr(a, "clip"):
        return a.clip(low, high)
    # The clipped value counts with its full dtype even if it is a Python number. The bounds don't.
    values = dtype_of(a).type(a) if isinstance(a, NUMBERS) else as_array(a)
    if low is None and high is None:
        return np.positive(values)
    if low is None:
        return np.minimum(values, _bound(values, high))
    if high is None:
        return np.maximum(values, _bound(values, low))
    return _clipped(values, _bound(values, low), _bound(values, high))


def _written(result: Array, out: Array) -> Array:
    require_same_kind(result.dtype, out.dtype)
    assign(out, result)
    return out


def _bound(values: Any, bound: Any) -> Any:
    """A bound of `np.clip`. A Python int may lie outside the range of the values' dtype."""
    if type(bound) is int and values.dtype.kind in "iu" and values.dtype.itemsize < 8:
        limits = np.iinfo(values.dtype)
        return min(max(bound, limits.min), limits.max)
    return operand(bound)


def _clipped(values: Any, low: Any, high: Any) -> Any:
    dtype = np.result_type(values.dtype, promotion_key(low), promotion_key(high))
    if isinstance(values, NUMBERS) and isinstance(low, NUMBERS) and isinstance(high, NUMBERS):
        return _clip_number(values, low, high, dtype.type(0))
    return mapped(_clip_number, dtype, values, low, high, dtype.type(0))


def _clip_number(value: Any, low: Any, high: Any, zero: Any) -> Any:
    convert = zero.dtype.type
    return np.minimum(np.maximum(convert(value), convert(low)), convert(high))


@replaces(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if len(choices) == 0:
        return nonzero(as_array(condition))
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return _chosen(operand(condition), operand(choices[0]), operand(choices[1]))


def _chosen(condition: Any, first: Any, second: Any) -> Array:
    dtype = np.result_type(promotion_key(first), promotion_key(second))
    return as_array(mapped(_choose, dtype, condition, first, second, dtype.type(0)))


def _choose(condition: Any, first: Any, second: Any, zero: Any) -> Any:
    return cast(first, type(zero)) if condition else cast(second, type(zero))


@replaces(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or len(condlist) == 0:
        raise ValueError("list of cases must be same length as list of conditions, and not empty")
    result = _as_zero_is(default, adaptable_zero((default, adaptable_zero(choicelist))))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = where(condition, choice, result)
    return result


def _as_zero_is(value: Any, zero: Any) -> Array:
    return as_array(value, dtype_of(zero))


@replaces(np.round, np.around)
def rounded(a: Any, decimals: int = 0) -> Any:
    if is_foreign(a) and hasattr(a, "round"):
        return a.round(decimals)
    return _rounded(dtype_of(a).type(a) if isinstance(a, NUMBERS) else as_array(a), decimals)


def _rounded(values: Any, decimals: int) -> Any:
    dtype = values.dtype
    if dtype.kind in "iu" and decimals >= 0:
        return np.positive(values)
    if decimals == 0:
        return np.rint(values)
    scale = 10.0 ** abs(int(decimals))
    if decimals > 0:
        return np.rint(values * scale) / scale
    return (np.rint(values / scale) * scale).astype(dtype)


@replaces(np.fix)
def _fix(x: Any) -> Any:
    return np.trunc(x)


@replaces(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Any:
    if not copy and isinstance(x, np.ndarray):
        assign(x, _finite(x, nan, posinf, neginf))
        return scalar_or_array(x)
    return _finite(operand(x), nan, posinf, neginf)


def _finite(values: Any, nan: float, posinf: float | None, neginf: float | None) -> Any:
    dtype = dtype_of(values)
    if dtype.kind != "f":
        return mapped(dtype.type, dtype, values)
    high = np.finfo(dtype).max if posinf is None else posinf
    low = np.finfo(dtype).min if neginf is None else neginf
    return mapped(_finite_number, dtype, values, dtype.type(nan), dtype.type(low), dtype.type(high))


def _finite_number(value: Any, nan: Any, low: Any, high: Any) -> Any:
    if np.isinf(value):
        return high if value > 0 else low
    return nan if np.isnan(value) else type(nan)(value)


@replaces(np.isposinf)
def _is_positive_infinity(x: Any) -> Any:
    return np.equal(x, np.inf)


@replaces(np.isneginf)
def _is_negative_infinity(x: Any) -> Any:
    return np.equal(x, -np.inf)


@replaces(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    return mapped(_is_close_number, BOOL, operand(a), operand(b), operand(rtol), operand(atol), equal_nan)


def _is_close_number(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: bool) -> bool:
    target = b * 1.0
    if a == target or (equal_nan and a != a and b != b):
        return True
    return bool(abs(a - target) <= atol + rtol * abs(target) and np.isfinite(target))


@replaces(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> bool:
    return bool(np.all(_isclose(a, b, rtol, atol, equal_nan)))


@replaces(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if a1 is None or a2 is None:
        return a1 is None and a2 is None
    return _equal(as_array(a1), as_array(a2), equal_nan)


def _equal(first: Array, second: Array, equal_nan: bool) -> bool:
    if first.shape != second.shape:
        return False
    for position in range(first.size):
        a = element(first, position)
        b = element(second, position)
        if a != b and not (equal_nan and a != a and b != b):
            return False
    return True


@replaces(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: float | None = None, right: float | None = None) -> Any:
    knots = as_array(xp, FLOAT)
    heights = as_array(fp, FLOAT)
    if knots.ndim != 1 or knots.shape != heights.shape or knots.size == 0:
        raise ValueError("xp and fp must be vectors of one length, and not empty")
    below = float(heights[0] if left is None else left)
    above = float(heights[-1] if right is None else right)
    return mapped(lambda point: _interpolated(float(point), knots, heights, below, above), FLOAT, operand(x))


def _interpolated(x: float, knots: Array, heights: Array, below: float, above: float) -> float:
    if x != x and knots.size > 1:
        return x
    if x < knots[0]:
        return below
    if x > knots[-1]:
        return above
    k = insertion_point(knots, x, "right") - 1
    if k == knots.size - 1 or knots[k] == x:
        return float(heights[k])
    slope = (heights[k + 1] - heights[k]) / (knots[k + 1] - knots[k])
    height = slope * (x - knots[k]) + heights[k]
    if height != height:  # an infinite height at one end
        height = heights[k] if heights[k] == heights[k + 1] else slope * (x - knots[k + 1]) + heights[k + 1]
    return float(height)
