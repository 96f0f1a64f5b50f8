"""Views of an array with another shape or order of axes."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    as_array,
    shape_of,
    takes_array,
    with_leading_axes,
)
from rollick.envs.translator.library.array_layout import (
    Shape,
    checked_axis,
    checked_shape,
    is_contiguous,
    offset_of,
    size_of,
    stretched,
    whole,
    wholes,
    with_known_rank,
    with_size,
    without,
)
from rollick.envs.translator.library.array_primitives import element, new_array, set_element, view
from rollick.envs.translator.library.registry import replaces, unsupported
from rollick.spaces.tree import Array


@replaces(np.ndim)
def _ndim(a: Any) -> int:
    return len(shape_of(a))


@replaces(np.size)
def _size(a: Any, axis: int | None = None) -> int:
    return size_of(shape_of(a)) if axis is None else shape_of(a)[axis]


@replaces(np.isscalar)
def _is_scalar(element: Any) -> bool:
    return isinstance(element, (int, float, str, bytes, np.generic))


def _is_fortran(order: str) -> bool:
    if order not in ("C", "F"):
        unsupported("an order that depends on the array's memory", "Use the order 'C' or 'F'.")
    return order == "F"


def flatten(a: Array, order: str = "C") -> Array:
    """A copy of the elements, as a vector."""
    if _is_fortran(order):
        return flatten(transpose(a))
    out = new_array((a.size,), a.dtype)
    for position in range(a.size):
        set_element(out, position, element(a, position))
    return out


@takes_array(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    if _is_fortran(order):
        return ravel(transpose(a))
    return view(a, 0, (a.size,), (a.itemsize,)) if is_contiguous(a) else flatten(a)


def vector(a: Array) -> Array:
    """The elements in C order, to be read only. It takes less code than `ravel` for what is a vector already."""
    return a if a.ndim == 1 else ravel(a)


@takes_array(np.reshape)
def reshape(a: Array, shape: Any, order: str = "C") -> Array:
    if _is_fortran(order):
        return transpose(reshape(transpose(a), wholes(shape)[::-1]))
    return with_known_rank(_reshaped, wholes(shape), a)


def _reshaped(shape: Shape, a: Array) -> Array:
    sizes = _completed(shape, a.size)
    steps = tuple(size_of(sizes[axis + 1 :]) for axis in range(len(sizes)))
    if a.ndim == 1:
        return view(a, 0, sizes, tuple(step * a.strides[0] for step in steps))
    if not is_contiguous(a) and _can_view(a, (a.size, *steps)):
        return view(a, 0, sizes, tuple(offset_of(a.shape, a.strides, step) for step in steps))
    return view(ravel(a), 0, sizes, tuple(step * a.itemsize for step in steps))


def _completed(shape: Shape, size: int) -> Shape:
    """The shape with the size that is left in place of a negative one."""
    known = 1
    unknown = 0
    for length in shape:
        if length < 0:
            unknown += 1
        else:
            known *= length
    if unknown > 1:
        raise ValueError("can only specify one unknown dimension")
    if (known == 0 or size % known != 0) if unknown else known != size:
        raise ValueError("cannot reshape an array into a shape with another number of elements")
    return tuple(size // known if length < 0 else length for length in shape)


def _can_view(a: Array, steps: Shape) -> bool:
    """Whether each jump in the array's memory comes after a number of elements at which a new axis starts."""
    inner = 1
    expected = 0
    for size, stride in zip(a.shape[::-1], a.strides[::-1], strict=True):
        if size != 1:
            if inner > 1 and stride != expected and inner not in steps:
                return False
            inner *= size
            expected = stride * size
    return True


@takes_array(np.transpose)
def transpose(a: Array, axes: Any = None) -> Array:
    if axes is None:
        return view(a, 0, a.shape[::-1], a.strides[::-1])
    order = tuple(checked_axis(axis, a.ndim) for axis in axes)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    for axis in range(a.ndim):
        if axis not in order:
            raise ValueError("repeated axis in transpose")
    return view(a, 0, tuple(a.shape[axis] for axis in order), tuple(a.strides[axis] for axis in order))


@takes_array(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    first = checked_axis(axis1, a.ndim)
    second = checked_axis(axis2, a.ndim)
    return transpose(a, tuple(first + second - k if k in (first, second) else k for k in range(a.ndim)))


@takes_array(np.moveaxis)
def moveaxis(a: Array, source: int, destination: int) -> Array:
    axis = checked_axis(source, a.ndim)
    place = checked_axis(destination, a.ndim)
    others = without(tuple(range(a.ndim)), axis)
    return transpose(a, (*others[:place], axis, *others[place:]))


@takes_array(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    if isinstance(axis, tuple):
        ndim = a.ndim + len(axis)
        places = tuple(checked_axis(k, ndim) for k in axis)
        for k in tuple(range(ndim)):
            if k in places:
                a = expand_dims(a, k)
        return a
    place = checked_axis(axis, a.ndim + 1)
    return view(a, 0, (*a.shape[:place], 1, *a.shape[place:]), (*a.strides[:place], 0, *a.strides[place:]))


@takes_array(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    if axis is None:
        return _squeezed(a, a.ndim)
    axes = tuple(checked_axis(k, a.ndim) for k in wholes(axis))
    for k in tuple(range(a.ndim))[::-1]:
        if k in axes:
            if a.shape[k] != 1:
                raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
            a = view(a, 0, without(a.shape, k), without(a.strides, k))
    return a


def _squeezed(a: Array, count: int) -> Array:
    """The array without those of its first `count` axes that have size 1. Its rank is known only at run time."""
    if count == 0:
        return a
    if a.shape[count - 1] == 1:
        return _squeezed(squeeze(a, count - 1), count - 1)
    return _squeezed(a, count - 1)


@replaces(np.atleast_1d)
def atleast_1d(a: Any) -> Array:
    return with_leading_axes(as_array(a), 1)


@replaces(np.atleast_2d)
def atleast_2d(a: Any) -> Array:
    return with_leading_axes(as_array(a), 2)


@takes_array(np.atleast_3d)
def atleast_3d(a: Array) -> Array:
    return a if a.ndim >= 3 else expand_dims(with_leading_axes(a, 2), 2)


@takes_array(np.broadcast_to)
def _broadcast_to(a: Array, shape: Any) -> Array:
    return stretched(a, checked_shape(shape))


@replaces(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    shape = np.broadcast_shapes(*tuple(shape_of(a) for a in args))
    return tuple(stretched(as_array(a), shape) for a in args)


@takes_array(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    for k in tuple(range(m.ndim)) if axis is None else wholes(axis):
        along = checked_axis(k, m.ndim)
        last = max(m.shape[along] - 1, 0) * m.strides[along]
        m = view(m, last, m.shape, with_size(m.strides, along, -m.strides[along]))
    return m


@takes_array(np.flipud)
def _flip_rows(m: Array) -> Array:
    return flip(m, 0)


@takes_array(np.fliplr)
def _flip_columns(m: Array) -> Array:
    return flip(m, 1)


@takes_array(np.rot90)
def _rot90(m: Array, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    if checked_axis(axes[0], m.ndim) == checked_axis(axes[1], m.ndim):
        raise ValueError("Axes must be different.")
    turned = view(m, 0, m.shape, m.strides)
    for _ in range(whole(k) % 4):
        turned = swapaxes(flip(turned, axes[1]), axes[0], axes[1])
    return turned


@takes_array(np.diagonal)
def diagonal(a: Array, offset: int = 0) -> Array:
    if a.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    row = max(-whole(offset), 0)
    column = max(whole(offset), 0)
    length = max(min(a.shape[0] - row, a.shape[1] - column), 0)
    start = row * a.strides[0] + column * a.strides[1] if length > 0 else 0
    return view(a, start, (*a.shape[2:], length), (*a.strides[2:], a.strides[0] + a.strides[1]))


@takes_array(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    size = v.size + abs(whole(k))
    out = new_array((size, size), v.dtype)
    diagonal(out, k)[...] = v
    return out


@takes_array(np.triu)
def _upper_triangle(m: Array, k: int = 0) -> Array:
    return np.where(_diagonal_numbers(m) >= k, m, m.dtype.type(0))


@takes_array(np.tril)
def _lower_triangle(m: Array, k: int = 0) -> Array:
    return np.where(_diagonal_numbers(m) <= k, m, m.dtype.type(0))


def _diagonal_numbers(m: Array) -> Array:
    rows = m.shape[-2] if m.ndim > 1 else m.shape[-1]
    return np.arange(m.shape[-1]) - expand_dims(np.arange(rows), 1)


@takes_array(np.lib.stride_tricks.sliding_window_view)
def _windows(x: Array, window_shape: Any, axis: Any = None) -> Array:
    lengths = checked_shape(window_shape)
    axes = tuple(range(x.ndim)) if axis is None else tuple(checked_axis(k, x.ndim) for k in wholes(axis))
    if len(axes) != len(lengths):
        raise ValueError("window_shape needs one size for each axis")
    shape = x.shape
    for along, length in zip(axes, lengths, strict=True):
        if length > shape[along]:
            raise ValueError("window shape cannot be larger than input array shape")
        shape = with_size(shape, along, shape[along] - length + 1)
    return view(x, 0, shape + lengths, x.strides + tuple(x.strides[along] for along in axes))
