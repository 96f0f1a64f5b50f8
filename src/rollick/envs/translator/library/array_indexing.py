"""Reading and assigning parts of arrays: slices, masks and arrays of positions."""

from typing import Any, NoReturn

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    INT,
    NUMBERS,
    ONE_ELEMENT_IS_A_NUMBER,
    SEQUENCES,
    as_array,
    dtype_of,
    is_foreign,
    promotion_key,
    takes_array,
)
from rollick.envs.translator.library.array_layout import (
    Shape,
    checked_axis,
    checked_position,
    offset_of,
    size_of,
    stretched,
)
from rollick.envs.translator.library.array_primitives import element, new_array, set_element, view
from rollick.envs.translator.library.array_ufuncs import apart_from
from rollick.envs.translator.library.primitives import is_static
from rollick.envs.translator.library.registry import has_effects, methods_of, replaces, unsupported
from rollick.envs.translator.refusals import LimitError
from rollick.spaces.tree import Array


def _is_position(part: Any) -> bool:
    return isinstance(part, (int, np.integer)) and not isinstance(part, bool)


def _part(part: Any) -> Any:
    """One part of an index as None, Ellipsis, a slice, an int, or an array of bools or integers."""
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if _is_position(part):
        return int(part)
    if isinstance(part, np.ndarray):
        if part.dtype.kind == "f":
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        return part
    if isinstance(part, (bool, np.bool_, SEQUENCES)) or is_foreign(part):
        return index_array(as_array(part))
    raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")


def index_array(a: Array) -> Array:
    """An array that was made from a list of positions. That of an empty list has floats, which NumPy lets pass."""
    if a.dtype.kind != "f":
        return a
    if a.size > 0:
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return new_array(a.shape, INT)


def _axes_used(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, np.ndarray) and part.dtype.kind == "b":
        return part.ndim
    return 1


def _locate(a: Array, *parts: Any) -> tuple[Array, Array | None, int]:
    """Where an index leads.

    Returns:
        The view that all parts but the arrays select. Then, if there are arrays, how many bytes each combination of
        their elements moves that view, and before which of its axes theirs go.
    """
    spare = a.ndim
    for part in parts:
        spare -= _axes_used(part)
    if spare < 0:
        raise IndexError("too many indices for array")
    offset = 0
    shape: Shape = ()
    strides: Shape = ()
    axis = 0
    moves = None
    place = None
    interrupted = False
    for part in parts:
        if part is None or part is Ellipsis or isinstance(part, slice):
            interrupted = place is not None
        elif place is None:
            place = len(shape)
        elif interrupted:
            place = 0
        if part is None:
            shape += (1,)
            strides += (0,)
        elif part is Ellipsis:
            shape += a.shape[axis : axis + spare]
            strides += a.strides[axis : axis + spare]
            axis += spare
        elif isinstance(part, slice):
            start, length, step = _slice_extent(part, a.shape[axis])
            offset += start * a.strides[axis]
            shape += (length,)
            strides += (step * a.strides[axis],)
        elif isinstance(part, np.ndarray):
            stop = axis + _axes_used(part)
            own = _moves(part, a.shape[axis:stop], a.strides[axis:stop])
            moves = own if moves is None else _combined(moves, own)
        else:
            offset += checked_position(part, a.shape[axis]) * a.strides[axis]
        axis += _axes_used(part)
    if axis > a.ndim:
        raise IndexError("an index can only have a single ellipsis")
    return view(a, offset, shape + a.shape[axis:], strides + a.strides[axis:]), moves, place or 0


def _slice_extent(part: slice, size: int) -> tuple[int, int, int]:
    start, stop, step = part.indices(size)
    if part.step is None:
        return start, max(stop - start, 0), 1
    length = max(-((start - stop) // step), 0)
    return max(start, 0), length, step


def _moves(index: Array, shape: Shape, strides: Shape) -> Array:
    """The distance in bytes to each element that a mask, or an array of positions, selects."""
    if index.dtype.kind != "b":
        moves = new_array(index.shape, INT)
        for position in range(index.size):
            set_element(moves, position, checked_position(element(index, position), shape[0]) * strides[0])
        return moves
    if index.shape != shape and (index.size > 0 or index.ndim > 1):
        raise IndexError("boolean index did not match indexed array")
    moves = new_array((index.size,), INT)
    count = 0
    for position in range(index.size):
        if element(index, position):
            set_element(moves, count, offset_of(shape, strides, position))
            count += 1
    return view(moves, 0, (count,), moves.strides)


def _combined(first: Array, second: Array) -> Any:
    for m, n in zip(first.shape[::-1], second.shape[::-1], strict=False):
        if m != n and m != 1 and n != 1:
            raise IndexError("shape mismatch: indexing arrays could not be broadcast together")
    return as_array(first + second)


def _gather(base: Array, moves: Array, place: int) -> Any:
    out = new_array(base.shape[:place] + moves.shape + base.shape[place:], base.dtype)
    _exchange(base, moves, place, out, assigns=False)
    return element(out, 0) if out.ndim == 0 else out


def _exchange(base: Array, moves: Array, place: int, other: Array, assigns: bool) -> None:
    """Copy the selected elements into `other`, or assign them from it."""
    inner = size_of(base.shape[place:])
    position = 0
    for outer in range(size_of(base.shape[:place])):
        for choice in range(moves.size):
            moved = view(base, int(element(moves, choice)), base.shape, base.strides)
            for source in range(outer * inner, (outer + 1) * inner):
                if assigns:
                    set_element(moved, source, element(other, position))
                else:
                    set_element(other, position, element(moved, source))
                position += 1


def row(a: Array, position: int) -> Array:
    """The view at an unchecked position along the first axis."""
    return view(a, position * a.strides[0], a.shape[1:], a.strides[1:])


def _read(a: Array, *parts: Any) -> Any:
    base, moves, place = _locate(a, *parts)
    if moves is not None:
        return _gather(base, moves, place)
    for part in parts:
        if part is Ellipsis:
            return base
    return element(base, 0) if base.ndim == 0 else base


def _write(a: Array, value: Any, *parts: Any) -> None:
    base, moves, place = _locate(a, *parts)
    if moves is None:
        if base.ndim == 0 and not isinstance(value, NUMBERS):
            _require_one_number(as_array(value), *parts)
        assign(base, value)
    else:
        _scatter(base, moves, place, apart_from(a, as_array(value, a.dtype)))


def _require_one_number(value: Array, *parts: Any) -> None:
    for part in parts:
        if part is Ellipsis:
            return
    if value.ndim > 0 and not (ONE_ELEMENT_IS_A_NUMBER and value.size == 1):
        raise ValueError("setting an array element with a sequence.")


def _scatter(base: Array, moves: Array, place: int, values: Array) -> None:
    shape = base.shape[:place] + moves.shape + base.shape[place:]
    _exchange(base, moves, place, _fitted(values, shape), assigns=True)


def _fitted(values: Array, shape: Shape) -> Array:
    """The values broadcast for an assignment, in which they may have extra leading axes of size 1."""
    if values.ndim <= len(shape):
        return stretched(values, shape)
    if values.shape[0] != 1:
        raise ValueError("could not broadcast an array to a shape with fewer axes")
    return _fitted(row(values, 0), shape)


@has_effects
def assign(target: Array, value: Any) -> None:
    """Do `target[...] = value`."""
    if isinstance(value, NUMBERS):
        number = target.dtype.type(value)
        for position in range(target.size):
            set_element(target, position, number)
    elif isinstance(value, np.ndarray):
        source = _fitted(apart_from(target, value), target.shape)
        for position in range(target.size):
            set_element(target, position, element(source, position))
    else:
        assign(target, as_array(value, target.dtype))


@methods_of(np.ndarray)
class _Indexing:
    def __getitem__(self: Any, key: Any) -> Any:
        if self.ndim > 1 and _is_position(key):
            return row(self, checked_position(key, self.shape[0]))
        if not isinstance(key, tuple):
            return _read(self, _part(key))
        if is_static(key):
            return _read(self, *tuple(_part(part) for part in key))
        # As in `grid[tuple(position)]`. Each length gives another type, so the unlikely ones are left out.
        for length in tuple(range(min(self.ndim, 2), self.ndim + 1)):
            if len(key) == length:
                return self[tuple(key[axis] for axis in range(length))]
        _fail_for_length(self, key)

    @has_effects
    def __setitem__(self: Any, key: Any, value: Any) -> None:
        if not isinstance(key, tuple):
            _write(self, value, _part(key))
        elif is_static(key):
            _write(self, value, *tuple(_part(part) for part in key))
        else:
            for length in tuple(range(min(self.ndim, 2), self.ndim + 1)):
                if len(key) == length:
                    self[tuple(key[axis] for axis in range(length))] = value
                    return
            _fail_for_length(self, key)


def _fail_for_length(a: Array, key: tuple[Any, ...]) -> NoReturn:
    for part in key:
        if part is None or part is Ellipsis:
            break
    else:
        if len(key) > a.ndim:
            raise IndexError("too many indices for array")
    raise LimitError("an index has an unusual number of parts for its array. Write them out, as in a[i, :].")


@has_effects
@replaces(np.copyto)
def _copy_to(dst: Array, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(src, (NUMBERS, np.ndarray)):
        _copy_to(dst, as_array(src), casting, where)
        return
    source = np.result_type(promotion_key(src), dst.dtype) if type(src) in (int, float) else dtype_of(src)
    if not np.can_cast(source, dst.dtype, casting):
        raise TypeError("Cannot cast the source to the dtype of the destination under the casting rule")
    assign(dst, src if where is True else np.where(where, as_array(src, dst.dtype), dst))


@takes_array(np.take)
def take(a: Array, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    if mode != "raise":
        size = a.size if axis is None else a.shape[checked_axis(axis, a.ndim)]
        return take(a, _brought_inside(index_array(as_array(indices)).astype(INT), size, mode), axis)
    if axis is None:
        return _take(a, index_array(as_array(indices)), (a.size,), 0)
    return _take(a, index_array(as_array(indices)), a.shape, checked_axis(axis, a.ndim))


def _brought_inside(positions: Array, size: int, mode: str) -> Any:
    if mode not in ("wrap", "clip"):
        raise ValueError("clipmode must be one of 'clip', 'raise', or 'wrap'")
    return positions % max(size, 1) if mode == "wrap" else np.clip(positions, 0, size - 1)


def _take(a: Array, indices: Array, shape: Shape, axis: int) -> Any:
    out = new_array(shape[:axis] + indices.shape + shape[axis + 1 :], a.dtype)
    inner = size_of(shape[axis + 1 :])
    position = 0
    for outer in range(size_of(shape[:axis])):
        for choice in range(indices.size):
            start = (outer * shape[axis] + checked_position(element(indices, choice), shape[axis])) * inner
            for source in range(start, start + inner):
                set_element(out, position, element(a, source))
                position += 1
    return element(out, 0) if out.ndim == 0 else out


@has_effects
@replaces(np.put)
def put(a: Array, ind: Any, v: Any) -> None:
    positions = index_array(as_array(ind))
    values = apart_from(a, as_array(v, a.dtype))
    if values.size > 0:
        for k in range(positions.size):
            set_element(a, checked_position(element(positions, k), a.size), element(values, k % values.size))


@has_effects
@replaces(np.fill_diagonal)
def _fill_diagonal(a: Array, val: Any) -> None:
    if a.ndim != 2:
        unsupported("np.fill_diagonal of an array that hasn't two axes", "Assign the elements in a loop.")
    length = min(a.shape[0], a.shape[1])
    put(view(a, 0, (length,), (a.strides[0] + a.strides[1],)), np.arange(length), val)
