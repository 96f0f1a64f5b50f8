"""Reading Python objects in a kernel, which must be compiled `with_gil`.

An object is given by its address, which is its `id`. Nothing here changes a reference count, and nothing checks a type.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels.intrinsics import (
    INT32,
    Builder,
    Definition,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    call_by_name,
    intrinsic,
)
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import Address, load

# The byte offsets of the fields of objects. NumPy's C macros fix its own for every version of its ABI.
_HEADER_BYTES = object.__basicsize__
_OBJECT_TYPE = _HEADER_BYTES - 8
ARRAY_DATA = _HEADER_BYTES  # the address of the first element
ARRAY_NDIM = _HEADER_BYTES + 8  # an int32
ARRAY_SHAPE = _HEADER_BYTES + 16  # the address of an int64 for each axis
ARRAY_DTYPE = _HEADER_BYTES + 40  # an object
ARRAY_FLAGS = _HEADER_BYTES + 48  # an int32
DTYPE_SCALAR_TYPE = _HEADER_BYTES  # an object, such as `np.float32`
DTYPE_BYTE_ORDER = _HEADER_BYTES + 10  # a character
SCALAR_VALUE = _HEADER_BYTES  # the number in a NumPy scalar

C_CONTIGUOUS = 1
"""The bit of an array's flags that is set if it is contiguous."""
SWAPPED_BYTE_ORDER = ord(np.dtype(float).newbyteorder().byteorder)
"""A dtype's byte order when that isn't this machine's."""


@kernel
def type_of(thing: Address) -> Address:
    """The type of an object."""
    kind: Address = load(thing + _OBJECT_TYPE, np.int64)
    return kind


def _pointer(builder: Builder, thing: ir.Value) -> ir.Value:
    return builder.inttoptr(thing, cgutils.voidptr_t)


@intrinsic
def tuple_length(typing: TypingContext, items: types.Type) -> Definition:
    """The length of a tuple."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [items] = args
        return call_by_name(builder, "PyTuple_Size", cgutils.intp_t, [_pointer(builder, items)])

    return types.int64(types.int64), generate


@intrinsic
def tuple_item(typing: TypingContext, items: types.Type, index: types.Type) -> Definition:
    """The object at an index of a tuple."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        items, index = args
        item = call_by_name(builder, "PyTuple_GetItem", cgutils.voidptr_t, [_pointer(builder, items), index])
        return builder.ptrtoint(item, cgutils.intp_t)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def list_length(typing: TypingContext, items: types.Type) -> Definition:
    """The length of a list."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [items] = args
        return call_by_name(builder, "PyList_Size", cgutils.intp_t, [_pointer(builder, items)])

    return types.int64(types.int64), generate


@intrinsic
def list_item(typing: TypingContext, items: types.Type, index: types.Type) -> Definition:
    """The object at an index of a list."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        items, index = args
        item = call_by_name(builder, "PyList_GetItem", cgutils.voidptr_t, [_pointer(builder, items), index])
        return builder.ptrtoint(item, cgutils.intp_t)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def next_key(typing: TypingContext, mapping: types.Type, position: types.Type) -> Definition:
    """A dict's next key, or 0 if it has no more, and the position to go on from. The first position is 0."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        mapping, position = args
        position_slot = cgutils.alloca_once_value(builder, position)
        key_slot = cgutils.alloca_once_value(builder, cgutils.voidptr_t(None))  # it stays null after the last key
        no_value = key_slot.type(None)
        call_by_name(builder, "PyDict_Next", INT32, [_pointer(builder, mapping), position_slot, key_slot, no_value])
        key = builder.ptrtoint(builder.load(key_slot), cgutils.intp_t)
        return context.make_tuple(builder, signature.return_type, [key, builder.load(position_slot)])

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), generate


@intrinsic
def dict_item(typing: TypingContext, mapping: types.Type, key: types.Type) -> Definition:
    """The object that a dict has for a key, or 0 if it has none."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        item = call_by_name(builder, "PyDict_GetItem", cgutils.voidptr_t, [_pointer(builder, arg) for arg in args])
        return builder.ptrtoint(item, cgutils.intp_t)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def float_value(typing: TypingContext, number: types.Type) -> Definition:
    """The float64 value of a Python or a NumPy float."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [number] = args
        return call_by_name(builder, "PyFloat_AsDouble", ir.DoubleType(), [_pointer(builder, number)])

    return types.float64(types.int64), generate


@intrinsic
def int_value(typing: TypingContext, number: types.Type) -> Definition:
    """The value of a Python int, clipped to the range of int64."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [number] = args
        no_exception = cgutils.voidptr_t(None)  # with none to raise, it clips
        return call_by_name(builder, "PyNumber_AsSsize_t", cgutils.intp_t, [_pointer(builder, number), no_exception])

    return types.int64(types.int64), generate
