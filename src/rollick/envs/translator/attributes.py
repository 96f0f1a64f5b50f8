"""Reading and assigning attributes, by Python's rules."""

import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.arrays import array_attribute
from rollick.envs.translator.folding import fold
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import call_function, primitive
from rollick.envs.translator.kinds import UNSET, ArrayKind, Constants, Instance, Number, Record, Type, Unknown
from rollick.envs.translator.learning import constant_type
from rollick.envs.translator.library import builtins, primitives
from rollick.envs.translator.library.registry import STAND_INS
from rollick.envs.translator.objects import WRITTEN_IN_C, class_attribute, is_library_class, is_named_tuple
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.storage import read_global, read_own, write_own
from rollick.envs.translator.values import NONE_VALUE, Value, class_of, constant, itself, number, record

_WRITING_METHODS = {
    *("partition", "resize", "byteswap", "setfield", "setflags", "tofile", "dump", "pop", "insert", "update", "plot"),
    *(f"to_{kind}" for kind in ("csv", "json", "pickle", "parquet", "excel", "sql", "hdf", "feather")),
}
"""The methods of arrays and tables that change those, or write a file."""


def imitated_names(cls: type) -> set[str]:
    """The classes that one of the library's takes the place of, by their packages and names."""
    names = {name for name, stand_in in STAND_INS.items() if issubclass(cls, stand_in)}
    imitated = getattr(cls, "imitates", None) if is_library_class(cls) else None
    return names | {imitated} if imitated else names


def unless_unset(frame: Frame, value: Value, otherwise: Callable[[], Value]) -> Value:
    """The value, or where that is `UNSET`, the result of other code."""
    others = [kind for kind in value.type.kinds if kind is not UNSET]
    if len(others) == len(value.type.kinds):
        return value
    if not others:
        return otherwise()
    is_unset = frame.compute("icmp eq", value.words[0], frame.program.tag(UNSET.family))
    return frame.choose(is_unset, otherwise, lambda: frame.narrowed(value, others))


def get_attribute(frame: Frame, owner: Value, name: str) -> Value:
    """`owner.name`."""
    return frame.by_kind(owner, lambda one: _of_one_kind(frame, one, name))


def _of_one_kind(frame: Frame, owner: Value, name: str) -> Value:
    kind = owner.kind
    if isinstance(kind, Unknown):
        return Value(Type(dataclasses.replace(kind, is_left_out=True)), ("0",))
    if isinstance(kind, Constants) and not _is_method_of_ufunc(kind, name):
        return _of_constants(frame, owner, name)
    if isinstance(kind, ArrayKind) and (known := array_attribute(frame, owner, name)) is not None:
        return known
    cls = class_of(kind)
    if name == "__class__":
        return constant(cls)
    if isinstance(kind, Number) and issubclass(cls, enum.Enum):
        if name == "value":
            return constant(owner.constant.value) if owner.is_constant else number(int, owner.words[0])
        members = {member.value: constant(member) for member in cls}
        return frame.by_word(frame.word(owner), members, lambda one: fold(frame, operator.attrgetter(name), [one]))
    if isinstance(kind, Record) and cls is super:
        after, instance = owner.items
        return frame.by_kind(instance, lambda one: _of_class(frame, one, name, after.constant))
    if is_named_tuple(cls) and name in cls._fields:  # type: ignore[attr-defined]
        return owner.items[cls._fields.index(name)]  # type: ignore[attr-defined]

    if is_named_tuple(cls) and name == "_replace":
        return record(types.MethodType, [itself(builtins.replaced_fields), owner])

    found = class_attribute(cls, name)
    _refuse_own_rules(cls, found, "__getattribute__")
    if isinstance(kind, Instance) and name != "__dict__" and not (found and isinstance(found[1], property)):
        own = read_own(frame, owner, name)
        assigned = [kind for kind in own.type.kinds if kind is not UNSET]
        if assigned and is_library_class(cls):  # its __init__ has run
            return frame.narrowed(own, assigned)
        return unless_unset(frame, own, lambda: _of_class(frame, owner, name))
    return _of_class(frame, owner, name)


def _refuse_own_rules(cls: type, found: tuple[type, Any] | None, method: str) -> None:
    """Refuse a class that has its own method for reaching attributes, or an attribute that is a data descriptor."""
    rule = class_attribute(cls, method)
    if rule is not None and not isinstance(rule[1], WRITTEN_IN_C):
        raise RefusalError(f"the method {cls.__name__}.{method}", "Use properties in its place.", has_effects=True)
    if found is not None and isinstance(getattr(type(found[1]), "__set__", None), types.FunctionType):
        raise RefusalError(f"the descriptor {type(found[1]).__name__}", "Use a property.", has_effects=True)


def _is_method_of_ufunc(kind: Constants, name: str) -> bool:
    is_method = isinstance(vars(np.ufunc).get(name), types.MethodDescriptorType) and name != "resolve_dtypes"
    return is_method and all(isinstance(ref.value, np.ufunc) for ref in kind.refs)


def _of_constants(frame: Frame, owner: Value, name: str) -> Value:
    def is_settled(thing: Any) -> bool:
        may_be_assigned = isinstance(thing, type | types.ModuleType | types.FunctionType)
        return not may_be_assigned and constant_type(getattr(thing, name, None)) is not None

    def of_one(one: Value) -> Value:
        message = f"{one.constant!r:.60} has no attribute {name!r}"
        return unless_unset(frame, read_global(frame, one.constant, name), lambda: frame.fail(AttributeError, message))

    if all(is_settled(ref.value) for ref in owner.kind.refs):
        return fold(frame, operator.attrgetter(name), [owner])
    return frame.by_constant(owner, of_one)


def _of_class(frame: Frame, owner: Value, name: str, after: type | None = None) -> Value:
    """An attribute that the owner doesn't hold itself."""
    cls = class_of(owner.kind)
    found = class_attribute(cls, name, after)
    if found is None or (isinstance(found[1], types.MemberDescriptorType) and isinstance(owner.kind, Instance)):
        return _missing(frame, owner, name, after)
    holder, attribute = found
    if isinstance(attribute, types.FunctionType) or attribute is object.__init__:
        return record(types.MethodType, [itself(attribute), owner])
    if isinstance(attribute, property):
        return call_function(frame, attribute.fget, [owner])
    if isinstance(attribute, functools.cached_property):
        value = call_function(frame, attribute.func, [owner])
        write_own(frame, owner, name, value)
        return value
    if isinstance(attribute, staticmethod):
        return itself(attribute.__func__)
    if isinstance(attribute, classmethod):
        return record(types.MethodType, [itself(attribute.__func__), constant(cls)])
    if hasattr(attribute, "cache_clear"):
        return record(types.MethodType, [itself(attribute), owner])
    if isinstance(attribute, WRITTEN_IN_C) or hasattr(type(attribute), "__get__"):
        return _not_translated(frame, cls, name)
    return read_global(frame, holder, name)


def _missing(frame: Frame, owner: Value, name: str, after: type | None) -> Value:
    cls = class_of(owner.kind)
    is_special = name.startswith("__")
    fallback = class_attribute(cls, "__getattr__")
    if imitated_names(cls) and not is_special and getattr(cls, "original_has", lambda name: True)(name):
        return _not_translated(frame, cls, name)
    if fallback is not None and after is None and not (is_special and is_library_class(cls)):
        return call_function(frame, fallback[1], [owner, constant(name)])
    frame.fail(AttributeError, f"{cls.__name__!r} object has no attribute {name!r}")


def _not_translated(frame: Frame, cls: type, name: str) -> Value:
    """An attribute that Python's object has, and that the library doesn't know."""
    imitated = sorted(imitated_names(cls))
    own_names = [each for each, stand_in in STAND_INS.items() if stand_in is cls]
    construct = f"{next(iter(own_names + imitated), cls.__name__)}.{name}"
    lines = () if frame.source.is_ours else (frame.line,)
    reason = RefusalError(construct, "Compute the same with what the manual lists as translated.", lines)
    is_data = issubclass(cls, np.ndarray | np.generic | int | float) or construct.startswith(("pandas.", "datetime."))
    return Value(Type(Unknown(reason, is_left_out=True, is_plain=is_data and name not in _WRITING_METHODS)), ("0",))


def set_attribute(frame: Frame, owner: Value, name: str, value: Value) -> Value:
    """`owner.name = value`."""

    def assign(one: Value) -> Value:
        if isinstance(one.kind, Constants):
            edit = "Keep the value on the environment's instance, since environments run at the same time."
            raise RefusalError(f"an assignment to {name} of a class or a module", edit)
        cls = class_of(one.kind)
        found = class_attribute(cls, name)
        if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
            frame.fail(dataclasses.FrozenInstanceError, f"cannot assign to field {name!r}")
        _refuse_own_rules(cls, found, "__setattr__")
        if found is not None and isinstance(found[1], property) and found[1].fset is not None:
            call_function(frame, found[1].fset, [one, value])
        elif isinstance(one.kind, ArrayKind) or (imitated_names(cls) and not frame.source.is_ours):
            raise RefusalError(f"an assignment to the attribute {name} of a library's object", "Make a new object.")
        elif not isinstance(one.kind, Instance) or (found is not None and isinstance(found[1], property)):
            frame.fail(AttributeError, f"the attribute {name!r} of a {cls.__name__!r} object can't be set")
        else:
            write_own(frame, one, name, value)
        return NONE_VALUE

    return frame.by_kind(owner, assign)


def _by_name(frame: Frame, name: Value, translate: Callable[[str], Value]) -> Value:
    def with_name(one: Value) -> Value:
        if class_of(one.kind) is not str:
            frame.fail(TypeError, "attribute name must be string")
        return translate(one.constant)

    return frame.by_constant(name, with_name)


@primitive(primitives.attribute)
def _attribute(frame: Frame, owner: Value, name: Value) -> Value:
    def of_one(one: Value, name: str) -> Value:
        is_imitation = imitated_names(class_of(one.kind))  # which refuses an unknown owner
        found = get_attribute(frame, one, name)
        if is_imitation and isinstance(found.kind, Unknown):  # the original may not have it at all
            raise found.kind.reason.again()
        return found

    return _by_name(frame, name, lambda text: frame.by_kind(owner, lambda one: of_one(one, text)))


@primitive(setattr)
def _setattr(frame: Frame, owner: Value, name: Value, value: Value) -> Value:
    return _by_name(frame, name, lambda one: set_attribute(frame, owner, one, value))


@primitive(object.__init__)
def _initialise_object(frame: Frame, instance: Value) -> Value:
    return NONE_VALUE
