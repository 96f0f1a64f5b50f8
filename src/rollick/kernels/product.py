"""The matrix product and transposition, on addresses. Strides count floats.

Every element of a product is summed in an order that depends on the inner size alone. So a row gets the same bits in a
batch of any size and on any thread, which BLAS does not promise.
"""

import numpy as np

from rollick.kernels import simd
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import inlined, kernel
from rollick.kernels.pointers import load, store
from rollick.kernels.simd import LANES, LONG_VECTORS, PANEL_ROWS, SHORT, WIDE

FROM_ZERO = -1
"""In place of `start_row`: the sums start from zero."""

_PANEL = PANEL_ROWS * WIDE
_WORTH_A_PANEL = 24  # rows of `a`


@inlined
def transpose(source: int, source_row: int, target: int, target_row: int, m: int, n: int) -> None:
    """Write the transpose of `[m, n]` floats."""
    full_m, full_n = m - m % 8, n - n % 8
    for i in range(0, full_m, 8):
        for j in range(0, full_n, 8):
            here, there = source + 4 * (i * source_row + j), target + 4 * (j * target_row + i)
            simd.transpose_8x8(here, source_row, there, target_row)
    for i in range(0 if full_n < n else full_m, m):
        j = full_n if i < full_m else 0
        while j < n:
            store(target + 4 * (j * target_row + i), np.float32, load(source + 4 * (i * source_row + j), np.float32))
            j += 1


@kernel
def _tiles(
    a: int, a_row: int, a_step: int, b: int, b_row: int, start: int, start_row: int, out: int, out_row: int,
    m: int, n: int, k: int,
) -> None:  # fmt: skip
    j = 0
    while j < n:
        # A row on its own takes a long tile, which has enough sums for no addition to wait on the one before.
        long = m < 4 and n - j >= LONG_VECTORS * LANES
        wide = n - j >= WIDE
        i = 0
        while i < m:
            places = (
                a + 4 * i * a_row, a_row, a_step, b + 4 * j, b_row, start + 4 * (i * start_row + j), start_row,
                out + 4 * (i * out_row + j), out_row, k, n - j,
            )  # fmt: skip
            left = m - i
            if long:
                simd.long_row(places)
                i += 1
            elif wide and left >= 6 and left != 8:
                simd.six_rows(places)
                i += 6
            elif wide and left >= 4:
                simd.four_rows(places)
                i += 4
            elif wide:
                simd.wide_row(places)
                i += 1
            elif left >= 8:
                simd.narrow_block(places)
                i += 8
            else:
                simd.narrow_row(places)
                i += 1
        j += LONG_VECTORS * LANES if long else WIDE if wide else LANES


@kernel
def product(
    a: int, a_row: int, a_step: int, b: int, b_row: int, b_column: int, start: int, start_row: int,
    out: int, out_row: int, m: int, n: int, k: int,
) -> None:  # fmt: skip
    """`out = start + a @ b`, for `[m, k]` and `[k, n]`. One of `b_row` and `b_column` is 1."""
    if b_column == 1 and (m < _WORTH_A_PANEL or n <= 64 or k < 32):
        _tiles(a, a_row, a_step, b, b_row, start, start_row, out, out_row, m, n, k)
        return
    # The rows of a wide `b` straddle cache lines or compete for the same sets, and those of a copy don't.
    panel = simd.stack_room(_PANEL)
    for first in range(0, k, PANEL_ROWS):
        depth = min(PANEL_ROWS, k - first)
        for j in range(0, n, WIDE):
            width, part = min(WIDE, n - j), b + 4 * (first * b_row + j * b_column)
            source, source_row = panel, WIDE
            if b_column != 1:
                transpose(part, b_column, panel, WIDE, width, depth)
            elif width == WIDE:
                for i in range(depth):
                    for column in range(0, WIDE, SHORT):
                        simd.copy_vector(panel + 4 * (i * WIDE + column), part + 4 * (i * b_row + column))
            else:
                source, source_row = part, b_row
            sums, sums_row = (out + 4 * j, out_row) if first else (start + 4 * j, start_row)
            left = a + 4 * first * a_step
            _tiles(left, a_row, a_step, source, source_row, sums, sums_row, out + 4 * j, out_row, m, width, depth)


@operation
def multiply(at: int, row: int, n_rows: int, step: int) -> int:
    """`count` products `out = start + a @ b`."""
    out, a, b, start = operands(at, row, 4)
    count, m, n, k, out_next, out_row, a_next, a_row, a_step, b_next, b_row, b_column, start_row = numbers(at, 13)
    for i in range(count):
        left, right = a + 4 * i * a_next, b + 4 * i * b_next
        product(left, a_row, a_step, right, b_row, b_column, start, start_row, out + 4 * i * out_next, out_row, m, n, k)
    return DONE


@operation
def dots(at: int, row: int, n_rows: int, step: int) -> int:
    """`out = a @ b.T + bias`, where the rows of `a` and of `b` are contiguous. It needs no transposed copy of `b`.

    That suits acting, and results that are too narrow to fill a register. With `m` 0, there is one for each row.
    """
    out, a, b, bias = operands(at, row, 4)
    m, n, k, out_row, a_row, b_row, bias_step = numbers(at, 7)
    m = m or n_rows
    by_column = n >= min(m, 8)
    one, one_step, n_ones, many, many_step, n_many = (
        (a, a_row, m, b, b_row, n) if by_column else (b, b_row, n, a, a_row, m)
    )
    sums = simd.stack_room(8)
    for first in range(0, n_many, 8):
        count = min(8, n_many - first)
        for index in range(n_ones):
            simd.eight_dots(sums, one + 4 * index * one_step, many + 4 * first * many_step, many_step, count, k)
            if by_column and count == 8 and bias_step:
                simd.add_vectors(out + 4 * (index * out_row + first), sums, bias + 4 * first)
                continue
            other = first
            while other < first + count:
                i, j = (index, other) if by_column else (other, index)
                total = load(sums + 4 * (other - first), np.float32) + load(bias + 4 * j * bias_step, np.float32)
                store(out + 4 * (i * out_row + j), np.float32, total)
                other += 1
    return DONE
