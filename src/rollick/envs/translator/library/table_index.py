"""The stand-in of a pandas Index, which finds the positions of labels."""

import bisect
from typing import Any, NamedTuple, Self

import numpy as np

from rollick.envs.translator.library.primitives import evaluated
from rollick.envs.translator.library.registry import UnsupportedError, stands_in_for, unsupported
from rollick.envs.translator.library.table_codes import Coded, StoredColumn, Strings, Timestamps, once_for_equals
from rollick.envs.translator.library.table_columns import (
    Unreadable,
    as_list,
    as_values,
    column_of,
    first_positions,
    numbers_of,
    pick,
    positions_for,
    restored,
)
from rollick.envs.translator.library.table_dates import pandas

# A longer index of strings is taken for that of rows, and kept as codes.
_MOST_NAMES = 256


@stands_in_for("pandas.Index")
class Index:
    """The labels of rows or of columns.

    Attributes:
        labels: A range, a column, or the names of columns in a tuple or a list.
        is_sorted: Whether the labels are known to rise, so that bisection finds one.
        repeats: "none", "some" or "all" of the labels occur more than once. A label that occurs once selects a row and
            any other a table, so knowing this spares compiled code one of the two types. "some" is always safe.
        distinct: The labels without repeats, if they are known. Some environments count them at every step.
        order: For a loaded index that isn't sorted: the positions that would sort it, and its keys in that order.
        original: For a loaded index: pandas's own.
    """

    is_read_only = True
    original: Any = None

    def __init__(self, labels: Any, is_sorted: bool, repeats: str) -> None:
        self.labels = labels
        self.is_sorted = is_sorted
        self.repeats = repeats
        self.distinct: Any = None
        self.order: Any = None

    @classmethod
    def of(cls, original: Any) -> "Index":
        index = cls._like(original)
        index.original = original
        return index

    @classmethod
    def _like(cls, original: Any) -> "Index":
        pd = pandas()
        if isinstance(original, pd.MultiIndex):
            return cls(Unreadable("a MultiIndex", original.to_numpy(), range(len(original))), False, "none")
        if isinstance(original, pd.RangeIndex):
            return cls(range(original.start, original.stop, original.step), original.step > 0, "none")
        return once_for_equals(cls._of_labels, original)

    @classmethod
    def _of_labels(cls, original: Any) -> Self:
        repeats = "none" if original.is_unique else "all" if original.duplicated(keep=False).all() else "some"
        if repeats == "none" and len(original) <= _MOST_NAMES and all(type(label) is str for label in original):
            return cls(tuple(original), False, repeats)
        is_sorted = bool(original.is_monotonic_increasing) and original.dtype != "category"
        index = cls(column_of(original), is_sorted, repeats)
        if repeats != "none":
            index.distinct = column_of(original.unique())
        if not is_sorted and not isinstance(index.labels, Unreadable) and not original.hasnans:
            positions = np.argsort(index._keys(), kind="stable")
            index.order = positions, index._keys()[positions]
        return index

    @staticmethod
    def state_of(original: Any) -> "StoredIndex":
        return StoredIndex(StoredColumn.of(original.to_flat_index()))

    @staticmethod
    def original_has(name: str) -> bool:
        pd = pandas()
        classes = (pd.RangeIndex, pd.DatetimeIndex, pd.MultiIndex, pd.CategoricalIndex, pd.IntervalIndex)
        return not is_part_of_date(name) and any(hasattr(cls, name) for cls in classes)

    def restore(self, original: Any | None) -> Any:
        if original is not None or self.original is not None:
            return self.original if original is None else original
        is_plain = isinstance(self.labels, (range, tuple, list))
        return pandas().Index(self.labels) if is_plain else _pandas_index(restored(self.labels))

    def taken(self, positions: Any) -> "Index":
        """The labels at a range or an array of positions."""
        labels = pick(self.labels, positions)
        if isinstance(positions, range):
            return Index(labels, self.is_sorted and positions.step > 0, "none" if self.repeats == "none" else "some")
        return Index(labels, False, "some")

    def positions_of(self, key: Any) -> Any:
        """What a key of `loc` selects: one position, a range or an array of them."""
        if isinstance(self.labels, Unreadable):
            self.labels.refuse()
        if isinstance(key, slice):
            return self._between(key)
        if not (isinstance(key, (list, range, Coded)) or (hasattr(key, "__array__") and key.ndim > 0)):
            return self._find(key)
        if is_mask(key):
            if hasattr(key, "iloc"):
                self.require_same(key.index)
            return positions_for(np.asarray(key, np.bool_), len(self))
        positions: list[int] = []
        for label in key:
            found = self._find(label)
            if isinstance(found, int):
                positions.append(found)
            else:
                positions.extend([int(position) for position in found])
        return np.array(positions, np.int64)

    def _keys(self) -> Any:
        if isinstance(self.labels, Unreadable):
            self.labels.refuse()
        return self.labels.codes if isinstance(self.labels, Coded) else self.labels

    def _key_of(self, label: Any) -> Any:
        if isinstance(self.labels, Coded):
            return self.labels.code_of(label)
        if isinstance(label, (int, float, np.number)) and not isinstance(label, bool):
            return label
        return label[()] if isinstance(label, np.ndarray) else np.nan

    def _find(self, label: Any) -> Any:
        """The position of a label, or all its positions if it has several."""
        if isinstance(self.labels, (tuple, list)):
            found = [position for position, name in enumerate(list(self.labels)) if name == label]
            if len(found) == 0:
                raise KeyError(label)
            if len(found) > 1:
                raise UnsupportedError("a name that a pandas object has twice", "Select each name once.")
            return found[0]
        positions = self._all_positions(self._key_of(label))
        if len(positions) == 0:
            raise KeyError(label)
        if self.repeats == "none" or (self.repeats == "some" and len(positions) == 1):
            return int(positions[0])
        return positions

    def _all_positions(self, key: Any) -> Any:
        keys = self._keys()
        if isinstance(keys, range):
            if key != key or int(key) != key:
                return range(0)
            offset = int(key) - keys.start
            position = offset if keys.step == 1 else offset // keys.step
            is_found = position * keys.step == offset and 0 <= position < len(keys)
            return range(position, position + int(is_found))
        if key != key:
            if not self.is_sorted and (keys != keys).any():
                raise UnsupportedError("looking for NaN or a string among labels with gaps", "Drop them in __init__.")
            return range(0)
        if self.is_sorted:
            return range(bisect.bisect_left(keys, key), bisect.bisect_right(keys, key))
        if self.order is not None:
            positions, rising = self.order
            return positions[bisect.bisect_left(rising, key) : bisect.bisect_right(rising, key)]
        return np.flatnonzero(keys == key)

    def _between(self, key: slice) -> range:
        """The positions of a slice of labels, which includes its end."""
        step = 1 if key.step is None else int(key.step)
        if step > 0:
            start = 0 if key.start is None else self._edge(key.start, False)
            stop = len(self) if key.stop is None else self._edge(key.stop, True)
            return range(start, stop, step)
        start = len(self) if key.start is None else self._edge(key.start, True)
        stop = 0 if key.stop is None else self._edge(key.stop, False)
        return range(start - 1, stop - 1, step)

    def _edge(self, label: Any, is_after: bool) -> int:
        """How many rows come before a label, or if `is_after`, up to and with it."""
        keys = self._keys()
        if isinstance(keys, (tuple, list)):
            return int(self._find(label)) + int(is_after)
        key = self.labels.rank_of(label) if isinstance(self.labels, Coded) else self._key_of(label)
        if key != key:
            raise TypeError("cannot do slice indexing on this index with these indexers")
        if isinstance(keys, range) and isinstance(key, (int, np.integer)) and keys.step == 1:
            return min(max(int(key) - keys.start + int(is_after), 0), len(keys))
        if self.is_sorted:
            return bisect.bisect_right(keys, key) if is_after else bisect.bisect_left(keys, key)
        return _edge_by_scanning(numbers_of(keys), key, is_after)

    def require_same(self, other: "Index") -> None:
        """Stop where pandas would align two objects by their labels."""
        if self is not other and not _are_equal(self.labels, other.labels):
            raise UnsupportedError("combining pandas objects whose labels differ", "Combine their `.to_numpy()`.")

    def get_loc(self, key: Any) -> int:
        found = self._find(key)
        if not isinstance(found, int):
            raise UnsupportedError("get_loc of a label that occurs twice", "Use np.flatnonzero(index == label).")
        return found

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.labels, tuple) and isinstance(key, (int, slice)):  # constant names stay constant
            return Index(self.labels[key], False, "none") if isinstance(key, slice) else self.labels[key]
        positions = positions_for(key, len(self))
        return pick(self.labels, positions) if isinstance(positions, int) else self.taken(positions)

    def __iter__(self) -> Any:
        return iter(self.labels if isinstance(self.labels, (range, tuple)) else as_list(self.labels))

    def __contains__(self, label: Any) -> bool:
        if isinstance(self.labels, (tuple, list)):
            return label in self.labels
        return len(self._all_positions(self._key_of(label))) > 0

    def __bool__(self) -> bool:
        raise ValueError("The truth value of an Index is ambiguous.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(numbers_of(self.labels), dtype, copy=copy)

    def _compared(self, ufunc: np.ufunc, other: Any) -> Any:
        if isinstance(self.labels, Coded):
            return self.labels.compared(ufunc, other)
        if isinstance(self.labels, (tuple, list)) and isinstance(other, str) and ufunc in (np.equal, np.not_equal):
            return np.array([(name == other) == (ufunc is np.equal) for name in self.labels], np.bool_)
        return ufunc(numbers_of(self.labels), other)

    def __eq__(self, other: Any) -> Any:
        return self._compared(np.equal, other)

    def __ne__(self, other: Any) -> Any:
        return self._compared(np.not_equal, other)

    def __lt__(self, other: Any) -> Any:
        return self._compared(np.less, other)

    def __le__(self, other: Any) -> Any:
        return self._compared(np.less_equal, other)

    def __gt__(self, other: Any) -> Any:
        return self._compared(np.greater, other)

    def __ge__(self, other: Any) -> Any:
        return self._compared(np.greater_equal, other)

    @property
    def values(self) -> Any:
        return as_values(self.labels)

    def to_numpy(self) -> Any:
        return self.values

    def tolist(self) -> list[Any]:
        return as_list(self.labels)

    to_list = tolist
    ndim = 1

    @property
    def size(self) -> int:
        return len(self)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def unique(self) -> "Index":
        if self.repeats == "none":
            return self
        if self.distinct is not None:
            return Index(self.distinct, self.is_sorted, "none")
        return Index(pick(self.labels, first_positions(self.labels)), self.is_sorted, "none")

    def _extreme(self, is_greatest: bool) -> Any:
        keys = self._keys()
        if isinstance(keys, (tuple, list)):
            unsupported("the least or greatest name of an Index", "Compute it in __init__.")
        if len(keys) == 0:
            raise UnsupportedError("the least or greatest label of an empty Index", "Test its length first.")
        if self.is_sorted:
            return self[-1 if is_greatest else 0]
        keys = numbers_of(keys)
        if (keys != keys).any() or (isinstance(self.labels, Coded) and (keys == self.labels.missing).any()):
            raise UnsupportedError("the least or greatest label of an Index with gaps", "Drop them in __init__.")
        return self[keys.argmax() if is_greatest else keys.argmin()]

    def min(self) -> Any:
        return self._extreme(False)

    def max(self) -> Any:
        return self._extreme(True)

    def searchsorted(self, value: Any, side: Any = "left") -> Any:
        key = self.labels.rank_of(value) if isinstance(self.labels, Coded) else value
        return np.searchsorted(numbers_of(self._keys()), key, side)

    def __getattr__(self, name: str) -> Any:
        if is_part_of_date(name) and isinstance(self.labels, Unreadable):
            self.labels.refuse()
        if not is_part_of_date(name) or not isinstance(self.labels, Timestamps):
            raise AttributeError(f"'Index' object has no attribute '{name}'")
        return Index(parts_of_dates(self.labels, name), False, "some")


@evaluated
def is_part_of_date(name: str) -> bool:
    """Whether pandas has an attribute for a whole number of each date, and the stand-in of a Timestamp has it too."""
    days = ("dayofweek", "day_of_week", "weekday", "dayofyear", "day_of_year", "days_in_month")
    return name in ("year", "quarter", "month", "day", "hour", "minute", "second", *days)


def parts_of_dates(dates: Timestamps, name: str) -> Any:
    """An attribute of each date."""
    parts = np.empty(len(dates), np.int32)
    for i in range(len(dates)):
        parts[i] = getattr(dates[i], "dayofweek" if name == "weekday" else name)
    return parts


class StoredIndex(NamedTuple):
    """An Index in a state."""

    labels: StoredColumn

    def restore(self, original: Any | None) -> Any:
        return _pandas_index(self.labels.restore(None))


def _pandas_index(labels: Any) -> Any:
    pd = pandas()
    if labels.dtype == object and len(labels) > 0 and isinstance(labels[0], tuple):
        return pd.MultiIndex.from_tuples(labels)
    return pd.Index(labels, dtype=labels.dtype)


class Label(NamedTuple):
    """A row's label. It is looked up only if it is used, since reading strings makes a constant of each."""

    labels: Any
    position: int


def is_mask(key: Any) -> bool:
    """Whether a list, an array or a Series holds bools."""
    if isinstance(key, (list, tuple)):
        return isinstance(key[0], (bool, np.bool_)) if len(key) > 0 else False
    values = key.values if hasattr(key, "iloc") else key
    return isinstance(values, np.ndarray) and values.dtype.kind == "b"


def _edge_by_scanning(keys: Any, key: Any, is_after: bool) -> int:
    found = np.flatnonzero(keys == key)
    if len(found) > 0:
        if found[-1] - found[0] >= len(found):
            raise KeyError("Cannot get slice bound for non-unique label")
        return int(found[-1]) + 1 if is_after else int(found[0])
    if (keys[1:] >= keys[:-1]).all():
        return int(np.count_nonzero(keys < key))
    if (keys[1:] <= keys[:-1]).all():
        return int(np.count_nonzero(keys > key))
    raise KeyError("Cannot get slice bound for non-monotonic index with a missing label")


def _are_equal(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    if isinstance(first, range) and isinstance(second, range):
        return len(first) == 0 or (first[0] == second[0] and first[-1] == second[-1])
    if isinstance(first, Strings) and isinstance(second, Strings) and first.symbols is second.symbols:
        return bool((first.codes == second.codes).all())
    return as_list(first) == as_list(second)


def names_index(names: Any) -> Index:
    """The Index of some columns."""
    return Index(names, False, "none")


def counting_index(count: int) -> Index:
    """The labels 0, 1, 2 and so on."""
    return Index(range(count), True, "none")


def selected_names(names: Any, key: Any, by_label: bool) -> Any:
    """The name that a key selects among those of columns, or a tuple or a list of names.

    Names stay constants wherever the key is one, so that each column keeps its own type.
    """
    if isinstance(key, slice):
        if key.start is None and key.stop is None and key.step is None:
            return names
        if not by_label:
            return names[key]
        return pick(names, names_index(names).positions_of(key))
    if not isinstance(key, (list, range, np.ndarray, Index, Coded)):
        return _present(names, key) if by_label else names[key]
    if is_mask(key):
        return pick(names, positions_for(np.asarray(key, np.bool_), len(names)))
    return [_present(names, name) if by_label else names[name] for name in key]


def _present(names: Any, name: Any) -> Any:
    if name not in names:
        raise KeyError(name)
    return name
