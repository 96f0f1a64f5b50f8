"""New arrays made of the parts of others: joining, splitting, repeating, rolling and padding."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    BOOL,
    INT,
    DType,
    array,
    as_array,
    common_zero,
    takes_array,
    with_leading_axes,
)
from rollick.envs.translator.library.array_indexing import assign, index_array, take
from rollick.envs.translator.library.array_layout import (
    checked_axis,
    checked_position,
    checked_shape,
    section,
    stretched,
    whole,
    wholes,
    with_size,
    without,
)
from rollick.envs.translator.library.array_primitives import element, new_array, set_element, view
from rollick.envs.translator.library.array_shapes import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    expand_dims,
    flatten,
    moveaxis,
    reshape,
    transpose,
    vector,
)
from rollick.envs.translator.library.array_ufuncs import require_same_kind
from rollick.envs.translator.library.registry import replaces, unsupported
from rollick.spaces.tree import Array


@replaces(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, out: Array | None = None, *, dtype: Any = None) -> Array:
    if axis is None:
        return concatenate(tuple(vector(as_array(part)) for part in arrays), 0, out, dtype=dtype)
    if out is not None:
        return _store(concatenate(arrays, axis, dtype=out.dtype), out)
    parts = tuple(as_array(part) for part in arrays)
    if len(parts) == 0:
        raise ValueError("need at least one array to concatenate")
    return _join(parts, parts[0], axis, common_zero(parts) if dtype is None else np.dtype(dtype).type(0))


def _store(result: Array, out: Array) -> Array:
    if result.shape != out.shape:
        raise ValueError("Output array is the wrong shape")
    assign(out, result)
    return out


def _join(parts: tuple[Array, ...], first: Array, axis: int, zero: Any) -> Array:
    if first.ndim == 0:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    along = checked_axis(axis, first.ndim)
    length = 0
    for part in parts:
        length += _length(part, first, along, zero.dtype)
    out = new_array(with_size(first.shape, along, length), zero.dtype)
    start = 0
    for part in parts:
        start = _place(out, along, start, part)
    return out


def _length(part: Array, first: Array, axis: int, dtype: DType) -> int:
    if part.ndim != first.ndim:
        raise ValueError("all the input arrays must have same number of dimensions")
    if without(part.shape, axis) != without(first.shape, axis):
        raise ValueError("all the input array dimensions except for the concatenation axis must match exactly")
    require_same_kind(part.dtype, dtype)
    return int(part.shape[axis])


def _place(out: Array, axis: int, start: int, part: Array) -> int:
    """Copy a part into the result, and return where the next one starts."""
    if part.ndim != out.ndim:
        return start  # `_length` has raised an error already
    target = section(out, axis, start, part.shape[axis])
    for position in range(part.size):
        set_element(target, position, element(part, position))
    return start + int(part.shape[axis])


@replaces(np.stack)
def stack(arrays: Any, axis: int = 0, out: Array | None = None, *, dtype: Any = None) -> Array:
    return concatenate(tuple(expand_dims(as_array(part), axis) for part in arrays), axis, out, dtype=dtype)


@replaces(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Array:
    parts = tuple(atleast_1d(part) for part in tup)
    if len(parts) > 0 and parts[0].ndim > 1:
        return concatenate(parts, 1, dtype=dtype)
    return concatenate(parts, 0, dtype=dtype)


@replaces(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Array:
    return concatenate(tuple(atleast_2d(part) for part in tup), 0, dtype=dtype)


@replaces(np.dstack)
def _dstack(tup: Any) -> Array:
    return concatenate(tuple(atleast_3d(as_array(part)) for part in tup), 2)


@replaces(np.column_stack)
def _column_stack(tup: Any) -> Array:
    return concatenate(tuple(_as_columns(as_array(part)) for part in tup), 1)


def _as_columns(a: Array) -> Array:
    return a if a.ndim >= 2 else transpose(with_leading_axes(a, 2))


@replaces(np.block)
def _block(arrays: Any) -> Array:
    if isinstance(arrays[0], (tuple, list)):
        return concatenate(tuple(_block_row(row, 2) for row in arrays), -2)
    return _block_row(arrays, 1)


def _block_row(parts: Any, ndim: int) -> Array:
    for part in parts:
        if isinstance(part, (tuple, list)):
            unsupported("np.block of more than two levels", "Use np.concatenate.")
    return concatenate(tuple(with_leading_axes(as_array(part), ndim) for part in parts), -1)


@replaces(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Array:
    return concatenate((arr, values), axis)


@takes_array(np.array_split)
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    along = checked_axis(axis, ary.ndim)
    size = ary.shape[along]
    if isinstance(indices_or_sections, (int, np.integer)):
        count = whole(indices_or_sections)
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        stops = [k * (size // count) + min(k, size % count) for k in range(1, count)]
    else:
        stops = [whole(stop) for stop in indices_or_sections]
    stops.append(size)
    parts = []
    start = 0
    for stop in stops:
        end = max(stop + size, 0) if stop < 0 else min(stop, size)
        parts.append(section(ary, along, start, max(end - start, 0)))
        start = end
    return parts


@takes_array(np.split)
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if isinstance(indices_or_sections, (int, np.integer)) and ary.shape[axis] % whole(indices_or_sections):
        raise ValueError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


@takes_array(np.hsplit)
def _hsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    return _split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


@takes_array(np.vsplit)
def _vsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    if ary.ndim < 2:
        raise ValueError("vsplit only works on arrays of 2 or more dimensions")
    return _split(ary, indices_or_sections)


@takes_array(np.resize)
def _resize(a: Array, new_shape: Any) -> Array:
    out = np.zeros(new_shape, a.dtype)
    for position in range(out.size if a.size > 0 else 0):
        set_element(out, position, element(a, position % a.size))
    return out


@takes_array(np.delete)
def _delete(arr: Array, obj: Any, axis: int | None = None) -> Any:
    size = arr.size if axis is None else arr.shape[checked_axis(axis, arr.ndim)]
    deleted = new_array((size,), BOOL)
    deleted[obj if isinstance(obj, slice) else index_array(as_array(obj))] = True
    return take(arr, np.flatnonzero(~deleted), axis)


@takes_array(np.insert)
def _insert(arr: Array, obj: Any, values: Any, axis: int | None = None) -> Array:
    if axis is None:
        return _insert(vector(arr), obj, values, 0)
    if not isinstance(obj, (int, np.integer)):
        unsupported("np.insert at several positions", "Insert at one position at a time.")
    along = checked_axis(axis, arr.ndim)
    size = arr.shape[along]
    place = size if obj == size else checked_position(obj, size)
    added = moveaxis(array(values, arr.dtype, ndmin=arr.ndim), 0, along)
    block = stretched(added, with_size(arr.shape, along, added.shape[along]))
    return concatenate((section(arr, along, 0, place), block, section(arr, along, place, size - place)), along)


@takes_array(np.tile)
def _tile(A: Array, reps: Any) -> Array:
    counts = checked_shape(reps)
    a = with_leading_axes(A, len(counts))
    counts = (1,) * (a.ndim - len(counts)) + counts
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    for count, size, stride in zip(counts, a.shape, a.strides, strict=True):
        shape += (count, size)
        strides += (0, stride)
    tiled = tuple(count * size for count, size in zip(counts, a.shape, strict=True))
    return reshape(flatten(view(a, 0, shape, strides)), tiled)


@takes_array(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Any:
    size = a.size if axis is None else a.shape[checked_axis(axis, a.ndim)]
    counts = stretched(as_array(repeats, INT), (size,))
    total = 0
    for source in range(size):
        if counts[source] < 0:
            raise ValueError("repeats may not contain negative values.")
        total += int(counts[source])
    sources = new_array((total,), INT)
    position = 0
    for source in range(size):
        for _ in range(counts[source]):
            set_element(sources, position, source)
            position += 1
    return take(a, sources, axis)


@takes_array(np.roll)
def _roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return _roll(a, shift, 0) if a.ndim == 1 else reshape(_roll(vector(a), shift), a.shape)
    shifts = wholes(shift)
    axes = wholes(axis)
    if len(shifts) != len(axes) and len(shifts) != 1 and len(axes) != 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences of one length")
    for k in tuple(range(max(len(shifts), len(axes)))):
        a = _rolled(a, shifts[k % len(shifts)], checked_axis(axes[k % len(axes)], a.ndim))
    return a


def _rolled(a: Array, shift: int, axis: int) -> Array:
    size = a.shape[axis]
    moved = shift % max(size, 1)
    out = new_array(a.shape, a.dtype)
    _place(out, axis, moved, section(a, axis, 0, size - moved))
    _place(out, axis, 0, section(a, axis, size - moved, moved))
    return out


@takes_array(np.pad)
def _pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        unsupported("this mode of np.pad", "Use 'constant', 'edge', 'wrap', 'reflect' or 'symmetric'.")
    widths = stretched(as_array(pad_width), (array.ndim, 2))
    values = stretched(as_array(constant_values), (array.ndim, 2))
    for axis in tuple(range(array.ndim)):
        before, after = checked_shape((widths[axis, 0], widths[axis, 1]))
        size = array.shape[axis]
        if mode == "constant":
            out = new_array(with_size(array.shape, axis, before + size + after), array.dtype)
            assign(section(out, axis, 0, before), values[axis, 0])
            assign(section(out, axis, _place(out, axis, before, array), after), values[axis, 1])
            array = out
        else:
            if size == 0 and before + after > 0:
                raise ValueError("can't extend an empty axis using modes other than 'constant'")
            sources = [_padding_source(position, size, mode) for position in range(-before, size + after)]
            array = take(array, as_array(sources, INT), axis)
    return array


def _padding_source(position: int, size: int, mode: str) -> int:
    """Which element is repeated at a position that may lie outside the array."""
    if mode == "edge":
        return min(max(position, 0), size - 1)
    if mode == "wrap":
        return position % size
    if mode == "symmetric":
        return min(position % (2 * size), (-1 - position) % (2 * size))
    period = max(2 * size - 2, 1)
    return min(position % period, -position % period)


@takes_array(np.diff)
def _diff(a: Array, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if n < 0:
        raise ValueError("order must be non-negative")
    along = checked_axis(axis, a.ndim)
    if prepend is not None and n > 0:
        return _diff(concatenate((_border(as_array(prepend), a, along), a), along), n, along, None, append)
    if append is not None and n > 0:
        return _diff(concatenate((a, _border(as_array(append), a, along)), along), n, along)
    for _ in range(n):
        length = max(a.shape[along] - 1, 0)
        later = section(a, along, 1, length)
        earlier = section(a, along, 0, length)
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


def _border(values: Array, a: Array, axis: int) -> Array:
    return stretched(values, with_size(a.shape, axis, 1)) if values.ndim == 0 else values


@takes_array(np.ediff1d)
def _ediff1d(ary: Array) -> Any:
    values = vector(ary)
    return values[1:] - values[:-1]
