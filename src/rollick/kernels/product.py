"""The matrix product and transposition, on addresses.

Strides count floats. `x_row` is the stride from one row of the matrix `x` to the next, and `a_step` and `b_column` are
those from one column to the next. The other matrices have contiguous rows.

Every element of a product is summed in an order that depends on the inner size alone. So a row gets the same bits in a
batch of any size and on any thread, which BLAS does not promise.
"""

import numpy as np

from rollick.kernels import simd, tiles
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import inlined, kernel
from rollick.kernels.pointers import CACHE_LINE, Address, load, move, prefetch, store
from rollick.kernels.simd import VECTOR_FLOATS
from rollick.kernels.tiles import DOTS_ROWS, DOUBLE, FULL_WIDTH_ROWS, LONG, NARROW, WIDE, TileArguments

FROM_ZERO = -1
"""In place of `start_row`: the sums start from zero."""

# A panel is a contiguous copy of `[_PANEL_ROWS, WIDE]` floats of `b`, which fits in the first cache.
_PANEL_ROWS = 16384 // (4 * WIDE) if WIDE < 64 else 128
_PANEL_FLOATS = _PANEL_ROWS * WIDE
# The least sizes at which a product repays the copying of panels.
_PANEL_MIN_M = 24
_PANEL_MIN_N = 65
_PANEL_MIN_K = 32
# A block is a contiguous copy of `[_BLOCK_ROWS, _PANEL_ROWS]` floats of `a`, which fits in the second cache.
_BLOCK_ROWS = 264
_BLOCK_FLOATS = _BLOCK_ROWS * _PANEL_ROWS
_LARGE = 1024  # from so many columns on, a result doesn't stay in the cache, and its product repays blocks


@inlined
def transpose(source: Address, source_row: int, target: Address, target_row: int, m: int, n: int) -> None:
    """Write at `target` the transpose of the `[m, n]` floats at `source`."""
    tiled_m = m - m % 8
    tiled_n = n - n % 8
    for i in range(0, tiled_m, 8):
        for j in range(0, tiled_n, 8):
            source_tile = source + 4 * (i * source_row + j)
            target_tile = target + 4 * (j * target_row + i)
            tiles.transpose_8x8(source_tile, source_row, target_tile, target_row)
    # The right and the bottom edge, which fill no tile.
    first_unfinished = 0 if tiled_n < n else tiled_m
    for i in range(first_unfinished, m):
        j = tiled_n if i < tiled_m else 0
        while j < n:
            value = load(source + 4 * (i * source_row + j), np.float32)
            store(target + 4 * (j * target_row + i), np.float32, value)
            j += 1


@inlined
def _fetch_ahead(tile: Address, row: int) -> None:
    """Have the memory of a later tile of six wide rows fetched. `row` is the stride of its rows."""
    for i in range(6):
        for line in range(0, 4 * WIDE, CACHE_LINE):
            prefetch(tile + 4 * i * row + line)


@kernel
def _product_by_tiles(
    a: Address, a_row: int, a_step: int,
    b: Address, b_row: int,
    start: Address, start_row: int,
    out: Address, out_row: int,
    m: int, n: int, k: int,
) -> None:  # fmt: skip
    """`product` for a `b` with contiguous rows: cover `out` with the largest tiles that fit."""
    j = 0
    while j < n:
        # A row on its own takes a long tile, which has enough sums for no addition to wait on the one before.
        is_long = m < 4 and n - j >= LONG
        is_wide = n - j >= WIDE
        is_double = DOUBLE < WIDE and n - j > NARROW  # only AVX-512 has the registers for it
        i = 0
        while i < m:
            tile = TileArguments(
                a=a + 4 * i * a_row,
                a_row=a_row,
                a_step=a_step,
                b=b + 4 * j,
                b_row=b_row,
                start=start + 4 * (i * start_row + j),
                start_row=start_row,
                out=out + 4 * (i * out_row + j),
                out_row=out_row,
                depth=k,
                columns_left=n - j,
            )
            rows_left = m - i
            if out_row >= _LARGE and rows_left > 6:
                _fetch_ahead(tile.out + 4 * 6 * out_row, out_row)
            if is_long:
                tiles.one_long_row(tile)
                i += 1
            elif is_wide and rows_left >= 6 and rows_left != 8:  # 8 rows go as 4 and 4, not as 6, 1 and 1
                tiles.six_wide_rows(tile)
                i += 6
            elif is_wide and rows_left >= 4:
                tiles.four_wide_rows(tile)
                i += 4
            elif is_wide:
                tiles.one_wide_row(tile)
                i += 1
            elif is_double and rows_left >= 8:
                tiles.eight_double_rows(tile)
                i += 8
            elif is_double:
                tiles.one_double_row(tile)
                i += 1
            elif rows_left >= 8:
                tiles.eight_narrow_rows(tile)
                i += 8
            else:
                tiles.one_narrow_row(tile)
                i += 1
        if is_long:
            j += LONG
        elif is_wide:
            j += WIDE
        elif is_double:
            j += DOUBLE
        else:
            j += NARROW


@kernel
def product(
    a: Address, a_row: int, a_step: int,
    b: Address, b_row: int, b_column: int,
    start: Address, start_row: int,
    out: Address, out_row: int,
    m: int, n: int, k: int,
) -> None:  # fmt: skip
    """Compute `out = start + a @ b`, for `a` `[m, k]`, `b` `[k, n]`, and `start` and `out` `[m, n]`.

    Each matrix is an address and its strides, in floats. One of `b_row` and `b_column` must be 1. With `start_row` 0,
    `start` is one row for all, such as a bias. With FROM_ZERO there is no `start`.
    """
    if b_column == 1 and (m < _PANEL_MIN_M or n < _PANEL_MIN_N or k < _PANEL_MIN_K):
        _product_by_tiles(a, a_row, a_step, b, b_row, start, start_row, out, out_row, m, n, k)
        return
    # The rows of a wide `b` straddle cache lines or compete for the same sets, and those of a copy don't.
    panel = simd.stack_floats(_PANEL_FLOATS)
    for first in range(0, k, _PANEL_ROWS):
        depth = min(_PANEL_ROWS, k - first)
        for j in range(0, n, WIDE):
            width = min(WIDE, n - j)
            b_part = b + 4 * (first * b_row + j * b_column)
            right = panel
            right_row = WIDE
            if b_column != 1:
                transpose(source=b_part, source_row=b_column, target=panel, target_row=WIDE, m=width, n=depth)
            elif width == WIDE:
                for i in range(depth):
                    for column in range(0, WIDE, VECTOR_FLOATS):
                        simd.copy_vector(panel + 4 * (i * WIDE + column), b_part + 4 * (i * b_row + column))
            else:  # the last few columns are read where they are
                right = b_part
                right_row = b_row
            if first:  # go on from the sums over the earlier panels
                sums = out + 4 * j
                sums_row = out_row
            else:
                sums = start + 4 * j
                sums_row = start_row
            _product_by_tiles(
                a=a + 4 * first * a_step, a_row=a_row, a_step=a_step,
                b=right, b_row=right_row,
                start=sums, start_row=sums_row,
                out=out + 4 * j, out_row=out_row,
                m=m, n=width, k=depth,
            )  # fmt: skip


@kernel
def _product_by_blocks(
    a: Address, a_row: int, a_step: int,
    b: Address, b_row: int, b_column: int,
    start: Address, start_row: int,
    out: Address, out_row: int,
    m: int, n: int, k: int,
) -> None:  # fmt: skip
    """`product` with the same bits, for a large `b`. One of `a_row` and `a_step` must be 1."""
    block = simd.stack_floats(_BLOCK_FLOATS)
    for top in range(0, m, _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, m - top)
        sums = start + 4 * top * start_row
        sums_row = start_row
        for first in range(0, k, _PANEL_ROWS):
            depth = min(_PANEL_ROWS, k - first)
            a_part = a + 4 * (top * a_row + first * a_step)
            if a_step == 1:
                for i in range(height):
                    move(block + 4 * i * _PANEL_ROWS, a_part + 4 * i * a_row, 4 * depth)
            else:
                transpose(source=a_part, source_row=a_step, target=block, target_row=_PANEL_ROWS, m=depth, n=height)
            product(
                a=block, a_row=_PANEL_ROWS, a_step=1,
                b=b + 4 * first * b_row, b_row=b_row, b_column=b_column,
                start=sums, start_row=sums_row,
                out=out + 4 * top * out_row, out_row=out_row,
                m=height, n=n, k=depth,
            )  # fmt: skip
            sums = out + 4 * top * out_row
            sums_row = out_row


@operation
def multiply(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Compute a stack of `count` matrix products `out = start + a @ b`, which all have the same `start`.

    Operands: `out` `[count, m, n]`, `a` `[count, m, k]`, `b` `[count, k, n]` and `start` `[m, n]`.
    Numbers: the sizes, and the strides of `product`. `x_next` is the stride from one matrix of `x` to the next.
    """
    out, a, b, start = operands(instruction, row, 4)
    (
        count, m, n, k,
        out_next, out_row,
        a_next, a_row, a_step,
        b_next, b_row, b_column,
        start_row,
    ) = numbers(instruction, 13)  # fmt: skip
    is_large = n >= _LARGE and m >= _PANEL_MIN_M and k >= _PANEL_ROWS and (a_row == 1 or a_step == 1)
    for i in range(count):
        arguments = (
            a + 4 * i * a_next, a_row, a_step,
            b + 4 * i * b_next, b_row, b_column,
            start, start_row,
            out + 4 * i * out_next, out_row,
            m, n, k,
        )  # fmt: skip
        if is_large:
            _product_by_blocks(*arguments)
        else:
            product(*arguments)
    return DONE


@kernel
def _dots_by_tiles(
    a: Address, a_row: int, b: Address, b_row: int, bias: Address, out: Address, out_row: int, m: int, n: int, k: int
) -> None:
    """`dots` with the same bits, for many rows. The last tile in each direction may overlap the one before."""
    panel = simd.stack_floats(_PANEL_FLOATS)
    for first_column in range(0, n, NARROW):
        j = min(first_column, n - NARROW)
        transpose(source=b + 4 * j * b_row, source_row=b_row, target=panel, target_row=NARROW, m=NARROW, n=k)
        for first_row in range(0, m, DOTS_ROWS):
            i = min(first_row, m - DOTS_ROWS)
            tile = TileArguments(
                a=a + 4 * i * a_row,
                a_row=a_row,
                a_step=1,
                b=panel,
                b_row=NARROW,
                start=bias + 4 * j,
                start_row=0,
                out=out + 4 * (i * out_row + j),
                out_row=out_row,
                depth=k,
                columns_left=NARROW,
            )
            tiles.tile_of_dots(tile)


@operation
def dots(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Compute `out = a @ b.T + bias` as dot products of rows, which needs no transposed copy of `b`.

    That suits acting, and results that are too narrow to fill a register.

    Operands: `out` `[m, n]`, `a` `[m, k]` and `b` `[n, k]`, all with contiguous rows, and `bias` `[n]`.
    Numbers: the sizes, where an `m` of 0 stands for `n_rows`; the strides of rows; and `bias_step`, which is 1, or 0
    for a single number.
    """
    out, a, b, bias = operands(instruction, row, 4)
    m, n, k, out_row, a_row, b_row, bias_step = numbers(instruction, 7)
    m = m or n_rows
    if NARROW > VECTOR_FLOATS and m >= FULL_WIDTH_ROWS and n >= NARROW and k * NARROW <= _PANEL_FLOATS and bias_step:
        _dots_by_tiles(a, a_row, b, b_row, bias, out, out_row, m, n, k)
        return DONE
    # One row of one matrix meets eight rows of the other at a time: eight of `b`, unless that has too few.
    groups_b = n >= min(m, 8)
    if groups_b:
        single = a
        single_row = a_row
        n_single = m
        grouped = b
        grouped_row = b_row
        n_grouped = n
    else:
        single = b
        single_row = b_row
        n_single = n
        grouped = a
        grouped_row = a_row
        n_grouped = m
    sums = simd.stack_floats(8)
    for first in range(0, n_grouped, 8):
        count = min(8, n_grouped - first)
        for index in range(n_single):
            one = single + 4 * index * single_row
            tiles.eight_dots(sums, one, grouped + 4 * first * grouped_row, grouped_row, count, k)
            if groups_b and count == 8 and bias_step:
                simd.add_vectors(out + 4 * (index * out_row + first), sums, bias + 4 * first)
                continue
            member = first
            while member < first + count:
                i = index if groups_b else member
                j = member if groups_b else index
                total = load(sums + 4 * (member - first), np.float32) + load(bias + 4 * j * bias_step, np.float32)
                store(out + 4 * (i * out_row + j), np.float32, total)
                member += 1
    return DONE
