"""The stand-ins of pandas's Timestamp and Timedelta, to the microsecond."""

import importlib
from typing import Any, Self

import numpy as np

from rollick.envs.translator.library.dates import (
    DAY,
    HOUR,
    MINUTE,
    NOT_A_TIME,
    SECOND,
    Date,
    Datetime,
    Duration,
    days_in,
    new_datetime,
)
from rollick.envs.translator.library.primitives import evaluated, is_constant
from rollick.envs.translator.library.registry import UnsupportedError, replaces, stands_in_for, unsupported

_DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def pandas() -> Any:
    """The module, which is installed wherever one of its objects exists."""
    return importlib.import_module("pandas")


@evaluated
def is_before_pandas_3() -> bool:
    """Whether pandas has the rules that its version 3 changed."""
    return int(pandas().__version__.partition(".")[0]) < 3


def refuse_nanoseconds() -> None:
    unsupported("a time with nanoseconds", 'Round it in __init__, as with `.round("us")`.')


@stands_in_for("pandas.Timedelta")
class Timedelta(Duration):
    """The stand-in of `pd.Timedelta`."""

    is_of_pandas = True

    @classmethod
    def of(cls, original: Any) -> Self:
        if original.nanoseconds:
            refuse_nanoseconds()
        return cls(*Duration.of(original.to_pytimedelta()))

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(pandas().Timedelta, name)

    def restore(self, original: Any | None) -> Any:
        return pandas().Timedelta(super().restore(None)) if original is None else original

    def shifting(self, moment: Datetime, micros: int) -> Any:
        return _timestamp_of(moment).shifted(micros)

    def to_pytimedelta(self) -> Duration:
        return Duration(self.ticks, self.tick)


@stands_in_for("pandas.Timestamp", "pandas.NaTType")
class Timestamp(Datetime):
    """The stand-in of `pd.Timestamp`, and of `pd.NaT`."""

    is_of_pandas = True

    @classmethod
    def of(cls, original: Any) -> Self:
        if original is pandas().NaT:
            return cls(NOT_A_TIME, 0, None)
        if original.nanosecond:
            refuse_nanoseconds()
        micros = int(original.as_unit("us").asm8.view(np.int64))
        return cls(micros, 0 if original.tz is None else Duration.of(original.utcoffset()).ticks, original.tz)

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(pandas().Timestamp, name)

    def restore(self, original: Any | None) -> Any:
        if original is not None:
            return original
        moment = pandas().Timestamp(np.datetime64(self.micros, "us"))
        return moment if self.tzinfo is None else moment.tz_localize("UTC").tz_convert(self.tzinfo)

    def since(self, micros: int) -> Any:
        return Timedelta(micros, "microsecond")

    @property
    def dayofweek(self) -> int:
        return self.weekday()

    @property
    def dayofyear(self) -> int:
        return self._day_of_year()

    @property
    def week(self) -> int:
        return self.isocalendar().week

    @property
    def quarter(self) -> int:
        return (self.month + 2) // 3

    @property
    def days_in_month(self) -> int:
        return days_in(self.year, self.month)

    @property
    def is_month_start(self) -> bool:
        return self.day == 1

    @property
    def is_month_end(self) -> bool:
        return self.day == self.days_in_month

    @property
    def value(self) -> int:
        return self.micros if self.micros == NOT_A_TIME else self.micros * 1000

    day_of_week = dayofweek
    day_of_year = dayofyear
    weekofyear = week

    def day_name(self) -> str:
        return _DAY_NAMES[self.weekday()]

    def timestamp(self) -> float:
        return (self.clock() - self.offset) / SECOND

    def normalize(self) -> Any:
        return self.shifted(-(self.clock() % DAY))

    def to_pydatetime(self) -> Datetime:
        moment = self.shifted(0)
        return Datetime(moment.micros, moment.offset, moment.tzinfo)


def _timestamp_of(moment: Datetime) -> Timestamp:
    return Timestamp(moment.micros, moment.offset, moment.tzinfo)


@evaluated
def _made_by(name: str, *arguments: Any, **keywords: Any) -> Any:
    if any(argument in ("now", "today") for argument in arguments if isinstance(argument, str)):
        unsupported("the time of day", "Count steps instead, which also makes a run repeatable.")
    return getattr(pandas(), name)(*arguments, **keywords)


def _converted(name: str, value: Any, keywords: Any) -> Any:
    if len(keywords) > 0 or not isinstance(value, (Date, Datetime)):
        return _made_by(name, value, **keywords)
    return Timestamp(value.ticks * DAY, 0, None) if isinstance(value, Date) else _timestamp_of(value)


@replaces("pandas.Timestamp")
def timestamp(*arguments: Any, **keywords: Any) -> Any:
    if len(arguments) == 1:
        return _converted("Timestamp", arguments[0], keywords)
    return _timestamp_of(new_datetime(*arguments, **keywords))


@replaces("pandas.to_datetime")
def _to_datetime(arg: Any, **keywords: Any) -> Any:
    return _converted("to_datetime", arg, keywords)


@evaluated
def _length_of(unit: str) -> int:
    micros, nanos = divmod(pandas().Timedelta(1, unit).value, 1000)
    if nanos:
        refuse_nanoseconds()
    return int(micros)


@replaces("pandas.Timedelta", "pandas.to_timedelta")
def _timedelta(
    value: Any = None,
    unit: Any = None,
    *,
    weeks: Any = 0,
    days: Any = 0,
    hours: Any = 0,
    minutes: Any = 0,
    seconds: Any = 0,
) -> Any:
    if value is None:
        return _in_seconds(_native(weeks) * 7 + _native(days), _native(hours), _native(minutes), _native(seconds))
    if isinstance(value, Duration):
        return Timedelta(value.ticks, value.tick)
    if is_constant(value) or not isinstance(value, (int, np.integer)):
        return _made_by("Timedelta", value, unit)
    return Timedelta(int(value) * _length_of(unit), "microsecond")


def _native(number: Any) -> Any:
    return number.item() if isinstance(number, np.number) else number


def _in_seconds(days: Any, hours: Any, minutes: Any, seconds: Any) -> Timedelta:
    total = (days * 24 + hours) * (HOUR // SECOND) + minutes * (MINUTE // SECOND) + seconds
    if total != int(total):
        raise UnsupportedError("a pd.Timedelta with a fraction of a second", "Round it, or use datetime.timedelta.")
    return Timedelta(int(total) * SECOND, "microsecond")
