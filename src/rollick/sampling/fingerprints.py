"""A checksum of what an environment holds, to tell whether it has changed or whether another is in the same state.

It covers what Python can see: numbers, text, arrays, random generators, and containers and objects of those. State
within a compiled simulator or another program is beyond it.
"""

import collections
import functools
import gc
import itertools
import logging
import random
import sys
import types
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
"""The types whose values never change."""

_MOST_PARTS = 20_000
_MOST_ITEMS = 1000  # from each end of a long container
_MOST_ELEMENTS = 1_000_000  # of a large array, spread evenly
_WITHOUT_STATE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    functools.partial,
    logging.Logger,
    gymnasium.Space,
    gymnasium.envs.registration.EnvSpec,
)
# These only check and count, and so differ between two environments that behave alike.
_ONLOOKERS = (
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.RecordEpisodeStatistics,
)


def parts_of(env: object) -> Iterator[Any]:
    """The environment and all that it holds, the outermost first, in an order that is the same in every process."""
    seen: dict[int, object] = {}
    waiting = collections.deque([env])
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        part = waiting.popleft()
        if id(part) in seen or type(part) in weakref.ProxyTypes:
            continue
        if not isinstance(part, (*PLAIN, tuple)):
            seen[id(part)] = part
        yield part
        if len(waiting) < _MOST_PARTS:
            waiting += _contents(part)


def _contents(part: Any) -> list[Any]:
    if isinstance(part, PLAIN + _WITHOUT_STATE):
        return []
    if isinstance(part, dict):
        return [*_both_ends(part.keys()), *_both_ends(part.values())]
    if isinstance(part, list | tuple | collections.deque):
        return _both_ends(part)
    if isinstance(part, set | frozenset):
        return sorted((item for item in part if isinstance(item, (*PLAIN, tuple))), key=repr)
    if isinstance(part, np.ndarray):
        return part.flat[:_MOST_ITEMS].tolist() if part.dtype.hasobject else []
    if type(part) in _ONLOOKERS:
        return [part.env]
    if module_of(type(part)).startswith(("rollick.", "torch.")) and not isinstance(part, gymnasium.Env | list):
        return []  # such as a model that serves as an opponent
    if not type(part).__dictoffset__:  # asking for `__dict__` would run any `__getattr__` of its own
        return []
    if module_of(type(part)).startswith("gymnasium.") and isinstance(part, gymnasium.Env):
        return _attribute_values(part)
    attributes = getattr(part, "__dict__", {})
    # Many classes make an attribute only when they first need it, so one that is None counts as absent.
    return [(name, attributes[name]) for name in sorted(attributes, key=str) if attributes[name] is not None]


def _attribute_values(env: object) -> list[Any]:
    """The values of an object with several attributes, without `vars`, which would slow every later access to them."""
    held = [value for value in gc.get_referents(env) if value is not type(env)]
    if len(held) == 1 and isinstance(held[0], dict):  # somebody has called `vars` before
        return [held[0][name] for name in _in_stored_order(held[0], type(env))]
    return held


def _in_stored_order(attributes: dict[str, Any], kind: type) -> list[str]:
    """The names as an object without a dict orders them. Python 3.14 begins with those that the class assigns."""
    if sys.version_info < (3, 14):
        return list(attributes)
    first = [name for name in vars(kind).get("__static_attributes__", ()) if name in attributes]
    return list(dict.fromkeys([*first, *attributes]))


def module_of(kind: type) -> str:
    """The name of a class's module. Some classes of compiled packages have none."""
    return getattr(kind, "__module__", None) or "builtins"


def _both_ends(items: Any) -> list[Any]:
    if len(items) <= 2 * _MOST_ITEMS:
        return list(items)
    return [len(items), *itertools.islice(items, _MOST_ITEMS), *itertools.islice(reversed(items), _MOST_ITEMS)]


def fingerprint(env: object) -> int:
    """The checksum of an environment's present state, with that of its wrappers."""
    checksum = 0
    for part in parts_of(env):
        checksum = zlib.crc32(_as_bytes(part), checksum)
    return checksum


def _as_bytes(part: object) -> bytes | bytearray:
    """What a part adds to the checksum by itself, without its contents."""
    if isinstance(part, bytes | bytearray):
        return part
    if isinstance(part, np.ndarray) and not part.dtype.hasobject:
        if part.size > _MOST_ELEMENTS:
            return part.flat[:: part.size // _MOST_ELEMENTS + 1].tobytes()
        return part.tobytes()
    if isinstance(part, int):
        return hex(part).encode()  # `repr` refuses a very long number
    if isinstance(part, PLAIN):
        return repr(part).encode()
    if isinstance(part, np.random.Generator):
        return repr(part.bit_generator.state).encode()
    if isinstance(part, np.random.RandomState):
        return repr(part.get_state(legacy=False)).encode()
    if type(part) is random.Random:
        return repr(part.getstate()).encode()
    return type(part).__name__.encode()
