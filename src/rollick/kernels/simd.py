"""The innermost loops of `kernels.product`, on explicit SIMD vectors.

Those that take `half` use whole registers if it is None, and else half of each. The bits of the result are the same.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

from rollick.kernels.memory import intrinsic

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# Floats per register, and registers across a tile: a tile's sums and operands must all fit in registers.
LANES, VECTORS = (16, 4) if "+avx512f" in _FEATURES else (8, 2) if "+avx" in _FEATURES else (4, 4)
WIDE = LANES * VECTORS
LONG_VECTORS = 8
PANEL_ROWS = 128  # so that a panel fits in the first cache
HALF_IN_ACTING = True if LANES == 16 and "+sse4a" not in _FEATURES else None
"""After arithmetic on 512 bits, Intel's cores slow down for a while, and with them `env.step`. SSE4a is AMD's mark."""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def _lanes(half: Any) -> int:
    return LANES if half == types.none else LANES // 2


class _Code:
    """Writes LLVM code for vectors of `lanes` floats. A place is an address, and pairs of an index and a stride."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes, self.floats = builder, lanes, ir.VectorType(_FLOAT, lanes)

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def float_at(self, base: Any, *terms: tuple[Any, Any]) -> Any:
        pointer = self.builder.inttoptr(base, _FLOAT.as_pointer())
        for factors in terms:
            offset = self.builder.mul(*(_INT64(x) if isinstance(x, int) else x for x in factors))
            pointer = self.builder.gep(pointer, [offset])
        return pointer

    def at(self, *place: Any) -> Any:
        return self.builder.bitcast(self.float_at(*place), self.floats.as_pointer())

    def zeros(self) -> Any:
        return cgutils.alloca_once(self.builder, self.floats, zfill=True)

    def shuffle(self, a: Any, b: Any, picks: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(picks))(picks))

    def broadcast(self, scalar: Any) -> Any:
        single = self.builder.insert_element(ir.VectorType(scalar.type, self.lanes)(None), scalar, _INT32(0))
        return self.shuffle(single, single, [0] * self.lanes)

    def mask(self, count: Any, vector: int = 0) -> Any:
        """The lanes of that vector of a row that lie among the row's first `count` floats."""
        indices = ir.VectorType(_INT32, self.lanes)([vector * self.lanes + i for i in range(self.lanes)])
        return self.builder.icmp_signed("<", indices, self.broadcast(self.builder.trunc(count, _INT32)))

    def read(self, mask: Any, *place: Any) -> Any:
        if mask is None:
            return self.builder.load(self.at(*place), align=4)
        name = f"llvm.masked.load.v{self.lanes}f32.p0"
        return self.call(name, self.floats, self.at(*place), _INT32(4), mask, self.floats(None))

    def write(self, value: Any, mask: Any, *place: Any) -> None:
        if mask is None:
            self.builder.store(value, self.at(*place), align=4)
        else:
            self.call(f"llvm.masked.store.v{self.lanes}f32.p0", ir.VoidType(), value, self.at(*place), _INT32(4), mask)

    def add_product(self, left: Any, right: Any, total: Any) -> None:
        name = f"llvm.fmuladd.v{self.lanes}f32"
        self.builder.store(self.call(name, self.floats, left, right, self.builder.load(total)), total)


@intrinsic
def lanes_of(typing: Any, half: Any) -> Any:
    return types.int64(half), lambda *_: _INT64(_lanes(half))


def _tile(rows: int, vectors: int) -> Any:
    """An intrinsic for `rows` rows of `out = start + a @ b`. A tile of one vector stops at `width`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, a_row, a_step, b, b_row, start, start_row, out, out_row, depth, width = cgutils.unpack_tuple(
            builder, args[1]
        )
        code = _Code(builder, _lanes(signature.args[0]))
        inside, lanes = None if vectors > 1 else code.mask(width), code.lanes
        sums = {(i, j): code.zeros() for i in range(rows) for j in range(vectors)}
        with builder.if_then(builder.icmp_signed(">=", start_row, _INT64(0))):
            for (i, j), total in sums.items():
                builder.store(code.read(inside, start, (i, start_row), (j, lanes)), total)
        with cgutils.for_range(builder, depth) as loop:
            right = [code.read(inside, b, (loop.index, b_row), (j, lanes)) for j in range(vectors)]
            for i in range(rows):
                left = code.broadcast(builder.load(code.float_at(a, (i, a_row), (loop.index, a_step))))
                for j in range(vectors):
                    code.add_product(left, right[j], sums[i, j])
        for (i, j), total in sums.items():
            code.write(builder.load(total), inside, out, (i, out_row), (j, lanes))

    return intrinsic(lambda typing, half, places: (types.void(half, types.UniTuple(types.int64, 11)), generate))


wide_block, wide_row, long_row = _tile(4, VECTORS), _tile(1, VECTORS), _tile(1, LONG_VECTORS)
narrow_block, narrow_row = _tile(8, 1), _tile(1, 1)


@intrinsic
def panel(typing: Any, half: Any, b: Any, b_row: Any, depth: Any, width: Any) -> Any:
    """The address of an aligned `[depth, WIDE]` copy of part of `b`, on the caller's stack."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code, (_, b, b_row, depth, width) = _Code(builder, _lanes(half)), args
        masks = [code.mask(width, j) for j in range(WIDE // code.lanes)]
        room = builder.ptrtoint(cgutils.alloca_once(builder, code.floats, PANEL_ROWS * len(masks)), _INT64)
        with cgutils.for_range(builder, depth) as loop:
            for j, inside in enumerate(masks):
                value = code.read(inside, b, (loop.index, b_row), (j, code.lanes))
                code.write(value, None, room, (loop.index, WIDE), (j, code.lanes))
        return room

    return types.int64(half, *[types.int64] * 4), generate


@intrinsic
def dot(typing: Any, half: Any, a: Any, b: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code, (_, *bases, size) = _Code(builder, _lanes(half)), args
        totals = [code.zeros() for _ in range(LANES // code.lanes)]
        whole, rest = builder.udiv(size, _INT64(LANES)), builder.urem(size, _INT64(LANES))

        def add(index: Any, count: Any) -> None:
            for j, total in enumerate(totals):
                inside = None if count is None else code.mask(count, j)
                left, right = (code.read(inside, base, (index, LANES), (j, code.lanes)) for base in bases)
                code.add_product(left, right, total)

        with cgutils.for_range(builder, whole) as loop:
            add(loop.index, None)
        with builder.if_then(builder.icmp_signed(">", rest, _INT64(0))):
            add(whole, rest)
        sums, n = builder.load(totals[0]), code.lanes
        for total in totals[1:]:
            sums = builder.fadd(sums, builder.load(total))
        while n := n // 2:
            sums = builder.fadd(*(code.shuffle(sums, sums, list(range(i, i + n))) for i in (0, n)))
        return builder.extract_element(sums, _INT32(0))

    return types.float32(half, *[types.int64] * 3), generate


@intrinsic
def transpose_8x8(typing: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = _Code(builder, 8)
        rows = [code.read(None, args[0], (i, args[1])) for i in range(8)]
        halves = [[half + i // 2 + 8 * (i % 2) for i in range(8)] for half in (0, 4)]
        for _ in range(3):  # three perfect shuffles of 64 cards swap the row and column bits
            rows = [code.shuffle(rows[i], rows[i + 4], half) for i in range(4) for half in halves]
        for i, row in enumerate(rows):
            code.write(row, None, args[2], (i, args[3]))

    return types.void(*[types.int64] * 4), generate


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, rounded the same way in a vectorised loop and in its remainder."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _Code(builder, 1).call("llvm.fmuladd.f32", _FLOAT, *args)

    return types.float32(types.float32, types.float32, types.float32), generate


@intrinsic
def choose(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b` in float32. Both are read, so a loop of these vectorises, and has no branch to miss."""
    kind = types.float32
    return kind(types.boolean, kind, kind), lambda context, builder, signature, args: builder.select(*args)
