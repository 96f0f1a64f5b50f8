"""Copying an environment's Python objects into the memory of compiled code."""

import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator import memory
from rollick.envs.translator.entries import instance_bytes
from rollick.envs.translator.kinds import (
    EXTRA_SLOT,
    ITEM,
    NONE,
    NOTHING,
    ArrayKind,
    Cell,
    Constants,
    Entries,
    Holder,
    Instance,
    Items,
    Kind,
    Lone,
    Number,
    Record,
    Ref,
    Type,
    Unknown,
    number_to_word,
)
from rollick.envs.translator.learning import value_slot_name
from rollick.envs.translator.library.registry import StandIn, UnsupportedError
from rollick.envs.translator.objects import (
    Globals,
    SharedArray,
    base_of,
    extra_of,
    family_of,
    is_global_generator,
    is_library_class,
    own_attribute,
    record_parts,
    stand_in_of,
)
from rollick.envs.translator.program import Program
from rollick.envs.translator.refusals import RefusalError
from rollick.spaces.tree import Array

Path = tuple[Any, ...]
"""How an object is reached: the path of the object that holds it, and a step. A root's path has only its name."""

SUBJECT_PATH = ("subject",)
GLOBALS_PATH = ("globals",)


class MisfitError(Exception):
    """A value doesn't have the type that the code was translated for."""


class Origin(NamedTuple):
    """A Python object that a block was loaded from.

    Attributes:
        thing: The object. For an array's memory, the array that owns it.
        kind: Its kind.
        stand_in: What was loaded in its place, or else the object itself.
        path: How it was first reached by steps that compiled code can't change. None if there is no such way.
        can_change: Whether compiled code can change it, or anything that it leads to.
    """

    thing: Any
    kind: Kind | None
    stand_in: Any
    path: Path | None
    can_change: bool


@dataclass
class Image:
    """One environment in memory, as it was loaded.

    Attributes:
        words: The blocks.
        roots: The pairs of the subject and of the globals.
        origins: By the number in a block's header. The first is unused.
        shared: The `SharedArray`s.
        left_out: The lists that weren't loaded.
        changed: By their ids, the objects that compiled code changes, each with its cell and whether it is global.
    """

    words: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    roots: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    shared: list[tuple[Path | None, SharedArray]] = field(default_factory=list)
    left_out: list[tuple[Path | None, list[Any]]] = field(default_factory=list)
    changed: dict[int, tuple[Cell, bool]] = field(default_factory=dict)


class Mutability:
    """Which values compiled code can change, itself or in what they lead to. It holds for one translation."""

    def __init__(self) -> None:
        self._known: dict[object, bool] = {}

    def __call__(self, kind: Kind) -> bool:
        if kind not in self._known:
            self._known[kind] = self._search(kind)
        return self._known[kind]

    def _search(self, start: Kind) -> bool:
        pending = [start]
        seen = set()
        while pending:
            kind = pending.pop()
            if isinstance(kind, ArrayKind) and any("changed" in source.uses for source in kind.sources):
                return True
            if isinstance(kind, Record):
                pending += [inner for item in kind.items for inner in item.kinds]
            elif isinstance(kind, Holder) and kind.cell not in seen and not kind.cell.is_left_out:
                is_assigned = any(slot.is_assigned for slot in kind.cell.slots.values())
                is_read_only = is_library_class(kind.cls) and getattr(kind.cls, "is_read_only", False)
                if ("changed" in kind.cell.uses or is_assigned) and not is_read_only:
                    return True
                seen.add(kind.cell)
                pending += [inner for slot in kind.cell.slots.values() for inner in slot.type.kinds]
        return False


def load(program: Program, can_change: Mutability, subject: Any) -> Image:
    """An image of a subject and of the global variables. Raises `MisfitError` if the types don't cover them."""
    return _Loader(program, can_change).load(subject)


class _Loader:
    def __init__(self, program: Program, can_change: Mutability) -> None:
        self._program = program
        self._can_change = can_change
        self._image = Image(origins=[Origin(None, None, None, None, can_change=False)])
        self._words = array.array("q", [0])
        self._addresses: list[int] = []  # the places of the words that are offsets so far
        self._blocks: dict[Hashable, tuple[int, Any]] = {}  # by an object's id: its offset, and its cell
        self._stand_ins: dict[int, Any] = {}
        # Short cuts for large tables, by a type and a value's class.
        self._scalar_tags: dict[tuple[Type, type], int] = {}
        self._container_kinds: dict[tuple[Type, type], tuple[Kind, int]] = {}  # each with its tag
        self._later: list[tuple[int, Any, Type, bool]] = []
        self._is_global = False

    def load(self, subject: Any) -> Image:
        roots = self._new_block(2 * memory.PAIR, 0) + memory.HEADER
        self._put(roots, subject, self._program.subject.type, SUBJECT_PATH)
        self._is_global = True
        self._put(roots + memory.PAIR, Globals(), Type(Instance(Globals, self._program.globals)), GLOBALS_PATH)
        while self._later:  # these come last, so that an object has a path if there is any
            offset, value, known, self._is_global = self._later.pop()
            self._put(offset, value, known, None)

        image = self._image
        image.words = np.array(self._words, np.int64)
        image.words[self._addresses] += image.words.ctypes.data
        image.roots = image.words[roots // memory.WORD :][:4].tolist()
        return image

    def _new_block(self, n_bytes: int, layout: int, origin: Origin | None = None) -> int:
        """The offset of a new block of zeros, with so many bytes after its header."""
        offset = len(self._words) * memory.WORD
        n_bytes += -n_bytes % memory.WORD
        self._words.append((memory.HEADER + n_bytes) | layout)
        self._words.append(0 if origin is None else self._number(origin))
        self._words.frombytes(bytes(n_bytes))
        return offset

    def _number(self, origin: Origin) -> int:
        self._image.origins.append(origin)
        return len(self._image.origins) - 1

    def _set(self, offset: int, word: int, is_address: bool = False) -> None:
        self._words[offset // memory.WORD] = word
        if is_address:
            self._addresses.append(offset // memory.WORD)

    def _set_pair(self, offset: int, tag: int, word: int) -> None:
        place = offset // memory.WORD
        self._words[place] = tag
        self._words[place + 1] = word
        if tag & memory.IS_ADDRESS:
            self._addresses.append(place + 1)

    def _put_scalar(self, offset: int, value: Any, known: Type) -> bool:
        """Write None or a number of Python's, if the type has been seen to cover its whole class. Else return False."""
        cls = type(value)
        tag = self._scalar_tags.get((known, cls))
        if tag is None or (cls is int and not -(1 << 63) <= value < 1 << 63):
            return False
        place = offset // memory.WORD
        self._words[place] = tag
        self._words[place + 1] = memory.real_to_word(value) if cls is float else value or 0
        return True

    def _put(self, offset: int | None, value: Any, known: Type, path: Path | None) -> None:
        """Write a value's pair. Without an offset, only see that it has the type."""
        if offset is not None:
            container = self._container_kinds.get((known, type(value)))
            if container is not None and _covers(container[0], value):
                self._set_pair(offset, container[1], self._block_of(value, value, container[0], path))
                return
            if self._put_scalar(offset, value, known):
                return

        original = value
        family = family_of(value)
        if family is StandIn:
            value = self._stand_in(original)
            family = Unknown if value is None else family_of(value)
        kind = known.of_family(family)
        if kind is None or not _covers(kind, value):
            kind = known.of_family(Unknown)
            if kind is None or not (family is Unknown or kind.is_left_out or isinstance(value, str)):
                raise MisfitError
        if isinstance(kind, Number):
            word = number_to_word(value)
        elif isinstance(kind, Constants):
            word = self._program.constants(Ref(value)) if offset is not None else 0
        elif isinstance(kind, Lone):
            word = 0
        elif isinstance(kind, Unknown):
            word = self._number(Origin(original, kind, original, path, can_change=False))
        else:
            word = self._block_of(original, value, kind, path)
        if offset is not None:
            tag = self._program.tag(kind.family)
            self._set_pair(offset, tag, word)
            self._note_short_cut(known, type(original), kind, tag)

    def _note_short_cut(self, known: Type, cls: type, kind: Kind, tag: int) -> None:
        """Remember the kind that a value has had, if its class settles that."""
        if kind is NONE or (cls in (bool, int, float) and isinstance(kind, Number) and kind.word is None):
            self._scalar_tags[known, cls] = tag
        elif cls in (tuple, list, dict) and isinstance(kind, Record | Holder):
            self._container_kinds[known, cls] = kind, tag

    def _put_inner(
        self, offset: int | None, value: Any, known: Type, path: Path | None, step: Any, is_firm: bool
    ) -> None:
        """Write a part of an object, to which a step leads that compiled code may or may not be able to change."""
        if is_firm and path is not None:
            self._put(offset, value, known, (path, step))
        elif path is None or offset is None or isinstance(value, int | float | str | None):
            self._put(offset, value, known, None)
        else:
            self._later.append((offset, value, known, self._is_global))

    def _stand_in(self, original: Any) -> Any:
        if id(original) not in self._stand_ins:
            try:
                self._stand_ins[id(original)] = stand_in_of(original)
            except UnsupportedError:
                self._stand_ins[id(original)] = None
        return self._stand_ins[id(original)]

    def _block_of(self, original: Any, value: Any, kind: Any, path: Path | None) -> int:
        if isinstance(kind, ArrayKind):
            return self._array(value, kind, path)
        is_tuple = isinstance(kind, Record) or kind.cls is tuple
        if not is_tuple and id(value) in self._blocks:
            offset, cell = self._blocks[id(value)]
            if cell is not kind.cell:
                raise MisfitError
            self._note_change(original, cell)
            return offset

        origin = Origin(original, kind, value, path, self._can_change(kind))
        layout = memory.HAS_PAIRS | (0 if origin.can_change else memory.IS_FIXED)
        if is_tuple:
            parts = record_parts(value)
            offset = self._new_block(len(parts) * memory.PAIR, layout, origin)
            for i, part in enumerate(parts):
                known = kind.items[i] if isinstance(kind, Record) else kind.cell.slot(ITEM).type
                at = offset + memory.HEADER + i * memory.PAIR
                if not self._put_scalar(at, part, known):
                    step = ("attribute", value._fields[i]) if hasattr(value, "_fields") else ("part", i)
                    self._put_inner(at, part, known, path, step, is_firm=True)
            return offset

        n_bytes = instance_bytes(self._program, kind.cls) if isinstance(kind, Instance) else memory.CONTAINER_BYTES
        offset = self._new_block(n_bytes - memory.HEADER, layout, origin)
        self._blocks[id(value)] = offset, kind.cell
        was_global = self._is_global
        if was_global and is_global_generator(original):  # each environment has a state of its own for those
            self._is_global = False
        self._note_change(original, kind.cell)
        if isinstance(kind, Instance):
            self._fill_instance(offset, value, kind, path)
        elif kind.cell.is_left_out:
            self._image.left_out.append((path, value))
        else:
            self._fill_container(offset, value, kind, path, layout)
        self._is_global = was_global
        return offset

    def _note_change(self, thing: Any, cell: Cell) -> None:
        if "changed" in cell.uses and not cell.is_left_out and not is_global_generator(thing):
            is_global = self._is_global or self._image.changed.get(id(thing), (cell, False))[1]
            self._image.changed[id(thing)] = cell, is_global

    def _fill_instance(self, offset: int, value: Any, kind: Instance, path: Path | None) -> None:
        places = self._program.attributes_of(kind.cls)
        for name, slot in kind.cell.slots.items():
            place = places.get(name)
            at = None if place is None else offset + memory.HEADER + place * memory.PAIR
            self._put_inner(at, own_attribute(value, name), slot.type, path, ("attribute", name), not slot.is_assigned)

    def _fill_container(self, offset: int, value: Any, kind: Items | Entries, path: Path | None, layout: int) -> None:
        cell = kind.cell
        has_keys = isinstance(kind, Entries)
        is_firm = "changed" not in cell.uses
        item_type = cell.slot(ITEM).type
        item_bytes = 2 * memory.PAIR if has_keys else memory.PAIR
        block = self._new_block(len(value) * item_bytes, layout)
        self._set(offset + memory.LENGTH + memory.WORD, len(value))
        self._point(offset + memory.ITEMS, block)
        self._put(offset + memory.EXTRA, extra_of(value), cell.slot(EXTRA_SLOT).type, None)
        for i, item in enumerate(value):
            at = block + memory.HEADER + i * item_bytes
            if not self._put_scalar(at, item, item_type):
                self._put_inner(at, item, item_type, path, ("part", i), is_firm and not has_keys)
            if has_keys:
                slot = cell.slots.get(value_slot_name(item))
                held = value[item] if isinstance(value, dict) else None
                self._put_inner(at + memory.PAIR, held, slot.type if slot else NOTHING, path, ("key", item), is_firm)
        if has_keys and len(value) > memory.MOST_UNINDEXED:
            index_bytes = memory.index_bytes(len(value)) - memory.HEADER
            self._point(offset + memory.INDEX, self._new_block(index_bytes, layout & memory.IS_FIXED))

    def _point(self, offset: int, block: int) -> None:
        self._set_pair(offset, memory.BLOCK, block)

    def _array(self, value: Array, kind: ArrayKind, path: Path | None) -> int:
        """An array that compiled code changes is copied, with all the memory of its base. Others stay in place."""
        base = base_of(value)
        is_copied = self._can_change(kind) and not isinstance(value, SharedArray)
        if ("memory", id(base)) not in self._blocks:
            self._blocks["memory", id(base)] = self._memory(base, is_copied), is_copied
        owner, was_copied = self._blocks["memory", id(base)]
        if was_copied != is_copied:
            raise MisfitError
        if is_copied:
            self._note_change(base, next(source for source in kind.sources if "changed" in source.uses))
        if id(value) in self._blocks:
            return self._blocks[id(value)][0]
        if isinstance(value, SharedArray):
            self._image.shared.append((path, value))

        layout = memory.IS_ARRAY | (0 if is_copied else memory.IS_FIXED)
        n_bytes = memory.ARRAY_SHAPE - memory.HEADER + 2 * value.ndim * memory.WORD
        offset = self._new_block(n_bytes, layout, Origin(value, kind, value, path, is_copied))
        self._blocks[id(value)] = offset, None
        self._set(offset + memory.ARRAY_OWNER, owner, is_address=True)
        start = address_of(value)
        data = owner + memory.HEADER + start - address_of(base) if is_copied else start
        self._set(offset + memory.ARRAY_DATA, data, is_address=is_copied)
        for i, word in enumerate((value.flags.c_contiguous, *value.shape, *value.strides)):
            self._set(offset + memory.ARRAY_IN_ORDER + i * memory.WORD, word)
        return offset

    def _memory(self, base: Array, is_copied: bool) -> int:
        origin = Origin(base, None, base, None, is_copied)
        if not is_copied:
            return self._new_block(0, memory.IS_FIXED, origin)
        if not base.flags.forc or not base.flags.writeable:
            raise RefusalError("a change of an array that is read-only or has gaps", "Make a copy of it in __init__.")
        offset = self._new_block(base.nbytes, 0, origin)
        with memoryview(self._words).cast("B") as raw:
            raw[offset + memory.HEADER :][: base.nbytes] = base.tobytes(order="A")
        return offset


def address_of(value: Array) -> int:
    """The address of an array's first element."""
    return int(value.__array_interface__["data"][0])


def _covers(kind: Kind, value: Any) -> bool:
    """Whether a kind of the value's own family has room for it."""
    if isinstance(kind, Record):
        return len(kind.items) == len(record_parts(value))
    if isinstance(kind, Number):
        return kind.word is None or kind.word == number_to_word(value)
    if isinstance(kind, Constants):
        return Ref(value) in kind.members
    return not isinstance(kind, ArrayKind) or bool(kind.sources)
