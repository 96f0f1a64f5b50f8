"""How the stand-ins of pandas keep a column: as an array of numbers, `Coded`, or `Unreadable`."""

from typing import Any, NoReturn

import numpy as np

from rollick.envs.translator.library.array_primitives import view
from rollick.envs.translator.library.registry import UnsupportedError, unsupported
from rollick.envs.translator.library.table_codes import Coded, Timestamps, holds_numbers
from rollick.spaces.tree import Array


class Unreadable:
    """Some rows of a column that compiled code can't read. A table may have one all the same."""

    is_read_only = True

    def __init__(self, construct: str, values: Any, rows: Any) -> None:
        self.construct = construct
        self.values = values
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def refuse(self) -> NoReturn:
        unsupported(self.construct, "Convert it in __init__, as with `.astype(float)` or `.reset_index()`.")


def column_of(original: Any) -> Any:
    """The values of a Series or an Index. Numbers aren't copied."""
    if holds_numbers(original):
        return original.to_numpy()
    values = original.to_numpy() if original.dtype == object else original.array
    try:
        return Coded.of(values)
    except UnsupportedError as error:
        return Unreadable(error.args[0], values, range(len(values)))


def restored(column: Any) -> Any:
    """The values of a column, as pandas takes them."""
    if isinstance(column, Unreadable):
        return column.values[numbers_of(column.rows)]
    return column.restore(None) if isinstance(column, Coded) else np.array(column)


def positions_for(key: Any, count: int) -> Any:
    """What a key of `iloc` selects among `count` rows: one position, a range or an array of them."""
    if isinstance(key, slice):
        start, stop, step = key.indices(count)
        return range(start, stop, step)
    if isinstance(key, (bool, float, np.floating, np.bool_, str)):
        raise TypeError("Cannot index by location index with a non-integer key")
    if isinstance(key, (int, np.integer)):
        if not -count <= key < count:
            raise IndexError("single positional indexer is out-of-bounds")
        return int(key) + count if key < 0 else int(key)
    keys = np.asarray(key)
    if keys.ndim == 0:
        return positions_for(keys[()], count)
    if keys.dtype.kind == "b":
        if len(keys) != count:
            raise IndexError("Boolean index has wrong length")
        return np.flatnonzero(keys)
    return np.array([positions_for(int(position), count) for position in keys], np.int64)


def pick(values: Any, positions: Any) -> Any:
    """The values at valid positions. For a range of positions, nothing is copied."""
    if isinstance(values, Unreadable):
        if isinstance(positions, int):
            values.refuse()
        return Unreadable(values.construct, values.values, pick(values.rows, positions))
    if isinstance(positions, int):
        return values[positions]
    if isinstance(values, Coded):
        picked = values.with_codes(pick(values.codes, positions))
        if isinstance(positions, range) and positions.step == 1 and len(positions) == len(values):
            picked.firsts = values.firsts
        return picked
    if isinstance(values, (tuple, list)):
        return [values[position] for position in positions]
    if not isinstance(positions, range):
        return values.start + values.step * positions if isinstance(values, range) else values[positions]
    if isinstance(values, range):
        start = values.start + values.step * positions.start
        step = values.step * positions.step
        return range(start, start + step * len(positions), step)
    stride = values.strides[0]
    return view(values, positions.start * stride, (len(positions),), (positions.step * stride,))


def numbers_of(values: Any) -> Array:
    """A column that must hold numbers."""
    if isinstance(values, Unreadable):
        values.refuse()
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    if not isinstance(values, np.ndarray):
        unsupported("this operation on strings or dates in pandas", "Compute what it gives in __init__.")
    return values


def as_values(values: Any) -> Any:
    """A column as `.values` gives it."""
    if not isinstance(values, Coded):
        return numbers_of(values)
    if isinstance(values, Timestamps):
        unsupported("dates as a NumPy array", "Read them one at a time, with `.iloc[i]`.")
    return values


def as_list(values: Any) -> list[Any]:
    """A column's values as Python's own numbers, strings or dates."""
    if isinstance(values, Unreadable):
        values.refuse()
    return list(values) if isinstance(values, (range, tuple, list)) else values.tolist()


def first_positions(values: Any) -> Array:
    """Where each distinct value of a column is found first, in rising order. All NaNs count as one value."""
    if isinstance(values, Coded) and values.firsts is not None:
        return values.firsts
    keys = values.codes if isinstance(values, Coded) else numbers_of(values)
    seen = set()
    has_seen_nan = False
    positions = []
    for position in range(len(keys)):
        key = keys[position]
        if key != key:
            if not has_seen_nan:
                positions.append(position)
            has_seen_nan = True
        elif (position == 0 or key != keys[position - 1]) and key not in seen:
            seen.add(key)
            positions.append(position)
    return np.array(positions, np.int64)
