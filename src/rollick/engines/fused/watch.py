"""Watching all the Python that a trace froze, so that a change to it never goes unnoticed.

A module is watched whole: its children, parameters, hooks and attributes. From the user's functions, the watch follows
closures, and the globals and attributes whose names their code has. Tensors are watched by where they lie, since
programs read their values afresh at every step.
"""

import collections
import contextlib
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.origins import is_users_file, is_users_module

T = TypeVar("T")

_PLAIN = (int, float, str, bytes, bool, type(None), np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_NOT_OF_A_CALL = frozenset({"build_memory"})
_MOST_FOLLOWED = 1000  # items of one container
_MOST_COMPARED = 4096  # elements of one array, spread evenly
_ABSENT = object()


class Attribute(NamedTuple):
    """A key of a dict, such as an object's attributes or a module's globals."""

    label: str
    holder: MutableMapping[str, Any]
    key: str


def equal(old: Any, new: Any) -> bool:
    """Whether they are one object, or the same number or text."""
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and bool(old == new))


def _sample(array: Any) -> bytes:
    return array.flat[:: max(1, array.size // _MOST_COMPARED)].tobytes()  # type: ignore[no-any-return]


def _place(tensor: Tensor) -> tuple[int, bool, int]:
    return tensor.data_ptr(), tensor.requires_grad, len(tensor._backward_hooks or ())


def _generator_state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return repr(hash(generator.getstate()) if isinstance(generator, random.Random) else generator.get_state()[1:3])


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


class Watch:
    """
    Args:
        roots: Objects by the names that messages give them.
        names: Those of their attributes that the library may look up, such as the methods that a user overrides.

    Attributes:
        has_users_code: Whether any of the user's was found. It may read what changes at any time.
        floats: The float attributes of the user's objects that their code names.
    """

    def __init__(self, roots: dict[str, Any], names: Iterable[str] = ()) -> None:
        self.has_users_code = False
        self.floats: list[Attribute] = []
        self._names = set(names)
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # each with a copy
        self._attributes: dict[tuple[int, str], tuple[Attribute, Any]] = {}
        self._objects: list[tuple[str, Any, bool]] = []  # the attributes of each, and whether it is the user's
        self._tensors: list[tuple[str, Tensor]] = []
        self._others: list[tuple[str, Callable[[], Any], Any]] = []  # a function, and what it returned
        self._cells: list[tuple[str, types.CellType, Any]] = []
        self._generators: list[Any] = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
        self._inputs: dict[tuple[int, str], Tensor] = {}
        for kind in _GLOBAL_HOOKS:
            self._visit(f"torch's global {kind}", getattr(nn.modules.module, f"_global_{kind}"))
        for label, root in roots.items():
            self._visit(label, root)
        self._follow_names()
        self._places = [_place(tensor) for _, tensor in self._tensors]
        self._generator_states = list(map(_generator_state, self._generators)) if self.has_users_code else []
        self._empties = [container for _, container, copy in self._containers if not copy]
        filled = [container for _, container, copy in self._containers if copy]
        self._views = [own.values() if isinstance(own, dict) else own for own in filled]
        self._flat = list(itertools.chain.from_iterable(self._views))

    def names(self, owner: Any, name: str) -> bool:
        """Whether the user's code may read this attribute of an object."""
        return (id(vars(owner)), name) in self._attributes

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._tensors.append((label, value))
        elif isinstance(value, np.ndarray):
            self._others.append((label, functools.partial(_sample, value), _sample(value)))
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
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit(label, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, type | types.ModuleType):
            if is_users_module(value.__module__ if isinstance(value, type) else value.__name__):
                self._objects.append((value.__name__, vars(value), False))
                self._visit(label, getattr(value, "__bases__", None))
        elif hasattr(value, "__dict__"):
            self._objects.append((label, vars(value), is_users_module(type(value).__module__)))
            self._visit(label, type(value))
            if callable(value):
                self._names.add("__call__")
            self._visit(label, vars(value).get("__wrapped__"))

    def _visit_module(self, label: str, module: nn.Module) -> None:
        self._containers.append((label, vars(module), dict(vars(module))))
        self._others.append((f"the class of {label}", functools.partial(type, module), type(module)))
        for key, value in vars(module).items():
            self._visit(label if key in ("_modules", "_parameters", "_buffers") else f"{label}.{key}", value)
        if is_users_module(type(module).__module__):
            self._objects.append((label, vars(module), True))
            self._visit(label, type(module))
            for kind in type(module).__mro__:
                if is_users_module(kind.__module__):
                    self._names.update(key for key in vars(kind) if key[:2] != "__" and key not in _NOT_OF_A_CALL)
            self._names.add("__call__")

    def _visit_container(self, label: str, container: Any) -> None:
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            self._containers.append((label, container, dict(container) if is_dict else list(container)))
        for key, value in itertools.islice(container.items() if is_dict else enumerate(container), _MOST_FOLLOWED):
            self._visit(f"{label}.{key}", value)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._visit(function.__qualname__, getattr(function, "__wrapped__", None))
        if not is_users_file(function.__code__.co_filename):
            return
        self.has_users_code = True
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            self._names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
            for name in code.co_names:
                if name in function.__globals__:
                    self._add(Attribute(f"the global {name}", function.__globals__, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((f"the variable {name}", cell, _cell_value(cell)))
            self._visit(f"the variable {name}", _cell_value(cell))
        self._visit(f"the defaults of {function.__qualname__}", (function.__defaults__, function.__kwdefaults__))

    def _add(self, attribute: Attribute) -> bool:
        """Tells whether it is new."""
        label, holder, key = attribute
        if (id(holder), key) in self._attributes:
            return False
        self._attributes[id(holder), key] = attribute, holder[key]
        self._visit(label, holder[key])
        return True

    def _follow_names(self) -> None:
        """Each attribute that is found may be a function, whose code has further names."""
        count = -1
        while count != len(self._attributes):
            count = len(self._attributes)
            for label, holder, is_users in self._objects:
                for key in sorted(self._names.intersection(holder) - {"training"}):
                    attribute = Attribute(f"{label}.{key}", holder, key)
                    if self._add(attribute) and is_users and isinstance(holder[key], float):
                        self.floats.append(attribute)

    def feed(self, attribute: Attribute, tensor: Tensor) -> None:
        """From now on, a new float in this attribute is no change: it is written to the tensor."""
        self._inputs[id(attribute.holder), attribute.key] = tensor

    def _keeps(self, holder: Any, key: Any, old: Any) -> bool:
        new = holder.get(key, _ABSENT)
        if isinstance(new, float) and (id(holder), key) in self._inputs:
            self._inputs[id(holder), key].numpy()[()] = new
            return True
        return equal(old, new) or (key == "training" and "_modules" in holder)  # the engine sets each mode itself

    def change(self) -> str | None:
        """The name of something that has changed since the watch began."""
        now = list(itertools.chain.from_iterable(self._views))
        if len(now) != len(self._flat) or not all(map(operator.is_, now, self._flat)) or any(self._empties):
            if label := self._changed_container():
                return label
            self._flat = now
        for (label, holder, key), old in self._attributes.values():
            if not self._keeps(holder, key, old):
                return label
        for (label, tensor), place in zip(self._tensors, self._places, strict=True):
            if _place(tensor) != place:
                return label
        for label, function, old in self._others:
            if function() != old:
                return label
        return next((label for label, cell, old in self._cells if not equal(old, _cell_value(cell))), None)

    def _changed_container(self) -> str | None:
        for label, container, copy in self._containers:
            if isinstance(copy, dict):
                for key in [*copy, *container]:
                    if not self._keeps(container, key, copy.get(key, _ABSENT)):
                        return f"{label}.{key}"
            elif len(container) != len(copy) or not all(map(equal, copy, container)):
                return label
        return None

    def drew_numbers(self) -> bool:
        """Whether a random generator of Python's or NumPy's has moved on."""
        return self.has_users_code and self._generator_states != list(map(_generator_state, self._generators))

    def undo(self) -> None:
        """Put the containers, attributes and variables back as they were."""
        for _, container, copy in self._containers:
            if isinstance(copy, dict):
                for key in container.keys() - copy.keys():
                    del container[key]
                container.update(copy)
            elif isinstance(container, list | collections.deque):
                container.clear()
                container.extend(copy)
        for (_, holder, key), old in self._attributes.values():
            if isinstance(holder, dict):
                holder[key] = old
        for _, cell, old in self._cells:
            if old is not _ABSENT:
                cell.cell_contents = old


@contextlib.contextmanager
def _as_tensors(attributes: list[Attribute]) -> Iterator[list[Tensor]]:
    """For a while, each of these floats is a tensor. It is an error if that is changed."""
    floats = [holder[key] for _, holder, key in attributes]
    tensors = [torch.tensor(number, dtype=torch.float32) for number in floats]
    for (_, holder, key), tensor in zip(attributes, tensors, strict=True):
        holder[key] = tensor
    try:
        yield tensors
        for (label, holder, key), tensor in zip(attributes, tensors, strict=True):
            if holder[key] is not tensor or tensor._version:
                raise UntraceableError(f"it changes {label}")
    finally:
        for (_, holder, key), number in zip(attributes, floats, strict=True):
            holder[key] = number


def _with_moving_floats(trace: Callable[[], T], watch: Watch) -> T:
    """Trace with the user's float attributes as inputs, but for those that only a Python number can stand in for.

    That doesn't wait for one to move, or a resumed run would round otherwise than the one that it goes on from.
    """

    def attempt(attributes: list[Attribute]) -> tuple[T, list[Tensor]] | None:
        try:
            with _as_tensors(attributes) as tensors:
                return trace(), tensors
        except Exception:  # the trace with plain floats has the last word
            watch.undo()
            return None

    moving = watch.floats
    traced = attempt(moving) if moving else None
    if traced is None and len(moving) > 1:
        moving = [attribute for attribute in moving if attempt([attribute]) is not None]
        traced = attempt(moving) if moving else None
    if traced is None:
        return trace()
    for attribute, tensor in zip(moving, traced[1], strict=True):
        watch.feed(attribute, tensor)
    return traced[0]


def trace_watched(trace: Callable[[], T], roots: dict[str, Any], names: Iterable[str] = ()) -> tuple[T, Watch]:
    """A trace, and the watch that tells when it no longer holds. The arguments are those of `Watch`.

    Raises:
        UntraceableError: The function failed, or has effects in Python that a program would lack. Those are undone.
    """
    first = watch = Watch(roots, names)
    try:
        for _ in range(2):  # a first call may fill a cache
            result = _with_moving_floats(trace, watch)
            if watch.drew_numbers():
                raise UntraceableError("it draws random numbers outside torch")
            if (change := watch.change()) is None:
                return result, watch
            watch = Watch(roots, names)
        raise UntraceableError(f"it changes {change} each time it runs")
    except Exception as error:
        first.undo()
        if isinstance(error, UntraceableError):
            raise
        raise UntraceableError(f"it raised {type(error).__name__}: {error}") from error
