"""An environment's arguments and attributes in a few words each, to notice that a restored one is not the same."""

import functools
import hashlib
import inspect
import itertools
import operator
import os
import random
import time
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollick.envs.source import layers
from rollick.envs.survey import Survey, is_own, package_of

Summaries = dict[str, str]
"""A short text for each value, by a name such as "PendulumEnv.g". It differs if the value does."""

_ONLOOKERS = frozenset(
    {"PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics", "Monitor", "VecMonitor", "RecordVideo"}
    | {"RenderCollection", "HumanRendering", "OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"}
)
"""The wrappers that change nothing in a run."""
_FOR_SHOW = ("render", "screen", "window", "verbose", "metadata", "spec")  # how the names begin that don't matter
_NO_CONSTANTS = ("state", "steps_beyond_terminated", "clock", "isopen")  # of Gymnasium's classic control
_UNKNOWN = object()
_LONGEST_TEXT = 60
_MOST_ITEMS = 16  # from each end of a container
_MOST_ELEMENTS = 4096  # of an array, spread evenly
_MOST_VALUES = 256  # within one attribute
_DEEPEST = 4
_MONTH_SECONDS = 30 * 86_400


class Describer:
    """Summarises one environment and its wrappers. Values that say nothing of it, such as connections, are left out."""

    def __init__(self, env: Any, survey: Survey) -> None:
        self._env = env
        self._survey = survey
        self._values_left = 0
        self._declared_by_class: dict[type, dict[str, object]] = {}

    def arguments(self) -> Summaries:
        """What the environment is, and what it was made with, as far as it and its wrappers have kept that."""
        named = list(self._named_layers())
        base = named[-1][1]
        values: dict[str, object] = {}
        spec = getattr(base, "spec", None)
        if isinstance(spec, EnvSpec):
            values["the id"] = spec.id
        for label, layer in named:
            given = {name: getattr(layer, name, default) for name, default in self._declared(type(layer)).items()}
            given |= getattr(layer, "_saved_kwargs", {}) | getattr(layer, "_ezpickle_kwargs", {})
            if layer is base and isinstance(spec, EnvSpec):
                given |= spec.kwargs
            values |= _labelled(label, given)
        return {"its list of classes": ", ".join(label for label, _ in named)} | self._summaries(values)

    def attributes(self) -> Summaries:
        """The attributes that the user's own classes read, and that may therefore decide what comes next."""
        values: dict[str, object] = {}
        for label, layer in self._named_layers():
            if self._is_users(type(layer)):
                values |= _labelled(label, self._attributes_of(layer))
        return self._summaries(values)

    def _named_layers(self) -> Iterator[tuple[str, Any]]:
        counts: dict[str, int] = {}
        for layer in layers(self._env):
            name = type(layer).__name__
            if name not in _ONLOOKERS:
                counts[name] = counts.get(name, 0) + 1
                yield name if counts[name] == 1 else f"{name} {counts[name]}", layer

    def _is_users(self, kind: type) -> bool:
        return is_own(kind, self._survey.packages - {"pettingzoo", "supersuit"})

    def _declared(self, kind: type) -> dict[str, object]:
        """The attributes that may hold a class's arguments, going by their names, each with a value for its absence."""
        if kind not in self._declared_by_class:
            self._declared_by_class[kind] = {
                name: value
                for name, value in _parameters_of(kind).items()
                if name in self._survey.read or not self._is_users(kind)
            }
        return self._declared_by_class[kind]

    def _attributes_of(self, holder: object) -> dict[str, object]:
        """Those attributes of an object and of its classes that the environment's code reads."""
        values: dict[str, object] = {}
        for base in reversed(type(holder).__mro__):
            if self._is_users(base):
                values |= {name: value for name, value in vars(base).items() if not _is_code(value)}
        values |= getattr(holder, "__dict__", {})
        return {name: values[name] for name in sorted(values.keys() & self._survey.read) if name[:2] != "__"}

    def _summaries(self, values: Mapping[str, object]) -> Summaries:
        summaries = {}
        for name, value in values.items():
            self._values_left = _MOST_VALUES
            text = self._text(value, depth=0)
            if text is not None:
                summaries[name] = text if len(text) <= _LONGEST_TEXT else f"{text[:40]}... ({_digest(text.encode())})"
        return summaries

    def _text(self, value: Any, depth: int) -> str | None:
        """A value as text. None for one that can't be looked into, or that differs in every process."""
        self._values_left -= 1
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str | Enum | range | itertools.count):
            return None if _is_of_this_process(value) else ascii(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            if value.size <= 4:
                return str(value.tolist())
            spread = value.flat[:: -(-value.size // _MOST_ELEMENTS)]
            return f"an array {value.shape} ({_digest(spread.tobytes())})"
        if depth == _DEEPEST or self._values_left < 0:
            return None
        parts = self._parts(value)
        if parts is None:
            return None
        return "[" + ", ".join(self._text(part, depth + 1) or "?" for part in parts) + "]"

    def _parts(self, value: Any) -> Iterable[object] | None:
        """The values that stand for a compound one, or None if it is no such thing."""
        if isinstance(value, dict):
            value = list(value.items())
        elif isinstance(value, set | frozenset):
            value = sorted(repr(item) if isinstance(item, int | float | str | tuple) else "" for item in value)
        if isinstance(value, list | tuple | deque):
            if len(value) <= 2 * _MOST_ITEMS:
                return list(value)
            return [len(value), *(value[place] for place in range(-_MOST_ITEMS, _MOST_ITEMS))]
        if isinstance(value, np.random.Generator):
            return [value.bit_generator.state]
        if isinstance(value, types.GeneratorType):
            return [value.gi_frame and dict(value.gi_frame.f_locals)]  # since Python 3.13, those are a proxy
        if isinstance(value, Iterator) and package_of(type(value)) == "builtins":
            return [operator.length_hint(value)]
        if any(value is layer for layer in layers(self._env)) or isinstance(value, random.Random):
            return None
        if self._is_users(type(value)):
            return self._attributes_of(value).items()
        if type(value).__name__ == "RunningMeanStd":
            return list(vars(value).items())
        return None


@functools.lru_cache(128)
def _parameters_of(kind: type[Any]) -> dict[str, object]:
    """The parameters of a class. Gymnasium's environments have their defaults, since `make` records all others."""
    if not inspect.isfunction(kind.__init__):
        return {}
    is_gymnasiums = kind.__module__.startswith("gymnasium.envs.")
    parameters: dict[str, object] = {}
    if kind.__module__.startswith("gymnasium.envs.classic_control"):  # scripts assign to their constants
        parameters = {name: _UNKNOWN for name in kind.__init__.__code__.co_names if name not in _NO_CONSTANTS}
    for parameter in list(inspect.signature(kind.__init__).parameters.values())[1:]:
        has_default = is_gymnasiums and parameter.default is not parameter.empty
        parameters[parameter.name] = parameter.default if has_default else _UNKNOWN
    # A property may do anything.
    return {name: value for name, value in parameters.items() if not _is_code(getattr(kind, name, None))}


def _labelled(label: str, values: Mapping[str, object]) -> dict[str, object]:
    """The values that matter, each under a name that tells whose it is."""
    return {f"{label}.{name}": value for name, value in values.items() if not name.lstrip("_").startswith(_FOR_SHOW)}


def _is_code(member: object) -> bool:
    return callable(member) or hasattr(member, "__get__")


def _is_of_this_process(value: object) -> bool:
    """Whether a number is the process's id, or a recent reading of the clock."""
    if type(value) is int:
        return value == os.getpid()
    return type(value) is float and abs(value - time.time()) < _MONTH_SECONDS


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A phrase for each name that has another summary now. One that either side lacks can't be compared."""
    return [f"{name} was {text} and is now {now[name]}" for name, text in before.items() if now.get(name, text) != text]
