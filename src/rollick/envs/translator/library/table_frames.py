"""The stand-in of a pandas DataFrame, which can only be read."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rollick.envs.translator.library import table_statistics as statistics
from rollick.envs.translator.library.primitives import evaluated
from rollick.envs.translator.library.registry import stands_in_for, unsupported
from rollick.envs.translator.library.table_codes import StoredColumn
from rollick.envs.translator.library.table_columns import column_of, pick, positions_for, restored
from rollick.envs.translator.library.table_dates import is_before_pandas_3, pandas
from rollick.envs.translator.library.table_index import (
    Index,
    Label,
    StoredIndex,
    counting_index,
    is_mask,
    names_index,
    selected_names,
)
from rollick.envs.translator.library.table_methods import Labelled, applied, is_positional
from rollick.envs.translator.library.table_rows import Matrix, Row, column_in, common_zero, matrix_of
from rollick.envs.translator.library.table_series import Series
from rollick.spaces.tree import Array

# Before pandas 3, these took an axis of None for 0.
_ONCE_BY_COLUMN = (statistics.total, statistics.product, statistics.variance, statistics.deviation)


@evaluated
def _takes_row_first(by_label: bool, by_slice: bool) -> bool:
    """Whether some columns of a row get the dtype of the whole row. Versions 2, 3.0 and 3.1 of pandas all differ."""
    frame = pandas().DataFrame({0: [0.5], 1: [1], 2: [2]})
    part = (frame.loc if by_label else frame.iloc)[0, slice(1, None) if by_slice else [1, 2]]
    return bool(part.dtype == np.float64)


def _pandas_frame(columns: list[Any], names: Any, index: Any) -> Any:
    pd = pandas()
    parts = {place: pd.Series(column, dtype=column.dtype, copy=False) for place, column in enumerate(columns)}
    frame = pd.DataFrame(parts, range(len(index)))
    frame.index = index
    frame.columns = list(names)
    return frame


class _StoredFrame(NamedTuple):
    """A DataFrame in a state."""

    columns: dict[Any, StoredColumn]
    labels: StoredIndex

    def restore(self, original: Any | None) -> Any:
        columns = [column.restore(None) for column in self.columns.values()]
        return _pandas_frame(columns, self.columns, self.labels.restore(None))


@stands_in_for("pandas.DataFrame")
class DataFrame(Labelled):
    """Some rows and columns of a table. Selecting among them makes another view of that table, and copies nothing."""

    ndim = 2

    def __init__(self, table: Any, names: Any, zero: Any, rows: Any, index: Index) -> None:
        """Take the table, the columns' names, the zero of their common dtype, and the rows' positions and labels."""
        self._table = table
        self._names = names
        self._zero = zero
        self._rows = rows
        self.index = index
        self._block: Array | None = None

    @classmethod
    def of(cls, original: Any) -> Self:
        names = tuple(original.columns.tolist())
        if not original.columns.is_unique or not all(type(name) in (str, int) for name in names):
            unsupported(
                "a DataFrame whose columns have no distinct, plain names", "Name each with a string of its own."
            )
        table = {name: column_of(column) for name, (_, column) in zip(names, original.items(), strict=True)}
        frame = cls(table, names, common_zero(table, names), range(len(original)), Index.of(original.index))
        owners = [getattr(column, "base", None) for column in table.values()]
        is_one_block = all(owner is not None and owner is owners[0] for owner in owners)
        if is_one_block and frame._zero is not None:  # then `values` costs nothing in pandas
            block = original.to_numpy()
            frame._block = block if np.may_share_memory(block, owners[0]) else None
        return frame

    @staticmethod
    def state_of(original: Any) -> _StoredFrame:
        columns = {name: StoredColumn.of(column) for name, column in original.items()}
        return _StoredFrame(columns, Index.state_of(original.index))

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(pandas().DataFrame, name)

    def restore(self, original: Any | None) -> Any:
        if original is not None:
            return original
        columns = [restored(pick(column_in(self._table, name), self._rows)) for name in self._names]
        return _pandas_frame(columns, self._names, self.index.restore(None))

    @property
    def columns(self) -> Index:
        return names_index(self._names)

    def keys(self) -> Index:
        return self.columns

    def __iter__(self) -> Any:
        return iter(self._names)

    def __contains__(self, name: Any) -> bool:
        return name in self._names

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._rows), len(self._names)

    @property
    def size(self) -> int:
        return len(self._rows) * len(self._names)

    @property
    def empty(self) -> bool:
        return self.size == 0

    @property
    def values(self) -> Any:
        if self._block is not None:
            return self._block
        return matrix_of(self._table, self._names, self._rows, self._zero)

    def _select(self, positions: Any, names: Any, zero: Any) -> Any:
        """Some rows, or all for None, of a tuple or a list of columns."""
        if positions is None:
            return DataFrame(self._table, names, zero, self._rows, self.index)
        if isinstance(positions, int):
            row = Row(self._table, int(self._rows[positions]), zero)
            return Series(row, names_index(names), Label(self.index.labels, positions))
        return DataFrame(self._table, names, zero, pick(self._rows, positions), self.index.taken(positions))

    def _select_column(self, positions: Any, name: Any) -> Any:
        column = column_in(self._table, name)
        if positions is None:
            return Series(pick(column, self._rows), self.index, name)
        if isinstance(positions, int):
            return pick(column, int(self._rows[positions]))
        return Series(pick(column, pick(self._rows, positions)), self.index.taken(positions), name)

    def _positions(self, key: Any, by_label: bool) -> Any:
        if _is_everything(key):
            return None
        return self.index.positions_of(key) if by_label else positions_for(key, len(self))

    def _located(self, key: Any, by_label: bool) -> Any:
        if not isinstance(key, tuple):
            return self._select(self._positions(key, by_label), self._names, self._zero)
        row_key, column_key = key
        positions = self._positions(row_key, by_label)
        if _is_everything(column_key):
            return self._select(positions, self._names, self._zero)
        names = selected_names(self._names, column_key, by_label)
        is_part_of_row = isinstance(positions, int) and isinstance(names, (tuple, list))
        if is_part_of_row and _takes_row_first(by_label, isinstance(column_key, slice)):
            return self._select(positions, names, self._zero)
        return self._with_columns(positions, names)

    def _with_columns(self, positions: Any, names: Any) -> Any:
        if isinstance(names, (tuple, list)):
            return self._select(positions, names, common_zero(self._table, names))
        return self._select_column(positions, names)

    def _by_label(self, key: Any) -> Any:
        return self._located(key, True)

    def _by_position(self, key: Any) -> Any:
        return self._located(key, False)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._located(key, not is_positional(key))
        if isinstance(key, DataFrame):
            unsupported("a DataFrame as a mask", "Use np.where on `.to_numpy()`.")
        if isinstance(key, Series) or is_mask(key):
            if not is_mask(key):
                unsupported("a Series of names as a key", "Use a list of the names.")
            return self._by_label(key)
        return self._with_columns(None, selected_names(self._names, key, True))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(f"'DataFrame' object has no attribute '{name}'")
        return self._select_column(None, name)

    def get(self, key: str, default: Any = None) -> Any:
        if not isinstance(key, (str, int)):
            unsupported("`get` of several columns", "Use square brackets.")
        return self._select_column(None, key) if key in self._names else default

    def drop(self, labels: Any = None, *, axis: Any = 0, columns: Any = None) -> Any:
        if labels is not None and columns is None and (axis == 1 or axis == "columns"):
            return self.drop(columns=labels)
        if labels is not None or columns is None:
            unsupported("dropping rows", "Select the other rows with `iloc`.")
        dropped = selected_names(self._names, [columns] if isinstance(columns, (str, int)) else columns, True)
        return self._with_columns(None, [name for name in self._names if name not in dropped])

    def reset_index(self, *, drop: bool = False) -> "DataFrame":
        if not drop:
            unsupported("reset_index that keeps the labels", "Pass drop=True.")
        return DataFrame(self._table, self._names, self._zero, self._rows, counting_index(len(self)))

    def iterrows(self) -> Any:
        labels = self.index.tolist()
        return [(labels[i], self._select(i, self._names, self._zero)) for i in range(len(self))]

    def _holding(self, numbers: Array) -> "DataFrame":
        """A frame with these labels and other numbers. All its columns have the one dtype."""
        table = Matrix(numbers, self._names)
        frame = DataFrame(table, self._names, numbers.dtype.type(0), range(len(numbers)), self.index)
        frame._block = numbers
        return frame

    def _mapped(self, function: Callable[..., Array], *arguments: Any) -> Any:
        numbers = self.values
        columns = [function(numbers[:, place], *arguments) for place in range(numbers.shape[1])]
        results = np.empty(numbers.shape, columns[0].dtype)
        for place, column in enumerate(columns):
            results[:, place] = column
        return self._holding(results)

    def _reduced(self, function: Callable[..., Any], axis: Any, *arguments: Any) -> Any:
        if axis is None and is_before_pandas_3() and function in _ONCE_BY_COLUMN:
            return self._reduced(function, 0, *arguments)
        if axis is None:
            return function(self.values.flatten(), *arguments)
        if axis == 1 or axis == "columns":
            return Series(np.array([function(row, *arguments) for row in self.values]), self.index, None)
        if axis != 0 and axis != "index":
            raise ValueError("a DataFrame has only the axes 0 and 1")
        return Series(np.array([function(column, *arguments) for column in self.values.T]), self.columns, None)

    def _combined(self, ufunc: np.ufunc, other: Any, is_reflected: bool) -> Any:
        if isinstance(other, DataFrame):
            self.index.require_same(other.index)
            self.columns.require_same(other.columns)
        elif isinstance(other, Series):
            self.columns.require_same(other.index)
        operand = other if isinstance(other, (int, float, np.generic)) else np.asarray(other)
        results = applied(ufunc, operand, self.values) if is_reflected else applied(ufunc, self.values, operand)
        if results.shape != self.shape:
            raise ValueError("Unable to coerce to DataFrame, the shapes differ")
        return self._holding(results)


def _is_everything(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None
