"""An environment's state as plain data: all that compiled code can change. It serves checkpoints, and the check.

An *anchor* is an object that compiled code can't replace, such as the environment or a list that it keeps for good. It
is named by its path. A state has the contents of each anchor that can change. Every other object is written out as a
*node*: a number, a string, None, or a list whose first item says what it is.
"""

import enum
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from rollick.envs.translator.kinds import UNSET, ArrayKind, Constants, Entries, Instance, Items, Record, Unknown
from rollick.envs.translator.library.registry import StandIn, UnsupportedError
from rollick.envs.translator.loading import GLOBALS_PATH, Image, Origin, Path, address_of
from rollick.envs.translator.objects import (
    CONTAINER_CLASSES,
    NUMPY_NUMBERS,
    Global,
    base_of,
    extra_of,
    family_of,
    is_named_tuple,
    own_attribute,
    record_parts,
    stand_in_class,
    state_of,
)
from rollick.envs.translator.program import Program
from rollick.envs.translator.reading import LEFT_OUT, bytes_of, empty_container, refill, set_own_attribute
from rollick.envs.translator.values import build_record
from rollick.errors import CheckpointError

State = dict[str, Any]
"""The contents of each anchor, by its name."""

_DTYPE_NAMES = {cls: np.dtype(cls).name for cls in NUMPY_NUMBERS}


def name_of(path: Path | None) -> str:
    """A path as Python would write it, from the subject or from a global variable."""
    if path is None or len(path) == 1:
        return ""
    before = name_of(path[0])
    how, step = path[1]
    if how == "attribute":
        return f"{before}.{step}" if before else f"global {step}" if isinstance(step, Global) else str(step)
    return f"{before}[{step!r}]"


def _class_name(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _constant_name(thing: Any) -> str:
    return _class_name(thing) if hasattr(thing, "__qualname__") else f"{_class_name(type(thing))} {thing!r}"


class Anchors:
    """The anchors of an image."""

    def __init__(self, image: Image) -> None:
        self._paths = {id(origin.thing): origin.path for origin in image.origins if origin.path is not None}
        self._origins = image.origins
        self.left_out = {id(items) for _, items in image.left_out}
        self.changing = {
            name_of(o.path): o for o in image.origins if o.path is not None and o.can_change and _changes_itself(o)
        }
        # Parts of a stand-in are made anew each time, so the whole stand-in is written out.
        self.stand_ins = {name: o for name, o in self.changing.items() if o.thing is not o.stand_in}
        inside = tuple(f"{name}{mark}" for name in self.stand_ins for mark in ".[")
        self.changing = {name: o for name, o in self.changing.items() if not name.startswith(inside)}
        self.memory = {id(base_of(o.thing)): name for name, o in self.changing.items() if isinstance(o.kind, ArrayKind)}
        self.copied = {id(o.thing) for o in image.origins if o.kind is None and o.can_change}

    def name(self, thing: Any) -> str | None:
        """An object's name, if it is an anchor."""
        return name_of(self._paths[id(thing)]) if id(thing) in self._paths else None

    def by_name(self) -> dict[str, Any]:
        """All anchors."""
        reached = [origin for origin in self._origins if origin.path not in (None, GLOBALS_PATH)]
        return {name_of(origin.path): origin.thing for origin in reached}


def _changes_itself(origin: Origin) -> bool:
    kind = origin.kind
    if origin.thing is not origin.stand_in or isinstance(kind, ArrayKind):
        return True
    if isinstance(kind, Instance):
        return any(slot.is_assigned for slot in kind.cell.slots.values())
    return isinstance(kind, Items | Entries) and "changed" in kind.cell.uses


class Describer:
    """Writes out the state of the Python objects. With `by_value`, containers that are anchors are written out too."""

    def __init__(self, anchors: Anchors, by_value: bool = False) -> None:
        self._by_value = by_value
        self._anchors = anchors
        self._serials: dict[int, tuple[int, Any]] = {}

    def state(self) -> State:
        """The contents of all anchors that can change."""
        state: State = {}
        for name, origin in sorted(self._anchors.changing.items()):
            thing = origin.thing
            if isinstance(origin.kind, ArrayKind):
                state[name] = ["array", np.array(thing), None]
            elif thing is not origin.stand_in:
                state[name] = ["stand-in", self.node(state_of(thing))]
            elif isinstance(origin.kind, Instance):
                assigned = sorted(str(name) for name, slot in origin.kind.cell.slots.items() if slot.is_assigned)
                state[name] = ["attributes", self._attributes(thing, assigned)]
            else:
                state[name] = ["contents", self._contents(thing)]
        return state

    def _attributes(self, thing: Any, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.node(own_attribute(thing, name)) for name in names}

    def _contents(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [(self.node(key), self.node(value)) for key, value in container.items()]
        nodes = [self.node(item) for item in container]
        return sorted(nodes, key=repr) if isinstance(container, set | frozenset) else nodes

    def _serial(self, thing: Any) -> int:
        return self._serials.setdefault(id(thing), (len(self._serials), thing))[0]

    def node(self, thing: Any) -> Any:
        """An object as plain data."""
        if thing is None or type(thing) in (bool, int, float, str):
            return thing
        if type(thing) in _DTYPE_NAMES:
            return ["number", _DTYPE_NAMES[type(thing)], thing.item()]
        if thing is UNSET:
            return ["unset"]
        if isinstance(thing, enum.Enum):
            return ["member", _class_name(type(thing)), thing.name]
        family: Any = family_of(thing)
        if family is Constants:
            return str(thing) if isinstance(thing, str) else ["constant", _constant_name(thing)]
        sort = family[0] if isinstance(family, tuple) else family
        if sort in (tuple, Record):
            return ["tuple", _class_name(type(thing)), [self.node(part) for part in record_parts(thing)]]
        if sort is StandIn and is_named_tuple(stand_in_class(thing.__class__)):  # a value, whose identity doesn't count
            return self._foreign(thing, None)
        is_written_out = self._by_value and sort in (Items, Entries, ArrayKind)
        if not is_written_out and (name := self._anchors.name(thing)) is not None:
            return ["anchor", name]
        if sort is Unknown or id(thing) in self._anchors.left_out or isinstance(thing, types.FunctionType):
            return ["left out"]
        if sort is ArrayKind:
            return ["array", np.array(thing), self._place(thing)]
        if id(thing) in self._serials and not is_written_out:
            return ["again", self._serial(thing)]
        serial = self._serial(thing)
        if sort is StandIn:
            return self._foreign(thing, serial)
        if sort is Instance:
            slots = [name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ())]
            names = sorted({*getattr(thing, "__dict__", ()), *slots} - {"__dict__", "__weakref__"})
            return ["instance", serial, _class_name(type(thing)), self._attributes(thing, names)]
        return ["container", serial, _class_name(type(thing)), self.node(extra_of(thing)), self._contents(thing)]

    def _foreign(self, thing: Any, serial: int | None) -> Any:
        try:
            return ["foreign", serial, self.node(state_of(thing))]
        except UnsupportedError:  # compiled code only holds it
            return ["left out"]

    def _place(self, array: Any) -> list[Any] | None:
        """Where an array lies in memory that others may share: the memory's name and size, an offset and strides."""
        base = base_of(array)
        is_table = base is not array and base.nbytes > 4 * array.nbytes + 4096 and id(base) not in self._anchors.copied
        if not base.flags.forc or not array.size or not array.flags.writeable or is_table:
            return None
        memory = self._anchors.memory.get(id(base))
        number = self._serials.setdefault(-id(base), (len(self._serials), base))[0] if memory is None else memory
        return [number, base.nbytes, address_of(array) - address_of(base), list(array.strides)]


class Builder:
    """Gives the Python objects a state that a `Describer` wrote, perhaps in another process."""

    def __init__(self, program: Program, anchors: Anchors) -> None:
        self._anchors = anchors.by_name()
        self._built: dict[int, Any] = {}
        constants = [ref.value for ref in program.constants.things]
        self._constants = {_constant_name(thing): thing for thing in constants if not isinstance(thing, str)}
        classes = [*program.attributes, *map(type, constants), *program.classes_in_use()]
        self._classes = {_class_name(cls): cls for cls in [*classes, types.MethodType] if isinstance(cls, type)}

    def set_state(self, state: State) -> None:
        """Fill each anchor."""
        for name, (sort, contents, *_) in sorted(state.items()):
            thing = self._anchor(name)
            if sort == "array":
                thing[...] = contents
            elif sort == "stand-in":
                self._build(contents).restore(thing)
            elif sort == "attributes":
                self._set_attributes(thing, contents)
            else:
                refill(thing, self._contents(type(thing), contents))

    def _anchor(self, name: str) -> Any:
        if name not in self._anchors:
            raise CheckpointError(f"The stored state of the compiled environment has {name}, which this one lacks.")
        return self._anchors[name]

    def _named(self, name: str, known: dict[str, Any]) -> Any:
        """A class or a function. No module is imported for it."""
        if name in known:
            return known[name]
        module, _, qualified = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):
            found = getattr(found, part, None)
        if found is None:
            raise CheckpointError(f"The stored state of the compiled environment has {name}, which this one lacks.")
        return found

    def _set_attributes(self, thing: Any, nodes: dict[str, Any]) -> None:
        for name, node in sorted(nodes.items()):
            value = self._build(node)
            if value is not LEFT_OUT or own_attribute(thing, name) is UNSET:
                set_own_attribute(thing, name, value)

    def _contents(self, cls: type, nodes: list[Any]) -> list[Any]:
        if issubclass(cls, dict):
            return [(self._build(key), self._build(value)) for key, value in nodes]
        return [self._build(node) for node in nodes]

    def _build(self, node: Any) -> Any:
        match node:
            case ["unset"]:
                return UNSET
            case ["left out"]:
                return LEFT_OUT
            case ["member", cls, name]:
                return self._named(cls, self._classes)[name]
            case ["constant", name]:
                return self._named(name, self._constants)
            case ["number", dtype, number]:
                return np.dtype(dtype).type(number)
            case ["tuple", cls, parts]:
                return build_record(self._class(cls, tuple, range, slice, types.MethodType), [*map(self._build, parts)])
            case ["anchor", name]:
                return self._anchor(name)
            case ["again", serial]:
                return self._built[serial]
            case ["array", contents, place]:
                return self._array(contents, place)
            case ["foreign", serial, stand_in]:
                self._built[serial] = self._build(stand_in).restore(None)
            case ["instance", serial, cls, attributes]:
                kind = self._class(cls, object)
                self._built[serial] = kind() if kind is types.SimpleNamespace else object.__new__(kind)
                self._set_attributes(self._built[serial], attributes)
            case ["container", serial, "builtins:frozenset", _, contents]:
                self._built[serial] = frozenset(self._contents(frozenset, contents))
            case ["container", serial, cls, extra, contents]:
                self._built[serial] = empty_container(self._class(cls, *CONTAINER_CLASSES), self._build(extra))
                refill(self._built[serial], self._contents(type(self._built[serial]), contents))
            case _:
                return node
        return self._built[serial]

    def _class(self, name: str, *bases: type) -> Any:
        cls = self._named(name, self._classes)
        if not isinstance(cls, type) or not issubclass(cls, bases):
            raise CheckpointError(f"The stored state of the compiled environment has {name} where it can't be.")
        return cls

    def _array(self, contents: Any, place: list[Any] | None) -> Any:
        if place is None:
            return np.array(contents)
        memory, n_bytes, offset, strides = place
        if isinstance(memory, str):
            buffer = bytes_of(base_of(self._anchor(memory)))
        else:
            buffer = self._built.setdefault(memory, np.zeros(n_bytes, np.uint8))
        array = np.ndarray(contents.shape, contents.dtype, buffer, offset, strides)
        array[...] = contents
        return array
