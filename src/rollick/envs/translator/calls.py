"""Calls of anything: methods, classes, ufuncs, and functions that have no Python source."""

import dataclasses
import datetime
import enum
import inspect
import logging
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollick.envs.translator import loops, operators
from rollick.envs.translator.attributes import get_attribute
from rollick.envs.translator.folding import fold, is_finite
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import PRIMITIVES, Keywords, call_closure, call_function
from rollick.envs.translator.kinds import Constants, Instance, Number, Record, Unknown
from rollick.envs.translator.library import builtins, iteration, numbers
from rollick.envs.translator.library.registry import REPLACEMENTS
from rollick.envs.translator.objects import Closure, class_attribute, is_named_tuple, is_plain_class, top_package
from rollick.envs.translator.omissions import may_have_effects
from rollick.envs.translator.refusals import RefusalError
from rollick.envs.translator.storage import new_instance, read_global, write_own
from rollick.envs.translator.values import Inner, Value, class_of, constant, record

# The Python source of these is not looked at. A refusal is clearer at the user's own line.
_CLOSED_PACKAGES = {
    *("numpy", "pandas", "scipy", "sklearn", "torch", "jax", "networkx", "matplotlib", "pygame", "PIL"),
    *("os", "posixpath", "pathlib", "json", "csv", "pickle", "logging", "statistics", "re", "pprint", "copy"),
}
_PURE_PACKAGES = {"numpy", "math", "cmath", "_operator", "statistics", "pandas"}
_FILE_PACKAGES = {"io", "_io", "os", "posix", "json", "csv", "pickle", "pathlib", "pprint"}
_PURE_BUILTINS = {ord, chr, bin, hex, oct, repr, format, issubclass, ascii, logging.getLogger}
_NUMPY_WITH_EFFECTS = ("load", "save", "fromfile", "genfromtxt", "memmap", "set", "put", "place", "copyto", "fill_")
_CONSTANT_CLASSES = (np.dtype, np.iinfo, np.finfo, np.datetime64, np.timedelta64, datetime.date, datetime.timedelta)


def call(frame: Frame, callee: Value, args: Sequence[Value], keywords: Keywords | None = None) -> Value:
    """`callee(*args, **keywords)`."""
    keywords = keywords or {}
    choices = callee.kind.refs if isinstance(callee.kind, Constants) and callee.words else ()
    are_methods = choices and all(_is_method_of_constant(ref.value) for ref in choices)
    if are_methods and all(map(is_finite, [*args, *keywords.values()])):
        return _call_method_of_constant(frame, callee, args, keywords)
    return frame.by_constant(callee, lambda one: _call_one(frame, one, list(args), keywords))


def spread(frame: Frame, callee: Value, items: Value, keywords: Sequence[str | None]) -> list[Value]:
    """The positional arguments of a call, from a list. They are taken to be as many as the callee requires."""
    is_method = isinstance(callee.kind, Record) and callee.kind.cls is types.MethodType
    function = callee.items[0] if is_method else callee
    thing = function.constant if function.is_constant else None
    if thing is zip:
        return [record(iteration.Rows, [items])]
    if isinstance(thing, np.ufunc):
        return loops.unpack(frame, items, thing.nin)
    if isinstance(thing, types.FunctionType | type) and top_package(thing) not in ("builtins", "itertools", "rollick"):
        parameters = list(inspect.signature(thing).parameters.values())[is_method:]
        positional = [each for each in parameters if each.kind < each.KEYWORD_ONLY and each.name not in keywords]
        if all(each.kind != each.VAR_POSITIONAL and each.default is each.empty for each in positional):
            return loops.unpack(frame, items, len(positional))
    edit = "Unpack it into names first, and pass those."
    raise RefusalError("a call with * of a list or an array", edit, has_effects=True)


def _call_one(frame: Frame, callee: Value, args: list[Value], keywords: Keywords) -> Value:
    kind = callee.kind
    if isinstance(kind, Constants):
        return _call_constant(frame, callee.constant, args, keywords)
    if isinstance(kind, Unknown):
        refusal = kind.reason.again()
        refusal.has_effects = not kind.is_plain or may_have_effects(args, keywords)
        raise refusal
    if isinstance(kind, Record) and kind.cls is types.MethodType:
        function, owner = callee.items
        return call(frame, function, [owner, *args], keywords)
    if isinstance(kind, Record | Instance) and isinstance(kind.cls, Inner | Closure):
        return call_closure(frame, callee, args, keywords)
    method = operators.special_method(callee, "__call__")
    if method is None:
        frame.fail(TypeError, f"{class_of(kind).__name__!r} object is not callable")
    return call_function(frame, method, [callee, *args], keywords)


def _call_constant(frame: Frame, thing: Any, args: list[Value], keywords: Keywords) -> Value:
    if (name := f"{top_package(thing)}.{getattr(thing, '__qualname__', '')}") in REPLACEMENTS:
        return call_function(frame, name, args, keywords)
    if thing in REPLACEMENTS or thing in PRIMITIVES:
        return call_function(frame, thing, args, keywords)
    if isinstance(thing, np.ufunc):
        return frame.by_kinds(args, lambda ones: _call_ufunc(frame, thing, ones, keywords))
    if isinstance(thing, type):
        return _construct(frame, thing, args, keywords)
    if isinstance(thing, types.MethodDescriptorType | types.WrapperDescriptorType) and args:
        return call(frame, get_attribute(frame, args[0], thing.__name__), args[1:], keywords)
    if top_package(thing) not in _CLOSED_PACKAGES:
        if hasattr(thing, "dispatch") and hasattr(thing, "registry") and args:
            return frame.by_kind(args[0], lambda first: _dispatch(frame, thing, [first, *args[1:]], keywords))
        if isinstance(thing, types.FunctionType):
            return call_function(frame, thing, args, keywords)
        if hasattr(thing, "cache_clear"):
            return _call_cached(frame, thing.__wrapped__, args, keywords)
        if hasattr(thing, "py_func"):
            return _call_constant(frame, thing.__wrapped__, args, keywords)
    return _call_closed(frame, thing, args, keywords)


def _call_cached(frame: Frame, function: Any, args: list[Value], keywords: Keywords) -> Value:
    """Call a function anew where Python has a cache. It is refused in the end if it reads anything that changes."""
    read_before = frame.slots_read
    frame.slots_read = frame.program.read_under_cache.setdefault(frame.line, set())
    try:
        return _call_constant(frame, function, args, keywords)
    finally:
        frame.slots_read = read_before | frame.slots_read


def _dispatch(frame: Frame, generic: Any, args: list[Value], keywords: Keywords) -> Value:
    """Call a function that `singledispatch` made."""
    return call_function(frame, generic.dispatch(class_of(args[0].kind)), args, keywords)


def _call_ufunc(frame: Frame, ufunc: np.ufunc, args: list[Value], keywords: Keywords) -> Value:
    is_on_numbers = not keywords and len(args) == ufunc.nin and all(isinstance(arg.kind, Number) for arg in args)
    function = numbers.ufunc_on_numbers if is_on_numbers else np.ufunc
    return call_function(frame, function, [constant(ufunc), *args], keywords)


def _is_method_of_constant(thing: Any) -> bool:
    owner = getattr(thing, "__self__", None)
    return owner is not None and not isinstance(owner, type | types.ModuleType)


def _call_method_of_constant(frame: Frame, method: Value, args: Sequence[Value], keywords: Keywords) -> Value:
    if not all(ref.value.__name__ in ("split", "rsplit", "splitlines") for ref in method.kind.refs):
        return fold(frame, operator.call, [method, *args], keywords)
    parts = fold(frame, lambda *given, **named: tuple(operator.call(*given, **named)), [method, *args], keywords)
    return call_function(frame, list, [parts])  # a list is no constant


def _call_closed(frame: Frame, thing: Any, args: list[Value], keywords: Keywords) -> Value:
    """Call something that can't be translated. That works only if it is pure, and all is constant."""
    name = str(getattr(thing, "__qualname__", thing))
    package = top_package(thing)
    is_pure = _is_method_of_constant(thing) or thing in _PURE_BUILTINS or package in _PURE_PACKAGES
    if "random" in str(getattr(thing, "__module__", "")) or name.startswith((*_NUMPY_WITH_EFFECTS, "read_")):
        is_pure = False
    is_pure |= isinstance(thing, type) and issubclass(thing, _CONSTANT_CLASSES)
    is_pure &= not name.endswith((".now", ".today"))
    code = getattr(inspect.unwrap(thing), "__code__", None) if package == "numpy" else None
    is_pure &= code is None or "out" not in code.co_varnames[: min(len(args), code.co_argcount)]

    def with_kinds(values: list[Value]) -> Value:
        if _is_method_of_constant(thing) and is_pure and all(map(is_finite, values)):
            by_name = dict(zip(keywords, values[len(args) :], strict=True))
            return _call_method_of_constant(frame, constant(thing), values[: len(args)], by_name)
        if is_pure and all(map(is_finite, values)):
            return fold(frame, thing, values[: len(args)], dict(zip(keywords, values[len(args) :], strict=True)))
        if is_pure and not may_have_effects(args, keywords):
            for value in values:
                if isinstance(value.kind, Unknown):
                    raise value.kind.reason.again()
        if name == "str.format" and not keywords and all(operators.is_immutable(arg.type) for arg in args):
            return operators.text(frame, thing.__self__, args)
        full_name = f"{package}.{name}" if package not in ("", "builtins") else name
        edit = "Compute the same with what the manual lists as translated, or do it once in __init__."
        if not is_pure and (package in _FILE_PACKAGES or name in ("print", "input")):
            edit = "Do that outside reset and step: in __init__, in render, or in a callback."
        raise RefusalError(f"a call of {full_name}", edit, has_effects=not is_pure or may_have_effects(args, keywords))

    return frame.by_kinds([*args, *keywords.values()], with_kinds)


def _construct(frame: Frame, cls: Any, args: list[Value], keywords: Keywords) -> Value:
    if issubclass(cls, np.number | np.bool_) and len(args) == 1 and not keywords:
        return frame.by_kind(args[0], lambda one: _numpy_number(frame, cls, one))
    if issubclass(cls, BaseException):
        return record(cls, args)
    if issubclass(cls, enum.Enum) and len(args) == 1:
        if cls._missing_.__func__ is not enum.Enum._missing_.__func__:  # type: ignore[attr-defined]
            return fold(frame, cls, args)  # a Flag, or another that has more members than it lists
        return call_function(frame, builtins.member_of_enum, [constant(cls), *args])
    if is_named_tuple(cls):
        given = _bind_fields(frame, cls, args, keywords)
        return record(cls, [given.get(name) or read_global(frame, cls._field_defaults, name) for name in cls._fields])
    if top_package(cls) in _CLOSED_PACKAGES or issubclass(cls, _CONSTANT_CLASSES) or not is_plain_class(cls):
        return _call_closed(frame, cls, args, keywords)
    if cls.__new__ is not object.__new__ and cls is not types.SimpleNamespace:
        raise RefusalError(f"the method {cls.__name__}.__new__", "Do its work in __init__.", has_effects=True)

    instance = new_instance(frame, cls)
    initialise = operators.special_method(instance, "__init__")
    if cls is types.SimpleNamespace:
        for name, value in keywords.items():
            write_own(frame, instance, name, value)
    elif initialise is not None and operators.is_generated(initialise):
        _initialise_dataclass(frame, instance, _bind_fields(frame, cls, args, keywords))
    elif initialise is not None:
        call_function(frame, initialise, [instance, *args], keywords)
    return instance


def _numpy_number(frame: Frame, cls: type, value: Value) -> Value:
    if isinstance(value.kind, Constants):
        return fold(frame, cls, [value])
    function = numbers.as_numpy_number if isinstance(value.kind, Number) else np.generic
    return call_function(frame, function, [constant(cls), value])


def _bind_fields(frame: Frame, cls: type, args: list[Value], keywords: Keywords) -> dict[str, Value]:
    try:
        return dict(inspect.signature(cls).bind(*args, **keywords).arguments)
    except TypeError as error:
        frame.fail(TypeError, f"{cls.__name__}(): {error}")


def _initialise_dataclass(frame: Frame, instance: Value, given: dict[str, Value]) -> None:
    cls = instance.kind.cls
    for field in dataclasses.fields(cls):
        if field.name in given:
            value = given.pop(field.name)
        elif field.default is not dataclasses.MISSING:
            value = read_global(frame, field, "default")
        elif field.default_factory is not dataclasses.MISSING:
            value = call(frame, read_global(frame, field, "default_factory"), [])
        else:
            continue
        write_own(frame, instance, field.name, value)
    if class_attribute(cls, "__post_init__") is not None:
        names = {field.name for field in dataclasses.fields(cls)}
        init_only = [name for name in inspect.signature(cls).parameters if name not in names]
        args = [given.get(name) or read_global(frame, cls, name) for name in init_only]
        call(frame, get_attribute(frame, instance, "__post_init__"), args)
