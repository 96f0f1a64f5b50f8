"""The innermost loops of `kernels.product`, as LLVM code. A tile is a block of a matrix that fits in registers."""

from typing import NamedTuple

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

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
from rollick.kernels.jit import VECTOR_WIDTH
from rollick.kernels.pointers import Address
from rollick.kernels.simd import VECTOR_FLOATS, VectorWriter


def _floats_per_register() -> int:
    """The floats in the widest register of the processor that Numba compiles for."""
    listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    features = listed.split(",")
    if "+avx512f" in features:
        return 16
    if "+avx" in features:
        return 8
    return 4


# The columns of a tile. A tile's sums and operands must all fit in registers, and AVX-512 has twice as many of those.
NARROW = int(VECTOR_WIDTH or _floats_per_register())  # one register
WIDE = NARROW * {4: 2, 8: 2, 16: 4}[NARROW]
DOUBLE = NARROW * 2
LONG = NARROW * 8

FULL_WIDTH_ROWS = 33
"""Acting uses AVX-512 from so many rows. An actor that Python calls has fewer, and so doesn't slow `env.step` down."""


class TileArguments(NamedTuple):
    """Where one tile of `out = start + a @ b` lies. Addresses are those of its first row and column.

    Strides count floats. Within a row, `b`, `start` and `out` are contiguous.
    """

    a: Address
    a_row: int  # the stride from one row of `a` to the next
    a_step: int  # the stride from one column of `a` to the next
    b: Address
    b_row: int
    start: Address
    start_row: int  # negative: the sums start from zero, and `start` isn't read
    out: Address
    out_row: int
    depth: int  # the columns of `a`, and the rows of `b`
    columns_left: int  # in `out`, from the tile's first. Only a partial tile may have fewer than its width


def _tile(rows: int, columns: int, is_partial: bool = False) -> Intrinsic:
    """An intrinsic that takes `TileArguments`, and computes a tile of that size.

    The last vector of a partial tile may reach beyond the matrix.
    """
    vectors = columns // NARROW

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        tile = TileArguments(*cgutils.unpack_tuple(builder, args[0]))
        writer = VectorWriter(builder, NARROW)
        masks = [None] * vectors
        if is_partial:
            masks[-1] = writer.mask_of_first(builder.sub(tile.columns_left, INT64(columns - NARROW)))
        sums = {(i, j): writer.accumulator() for i in range(rows) for j in range(vectors)}

        with builder.if_then(builder.icmp_signed(">=", tile.start_row, INT64(0))):
            for (i, j), total in sums.items():
                builder.store(writer.read(tile.start, (i, tile.start_row), (j, NARROW), mask=masks[j]), total)

        with cgutils.for_range(builder, tile.depth) as loop:
            right = [writer.read(tile.b, (loop.index, tile.b_row), (j, NARROW), mask=masks[j]) for j in range(vectors)]
            for i in range(rows):
                element = builder.load(writer.float_pointer(tile.a, (i, tile.a_row), (loop.index, tile.a_step)))
                left = writer.broadcast(element)
                for j in range(vectors):
                    writer.add_product(left, right[j], sums[i, j])

        for (i, j), total in sums.items():
            writer.write(builder.load(total), tile.out, (i, tile.out_row), (j, NARROW), mask=masks[j])

    argument_type = types.NamedUniTuple(types.int64, len(TileArguments._fields), TileArguments)
    return intrinsic(lambda typing, tile: (types.void(argument_type), generate))


one_long_row = _tile(rows=1, columns=LONG)
six_wide_rows = _tile(rows=6, columns=WIDE)
four_wide_rows = _tile(rows=4, columns=WIDE)
one_wide_row = _tile(rows=1, columns=WIDE)
eight_double_rows = _tile(rows=8, columns=DOUBLE, is_partial=True)
one_double_row = _tile(rows=1, columns=DOUBLE, is_partial=True)
eight_narrow_rows = _tile(rows=8, columns=NARROW, is_partial=True)
one_narrow_row = _tile(rows=1, columns=NARROW, is_partial=True)


def _sum_each_of_eight(writer: VectorWriter, vectors: list[ir.Value]) -> ir.Value:
    """A vector whose element i is the sum of the eight floats of `vectors[i]`. Each round halves their number."""
    neighbours = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    halves = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    for left_picks, right_picks in (neighbours, neighbours, halves):
        vectors = [
            writer.builder.fadd(writer.shuffle(a, b, left_picks), writer.shuffle(a, b, right_picks))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    [sums] = vectors
    return sums


@intrinsic
def eight_dots(
    typing: TypingContext,
    out: types.Type,
    one: types.Type,
    many: types.Type,
    stride: types.Type,
    count: types.Type,
    size: types.Type,
) -> Definition:
    """Write eight floats at `out`: the dot products of the `size` floats at `one` with each of `count` rows.

    The rows start at `many`, and lie `stride` floats apart. Each product is summed in the same order, whatever its
    place among the eight. Those beyond `count` repeat the last.
    """

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        out, one, many, stride, count, size = args
        writer = VectorWriter(builder, VECTOR_FLOATS)
        last = builder.sub(count, INT64(1))
        rows = [builder.select(builder.icmp_signed("<", INT64(i), count), INT64(i), last) for i in range(8)]
        totals = [writer.accumulator() for _ in rows]

        def add_products(index: ir.Value, mask: ir.Value | None) -> None:
            left = writer.read(one, (index, VECTOR_FLOATS), mask=mask)
            for row, total in zip(rows, totals, strict=True):
                right = writer.read(many, (row, stride), (index, VECTOR_FLOATS), mask=mask)
                writer.add_product(left, right, total)

        whole_vectors = builder.udiv(size, INT64(VECTOR_FLOATS))
        remainder = builder.urem(size, INT64(VECTOR_FLOATS))
        with cgutils.for_range(builder, whole_vectors) as loop:
            add_products(loop.index, mask=None)
        with builder.if_then(builder.icmp_signed(">", remainder, INT64(0))):
            add_products(whole_vectors, mask=writer.mask_of_first(remainder))
        writer.write(_sum_each_of_eight(writer, [builder.load(total) for total in totals]), out)

    return types.void(*[types.int64] * 6), generate


DOTS_ROWS = 3
"""The rows of a `tile_of_dots`. With eight partial sums each, they fill the 32 registers of AVX-512."""


@intrinsic
def tile_of_dots(typing: TypingContext, tile: types.Type) -> Definition:
    """Compute DOTS_ROWS by NARROW elements of `out = a @ b + start`, given `TileArguments`.

    The rows of `a` are contiguous, `b` is a contiguous `[depth, NARROW]`, and `start` is one row for all.
    Each element is summed in the very order of `eight_dots`: in eight interleaved parts, and then those in pairs.
    """

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        tile = TileArguments(*cgutils.unpack_tuple(builder, args[0]))
        writer = VectorWriter(builder, NARROW)
        parts = [[writer.accumulator() for _ in range(VECTOR_FLOATS)] for _ in range(DOTS_ROWS)]

        def add_products(vector: ir.Value, part: int) -> None:
            right = writer.read(tile.b, (vector, VECTOR_FLOATS * NARROW), (part, NARROW))
            for i, own in enumerate(parts):
                pointer = writer.float_pointer(tile.a, (i, tile.a_row), (vector, VECTOR_FLOATS), (part, 1))
                writer.add_product(writer.broadcast(builder.load(pointer)), right, own[part])

        whole_vectors = builder.udiv(tile.depth, INT64(VECTOR_FLOATS))
        remainder = builder.urem(tile.depth, INT64(VECTOR_FLOATS))
        with cgutils.for_range(builder, whole_vectors) as loop:
            for part in range(VECTOR_FLOATS):
                add_products(loop.index, part)
        for part in range(VECTOR_FLOATS - 1):
            with builder.if_then(builder.icmp_signed(">", remainder, INT64(part))):
                add_products(whole_vectors, part)

        for i, own in enumerate(parts):
            sums = [builder.load(total) for total in own]
            while len(sums) > 1:
                sums = [builder.fadd(left, right) for left, right in zip(sums[::2], sums[1::2], strict=True)]
            writer.write(builder.fadd(sums[0], writer.read(tile.start)), tile.out, (i, tile.out_row))

    return types.void(types.NamedUniTuple(types.int64, len(TileArguments._fields), TileArguments)), generate


@intrinsic
def transpose_8x8(
    typing: TypingContext, source: types.Type, source_row: types.Type, target: types.Type, target_row: types.Type
) -> Definition:
    """Write at `target` the transpose of the `[8, 8]` floats at `source`. The other two are the strides of rows."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        source, source_row, target, target_row = args
        half_writer = VectorWriter(builder, 4)
        writer = VectorWriter(builder, 8)
        interleavings = ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
        for first_column in (0, 4):
            # Rows i and i + 4 share a register, so that no later shuffle crosses its middle.
            halves = [half_writer.read(source, (i, source_row), (first_column, 1)) for i in range(8)]
            rows = [writer.shuffle(halves[i], halves[i + 4], list(range(8))) for i in range(4)]
            for _ in range(2):
                rows = [writer.shuffle(rows[i], rows[i + 2], picks) for i in range(2) for picks in interleavings]
            for i, row in enumerate(rows):
                writer.write(row, target, (first_column + i, target_row))

    return types.void(*[types.int64] * 4), generate
