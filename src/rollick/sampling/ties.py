"""What ties environments to the script's own process, so that `backend="auto"` must not move them.

An environment in another process has copies of the script's variables. Neither side would see the other's edits.
"""

import argparse
import collections
import dis
import enum
import functools
import itertools
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollick.envs.source import Factory, descends_from
from rollick.sampling.fingerprints import PLAIN, module_of, parts_of

_MOST_VALUES = 10_000
_MOST_ITEMS = 1000  # of one container or array
_CONTAINERS = (dict, list, set, collections.deque)
# Classes by name, so that no package has to be imported for them.
_HANDLES = ("socket", "_IOBase", "Popen", "Connection", "BaseProcess", "Thread", "Socket", "BulletClient")
_STATEFUL = ("Generator", "RandomState", "Random", "Queue", "SimpleQueue", "_local", "Module", "Tensor", "Model")


class _Watched(NamedTuple):
    """A variable or a container, the function that reads it, and what that gave at first."""

    name: str
    read: Callable[[], Iterable[Any]]
    at_first: list[Any]


class ScriptValues:
    """The user's variables and objects that some functions and classes can reach, as they were when those were added.

    Attributes:
        found: The name by which each object was reached, and the object, by its id.
        classes: The user's classes that were reached, and passed over since `enters_classes` is false.
        obstacle: Words for something among them that can't be shared with another process, if there is any.
    """

    def __init__(self, enters_classes: bool) -> None:
        self.found: dict[int, tuple[str, Any]] = {}
        self.classes: list[type] = []
        self.obstacle: str | None = None
        self._enters_classes = enters_classes
        self._watched: list[_Watched] = []

    def add(self, name: str, root: object) -> None:
        """Watch `root`, and all that it reaches."""
        waiting = [(name, root)]
        while waiting and len(self.found) < _MOST_VALUES:
            name, value = waiting.pop()
            if id(value) not in self.found and type(value) not in weakref.ProxyTypes and not isinstance(value, PLAIN):
                self.found[id(value)] = name, value
                waiting += self._enter(name, value)

    def changed(self) -> str | None:
        """The name of something that has changed since it was added, or None."""
        for name, read, at_first in self._watched:
            if _identities(read()) != at_first:
                return name
        return None

    def _watch(self, name: str, read: Callable[[], Iterable[Any]]) -> list[tuple[str, Any]]:
        """Watch the values that `read` gives, and return them under this name."""
        values = list(itertools.islice(read(), _MOST_ITEMS))
        self._watched.append(_Watched(name, read, _identities(values)))
        return [(name, value) for value in values]

    def _enter(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Watch one object, and return those that it leads to, each with a name."""
        if isinstance(value, types.FunctionType):
            return self._enter_function(value)
        if isinstance(value, type):
            return self._enter_class(value)
        if isinstance(value, functools.partial):
            return [(name, part) for part in (value.func, *value.args)] + list(value.keywords.items())
        if isinstance(value, dict):
            return self._watch(name, lambda: itertools.chain([len(value)], *_first(value.items())))
        if isinstance(value, _CONTAINERS):
            return self._watch(name, lambda: itertools.chain([len(value)], value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self._watch(name, lambda: [value.flat[:: value.size // _MOST_ITEMS + 1].tobytes()])
        if isinstance(value, Iterator) or descends_from(value, *_HANDLES, *_STATEFUL):
            self.obstacle = f"they use the script's {type(value).__name__} {name!r}"
            return []
        if isinstance(value, types.SimpleNamespace | argparse.Namespace) or _is_users(module_of(type(value))):
            return [(name, type(value)), (name, getattr(value, "__dict__", None))]
        return [(name, part) for part in _wrapped_by(value)]

    def _enter_function(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        reached = [(function.__name__, value) for value in defaults]
        # A library's wrapper, such as a dataclass's `__repr__`, takes over the `__module__` of what it wraps.
        if not _is_users(function.__globals__.get("__name__", function.__module__)):
            return [("a closure", value) for cell in function.__closure__ or () for value in _read_cell(cell)]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            reached += self._watch_variable(name, functools.partial(_read_cell, cell))
        names = _names_in(function.__code__)
        for name in names.assigned_globals:
            self.obstacle = f"they assign the global variable {name!r}"
        for name in names.globals:
            reached += self._watch_variable(name, functools.partial(_read_entry, function.__globals__, name))
        for module in [value for _, value in reached if isinstance(value, types.ModuleType)]:
            if _is_users(module.__name__):
                for name in names.attributes & vars(module).keys():
                    reached += self._watch_variable(name, functools.partial(_read_entry, vars(module), name))
        return reached

    def _enter_class(self, kind: type) -> list[tuple[str, Any]]:
        if not _is_users(module_of(kind)):
            return []
        if not self._enters_classes:
            self.classes.append(kind)
            return []
        reached: list[tuple[str, Any]] = [(base.__name__, base) for base in kind.__bases__]
        self._watch(kind.__name__, lambda: _class_attributes(kind).values())
        for name, value in _class_attributes(kind).items():
            self._check_variable(name, value)
            reached.append((name, value))
        return reached

    def _watch_variable(self, name: str, read: Callable[[], list[Any]]) -> list[tuple[str, Any]]:
        for value in read():
            self._check_variable(name, value)
        return self._watch(name, read)

    def _check_variable(self, name: str, value: object) -> None:
        """An empty container that an environment's code names is there to be filled, perhaps only much later."""
        if self._enters_classes and isinstance(value, _CONTAINERS) and not value:
            self.obstacle = f"they share the {type(value).__name__} {name!r} with the script"


class Ties:
    """Finds out whether a sampler's environments may be made anew elsewhere. Make it before they are first made."""

    def __init__(self, factories: Sequence[Factory]) -> None:
        self._given = ScriptValues(enters_classes=False)  # what the factories hand to the environments
        self._used = ScriptValues(enters_classes=True)  # what the environments' own code reads
        for factory in factories:
            self._given.add("the factory", factory)
        for kind in self._given.classes:
            self._used.add(kind.__name__, kind)

    def note_envs(self, envs: Sequence[Any]) -> None:
        """Watch what the classes of these environments and their wrappers use."""
        for env in envs:
            while isinstance(env, gymnasium.Wrapper):
                self._used.add(type(env).__name__, type(env))
                env = env.env
            for layer in (env, env.unwrapped):
                self._used.add(type(layer).__name__, type(layer))

    def note_actor(self, function: Callable[..., Any]) -> None:
        """Watch what a function that acts uses, since it would move with the environments."""
        self._given.add("the actor", function)

    def reason_to_stay(self, envs: Sequence[Any]) -> str | None:
        """Why the script would mean something else if these environments were elsewhere, or None."""
        changed = self._given.changed() or self._used.changed()
        if changed is not None:
            return f"they depend on the script's {changed!r}, which changes"
        for env in envs:
            if getattr(env, "render_mode", None) == "human":
                return "they show a window"
            for part in parts_of(env):
                if id(part) in self._given.found:
                    name, _ = self._given.found[id(part)]
                    if is_editable(part):
                        return f"they share the {type(part).__name__} {name!r} with the script"
                    self._used.add(name, part)
        return self._given.obstacle or self._used.obstacle

    def edited(self) -> str | None:
        """The name of something that the environments read, and that the script has changed. None if there is none."""
        return self._used.changed()


def is_editable(value: object) -> bool:
    """Whether `value` is a container or an object of the kind in which scripts keep settings. An array is data."""
    if isinstance(value, (*_CONTAINERS, types.SimpleNamespace, argparse.Namespace)):
        return True
    return _is_users(module_of(type(value))) and not isinstance(value, (*PLAIN, tuple, type)) and not _is_frozen(value)


def open_handle(envs: Sequence[Any]) -> str | None:
    """The class of a file, connection or process that one of the environments holds, or None."""
    for env in envs:
        for part in parts_of(env):
            if not isinstance(part, PLAIN) and descends_from(part, *_HANDLES):
                return type(part).__name__
    return None


def _is_frozen(value: object) -> bool:
    parameters = getattr(type(value), "__dataclass_params__", None)
    return descends_from(value, "Enum") or getattr(parameters, "frozen", False)


def _identities(values: Iterable[Any]) -> list[Any]:
    """A list that equals a later one if the values are the same objects, or equal numbers and texts."""
    return [value if type(value) in PLAIN else id(value) for value in itertools.islice(values, _MOST_ITEMS)]


def _first(items: Iterable[Any]) -> Iterable[Any]:
    return itertools.islice(items, _MOST_ITEMS)


def _read_cell(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable has no value yet
        return []


def _read_entry(namespace: Mapping[str, Any], name: str) -> list[Any]:
    return [namespace[name]] if name in namespace else []


def _class_attributes(kind: type) -> dict[str, Any]:
    """A class's methods and variables, without Python's own entries and Gymnasium's `metadata`."""
    return {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, types.FunctionType) or not _is_bookkeeping(kind, name)
    }


def _is_bookkeeping(kind: type, name: str) -> bool:
    is_of_enum = issubclass(kind, enum.Enum) and name.startswith("_")
    return is_of_enum or name.startswith("__") or name in ("metadata", "_field_defaults")


def _wrapped_by(value: object) -> Sequence[Any]:
    """What an object that never changes stands for or holds."""
    if isinstance(value, tuple):
        return value[:_MOST_ITEMS]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, gymnasium.envs.registration.EnvSpec):
        return [value.entry_point]
    return []


class _Names(NamedTuple):
    """The names that some code uses."""

    globals: set[str]
    assigned_globals: set[str]
    attributes: set[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(), set(), set(code.co_names))
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.globals.add(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL":
            names.assigned_globals.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(names, _names_in(constant), strict=True):
                own.update(inner)
    return names


@functools.cache
def _is_users(module_name: str | None) -> bool:
    """Whether a module is the script or one of the user's own, as opposed to Python's or an installed package's."""
    package = (module_name or "builtins").partition(".")[0]
    if package == "__main__":
        return True
    if package == "rollick" or package in sys.stdlib_module_names:
        return False
    module = sys.modules.get(module_name or "") or sys.modules.get(package)
    path = getattr(module, "__file__", None) or ""
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith(sysconfig.get_path("purelib"))
    return not is_installed
