"""What an environment's own code mentions: the global random generators, and the attributes that it reads.

The code is read as bytecode, which is the same in every process and needs no source file. Other libraries' is not read.
"""

import dis
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from gc import get_referents
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollick.envs.source import is_env, layers

NUMPY = "np.random"
PYTHON = "random (the module)"
"""The names of the two global generators. Snapshots store them beside those of attributes."""

# These take their randomness from the environment's own generator.
_FRAMEWORKS = frozenset({"gymnasium", "ale_py", "stable_baselines3", "rollick"})
_USUAL_IMPORTS = {"np": np, "numpy": np, "random": random}  # for an import within a function
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_HOLDERS_OF_FUNCTIONS = (
    types.MethodType,
    functools.partial,
    functools.cached_property,
    property,
    staticmethod,
    classmethod,
)
_MOST_OBJECTS = 5000
_MOST_ITEMS = 16  # of a container, unless it is a dict by name, as an object's attributes are
_MOST_NAMES = 256

_GENERATOR_OF = {
    id(value): name
    for name, module, functions in ((NUMPY, np.random, np.random.mtrand), (PYTHON, random, random))
    for value in (
        module,
        vars(module)["random"].__self__,
        *(getattr(functions, key) for key in vars(functions)["__all__"]),
    )
    if not isinstance(value, type)
}
"""By `id`: the two modules, their functions and the objects behind those."""


class Survey(NamedTuple):
    """What was found in the code that an environment and its wrappers refer to.

    Attributes:
        generators: Those of `NUMPY` and `PYTHON` that it mentions.
        read: The attributes whose earlier values it uses. One that is only counted up or appended to is not among them.
        has_own_code: Whether there is any code but that of Gymnasium, ALE and SB3.
        packages: The packages that the environment and its wrappers come from, but for those three.
    """

    generators: frozenset[str]
    read: frozenset[str]
    has_own_code: bool
    packages: frozenset[str]


def survey(env: object) -> Survey:
    """Read the code of an environment of any kind, and of the functions and objects that it holds or names."""
    parts = list(layers(env))
    packages = frozenset(package_of(type(layer)) for layer in parts) - _FRAMEWORKS
    return _Walk(packages, whole_classes=False).through(parts)


def is_global_generator(value: object) -> bool:
    """Whether `value` is `np.random` or `random`, one of their functions, or the generator behind those."""
    return id(value) in _GENERATOR_OF


def package_of(code: type | types.FunctionType) -> str:
    """The name of the top package that defines a class or a function."""
    return str(code.__module__).partition(".")[0]


def is_own(code: type | types.FunctionType, packages: frozenset[str]) -> bool:
    """Whether a class or a function is of one of these packages, or of a module that isn't an installed library."""
    package = package_of(code)
    return package in packages or not _is_library(package)


@functools.cache
def _is_library(package: str) -> bool:
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


@functools.lru_cache(128)
def _survey_methods(kind: type, packages: frozenset[str]) -> Survey:
    """What an object of this class may do once it has been made."""
    walk = _Walk(packages, whole_classes=True)
    return walk.through(walk.members(kind, but="__init__"))


class _Walk:
    """A search from some objects to all that they refer to, which stops at other libraries.

    Unless it takes `whole_classes`, it has each object's class from a cache, since there are many environments.
    """

    def __init__(self, packages: frozenset[str], whole_classes: bool) -> None:
        self._packages = packages
        self._whole_classes = whole_classes
        self._generators: set[str] = set()
        self._read: set[str] = set()
        self._has_own_code = False
        self._seen: dict[int, object] = {}  # it keeps them alive, so that no `id` is used twice

    def through(self, roots: Iterable[object]) -> Survey:
        """Search from `roots`, the nearest objects first."""
        waiting = deque(roots)
        while waiting and len(self._seen) < _MOST_OBJECTS:
            value = waiting.popleft()
            if type(value) not in (bool, int, float, str, types.NoneType) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._visit(value))
        if "rvs" in self._read:  # SciPy's distributions draw from NumPy's global generator
            self._generators.add(NUMPY)
        return Survey(frozenset(self._generators), frozenset(self._read), self._has_own_code, self._packages)

    def members(self, kind: type, but: str = "") -> list[object]:
        """What a class defines or inherits from the user's classes. Notes what the other inherited methods read."""
        self._seen[id(kind)] = kind
        members = []
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if name == but:
                    continue
                if is_own(base, self._packages):
                    members.append(member)
                elif isinstance(member, types.FunctionType) and package_of(base) not in sys.stdlib_module_names:
                    self._read |= _mentions(member.__code__).read
        return members

    def _visit(self, value: Any) -> Iterable[object]:
        """Note what an object shows, and return those that it refers to."""
        kind: Any = type(value)
        if is_global_generator(value):
            self._generators.add(_GENERATOR_OF[id(value)])
            return ()
        if kind is types.FunctionType:
            return self._visit_function(value)
        if issubclass(kind, type):
            return self.members(value) if is_own(value, self._packages) else ()
        if kind is dict:
            is_by_name = isinstance(next(iter(value), None), str)
            return islice(value.values(), _MOST_NAMES if is_by_name else _MOST_ITEMS)
        if kind in (list, tuple):
            return value[:_MOST_ITEMS]  # type: ignore[no-any-return]
        if kind in _HOLDERS_OF_FUNCTIONS:
            return get_referents(value)
        if is_own(kind, self._packages):
            self._has_own_code = True
            if self._whole_classes:
                return get_referents(value)
            methods = _survey_methods(kind, self._packages)
            self._generators |= methods.generators
            self._read |= methods.read
        elif package_of(kind) not in _FRAMEWORKS or not (issubclass(kind, gymnasium.Env) or is_env(value)):
            return ()
        # Unlike `vars`, this doesn't slow every later access to the object's attributes.
        return [held for held in get_referents(value) if held is not kind]

    def _visit_function(self, function: types.FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if not is_own(function, self._packages):
            return
        self._has_own_code = True
        yield function.__defaults__
        yield function.__kwdefaults__
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        enclosed = {name: content for name, cell in cells for content in get_referents(cell)}
        mentions = _mentions(code)
        self._read |= mentions.read
        for is_global, name, attributes in mentions.paths:
            value = function.__globals__.get(name) if is_global else enclosed.get(name, _USUAL_IMPORTS.get(name))
            for attribute in attributes:
                if type(value) is not types.ModuleType:
                    break
                value = vars(value).get(attribute)
            yield value


class _Path(NamedTuple):
    """A variable and the attributes that are taken of it in turn, such as `np.random.normal`."""

    is_global: bool
    name: str
    attributes: list[str]


class _Mentions(NamedTuple):
    paths: list[_Path]
    read: set[str]


@functools.lru_cache(4096)
def _mentions(code: types.CodeType) -> _Mentions:
    """What the code of a function mentions, with that of the functions and comprehensions within it."""
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    mentions = _Mentions(_paths(instructions), _attributes_read(instructions))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _mentions(constant)
            mentions.paths.extend(inner.paths)
            mentions.read.update(inner.read)
    return mentions


def _paths(instructions: list[dis.Instruction]) -> list[_Path]:
    paths: list[_Path] = []
    is_open = False  # whether the last path may go on
    for step in instructions:
        if is_open and step.opname in _LOADS_OF_ATTRIBUTES:
            paths[-1].attributes.append(step.argval)
            continue
        is_open = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in step.opname
        if is_open:
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval  # Python 3.13 loads two at once
            paths.append(_Path(step.opname == "LOAD_GLOBAL", name, []))
    return paths


def _attributes_read(instructions: list[dis.Instruction]) -> set[str]:
    """The attributes that a function reads for more than updating them, and that it hasn't surely set before."""
    lines = [step.positions and step.positions.lineno for step in instructions]
    stores = {
        (line, step.argval) for line, step in zip(lines, instructions, strict=True) if step.opname == "STORE_ATTR"
    }
    read = set()
    loaded = set()
    overwritten = set()
    branch_end = 0  # up to this offset, an instruction may be jumped over
    for line, step, following in zip(lines, instructions, instructions[1:], strict=False):
        name = step.argval
        if step.opcode in dis.hasjrel:
            branch_end = max(branch_end, step.argval)
        elif step.opname == "STORE_ATTR" and step.offset >= branch_end and name not in loaded:
            overwritten.add(name)
        elif step.opname in _LOADS_OF_ATTRIBUTES:
            loaded.add(name)
            is_appended_to = following.opname in _LOADS_OF_ATTRIBUTES and following.argval in ("append", "extend")
            if name not in overwritten and (line, name) not in stores and not is_appended_to:
                read.add(name)
    return read
