"""How the stand-ins of pandas keep a column: numbers in an array, and strings or dates as codes of constants."""

import bisect
import datetime
import functools
import importlib
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from rollick.envs.translator.library.array_primitives import view
from rollick.envs.translator.library.registry import UnsupportedError, stands_in_for, unsupported
from rollick.spaces.tree import Array

MISSING = -1
"""The code of a missing string or date."""


def pandas() -> Any:
    """The module, which is installed wherever one of its objects exists."""
    return importlib.import_module("pandas")


def refuse_write() -> NoReturn:
    unsupported("a change to a pandas object", "Keep what changes in a NumPy array, from `.to_numpy(copy=True)`.")


class Unreadable(NamedTuple):
    """A column that compiled code can't read. A table may have one all the same."""

    construct: str

    def refuse(self) -> NoReturn:
        unsupported(self.construct, "Convert it in __init__, as with `.astype(float)` or `.reset_index()`.")


@stands_in_for("pandas.ExtensionArray")
class Coded:
    """A column of strings or dates, which are constants in compiled code.

    Attributes:
        symbols: The distinct values in rising order. If any value is missing, what stands for that comes last.
        codes: The position in `symbols` of each row's value, or `MISSING`.
        ticks: For Timestamps: the nanoseconds of each symbol. Otherwise None.
        dtype_name: The name of the column's dtype in pandas.
    """

    def __init__(self, symbols: tuple[Any, ...], codes: Array, ticks: Array | None, dtype_name: str) -> None:
        self.symbols = symbols
        self.codes = codes
        self.ticks = ticks
        self.dtype_name = dtype_name

    @classmethod
    def of(cls, original: Any) -> Self:
        pd = pandas()
        values = pd.Series(original, dtype=original.dtype, copy=False)
        name = str(values.dtype)
        if values.dtype.kind == "M":
            codes, distinct = pd.factorize(values, sort=True)
            symbols = _timestamps(distinct.asi8.tobytes(), distinct.dtype)
            ticks = distinct.as_unit("ns").asi8
        else:
            values = values.astype(object)
            if pd.api.types.infer_dtype(values) not in ("string", "date", "empty"):
                unsupported(f"pandas values of dtype {name}", "Convert them in __init__, as with `.to_numpy(float)`.")
            codes, distinct = pd.factorize(values)
            order = np.array(sorted(range(len(distinct)), key=distinct.tolist().__getitem__), np.int64)
            codes = np.append(np.argsort(order), MISSING)[codes]
            symbols = tuple(distinct[order].tolist())
            ticks = None
        missing = {type(value): value for value in values[codes == MISSING].tolist()}
        if len(missing) > 1 or type(pd.NA) in missing:
            unsupported("pandas values with pd.NA, or with several marks of a missing value", "Fill them in __init__.")
        if missing or ticks is None:
            symbols = _first_equal((*symbols, *missing.values()), name)
        return cls(symbols, codes.astype(np.int64, copy=False), ticks, name)

    def restore(self, original: Any | None) -> Any:
        if original is not None:
            return original
        return pandas().Series(self.tolist(), dtype=self.dtype_name).array

    def with_codes(self, codes: Array) -> "Coded":
        """Other rows of the same column."""
        return Coded(self.symbols, codes, self.ticks, self.dtype_name)

    def code_of(self, value: Any) -> float:
        """A value's code. For a date between two symbols it is between their codes, and for anything else NaN."""
        if self.ticks is None:
            return float(self.symbols.index(value)) if value == value and value in self.symbols else np.nan
        if not hasattr(value, "to_datetime64"):
            unsupported("looking for anything but a Timestamp among dates", "Make a pd.Timestamp of it in __init__.")
        if value != value:
            return np.nan
        code = bisect.bisect_left(self.ticks, value.value)
        return float(code) if code < len(self.ticks) and self.ticks[code] == value.value else code - 0.5

    def rank_of(self, value: Any) -> float:
        """A value's code, for telling which rows come before it."""
        if self.dtype_name == "category":
            unsupported("the order of categories", "Compare their `.cat.codes`, kept as a column.")
        code = self.code_of(value)
        if code != code:
            raise UnsupportedError("ordering strings by one that isn't among them", "Use pd.to_datetime in __init__.")
        return code

    def compared(self, ufunc: np.ufunc, value: Any) -> Any:
        """A comparison of every row with one value. A missing value is unequal to all."""
        if value is not None and not isinstance(value, (str, datetime.date)):
            unsupported("this operation on strings or dates in pandas", "Compare them with one value at a time.")
        if ufunc is np.not_equal:
            return ~self.compared(np.equal, value)
        if ufunc is np.equal:
            return self.codes == (np.nan if value is None else self.code_of(value))
        if ufunc not in (np.less, np.less_equal, np.greater, np.greater_equal):
            unsupported("arithmetic on strings or dates in pandas", "Compute the column in __init__.")
        return ufunc(self.codes, self.rank_of(value)) & (self.codes != MISSING)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, key: Any) -> Any:
        codes = self.codes[key]
        return self.with_codes(codes) if isinstance(codes, np.ndarray) else self.symbols[codes]

    def __iter__(self) -> Any:
        return iter(self.tolist())

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse_write()

    def __eq__(self, value: Any) -> Any:
        return self.compared(np.equal, value)

    def __ne__(self, value: Any) -> Any:
        return self.compared(np.not_equal, value)

    def tolist(self) -> list[Any]:
        return [self.symbols[code] for code in self.codes]


# Environments with equal tables get the very same tuple of symbols, so that it is made and loaded once.
@functools.lru_cache(maxsize=8)
def _timestamps(ticks: bytes, dtype: Any) -> tuple[Any, ...]:
    return tuple(pandas().DatetimeIndex(np.frombuffer(ticks, np.int64), dtype=dtype))


@functools.lru_cache(maxsize=32)
def _first_equal(symbols: tuple[Any, ...], dtype_name: str) -> tuple[Any, ...]:
    return symbols


def holds_numbers(original: Any) -> bool:
    """Whether a Series or an Index holds numbers that compiled code has."""
    return isinstance(original.dtype, np.dtype) and original.dtype.char in "?bhilqBHILQfd"


def column_of(original: Any) -> Any:
    """The values of a Series or an Index. Numbers aren't copied."""
    if holds_numbers(original):
        return original.to_numpy()
    try:
        return Coded.of(original.array if original.dtype != object else original.to_numpy())
    except UnsupportedError as error:
        return Unreadable(error.args[0])


def restored(column: Any) -> Any:
    """The values of a column, as pandas takes them."""
    if isinstance(column, Unreadable):
        column.refuse()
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
        return values
    if isinstance(positions, int):
        return values[positions]
    if isinstance(values, Coded):
        return values.with_codes(pick(values.codes, positions))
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
    if values.ticks is not None:
        unsupported("dates as a NumPy array", "Read them one at a time, with `.iloc[i]`.")
    return values


def as_list(values: Any) -> list[Any]:
    """A column's values as Python's own numbers, strings or dates."""
    if isinstance(values, Unreadable):
        values.refuse()
    return list(values) if isinstance(values, (range, tuple, list)) else values.tolist()


def first_positions(values: Any) -> Array:
    """Where each distinct value of a column is found first, in rising order. All NaNs count as one value."""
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
