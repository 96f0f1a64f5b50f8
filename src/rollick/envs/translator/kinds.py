"""The translator's types.

A `Type` is a set of *kinds*, such as "None or an array of float32". It has at most one kind of each *family*, and a
value's tag says its family. What lists, dicts and instances hold is described by the `Slot`s of a `Cell`. When two
containers may meet in one variable, their cells become one. Types only ever grow, so translating again and again ends.
"""

import enum
import itertools
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rollick.envs.translator.memory import real_to_word, word_to_real
from rollick.envs.translator.refusals import Line, RefusalError

_MOST_NESTED = 12
_SERIALS = itertools.count()

ITEM = "item"
"""The slot of a list's items, and of a dict's or a set's keys."""
VALUE = "value"
"""The slot of those values of a dict whose keys are no constants. Each constant key has a slot, named by its `Ref`."""
EXTRA_SLOT = "extra"
"""The slot of a deque's `maxlen` and a defaultdict's factory."""


class Ref:
    """A constant as a member of a set. Two are equal if nothing tells their objects apart."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = str(value) if isinstance(value, np.str_) else bytes(value) if type(value) is np.bytes_ else value
        self._key = _constant_key(self.value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._key == other._key


def _constant_key(value: Any) -> object:
    if isinstance(value, types.FunctionType) and not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
        return id(value.__code__), id(value.__globals__)
    if isinstance(value, np.iinfo | np.finfo):
        return type(value), value.dtype
    if type(value).__hash__ is None or isinstance(value, enum.Enum):
        return id(value)
    return type(value), value


class Kind:
    """One of the things that a value may be."""

    width = 1
    """How many words hold a value that is known to be of this kind. A constant needs none."""

    @property
    def family(self) -> Hashable:
        """What the kinds that share a tag have in common."""
        raise NotImplementedError

    def key(self) -> Hashable:
        """What equal kinds have in common."""
        return self.family


@dataclass(frozen=True, eq=False)
class Lone(Kind):
    """A kind with a single value."""

    name: str
    width = 0

    @property
    def family(self) -> Hashable:
        return self.name


NONE = Lone("None")
UNSET = Lone("unset")
"""A variable or an attribute that has not been assigned."""


class Number(Kind):
    """A bool, int or float of Python or NumPy, or a member of an Enum of ints. A constant has its value in `word`."""

    def __init__(self, cls: type, word: int | None = None) -> None:
        self.cls = cls
        self.word = word
        self.is_real = issubclass(cls, float | np.floating)
        self.width = 1 if word is None else 0

    @property
    def family(self) -> Hashable:
        return self.cls

    def key(self) -> Hashable:
        return self.cls, self.word


def number_to_word(number: Any) -> int:
    """The word that holds a number."""
    if isinstance(number, float | np.floating):
        return real_to_word(float(number))
    word = int(number)
    return word - (1 << 64) if word >= 1 << 63 else word


def word_to_number(cls: Any, word: int) -> Any:
    """The number of a class that a word holds."""
    if issubclass(cls, float | np.floating):
        return cls(word_to_real(word))
    return cls(word % (1 << 64) if issubclass(cls, np.unsignedinteger) else word)


class Constants(Kind):
    """One of some objects that never change: strings, members of an Enum, classes, functions, modules and the like."""

    def __init__(self, refs: Iterable[Ref]) -> None:
        self.refs = tuple(dict.fromkeys(refs))
        self.members = frozenset(self.refs)
        self.width = 0 if len(self.refs) == 1 else 1

    @property
    def family(self) -> Hashable:
        return Constants

    def key(self) -> Hashable:
        return self.members


class Record(Kind):
    """A tuple of known length, or something else with fixed parts, such as a range or a bound method."""

    def __init__(self, cls: Any, items: Iterable["Type"]) -> None:
        self.cls = cls
        self.items = tuple(items)
        self.width = sum(item.width for item in self.items)
        inner = [kind.depth for item in self.items for kind in item.kinds if isinstance(kind, Record)]
        self.depth: int = 1 + max(inner, default=0)
        if self.depth > _MOST_NESTED:
            raise RefusalError("tuples that nest ever deeper", "Keep the values in a list.", has_effects=True)

    @property
    def family(self) -> Hashable:
        return tuple if self.cls is tuple else (Record, self.cls, len(self.items))

    def key(self) -> Hashable:
        return self.cls, *(item.key() for item in self.items)


class Holder(Kind):
    """A kind whose contents are described by a cell."""

    def __init__(self, cls: Any, cell: "Cell") -> None:
        self.cls = cls
        self._cell = cell

    @property
    def cell(self) -> "Cell":
        """The cell, after all merges."""
        return self._cell.root()

    def key(self) -> Hashable:
        return self.cls, self.cell


class Items(Holder):
    """A list, a deque, or a tuple of unknown length."""

    @property
    def family(self) -> Hashable:
        return tuple if self.cls is tuple else (Items, self.cls)


class Entries(Holder):
    """A dict or a set."""

    @property
    def family(self) -> Hashable:
        return Entries, self.cls


class Instance(Holder):
    """An object with attributes. The cell has a slot for each that the code uses."""

    @property
    def family(self) -> Hashable:
        return Instance, self.cls


@dataclass(frozen=True, eq=False)
class ArrayKind(Kind):
    """A NumPy array. `sources` has a cell for each array of the Python objects whose memory it may share."""

    dtype: np.dtype[Any]
    rank: int
    sources: frozenset["Cell"] = frozenset()

    @property
    def family(self) -> Hashable:
        return ArrayKind, self.dtype, self.rank

    def key(self) -> Hashable:
        return self.dtype, self.rank, self.sources


@dataclass(frozen=True, eq=False)
class Unknown(Kind):
    """A value that can be passed around and stored. Whatever needs to look at it is refused.

    Attributes:
        reason: The refusal.
        is_left_out: Whether it is the result of code that wasn't compiled. Otherwise it is an object that was loaded.
        is_plain: Whether it is mere data, whose methods change nothing else.
    """

    reason: RefusalError
    is_left_out: bool
    is_plain: bool

    @property
    def family(self) -> Hashable:
        return Unknown

    def key(self) -> Hashable:
        return Unknown, self.is_left_out, self.is_plain, self.reason.construct, self.reason.lines[:1]


class Type:
    """All that a value may be. With no kinds, there is no such value."""

    __slots__ = ("kinds", "width")

    def __init__(self, *kinds: Kind) -> None:
        self.kinds = kinds
        self.width: int = kinds[0].width if len(kinds) == 1 else 2 if kinds else 0

    @property
    def kind(self) -> Kind | None:
        """The only kind, if there is just one."""
        return self.kinds[0] if len(self.kinds) == 1 else None

    def of_family(self, family: Hashable) -> Any:
        """The kind of a family, or None."""
        for kind in self.kinds:
            if kind.family == family:
                return kind
        return None

    def key(self) -> Hashable:
        """What equal types have in common, until the next merge of cells."""
        return self.kinds[0].key() if len(self.kinds) == 1 else frozenset(kind.key() for kind in self.kinds)


NOTHING = Type()


def join(*parts: Type) -> Type:
    """The least type that holds them all. Containers of one family get one cell."""
    if all(part is parts[0] for part in parts):
        return parts[0] if parts else NOTHING
    families: dict[Hashable, list[Kind]] = {}
    for part in parts:
        for kind in part.kinds:
            families.setdefault(kind.family, []).append(kind)
    return Type(*(_join_family(kinds) if len(kinds) > 1 else kinds[0] for kinds in families.values()))


def _join_family(kinds: list[Any]) -> Kind:
    first = kinds[0]
    if isinstance(first, Number):
        return first if all(kind.word == first.word for kind in kinds) else Number(first.cls)
    if isinstance(first, Constants):
        if all(kind.members <= first.members for kind in kinds[1:]):
            return first
        return Constants(ref for kind in kinds for ref in kind.refs)
    if isinstance(first, ArrayKind):
        return ArrayKind(first.dtype, first.rank, first.sources.union(*(kind.sources for kind in kinds)))
    if isinstance(first, Unknown):
        left_out = [kind for kind in kinds if kind.is_left_out]
        return Unknown((left_out or kinds)[0].reason, bool(left_out), all(kind.is_plain for kind in kinds))
    if isinstance(first, Lone):
        return first

    records = [kind for kind in kinds if isinstance(kind, Record)]
    if len(records) == len(kinds) and len({len(record.items) for record in records}) == 1:
        return Record(first.cls, (join(*items) for items in zip(*(record.items for record in records), strict=True)))
    holders = [kind for kind in kinds if isinstance(kind, Holder)] or [Items(tuple, Cell())]
    for holder in holders[1:]:
        holders[0].cell.merge(holder.cell)
    if records:
        items = join(*(item for record in records for item in record.items))
        holders[0].cell.slot(ITEM).widen(items)
    return holders[0]


def without_constant_numbers(known: Type) -> Type:
    """The type with any number in place of each particular one."""
    kinds: list[Kind] = []
    for kind in known.kinds:
        if isinstance(kind, Number):
            kinds.append(Number(kind.cls))
        elif isinstance(kind, Record) and kind.cls is tuple:
            kinds.append(Record(tuple, map(without_constant_numbers, kind.items)))
        else:
            kinds.append(kind)
    return Type(*kinds)


class Dependent(Protocol):
    """A translation that holds only while some slots stay as they are."""

    def invalidate(self) -> None:
        """Have it made again."""


@dataclass(eq=False)
class Slot:
    """The type of what one place may hold.

    Attributes:
        readers: The translations that rely on the type.
        is_assigned: For an attribute: whether compiled code assigns it.
        learned: For an attribute: the ids of the Python objects whose values the type covers.
    """

    type: Type = NOTHING
    readers: set[Dependent] = field(default_factory=set)
    is_assigned: bool = False
    learned: set[int] = field(default_factory=set)
    successor: "Slot | None" = None

    @property
    def can_change(self) -> bool:
        """Whether compiled code assigns this attribute of a loaded object, or changes the container that it holds."""
        if self.successor is not None:
            return self.successor.can_change
        cells = [kind.cell for kind in self.type.kinds if isinstance(kind, Items | Entries)]
        cells += [cell for kind in self.type.kinds if isinstance(kind, ArrayKind) for cell in kind.sources]
        return bool(self.learned) and (self.is_assigned or any("changed" in cell.uses for cell in cells))

    def widen(self, more: Type) -> None:
        """Have the type cover `more`."""
        before = self.type
        if more is before and self.successor is None:
            return
        joined = join(before, more)
        if self.successor is not None:
            self.successor.widen(joined)
        elif self.type is not before:  # a merge that the join set off has come back here
            self.widen(joined)
        elif joined.key() != before.key():
            self.type = joined
            for reader in self.readers:
                reader.invalidate()

    def absorb(self, other: "Slot") -> None:
        """Take another slot's place too."""
        if self.successor is not None:
            self.successor.absorb(other)
            return
        other.successor = self
        self.is_assigned |= other.is_assigned
        self.learned |= other.learned
        self.readers |= other.readers
        for reader in other.readers:
            reader.invalidate()
        self.widen(other.type)


class Cell:
    """What is known of some containers or instances, which the code doesn't tell apart.

    Attributes:
        serial: Counts the cells, from the oldest.
        parent: The cell that this one has been merged into.
        slots: The types of their contents.
        examples: For instances: the Python objects among them, by their ids.
        uses: What compiled code does with them: any of "made", "read", "changed", "appended" and "cleared".
        changed_at: A line that changes one.
    """

    def __init__(self) -> None:
        self.serial = next(_SERIALS)
        self.parent: Cell | None = None
        self.slots: dict[Hashable, Slot] = {}
        self.examples: dict[int, Any] = {}
        self.uses: set[str] = set()
        self.changed_at: Line | None = None

    def root(self) -> "Cell":
        """The cell that this one has become a part of, or itself."""
        cell = self
        while cell.parent is not None:
            cell = cell.parent
        return cell

    def slot(self, name: Hashable) -> Slot:
        """The slot of that name, which is empty at first."""
        if name not in self.slots:
            self.slots[name] = Slot()
        return self.slots[name]

    def merge(self, other: "Cell") -> None:
        """Make one cell of two. The older one stays, so that the keys of translations do."""
        if self is other:
            return
        older, newer = (self, other) if self.serial < other.serial else (other, self)
        newer.parent = older
        older.examples |= newer.examples
        older.uses |= newer.uses
        older.changed_at = older.changed_at or newer.changed_at
        for name, slot in newer.slots.items():
            older.root().slot(name).absorb(slot)

    @property
    def is_left_out(self) -> bool:
        """Whether these are lists that would grow for ever, and that nothing reads."""
        return self.uses == {"appended", "changed"}
