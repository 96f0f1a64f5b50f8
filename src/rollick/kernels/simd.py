"""LLVM code for explicit SIMD vectors, and with it the innermost loops of `kernels.product`."""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

from rollick.kernels.jit import VECTOR_WIDTH
from rollick.kernels.pointers import intrinsic

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
_OWN_LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# Floats per register, and registers across a tile: a tile's sums and operands must all fit in registers.
LANES = int(VECTOR_WIDTH or _OWN_LANES)
VECTORS = {4: 2, 8: 2, 16: 4}[LANES]
WIDE = LANES * VECTORS
LONG_VECTORS = 8
PANEL_ROWS = 16384 // (4 * WIDE) if WIDE < 64 else 128  # so that a panel fits in the first cache
SHORT = 8
"""Floats per vector in all but the tiles. After arithmetic on 512 bits, Intel's cores slow down for a while, and with
them `env.step`."""

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Code:
    """Writes LLVM code for vectors of `lanes` floats. A place is an address, and pairs of an index and a stride."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes
        self.floats = ir.VectorType(FLOAT, lanes)

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def float_at(self, base: Any, *terms: tuple[Any, Any]) -> Any:
        pointer = self.builder.inttoptr(base, FLOAT.as_pointer())
        for factors in terms:
            offset = self.builder.mul(*(INT64(x) if isinstance(x, int) else x for x in factors))
            pointer = self.builder.gep(pointer, [offset])
        return pointer

    def at(self, *place: Any) -> Any:
        return self.builder.bitcast(self.float_at(*place), self.floats.as_pointer())

    def zeros(self) -> Any:
        return cgutils.alloca_once(self.builder, self.floats, zfill=True)

    def shuffle(self, a: Any, b: Any, picks: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(picks))(picks))

    def broadcast(self, scalar: Any) -> Any:
        single = self.builder.insert_element(ir.VectorType(scalar.type, self.lanes)(None), scalar, INT32(0))
        return self.shuffle(single, single, [0] * self.lanes)

    def mask(self, count: Any) -> Any:
        """The first `count` lanes."""
        indices = ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))
        return self.builder.icmp_signed("<", indices, self.broadcast(self.builder.trunc(count, INT32)))

    def read(self, mask: Any, *place: Any) -> Any:
        if mask is None:
            return self.builder.load(self.at(*place), align=4)
        name = f"llvm.masked.load.v{self.lanes}f32.p0"
        return self.call(name, self.floats, self.at(*place), INT32(4), mask, self.floats(None))

    def write(self, value: Any, mask: Any, *place: Any) -> None:
        if mask is None:
            self.builder.store(value, self.at(*place), align=4)
        else:
            self.call(f"llvm.masked.store.v{self.lanes}f32.p0", ir.VoidType(), value, self.at(*place), INT32(4), mask)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, left, right, addend)

    def add_product(self, left: Any, right: Any, total: Any) -> None:
        self.builder.store(self.multiply_add(left, right, self.builder.load(total)), total)


def _tile(rows: int, vectors: int) -> Any:
    """An intrinsic for `rows` rows of `out = start + a @ b`. A tile of one vector stops at `width`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, a_row, a_step, b, b_row, start, start_row, out, out_row, depth, width = cgutils.unpack_tuple(
            builder, args[0]
        )
        code = Code(builder, LANES)
        inside = None if vectors > 1 else code.mask(width)
        sums = {(i, j): code.zeros() for i in range(rows) for j in range(vectors)}
        with builder.if_then(builder.icmp_signed(">=", start_row, INT64(0))):
            for (i, j), total in sums.items():
                builder.store(code.read(inside, start, (i, start_row), (j, LANES)), total)
        with cgutils.for_range(builder, depth) as loop:
            right = [code.read(inside, b, (loop.index, b_row), (j, LANES)) for j in range(vectors)]
            for i in range(rows):
                left = code.broadcast(builder.load(code.float_at(a, (i, a_row), (loop.index, a_step))))
                for j in range(vectors):
                    code.add_product(left, right[j], sums[i, j])
        for (i, j), total in sums.items():
            code.write(builder.load(total), inside, out, (i, out_row), (j, LANES))

    return intrinsic(lambda typing, places: (types.void(types.UniTuple(types.int64, 11)), generate))


six_rows, four_rows, wide_row = _tile(6, VECTORS), _tile(4, VECTORS), _tile(1, VECTORS)
long_row, narrow_block, narrow_row = _tile(1, LONG_VECTORS), _tile(8, 1), _tile(1, 1)


@intrinsic
def stack_room(typing: Any, floats: Any) -> Any:
    """The address of that many floats on the caller's stack, starting on a cache line. The number is a constant."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(FLOAT, floats.literal_value))
        room.align = 64
        return builder.ptrtoint(room, INT64)

    return types.int64(floats), generate


@intrinsic
def copy_vector(typing: Any, target: Any, source: Any) -> Any:
    """Copy SHORT floats."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = Code(builder, SHORT)
        code.write(code.read(None, args[1]), None, args[0])

    return types.void(types.int64, types.int64), generate


@intrinsic
def copy_part(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Replace the first `count` of the SHORT floats at `target`. No more than those are read from `source`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = Code(builder, SHORT)
        inside = code.mask(args[2])
        code.write(builder.select(inside, code.read(inside, args[1]), code.read(None, args[0])), None, args[0])

    return types.void(*[types.int64] * 3), generate


@intrinsic
def add_vectors(typing: Any, target: Any, a: Any, b: Any) -> Any:
    """Write the sums of SHORT pairs of floats."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = Code(builder, SHORT)
        code.write(builder.fadd(code.read(None, args[1]), code.read(None, args[2])), None, args[0])

    return types.void(*[types.int64] * 3), generate


@intrinsic
def fill_vector(typing: Any, target: Any, source: Any) -> Any:
    """Copy one float to SHORT places."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = Code(builder, SHORT)
        code.write(code.broadcast(builder.load(code.float_at(args[1]))), None, args[0])

    return types.void(types.int64, types.int64), generate


@intrinsic
def eight_dots(typing: Any, out: Any, one: Any, many: Any, stride: Any, count: Any, size: Any) -> Any:
    """Write eight floats to `out`: the dot products of `one` with `count` vectors that lie `stride` floats apart.

    Each is summed in the same order, whatever its place among the eight. Those beyond `count` repeat the last.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, one, many, stride, count, size = args
        code = Code(builder, SHORT)
        last = builder.sub(count, INT64(1))
        rows = [builder.select(builder.icmp_signed("<", INT64(i), count), INT64(i), last) for i in range(8)]
        totals = [code.zeros() for _ in rows]

        def add(index: Any, inside: Any) -> None:
            left = code.read(inside, one, (index, SHORT))
            for row, total in zip(rows, totals, strict=True):
                code.add_product(left, code.read(inside, many, (row, stride), (index, SHORT)), total)

        whole, rest = builder.udiv(size, INT64(SHORT)), builder.urem(size, INT64(SHORT))
        with cgutils.for_range(builder, whole) as loop:
            add(loop.index, None)
        with builder.if_then(builder.icmp_signed(">", rest, INT64(0))):
            add(whole, code.mask(rest))
        sums = [builder.load(total) for total in totals]
        neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        for picks in (neighbours, neighbours, halves):
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [builder.fadd(*(code.shuffle(a, b, side) for side in picks)) for a, b in pairs]
        code.write(sums[0], None, out)

    return types.void(*[types.int64] * 6), generate


@intrinsic
def transpose_8x8(typing: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        half, code = Code(builder, 4), Code(builder, 8)
        singles = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
        for first in (0, 4):
            # Rows i and i + 4 share a register, so that no later shuffle crosses its middle.
            parts = [half.read(None, args[0], (i, args[1]), (first, 1)) for i in range(8)]
            rows = [code.shuffle(parts[i], parts[i + 4], list(range(8))) for i in range(4)]
            for _ in range(2):
                rows = [code.shuffle(rows[i], rows[i + 2], picks) for i in range(2) for picks in singles]
            for i, row in enumerate(rows):
                code.write(row, None, args[2], (first + i, args[3]))

    return types.void(*[types.int64] * 4), generate


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, rounded the same way in a vectorised loop and in its remainder."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return Code(builder, 1).call("llvm.fmuladd.f32", FLOAT, *args)

    return types.float32(types.float32, types.float32, types.float32), generate
