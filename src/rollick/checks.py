"""Checks of single settings. Each returns the value in its plain Python form, or raises `ConfigError`."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollick.errors import ConfigError, suggest

Check = Callable[[str, Any], Any]


def refuse(name: str, value: Any, wanted: str) -> ConfigError:
    return ConfigError(f"{name}={value!r} is not valid: it must be {wanted}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole(low: int = 1) -> Check:
    """An integer from `low` up. A whole float passes too, since people write `1e5`."""

    def check(name: str, value: Any) -> int:
        if not (_is_number(value) and low <= value < math.inf and value == int(value)):
            raise refuse(name, value, f"a whole number, {low} or more")
        return int(value)

    return check


def real(low: float = 0.0, high: float = math.inf, *, above: bool = False, infinite: bool = False) -> Check:
    """A number from `low` (or just `above` it) to `high`, finite unless `infinite` is set."""
    wanted = "a number" if infinite else "a finite number"
    if low > -math.inf:
        wanted += f" above {low:g}" if above else f" of at least {low:g}"
    if high < math.inf:
        wanted += f" and at most {high:g}"

    def check(name: str, value: Any) -> float:
        in_range = _is_number(value) and low <= value <= high and not (above and value == low)
        if not (in_range and (infinite or math.isfinite(value))):
            raise refuse(name, value, wanted)
        return float(value)

    return check


def one_of(*names: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise ConfigError(f"{name}={value!r} is not known. {suggest(value, names)}")
        return value

    return check


def optional(inner: Check) -> Check:
    return lambda name, value: None if value is None else inner(name, value)


def scheduled(inner: Check) -> Check:
    """A constant, or a function of the share of training that remains. Its values are checked in use."""
    return lambda name, value: value if callable(value) else inner(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refuse(name, value, "True or False")
    return bool(value)


def mapping(name: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise refuse(name, value, "a dict whose keys are names")
    return dict(value)


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not isinstance(os.fspath(value), str) or not os.fspath(value):
        raise refuse(name, value, "a path")
    return str(os.fspath(value))


def anything(name: str, value: Any) -> Any:
    """For a setting that is checked where it is used."""
    return value


def period(name: str, value: Any) -> int:
    """A number of steps, or SB3's -1 for "never"."""
    if not (_is_number(value) and (value == -1 or (1 <= value < math.inf and value == int(value)))):
        raise refuse(name, value, "a whole number, 1 or more, or -1")
    return int(value)


limit = real(above=True, infinite=True)
positive = real(above=True)
share = real(0, 1)
