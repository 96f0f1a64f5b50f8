"""What the translations of all functions of one environment have in common."""

import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from rollick.envs.translator import memory
from rollick.envs.translator.kinds import (
    NONE,
    NOTHING,
    UNSET,
    Cell,
    Constants,
    Number,
    Record,
    Ref,
    Slot,
    Type,
    Unknown,
)
from rollick.envs.translator.learning import Learner
from rollick.envs.translator.objects import is_named_tuple
from rollick.envs.translator.refusals import Line, RefusalError
from rollick.envs.translator.sources import Source, source_of

T = TypeVar("T")


class Numbering(Generic[T]):
    """Numbers things from 0, in the order in which they are first asked for."""

    def __init__(self) -> None:
        self._numbers: dict[T, int] = {}
        self.things: list[T] = []

    def __call__(self, thing: T) -> int:
        if thing not in self._numbers:
            self._numbers[thing] = len(self.things)
            self.things.append(thing)
        return self._numbers[thing]

    def get(self, thing: T) -> int | None:
        """A thing's number, if it has one."""
        return self._numbers.get(thing)


class Fault(NamedTuple):
    """An exception that compiled code may raise. Without a constant `message`, its arguments are in the context."""

    cls: type[BaseException]
    message: str | None


@dataclass(eq=False)
class Version:
    """The translation of one function for some types of arguments.

    Attributes:
        arguments: The type of each parameter and captured variable.
        text: The LLVM function. It calls others by their numbers.
        faults: The numbers of the faults that it may raise.
        cells: The cells of the containers that it makes, by the place in its code.
        made: The cells that it and the library functions that it calls make.
        changed: For a library function: the cells of the containers that it changes and hasn't made.
        slots_read: The slots that it reads, itself or in what it calls.
        has_effects: Whether it changes something that it may not have made.
        omission: The reason for something that is left out of it, or of what it calls.
        is_empty: Whether it does nothing but return a constant.
    """

    number: int
    source: Source
    arguments: dict[str, Type]
    text: str = ""
    result: Type = NOTHING
    faults: frozenset[int] = frozenset()
    callers: set["Version"] = field(default_factory=set)
    cells: dict[Hashable, Cell] = field(default_factory=dict)
    made: set[Cell] = field(default_factory=set)
    changed: set[Cell] = field(default_factory=set)
    slots_read: set[Slot] = field(default_factory=set)
    has_effects: bool = False
    omission: RefusalError | None = None
    is_stale: bool = True
    is_recursive: bool = False
    is_empty: bool = False

    def invalidate(self) -> None:
        """Have it translated again, and all that call it."""
        if not self.is_stale:
            self.is_stale = True
            for caller in self.callers:
                caller.invalidate()


_FIXED_TAGS: dict[Hashable, int] = {
    UNSET.family: memory.UNSET_TAG,
    NONE.family: memory.NONE_TAG,
    Constants: memory.CONSTANT_TAG,
    Unknown: memory.UNKNOWN_TAG,
}


class Program:
    """The tables that give meaning to the numbers in compiled code, and the translations so far.

    Attributes:
        translate: Makes a version's text.
        subject, globals: The types of the object that the entries work on, and of all global variables.
        running: The versions that are being translated, from the outermost.
        attributes: For each class, the attributes that have a place in its instances.
        classes: The classes whose sizes the code asks for. Those are known only at the end.
        lists: The cells of the lists that are appended to. Whether they are left out is known only at the end.
        left_out: The names of the attributes and keys that hold something that wasn't compiled, with the reasons.
        in_order: The cells of the sets whose order counts, each with a version that relies on that.
        read_under_cache: For each line that calls a function with a cache, the slots that this reads.
        copiers: The versions that copy instances, and so depend on which attributes are assigned.
        uses_float32: Whether any arithmetic is done in single precision.
    """

    def __init__(self, translate: Callable[["Program", Version], None]) -> None:
        self.translate = translate
        self.learner = Learner()
        self.subject = Slot()
        self.globals = self.learner.new_instance_cell()
        self.versions: list[Version] = []
        self.versions_by_key: dict[Hashable, Version] = {}
        self.running: list[Version] = []
        self.constants = Numbering[Ref]()
        self.faults = Numbering[Fault]()
        self.lines = Numbering[Line]()
        self.tables = Numbering[tuple[str, ...]]()
        self.classes = Numbering[Any]()
        self.lists = Numbering[Cell]()
        self.attributes: dict[Any, Numbering[Hashable]] = {}
        self.left_out: dict[str, str] = {}
        self.in_order: dict[Cell, Version] = {}
        self.read_under_cache: dict[Line, set[Slot]] = {}
        self.copiers: set[Version] = set()
        self.uses_float32 = False
        self._tags = dict(_FIXED_TAGS)
        self._families = {tag: family for family, tag in self._tags.items()}
        self._sources: dict[Hashable, Source] = {}

    def source(self, function: types.FunctionType) -> Source:
        """A function's source."""
        key = Ref(function)
        if key not in self._sources:
            self._sources[key] = source_of(function)
        return self._sources[key]

    def inner_source(self, outer: Source, node: Any) -> Source:
        """The source of a function that another defines."""
        if (outer, node) not in self._sources:
            self._sources[outer, node] = Source(node, outer.function, outer.class_name)
        return self._sources[outer, node]

    def tag(self, family: Any) -> int:
        """The tag of a family's values."""
        if family not in self._tags:
            if family is tuple or (isinstance(family, tuple) and family[0] is Record and is_named_tuple(family[1])):
                category = memory.TUPLE
            elif isinstance(family, type):
                category = memory.REAL if Number(family).is_real else memory.INTEGER
            else:
                category = memory.BLOCK
            tag = 8 * len(self._tags) + category
            self._tags[family] = tag
            self._families[tag] = family
        return self._tags[family]

    def family(self, tag: int) -> Any:
        """The family that has a tag."""
        return self._families[tag]

    def classes_in_use(self) -> list[Any]:
        """The classes of all that has a tag."""
        return [family[1] if isinstance(family, tuple) else family for family in self._tags]

    def attributes_of(self, cls: Any) -> Numbering[Hashable]:
        """The attributes that have a place in the instances of a class."""
        return self.attributes.setdefault(cls, Numbering())
