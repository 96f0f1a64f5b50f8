"""Arithmetic on shapes, strides and axes, and the views that the other array code loops over."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_primitives import element, view
from rollick.envs.translator.library.primitives import is_static
from rollick.envs.translator.library.registry import replaces, unsupported
from rollick.envs.translator.refusals import LimitError
from rollick.spaces.tree import Array

Shape = tuple[int, ...]


def whole(number: Any) -> int:
    """A size, axis or position as a Python int."""
    if isinstance(number, (int, np.integer)):
        return int(number)
    if isinstance(number, np.ndarray) and number.ndim == 0:
        return whole(element(number, 0))
    raise TypeError("a size, an axis or a position must be an integer")


def wholes(numbers: Any) -> Shape:
    """One whole number or several, as a tuple of Python ints."""
    if isinstance(numbers, (tuple, list, range)) or (isinstance(numbers, np.ndarray) and numbers.ndim == 1):
        return tuple(whole(number) for number in numbers)
    return (whole(numbers),)


def checked_shape(sizes: Any) -> Shape:
    """The shape that a user's `shape` argument stands for."""
    shape = wholes(sizes)
    for size in shape:
        if size < 0:
            raise ValueError("negative dimensions are not allowed")
    return shape


def with_known_rank(function: Callable[..., Array], shape: Shape, *arguments: Any) -> Array:
    """`function(shape, *arguments)`. A shape from a list or an array takes a branch for each likely length."""
    if is_static(shape):
        return function(shape, *arguments)
    for rank in (1, 2, 3):
        if len(shape) == rank:
            return function(tuple(shape[axis] for axis in range(rank)), *arguments)
    raise LimitError("a shape that is kept in a list or an array must have 1 to 3 axes. Keep it in a tuple.")


def require_c_order(order: str | None) -> None:
    """Refuse an `order` that compiled code, whose new arrays are all in C order, can't follow."""
    if order not in (None, "C", "K"):
        unsupported("an array in Fortran order", "Leave out the argument order.")


def checked_axis(axis: Any, ndim: int) -> int:
    """An axis counted from the front."""
    if isinstance(axis, (tuple, list)):
        unsupported("several axes in this NumPy function", "Call it for one axis at a time.")
    if axis < -ndim or axis >= ndim:
        raise np.exceptions.AxisError("the axis is out of bounds for the array")
    return whole(axis) % ndim


def checked_position(position: Any, size: int) -> int:
    """A position along an axis, counted from the front."""
    index = int(position)
    if index < -size or index >= size:
        raise IndexError("an index is out of bounds for its axis")
    return index + size if index < 0 else index


def size_of(shape: Shape) -> int:
    """The number of elements in an array of this shape."""
    count = 1
    for size in shape:
        count *= size
    return count


def without(sizes: Shape, axis: int) -> Shape:
    """A shape, or strides, less one axis."""
    return sizes[:axis] + sizes[axis + 1 :]


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """The shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def offset_of(shape: Shape, strides: Shape, position: int) -> int:
    """The distance in bytes from the first element to the one at a position in C order."""
    if len(shape) == 0:
        return 0
    if len(shape) == 1:
        return position * strides[0]
    return position % shape[-1] * strides[-1] + offset_of(shape[:-1], strides[:-1], position // shape[-1])


def is_contiguous(a: Array) -> bool:
    """Whether the elements follow each other in memory, in C order."""
    expected = a.itemsize
    contiguous = True
    for size, stride in zip(a.shape[::-1], a.strides[::-1], strict=True):
        contiguous &= size == 1 or stride == expected
        expected *= size
    return contiguous or a.size == 0


def lane(a: Array, axis: int, position: int) -> Array:
    """The vector along `axis` at a position in the C order of the other axes."""
    offset = offset_of(without(a.shape, axis), without(a.strides, axis), position)
    return view(a, offset, (a.shape[axis],), (a.strides[axis],))


def section(a: Array, axis: int, start: int, length: int) -> Array:
    """The view of `length` positions along `axis`, from `start` on. Nothing checks that they exist."""
    return view(a, start * a.strides[axis], with_size(a.shape, axis, length), a.strides)


def common_shape(first: Shape, second: Shape) -> Shape:
    """The shape that two shapes broadcast to."""
    if len(first) < len(second):
        return common_shape(second, first)
    extra = len(first) - len(second)
    return first[:extra] + tuple(_common_size(m, n) for m, n in zip(first[extra:], second, strict=True))


def _common_size(first: int, second: int) -> int:
    if first == 1:
        return second
    if second != 1 and second != first:
        raise ValueError("operands could not be broadcast together")
    return first


@replaces(np.broadcast_shapes)
def broadcast_shapes(*shapes: Any) -> Shape:
    common: Shape = ()
    for shape in shapes:
        common = common_shape(common, checked_shape(shape))
    return common


def stretched(a: Array, shape: Shape) -> Array:
    """A view of the array broadcast to `shape`."""
    extra = len(shape) - a.ndim
    if extra < 0:
        raise ValueError("could not broadcast an array to a shape with fewer axes")
    strides = tuple(_stretched_stride(a.shape[k], a.strides[k], shape[extra + k]) for k in range(a.ndim))
    return view(a, 0, shape, (0,) * extra + strides)


def _stretched_stride(size: int, stride: int, wanted: int) -> int:
    if size == wanted:
        return stride
    if size != 1:
        raise ValueError("could not broadcast an array to the shape that is needed")
    return 0
