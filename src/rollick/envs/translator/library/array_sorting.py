"""Sorting, and what is built on it: distinct values, medians and percentiles."""

import math
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    INT,
    NUMBERS,
    DType,
    as_array,
    converted,
    float_dtype,
    operand,
    promotion_key,
    takes_array,
)
from rollick.envs.translator.library.array_indexing import assign, take
from rollick.envs.translator.library.array_layout import checked_axis, lane, section, size_of, without
from rollick.envs.translator.library.array_primitives import argsort_addresses, call_argsort, new_array, set_element
from rollick.envs.translator.library.array_reductions import mean, reduced
from rollick.envs.translator.library.array_searching import sorts_before
from rollick.envs.translator.library.array_shapes import vector
from rollick.envs.translator.library.registry import has_effects, replaces, unsupported
from rollick.envs.translator.refusals import LimitError
from rollick.spaces.tree import Array

_ARGSORT_ADDRESSES = argsort_addresses()
"""An array, so that no address becomes a part of the machine code, which is kept on the disk."""


def _order(values: Array) -> Array:
    """The positions of a vector's elements from the least to the greatest, by a stable merge sort."""
    size = values.size
    order = new_array((size,), INT)
    merged = new_array((size,), INT)
    for position in range(size):
        set_element(order, position, position)
    width = 1
    while width < size:
        for start in range(0, size, 2 * width):
            _merge(values, order, merged, start, min(start + width, size), min(start + 2 * width, size))
        order, merged = merged, order
        width *= 2
    return order


def _merge(values: Array, order: Array, merged: Array, start: int, middle: int, stop: int) -> None:
    left = start
    right = middle
    for position in range(start, stop):
        if left == middle or (right < stop and sorts_before(values[order[right]], values[order[left]])):
            set_element(merged, position, order[right])
            right += 1
        else:
            set_element(merged, position, order[left])
            left += 1


def _sorted(values: Array) -> Any:
    return take(values, _order(values))


@has_effects
def sort_in_place(a: Array, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
    """Do `a.sort()`. Every kind of sort puts the values in the same order."""
    along = checked_axis(axis, a.ndim)
    for position in range(size_of(without(a.shape, along))):
        values = lane(a, along, position)
        assign(values, _sorted(values))


@takes_array(np.sort)
def _sort(a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    if axis is None:
        return _sorted(vector(a))
    out = converted(a, a.dtype)
    sort_in_place(out, axis, kind, stable=stable)
    return out


@takes_array(np.argsort)
def argsort(a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    if axis is None:
        return argsort(vector(a), 0, kind, stable=stable)
    if kind not in (None, "quicksort", "stable", "mergesort"):
        unsupported("this kind of argsort", 'Pass kind="stable".')
    is_stable = stable or kind in ("stable", "mergesort")
    along = checked_axis(axis, a.ndim)
    out = new_array(a.shape, INT)
    for position in range(size_of(without(a.shape, along))):
        values = lane(a, along, position)
        assign(lane(out, along, position), _order(values) if is_stable else _numpy_order(values))
    return out


def _numpy_order(values: Array) -> Array:
    """The order of NumPy's default sort. That of equal values depends on the processor, so NumPy's own code runs."""
    order = np.arange(values.size)
    address = int(_ARGSORT_ADDRESSES[values.dtype.num])
    if address == 0 or call_argsort(address, converted(values, values.dtype), order) != 0:
        raise LimitError('compiled code could not run this NumPy\'s argsort. Pass kind="stable".')
    return order


@replaces(np.lexsort)
def _lexsort(keys: Any) -> Array:
    order = np.arange(len(keys[0]))
    for key in keys:
        order = _refined(order, as_array(key))
    return order


def _refined(order: Array, key: Array) -> Any:
    if key.ndim != 1:
        unsupported("np.lexsort of keys that aren't vectors", "Sort one row at a time.")
    if key.shape != order.shape:
        raise ValueError("all keys need to be the same shape")
    return take(order, _order(take(key, order)))


@takes_array(np.unique)
def _unique(ar: Array, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    values = vector(ar)
    order = _order(values)
    firsts = new_array(values.shape, INT)
    counts = new_array(values.shape, INT)
    inverse = new_array(ar.shape, INT)
    found = 0
    for position in range(values.size):
        source = int(order[position])
        if found == 0 or sorts_before(values[firsts[found - 1]], values[source]):
            firsts[found] = source
            found += 1
        counts[found - 1] += 1
        set_element(inverse, source, found - 1)
    results = (take(values, section(firsts, 0, 0, found)),)
    extras: tuple[Array, ...] = ()
    if return_index:
        extras += (section(firsts, 0, 0, found),)
    if return_inverse:
        extras += (inverse,)
    if return_counts:
        extras += (section(counts, 0, 0, found),)
    return results + extras if len(extras) > 0 else results[0]


@replaces(np.union1d)
def _union(ar1: Any, ar2: Any) -> Any:
    return _unique(np.concatenate((ar1, ar2), axis=None))


@takes_array(np.setdiff1d)
def _difference(ar1: Array, ar2: Any) -> Any:
    values = _unique(ar1)
    return values[np.isin(values, ar2, invert=True)]


@takes_array(np.intersect1d)
def _intersection(ar1: Array, ar2: Any) -> Any:
    values = _union(ar1, ar2)
    return values[np.isin(values, ar1) & np.isin(values, ar2)]


def _middle(values: Array, dtype: DType) -> Any:
    ordered = _sorted(values)
    if values.size == 0 or ordered[-1] != ordered[-1]:
        return dtype.type(np.nan)
    return mean(section(ordered, 0, (values.size - 1) // 2, 2 - values.size % 2))


@takes_array(np.median)
def _median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(_middle, float_dtype(a.dtype), a, axis, keepdims, float_dtype(a.dtype))


def _middle_number(values: Array, dtype: DType) -> Any:
    return _middle(values[values == values], dtype)


@takes_array(np.nanmedian)
def _median_of_numbers(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduced(_middle_number, float_dtype(a.dtype), a, axis, keepdims, float_dtype(a.dtype))


def _interpolated(values: Array, share: Any, dtype: DType) -> Any:
    ordered = _sorted(values)
    if ordered[-1] != ordered[-1]:
        return dtype.type(np.nan)
    place = (values.size - 1) * float(share)
    below = math.floor(place)
    low = ordered[below]
    high = ordered[min(below + 1, values.size - 1)]
    weight = place - below if type(share) in (int, float) else dtype.type(place - below)
    return dtype.type(high - (high - low) * (1 - weight) if weight >= 0.5 else low + (high - low) * weight)


@takes_array(np.quantile)
def _quantile(a: Array, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not isinstance(q, NUMBERS):
        return np.array([_quantile(a, share, axis, keepdims=keepdims) for share in as_array(q)])
    if not 0 <= q <= 1:
        raise ValueError("Quantiles must be in the range [0, 1], and percentiles in the range [0, 100]")
    if type(q) is int and a.dtype.kind != "f":
        return np.max(a, axis, keepdims=keepdims) if q == 1 else np.min(a, axis, keepdims=keepdims)
    dtype = np.result_type(float_dtype(a.dtype), promotion_key(q))
    return reduced(_interpolated, dtype, a, axis, keepdims, q, dtype)


@takes_array(np.percentile)
def _percentile(a: Array, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, operand(q) / 100, axis, keepdims=keepdims)
