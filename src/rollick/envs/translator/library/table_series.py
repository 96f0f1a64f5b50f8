"""The stand-in of a pandas Series, which can only be read."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from rollick.envs.translator.library import table_statistics as statistics
from rollick.envs.translator.library.registry import stands_in_for, unsupported
from rollick.envs.translator.library.table_columns import (
    MISSING,
    Coded,
    as_list,
    as_values,
    column_of,
    first_positions,
    holds_numbers,
    numbers_of,
    pandas,
    pick,
    positions_for,
    restored,
)
from rollick.envs.translator.library.table_index import Index, Label, counting_index, names_index, selected_names
from rollick.envs.translator.library.table_methods import Labelled, applied, is_positional
from rollick.envs.translator.library.table_rows import LoadedRow, Row
from rollick.spaces.tree import Array

_ROWS = (Row, LoadedRow)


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

    def restore(self, original: Any | None) -> Any:
        if original is not None:
            return original
        if isinstance(self._data, _ROWS):
            values = np.array(self.tolist(), object) if self._data.zero is None else self.values
        else:
            values = restored(self._data)
        return pandas().Series(values, self.index.restore(None), dtype=values.dtype, name=self.name)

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
        return self._by_position(key) if is_positional(key) else self._by_label(key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.index:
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
            return Series(self._data.codes == MISSING, self.index, self._name)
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
        return len(self.dropna().unique())

    def argmin(self) -> Any:
        return statistics.extreme_position(self.__array__(), False)

    def argmax(self) -> Any:
        return statistics.extreme_position(self.__array__(), True)

    def idxmin(self) -> Any:
        return self.index[self.argmin()]

    def idxmax(self) -> Any:
        return self.index[self.argmax()]


def _native(value: Any) -> Any:
    return value.item() if isinstance(value, (np.number, np.bool_)) else value


def _common_name(first: Series, second: Series) -> Any:
    name = first.name
    return name if name == second.name else None
