"""The stand-ins of `datetime`'s dates, times and durations. Each is a whole number of days or microseconds."""

import datetime
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rollick.envs.translator.library.primitives import Text, evaluated, record
from rollick.envs.translator.library.registry import UnsupportedError, replaces, stands_in_for, unsupported

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NOT_A_TIME = -(2**63)
"""The microseconds of pandas's `NaT`."""

_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_ORDINAL = _EPOCH.toordinal()
_LAST_ORDINAL = datetime.date.max.toordinal()
_MICROSECOND = datetime.timedelta(microseconds=1)
_INTEGERS = (int, np.integer)


def _days_before(year: int, month: int) -> int:
    """The days from 1970 to the first of a month. Month 13 is the next year's first."""
    # In a year that begins with March, the leap day comes last, and any five months have 153 days.
    years = year if month > 2 else year - 1
    months = month - 3 if month > 2 else month + 9
    return 365 * years + years // 4 - years // 100 + years // 400 + (153 * months + 2) // 5 - 719_468


def _year_month_day(days: int) -> tuple[int, int, int]:
    year = 1970 + (days + 2) * 400 // 146_097  # at most one too late
    if _days_before(year, 1) > days:
        year -= 1
    month = (days - _days_before(year, 1)) // 31 + 1  # at most one too early
    if _days_before(year, month + 1) <= days:
        month += 1
    return year, month, days - _days_before(year, month) + 1


def days_in(year: int, month: int) -> int:
    """The length of a month."""
    return _days_before(year, month + 1) - _days_before(year, month)


def _whole(number: Any) -> int:
    if not isinstance(number, _INTEGERS):
        raise TypeError("a part of a date must be an integer")
    return int(number)


def _days_of(year: Any, month: Any, day: Any) -> int:
    if not (1 <= _whole(year) <= 9999 and 1 <= _whole(month) <= 12):
        raise ValueError("the year or the month is out of range")
    if not 1 <= _whole(day) <= days_in(int(year), int(month)):
        raise ValueError("day is out of range for month")
    return _days_before(int(year), int(month)) + int(day) - 1


def _micros_of(hour: Any, minute: Any, second: Any, microsecond: Any) -> int:
    if not (0 <= _whole(hour) < 24 and 0 <= _whole(minute) < 60 and 0 <= _whole(second) < 60):
        raise ValueError("the hour, the minute or the second is out of range")
    if not 0 <= _whole(microsecond) < SECOND:
        raise ValueError("microsecond must be in 0..999999")
    return int(hour) * HOUR + int(minute) * MINUTE + int(second) * SECOND + int(microsecond)


def _in_calendar(days: int) -> int:
    if not 1 <= days + _EPOCH_ORDINAL <= _LAST_ORDINAL:
        raise OverflowError("date value out of range")
    return days


def _declined(other: Any) -> Any:
    """What an operator returns for an operand of another class."""
    if isinstance(other, (np.datetime64, np.timedelta64, np.ndarray)):
        unsupported("NumPy's dates or arrays beside a date", "Use pd.Timestamp and pd.Timedelta, one at a time.")
    return NotImplemented


def _require_class(original: Any, cls: type) -> None:
    if type(original) is not cls:
        unsupported(f"an object of the class {type(original).__name__}", f"Use a plain {cls.__name__}.")


class _Ordered:
    """A value with comparisons."""

    def _compared(self, relation: Callable[[Any, Any], Any], other: Any) -> Any:
        raise NotImplementedError

    __hash__: Any = tuple.__hash__

    def __eq__(self, other: Any) -> Any:
        return self._compared(operator.eq, other)

    def __ne__(self, other: Any) -> Any:
        return self._compared(operator.ne, other)

    def __lt__(self, other: Any) -> Any:
        return self._compared(operator.lt, other)

    def __le__(self, other: Any) -> Any:
        return self._compared(operator.le, other)

    def __gt__(self, other: Any) -> Any:
        return self._compared(operator.gt, other)

    def __ge__(self, other: Any) -> Any:
        return self._compared(operator.ge, other)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self


class _Count(NamedTuple):
    """So many of a unit. The unit keeps a date and a duration apart as keys of a dict."""

    ticks: int
    tick: str


@stands_in_for("datetime.timedelta")
class Duration(_Ordered, _Count):
    """The stand-in of `datetime.timedelta`."""

    is_of_pandas = False

    @classmethod
    def of(cls, original: Any) -> Self:
        _require_class(original, datetime.timedelta)
        if abs(original // _MICROSECOND) >= 2**63:
            unsupported("a duration of more than 290,000 years", "Use a shorter one.")
        return cls(original // _MICROSECOND, "microsecond")

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(datetime.timedelta, name)

    def restore(self, original: Any | None) -> Any:
        return datetime.timedelta(microseconds=self.ticks)

    def _lasting(self, micros: int) -> Any:
        return self.__class__(micros, "microsecond")

    def shifting(self, moment: "Datetime", micros: int) -> Any:
        """A moment, so much later. Its class is that of its sum with this duration."""
        return moment.shifted(micros)

    def _compared(self, relation: Callable[[Any, Any], Any], other: Any) -> Any:
        return relation(self.ticks, other.ticks) if isinstance(other, Duration) else _declined(other)

    @property
    def days(self) -> int:
        return self.ticks // DAY

    @property
    def seconds(self) -> int:
        return self.ticks % DAY // SECOND

    @property
    def microseconds(self) -> int:
        return self.ticks % SECOND

    def total_seconds(self) -> float:
        return self.ticks / SECOND

    def __bool__(self) -> bool:
        return self.ticks != 0

    def __neg__(self) -> Any:
        return self._lasting(-self.ticks)

    def __abs__(self) -> Any:
        return self._lasting(abs(self.ticks))

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Duration):
            return _declined(other)
        return (other if other.is_of_pandas else self).__class__(self.ticks + other.ticks, "microsecond")

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, Duration) else _declined(other)

    def __mod__(self, other: Any) -> Any:
        return self - other * (self // other) if isinstance(other, Duration) else _declined(other)

    def _rounded(self, micros: float) -> Any:
        if self.is_of_pandas:
            unsupported("a fraction of a pd.Timedelta", "Compute with its `total_seconds()`.")
        if abs(micros) > 2.0**50 or abs(micros % 1 - 0.5) <= abs(micros) * 2.0**-52:
            raise UnsupportedError("a duration that a float can't round exactly", "Multiply it by an integer.")
        return self._lasting(round(micros))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, _INTEGERS):
            return self._lasting(self.ticks * int(other))
        if not isinstance(other, float):
            unsupported("this product with a duration", "Multiply it by an int or a float.")
        return self._rounded(self.ticks * float(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, Duration):
            return self.ticks / other.ticks
        if not isinstance(other, (_INTEGERS, float)):
            unsupported("this division of a duration", "Divide it by a datetime.timedelta or a pd.Timedelta.")
        return self._rounded(self.ticks / float(other))

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, Duration):
            unsupported("this division of a duration", "Divide it by a datetime.timedelta or a pd.Timedelta.")
        return self.ticks // other.ticks


class _IsoDate(NamedTuple):
    year: int
    week: int
    weekday: int


class _TimeTuple(NamedTuple):
    tm_year: int
    tm_mon: int
    tm_mday: int
    tm_hour: int
    tm_min: int
    tm_sec: int
    tm_wday: int
    tm_yday: int
    tm_isdst: int


class _OnCalendar(_Ordered):
    """What dates with and without a time have in common."""

    def _days(self) -> int:
        """The days since 1970."""
        raise NotImplementedError

    @property
    def year(self) -> int:
        return _year_month_day(self._days())[0]

    @property
    def month(self) -> int:
        return _year_month_day(self._days())[1]

    @property
    def day(self) -> int:
        return _year_month_day(self._days())[2]

    def _day_of_year(self) -> int:
        return self._days() - _days_before(self.year, 1) + 1

    def weekday(self) -> int:
        return (self._days() + 3) % 7

    def isoweekday(self) -> int:
        return self.weekday() + 1

    def toordinal(self) -> int:
        return self._days() + _EPOCH_ORDINAL

    def isocalendar(self) -> _IsoDate:
        thursday = self._days() - self.weekday() + 3
        year = _year_month_day(thursday)[0]
        return _IsoDate(year, (thursday - _days_before(year, 1)) // 7 + 1, self.isoweekday())

    def _days_with(self, year: Any, month: Any, day: Any) -> int:
        old = _year_month_day(self._days())
        return _days_of(_or(year, old[0]), _or(month, old[1]), _or(day, old[2]))

    def strftime(self, format: str) -> Any:
        return record(Text, "{:{}}", self, format)

    def __bool__(self) -> bool:
        return True

    def __radd__(self: Any, other: Any) -> Any:
        return self + other if isinstance(other, Duration) else _declined(other)


def _or(given: Any, old: int) -> Any:
    return old if given is None else given


@stands_in_for("datetime.date")
class Date(_OnCalendar, _Count):
    """The stand-in of `datetime.date`."""

    @classmethod
    def of(cls, original: Any) -> Self:
        _require_class(original, datetime.date)
        return cls(original.toordinal() - _EPOCH_ORDINAL, "day")

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(datetime.date, name)

    def restore(self, original: Any | None) -> Any:
        return datetime.date.fromordinal(self.toordinal())

    def _days(self) -> int:
        return self.ticks

    def _compared(self, relation: Callable[[Any, Any], Any], other: Any) -> Any:
        return relation(self.ticks, other.ticks) if isinstance(other, Date) else _declined(other)

    def replace(self, year: Any = None, month: Any = None, day: Any = None) -> "Date":
        return Date(self._days_with(year, month, day), "day")

    def timetuple(self) -> _TimeTuple:
        return Datetime(self.ticks * DAY, 0, None).timetuple()

    def __add__(self, other: Any) -> Any:
        return Date(_in_calendar(self.ticks + other.days), "day") if isinstance(other, Duration) else _declined(other)

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, Date):
            return Duration((self.ticks - other.ticks) * DAY, "microsecond")
        return Date(_in_calendar(self.ticks - other.days), "day") if isinstance(other, Duration) else _declined(other)


class _Instant(NamedTuple):
    """The microseconds since 1970, how many the local clock is ahead of those, and the time zone or None."""

    micros: int
    offset: int
    tzinfo: Any


@stands_in_for("datetime.datetime")
class Datetime(_OnCalendar, _Instant):
    """The stand-in of `datetime.datetime`."""

    imitates = "datetime.date"
    is_of_pandas = False

    @classmethod
    def of(cls, original: Any) -> Self:
        _require_class(original, datetime.datetime)
        if original.tzinfo is not None and not isinstance(original.tzinfo, datetime.timezone):
            unsupported("a datetime whose zone may change its offset", "Convert it to UTC in __init__.")
        offset = 0 if original.tzinfo is None else original.utcoffset() // _MICROSECOND
        return cls((original.replace(tzinfo=None) - _EPOCH) // _MICROSECOND - offset, offset, original.tzinfo)

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(datetime.datetime, name)

    def restore(self, original: Any | None) -> Any:
        return (_EPOCH + self.clock() * _MICROSECOND).replace(tzinfo=self.tzinfo)

    def clock(self) -> int:
        """The microseconds since 1970 by the local clock."""
        if self.is_of_pandas and self.micros == NOT_A_TIME:
            raise UnsupportedError("computing with a missing date", "Test it with pd.isna first.")
        return self.micros + self.offset

    def shifted(self, micros: int) -> Any:
        """The moment so much later."""
        if self.tzinfo is not None and not isinstance(self.tzinfo, datetime.timezone):
            unsupported("a step from a date whose zone may change its offset", "Convert it to UTC in __init__.")
        _in_calendar((self.clock() + micros) // DAY)
        return self.__class__(self.micros + micros, self.offset, self.tzinfo)

    def since(self, micros: int) -> Any:
        """A duration of the class that a difference with this moment has."""
        return Duration(micros, "microsecond")

    def _days(self) -> int:
        return self.clock() // DAY

    def _compared(self, relation: Callable[[Any, Any], Any], other: Any) -> Any:
        if not isinstance(other, Datetime):
            return _declined(other)
        if self.micros == NOT_A_TIME or other.micros == NOT_A_TIME:
            return relation is operator.ne
        if (self.tzinfo is None) == (other.tzinfo is None):
            return relation(self.micros, other.micros)
        if relation is operator.eq or relation is operator.ne:
            return relation is operator.ne
        raise TypeError("can't compare offset-naive and offset-aware datetimes")

    @property
    def hour(self) -> int:
        return self.clock() % DAY // HOUR

    @property
    def minute(self) -> int:
        return self.clock() % HOUR // MINUTE

    @property
    def second(self) -> int:
        return self.clock() % MINUTE // SECOND

    @property
    def microsecond(self) -> int:
        return self.clock() % SECOND

    def date(self) -> Date:
        return Date(self._days(), "day")

    def timetuple(self) -> _TimeTuple:
        if self.tzinfo is not None:
            unsupported("timetuple of a date with a time zone", "Read its attributes.")
        year, month, day = _year_month_day(self._days())
        return _TimeTuple(
            year, month, day, self.hour, self.minute, self.second, self.weekday(), self._day_of_year(), -1
        )

    def replace(
        self,
        year: Any = None,
        month: Any = None,
        day: Any = None,
        hour: Any = None,
        minute: Any = None,
        second: Any = None,
        microsecond: Any = None,
    ) -> Any:
        time = _micros_of(
            _or(hour, self.hour), _or(minute, self.minute), _or(second, self.second), _or(microsecond, self.microsecond)
        )
        return self.shifted(self._days_with(year, month, day) * DAY + time - self.clock())

    def __add__(self, other: Any) -> Any:
        return other.shifting(self, other.ticks) if isinstance(other, Duration) else _declined(other)

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Datetime):
            return other.shifting(self, -other.ticks) if isinstance(other, Duration) else _declined(other)
        micros = (self.clock() - self.offset) - (other.clock() - other.offset)
        if (self.tzinfo is None) != (other.tzinfo is None):
            raise TypeError("can't subtract offset-naive and offset-aware datetimes")
        return (other if other.is_of_pandas else self).since(micros)


@replaces(datetime.date)
def _date(year: Any, month: Any, day: Any) -> Date:
    return Date(_days_of(year, month, day), "day")


@replaces(datetime.datetime)
def new_datetime(
    year: Any, month: Any, day: Any, hour: Any = 0, minute: Any = 0, second: Any = 0, microsecond: Any = 0
) -> Datetime:
    return Datetime(_days_of(year, month, day) * DAY + _micros_of(hour, minute, second, microsecond), 0, None)


@replaces(datetime.timedelta)
def _timedelta(
    days: Any = 0,
    seconds: Any = 0,
    microseconds: Any = 0,
    milliseconds: Any = 0,
    minutes: Any = 0,
    hours: Any = 0,
    weeks: Any = 0,
) -> Duration:
    counts = (microseconds, milliseconds, seconds, minutes, hours, days, weeks)
    micros = 0
    rest = 0.0
    for count, length in zip(counts, (1, 1000, SECOND, MINUTE, HOUR, DAY, 7 * DAY), strict=True):
        if not isinstance(count, (int, float)):
            raise TypeError("unsupported type for timedelta component")
        micros += int(count) * length
        if isinstance(count, float):
            part = float(count - int(count)) * length
            micros += int(part)
            rest += part - int(part)
    odd = micros % 2 if rest % 1 == 0.5 else 0  # so that a half goes to the even total
    return Duration(micros - odd + round(rest + odd), "microsecond")


replaces(datetime.datetime.strptime)(evaluated(lambda text, format: datetime.datetime.strptime(text, format)))
replaces(datetime.datetime.fromisoformat)(evaluated(lambda text: datetime.datetime.fromisoformat(text)))
replaces(datetime.date.fromisoformat)(evaluated(lambda text: datetime.date.fromisoformat(text)))
