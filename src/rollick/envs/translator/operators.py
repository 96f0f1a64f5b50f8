"""Operators, comparisons, truth and subscripts on values of any kind, by Python's protocols."""

import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollick.envs.translator import arithmetic, arrays, containers
from rollick.envs.translator.arithmetic import COMPARISONS, Operator, from_bit
from rollick.envs.translator.attributes import get_attribute
from rollick.envs.translator.folding import fold, is_finite
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import call_function, primitive
from rollick.envs.translator.kinds import NONE, ArrayKind, Constants, Items, Number, Record, Unknown
from rollick.envs.translator.library import sequences
from rollick.envs.translator.library.primitives import Text
from rollick.envs.translator.objects import WRITTEN_IN_C, class_attribute, is_library_class
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.values import NONE_VALUE, Value, class_of, constant, number, record

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_BINARY: tuple[Operator, ...] = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, operator.matmul, *COMPARISONS),
)
_UNARY: tuple[Operator, ...] = (operator.neg, operator.pos, operator.invert, operator.abs)


def special_method(value: Value, name: str) -> types.FunctionType | None:
    """A method such as `__len__` of a value of one kind, if it is the library's or written in Python."""
    found = class_attribute(class_of(value.kind), name)
    return found[1] if found is not None and isinstance(found[1], types.FunctionType) else None


def _not_possible(frame: Frame, what: str, operands: Sequence[Value], methods: Sequence[str]) -> Value:
    """End the path with Python's `TypeError`, or refuse if Python has one of the methods that the library lacks."""
    classes = [class_of(operand.kind) for operand in operands]
    construct = f"{what} on {' and '.join(cls.__name__ for cls in classes)}"
    for operand, cls, name in zip(operands, classes, methods, strict=True):
        found = class_attribute(cls, name)
        is_lacking = is_library_class(cls) if found is None else isinstance(found[1], WRITTEN_IN_C)
        is_known = isinstance(operand.kind, Number) or (cls is str and name in ("__add__", "__lt__", "__gt__"))
        if is_lacking and not is_known and types.NoneType not in classes and (found is None or found[0] is not object):
            raise RefusalError(construct, "Compute the same with numbers, lists or arrays.")
    frame.fail(TypeError, f"there is no {construct}")


def _call_special(frame: Frame, name: str, owner: Value, *args: Value) -> Value:
    method = special_method(owner, name)
    if method is None:
        return _not_possible(frame, name, [owner], [name])
    return call_function(frame, method, [owner, *args])


@primitive(operator.truth)
def truth(frame: Frame, value: Value) -> Value:
    """`bool(value)`."""

    def of_one(one: Value) -> Value:
        if is_finite(one):
            return fold(frame, bool, [one])
        if isinstance(one.kind, Number):
            return arithmetic.cast(frame, one, bool)
        for name in ("__bool__", "__len__"):
            if (method := special_method(one, name)) is not None:
                return truth(frame, call_function(frame, method, [one]))
        return constant(True)

    return frame.by_kind(value, of_one)


@primitive(operator.not_)
def negation(frame: Frame, value: Value) -> Value:
    """`not value`."""
    return arithmetic.binary(frame, operator.xor, truth(frame, value), constant(True))


def unary(frame: Frame, value: Value, operation: Operator) -> Value:
    """`-value`, `+value`, `~value` or `abs(value)`."""

    def of_one(one: Value) -> Value:
        if isinstance(one.kind, Number):
            return arithmetic.unary(frame, operation, one)
        return (
            fold(frame, operation, [one]) if is_finite(one) else _call_special(frame, f"__{operation.__name__}__", one)
        )

    return frame.by_kind(value, of_one)


def binary(frame: Frame, a: Value, b: Value, operation: Operator, in_place: bool = False) -> Value:
    """An operator or a comparison."""
    return frame.by_kinds([a, b], lambda ones: _binary(frame, operation, ones[0], ones[1], in_place))


for _operation in _BINARY:
    primitive(_operation)(functools.partial(binary, operation=_operation))
for _operation in _UNARY:
    primitive(_operation)(functools.partial(unary, operation=_operation))
primitive(abs)(functools.partial(unary, operation=operator.abs))


def _equals_only_itself(value: Value) -> bool:
    if not isinstance(value.kind, Constants):
        return False
    things = [ref.value for ref in value.kind.refs]
    return all(
        type(thing) in (str, bytes) or (isinstance(thing, enum.Enum) and not isinstance(thing, str | float))
        for thing in things
    )


def _binary(frame: Frame, operation: Operator, a: Value, b: Value, in_place: bool) -> Value:
    if isinstance(a.kind, Number) and isinstance(b.kind, Number):
        return arithmetic.binary(frame, operation, a, b)
    is_equality = operation in (operator.eq, operator.ne)
    if is_equality and _equals_only_itself(a) and _equals_only_itself(b):
        same = is_same(frame, a, b)
        return same if operation is operator.eq else negation(frame, same)
    if is_finite(a) and is_finite(b):
        return fold(frame, operation, [a, b])
    for one, other in ((a, b), (b, a)):
        if arithmetic.are_number_like(one) and isinstance(other.kind, Number | ArrayKind):
            if operation in (operator.and_, operator.or_, operator.xor):
                raise RefusalError("a Flag that is combined with a number", "Use its value.")
            plain = fold(frame, operator.attrgetter("value"), [one])
            return binary(frame, plain if one is a else a, b if one is a else plain, operation, in_place)
        if one.is_constant and class_of(one.kind) is int and isinstance(one.kind, Constants):
            if not isinstance(other.kind, Number) or other.kind.cls in (int, bool):
                raise RefusalError("an int of more than 64 bits", "Use np.uint64, or a float.")
            fitted = fold(frame, other.kind.cls, [one])
            return arithmetic.binary(frame, operation, fitted if one is a else a, b if one is a else fitted)

    name = operation.__name__.rstrip("_")
    mirrored = _MIRRORED.get(name, f"r{name}")
    attempts = [(f"__i{name}__", a, b)] * in_place + [(f"__{name}__", a, b), (f"__{mirrored}__", b, a)]

    def attempt(rest: list[tuple[str, Value, Value]]) -> Value:
        if not rest:
            if is_equality:
                return _default_equality(frame, operation, a, b)
            return _not_possible(frame, f"operator.{name}", [a, b], [f"__{name}__", f"__{mirrored}__"])
        method_name, owner, other = rest[0]
        method = None if isinstance(owner.kind, Constants) else special_method(owner, method_name)
        if method is None:
            return attempt(rest[1:])
        if is_generated(method):
            is_same_class = class_of(a.kind) is class_of(b.kind)
            return _compare_fields(frame, operation, a, b) if is_same_class else attempt(rest[1:])
        result = call_function(frame, method, [owner, other])
        held = result.type.of_family(Constants)
        if held is None or not any(ref.value is NotImplemented for ref in held.refs):
            return result
        return frame.by_constant(result, lambda one: attempt(rest[1:]) if _is_not_implemented(one) else one)

    return attempt(attempts)


def _is_not_implemented(value: Value) -> bool:
    return isinstance(value.kind, Constants) and value.constant is NotImplemented


def is_generated(method: types.FunctionType) -> bool:
    """Whether a method is one that `dataclass` wrote."""
    return method.__code__.co_filename == "<string>"


def _default_equality(frame: Frame, operation: Operator, a: Value, b: Value) -> Value:
    """`==` or `!=` where no method of that name decides."""
    if operation is operator.ne:
        return negation(frame, _binary(frame, operator.eq, a, b, in_place=False))
    return is_same(frame, a, b)


def _compare_fields(frame: Frame, operation: Operator, a: Value, b: Value) -> Value:
    """A comparison that `dataclass` has written."""
    names = [field.name for field in dataclasses.fields(class_of(a.kind)) if field.compare]
    left, right = (record(tuple, [get_attribute(frame, one, name) for name in names]) for one in (a, b))
    return binary(frame, left, right, operation)


@primitive(operator.is_)
def is_same(frame: Frame, a: Value, b: Value) -> Value:
    """`a is b`. Equal numbers of one class count as the same."""

    def of_kinds(ones: list[Value]) -> Value:
        one, other = ones
        for unknown, rest in ((one, other), (other, one)):
            if isinstance(unknown.kind, Unknown) and (unknown.kind.is_left_out or rest.kind is not NONE):
                raise unknown.kind.reason.again()
        if one.kind.family != other.kind.family:
            return constant(False)
        if isinstance(one.kind, Constants) and not one.kind.members & other.kind.members:
            return constant(False)
        if isinstance(one.kind, Record) or isinstance(other.kind, Record):
            raise RefusalError("a test of whether two tuples are the same object", "Compare them with ==.")
        if not one.words and not other.words:
            return constant(one.type.key() == other.type.key())
        return from_bit(frame, frame.compute("icmp eq", frame.word(one), frame.word(other)))

    return frame.by_kinds([a, b], of_kinds)


@primitive(operator.contains)
def contains(frame: Frame, container: Value, member: Value) -> Value:
    """`member in container`."""

    def in_one(one: Value) -> Value:
        if is_finite(one) and (is_finite(member) or class_of(one.kind) in (str, bytes)):
            return fold(frame, operator.contains, [one, member])
        method = None if isinstance(one.kind, Constants) else special_method(one, "__contains__")
        return truth(frame, call_function(frame, method or sequences.has_member, [one, member]))

    return frame.by_kind(container, in_one)


@primitive(len)
def length(frame: Frame, value: Value) -> Value:
    """`len(value)`."""

    def of_one(one: Value) -> Value:
        if isinstance(one.kind, Constants):
            return fold(frame, len, [one])
        return containers.length(frame, one) if _is_plain_sequence(one) else _call_special(frame, "__len__", one)

    return frame.by_kind(value, of_one)


def _is_plain_sequence(value: Value) -> bool:
    return isinstance(value.kind, Items) or (isinstance(value.kind, Record) and value.kind.cls is tuple)


def _position(frame: Frame, items: Value, index: Value) -> Value:
    """A whole number as a position in a list, a deque or a tuple."""
    n = containers.length(frame, items)
    if n.is_constant and index.is_constant and -n.constant <= index.constant < n.constant:
        return constant(int(index.constant) % n.constant)
    return number(int, arrays.checked_position(frame, arrays.whole_word(frame, index), frame.word(n)))


@primitive(operator.getitem)
def get_item(frame: Frame, owner: Value, index: Value) -> Value:
    """`owner[index]`."""

    def of_one(one: Value) -> Value:
        if isinstance(one.kind, ArrayKind) and (indices := arrays.element_indices(one, index)) is not None:
            return arrays.read_element(frame, one, indices)
        if _is_plain_sequence(one) and arrays.is_whole(index):
            return containers.item(frame, one, _position(frame, one, index))
        if index.kind is None:
            return frame.by_kind(index, lambda single: get_item(frame, one, single))
        if is_finite(one) and is_finite(index) and not is_library_class(class_of(one.kind)):
            return fold(frame, operator.getitem, [one, index])
        if (
            isinstance(one.kind, Record)
            and one.kind.cls is tuple
            and index.is_constant
            and class_of(index.kind) is slice
        ):
            return record(tuple, one.items[index.constant])
        if isinstance(one.kind, Constants) and class_of(one.kind) in (str, bytes) and arrays.is_whole(index):
            return get_item(frame, fold(frame, tuple, [one]), index)
        return _call_special(frame, "__getitem__", one, index)

    return frame.by_kind(owner, of_one)


@primitive(operator.setitem)
def set_item(frame: Frame, owner: Value, index: Value, value: Value) -> Value:
    """`owner[index] = value`."""

    def of_kinds(ones: list[Value]) -> Value:
        one, new = ones
        if isinstance(one.kind, ArrayKind) and isinstance(new.kind, Number):
            indices = arrays.element_indices(one, index)
            if indices is not None:
                return arrays.write_element(frame, one, indices, new)
        if isinstance(one.kind, Items) and one.kind.cls is not tuple and arrays.is_whole(index):
            return containers.set_item(frame, one, _position(frame, one, index), new)
        if index.kind is None:
            return frame.by_kind(index, lambda single: set_item(frame, one, single, new))
        _call_special(frame, "__setitem__", one, index, new)
        return NONE_VALUE

    return frame.by_kinds([owner, value], of_kinds)


def delete_item(frame: Frame, owner: Value, index: Value) -> Value:
    """`del owner[index]`."""
    return frame.by_kind(owner, lambda one: _call_special(frame, "__delitem__", one, index))


def text(frame: Frame, template: str, values: Sequence[Value]) -> Value:
    """`template.format(*values)`. With a number in it, the string is made only if Python comes to see it."""
    if all(map(is_finite, values)) and np.prod([len(getattr(value.kind, "refs", [0])) for value in values]) <= 256:
        return fold(frame, template.format, values)
    return record(Text, [constant(template), *values])


def is_immutable(value: Any) -> bool:
    """Whether the values of a type are sure to print later as they do now."""
    return all(
        all(map(is_immutable, kind.items))
        if isinstance(kind, Record)
        else kind is NONE or isinstance(kind, Number | Constants)
        for kind in value.kinds
    )
