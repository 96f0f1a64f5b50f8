"""Arrays of positions: grids of them, and reading and assigning through them."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import adaptable_zero, as_array, dtype_of, operand, takes_array
from rollick.envs.translator.library.array_indexing import index_array
from rollick.envs.translator.library.array_layout import checked_axis, with_size
from rollick.envs.translator.library.array_primitives import element, set_element
from rollick.envs.translator.library.array_shapes import atleast_1d, vector
from rollick.envs.translator.library.array_ufuncs import apart_from
from rollick.envs.translator.library.registry import has_effects, replaces, unsupported
from rollick.spaces.tree import Array


def _along(values: Array, axis: int, ndim: int) -> Array:
    """A vector as one axis of several, to be broadcast along the others."""
    return values.reshape(with_size((1,) * ndim, axis, values.size))


@replaces(np.ix_)
def _open_grid(*args: Any) -> tuple[Array, ...]:
    return tuple(_along(_positions(as_array(part)), axis, len(args)) for axis, part in enumerate(args))


def _positions(a: Array) -> Array:
    if a.ndim != 1:
        raise ValueError("Cross index must be 1 dimensional")
    return np.flatnonzero(a) if a.dtype.kind == "b" else index_array(a)


def _range_of(part: Any) -> Array:
    return np.arange(0 if part.start is None else part.start, part.stop, 1 if part.step is None else part.step)


@replaces(type(np.mgrid).__getitem__)
def _grid(self: Any, key: Any) -> Any:
    """`np.mgrid[key]` and `np.ogrid[key]`."""
    if isinstance(key, slice):
        return _range_of(key)
    ranges = tuple(_range_of(part) for part in key)
    for values in ranges:
        if values.dtype.kind == "f":
            unsupported("np.mgrid or np.ogrid of floats", "Use np.meshgrid.")
    return _open_grid(*ranges) if self.sparse else np.array(np.meshgrid(*ranges, indexing="ij"))


@replaces(type(np.r_).__getitem__)
def _joined(self: Any, key: Any) -> Array:
    """`np.r_[key]` and `np.c_[key]`."""
    given = key if isinstance(key, tuple) else (key,)
    parts = tuple(_range_of(part) if isinstance(part, slice) else operand(part) for part in given)
    return _joined_parts(parts, self.axis, adaptable_zero(parts))


def _joined_parts(parts: tuple[Any, ...], axis: int, zero: Any) -> Array:
    arrays = tuple(atleast_1d(as_array(part, dtype_of(zero))) for part in parts)
    return np.concatenate(arrays) if axis == 0 else np.column_stack(arrays)


def _index_along(a: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != a.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    along = checked_axis(axis, a.ndim)
    return tuple(indices if k == along else _along(np.arange(a.shape[k]), k, a.ndim) for k in range(a.ndim))


@replaces(np.take_along_axis)
def _take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Any:
    if axis is None:
        return _take_along_axis(vector(arr), indices, 0)
    return arr[_index_along(arr, indices, axis)]


@has_effects
@replaces(np.put_along_axis)
def _put_along_axis(arr: Array, indices: Array, values: Any, axis: int | None) -> None:
    if axis is None:
        unsupported("np.put_along_axis without an axis", "Use np.put.")
    arr[_index_along(arr, indices, axis)] = values


@has_effects
@replaces(np.putmask)
def _putmask(a: Array, mask: Any, values: Any) -> None:
    if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, a.dtype):
        raise TypeError("Cannot cast array data according to the rule 'safe'")
    chosen = apart_from(a, as_array(mask))
    source = apart_from(a, as_array(values, a.dtype))
    if chosen.size != a.size:
        raise ValueError("putmask: mask and data must be the same size")
    for position in range(a.size if source.size > 0 else 0):
        if element(chosen, position):
            set_element(a, position, element(source, position % source.size))


@replaces(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if np.ndim(condition) != 1:
        raise ValueError("condition must be a 1-d array")
    return np.take(a, np.flatnonzero(condition), axis)


@replaces(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return np.take(arr, np.flatnonzero(condition))


@replaces(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    numbers = as_array(a)
    if np.any(numbers < 0) or np.any(numbers >= len(choices)):
        raise ValueError("invalid entry in choice array")
    result = adaptable_zero(choices)
    for number, choice in enumerate(choices):
        result = np.where(numbers == number, choice, as_array(result))
    return result[()]


@replaces(np.tri)
def _tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Array:
    return np.tril(np.ones((N, N if M is None else M), dtype), k)


replaces(np.tril_indices)(lambda n, k=0, m=None: np.nonzero(_tri(n, m, k, bool)))
replaces(np.triu_indices)(lambda n, k=0, m=None: np.nonzero(~_tri(n, m, k - 1, bool)))
replaces(np.diag_indices)(lambda n, ndim=2: (np.arange(n),) * ndim)


@takes_array(np.unpackbits)
def _unpackbits(a: Array) -> Array:
    if a.dtype != np.uint8:
        raise TypeError("Expected an input array of unsigned byte data type")
    return vector(vector(a)[:, None] >> np.arange(7, -1, -1, dtype=np.uint8) & 1)
