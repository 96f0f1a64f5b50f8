"""Sums, extremes, means and their like, of a whole array or along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    BOOL,
    INT,
    DType,
    as_array,
    dtype_of,
    float_dtype,
    takes_array,
)
from rollick.envs.translator.library.array_layout import (
    checked_axis,
    lane,
    section,
    size_of,
    stretched,
    wholes,
    with_size,
    without,
)
from rollick.envs.translator.library.array_primitives import element, new_array, set_element
from rollick.envs.translator.library.array_shapes import expand_dims, reshape, transpose, vector
from rollick.envs.translator.library.array_ufuncs import apart_from
from rollick.envs.translator.library.registry import has_effects, methods_of, replaces
from rollick.spaces.tree import Array

_COUNT = type(np.count_nonzero(np.zeros(1)))
"""The type of a count: `int` before NumPy 2.3."""


def reduced(function: Callable[..., Any], dtype: DType, a: Array, axis: Any, keepdims: bool, *arguments: Any) -> Any:
    """Apply `function(vector, *arguments)`, which gives a number of type `dtype`, along one axis, several or all."""
    if keepdims and a.ndim > 0:
        result = as_array(reduced(function, dtype, a, axis, False, *arguments))
        return expand_dims(result, tuple(range(a.ndim)) if axis is None else axis)
    if axis is None:
        return function(vector(a), *arguments)
    if isinstance(axis, tuple):
        return reduced(function, dtype, _merged_last(a, axis), -1, False, *arguments)
    if a.ndim == 0:  # NumPy takes a number for a vector here
        return reduced(function, dtype, vector(a), axis, False, *arguments)
    along = checked_axis(axis, a.ndim)
    if a.ndim == 1:
        return function(a, *arguments)
    out = new_array(without(a.shape, along), dtype)
    for position in range(out.size):
        set_element(out, position, function(lane(a, along, position), *arguments))
    return out


def _merged_last(a: Array, axis: tuple[int, ...]) -> Array:
    axes = tuple(checked_axis(k, a.ndim) for k in axis)
    kept = tuple(k for k in range(a.ndim) if k not in axes)
    moved = transpose(a, kept + axes)
    return reshape(moved, (*moved.shape[: len(kept)], size_of(moved.shape[len(kept) :])))


def _count(a: Array, axis: Any) -> int:
    """How many elements go into each result."""
    if axis is None:
        return a.size
    return size_of(tuple(a.shape[checked_axis(k, a.ndim)] for k in wholes(axis)))


def _sum_dtype(a: Array, dtype: Any) -> DType:
    if dtype is not None:
        chosen: DType = np.dtype(dtype)
        return chosen
    if a.dtype.kind == "f":
        return a.dtype
    return np.dtype(np.uint64) if a.dtype.kind == "u" else INT


def _fold(values: Array, ufunc: np.ufunc, result: Any) -> Any:
    for position in range(values.size):
        result = ufunc(result, dtype_of(result).type(element(values, position)))
    return result


def _float_sum(values: Array, dtype: DType, pairwise: bool) -> Any:
    """A sum that rounds as NumPy's does: eight running sums in blocks of up to 128 numbers, and halves above that."""
    size = values.size
    total = dtype.type(0)
    start = 0
    if pairwise and size > 128:
        half = size // 16 * 8
        total = _float_sum(section(values, 0, 0, half), dtype, pairwise)
        return total + _float_sum(section(values, 0, half, size - half), dtype, pairwise)
    if pairwise and size >= 8:
        start = size // 8 * 8
        sums = new_array((8,), dtype)
        for position in range(start):
            sums[position & 7] += dtype.type(element(values, position))
        total = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]))
    for position in range(start, size):
        total += dtype.type(element(values, position))
    return total


@takes_array(np.sum)
def total(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    kind = _sum_dtype(a, dtype)
    if kind.kind != "f":
        return reduced(_fold, kind, a, axis, keepdims, np.add, kind.type(0))
    # Along any axis but the innermost, NumPy adds one slice after the other.
    pairwise = axis is None or isinstance(axis, tuple) or a.ndim == 0
    pairwise = pairwise or size_of(a.shape[checked_axis(axis, a.ndim) + 1 :]) == 1
    return reduced(_float_sum, kind, a, axis, keepdims, kind, pairwise)


@takes_array(np.prod)
def product(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    kind = _sum_dtype(a, dtype)
    return reduced(_fold, kind, a, axis, keepdims, np.multiply, kind.type(1))


@takes_array(np.mean)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    kind = float_dtype(a.dtype) if dtype is None else np.dtype(dtype)
    return (total(a, axis, kind, keepdims=keepdims) / _count(a, axis)).astype(kind, copy=False)


@takes_array(np.var)
def variance(a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    deviations = a - mean(a, axis, dtype, keepdims=axis is not None)
    squares = total(as_array(deviations * deviations), axis, dtype, keepdims=keepdims)
    return (squares / max(_count(a, axis) - ddof, 0)).astype(squares.dtype, copy=False)


@takes_array(np.std)
def deviation(a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@takes_array(np.average)
def _average(a: Array, axis: int | None = None, weights: Any = None) -> Any:
    return mean(a, axis) if weights is None else _weighted_mean(a, axis, as_array(weights))


def _weighted_mean(a: Array, axis: int | None, weights: Array) -> Any:
    if axis is not None and weights.ndim == 1 and a.ndim > 1:
        along = checked_axis(axis, a.ndim)
        if weights.size != a.shape[along]:
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        weights = stretched(reshape(weights, with_size((1,) * a.ndim, along, weights.size)), a.shape)
    if weights.shape != a.shape:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    dtype = np.result_type(float_dtype(a.dtype), weights.dtype)
    scale = total(weights, axis, dtype)
    if np.any(scale == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return total(as_array(a, dtype) * as_array(weights, dtype), axis) / scale


def _fold_from_first(values: Array, ufunc: np.ufunc) -> Any:
    return _fold(section(values, 0, 1, values.size - 1), ufunc, element(values, 0))


def _extreme(ufunc: np.ufunc, a: Array, axis: Any, keepdims: bool, initial: Any) -> Any:
    if initial is None:
        if a.ndim > 0 and _count(a, axis) == 0:
            raise ValueError("zero-size array to a reduction operation which has no identity")
        return reduced(_fold_from_first, a.dtype, a, axis, keepdims, ufunc)
    return reduced(_fold, a.dtype, a, axis, keepdims, ufunc, a.dtype.type(initial))


@takes_array(np.max, np.amax)
def greatest(a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
    return _extreme(np.maximum, a, axis, keepdims, initial)


@takes_array(np.min, np.amin)
def least(a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
    return _extreme(np.minimum, a, axis, keepdims, initial)


@takes_array(np.nanmax)
def _greatest_number(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _extreme(np.fmax, a, axis, keepdims, None)


@takes_array(np.nanmin)
def _least_number(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _extreme(np.fmin, a, axis, keepdims, None)


@takes_array(np.nansum)
def _sum_of_numbers(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(np.where(a != a, a.dtype.type(0), a), axis, keepdims=keepdims)


@takes_array(np.nanmean)
def _mean_of_numbers(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    counts = total(as_array(a == a), axis, keepdims=keepdims)
    return (_sum_of_numbers(a, axis, keepdims=keepdims) / counts).astype(float_dtype(a.dtype))


@takes_array(np.nanvar)
def _variance_of_numbers(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    deviations = a - _mean_of_numbers(a, axis, keepdims=True)
    squares = total(np.where(a != a, 0, deviations * deviations), axis, keepdims=keepdims)
    return (squares / total(as_array(a == a), axis, keepdims=keepdims)).astype(float_dtype(a.dtype))


@takes_array(np.nanstd)
def _deviation_of_numbers(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sqrt(_variance_of_numbers(a, axis, keepdims=keepdims))


@takes_array(np.ptp)
def _range_of_values(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.subtract(greatest(a, axis, keepdims=keepdims), least(a, axis, keepdims=keepdims))


def _first_extreme(values: Array, beats: np.ufunc) -> Any:
    if values.size == 0:
        raise ValueError("attempt to get argmax or argmin of an empty sequence")
    best = 0
    for position in range(values.size):
        value = element(values, position)
        if value != value:
            return np.int64(position)
        if beats(value, element(values, best)):
            best = position
    return np.int64(best)


@takes_array(np.argmax)
def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return reduced(_first_extreme, INT, a, axis, keepdims, np.greater)


@takes_array(np.argmin)
def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return reduced(_first_extreme, INT, a, axis, keepdims, np.less)


def _without_gaps(a: Array, axis: int | None, filler: float) -> Array:
    if np.any(all_true(as_array(a != a), axis)):
        raise ValueError("All-NaN slice encountered")
    return np.where(a != a, filler, a) if a.dtype.kind == "f" else a


@takes_array(np.nanargmax)
def _argmax_of_numbers(a: Array, axis: int | None = None) -> Any:
    return argmax(_without_gaps(a, axis, -np.inf), axis)


@takes_array(np.nanargmin)
def _argmin_of_numbers(a: Array, axis: int | None = None) -> Any:
    return argmin(_without_gaps(a, axis, np.inf), axis)


@takes_array(np.any)
def any_true(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(_fold, BOOL, a, axis, keepdims, np.logical_or, np.False_)


@takes_array(np.all)
def all_true(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(_fold, BOOL, a, axis, keepdims, np.logical_and, np.True_)


def count_true(values: Array) -> Any:
    """The number of elements that aren't zero."""
    count = np.int64(0)
    for position in range(values.size):
        if element(values, position):
            count += 1
    return count


@takes_array(np.count_nonzero)
def _count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is None and not keepdims:
        return _COUNT(count_true(a))
    return reduced(count_true, INT, a, axis, keepdims)


def _accumulated(ufunc: np.ufunc, a: Array, axis: int | None, dtype: DType) -> Array:
    if axis is None:
        return _accumulated(ufunc, vector(a), 0, dtype)
    along = checked_axis(axis, a.ndim)
    out = a.astype(dtype)
    for position in range(size_of(without(a.shape, along))):
        values = lane(out, along, position)
        for k in range(1, values.size):
            set_element(values, k, ufunc(element(values, k - 1), element(values, k)))
    return out


@takes_array(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _accumulated(np.add, a, axis, _sum_dtype(a, dtype))


@takes_array(np.cumprod)
def cumprod(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _accumulated(np.multiply, a, axis, _sum_dtype(a, dtype))


def _ufunc_operand(ufunc: np.ufunc, a: Array) -> Array:
    """The array in the dtype in which the ufunc reduces it."""
    if ufunc is np.add or ufunc is np.multiply:
        return as_array(a, _sum_dtype(a, None))
    return as_array(a, ufunc.resolve_dtypes((a.dtype, a.dtype, None))[-1])


def _reduce_with(ufunc: np.ufunc, a: Array, axis: Any, keepdims: bool) -> Any:
    if ufunc is np.add:
        return total(a, axis, keepdims=keepdims)
    initial = None if ufunc.identity is None else np.int64(ufunc.identity).astype(a.dtype)
    return _extreme(ufunc, a, axis, keepdims, initial)


def _accumulate_with(ufunc: np.ufunc, a: Array, axis: int) -> Array:
    return _accumulated(ufunc, a, axis, a.dtype)


@methods_of(np.ufunc)
class _UfuncMethods:
    def reduce(self: Any, array: Any, axis: Any = 0, *, keepdims: bool = False) -> Any:
        return _reduce_with(self, _ufunc_operand(self, as_array(array)), axis, keepdims)

    def accumulate(self: Any, array: Any, axis: int = 0) -> Array:
        return _accumulate_with(self, _ufunc_operand(self, as_array(array)), axis)

    def outer(self: Any, a: Any, b: Any) -> Any:
        return _outer_with(self, as_array(a), as_array(b))

    @has_effects
    def at(self: Any, a: Array, indices: Any, b: Any) -> None:
        positions = reshape(np.arange(a.size), a.shape)[indices]
        _update_at(self, a, as_array(positions), apart_from(a, as_array(b)))


def _outer_with(ufunc: np.ufunc, a: Array, b: Array) -> Any:
    return ufunc(reshape(a, a.shape + (1,) * b.ndim), b)


def _update_at(ufunc: np.ufunc, a: Array, positions: Array, values: Array) -> None:
    spread = stretched(values, positions.shape)
    for k in range(positions.size):
        position = int(element(positions, k))
        set_element(a, position, ufunc(element(a, position), element(spread, k)))


@replaces(np.apply_along_axis)
def _apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any) -> Array:
    a = as_array(arr)
    along = checked_axis(axis, a.ndim)
    others = without(a.shape, along)
    if size_of(others) == 0:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results = [as_array(func1d(lane(a, along, position))) for position in range(size_of(others))]
    return _arranged(results, results[0], others, along)


def _arranged(results: list[Array], first: Array, others: tuple[int, ...], axis: int) -> Array:
    out = new_array(others + first.shape, first.dtype)
    rows = reshape(out, (len(results), *first.shape))
    for position, result in enumerate(results):
        rows[position] = result
    axes = tuple(range(out.ndim))
    return transpose(out, axes[:axis] + axes[len(others) :] + axes[axis : len(others)])
