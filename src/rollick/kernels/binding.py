"""Arguments that a kernel is given once, and keeps for many calls.

Numba unpacks every array at every call. For a step of a small network, that takes as long as the arithmetic.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from rollick.kernels.jit import kernel
from rollick.kernels.pointers import address_of, intrinsic
from rollick.spaces.tree import Array

_ROOM = 4096


class _Packed(types.Type):  # type: ignore[misc]
    """The address of a value in its native form."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents
        super().__init__(f"Packed({contents})")

    @property
    def key(self) -> Any:
        return self.contents


class _Object(types.Opaque):  # type: ignore[misc]
    """Any Python object, as it is."""


OBJECT = _Object("object")

extending.register_model(_Object)(extending.models.OpaqueModel)
extending.unbox(_Object)(lambda kind, thing, c: extending.NativeValue(c.builder.bitcast(thing, cgutils.voidptr_t)))
extending.register_model(_Packed)(extending.models.OpaqueModel)
extending.unbox(_Packed)(lambda kind, address, c: extending.NativeValue(c.pyapi.long_as_voidptr(address)))


@intrinsic
def unpack(typing: Any, packed: Any) -> Any:
    """The `values` that were given to `bind`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], context.get_value_type(packed.contents).as_pointer()), align=8)

    return packed.contents(packed), generate


def unpacker(example: tuple[Any, ...]) -> Any:
    """An intrinsic that takes the address of what `pack` made of values with the example's types, and gives them."""
    kind = numba.typeof(example)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(kind).as_pointer()), align=8)

    return intrinsic(lambda typing, address: (kind(types.int64), generate))


@intrinsic
def id_of(typing: Any, thing: Any) -> Any:
    """Python's `id` of an argument whose example was OBJECT."""
    return types.int64(OBJECT), lambda context, builder, signature, args: builder.ptrtoint(args[0], cgutils.intp_t)


@intrinsic
def _write(typing: Any, values: Any, address: Any) -> Any:
    """Returns a number that stands for the type of the values."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        assert context.get_abi_sizeof(args[0].type) <= _ROOM
        builder.store(args[0], builder.inttoptr(args[1], args[0].type.as_pointer()), align=8)
        return ir.IntType(64)(int.from_bytes(hashlib.sha256(str(values).encode()).digest()[:7]))

    return types.int64(values, types.int64), generate


@kernel
def _pack(values: Any, room: Array) -> int:
    return _write(values, address_of(room))  # type: ignore[no-any-return]


@kernel
def address(array: Array) -> int:
    """Where an array's first element lies. NumPy's own ways to ask take several times as long."""
    return address_of(array)  # type: ignore[no-any-return]


def blank_room() -> Array:
    """Room for `pack` to write to."""
    return np.zeros(_ROOM // 8, np.int64)


def pack(values: tuple[Any, ...], room: Array) -> None:
    """Write `values` in their native form, for an `unpacker`. The caller keeps their arrays alive."""
    _pack(values, room)


_COMPILED: dict[tuple[Any, int], Any] = {}


def bind(function: Any, values: tuple[Any, ...], *example: Any) -> Callable[..., Any]:
    """`function`, with `values` for it to `unpack` from its first argument. It sees later changes within their arrays.

    The other arguments must have exactly the `example`'s types.
    """
    room = blank_room()
    key = function, _pack(values, room)
    if key not in _COMPILED:
        others = (OBJECT if value is OBJECT else numba.typeof(value) for value in example)
        _COMPILED[key] = function.compile((_Packed(numba.typeof(values)), *others))
    bound: Any = functools.partial(_COMPILED[key], room.ctypes.data)
    bound.kept = values, room
    return bound  # type: ignore[no-any-return]
