"""Finding all the Python that a trace may freeze, so that a `Watch` can look after it.

A module is taken whole: its children, parameters, hooks and attributes. From the user's functions, the survey follows
closures, and the globals and attributes whose names their code has. A label says how a message names each thing.
"""

import collections
import functools
import itertools
import queue
import random
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rollick.engines.fused.origins import is_users_file, is_users_module
from rollick.spaces.tree import Array

PLAIN_TYPES = (int, float, str, bytes, bool, type(None), np.generic)
"""The types whose values hold nothing further, and are compared by equality."""
ABSENT = object()
"""Stands for the value of a key or a variable that has none."""

RandomGenerator = random.Random | np.random.Generator | np.random.RandomState

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_MODULE_HOOKS = tuple(f"_{kind}" for kind in _HOOK_KINDS)
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NOT_OF_A_CALL = frozenset({"build_memory"})  # methods of a module that no forward pass runs
_LOOKUPS_BY_TEXT = frozenset({"getattr", "attrgetter", "__getattribute__"})
_MOST_FOLLOWED = 1000  # items of one container


class Attribute(NamedTuple):
    """A key of a dict, such as an object's attributes or a module's globals."""

    label: str
    holder: MutableMapping[Any, Any]
    key: Any


class Namespace(NamedTuple):
    """The attributes of an object, a class or a Python module. Only those that the code names are followed."""

    label: str
    holder: MutableMapping[str, Any]
    is_users_object: bool


class SeenContainer(NamedTuple):
    """A dict, list, set or deque, with a shallow copy: a dict for a dict, and else a list."""

    label: str
    container: Any
    copy: dict[Any, Any] | list[Any]


class SeenCell(NamedTuple):
    """A variable of a closure, with the value that it had."""

    label: str
    cell: types.CellType
    value: object


class SeenResult(NamedTuple):
    """A function that reads some state, such as an array's checksum, with what it returned."""

    label: str
    read: Callable[[], object]
    value: object


def cell_value(cell: types.CellType) -> object:
    """The value of a closure's variable, or ABSENT."""
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _read_property(read: Callable[[object], object], owner: Callable[[], object]) -> object:
    """A property of an object that is held weakly, or ABSENT if that is gone."""
    alive = owner()
    return ABSENT if alive is None else read(alive)


def _checksum(array: Array) -> int:
    return zlib.crc32(array.tobytes())


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object whose class has `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._slots = {
            name: member
            for kind in type(owner).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, types.MemberDescriptorType)
        }

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Survey:
    """Everything that can be reached from some objects, with the values that it has when the survey is made.

    Args:
        roots: The objects, by their labels.
        names: Those of their attributes that the library may look up, such as the methods that a user overrides.

    Attributes:
        has_users_code: Whether any function of the user's was found.
        names: The given names, and all that the user's code has.
        attributes: Each attribute or global with one of the `names`, and its value, by its holder's id and its key.
        floats: The `attributes` of the user's objects that are floats.
        hooks: The forward hooks of modules.
        labels: Those of the tensors, by id.
        results: The checksums of arrays, and the library's properties that change during a run.
        generators: The random generators of Python's and NumPy's, the global ones included.
    """

    def __init__(self, roots: Mapping[str, object], names: Iterable[str]) -> None:
        self.has_users_code = False
        self.names = set(names)
        self.attributes: dict[tuple[int, str], tuple[Attribute, object]] = {}
        self.floats: list[Attribute] = []
        self.hooks: list[Attribute] = []
        self.namespaces: list[Namespace] = []
        self.containers: list[SeenContainer] = []
        self.cells: list[SeenCell] = []
        self.results: list[SeenResult] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.labels: dict[int, str] = {}
        self.generators: list[RandomGenerator] = [
            random.random.__self__,  # type: ignore[attr-defined]
            np.random.mtrand._rand,  # noqa: SLF001 (NumPy has no public name for its global generator)
        ]
        self._seen: dict[int, object] = {}  # kept alive, so that nothing else takes their ids
        self._properties: list[tuple[str, str, Callable[[], object]]] = []  # the name, label and reader of each
        self._names_in_code = set(self.names)  # `names`, without those that the code has only as text
        for kind in _HOOK_KINDS:
            self._visit(f"torch's global {kind}", getattr(nn.modules.module, f"_global_{kind}"))
        for label, root in roots.items():
            self._visit(label, root)
        self._follow_names()
        self._seen.clear()  # a survey must not keep a model alive

    def _visit(self, label: str, value: object) -> None:
        """Note a value by its type, and go on to what it holds."""
        if isinstance(value, PLAIN_TYPES) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.labels[id(value)] = label
            self._visit(f"the hooks of {label}", value._backward_hooks)  # noqa: SLF001 (torch has no public form)
        elif isinstance(value, np.ndarray):
            self.results.append(SeenResult(label, functools.partial(_checksum, value), _checksum(value)))
        elif isinstance(value, nn.Module):
            self._visit_module(label, value)
        elif isinstance(value, dict | list | tuple | set | collections.deque):
            self._visit_container(label, value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._visit(label, value.__func__)
            self._visit(label, value.__self__)
        elif isinstance(value, functools.partial):
            self._visit(label, (value.func, value.args, value.keywords))
        elif isinstance(value, property):
            self._visit(label, value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(label, value.__func__)
        elif isinstance(value, queue.Queue):
            self._visit(label, value.queue)
        elif isinstance(value, RandomGenerator):
            self.generators.append(value)
        elif isinstance(value, type | types.ModuleType):
            self._visit_definitions(label, value)
        else:
            self._visit_object(label, value)

    def _visit_definitions(self, label: str, owner: type | types.ModuleType) -> None:
        """Note a class or a Python module, if it is the user's."""
        module_name = owner.__module__ if isinstance(owner, type) else owner.__name__
        if is_users_module(module_name):
            self.namespaces.append(Namespace(owner.__name__, vars(owner), is_users_object=False))
            self._visit(label, getattr(owner, "__bases__", None))

    def _visit_object(self, label: str, value: object) -> None:
        is_users = is_users_module(type(value).__module__)
        if hasattr(value, "__dict__"):
            self.namespaces.append(Namespace(label, vars(value), is_users))
            self._visit(label, vars(value).get("__wrapped__"))
        if is_users and hasattr(value, "__slots__"):
            self.namespaces.append(Namespace(label, _Slots(value), is_users))
        self._visit(label, type(value))
        self._visit_properties(label, value)
        if callable(value):
            self.names.add("__call__")

    def _visit_module(self, label: str, module: nn.Module) -> None:
        attributes = vars(module)
        self.containers.append(SeenContainer(label, attributes, dict(attributes)))
        self.modules.append(module)
        self._visit_properties(label, module)
        for hooks in (module._forward_hooks, module._forward_pre_hooks):  # noqa: SLF001 (torch has no public form)
            self.hooks += [Attribute(label, hooks, key) for key in hooks]
        is_users = is_users_module(type(module).__module__)
        for key, value in attributes.items():
            if key in _MODULE_PARTS:
                self._visit(label, value)
            elif key in _MODULE_HOOKS or not (is_users or key in _OF_EVERY_MODULE):
                self._visit(f"{label}.{key}", value)
        if not is_users:
            return
        # What else a user's module holds is followed if its code names it. The library may call any of its methods.
        self.namespaces.append(Namespace(label, attributes, is_users))
        self._visit(label, type(module))
        for kind in type(module).__mro__:
            if is_users_module(kind.__module__):
                self.names.update(key for key in vars(kind) if not key.startswith("__") and key not in _NOT_OF_A_CALL)
        self.names.add("__call__")

    def _visit_properties(self, label: str, owner: object) -> None:
        """Note the properties that change during a run, which the library's classes list in `moving_properties`.

        That maps the name that code would have for each to a function of the object.
        """
        for name, read in getattr(type(owner), "moving_properties", {}).items():
            self._properties.append(
                (name, f"{label}.{name}", functools.partial(_read_property, read, weakref.ref(owner)))
            )

    def _visit_container(self, label: str, container: Iterable[Any]) -> None:
        items: Iterable[tuple[object, object]]
        if isinstance(container, dict):
            self.containers.append(SeenContainer(label, container, dict(container)))
            items = container.items()
        else:
            if not isinstance(container, tuple):
                self.containers.append(SeenContainer(label, container, list(container)))
            items = enumerate(container)
        for key, value in itertools.islice(items, _MOST_FOLLOWED):
            self._visit(f"{label}.{key}", value)

    def _visit_function(self, function: types.FunctionType) -> None:
        """If a function is the user's, note its names, and follow its globals, closure and defaults."""
        self._visit(function.__qualname__, getattr(function, "__wrapped__", None))
        if not is_users_file(function.__code__.co_filename):
            return
        self.has_users_code = True
        codes = [function.__code__]
        for code in codes:  # the list grows by the functions and comprehensions within
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            self.names.update(code.co_names)
            self._names_in_code.update(code.co_names)
            self.names.update(text for text in code.co_consts if isinstance(text, str))  # as for getattr
            for name in code.co_names:
                if name in function.__globals__:
                    self._add(Attribute(f"the global {name}", function.__globals__, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            label = f"the variable {name}"
            self.cells.append(SeenCell(label, cell, cell_value(cell)))
            self._visit(label, cell_value(cell))
        self._visit(f"the defaults of {function.__qualname__}", (function.__defaults__, function.__kwdefaults__))

    def _add(self, attribute: Attribute) -> bool:
        """Note an attribute and visit its value, unless it is known already. Returns whether it was new."""
        label, holder, key = attribute
        if (id(holder), key) in self.attributes:
            return False
        self.attributes[id(holder), key] = attribute, holder[key]
        self._visit(label, holder[key])
        return True

    def _follow_properties(self) -> None:
        """Note the value of each property that the code may read, and visit it.

        Text counts only where the code looks attributes up by text, since `now("num_timesteps")` reads no property.
        """
        names = self.names if self._names_in_code & _LOOKUPS_BY_TEXT else self._names_in_code
        named = [entry for entry in self._properties if entry[0] in names]
        self._properties = [entry for entry in self._properties if entry[0] not in names]
        for _, label, read in named:
            value = read()
            self.results.append(SeenResult(label, read, value))
            self._visit(label, value)

    def _follow_names(self) -> None:
        """Add the attributes that have one of the names, until none is new: each may be a function with more names."""
        count = -1
        while count != len(self.attributes) + len(self.results):
            count = len(self.attributes) + len(self.results)
            self._follow_properties()
            for label, holder, is_users_object in self.namespaces:
                for key in sorted(self.names.intersection(holder) - {"training"}):
                    attribute = Attribute(f"{label}.{key}", holder, key)
                    is_new = self._add(attribute)
                    if is_new and is_users_object and isinstance(holder[key], float):
                        self.floats.append(attribute)
