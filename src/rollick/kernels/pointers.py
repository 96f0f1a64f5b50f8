"""Access to memory by address, for records and programs whose layout is known only at run time."""

from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels.intrinsics import (
    INT32,
    INT64,
    Builder,
    Definition,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    call_by_name,
    intrinsic,
)
from rollick.kernels.jit import inlined, kernel
from rollick.spaces.tree import Array

Address: TypeAlias = int
"""A place in this process's memory, in bytes."""

CACHE_LINE = 64  # bytes

# A type code names the type of a stored number. Booleans are stored as U8.
F32, F64, I64, I32, I16, I8, U64, U32, U16, U8, F16 = range(11)
TYPE_CODES = {
    np.dtype("f4"): F32,
    np.dtype("f8"): F64,
    np.dtype("i8"): I64,
    np.dtype("i4"): I32,
    np.dtype("i2"): I16,
    np.dtype("i1"): I8,
    np.dtype("u8"): U64,
    np.dtype("u4"): U32,
    np.dtype("u2"): U16,
    np.dtype("u1"): U8,
    np.dtype("f2"): F16,
    np.dtype(bool): U8,
}


@intrinsic
def load(typing: TypingContext, address: types.Type, dtype: types.NumberClass) -> Definition:
    """The number of type `dtype`, such as `np.float32`, at an address. The address needn't be aligned."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        address, _ = args
        pointer = builder.inttoptr(address, context.get_data_type(dtype.dtype).as_pointer())
        return builder.load(pointer, align=1)

    return dtype.dtype(types.int64, dtype), generate


@intrinsic
def store(typing: TypingContext, address: types.Type, dtype: types.NumberClass, value: types.Type) -> Definition:
    """Cast a number to `dtype`, and write it at an address. The address needn't be aligned."""
    value_type = types.unliteral(value)

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        address, _, value = args
        pointer = builder.inttoptr(address, context.get_data_type(dtype.dtype).as_pointer())
        builder.store(context.cast(builder, value, value_type, dtype.dtype), pointer, align=1)

    return types.void(types.int64, dtype, value_type), generate


@intrinsic
def move(typing: TypingContext, target: types.Type, source: types.Type, nbytes: types.Type) -> Definition:
    """Copy `nbytes` bytes from the address `source` to the address `target`. The two ranges may overlap."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        target, source, nbytes = args
        target_pointer = builder.inttoptr(target, cgutils.voidptr_t)
        source_pointer = builder.inttoptr(source, cgutils.voidptr_t)
        cgutils.raw_memmove(builder, target_pointer, source_pointer, nbytes, itemsize=1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(typing: TypingContext, address: types.Type) -> Definition:
    """Have the cache line at an address fetched while other work goes on. An invalid address does no harm."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        [address] = args
        pointer = builder.inttoptr(address, cgutils.voidptr_t)
        for_reading = INT32(0)
        into_every_cache = INT32(3)
        as_data = INT32(1)
        call_by_name(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, for_reading, into_every_cache, as_data])

    return types.void(types.int64), generate


@intrinsic
def address_of(typing: TypingContext, array: types.Array) -> Definition:
    """The address of an array's first element."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [value] = args
        fields = context.make_array(array)(context, builder, value)
        return builder.ptrtoint(fields.data, INT64)

    return types.int64(array), generate


@intrinsic
def array_at(typing: TypingContext, address: types.Type, dtype: types.NumberClass, shape: types.Type) -> Definition:
    """A contiguous array of that type and shape, which is a tuple, on the memory at `address`."""
    array_type = types.Array(dtype.dtype, shape.count, "C")

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        address, _, shape = args
        element = context.get_data_type(dtype.dtype)
        itemsize = cgutils.intp_t(context.get_abi_sizeof(element))
        sizes = cgutils.unpack_tuple(builder, shape)
        strides = [itemsize]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(size, strides[0]))
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(address, element.as_pointer())
        context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()  # noqa: SLF001 - Numba has no public way to get a structure's value

    return array_type(types.int64, dtype, types.UniTuple(types.int64, shape.count)), generate


@inlined
def floats(address: Address, size: int) -> Array:
    """The float32 array `[size]` at `address`."""
    return array_at(address, np.float32, (size,))  # type: ignore[no-any-return]


@kernel
def load_number(address: Address, code: int, index: int) -> float:
    """Element `index` of the array at `address`, whose type code is `code`. A float16 must be finite."""
    if code == F32:
        return float(load(address + 4 * index, np.float32))
    if code == F64:
        return float(load(address + 8 * index, np.float64))
    if code == I64:
        return float(load(address + 8 * index, np.int64))
    if code == I32:
        return float(load(address + 4 * index, np.int32))
    if code == I16:
        return float(load(address + 2 * index, np.int16))
    if code == I8:
        return float(load(address + index, np.int8))
    if code == U64:
        return float(load(address + 8 * index, np.uint64))
    if code == U32:
        return float(load(address + 4 * index, np.uint32))
    if code == U16:
        return float(load(address + 2 * index, np.uint16))
    if code == F16:
        # Numba has no float16. From the top, its bits are the sign, 5 of exponent and 10 of fraction.
        bits = np.int64(load(address + 2 * index, np.uint16))
        exponent = (bits >> 10) & 31
        fraction = bits & 1023
        units = (fraction + 1024) << (exponent - 1) if exponent else fraction
        magnitude = units / 2**24
        return float(-magnitude if bits >> 15 else magnitude)
    return float(load(address + index, np.uint8))


@kernel
def store_number(address: Address, code: int, value: float) -> None:
    """Store `value` as the type whose type code is `code`. For an integer type it must be whole and in range."""
    if code == F32:
        store(address, np.float32, value)
    elif code == F64:
        store(address, np.float64, value)
    elif code in (I64, U64):
        store(address, np.int64, np.int64(value))
    elif code in (I32, U32):
        store(address, np.uint32, np.int64(value))
    elif code in (I16, U16):
        store(address, np.uint16, np.int64(value))
    else:
        store(address, np.uint8, np.int64(value))


def aligned(*shape: int) -> Array:
    """Float32 zeros of that shape that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape))
    padded = np.zeros(size + CACHE_LINE // 4, np.float32)
    bytes_to_line = -padded.ctypes.data % CACHE_LINE
    first = bytes_to_line // 4
    return padded[first : first + size].reshape(shape)
