"""What the translator takes each Python object for, and how it reaches the object's parts."""

import collections
import datetime
import enum
import functools
import logging
import random
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.translator.kinds import NONE, UNSET, ArrayKind, Constants, Entries, Instance, Items, Record, Unknown
from rollick.envs.translator.library.primitives import Constant
from rollick.envs.translator.library.registry import METHODS, STAND_INS, StandIn
from rollick.spaces.tree import Array

NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQfd")
_NUMBERS = NUMPY_NUMBERS | {bool, int, float}
_DICTS_AND_SETS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter, set, frozenset)
CONTAINER_CLASSES = (list, collections.deque, *_DICTS_AND_SETS)
_CONSTANT_CLASSES = (
    *(str, bytes, enum.Enum, type, types.ModuleType, types.EllipsisType, types.NotImplementedType, types.UnionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GenericAlias, logging.Logger),
    *(np.dtype, np.ufunc, np.iinfo, np.finfo, np.datetime64, np.timedelta64, type(np.sum)),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, type(functools.cache(len)), Constant),
)
WRITTEN_IN_C = (
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.BuiltinFunctionType),
)
"""The classes of the attributes of classes that have no Python source."""
_IS_HEAP_TYPE = 1 << 9
LONGEST_RECORD = 32
"""A longer tuple is loaded as one of unknown length."""


class SharedArray(np.ndarray[Any, Any]):
    """An array that compiled code reads and writes in place, and that is no part of an environment's state."""

    is_compared = True


def shared(array: Array, compared: bool = True) -> Array:
    """A view of an array as a `SharedArray`. A check against Python covers its contents if it is `compared`."""
    view = array.view(SharedArray)
    view.is_compared = compared
    return view


@dataclass(frozen=True)
class Closure:
    """In place of a class: what the functions that one `def` or `lambda` has made have in common."""

    code: types.CodeType
    example: types.FunctionType = field(compare=False)


@dataclass(frozen=True)
class Global:
    """A place outside the environment's own objects: an attribute of a module, class, function or closure cell."""

    owner_id: int
    name: str
    owner: Any = field(compare=False)

    @classmethod
    def of(cls, owner: Any, name: str) -> "Global":
        """The attribute of an object, or the entry of a dict of globals."""
        return cls(id(owner), name, owner)

    def __str__(self) -> str:
        if isinstance(self.owner, type | types.ModuleType | types.FunctionType):
            return f"{self.owner.__name__}.{self.name}"
        return self.name


class Globals:
    """The object whose attributes are named by `Global`s."""


def top_package(thing: Any) -> str:
    """The first part of the name of the module that defines a class or a function."""
    return str(getattr(thing, "__module__", None) or "").partition(".")[0]


def is_number_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether compiled code has numbers of this dtype."""
    return dtype.type in NUMPY_NUMBERS and dtype.isnative


@functools.cache
def stand_in_class(cls: Any) -> type[StandIn] | None:
    """The library's class that takes the place of this one, if any."""
    names = (f"{top_package(base)}.{base.__name__}" for base in cls.__mro__)
    return next((STAND_INS[name] for name in names if name in STAND_INS), None)


def stand_in_of(original: Any) -> Any:
    """What takes the place of an object whose family is `StandIn`."""
    cls = stand_in_class(original.__class__)
    assert cls is not None
    return cls.of(original)


def state_of(original: Any) -> Any:
    """What a state holds for an object whose family is `StandIn`. Its `restore` gives the object back."""
    describe = getattr(stand_in_class(original.__class__), "state_of", stand_in_of)
    return describe(original)


def is_global_generator(thing: Any) -> bool:
    """Whether an object is the generator behind the functions of `np.random` or `random`."""
    return thing is vars(np.random.mtrand)["_rand"] or thing is vars(random)["_inst"]


def is_library_class(cls: Any) -> bool:
    """Whether a class is one of the library's own."""
    return str(getattr(cls, "__module__", "")).startswith(f"{__package__}.library.")


def family_of(value: Any) -> Any:
    """The family of the kind that an object has in compiled code, or `StandIn` if it needs one."""
    cls: Any = type(value)
    if cls is int and not -(1 << 63) <= value < 1 << 63:
        return Constants
    if cls in _NUMBERS:
        return cls
    if value is None or value is UNSET:
        return NONE.family if value is None else UNSET.family
    if cls in (np.ndarray, SharedArray, np.memmap) and is_number_dtype(value.dtype):
        return ArrayKind, value.dtype, value.ndim
    if cls is types.FunctionType:
        holds_values = set(value.__code__.co_freevars) - {"__class__"} or value.__defaults__ or value.__kwdefaults__
        is_made_at_run_time = "<" in value.__qualname__ and top_package(value) != "rollick"
        return (Instance, Closure(value.__code__, value)) if holds_values and is_made_at_run_time else Constants
    if cls is types.MethodType or cls is types.BuiltinMethodType:
        return _family_of_method(value)
    family = _family_of_class(cls)
    return (Record, cls, len(record_parts(value))) if family is Record else family


def _family_of_method(method: Any) -> Hashable:
    owner = method.__self__
    stand_in = stand_in_class(owner.__class__)
    if stand_in is not None:
        return (Record, types.MethodType, 2) if hasattr(stand_in, method.__name__) else Unknown
    if isinstance(method, types.MethodType):
        return Record, types.MethodType, 2
    return Constants if owner is None or family_of(owner) is Constants else Unknown


@functools.cache
def _family_of_class(cls: Any) -> object:
    if issubclass(cls, enum.Enum) and issubclass(cls, int) and not issubclass(cls, enum.Flag):
        return cls
    if cls is tuple:
        return tuple
    if cls in (list, collections.deque):
        return Items, cls
    if cls in _DICTS_AND_SETS:
        return Entries, cls
    if cls in (range, slice) or is_named_tuple(cls):
        return Record
    if stand_in_class(cls) is not None:
        return StandIn
    if issubclass(cls, _CONSTANT_CLASSES) or cls is object or cls.__name__ == "cython_function_or_method":
        return Constants
    if top_package(cls) == "numba":
        return Constants
    return (Instance, cls) if is_plain_class(cls) else Unknown


def is_named_tuple(cls: Any) -> bool:
    """Whether a class was made by `namedtuple` or `NamedTuple`."""
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_plain_class(cls: type) -> bool:
    """Whether all that the instances of a class hold is in their attributes."""
    if cls is types.SimpleNamespace:
        return True
    bases = [base for base in cls.__mro__ if base is not object and top_package(base) != "typing"]
    return all(
        base.__flags__ & _IS_HEAP_TYPE and not isinstance(vars(base).get("__new__"), types.BuiltinMethodType)
        for base in bases
    )


def record_parts(value: Any) -> tuple[Any, ...]:
    """The items of an object that is loaded as a `Record`."""
    if type(value) is tuple:
        return value
    if isinstance(value, range | slice):
        return value.start, value.stop, value.step
    if isinstance(value, tuple):
        return tuple(tuple.__iter__(value))
    stand_in = stand_in_class(value.__self__.__class__)
    return value.__func__ if stand_in is None else getattr(stand_in, value.__name__), value.__self__


def extra_of(container: Any) -> Any:
    """What a container has besides its contents: a deque's `maxlen`, a defaultdict's factory, or None."""
    return getattr(container, "maxlen" if isinstance(container, collections.deque) else "default_factory", None)


def own_attribute(thing: Any, name: Any) -> Any:
    """An attribute that an object itself holds, or `UNSET`. Neither its class nor any property is asked."""
    if isinstance(thing, Globals):
        if isinstance(name.owner, dict):
            return name.owner.get(name.name, UNSET)
        return getattr(name.owner, name.name, UNSET)
    if isinstance(thing, types.FunctionType):
        if name in thing.__code__.co_freevars:
            assert thing.__closure__ is not None
            return thing.__closure__[thing.__code__.co_freevars.index(name)].cell_contents
        return getattr(thing, name, UNSET)
    if name == "_np_random" and isinstance(thing, gymnasium.Space) and vars(thing).get(name, UNSET) is None:
        return thing.np_random  # which is seeded from the system's entropy at its first use, as compiled code can't do
    if isinstance(getattr(type(thing), name, None), types.MemberDescriptorType):
        return getattr(thing, name, UNSET)
    return getattr(thing, "__dict__", {}).get(name, UNSET)


def base_of(array: Array) -> Array:
    """The array that a view's memory belongs to."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def class_attribute(cls: type, name: str, after: type | None = None) -> tuple[type, Any] | None:
    """What a class has under a name, with the library's methods for built-in classes, and the class that has it.

    Args:
        after: Search only the bases that follow this one, as `super` does.
    """
    bases = cls.__mro__ if after is None else cls.__mro__[cls.__mro__.index(after) + 1 :]
    written_in_c = None
    for base in bases:
        for methods in METHODS.get(base, []):
            for owner in methods.__mro__[:-1]:
                if name in vars(owner) and name not in ("__doc__", "__module__", "__dict__", "__hash__"):
                    return owner, vars(owner)[name]
        if name in vars(base):
            if not isinstance(vars(base)[name], WRITTEN_IN_C):
                return base, vars(base)[name]
            written_in_c = written_in_c or (base, vars(base)[name])
    return written_in_c
