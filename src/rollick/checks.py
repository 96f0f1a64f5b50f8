"""Checks of single settings. Each takes a name and a value, and returns the value in its plain Python form.

A value that doesn't pass is a `ConfigError` with that name.
"""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from rollick.errors import ConfigError, suggest

T = TypeVar("T", default=Any)
Check: TypeAlias = Callable[[str, Any], T]


def refuse(name: str, value: object, wanted: str) -> ConfigError:
    """The error for a value that isn't what is `wanted`, such as "a whole number"."""
    return ConfigError(f"{name}={value!r} is not valid: it must be {wanted}.")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_whole(value: Any, low: int) -> bool:
    return _is_number(value) and bool(low <= value < math.inf and value == int(value))


def whole(low: int = 1) -> Check[int]:
    """The check of an integer from `low` up. A whole float passes too, since people write `1e5`."""

    def check(name: str, value: Any) -> int:
        if not _is_whole(value, low):
            raise refuse(name, value, f"a whole number, {low} or more")
        return int(value)

    return check


def real(low: float = 0.0, high: float = math.inf, *, above: bool = False, infinite: bool = False) -> Check[float]:
    """The check of a number from `low` (or just `above` it) to `high`, which is finite unless `infinite` is set."""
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


def one_of(*names: str) -> Check[str]:
    """The check of a text that is one of `names`."""

    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in names:
            raise ConfigError(f"{name}={value!r} is not known. {suggest(value, names)}")
        return value

    return check


def optional(inner: Check[T]) -> Check[T | None]:
    """The check of None, or of what `inner` takes."""

    def check(name: str, value: object) -> T | None:
        return None if value is None else inner(name, value)

    return check


def scheduled(inner: Check[float]) -> Check[float | Callable[[float], float]]:
    """The check of a number that `inner` takes, or of a schedule. A schedule's values are checked in use."""

    def check(name: str, value: Any) -> float | Callable[[float], float]:
        return value if callable(value) else inner(name, value)

    return check


def flag(name: str, value: object) -> bool:
    """Check for True or False."""
    if not isinstance(value, bool | np.bool_):
        raise refuse(name, value, "True or False")
    return bool(value)


def mapping(name: str, value: object) -> dict[str, Any]:
    """Check for a mapping whose keys are text, and return a copy. None stands for an empty one."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise refuse(name, value, "a dict whose keys are names")
    return dict(value)


def path(name: str, value: object) -> str:
    """Check for a path that isn't empty, and return it as text, with the home folder in the place of a leading `~`."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise refuse(name, value, "a path")
    expanded = os.path.expanduser(text)
    if expanded != text and os.path.exists(text) and not os.path.exists(expanded):
        # Files that were stored there keep opening, and a run that has its checkpoints there must not start anew.
        literal = os.path.abspath(text)
        warnings.warn(f"{name}={text!r} means {expanded}, but only {literal} exists, so that is used.", stacklevel=2)
        return literal
    return str(expanded)


def anything(name: str, value: T) -> T:
    """Let any value pass. This is for a setting that is checked where it is used."""
    return value


def period(name: str, value: Any) -> int:
    """Check for a number of steps, or SB3's -1 for "never"."""
    if not _is_whole(value, -1) or value == 0:
        raise refuse(name, value, "a whole number, 1 or more, or -1")
    return int(value)


limit = real(above=True, infinite=True)
"""The check of a number above 0 that may be infinite."""
positive = real(above=True)
"""The check of a finite number above 0."""
share = real(0, 1)
"""The check of a number from 0 to 1."""
