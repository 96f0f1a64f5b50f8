"""The stand-in of a pandas Series, which can only be read."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rollick.envs.translator.library import table_statistics as statistics
from rollick.envs.translator.library.dates import NOT_A_TIME, Date, Datetime, Duration
from rollick.envs.translator.library.registry import UnsupportedError, has_effects, replaces, stands_in_for, unsupported
from rollick.envs.translator.library.table_codes import Coded, StoredColumn, Timestamps, holds_numbers
from rollick.envs.translator.library.table_columns import (
    as_list,
    as_values,
    column_of,
    first_positions,
    numbers_of,
    pick,
    positions_for,
    restored,
)
from rollick.envs.translator.library.table_dates import is_before_pandas_3, pandas
from rollick.envs.translator.library.table_index import (
    Index,
    Label,
    StoredIndex,
    counting_index,
    is_part_of_date,
    names_index,
    parts_of_dates,
    selected_names,
)
from rollick.envs.translator.library.table_methods import Labelled, applied, is_positional
from rollick.envs.translator.library.table_rows import LoadedRow, Row
from rollick.spaces.tree import Array

_ROWS = (Row, LoadedRow)


class _StoredSeries(NamedTuple):
    """A Series in a state."""

    values: StoredColumn
    labels: StoredIndex
    name: Any

    def restore(self, original: Any | None) -> Any:
        values = self.values.restore(None)
        return pandas().Series(values, self.labels.restore(None), dtype=values.dtype, name=self.name)


@stands_in_for("pandas.Series")
class Series(Labelled):
    """A column, or a row of a table, with its labels."""

    ndim = 1

    def __init__(self, data: Any, index: Index, name: Any) -> None:
        self._data = data
        self.index = index
        self._name = name

    @classmethod
    def of(cls, original: Any) -> Self:
        index = Index.of(original.index)
        if isinstance(index.labels, tuple) and not holds_numbers(original):
            return cls(LoadedRow(dict(zip(index.labels, original.tolist(), strict=True))), index, original.name)
        return cls(column_of(original), index, original.name)

    @staticmethod
    def state_of(original: Any) -> _StoredSeries:
        return _StoredSeries(StoredColumn.of(original), Index.state_of(original.index), original.name)

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(pandas().Series, name)

    def restore(self, original: Any | None) -> Any:
        if original is not None:
            return original
        if not isinstance(self._data, _ROWS):
            values = restored(self._data)
        elif self._data.zero is None:
            values = np.fromiter(map(self._data.restored_cell, self.index.labels), object)
        else:
            values = self.values
        name = self._name
        if isinstance(name, Label):
            name = Index(name.labels, False, "some").taken(range(name.position, name.position + 1)).restore(None)[0]
        return pandas().Series(values, self.index.restore(None), dtype=values.dtype, name=_restored_name(name))

    @property
    def name(self) -> Any:
        if isinstance(self._name, Label):
            return pick(self._name.labels, self._name.position)
        return self._name

    @property
    def values(self) -> Any:
        if isinstance(self._data, _ROWS):
            return self._data.numbers(self.index.labels)
        return as_values(self._data)

    @property
    def dtype(self) -> Any:
        if isinstance(self._data, _ROWS):
            return np.dtype(object) if self._data.zero is None else self._data.zero.dtype
        return numbers_of(self._data).dtype

    def __len__(self) -> int:
        return len(self._data) if isinstance(self._data, (np.ndarray, Coded)) else len(self.index)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def empty(self) -> bool:
        return len(self) == 0

    def _of_row(self, key: Any, by_label: bool) -> Any:
        names = selected_names(self.index.labels, key, by_label)
        if isinstance(names, (tuple, list)):
            return Series(self._data, names_index(names), self._name)
        return self._data.cell(names)

    def _at(self, positions: Any) -> Any:
        if isinstance(positions, int):
            return pick(self._data, positions)
        return Series(pick(self._data, positions), self.index.taken(positions), self._name)

    def _by_label(self, key: Any) -> Any:
        if isinstance(self._data, _ROWS):
            return self._of_row(key, True)
        return self._at(self.index.positions_of(key))

    def _by_position(self, key: Any) -> Any:
        if isinstance(self._data, _ROWS):
            return self._of_row(key, False)
        return self._at(positions_for(key, len(self)))

    def __getitem__(self, key: Any) -> Any:
        if is_before_pandas_3() and isinstance(key, (int, np.integer)) and self._has_no_numbers_as_labels():
            return self._by_position(key)
        return self._by_position(key) if is_positional(key) else self._by_label(key)

    def _has_no_numbers_as_labels(self) -> bool:
        labels = self.index.labels
        return isinstance(labels, Coded) or (isinstance(labels, (tuple, list)) and isinstance(labels[0], str))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or isinstance(self.index.labels, Timestamps) or name not in self.index:
            raise AttributeError(f"'Series' object has no attribute '{name}'")
        return self._by_label(name)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._by_label(key) if key in self.index else default

    def __contains__(self, label: Any) -> bool:
        return label in self.index

    def keys(self) -> Index:
        return self.index

    def tolist(self) -> list[Any]:
        if not isinstance(self._data, _ROWS):
            return as_list(self._data)
        if self._data.zero is None:
            return [self._data.cell(name) for name in self.index.labels]
        return as_list(self.values)

    to_list = tolist

    def __iter__(self) -> Any:
        return iter(self.tolist())

    def items(self) -> Any:
        return list(zip(self.index.tolist(), self.tolist(), strict=True))

    def to_dict(self) -> dict[Any, Any]:
        if isinstance(self._data, _ROWS):
            return {name: _native(self._data.cell(name)) for name in self.index.labels}
        return dict(self.items())

    def item(self) -> Any:
        if len(self) != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return self.tolist()[0]

    def reset_index(self, *, drop: bool = False) -> "Series":
        if not drop:
            unsupported("reset_index that keeps the labels", "Pass drop=True.")
        data = self.values if isinstance(self._data, _ROWS) else self._data
        return Series(data, counting_index(len(self)), self._name)

    def _mapped(self, function: Callable[..., Array], *arguments: Any) -> Any:
        return Series(function(self.__array__(), *arguments), self.index, self._name)

    def _reduced(self, function: Callable[..., Any], axis: Any, *arguments: Any) -> Any:
        if axis is not None and axis != 0 and axis != "index":
            raise ValueError("a Series has only the axis 0")
        return function(self.__array__(), *arguments)

    def _combined(self, ufunc: np.ufunc, other: Any, is_reflected: bool) -> Any:
        if isinstance(self._data, Coded):
            if is_reflected:
                unsupported("this operation on strings or dates in pandas", "Write the Series on the left.")
            return Series(self._data.compared(ufunc, other), self.index, self._name)
        name = self._name
        if isinstance(other, Series):
            self.index.require_same(other.index)
            name = _common_name(self, other)
        elif isinstance(other, Labelled):
            return other._combined(ufunc, self, not is_reflected)  # noqa: SLF001
        operand = other if isinstance(other, (int, float, np.generic)) else np.asarray(other)
        if isinstance(operand, np.ndarray) and operand.ndim > 0 and operand.shape != (len(self),):
            raise ValueError("Lengths must match")
        numbers = self.__array__()
        results = applied(ufunc, operand, numbers) if is_reflected else applied(ufunc, numbers, operand)
        return Series(results, self.index, name)

    def isna(self) -> Any:
        if isinstance(self._data, Coded):
            return Series(self._data.codes == self._data.missing, self.index, self._name)
        return super().isna()

    isnull = isna

    def dropna(self) -> Any:
        positions = np.flatnonzero(self.notna().values)
        return self._of_row(positions, False) if isinstance(self._data, _ROWS) else self._at(positions)

    def between(self, left: Any, right: Any) -> Any:
        return (self >= left) & (self <= right)

    def dot(self, other: Any) -> Any:
        if isinstance(other, Labelled):
            if not isinstance(other, Series):
                unsupported("the product of a Series and a DataFrame", "Multiply their `.to_numpy()`.")
            self.index.require_same(other.index)
        return np.dot(self.__array__(), np.asarray(other))

    def unique(self) -> Any:
        data = self.values if isinstance(self._data, _ROWS) else self._data
        return pick(data, first_positions(data))

    def nunique(self) -> int:
        distinct = self.unique()
        is_present = distinct.codes != distinct.missing if isinstance(distinct, Coded) else distinct == distinct
        return int(np.count_nonzero(is_present))

    def min(self, axis: Any = 0) -> Any:
        return self._data.extreme(False) if isinstance(self._data, Coded) else super().min(axis)

    def max(self, axis: Any = 0) -> Any:
        return self._data.extreme(True) if isinstance(self._data, Coded) else super().max(axis)

    @has_effects
    def apply(self, func: Callable[[Any], Any]) -> Any:
        if not callable(func):
            unsupported("`apply` or `map` of anything but a function", "Use a list comprehension.")
        if isinstance(func, np.ufunc):
            return func(self)
        if len(self) == 0:
            raise UnsupportedError("`apply` or `map` of an empty Series", "Test its length first.")
        return Series(_numbers_from([func(value) for value in self.tolist()]), self.index, self._name)

    map = apply

    def isin(self, values: Any) -> Any:
        found = np.zeros(len(self), np.bool_)
        for value in values:
            if value is None or value != value:
                raise UnsupportedError("isin with a missing value", "Test for those with `isna`.")
            found |= (self == value).values
        return Series(found, self.index, self._name)

    def searchsorted(self, value: Any, side: str = "left") -> Any:
        return Index(self._data if isinstance(self._data, Coded) else self.values, True, "some").searchsorted(
            value, side
        )

    @property
    def dt(self) -> "_DateParts":
        if not isinstance(self._data, Timestamps):
            unsupported("`dt` of anything but a column of Timestamps", "Convert it with pd.to_datetime in __init__.")
        return _DateParts(self._data, self.index, self._name)

    def argmin(self) -> Any:
        return statistics.extreme_position(self.__array__(), False)

    def argmax(self) -> Any:
        return statistics.extreme_position(self.__array__(), True)

    def idxmin(self) -> Any:
        return self.index[self.argmin()]

    def idxmax(self) -> Any:
        return self.index[self.argmax()]


class _DateParts(NamedTuple):
    """What `dt` gives."""

    dates: Timestamps
    labels: Index
    series_name: Any

    def __getattr__(self, name: str) -> Any:
        if not is_part_of_date(name):
            unsupported("this attribute of `dt`", "Compute the column in __init__.")
        return Series(parts_of_dates(self.dates, name), self.labels, self.series_name)


def _numbers_from(items: Any) -> Array:
    """The array that pandas makes of some numbers. It would keep bools among others, and all else, as objects."""
    n_bools = 0
    for item in items:
        if not isinstance(item, (int, float, np.number, np.bool_)):
            unsupported("a Series that is made of anything but numbers", "Keep them in a list.")
        n_bools += isinstance(item, (bool, np.bool_))
    if 0 < n_bools < len(items):
        raise UnsupportedError("a Series of both bools and other numbers", "Convert the bools with float.")
    return np.array(items)


@replaces("pandas.Series")
def _series(data: Any, *, dtype: Any = None) -> Series:
    if not isinstance(data, (list, tuple, deque, np.ndarray)):
        unsupported("a Series of anything but a list or an array", "Use a NumPy array.")
    if dtype is None and len(data) == 0:
        raise UnsupportedError("an empty Series without a dtype", "Pass dtype=float.")
    numbers = np.array(data) if isinstance(data, np.ndarray) else _numbers_from(data)
    if numbers.ndim != 1:
        raise ValueError("Data must be 1-dimensional")
    series = Series(numbers, counting_index(len(numbers)), None)
    if dtype is not None and np.dtype(dtype).kind != "f":
        unsupported("a Series with a dtype that is no float", "Convert it afterwards, with `astype`.")
    return series if dtype is None else series.astype(dtype)


@replaces("pandas.isna")
def _isna(obj: Any) -> Any:
    if isinstance(obj, Labelled):
        return obj.isna()
    if isinstance(obj, Datetime):
        return obj.micros == NOT_A_TIME
    if obj is None or isinstance(obj, (str, Date, Duration)):
        return obj is None
    return bool(obj != obj) if isinstance(obj, (int, float, np.number, np.bool_)) else np.isnan(np.asarray(obj))


@replaces("pandas.notna")
def _notna(obj: Any) -> Any:
    missing = _isna(obj)
    return not missing if isinstance(missing, bool) else ~missing


def _restored_name(name: Any) -> Any:
    return name.restore(None) if isinstance(name, (Date, Datetime)) else name


def _native(value: Any) -> Any:
    return value.item() if isinstance(value, (np.number, np.bool_)) else value


def _common_name(first: Series, second: Series) -> Any:
    name = first.name
    return name if name == second.name else None
