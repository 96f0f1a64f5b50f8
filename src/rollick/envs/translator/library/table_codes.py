"""Columns of strings or dates, which the stand-ins of pandas keep as arrays of whole numbers."""

import bisect
import collections
import copy
import hashlib
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar

import numpy as np

from rollick.envs.translator.library.dates import NOT_A_TIME, Date, Datetime
from rollick.envs.translator.library.primitives import Constant, constant_for, evaluated
from rollick.envs.translator.library.registry import UnsupportedError, stands_in_for, unsupported
from rollick.envs.translator.library.table_dates import Timestamp, pandas, refuse_nanoseconds, timestamp
from rollick.spaces.tree import Array

T = TypeVar("T")

_MISSING_STRING = -1
_FEWEST_SHARED_ROWS = 1000
_RECENT: collections.deque[tuple[Any, Any, Any]] = collections.deque(maxlen=32)


def refuse_write() -> NoReturn:
    unsupported("a change to a pandas object", "Keep what changes in a NumPy array, from `.to_numpy(copy=True)`.")


def once_for_equals(make: Callable[[Any], T], original: Any) -> T:
    """`make(original)`, for a Series or an Index. The results for long ones that are equal share their arrays."""
    if len(original) < _FEWEST_SHARED_ROWS:
        return make(original)
    for earlier_make, earlier, result in list(_RECENT):
        if earlier_make == make and earlier.dtype == original.dtype and earlier.equals(original):
            return copy.copy(result)  # type: ignore[no-any-return]
    result = make(original)
    _RECENT.append((make, original.copy(), result))
    return copy.copy(result)


class StoredColumn(NamedTuple):
    """The values of a Series or an Index in a state: an array of numbers, an array of dates' ticks, or a list."""

    values: Any
    dtype_name: str

    @classmethod
    def of(cls, original: Any) -> Self:
        values = pandas().Series(original, dtype=original.dtype, copy=False)
        if values.dtype.kind == "M":
            return cls(values.array.asi8.copy(), str(values.dtype))
        return cls(values.to_numpy(copy=True) if holds_numbers(values) else values.tolist(), str(values.dtype))

    def restore(self, original: Any | None) -> Any:
        pd = pandas()
        if self.dtype_name.startswith("datetime64"):
            return pd.DatetimeIndex(self.values, dtype=self.dtype_name).array
        values = pd.Series(self.values, dtype=self.dtype_name)
        return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def holds_numbers(original: Any) -> bool:
    """Whether a Series or an Index holds numbers that compiled code has."""
    return isinstance(original.dtype, np.dtype) and original.dtype.char in "?bhilqBHILQfd"


@stands_in_for("pandas.ExtensionArray")
class Coded:
    """A column with a code for each row. The codes rise with the values.

    Attributes:
        missing: The code of a missing value.
        dtype_name: The name of the column's dtype in pandas.
        firsts: For a loaded column: where each value is found first. Some environments count those at every step.
    """

    is_read_only = True
    missing: int

    def __init__(self, codes: Array, dtype_name: str) -> None:
        self.codes = codes
        self.dtype_name = dtype_name
        self.firsts: Array | None = None

    @classmethod
    def of(cls, original: Any) -> "Coded":
        values = pandas().Series(original, dtype=original.dtype, copy=False)
        return once_for_equals(_with_firsts, values)

    state_of = StoredColumn.of

    def restore(self, original: Any | None) -> Any:
        return self._for_pandas() if original is None else original

    def _for_pandas(self) -> Any:
        raise NotImplementedError

    def with_codes(self, codes: Array) -> "Coded":
        """Other rows of the same column."""
        raise NotImplementedError

    def value_of(self, code: int) -> Any:
        """What a code stands for."""
        raise NotImplementedError

    def code_of(self, value: Any) -> Any:
        """A number that compares with the codes as a value does with the column's. NaN if the two don't compare."""
        raise NotImplementedError

    def rank_of(self, value: Any) -> Any:
        """A value's code, for telling which rows come before it."""
        if self.dtype_name == "category":
            unsupported("the order of categories", "Compare their `.cat.codes`, kept as a column.")
        code = self.code_of(value)
        if code != code:
            raise UnsupportedError("ordering strings or dates by a value of another kind", "Convert it first.")
        return code

    def compared(self, ufunc: np.ufunc, value: Any) -> Any:
        """A comparison of every row with one value. A missing value is unequal to all."""
        if value is not None and not isinstance(value, (str, Date, Datetime)):
            unsupported("this operation on strings or dates in pandas", "Compare them with one value at a time.")
        if isinstance(self, Timestamps) and isinstance(value, str):
            return self.compared(ufunc, timestamp(value))
        if ufunc is np.not_equal:
            return ~self.compared(np.equal, value)
        if ufunc is np.equal:
            return self.codes == (np.nan if value is None else self.code_of(value))
        if ufunc not in (np.less, np.less_equal, np.greater, np.greater_equal):
            unsupported("arithmetic on strings or dates in pandas", "Compute the column in __init__.")
        return ufunc(self.codes, self.rank_of(value)) & (self.codes != self.missing)

    def extreme(self, is_greatest: bool) -> Any:
        """The least or the greatest value that isn't missing."""
        if self.dtype_name == "category":
            unsupported("the order of categories", "Compare their `.cat.codes`, kept as a column.")
        codes = self.codes[self.codes != self.missing]
        if len(codes) == 0:
            raise UnsupportedError("the least or greatest of no strings or dates", "Test their count first.")
        return self.value_of(int(codes.max() if is_greatest else codes.min()))

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int]:
        return (len(self.codes),)

    def __getitem__(self, key: Any) -> Any:
        codes = self.codes[key]
        return self.with_codes(codes) if isinstance(codes, np.ndarray) else self.value_of(int(codes))

    def __iter__(self) -> Any:
        return iter(self.tolist())

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse_write()

    def __eq__(self, value: Any) -> Any:
        return self.compared(np.equal, value)

    def __ne__(self, value: Any) -> Any:
        return self.compared(np.not_equal, value)

    def tolist(self) -> list[Any]:
        return [self.value_of(int(code)) for code in self.codes]


class Symbols(Constant):
    """Some strings in rising order, and perhaps what marks a missing one. They are constants in compiled code."""

    _in_use: ClassVar["weakref.WeakSet[Symbols]"] = weakref.WeakSet()

    def __init__(self, strings: list[str], marks: list[Any]) -> None:
        self.strings = strings
        self.codes = {string: code for code, string in enumerate(strings)}
        self.mark_classes = set(map(type, marks))
        self.options = dict(enumerate(strings)) | dict(zip([_MISSING_STRING], marks, strict=False))
        self._digest = hashlib.sha256(repr(self.options).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"<strings {self._digest}>"

    @classmethod
    def covering(cls, strings: list[str], marks: list[Any]) -> "Symbols":
        """The fewest symbols in use that have all these, or new ones. So a part of a table fits the table's code."""
        for symbols in sorted(cls._in_use, key=lambda symbols: (len(symbols.options), repr(symbols))):
            if all(map(symbols.codes.__contains__, strings)) and symbols.mark_classes.issuperset(map(type, marks)):
                return symbols
        symbols = cls(sorted(strings), marks)
        cls._in_use.add(symbols)
        return symbols


@evaluated
def _rank_among(symbols: Symbols, string: str) -> float:
    return bisect.bisect_left(symbols.strings, string) - (0.0 if string in symbols.codes else 0.5)


class Strings(Coded):
    """A column of strings. A code is a position among the `symbols`."""

    missing = _MISSING_STRING

    def __init__(self, codes: Array, symbols: Symbols, dtype_name: str) -> None:
        super().__init__(codes, dtype_name)
        self.symbols = symbols

    def _for_pandas(self) -> Any:
        return StoredColumn([self.symbols.options[code] for code in self.codes.tolist()], self.dtype_name).restore(None)

    def with_codes(self, codes: Array) -> Coded:
        return Strings(codes, self.symbols, self.dtype_name)

    def value_of(self, code: int) -> Any:
        return constant_for(self.symbols, code)

    def code_of(self, value: Any) -> Any:
        return _rank_among(self.symbols, value) if isinstance(value, str) else np.nan


class Dates(Coded):
    """A column of `datetime.date`s, none of which is missing. A code is the days since 1970."""

    missing = NOT_A_TIME

    def __init__(self, codes: Array) -> None:
        super().__init__(codes, "object")

    def _for_pandas(self) -> Any:
        return self.codes.astype("datetime64[D]").astype(object)

    def with_codes(self, codes: Array) -> Coded:
        return Dates(codes)

    def value_of(self, code: int) -> Any:
        return Date(code, "day")

    def code_of(self, value: Any) -> Any:
        return value.ticks if isinstance(value, Date) else np.nan


class _Zone(NamedTuple):
    """A time zone, the moments from which a column's dates have another offset in it, and those offsets."""

    tzinfo: Any
    starts: Array
    offsets: Array


class Timestamps(Coded):
    """A column of `pd.Timestamp`s. A code is the microseconds since 1970."""

    missing = NOT_A_TIME

    def __init__(self, codes: Array, zone: _Zone | None, dtype_name: str) -> None:
        super().__init__(codes, dtype_name)
        self.zone = zone

    def _for_pandas(self) -> Any:
        dates = pandas().DatetimeIndex(self.codes.view("datetime64[us]"))
        if self.zone is not None:
            dates = dates.tz_localize("UTC").tz_convert(self.zone.tzinfo)
        return dates.as_unit(self.dtype_name.partition("[")[2].rstrip("]").partition(",")[0]).array

    def with_codes(self, codes: Array) -> Coded:
        return Timestamps(codes, self.zone, self.dtype_name)

    def value_of(self, code: int) -> Any:
        zone = self.zone
        if zone is None:
            return Timestamp(code, 0, None)
        return Timestamp(code, int(zone.offsets[bisect.bisect_right(zone.starts, code) - 1]), zone.tzinfo)

    def code_of(self, value: Any) -> Any:
        if not isinstance(value, Datetime):
            unsupported("looking for anything but a Timestamp among dates", "Make a pd.Timestamp of it.")
        if value.micros == NOT_A_TIME or (value.tzinfo is None) != (self.zone is None):
            raise UnsupportedError("looking among dates for NaT, or for one that differs in having a zone", "Test it.")
        return value.micros


def _with_firsts(values: Any) -> Coded:
    coded = _encoded(values)
    coded.firsts = np.sort(np.unique(coded.codes, return_index=True)[1])
    return coded


def _encoded(values: Any) -> Coded:
    pd = pandas()
    name = str(values.dtype)
    if isinstance(values.array, pd.arrays.DatetimeArray):
        return _encoded_timestamps(values.array)
    objects = values.to_numpy(object) if values.dtype.kind in "OU" else values
    sort = pd.api.types.infer_dtype(objects)
    if sort == "date" and name == "object" and not values.isna().any():
        return Dates(np.array([Date.of(date).ticks for date in objects], np.int64))
    if sort not in ("string", "empty"):
        unsupported(f"pandas values of dtype {name}", "Convert them in __init__, as with `.to_numpy(float)`.")
    positions, distinct = pd.factorize(objects)
    marks = {type(mark): mark for mark in objects[positions < 0]}
    if len(marks) > 1 or not marks.keys() <= {float, type(None)}:
        unsupported("pandas values with pd.NA, or with several marks of a missing value", "Fill them in __init__.")
    strings = list(map(str, distinct))
    symbols = Symbols.covering(strings, list(marks.values()))
    return Strings(np.array([*map(symbols.codes.get, strings), _MISSING_STRING], np.int64)[positions], symbols, name)


def _encoded_timestamps(dates: Any) -> Timestamps:
    if dates.unit == "ns" and (dates.nanosecond > 0).any():
        refuse_nanoseconds()
    in_micros = dates.as_unit("us")
    codes = np.array(in_micros.asi8)
    if dates.tz is None:
        return Timestamps(codes, None, str(dates.dtype))
    order = np.argsort(codes)
    starts = np.append(NOT_A_TIME, codes[order])
    offsets = np.append(0, (in_micros.tz_localize(None).asi8 - codes)[order])
    is_change = np.append(True, offsets[1:] != offsets[:-1])
    return Timestamps(codes, _Zone(dates.tz, starts[is_change], offsets[is_change]), str(dates.dtype))
