"""What the stand-ins of a Series and a DataFrame have in common: operators, reductions and the refusal of writes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator.library import table_statistics as statistics
from rollick.envs.translator.library.random_numpy import generator_for
from rollick.envs.translator.library.registry import UnsupportedError, has_effects, unsupported
from rollick.envs.translator.library.table_codes import refuse_write
from rollick.envs.translator.library.table_columns import numbers_of
from rollick.envs.translator.library.table_dates import is_before_pandas_3
from rollick.spaces.tree import Array

_OPERATORS = (
    *(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal, np.bitwise_and, np.bitwise_or),
)


class Indexer(NamedTuple):
    """What `loc`, `iloc`, `at` and `iat` give."""

    select: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        return self.select(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse_write()


def is_positional(key: Any) -> bool:
    """Whether a key in plain brackets is a slice of positions."""
    if not isinstance(key, slice):
        return False
    return (key.start is None or isinstance(key.start, (int, np.integer))) and (
        key.stop is None or isinstance(key.stop, (int, np.integer))
    )


def applied(ufunc: np.ufunc, left: Any, right: Any) -> Any:
    """A ufunc of arrays or numbers. In an operator, pandas treats NumPy's numbers as Python's."""
    if ufunc in _OPERATORS:
        left = left.item() if isinstance(left, np.number) else left
        right = right.item() if isinstance(right, np.number) else right
    results = ufunc(left, right)
    if ufunc in (np.floor_divide, np.remainder) and results.dtype.kind != "f" and not np.all(right):
        raise UnsupportedError("dividing integers by zero in pandas", "Convert them with `.astype(float)` first.")
    return results


def _clipped(values: Array, lower: Any, upper: Any) -> Array:
    for bound in (lower, upper):
        if bound is not None and not isinstance(bound, (int, float, np.number)):
            unsupported("clip with bounds that are no numbers", "Use np.clip on `.to_numpy()`.")
        if values.dtype.kind != "f" and isinstance(bound, (float, np.floating)):
            unsupported("clip of integers with bounds that are floats", "Convert them with `.astype(float)` first.")
    if lower is not None and upper is not None and lower > upper:
        return _clipped(values, upper, lower)
    results = values.copy()
    for i in range(len(results)):
        if lower is not None and results[i] < lower:
            results[i] = lower
        if upper is not None and results[i] > upper:
            results[i] = upper
    return results


def _differences(values: Array, periods: int) -> Array:
    if values.dtype.kind in "bu":
        unsupported("diff of bools or unsigned integers", "Convert them with `.astype(float)` first.")
    dtype = np.promote_types(values.dtype, np.float32)
    return values.astype(dtype) - statistics.shifted(values, periods, dtype)  # type: ignore[no-any-return]


def _shifted(values: Array, periods: int) -> Array:
    if values.dtype.kind == "b":
        unsupported("shifted bools, which pandas keeps as objects", "Convert them with `.astype(float)` first.")
    return statistics.shifted(values, periods, values.dtype if values.dtype.kind == "f" else np.float64)


def _moved(values: Array, periods: int) -> Array:
    if values.dtype.kind != "f" and periods == 0:
        raise UnsupportedError("integers that are shifted by no rows", "Convert them with `.astype(float)` first.")
    return _shifted(values, periods)


def _negated(values: Array) -> Any:
    return ~values if values.dtype.kind == "b" else -values


def _changes(values: Array, periods: int) -> Array:
    if is_before_pandas_3():
        values = statistics.carried_forward(values)
    return values / _shifted(values, periods) - 1


def _converted(values: Array, dtype: Any) -> Array:
    if np.dtype(dtype).kind in "iu" and values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError("Cannot convert non-finite values (NA or inf) to integer")
    return values.astype(dtype)


def _each(values: Array, ufunc: np.ufunc) -> Any:
    return ufunc(values)


def _operators(ufunc: np.ufunc) -> tuple[Any, Any]:
    """The method of an operator, and its reflection."""

    def forward(self: "Labelled", other: Any) -> Any:
        return self._combined(ufunc, other, False)

    def reflected(self: "Labelled", other: Any) -> Any:
        return self._combined(ufunc, other, True)

    return forward, reflected


def _in_place(self: "Labelled", other: Any) -> Any:
    refuse_write()


class Rolling(NamedTuple):
    """What `rolling` gives. `mapped` applies a function to each column."""

    mapped: Callable[..., Any]
    window: int
    min_periods: int

    def __getattr__(self, name: str) -> Any:
        unsupported("this statistic of a rolling window", "Compute the column in __init__.")

    def _of(self, statistic: Callable[..., Any], *arguments: Any) -> Any:
        return self.mapped(statistics.rolling, statistic, self.window, self.min_periods, *arguments)

    def sum(self) -> Any:
        return self._of(statistics.total)

    def mean(self) -> Any:
        return self._of(statistics.window_mean)

    def var(self, ddof: int = 1) -> Any:
        return self._of(statistics.window_variance, ddof)

    def std(self, ddof: int = 1) -> Any:
        return np.sqrt(self.var(ddof))

    def min(self) -> Any:
        return self._of(statistics.least)

    def max(self) -> Any:
        return self._of(statistics.greatest)


class Decaying(NamedTuple):
    """What `ewm` gives. `mapped` applies a function to each column."""

    mapped: Callable[..., Any]
    alpha: float
    adjust: bool

    def __getattr__(self, name: str) -> Any:
        unsupported("this statistic of `ewm`", "Compute the column in __init__.")

    def mean(self) -> Any:
        return self.mapped(statistics.decaying_mean, self.alpha, self.adjust)


class Labelled:
    """The base of both stand-ins. Its own names start with an underscore, so that they hide no column."""

    is_read_only = True

    def __len__(self) -> int:
        raise NotImplementedError

    def _by_label(self, key: Any) -> Any:
        raise NotImplementedError

    def _by_position(self, key: Any) -> Any:
        raise NotImplementedError

    def _mapped(self, function: Callable[..., Array], *arguments: Any) -> Any:
        """The object with `function(column, *arguments)` in place of each column."""
        raise NotImplementedError

    def _reduced(self, function: Callable[..., Any], axis: Any, *arguments: Any) -> Any:
        """`function(numbers, *arguments)` along an axis."""
        raise NotImplementedError

    def _combined(self, ufunc: np.ufunc, other: Any, is_reflected: bool) -> Any:
        """A ufunc of this object and another, which comes first if `is_reflected`."""
        raise NotImplementedError

    @property
    def values(self) -> Any:
        raise NotImplementedError

    @property
    def loc(self) -> Indexer:
        return Indexer(self._by_label)

    @property
    def iloc(self) -> Indexer:
        return Indexer(self._by_position)

    at = loc
    iat = iloc

    def head(self, n: int = 5) -> Any:
        return self._by_position(slice(None, n))

    def tail(self, n: int = 5) -> Any:
        return self._by_position(slice(0, 0) if n == 0 else slice(-n, None))

    @has_effects
    def sample(self, n: int = 1, *, replace: bool = False, random_state: Any = None) -> Any:
        return self._by_position(generator_for(random_state).choice(len(self), n, replace))

    @has_effects
    def pop(self, *arguments: Any, **keywords: Any) -> Any:
        refuse_write()

    insert = update = pop

    def copy(self, deep: bool = True) -> Any:
        """A view, which serves as either kind of copy since nothing is ever written."""
        return self._by_position(slice(None))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy()

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        if dtype is None and not copy:
            return self.values
        return self.__array__(dtype, copy or None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(numbers_of(self.values), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Any:
        if len(inputs) == 1:
            return self._mapped(_each, ufunc)
        if len(inputs) != 2 or ufunc is np.matmul:
            unsupported("this function of a pandas object", "Apply it to `.to_numpy()`.")
        if isinstance(inputs[0], Labelled):
            return self._combined(ufunc, inputs[1], False)
        return self._combined(ufunc, inputs[0], True)

    def __bool__(self) -> bool:
        raise ValueError("The truth value of a Series or a DataFrame is ambiguous. Use a.empty, a.any() or a.all().")

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse_write()

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _in_place
    __ifloordiv__ = __imod__ = __ipow__ = __iand__ = __ior__ = _in_place

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __eq__ = _operators(np.equal)[0]
    __ne__ = _operators(np.not_equal)[0]
    __lt__ = _operators(np.less)[0]
    __le__ = _operators(np.less_equal)[0]
    __gt__ = _operators(np.greater)[0]
    __ge__ = _operators(np.greater_equal)[0]

    def __neg__(self) -> Any:
        return self._mapped(_negated)

    def __invert__(self) -> Any:
        return self._mapped(_each, np.invert)

    def abs(self) -> Any:
        return self._mapped(_each, np.absolute)

    __abs__ = abs

    def isna(self) -> Any:
        return self._mapped(_each, np.isnan)

    def notna(self) -> Any:
        return ~self.isna()

    isnull = isna
    notnull = notna

    def astype(self, dtype: Any) -> Any:
        return self._mapped(_converted, dtype)

    def round(self, decimals: int = 0) -> Any:
        return self._mapped(np.round, decimals)

    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        return self._mapped(_clipped, lower, upper)

    def fillna(self, value: float) -> Any:
        return self._mapped(statistics.filled, float(value))

    def ffill(self) -> Any:
        return self._mapped(statistics.carried_forward)

    def shift(self, periods: int = 1) -> Any:
        return self._mapped(_moved, periods)

    def diff(self, periods: int = 1) -> Any:
        return self._mapped(_differences, periods)

    def pct_change(self, periods: int = 1) -> Any:
        return self._mapped(_changes, periods)

    def cumsum(self) -> Any:
        return self._mapped(statistics.running, np.add)

    def cumprod(self) -> Any:
        return self._mapped(statistics.running, np.multiply)

    def cummin(self) -> Any:
        return self._mapped(statistics.running, np.minimum)

    def cummax(self) -> Any:
        return self._mapped(statistics.running, np.maximum)

    def rolling(self, window: int, min_periods: int | None = None) -> Rolling:
        if not isinstance(window, (int, np.integer)):
            unsupported("a rolling window that is no number of rows", "Compute the column in __init__.")
        return Rolling(self._mapped, int(window), int(window if min_periods is None else min_periods))

    def ewm(self, com: Any = None, span: Any = None, *, alpha: Any = None, adjust: bool = True) -> Decaying:
        if (com is not None) + (span is not None) + (alpha is not None) != 1:
            raise ValueError("Must pass exactly one of com, span and alpha")
        share = 1 / (1 + com) if com is not None else 2 / (1 + span) if span is not None else alpha
        if not 0 < share <= 1:
            raise ValueError("com, span or alpha is out of range")
        return Decaying(self._mapped, float(share), adjust)

    def count(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.count, axis)

    def sum(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.total, axis)

    def prod(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.product, axis)

    def mean(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.mean, axis)

    def median(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.median, axis)

    def var(self, axis: Any = 0, ddof: int = 1) -> Any:
        return self._reduced(statistics.variance, axis, ddof)

    def std(self, axis: Any = 0, ddof: int = 1) -> Any:
        return self._reduced(statistics.deviation, axis, ddof)

    def min(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.least, axis)

    def max(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.greatest, axis)

    def any(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.any_true, axis)

    def all(self, axis: Any = 0) -> Any:
        return self._reduced(statistics.all_true, axis)

    def quantile(self, q: float = 0.5) -> Any:
        return self._reduced(statistics.quantile, 0, float(q))
