"""Finding elements and counting them, and converting between flat positions and coordinates."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    BOOL,
    FLOAT,
    INT,
    as_array,
    dtype_of,
    operand,
    takes_array,
)
from rollick.envs.translator.library.array_indexing import index_array
from rollick.envs.translator.library.array_layout import Shape, checked_shape, lane, size_of, whole
from rollick.envs.translator.library.array_primitives import element, new_array, set_element
from rollick.envs.translator.library.array_reductions import count_true
from rollick.envs.translator.library.array_ufuncs import mapped
from rollick.envs.translator.library.registry import replaces
from rollick.spaces.tree import Array


def coordinates(position: int, shape: Shape) -> Shape:
    """The index of the element at a position in C order."""
    if len(shape) <= 1:
        return (position,) * len(shape)
    return (*coordinates(position // shape[-1], shape[:-1]), position % shape[-1])


@takes_array(np.argwhere)
def _argwhere(a: Array) -> Array:
    out = new_array((int(count_true(a)), a.ndim), INT)
    found = 0
    for position in range(a.size):
        if element(a, position):
            for axis, coordinate in enumerate(coordinates(position, a.shape)):
                out[found, axis] = coordinate
            found += 1
    return out


@takes_array(np.nonzero)
def nonzero(a: Array) -> tuple[Array, ...]:
    if a.ndim == 0:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    if a.ndim == 1:
        return (_flatnonzero(a),)
    found = _argwhere(a)
    return tuple(lane(found, 0, axis) for axis in range(a.ndim))


@takes_array(np.flatnonzero)
def _flatnonzero(a: Array) -> Array:
    out = new_array((int(count_true(a)),), INT)
    found = 0
    for position in range(a.size):
        if element(a, position):
            set_element(out, found, position)
            found += 1
    return out


def sorts_before(first: Any, second: Any) -> bool:
    """NumPy's order for sorting, in which NaN comes last."""
    return bool(first < second or (second != second and first == first))


def insertion_point(ordered: Array, value: Any, side: str) -> int:
    """Where a number goes in a sorted vector: to the "left" or the "right" of those that equal it."""
    low = 0
    high = ordered.size
    while low < high:
        middle = (low + high) >> 1
        other = element(ordered, middle)
        if sorts_before(other, value) if side == "left" else not sorts_before(value, other):
            low = middle + 1
        else:
            high = middle
    return low


@takes_array(np.searchsorted)
def searchsorted(a: Array, v: Any, side: str = "left") -> Any:
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError("searchsorted needs a vector, and 'left' or 'right' as the side")
    return mapped(lambda value: insertion_point(a, dtype_of(value).type(value), side), INT, operand(v))


@replaces(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = as_array(bins)
    rises = True
    falls = True
    for position in range(1, edges.size):
        rises &= bool(edges[position - 1] <= edges[position])
        falls &= bool(edges[position - 1] >= edges[position])
    if rises:
        return searchsorted(edges, x, "left" if right else "right")
    if not falls:
        raise ValueError("bins must be monotonically increasing or decreasing")
    return edges.size - searchsorted(edges[::-1], x, "left" if right else "right")


def holds(a: Array, number: Any) -> bool:
    """Whether any element equals the number."""
    found = False
    for position in range(a.size):
        found |= bool(element(a, position) == number)
    return found


@takes_array(np.isin)
def _isin(a: Array, test_elements: Any, *, invert: bool = False) -> Array:
    return _found_in(a, as_array(test_elements), invert)


def _found_in(a: Array, candidates: Array, invert: bool) -> Array:
    return as_array(mapped(lambda number: holds(candidates, number) != invert, BOOL, a))


@replaces(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    bins = x if isinstance(x, np.ndarray) else index_array(as_array(x))
    if bins.dtype.kind == "f":
        raise TypeError("np.bincount takes only integers")
    if bins.ndim != 1 or minlength < 0 or np.any(bins < 0):
        raise ValueError("np.bincount takes a vector without negative elements, and no negative minlength")
    length = max(int(bins.max()) + 1 if bins.size > 0 else 0, whole(minlength))
    amounts = np.ones(bins.size, INT) if weights is None else as_array(weights, FLOAT)
    if amounts.shape != bins.shape:
        raise ValueError("The weights and list don't have the same length.")
    out = new_array((length,), amounts.dtype)
    for position in range(bins.size):
        out[int(element(bins, position))] += element(amounts, position)
    return out


@replaces(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    sizes = checked_shape(shape)
    positions = _integers(operand(indices))
    if np.any(positions < 0) or np.any(positions >= size_of(sizes)):
        raise ValueError("an index is out of bounds for an array of that shape")
    return tuple(positions // size_of(sizes[axis + 1 :]) % sizes[axis] for axis in range(len(sizes)))


@replaces(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    sizes = checked_shape(dims)
    if len(multi_index) != len(sizes):
        raise ValueError("multi_index must have one entry for each dimension")
    position = np.int64(0)
    for axis, size in enumerate(sizes):
        coordinate = _integers(operand(multi_index[axis]))
        if np.any(coordinate < 0) or np.any(coordinate >= size):
            raise ValueError("invalid entry in coordinates array")
        position = position * size + coordinate
    return position


def _integers(values: Any) -> Any:
    if dtype_of(values).kind == "f":
        raise TypeError("only int indices permitted")
    return np.int64(values)


@replaces(np.ndindex)
def _ndindex(*shape: Any) -> list[Shape]:
    sizes = checked_shape(shape[0] if len(shape) == 1 else shape)
    return [coordinates(position, sizes) for position in range(size_of(sizes))]


class _Enumeration:
    """What `np.ndenumerate` gives. Each element is read when the loop reaches it, and may have changed by then."""

    def __init__(self, a: Array) -> None:
        self.array = a

    def __len__(self) -> int:
        return self.array.size

    def __getitem__(self, position: int) -> tuple[Shape, Any]:
        if position >= self.array.size:
            raise IndexError("the enumeration has ended")
        return coordinates(position, self.array.shape), element(self.array, position)


@takes_array(np.ndenumerate)
def _ndenumerate(arr: Array) -> _Enumeration:
    return _Enumeration(arr)
