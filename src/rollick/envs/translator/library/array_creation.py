"""New arrays of a given shape or range."""

import math
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    FLOAT,
    INT,
    NUMBERS,
    DType,
    array,
    as_array,
    converted,
    dtype_of,
    float_dtype,
    promotion_key,
    takes_array,
    zero_of,
)
from rollick.envs.translator.library.array_indexing import assign
from rollick.envs.translator.library.array_layout import (
    checked_shape,
    is_contiguous,
    require_c_order,
    whole,
    with_known_rank,
)
from rollick.envs.translator.library.array_primitives import new_array, set_element
from rollick.envs.translator.library.registry import replaces, unsupported
from rollick.spaces.tree import Array


@replaces(np.zeros, np.empty, np.ndarray)
def zeros(shape: Any, dtype: Any = None, order: str = "C") -> Array:
    require_c_order(order)
    return with_known_rank(new_array, checked_shape(shape), np.dtype(dtype))


@replaces(np.ones)
def ones(shape: Any, dtype: Any = None) -> Array:
    return full(shape, 1, np.dtype(dtype))


@replaces(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    if dtype is None:
        return _full_like_zero(shape, fill_value, zero_of(fill_value))
    out = zeros(shape, dtype)
    assign(out, fill_value)
    return out


def _full_like_zero(shape: Any, fill_value: Any, zero: Any) -> Array:
    return full(shape, fill_value, zero.dtype)


@takes_array(np.zeros_like, np.empty_like)
def zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return zeros(a.shape if shape is None else shape, a.dtype if dtype is None else dtype)


@takes_array(np.ones_like)
def _ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return _full_like(a, 1, dtype, shape=shape)


@takes_array(np.full_like)
def _full_like(a: Array, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    out = zeros_like(a, dtype, shape=shape)
    assign(out, fill_value)
    return out


@takes_array(np.copy)
def copy(a: Array, order: str = "C") -> Array:
    require_c_order(order)
    return converted(a, a.dtype)


@replaces(np.astype)
def astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    return converted(x, np.dtype(dtype)) if copy else as_array(x, np.dtype(dtype))


@takes_array(np.ascontiguousarray)
def _contiguous(a: Array, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None if is_contiguous(a) else True, ndmin=1)


@replaces(np.fromiter)
def _from_iterable(iter: Any, dtype: Any, count: int = -1) -> Array:
    items = list(iter)
    if len(items) < count:
        raise ValueError("iterator too short")
    return array(items if count < 0 else items[:count], dtype)


@replaces(np.arange)
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    if stop is None:
        return arange(0, start, step, dtype)
    if dtype is None:
        return arange(start, stop, step, np.result_type(INT, dtype_of(start), dtype_of(stop), dtype_of(step)))
    if np.dtype(dtype).kind == "b":
        unsupported("np.arange of bools", "Write the array out.")
    out = new_array((max(math.ceil((stop - start) / step), 0),), np.dtype(dtype))
    if out.size > 0:
        out[0] = start
    if out.size > 1:
        # NumPy steps by the difference of the first two elements, after both were rounded to the dtype.
        out[1] = start + step
        difference = np.subtract(out[1], out[0])
        for position in range(2, out.size):
            set_element(out, position, np.add(out[0], np.multiply(np.int64(position).astype(out.dtype), difference)))
    return out


@replaces(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Array:
    if not isinstance(start, NUMBERS) or not isinstance(stop, NUMBERS):
        unsupported("np.linspace between arrays", "Call it once for each pair of numbers.")
    exact = float_dtype(np.result_type(promotion_key(start), promotion_key(stop)))
    out = zeros(num, exact)
    step = (exact.type(stop) - exact.type(start)) / max(out.size - 1 if endpoint else out.size, 1)
    for position in range(out.size):
        set_element(out, position, position * step + exact.type(start))
    if endpoint and out.size > 1:
        out[-1] = stop
    return out if dtype is None else _rounded_down(out, np.dtype(dtype))


def _rounded_down(a: Array, dtype: DType) -> Array:
    return as_array(np.floor(a) if dtype.kind in "iu" else a, dtype)


@replaces(np.logspace)
def _logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10.0) -> Any:
    return np.power(base, _linspace(start, stop, num, endpoint))


@replaces(np.fromfunction)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = FLOAT) -> Any:
    grids = _indices(shape, dtype)
    return function(*tuple(grids[axis] for axis in range(len(shape))))


@replaces(np.eye)
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = FLOAT) -> Array:
    out = zeros((N, N if M is None else M), dtype)
    for row in range(max(-whole(k), 0), min(out.shape[0], out.shape[1] - whole(k))):
        out[row, row + k] = 1
    return out


@replaces(np.identity)
def _identity(n: int, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@replaces(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    if indexing == "xy" and len(xi) > 1:
        grids = _meshgrid(xi[1], xi[0], *xi[2:], indexing="ij")
        return (grids[1], grids[0], *grids[2:])
    shape = tuple(np.size(x) for x in xi)
    return tuple(full(shape, np.reshape(x, (-1,) + (1,) * (len(xi) - 1 - axis))) for axis, x in enumerate(xi))


@replaces(np.indices)
def _indices(dimensions: Any, dtype: Any = INT) -> Array:
    return array(_meshgrid(*tuple(arange(size) for size in dimensions), indexing="ij"), dtype)
