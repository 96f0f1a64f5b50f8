"""Attributes by name, copies, clocks, warnings and log records."""

import copy
import dataclasses
import functools
import logging
import operator
import time
import typing
import warnings
from collections import deque
from typing import Any, NamedTuple, Self

import gymnasium

from rollick.envs.translator.library.numbers import NUMBERS
from rollick.envs.translator.library.primitives import (
    attribute,
    copy_instance,
    defer,
    evaluated,
    extra,
    fields,
    is_constant,
    left_out,
    new,
    record,
)
from rollick.envs.translator.library.registry import has_effects, replaces, stands_in_for


@replaces(getattr)
def _getattr(thing: Any, name: str, *default: Any) -> Any:
    if not default:
        return attribute(thing, name)
    try:
        return attribute(thing, name)
    except AttributeError:
        return default[0]


@replaces(hasattr)
def _hasattr(thing: Any, name: str) -> bool:
    try:
        attribute(thing, name)
    except AttributeError:
        return False
    return True


class _Getter(NamedTuple):
    get: Any
    keys: Any

    def __call__(self, thing: Any) -> Any:
        found = tuple(self.get(thing, key) for key in self.keys)
        return found[0] if len(found) == 1 else found


replaces(operator.itemgetter)(lambda *keys: _Getter(operator.getitem, keys))
replaces(operator.attrgetter)(lambda *names: _Getter(getattr, names))
replaces(typing.cast)(lambda typ, val: val)


@stands_in_for("functools.partial")
class _Partial:
    def __init__(self, func: Any, /, *args: Any, **keywords: Any) -> None:
        self.func = func
        self.args = args
        self.keywords = keywords

    @classmethod
    def of(cls, original: Any) -> Self:
        return cls(original.func, *original.args, **original.keywords)

    def restore(self, original: Any | None) -> Any:
        return functools.partial(self.func, *self.args, **self.keywords) if original is None else original

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.func(*self.args, *args, **self.keywords, **keywords)


replaces(functools.partial)(lambda func, /, *args, **keywords: _Partial(func, *args, **keywords))


def member_of_enum(cls: Any, value: Any) -> Any:
    """`cls(value)` for an Enum."""
    if isinstance(value, cls):
        return value
    for member in cls:
        if member.value == value:
            return member
    raise ValueError(f"{value} is not a valid {cls.__name__}")


def replaced_fields(named: Any, /, **changes: Any) -> Any:
    """`named._replace(**changes)` for a named tuple."""
    return type(named)(*(changes.get(name, old) for name, old in zip(named._fields, fields(named), strict=True)))


@evaluated
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.init)


@replaces(dataclasses.replace)
def _replace(thing: Any, /, **changes: Any) -> Any:
    return type(thing)(*(changes.get(name, getattr(thing, name)) for name in _field_names(type(thing))))


@replaces(dataclasses.asdict)
def _asdict(thing: Any) -> Any:
    return {name: _deepcopy(getattr(thing, name)) for name in _field_names(type(thing))}


def _is_immutable(thing: Any) -> Any:
    return isinstance(thing, (NUMBERS, str, range)) or is_constant(thing)


@replaces(copy.copy)
def _copy(x: Any) -> Any:
    if _is_immutable(x) or isinstance(x, tuple):
        return x
    if isinstance(x, (list, deque, dict, set, frozenset)):
        return x.copy()
    return x.__copy__() if hasattr(x, "__copy__") else copy_instance(x, lambda value: value)


@replaces(copy.deepcopy)
def _deepcopy(x: Any) -> Any:
    """An object that is reached twice is copied twice, which Python doesn't do. The check would show the difference."""
    if _is_immutable(x):
        return x
    if isinstance(x, tuple):
        items = tuple(_deepcopy(each) for each in x)
        return items if type(x) is tuple else record(type(x), *items)
    if isinstance(x, (list, deque)):
        made = new(type(x), extra(x))
        for each in x:
            made.append(_deepcopy(each))
        return made
    if isinstance(x, dict):
        made = new(type(x), extra(x))
        for key, value in x.items():
            made[key] = _deepcopy(value)
        return made
    if isinstance(x, (set, frozenset)):
        return x.copy()
    return x.__deepcopy__(None) if hasattr(x, "__deepcopy__") else copy_instance(x, _deepcopy)


@replaces(time.time, time.perf_counter, time.monotonic, time.process_time, time.time_ns, time.perf_counter_ns)
def _clock() -> Any:
    return left_out("the time of day", "Count steps instead, which also makes a run repeatable.")


@replaces(warnings.warn)
@has_effects
def _warn(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    defer(warnings.warn, message, category)


@replaces(gymnasium.logger.warn)
@has_effects
def _warn_as_gymnasium(msg: Any, *args: Any) -> None:
    defer(gymnasium.logger.warn, msg, *args)


@evaluated
def _is_enabled(logger: logging.Logger, level: int) -> bool:
    return logger.isEnabledFor(level)


def _replace_logging(name: str, level: int) -> None:
    @replaces(getattr(logging.Logger, name))
    @has_effects
    def log(logger: logging.Logger, msg: Any, *args: Any) -> None:
        if _is_enabled(logger, level):
            defer(logging.Logger.log, logger, level, msg, *args)

    replaces(getattr(logging, name))(has_effects(lambda msg, *args: log(logging.root, msg, *args)))


for _name in ("debug", "info", "warning", "error", "critical"):
    _replace_logging(_name, getattr(logging, _name.upper()))


@replaces(gymnasium.wrappers.PassiveEnvChecker.step)
def _step_unchecked(self: Any, action: Any) -> Any:
    """The checker only warns, and only of the first calls, which Python makes."""
    return self.env.step(action)


@replaces(gymnasium.wrappers.PassiveEnvChecker.reset)
def _reset_unchecked(self: Any, *, seed: Any = None, options: Any = None) -> Any:
    return self.env.reset(seed=seed, options=options)
