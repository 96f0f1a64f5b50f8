"""The matrix product and transposition, on explicit SIMD vectors.

Every element of a product is summed in an order that depends on the inner size alone. So a row gets the same
bits in a batch of any size and on any thread, which BLAS does not promise.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen

from rollick.kernels.jit import kernel
from rollick.kernels.memory import address_of, intrinsic
from rollick.spaces.tree import Array

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# Floats per register, and registers across a tile: a tile's sums and operands must all fit in registers.
LANES, VECTORS = (16, 4) if "+avx512f" in _FEATURES else (8, 2) if "+avx" in _FEATURES else (4, 4)
WIDE = LANES * VECTORS
SLIM = LANES // 4
"""A result with no more columns than this would leave most of each register idle."""

_ONE = np.ones(1, np.float32)
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _SUFFIX = ir.VectorType(_FLOAT, LANES), f"v{LANES}f32"


def _call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _pointer(builder: Any, kind: Any, base: Any, *terms: tuple[Any, Any]) -> Any:
    """A pointer to the float `sum(index * stride)` places after the address `base`."""
    pointer = builder.inttoptr(base, _FLOAT.as_pointer())
    for factors in terms:
        offset = builder.mul(*(_INT64(x) if isinstance(x, int) else x for x in factors))
        pointer = builder.gep(pointer, [offset])
    return builder.bitcast(pointer, kind.as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(picks))(picks))


def _broadcast(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT32(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(_INT32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, _broadcast(builder, builder.trunc(count, _INT32)))


def _masked_load(builder: Any, pointer: Any, inside: Any) -> Any:
    return _call(builder, f"llvm.masked.load.{_SUFFIX}.p0", _FLOATS, pointer, _INT32(4), inside, _FLOATS(None))


def _add_product(builder: Any, left: Any, right: Any, total: Any) -> None:
    builder.store(_call(builder, f"llvm.fmuladd.{_SUFFIX}", _FLOATS, left, right, builder.load(total)), total)


def _tile(rows: int, vectors: int) -> Any:
    """An intrinsic for `rows` rows of `out = start + a @ b`. A tile of one vector stops at `width`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, a_row, a_step, b, start, start_row, out, row_length, depth, width = args
        at, inside = functools.partial(_pointer, builder, _FLOATS), _first_lanes(builder, width)

        def read(pointer: Any) -> Any:
            return builder.load(pointer, align=4) if vectors > 1 else _masked_load(builder, pointer, inside)

        sums = {(i, j): cgutils.alloca_once(builder, _FLOATS, zfill=True) for i in range(rows) for j in range(vectors)}
        with builder.if_then(builder.icmp_signed(">=", start_row, _INT64(0))):
            for (i, j), total in sums.items():
                builder.store(read(at(start, (i, start_row), (j, LANES))), total)
        with cgutils.for_range(builder, depth) as loop:
            right = [read(at(b, (loop.index, row_length), (j, LANES))) for j in range(vectors)]
            for i in range(rows):
                left = builder.load(_pointer(builder, _FLOAT, a, (i, a_row), (loop.index, a_step)))
                left = _broadcast(builder, left)
                for j in range(vectors):
                    _add_product(builder, left, right[j], sums[i, j])
        for (i, j), total in sums.items():
            value, pointer = builder.load(total), at(out, (i, row_length), (j, LANES))
            if vectors > 1:
                builder.store(value, pointer, align=4)
            else:
                _call(builder, f"llvm.masked.store.{_SUFFIX}.p0", ir.VoidType(), value, pointer, _INT32(4), inside)

    def tile(
        typing: Any, a: Any, a_row: Any, a_step: Any, b: Any, start: Any, start_row: Any, out: Any,
        row_length: Any, depth: Any, width: Any,
    ) -> Any:  # fmt: skip
        return types.void(*[types.int64] * 10), generate

    return intrinsic(tile)


_wide_block, _wide_row, _long_row = _tile(4, VECTORS), _tile(1, VECTORS), _tile(1, 8)
_narrow_block, _narrow_row = _tile(8, 1), _tile(1, 1)


@kernel
def _product(
    a: int, a_row: int, a_step: int, b: int, start: int, start_row: int, out: int, m: int, n: int, k: int
) -> None:
    # Rows that fill no block take long tiles, which have enough sums for no addition to wait on the one before.
    blocked, long = m - m % 4, n - n % (8 * LANES)
    j = 0
    while j < n:
        wide = n - j >= WIDE
        i = 0
        while i < m:
            args = (
                a + 4 * i * a_row, a_row, a_step, b + 4 * j, start + 4 * (i * start_row + j), start_row,
                out + 4 * (i * n + j), n, k, n - j,
            )  # fmt: skip
            if wide and i < blocked:
                _wide_block(*args)
                i += 3
            elif j < long:
                if j % (8 * LANES) == 0:
                    _long_row(*args)
            elif wide:
                _wide_row(*args)
            elif m - i >= 8:
                _narrow_block(*args)
                i += 7
            else:
                _narrow_row(*args)
            i += 1
        j += WIDE if wide else LANES


@kernel
def affine(a: Array, b: Array, bias: Array, out: Array) -> None:
    """`out = a @ b + bias`, for contiguous `[M, K]`, `[K, N]`, `[N]` and `[M, N]`."""
    (m, k), n = a.shape, b.shape[1]
    _product(address_of(a), k, 1, address_of(b), address_of(bias), 0, address_of(out), m, n, k)


@kernel
def multiply(a: Array, b: Array, out: Array) -> None:
    """`out = a @ b`, for contiguous `[M, K]`, `[K, N]` and `[M, N]`."""
    (m, k), n = a.shape, b.shape[1]
    _product(address_of(a), k, 1, address_of(b), 0, -1, address_of(out), m, n, k)


@kernel
def multiply_transposed(a: Array, b: Array, accumulate: bool, out: Array) -> None:
    """`out = a.T @ b`, or `+=`, for contiguous `[K, M]`, `[K, N]` and `[M, N]`."""
    (k, m), n = a.shape, b.shape[1]
    _product(address_of(a), 1, m, address_of(b), address_of(out), n if accumulate else -1, address_of(out), m, n, k)


@kernel
def sum_rows(a: Array, accumulate: bool, out: Array) -> None:
    """`out = a.sum(0)`, or `+=`, for contiguous `[K, N]` and `[N]`."""
    k, n = a.shape
    _product(address_of(_ONE), 0, 0, address_of(a), address_of(out), n if accumulate else -1, address_of(out), 1, n, k)


@intrinsic
def _dot(typing: Any, a: Any, b: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at, total = functools.partial(_pointer, builder, _FLOATS), cgutils.alloca_once(builder, _FLOATS, zfill=True)
        whole, rest = builder.udiv(args[2], _INT64(LANES)), builder.urem(args[2], _INT64(LANES))
        with cgutils.for_range(builder, whole) as loop:
            left, right = (builder.load(at(base, (loop.index, LANES)), align=4) for base in args[:2])
            _add_product(builder, left, right, total)
        with builder.if_then(builder.icmp_signed(">", rest, _INT64(0))):
            inside = _first_lanes(builder, rest)
            left, right = (_masked_load(builder, at(base, (whole, LANES)), inside) for base in args[:2])
            _add_product(builder, left, right, total)
        sums, half = builder.load(total), LANES
        while half := half // 2:
            sums = builder.fadd(*(_shuffle(builder, sums, sums, list(range(i, i + half))) for i in (0, half)))
        return builder.extract_element(sums, _INT32(0))

    return types.float32(*[types.int64] * 3), generate


@kernel
def slim_affine(a: Array, b: Array, bias: Array, out: Array) -> None:
    """`out = a @ b.T + bias`, for contiguous `[M, K]`, `[N, K]`, `[N]` and `[M, N]`. It suits N up to `SLIM`."""
    m, k = a.shape
    for j in range(len(b)):
        for i in range(m):
            out[i, j] = _dot(address_of(a) + 4 * i * k, address_of(b) + 4 * j * k, k) + bias[j]


@intrinsic
def _transpose_8x8(typing: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        eight = ir.VectorType(_FLOAT, 8)
        rows = [builder.load(_pointer(builder, eight, args[0], (i, args[1])), align=4) for i in range(8)]
        halves = [[half + i // 2 + 8 * (i % 2) for i in range(8)] for half in (0, 4)]
        for _ in range(3):  # three perfect shuffles of 64 cards swap the row and column bits
            rows = [_shuffle(builder, rows[i], rows[i + 4], half) for i in range(4) for half in halves]
        for i, row in enumerate(rows):
            builder.store(row, _pointer(builder, eight, args[2], (i, args[3])), align=4)

    return types.void(*[types.int64] * 4), generate


@kernel
def transpose(a: Array, out: Array) -> None:
    """`out = a.T`, for contiguous `[M, N]` and `[N, M]`."""
    m, n = a.shape
    full_m, full_n = m - m % 8, n - n % 8
    for j in range(0, full_n, 8):
        for i in range(0, full_m, 8):
            _transpose_8x8(address_of(a) + 4 * (i * n + j), n, address_of(out) + 4 * (j * m + i), m)
    for i in range(m):
        for j in range(full_n if i < full_m else 0, n):
            out[j, i] = a[i, j]


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, rounded the same way in a vectorised loop and in its remainder."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.fmuladd.f32", _FLOAT, *args)

    return types.float32(types.float32, types.float32, types.float32), generate
