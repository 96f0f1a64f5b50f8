"""A value of the function that is being translated: its type, and the LLVM operands that hold it."""

import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator.kinds import (
    NONE,
    UNSET,
    ArrayKind,
    Constants,
    Holder,
    Kind,
    Number,
    Record,
    Ref,
    Type,
    Unknown,
    word_to_number,
)
from rollick.envs.translator.learning import constant_type
from rollick.envs.translator.library.primitives import Text
from rollick.envs.translator.library.registry import STAND_INS
from rollick.envs.translator.objects import is_named_tuple
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.sources import Source


class Value(NamedTuple):
    """A value. Each word is an `i64`.

    A constant has no words, a record has those of its items, and any other value of a single kind has one. A value of
    several kinds has a pair, as in memory.
    """

    type: Type
    words: tuple[str, ...] = ()

    @property
    def kind(self) -> Any:
        """The value's kind, if it has just one."""
        return self.type.kind

    @property
    def is_constant(self) -> bool:
        """Whether `constant` can give the value as a Python object."""
        return not self.words and _is_constant(self.kind)

    @property
    def constant(self) -> Any:
        """The Python object that a constant is."""
        kind = self.kind
        if isinstance(kind, Number):
            assert kind.word is not None
            return word_to_number(kind.cls, kind.word)
        if isinstance(kind, Constants):
            return kind.refs[0].value
        if isinstance(kind, Record):
            built = build_record(kind.cls, [item.constant for item in self.items])
            return built.restore(None) if kind.cls in STAND_INS.values() else built
        return None

    @property
    def items(self) -> list["Value"]:
        """The parts of a record."""
        items = []
        start = 0
        for item in self.kind.items:
            items.append(Value(item, self.words[start : start + item.width]))
            start += item.width
        return items


@dataclass(frozen=True)
class Inner:
    """In place of a record's class: a function that compiled code defines. The items are what it captures."""

    source: Source
    names: tuple[str, ...]


TEXT_REFUSAL = RefusalError("a string that is made from a number", "Keep the number itself, or choose among strings.")
NONE_VALUE = Value(Type(NONE))
UNSET_VALUE = Value(Type(UNSET))


def _is_constant(kind: Kind | None) -> bool:
    if isinstance(kind, Record):
        can_be_built = kind.cls in (tuple, range, slice) or is_named_tuple(kind.cls)
        return can_be_built and all(_is_constant(item.kind) for item in kind.items)
    return kind is not None and kind is not UNSET


def build_record(cls: Any, parts: list[Any]) -> Any:
    """The Python object that a record stands for."""
    if cls is Text:
        return parts[0].format(*parts[1:])
    if isinstance(cls, type) and issubclass(cls, tuple):
        return tuple.__new__(cls, parts)
    return cls(*parts)


def constant(thing: Any) -> Value:
    """The value of an object that can't change."""
    known = constant_type(thing)
    if known is None:
        raise RefusalError(f"a constant of the class {type(thing).__name__}", "Compute it once in __init__.")
    return Value(known)


def number(cls: type, word: str) -> Value:
    """A number that isn't constant."""
    return Value(Type(Number(cls)), (word,))


def record(cls: Any, items: Iterable[Value]) -> Value:
    """A tuple or another record."""
    items = list(items)
    return Value(Type(Record(cls, (item.type for item in items))), tuple(w for item in items for w in item.words))


def left_out(reason: RefusalError) -> Value:
    """The result of code that only computes a value, and that can't be compiled."""
    return Value(Type(Unknown(reason, is_left_out=True, is_plain=True)), ("0",))


def class_of(kind: Kind) -> type:
    """The Python class of the values of a kind. Of several constants, that of the first."""
    if isinstance(kind, Unknown):
        raise kind.reason.again()
    if isinstance(kind, Record) and kind.cls is Text:
        raise TEXT_REFUSAL.again()
    if isinstance(kind, Constants):
        return type(kind.refs[0].value)
    if isinstance(kind, ArrayKind):
        return np.ndarray
    if isinstance(kind, Number | Record | Holder):
        return kind.cls if isinstance(kind.cls, type) else types.FunctionType
    return types.NoneType


def itself(thing: Any) -> Value:
    """The constant that is this very object, such as a class's method."""
    return Value(Type(Constants([Ref(thing)])))
