"""Explicit SIMD vectors: a writer of their LLVM code, and small intrinsics that are made with it."""

from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels.intrinsics import (
    FLOAT,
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
from rollick.kernels.pointers import CACHE_LINE

VECTOR_FLOATS = 8
"""Floats per vector, but for `kernels.tiles` and formulas on large arrays. After arithmetic on 512 bits, Intel's cores
slow down for a while, and with them `env.step`."""

Step: TypeAlias = tuple[ir.Value | int, ir.Value | int]
"""An index and a stride. Their product is a number of floats to add to an address."""

_ALIGNMENT = 4  # bytes: a vector may start at any float


class VectorWriter:
    """Writes LLVM code for vectors of `width` floats.

    A place in memory is given as an address and any number of steps, so `read(a, (i, row_stride), (j, 1))` reads the
    vector that starts at `a[i, j]`.

    Attributes:
        builder: Where the code goes.
        width: The floats in a vector.
        float_vector: The LLVM type of a vector of floats.
        int_vector: The LLVM type of a vector of as many int32.
    """

    def __init__(self, builder: Builder, width: int) -> None:
        self.builder = builder
        self.width = width
        self.float_vector = ir.VectorType(FLOAT, width)
        self.int_vector = ir.VectorType(INT32, width)

    def call(self, name: str, *args: ir.Value) -> ir.Value:
        """The result of LLVM's own function of float vectors with that name, such as "sqrt"."""
        return call_by_name(self.builder, f"llvm.{name}.v{self.width}f32", self.float_vector, args)

    def float_pointer(self, address: ir.Value, *steps: Step) -> ir.Value:
        """A pointer to the float at a place."""
        pointer = self.builder.inttoptr(address, FLOAT.as_pointer())
        for step in steps:
            index, stride = (INT64(factor) if isinstance(factor, int) else factor for factor in step)
            pointer = self.builder.gep(pointer, [self.builder.mul(index, stride)])
        return pointer

    def _vector_pointer(self, address: ir.Value, *steps: Step) -> ir.Value:
        return self.builder.bitcast(self.float_pointer(address, *steps), self.float_vector.as_pointer())

    def accumulator(self) -> ir.Value:
        """A pointer to a new vector variable that starts at zero."""
        return cgutils.alloca_once(self.builder, self.float_vector, zfill=True)

    def shuffle(self, a: ir.Value, b: ir.Value, picks: list[int]) -> ir.Value:
        """A vector of the elements that `picks` numbers, counting through `a` and then `b`."""
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(picks))(picks))

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        """A vector with `scalar` in every element."""
        zeros = ir.VectorType(scalar.type, self.width)(None)
        in_first = self.builder.insert_element(zeros, scalar, INT32(0))
        return self.shuffle(in_first, in_first, [0] * self.width)

    def mask_of_first(self, count: ir.Value) -> ir.Value:
        """A mask that is true in the first `count` elements."""
        indices = self.int_vector(list(range(self.width)))
        return self.builder.icmp_signed("<", indices, self.broadcast(self.builder.trunc(count, INT32)))

    def read(self, address: ir.Value, *steps: Step, mask: ir.Value | None = None) -> ir.Value:
        """The vector at a place. Elements outside the mask are zero, and their memory isn't touched."""
        pointer = self._vector_pointer(address, *steps)
        if mask is None:
            return self.builder.load(pointer, align=_ALIGNMENT)
        args = [pointer, INT32(_ALIGNMENT), mask, self.float_vector(None)]
        return call_by_name(self.builder, f"llvm.masked.load.v{self.width}f32.p0", self.float_vector, args)

    def write(self, vector: ir.Value, address: ir.Value, *steps: Step, mask: ir.Value | None = None) -> None:
        """Write a vector at a place, or only those of its elements that are inside the mask."""
        pointer = self._vector_pointer(address, *steps)
        if mask is None:
            self.builder.store(vector, pointer, align=_ALIGNMENT)
        else:
            args = [vector, pointer, INT32(_ALIGNMENT), mask]
            call_by_name(self.builder, f"llvm.masked.store.v{self.width}f32.p0", ir.VoidType(), args)

    def multiply_add(self, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
        """`left * right + addend`, in one instruction where the processor has one."""
        return self.call("fmuladd", left, right, addend)

    def add_product(self, left: ir.Value, right: ir.Value, accumulator: ir.Value) -> None:
        """Add `left * right` to an accumulator."""
        self.builder.store(self.multiply_add(left, right, self.builder.load(accumulator)), accumulator)


@intrinsic
def stack_floats(typing: TypingContext, count: types.Literal) -> Definition:
    """The address of `count` unset floats on the caller's stack, starting on a cache line. `count` is a constant."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        with builder.goto_entry_block():  # Numba's `alloca_once` would clear the floats in every call
            pointer = builder.alloca(ir.ArrayType(FLOAT, count.literal_value))
        pointer.align = CACHE_LINE
        return builder.ptrtoint(pointer, INT64)

    return types.int64(count), generate


@intrinsic
def copy_vector(typing: TypingContext, target: types.Type, source: types.Type) -> Definition:
    """Copy VECTOR_FLOATS floats from the address `source` to the address `target`."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        target, source = args
        writer = VectorWriter(builder, VECTOR_FLOATS)
        writer.write(writer.read(source), target)

    return types.void(types.int64, types.int64), generate


@intrinsic
def copy_part(typing: TypingContext, target: types.Type, source: types.Type, count: types.Type) -> Definition:
    """Replace the first `count` of the VECTOR_FLOATS floats at `target`. No more than those are read from `source`."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        target, source, count = args
        writer = VectorWriter(builder, VECTOR_FLOATS)
        mask = writer.mask_of_first(count)
        merged = builder.select(mask, writer.read(source, mask=mask), writer.read(target))
        writer.write(merged, target)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def add_vectors(typing: TypingContext, target: types.Type, a: types.Type, b: types.Type) -> Definition:
    """Write at `target` the element-wise sum of the VECTOR_FLOATS floats at `a` and the VECTOR_FLOATS floats at `b`."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        target, a, b = args
        writer = VectorWriter(builder, VECTOR_FLOATS)
        writer.write(builder.fadd(writer.read(a), writer.read(b)), target)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def fill_vector(typing: TypingContext, target: types.Type, source: types.Type) -> Definition:
    """Write VECTOR_FLOATS copies of the one float at the address `source` to the address `target`."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        target, source = args
        writer = VectorWriter(builder, VECTOR_FLOATS)
        value = builder.load(writer.float_pointer(source))
        writer.write(writer.broadcast(value), target)

    return types.void(types.int64, types.int64), generate


@intrinsic
def multiply_add(typing: TypingContext, a: types.Type, b: types.Type, c: types.Type) -> Definition:
    """`a * b + c` of single float32, rounded the same way in a vectorised loop and in its remainder."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return call_by_name(builder, "llvm.fmuladd.f32", FLOAT, args)

    return types.float32(types.float32, types.float32, types.float32), generate
