"""The matrix product and transposition.

Every element of a product is summed in an order that depends on the inner size alone. So a row gets the same
bits in a batch of any size and on any thread, which BLAS does not promise. `acting` changes no bit either: it says
that environments run next, as `simd.HALF_IN_ACTING` explains.
"""

from typing import Any

import numpy as np

from rollick.kernels import simd
from rollick.kernels.jit import kernel
from rollick.kernels.memory import address_of
from rollick.kernels.simd import HALF_IN_ACTING, LANES, LONG_VECTORS, PANEL_ROWS, VECTORS, WIDE
from rollick.spaces.tree import Array

SLIM = LANES // 4
"""A result with no more columns than this would leave most of each register idle."""

_ONE = np.ones(1, np.float32)
_WORTH_A_PANEL = 64  # rows of `a`


@kernel
def _tiles(
    half: Any, a: int, a_row: int, a_step: int, b: int, b_row: int, start: int, start_row: int, out: int, out_row: int,
    m: int, n: int, k: int,
) -> None:  # fmt: skip
    # Rows that fill no block take long tiles, which have enough sums for no addition to wait on the one before.
    lanes = simd.lanes_of(half)
    blocked, long = m - m % 4, n - n % (LONG_VECTORS * lanes)
    j = 0
    while j < n:
        wide = n - j >= VECTORS * lanes
        i = 0
        while i < m:
            places = (
                a + 4 * i * a_row, a_row, a_step, b + 4 * j, b_row, start + 4 * (i * start_row + j), start_row,
                out + 4 * (i * out_row + j), out_row, k, n - j,
            )  # fmt: skip
            if wide and i < blocked:
                simd.wide_block(half, places)
                i += 3
            elif j < long:
                if j % (LONG_VECTORS * lanes) == 0:
                    simd.long_row(half, places)
            elif wide:
                simd.wide_row(half, places)
            elif m - i >= 8:
                simd.narrow_block(half, places)
                i += 7
            else:
                simd.narrow_row(half, places)
            i += 1
        j += VECTORS * lanes if wide else lanes


@kernel
def _product(
    half: Any, a: int, a_row: int, a_step: int, b: int, start: int, start_row: int, out: int, m: int, n: int, k: int
) -> None:
    """`out = start + a @ b`, at these addresses. With a negative `start_row` the sums start from zero."""
    if m < _WORTH_A_PANEL or n <= 64 or k < 32:
        _tiles(half, a, a_row, a_step, b, n, start, start_row, out, n, m, n, k)
        return
    # The rows of a wide `b` straddle cache lines or compete for the same sets, and those of a copy don't.
    for j in range(0, n, WIDE):
        width, part = min(WIDE, n - j), out + 4 * j
        for first in range(0, k, PANEL_ROWS):
            depth = min(PANEL_ROWS, k - first)
            panel = simd.panel(half, b + 4 * (first * n + j), n, depth, width)
            sums, sums_row = (part, n) if first else (start + 4 * j, start_row)
            _tiles(half, a + 4 * first * a_step, a_row, a_step, panel, WIDE, sums, sums_row, part, n, m, width, depth)


@kernel
def affine(a: Array, b: Array, bias: Array, out: Array, acting: bool) -> None:
    """`out = a @ b + bias`, for contiguous `[M, K]`, `[K, N]`, `[N]` and `[M, N]`."""
    (m, k), n = a.shape, b.shape[1]
    if acting:
        _product(HALF_IN_ACTING, address_of(a), k, 1, address_of(b), address_of(bias), 0, address_of(out), m, n, k)
    else:
        _product(None, address_of(a), k, 1, address_of(b), address_of(bias), 0, address_of(out), m, n, k)


@kernel
def multiply(a: Array, b: Array, out: Array) -> None:
    """`out = a @ b`, for contiguous `[M, K]`, `[K, N]` and `[M, N]`."""
    (m, k), n = a.shape, b.shape[1]
    _product(None, address_of(a), k, 1, address_of(b), 0, -1, address_of(out), m, n, k)


@kernel
def multiply_transposed(a: Array, b: Array, accumulate: bool, out: Array) -> None:
    """`out = a.T @ b`, or `+=`, for contiguous `[K, M]`, `[K, N]` and `[M, N]`."""
    (k, m), n, sums = a.shape, b.shape[1], address_of(out)
    _product(None, address_of(a), 1, m, address_of(b), sums, n if accumulate else -1, sums, m, n, k)


@kernel
def sum_rows(a: Array, accumulate: bool, out: Array) -> None:
    """`out = a.sum(0)`, or `+=`, for contiguous `[K, N]` and `[N]`."""
    (k, n), sums = a.shape, address_of(out)
    _product(None, address_of(_ONE), 0, 0, address_of(a), sums, n if accumulate else -1, sums, 1, n, k)


@kernel
def _dots(half: Any, a: Array, b: Array, bias: Array, out: Array) -> None:
    m, k = a.shape
    for j in range(len(b)):
        for i in range(m):
            out[i, j] = simd.dot(half, address_of(a) + 4 * i * k, address_of(b) + 4 * j * k, k) + bias[j]


@kernel
def slim_affine(a: Array, b: Array, bias: Array, out: Array, acting: bool) -> None:
    """`out = a @ b.T + bias`, for contiguous `[M, K]`, `[N, K]`, `[N]` and `[M, N]`. It suits N up to `SLIM`."""
    if acting:
        _dots(HALF_IN_ACTING, a, b, bias, out)
    else:
        _dots(None, a, b, bias, out)


@kernel
def transpose(a: Array, out: Array) -> None:
    """`out = a.T`, for contiguous `[M, N]` and `[N, M]`."""
    m, n = a.shape
    full_m, full_n = m - m % 8, n - n % 8
    for j in range(0, full_n, 8):
        for i in range(0, full_m, 8):
            simd.transpose_8x8(address_of(a) + 4 * (i * n + j), n, address_of(out) + 4 * (j * m + i), m)
    for i in range(m):
        for j in range(full_n if i < full_m else 0, n):
            out[j, i] = a[i, j]
