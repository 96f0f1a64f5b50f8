"""Access to memory by address, for records whose layout is known only at run time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

from rollick.kernels.jit import inlined, kernel
from rollick.spaces.tree import Array


def intrinsic(definition: Any) -> Any:
    """Mark a function that takes Numba types, and returns a signature and a generator of LLVM code."""
    return _intrinsic(prefer_literal=True)(definition)


@intrinsic
def load(typing: Any, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], context.get_data_type(dtype.dtype).as_pointer())
        return builder.load(pointer, align=1)

    return dtype.dtype(types.int64, dtype), generate


@intrinsic
def store(typing: Any, address: Any, dtype: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], context.get_data_type(dtype.dtype).as_pointer())
        builder.store(context.cast(builder, args[2], signature.args[2], dtype.dtype), pointer, align=1)

    return types.void(types.int64, dtype, types.unliteral(value)), generate


@intrinsic
def move(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """Copy bytes. The two ranges may overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in args[:2]]
        cgutils.raw_memmove(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Have a cache line fetched while other work goes on. Any address will do."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        options = [cgutils.int32_t(option) for option in (0, 3, 1)]  # to be read, into every cache, as data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), *options])

    return types.void(types.int64), generate


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, ir.IntType(64))

    return types.int64(array), generate


@intrinsic
def array_at(typing: Any, address: Any, dtype: Any, shape: Any) -> Any:
    """A contiguous array of that type and shape, which is a tuple, on the memory at `address`."""
    kind = types.Array(dtype.dtype, shape.count, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_data_type(dtype.dtype)
        sizes = cgutils.unpack_tuple(builder, args[2])
        strides = [cgutils.intp_t(context.get_abi_sizeof(element))]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(size, strides[0]))
        window = context.make_array(kind)(context, builder)
        data = builder.inttoptr(args[0], element.as_pointer())
        context.populate_array(window, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
        return window._getvalue()

    return kind(types.int64, dtype, types.UniTuple(types.int64, shape.count)), generate


@inlined
def floats(address: int, size: int) -> Any:
    """The `[size]` float32 at `address`."""
    return array_at(address, np.float32, (size,))


F32, F64, I64, I32, I16, I8, U64, U32, U16, U8, F16 = range(11)
_NAMES = ("f4", "f8", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "f2")
TYPE_CODES = {np.dtype(name): code for code, name in enumerate(_NAMES)} | {np.dtype(bool): U8}


@kernel
def load_number(address: int, code: int, index: int) -> float:
    """Element `index` of an array of the type that `code` names. A float16 must be finite."""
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
        bits = np.int64(load(address + 2 * index, np.uint16))
        exponent, fraction = bits >> 10 & 31, bits & 1023
        size = (fraction + 1024 << exponent - 1 if exponent else fraction) / 2**24
        return float(-size if bits >> 15 else size)
    return float(load(address + index, np.uint8))


@kernel
def store_number(address: int, code: int, value: float) -> None:
    """Store `value` as the type that `code` names. For an integer type it is whole and in range."""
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
    """Float32 zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape))
    spare = np.zeros(size + 16, np.float32)
    first = -spare.ctypes.data % 64 // 4
    return spare[first : first + size].reshape(shape)
