"""Reading across the columns of a table, with the one dtype that pandas finds for them.

That dtype is passed around as its zero, or as None for `object`. A *table* gives a column for a name.
"""

from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator.library.primitives import is_static
from rollick.envs.translator.library.registry import UnsupportedError, unsupported
from rollick.envs.translator.library.table_columns import pick, restored
from rollick.envs.translator.library.table_index import names_index
from rollick.spaces.tree import Array


class Matrix(NamedTuple):
    """A table whose columns are those of one array."""

    numbers: Array
    names: Any

    def column(self, name: Any) -> Array:
        return self.numbers[:, names_index(self.names).get_loc(name)]


def column_in(table: Any, name: Any) -> Any:
    """A column of a `Matrix`, or of a dict of columns."""
    return table.column(name) if isinstance(table, Matrix) else table[name]


def _zero_of(column: Any) -> Any:
    return column.dtype.type(0) if isinstance(column, np.ndarray) else None


def _promoted(first: Any, second: Any) -> Any:
    if first is None or second is None or isinstance(first, np.bool_) != isinstance(second, np.bool_):
        return None
    return np.promote_types(first.dtype, second.dtype).type(0)


def common_zero(table: Any, names: Any) -> Any:
    """The zero of the dtype of these columns taken together. Unlike NumPy, pandas makes no numbers of bools."""
    if isinstance(table, Matrix):
        return _zero_of(table.numbers)
    if len(names) == 0:
        return np.float64(0)
    zero = _zero_of(table[names[0]])
    for name in names:
        zero = _promoted(zero, _zero_of(table[name]))
    return zero


def _new_numbers(shape: tuple[int, ...], zero: Any) -> Array:
    """An array for values of a dtype. Numbers that pandas would keep as objects become float64."""
    return np.empty(shape, np.float64 if zero is None else zero.dtype)


def _require_numbers(values: Any) -> Any:
    # Raised only if it happens, since the names that a list holds are known only then.
    if not isinstance(values, (np.ndarray, np.number, np.bool_, int, float)):
        raise UnsupportedError("an array with a table's strings or dates", "Select the columns of numbers first.")
    return values


def _refuse_others(table: Any, names: Any) -> None:
    """Refuse at once if a column that is known to be wanted holds no numbers."""
    if is_static(names) and not isinstance(table, Matrix):
        for name in names:
            if not isinstance(table[name], np.ndarray):
                unsupported("an array with a table's strings or dates", "Select the columns of numbers first.")


def matrix_of(table: Any, names: Any, rows: Any, zero: Any) -> Array:
    """A new array of some rows and columns."""
    _refuse_others(table, names)
    numbers = _new_numbers((len(rows), len(names)), zero)
    for place, name in enumerate(list(names)):
        column = _require_numbers(column_in(table, name))
        for i in range(len(rows)):
            numbers[i, place] = column[rows[i]]
    return numbers


class Row(NamedTuple):
    """A row that is read from its table, one value at a time."""

    table: Any
    position: int
    zero: Any

    def cell(self, name: Any) -> Any:
        value = pick(column_in(self.table, name), self.position)
        if self.zero is None or not isinstance(value, (np.number, np.bool_)):
            return value
        return self.zero.dtype.type(value)

    def restored_cell(self, name: Any) -> Any:
        """A value as pandas has it."""
        column = column_in(self.table, name)
        if isinstance(column, np.ndarray):
            return self.cell(name)
        return restored(pick(column, range(self.position, self.position + 1)))[0]

    def numbers(self, names: Any) -> Array:
        _refuse_others(self.table, names)
        numbers = _new_numbers((len(names),), self.zero)
        for place, name in enumerate(list(names)):
            numbers[place] = _require_numbers(column_in(self.table, name))[self.position]
        return numbers


class LoadedRow(NamedTuple):
    """A row of dtype `object` that Python has made."""

    cells: dict[Any, Any]
    zero: None = None

    def cell(self, name: Any) -> Any:
        return self.cells[name]

    def restored_cell(self, name: Any) -> Any:
        return self.cells[name]

    def numbers(self, names: Any) -> Array:
        return np.array([_require_numbers(self.cells[name]) for name in names], np.float64)
