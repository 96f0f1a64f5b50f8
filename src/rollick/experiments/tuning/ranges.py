"""The values that the search may give one setting: a list of choices, or a range of numbers.

Optuna sees a coordinate for each: the index of a choice, or the number itself.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from rollick import checks
from rollick.errors import ConfigError, suggest
from rollick.experiments.config.values import meaning, spelt
from rollick.learning.schedules import LinearSchedule

_DIGITS = 3  # more would only make the settings harder to read
_RANGE_KEYS = ("low", "high", "log", "decay")


@dataclass(frozen=True)
class Choices:
    """One of a list of values. Numbers are in rising order, so that the search can take neighbours to be alike."""

    values: tuple[Any, ...]

    @classmethod
    def of(cls, *values: object) -> "Choices":
        """These values, sorted if they are all numbers."""
        numbers = [value for value in values if _is_number(value)]
        return cls(tuple(sorted(numbers)) if len(numbers) == len(values) else values)

    @property
    def _is_ordered(self) -> bool:
        return all(map(_is_number, self.values))

    def distribution(self) -> BaseDistribution:
        """Optuna's description of the coordinate."""
        if self._is_ordered:
            return IntDistribution(0, len(self.values) - 1)
        return CategoricalDistribution(range(len(self.values)))

    def value_at(self, coordinate: float) -> Any:
        """The setting's value at a coordinate."""
        return self.values[int(coordinate)]

    def centre(self) -> float:
        """The coordinate of the middle one of numbers, or of the first of other values."""
        return len(self.values) // 2 if self._is_ordered else 0

    def nearest(self, value: object) -> float:
        """The coordinate of the choice that is most like `value`, or else the centre."""
        if self._is_ordered and _is_number(value):
            distances = [abs(choice - value) for choice in self.values]
            return distances.index(min(distances))
        return self.values.index(value) if value in self.values else self.centre()

    def extremes(self) -> tuple[Any, ...]:
        """The values to check. If a setting takes these, it takes all."""
        return self.values

    def as_json(self) -> object:
        """The entry of a file that gives these choices."""
        return spelt(list(self.values))


@dataclass(frozen=True)
class Range:
    """A number from `low` to `high`. It is whole if both are of type int.

    Attributes:
        log: Search its logarithm, so that every factor of ten gets equal attention.
        decay: The number is the start of a schedule that falls linearly to zero.
    """

    low: float
    high: float
    log: bool = False
    decay: bool = False

    @classmethod
    def parse(cls, name: str, given: Mapping[str, object]) -> "Range":
        """The range for the setting `name`, from a mapping such as `{low: 1e-4, high: 1e-2, log: true}`."""
        entries = meaning(given, quoted_too=True)
        for key in entries:
            if key not in _RANGE_KEYS:
                raise ConfigError(f"The range of {name} has no key {key!r}. {suggest(key, _RANGE_KEYS)}")
        if "low" not in entries or "high" not in entries:
            raise ConfigError(f"The range of {name} needs both low and high.")
        low = entries["low"]
        high = entries["high"]
        if checks.real(-math.inf)(f"{name}.low", low) >= checks.real(-math.inf)(f"{name}.high", high):
            raise ConfigError(f"The range of {name} needs a low below its high. For one value, write `{name}: {low}`.")
        log = checks.flag(f"{name}.log", entries.get("log", False))
        if log and low <= 0:
            raise ConfigError(f"The range of {name} has log, so its low must be above 0.")
        return cls(low, high, log, checks.flag(f"{name}.decay", entries.get("decay", False)))

    @property
    def is_whole(self) -> bool:
        """Whether only whole numbers are tried."""
        return isinstance(self.low, int) and isinstance(self.high, int)

    def distribution(self) -> BaseDistribution:
        """Optuna's description of the coordinate."""
        if self.is_whole:
            return IntDistribution(int(self.low), int(self.high), log=self.log)
        return FloatDistribution(self.low, self.high, log=self.log)

    def value_at(self, coordinate: float) -> Any:
        """The setting's value at a coordinate."""
        number = coordinate
        if not self.is_whole:
            digits = _DIGITS
            if not self.log:  # a range such as 0.99 to 0.999 needs more
                digits += max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
            number = self._within(float(f"{coordinate:.{digits}g}"))
        return LinearSchedule(number) if self.decay else number

    def centre(self) -> float:
        """The coordinate halfway between the ends."""
        return self._within(math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2)

    def nearest(self, value: object) -> float:
        """The coordinate that is most like `value`, or else the centre."""
        if isinstance(value, LinearSchedule):
            value = value.start
        return self._within(value) if _is_number(value) else self.centre()

    def extremes(self) -> tuple[Any, ...]:
        """The values to check. If a setting takes these, it takes all."""
        return self.value_at(self.low), self.value_at(self.centre()), self.value_at(self.high)

    def as_json(self) -> object:
        """The entry of a file that gives this range."""
        return {"low": self.low, "high": self.high} | {key: True for key in ("log", "decay") if getattr(self, key)}

    def _within(self, number: float) -> float:
        number = min(max(number, self.low), self.high)
        return round(number) if self.is_whole else float(number)


Dimension: TypeAlias = Choices | Range


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
