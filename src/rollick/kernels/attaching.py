"""Attaching a kernel to arguments that it is given once, and keeps for many calls.

Numba converts every array from its Python form at every call. For a step of a small network, that takes as long as the
arithmetic. So such arguments are *packed*: converted once, and written to a block of memory. The kernel then gets only
that block's address:

    @kernel
    def total(packed: Packed, n: int) -> float:
        values, scale = unpack(packed)
        ...

    attached = bind(total, (values, scale), 0)  # 0 is an example of `n`
    attached(5)
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from rollick.kernels.intrinsics import (
    INT64,
    Builder,
    Definition,
    Intrinsic,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    intrinsic,
)
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import Address, address_of
from rollick.spaces.tree import Array

Packed: TypeAlias = object
"""The first argument of a kernel that `attach` attaches. Its only use is to be given to `unpack`."""

_MOST_PACKED_BYTES = 4096


class _PackedType(types.Type):  # type: ignore[misc]
    """The Numba type of the address of packed values, whose own type is `contents`."""

    def __init__(self, contents: types.Type) -> None:
        self.contents = contents
        super().__init__(f"Packed({contents})")

    @property
    def key(self) -> types.Type:
        """What Numba tells two of these types apart by."""
        return self.contents


class _ObjectType(types.Opaque):  # type: ignore[misc]
    """The Numba type of any Python object, which a kernel gets unconverted."""


OBJECT = _ObjectType("object")
"""For `attach`: the example of an argument that may be any Python object. The kernel reads it with `id_of`."""


def _unbox_packed(kind: types.Type, address: ir.Value, unboxing: Any) -> extending.NativeValue:
    return extending.NativeValue(unboxing.pyapi.long_as_voidptr(address))


def _unbox_object(kind: types.Type, pointer: ir.Value, unboxing: Any) -> extending.NativeValue:
    return extending.NativeValue(unboxing.builder.bitcast(pointer, cgutils.voidptr_t))


extending.register_model(_PackedType)(extending.models.OpaqueModel)
extending.register_model(_ObjectType)(extending.models.OpaqueModel)
extending.unbox(_PackedType)(_unbox_packed)
extending.unbox(_ObjectType)(_unbox_object)


@intrinsic
def unpack(typing: TypingContext, packed: _PackedType) -> Definition:
    """The `values` that `attach` attached the calling kernel to."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [pointer] = args
        return builder.load(builder.bitcast(pointer, context.get_value_type(packed.contents).as_pointer()), align=8)

    return packed.contents(packed), generate


def unpacker(example: tuple[object, ...]) -> Intrinsic:
    """An intrinsic that takes the address of what `pack` wrote, and returns those values.

    The values must have exactly the example's types.
    """
    contents = numba.typeof(example)

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [address] = args
        return builder.load(builder.inttoptr(address, context.get_value_type(contents).as_pointer()), align=8)

    return intrinsic(lambda typing, address: (contents(types.int64), generate))


def repacker(example: tuple[object, ...]) -> Intrinsic:
    """An intrinsic that takes the address of what `pack` wrote, and returns the first argument of an attached kernel.

    The values must have exactly the example's types.
    """
    packed = _PackedType(numba.typeof(example))

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [address] = args
        return builder.inttoptr(address, context.get_value_type(packed))

    return intrinsic(lambda typing, address: (packed(types.int64), generate))


@intrinsic
def id_of(typing: TypingContext, thing: _ObjectType) -> Definition:
    """Python's `id`, which is the address, of an argument whose example was OBJECT."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [pointer] = args
        return builder.ptrtoint(pointer, cgutils.intp_t)

    return types.int64(OBJECT), generate


@intrinsic
def _write_native(typing: TypingContext, values: types.Type, address: types.Type) -> Definition:
    """Write values in their native form at an address, and return a hash of their type."""
    type_hash = int.from_bytes(hashlib.sha256(str(values).encode()).digest()[:7])

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        native, address = args
        assert context.get_abi_sizeof(native.type) <= _MOST_PACKED_BYTES
        builder.store(native, builder.inttoptr(address, native.type.as_pointer()), align=8)
        return INT64(type_hash)

    return types.int64(values, types.int64), generate


@kernel
def _pack(values: tuple[object, ...], room: Array) -> int:
    """Write values in their native form into `room`, and return a hash of their type."""
    type_hash: int = _write_native(values, address_of(room))
    return type_hash


@kernel
def address(array: Array) -> Address:
    """The address of an array's first element, for Python. NumPy's own ways to ask take several times as long."""
    first: Address = address_of(array)
    return first


def blank_room() -> Array:
    """An int64 array that is large enough for `pack` to write to."""
    return np.zeros(_MOST_PACKED_BYTES // 8, np.int64)


def pack(values: tuple[object, ...], room: Array) -> None:
    """Write `values` in their native form into `room`, for an `unpacker`. The caller keeps their arrays alive."""
    _pack(values, room)


_COMPILED: dict[tuple[Callable[..., Any], int], Callable[..., Any]] = {}
"""The machine code of each attached kernel, by the kernel and the hash of its values' type."""


def attach(
    function: Callable[..., Any], values: tuple[object, ...], *example: object, keep_alive: object = None
) -> Callable[..., Any]:
    """The kernel `function`, attached to `values`, which it gets by calling `unpack` on its first argument.

    The result takes the kernel's other arguments, which must have exactly the `example`'s types. It keeps the arrays
    among the values alive, and sees later changes within them. `keep_alive` is the owner of any objects whose addresses
    are among the values.
    """
    room = blank_room()
    type_hash = _pack(values, room)
    key = (function, type_hash)
    if key not in _COMPILED:
        other_types = [OBJECT if value is OBJECT else numba.typeof(value) for value in example]
        signature = (_PackedType(numba.typeof(values)), *other_types)
        _COMPILED[key] = function.compile(signature)  # type: ignore[attr-defined]
    attached = functools.partial(_COMPILED[key], room.ctypes.data)
    attached.kept_alive = (values, room, keep_alive)  # type: ignore[attr-defined]
    return attached
