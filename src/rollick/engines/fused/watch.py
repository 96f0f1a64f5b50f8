"""Watching all the Python that a trace froze, so that a change to it never goes unnoticed.

A module is watched whole: its children, parameters, hooks and attributes. From the user's functions, the watch follows
closures, and the globals and attributes whose names their code has. Tensors are watched by where they lie, since
programs read their values afresh at every step.
"""

import collections
import functools
import itertools
import operator
import pickle
import queue
import random
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.engines.fused.moving import Feed
from rollick.engines.fused.origins import is_users_file, is_users_module

_PLAIN = (int, float, str, bytes, bool, type(None), np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_NOT_OF_A_CALL = frozenset({"build_memory"})
_MOST_FOLLOWED = 1000  # items of one container
_ABSENT = object()
_TRAITS = operator.attrgetter("requires_grad", "shape", "_backward_hooks")
_PARTS = ("_modules", "_parameters", "_buffers")
_HOOKS = tuple(f"_{kind}" for kind in _GLOBAL_HOOKS)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Attribute(NamedTuple):
    """A key of a dict, such as an object's attributes or a module's globals."""

    label: str
    holder: MutableMapping[Any, Any]
    key: Any


def equal(old: Any, new: Any) -> bool:
    """Whether they are one object, or the same number or text."""
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and bool(old == new))


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object whose class has `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        members = (vars(kind).items() for kind in type(owner).__mro__)
        self._slots = {
            name: own for name, own in itertools.chain(*members) if isinstance(own, types.MemberDescriptorType)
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


class Move(NamedTuple):
    """A tensor's values lay at `address`, and now lie in another tensor of the same shape."""

    address: int
    tensor: Tensor


def _checksum(array: Any) -> int:
    return zlib.crc32(array.tobytes())


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


class Watch:
    """
    Args:
        roots: Objects by the names that messages give them. The modes of "policy" are the engine's, and may change.
        names: Those of their attributes that the library may look up, such as the methods that a user overrides.

    Attributes:
        has_users_code: Whether any of the user's was found. It may read what changes at any time.
        floats: The float attributes of the user's objects that their code names.
        hooks: The forward hooks of modules.
    """

    def __init__(self, roots: dict[str, Any], names: Iterable[str] = ()) -> None:
        self.has_users_code = False
        self.floats: list[Attribute] = []
        self._names = set(names)
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # each with a copy
        self._attributes: dict[tuple[int, str], tuple[Attribute, Any]] = {}
        self._objects: list[tuple[str, Any, bool]] = []  # the attributes of each, and whether it is the user's
        self._labels: dict[int, str] = {}  # of the tensors and the modules
        self._tensors: list[Tensor] = []
        self._modules: list[nn.Module] = []
        self._others: list[tuple[str, Callable[[], Any], Any]] = []  # a function, and what it returned
        self._properties: list[tuple[str, str, Callable[[], Any]]] = []
        self._cells: list[tuple[str, types.CellType, Any]] = []
        self._generators: list[Any] = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
        self.hooks: list[Attribute] = []
        self._moving: set[tuple[int, str]] = set()
        self._feeds: list[Feed] = []
        self._free_modes = {id(vars(module)) for module in roots["policy"].modules()} if "policy" in roots else set()
        for kind in _GLOBAL_HOOKS:
            self._visit(f"torch's global {kind}", getattr(nn.modules.module, f"_global_{kind}"))
        for label, root in roots.items():
            self._visit(label, root)
        self._follow_names()
        self._others += [(label, read, read()) for name, label, read in self._properties if name in self._names]
        self._named = [self._names & holder.keys() for _, holder, _ in self._objects]
        self._classes = list(map(type, self._modules))
        self._note_tensors()
        self._generator_states = list(map(_generator_state, self._generators)) if self.has_users_code else []
        self._empties = [container for _, container, copy in self._containers if not copy]
        filled = [container for _, container, copy in self._containers if copy]
        self._views = [own.values() if isinstance(own, dict) else own for own in filled]
        self._flat = list(itertools.chain.from_iterable(self._views))

    def _note_tensors(self) -> None:
        self._memories = [tensor.data for tensor in self._tensors]  # this also keeps others from their addresses
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._traits = list(map(_TRAITS, self._tensors))

    def names(self, owner: Any, name: str) -> bool:
        """Whether the user's code may read this attribute of an object."""
        return (id(vars(owner)), name) in self._attributes

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._tensors.append(value)
            self._labels[id(value)] = label
            self._visit(f"the hooks of {label}", value._backward_hooks)
        elif isinstance(value, np.ndarray):
            self._others.append((label, functools.partial(_checksum, value), _checksum(value)))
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
        elif isinstance(value, queue.Queue):
            self._visit(label, value.queue)
        elif isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, type | types.ModuleType):
            if is_users_module(value.__module__ if isinstance(value, type) else value.__name__):
                self._objects.append((value.__name__, vars(value), False))
                self._visit(label, getattr(value, "__bases__", None))
        else:
            is_users = is_users_module(type(value).__module__)
            if hasattr(value, "__dict__"):
                self._objects.append((label, vars(value), is_users))
                self._visit(label, vars(value).get("__wrapped__"))
            if is_users and hasattr(value, "__slots__"):
                self._objects.append((label, _Slots(value), True))
            self._visit(label, type(value))
            self._visit_properties(label, value)
            if callable(value):
                self._names.add("__call__")

    def _visit_module(self, label: str, module: nn.Module) -> None:
        self._containers.append((label, vars(module), dict(vars(module))))
        self._modules.append(module)
        self._labels[id(module)] = label
        self._visit_properties(label, module)
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            self.hooks += [Attribute(label, hooks, key) for key in hooks]
        is_users = is_users_module(type(module).__module__)
        for key, value in vars(module).items():
            # What a user's module holds is followed if its code names it.
            if key in _PARTS or key in _HOOKS or not (is_users or key in _OF_EVERY_MODULE):
                self._visit(label if key in _PARTS else f"{label}.{key}", value)
        if is_users:
            self._objects.append((label, vars(module), True))
            self._visit(label, type(module))
            for kind in type(module).__mro__:
                if is_users_module(kind.__module__):
                    self._names.update(key for key in vars(kind) if key[:2] != "__" and key not in _NOT_OF_A_CALL)
            self._names.add("__call__")

    def _visit_properties(self, label: str, owner: Any) -> None:
        """The library's classes list those that change during a run, by the name that code would have for each."""
        for name, read in getattr(type(owner), "moving_properties", {}).items():
            self._properties.append((name, f"{label}.{name}", functools.partial(read, owner)))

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

    def follow(self, attributes: list[Attribute], feeds: list[Feed]) -> None:
        """From now on, a new float in these attributes is no change: it goes to the program through the feeds."""
        self._moving = {(id(holder), key) for _, holder, key in attributes}
        self._feeds = feeds

    def widened(self, roots: dict[str, Any]) -> "Watch":
        """A watch on further objects that the same code reads."""
        return Watch(roots, self._names)

    def _keeps(self, holder: Any, key: Any, old: Any) -> bool:
        new = holder.get(key, _ABSENT)
        if isinstance(new, float) and (id(holder), key) in self._moving:
            return True
        return equal(old, new) or (key == "training" and id(holder) in self._free_modes)

    def change(self, moves: list[Move] | None = None) -> str | None:
        """The name of something that has changed since the watch began.

        Given a list of `moves`, a tensor that has only been given other memory is added to that, and is no change.
        """
        now = list(itertools.chain.from_iterable(self._views))
        if len(now) != len(self._flat) or not all(map(operator.is_, now, self._flat)) or any(self._empties):
            if label := self._changed_container():
                return label
            self._flat = now
        for (label, holder, key), old in self._attributes.values():
            if not self._keeps(holder, key, old):
                return label
        for (label, holder, _), named in zip(self._objects, self._named, strict=True):
            if added := (self._names & holder.keys()) - named:
                return f"{label}.{min(added)}"
        if label := self._changed_tensor(moves):
            return label
        if list(map(type, self._modules)) != self._classes:
            return "the class of a module"
        for label, function, old in self._others:
            if function() != old:
                return label
        for label, cell, old in self._cells:
            if not equal(old, _cell_value(cell)):
                return label
        for number, compute in self._feeds:
            number[0] = compute()
        return None

    def _changed_tensor(self, moves: list[Move] | None) -> str | None:
        addresses, traits = list(map(Tensor.data_ptr, self._tensors)), list(map(_TRAITS, self._tensors))
        if addresses == self._addresses and traits == self._traits:
            return None
        for index, (tensor, memory) in enumerate(zip(self._tensors, self._memories, strict=True)):
            has_moved = addresses[index] != self._addresses[index]
            if traits[index] != self._traits[index] or (has_moved and (moves is None or not self._can_move(index))):
                return self._labels[id(tensor)]
            if has_moved and moves is not None:
                moves.append(Move(memory.data_ptr(), tensor))
        self._note_tensors()
        return None

    def _can_move(self, index: int) -> bool:
        """Whether a tensor was and is plain float32, and shared none of its old memory with another."""
        start, memory = self._addresses[index], self._memories[index]
        are_plain = (
            own.is_cpu and own.dtype is torch.float32 and own.is_contiguous() for own in (memory, self._tensors[index])
        )
        overlaps = (
            first < start + memory.nbytes and start < first + other.nbytes
            for first, other in zip(self._addresses, self._memories, strict=True)
        )
        return all(are_plain) and sum(overlaps) <= 1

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
        return self.has_users_code and pickle.dumps(self._generator_states) != pickle.dumps(
            list(map(_generator_state, self._generators))
        )

    def undo(self) -> None:
        """Put the containers, attributes and variables back as they were, and the generators and tensors."""
        for generator, state in zip(self._generators, self._generator_states, strict=False):
            _set_generator_state(generator, state)
        for tensor, memory in zip(self._tensors, self._memories, strict=True):
            if tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
        for _, container, copy in self._containers:
            if isinstance(copy, dict):
                for key in container.keys() - copy.keys():
                    del container[key]
                container.update(copy)
            elif isinstance(container, list | collections.deque):
                container.clear()
                container.extend(copy)
        for (_, holder, key), old in self._attributes.values():
            if isinstance(holder, MutableMapping):  # a class's own dict is not
                holder[key] = old
        for (_, holder, _), named in zip(self._objects, self._named, strict=True):
            for key in (self._names & holder.keys()) - named if isinstance(holder, MutableMapping) else ():
                del holder[key]
        for _, cell, old in self._cells:
            if old is not _ABSENT:
                cell.cell_contents = old
