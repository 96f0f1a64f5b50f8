"""One LSTM or GRU layer over runs of rows, with no padding. The torch definitions are `nn.LSTM` and `nn.GRU`.

The runs lie end to end and advance side by side, the longest first, so those that go on are always a prefix. A row's
`drive` is its input's part of the gates, `W_ih x + b_ih`, and its `echo` the state's, `W_hh h + b_hh`. There are N
rows, H units, and G gates: 4H in an LSTM and 3H in a GRU. All arrays are contiguous float32, given by their addresses.

The `tape` is `[N, 6H]`. For each row it holds the output before it; an LSTM's cell before it; and the gates, which are
i, f, g and o, or else r, z, n and the echo of n.
"""

from typing import Any

import numpy as np

from rollick.kernels.formulas import TANH_DENOMINATOR, TANH_NUMERATOR
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import inlined, kernel
from rollick.kernels.pointers import array_at, floats, move
from rollick.kernels.product import FROM_ZERO, product
from rollick.kernels.simd import multiply_add

TAPE_PARTS = 6

_HALF, _ONE, _SATURATED = np.float32(0.5), np.float32(1), np.float32(9)
_STARTS, _COUNTS, _LENGTHS = range(3)


def room_for(n: int, size: int) -> int:
    """The floats that `unroll` and `unroll_backward` work in."""
    return 3 * n + 6 * n * size + 16


@kernel
def _tanh(x: Any) -> Any:
    """It vectorises, and libm's does not."""
    x = _SATURATED if x > _SATURATED else -_SATURATED if x < -_SATURATED else x
    z, p, q = x * x, np.float32(TANH_NUMERATOR[4]), np.float32(TANH_DENOMINATOR[4])
    for i in (3, 2, 1, 0):
        p, q = multiply_add(p, z, TANH_NUMERATOR[i]), multiply_add(q, z, TANH_DENOMINATOR[i])
    return x * p / q


@kernel
def _find_runs(opens_at: int, n: int, runs_at: int) -> None:
    """Write int32 `[3, n]`: each run's first row, by falling length; how many runs reach each step; the lengths."""
    opens, runs = floats(opens_at, n), array_at(runs_at, np.int32, (3, n))
    found, start = 0, 0
    for i in range(n):
        runs[_COUNTS, i] = 0
        runs[_COUNTS, i - start] += 1
        if i + 1 == n or opens[i + 1]:
            place = found
            while place and runs[_LENGTHS, place - 1] <= i - start:
                runs[_STARTS, place], runs[_LENGTHS, place] = runs[_STARTS, place - 1], runs[_LENGTHS, place - 1]
                place -= 1
            runs[_STARTS, place], runs[_LENGTHS, place] = start, i + 1 - start
            found, start = found + 1, i + 1


@inlined
def _part(address: int, index: int, size: int) -> Any:
    return floats(address + 4 * index * size, size)


@kernel
def _squash(drive: int, echo: int, gates: int, first: int, size: int, logistic: bool) -> None:
    scale, shift = (_HALF, _HALF) if logistic else (_ONE, np.float32(0))
    a, b, out = floats(drive + 4 * first, size), floats(echo + 4 * first, size), floats(gates + 4 * first, size)
    for j in range(size):
        out[j] = shift + scale * _tanh(scale * (a[j] + b[j]))


@kernel
def _lstm(drive: int, echo: int, gates: int, hidden: int, cell: int, n: int) -> None:
    for part in range(4):
        _squash(drive, echo, gates, part * n, n, part != 2)
    i, f, g, o = _part(gates, 0, n), _part(gates, 1, n), _part(gates, 2, n), _part(gates, 3, n)
    h, c = floats(hidden, n), floats(cell, n)
    for j in range(n):
        c[j] = value = f[j] * c[j] + i[j] * g[j]
        h[j] = o[j] * _tanh(value)


@kernel
def _lstm_slopes(tape: int, by_hidden: int, by_cell: int, slope: int, n: int) -> None:
    """Turns `by_cell` into the gradient by the cell before."""
    before, by_h, by_c = _part(tape, 1, n), floats(by_hidden, n), floats(by_cell, n)
    i, f, g, o = _part(tape, 2, n), _part(tape, 3, n), _part(tape, 4, n), _part(tape, 5, n)
    di, df, dg, do = _part(slope, 0, n), _part(slope, 1, n), _part(slope, 2, n), _part(slope, 3, n)
    # With few arrays in a loop, the compiler can rule out that they overlap, and vectorises it.
    for j in range(n):
        do[j] = _tanh(f[j] * before[j] + i[j] * g[j])
    for j in range(n):
        by_c[j] += by_h[j] * o[j] * (_ONE - do[j] * do[j])
    for j in range(n):
        do[j] *= by_h[j] * o[j] * (_ONE - o[j])
    for j in range(n):
        di[j] = by_c[j] * g[j] * i[j] * (_ONE - i[j])
    for j in range(n):
        dg[j] = by_c[j] * i[j] * (_ONE - g[j] * g[j])
    for j in range(n):
        by_c[j] *= f[j]
        df[j] = by_c[j] * before[j] * (_ONE - f[j])


@kernel
def _gru(drive: int, echo: int, gates: int, hidden: int, n: int) -> None:
    _squash(drive, echo, gates, 0, 2 * n, True)
    r, z, new, last, h = (
        _part(gates, 0, n),
        _part(gates, 1, n),
        _part(gates, 2, n),
        _part(echo, 2, n),
        floats(hidden, n),
    )
    move(gates + 12 * n, echo + 8 * n, 4 * n)
    for j in range(n):
        last[j] *= r[j]
    _squash(drive, echo, gates, 2 * n, n, False)
    for j in range(n):
        h[j] = new[j] + z[j] * (h[j] - new[j])


@kernel
def _gru_slopes(tape: int, by_hidden: int, past_echo: int, by_drive: int, by_echo: int, n: int) -> None:
    """`past_echo` is the part of the gradient by the state that bypasses the echo. It moves a step back."""
    before, by_h, direct = _part(tape, 0, n), floats(by_hidden, n), floats(past_echo, n)
    r, z, new, last = _part(tape, 2, n), _part(tape, 3, n), _part(tape, 4, n), _part(tape, 5, n)
    dr, dz, dnew, dlast = _part(by_drive, 0, n), _part(by_drive, 1, n), _part(by_drive, 2, n), _part(by_echo, 2, n)
    for j in range(n):
        by_h[j] += direct[j]
        direct[j] = by_h[j] * z[j]
    for j in range(n):
        dnew[j] = (by_h[j] - direct[j]) * (_ONE - new[j] * new[j])
    for j in range(n):
        dz[j] = direct[j] * (before[j] - new[j]) * (_ONE - z[j])
    for j in range(n):
        dr[j] = dnew[j] * last[j] * r[j] * (_ONE - r[j])
    move(by_echo, by_drive, 8 * n)
    for j in range(n):
        dlast[j] = dnew[j] * r[j]


@operation
def unroll(at: int, row: int, n_rows: int, step: int) -> int:
    """Fill `out` `[N, H]` and the tape, from the drive `[N, G]`, the transposed weight `[H, G]` and the bias `[G]`.

    `opens` `[N]` marks the first row of each run. Only there is `first` read, `[N, 2H]` or for a GRU `[N, H]`.
    """
    out, tape, room, drive, weight, bias, first, opens = operands(at, row, 8)
    n, size, gates = numbers(at, 3)
    hidden, cells, echo, runs_at = room, room + 4 * n * size, room + 8 * n * size, room + 24 * n * size
    _find_runs(opens, n, runs_at)
    runs, nbytes, is_lstm = array_at(runs_at, np.int32, (3, n)), 4 * size, gates == 4 * size
    for run in range(runs[_COUNTS, 0]):
        state = first + runs[_STARTS, run] * (1 + is_lstm) * nbytes
        move(hidden + run * nbytes, state, nbytes)
        move(cells + run * nbytes, state + is_lstm * nbytes, nbytes)
    for t in range(runs[_LENGTHS, 0]):
        going: Any = np.int64(runs[_COUNTS, t])
        product(hidden, size, 1, weight, gates, 1, bias, 0, echo, gates, going, gates, size)
        for run in range(going):
            own = runs[_STARTS, run] + t
            h, c, taped = hidden + run * nbytes, cells + run * nbytes, tape + own * TAPE_PARTS * nbytes
            move(taped, h, nbytes)
            move(taped + nbytes, c, nbytes)
            if is_lstm:
                _lstm(drive + 4 * own * gates, echo + 4 * run * gates, taped + 2 * nbytes, h, c, size)
            else:
                _gru(drive + 4 * own * gates, echo + 4 * run * gates, taped + 2 * nbytes, h, size)
            move(out + own * nbytes, h, nbytes)
    return DONE


@operation
def unroll_backward(at: int, row: int, n_rows: int, step: int) -> int:
    """From the gradient by `unroll`'s output, those by the drive and by the echo, both `[N, G]`.

    The weight is `[G, H]`. In an LSTM the two are equal, and only the first is written.
    """
    by_drive, by_echo, room, by_out, weight, tape, opens = operands(at, row, 7)
    n, size, gates = numbers(at, 3)
    by_hidden, others, slopes, runs_at = room, room + 4 * n * size, room + 8 * n * size, room + 24 * n * size
    _find_runs(opens, n, runs_at)
    runs, nbytes = array_at(runs_at, np.int32, (3, n)), 4 * size
    carried, other = floats(by_hidden, runs[_COUNTS, 0] * size), floats(others, runs[_COUNTS, 0] * size)
    for j in range(len(carried)):
        carried[j] = other[j] = 0
    for t in range(runs[_LENGTHS, 0] - 1, -1, -1):
        going: Any = np.int64(runs[_COUNTS, t])
        for run in range(going):
            own = runs[_STARTS, run] + t
            h, taped, slope = by_hidden + run * nbytes, tape + own * TAPE_PARTS * nbytes, slopes + 4 * run * gates
            by_h, from_above = floats(h, size), _part(by_out, own, size)
            for j in range(size):
                by_h[j] += from_above[j]
            if gates == 4 * size:
                _lstm_slopes(taped, h, others + run * nbytes, slope, size)
                move(by_drive + 4 * own * gates, slope, 4 * gates)
            else:
                _gru_slopes(taped, h, others + run * nbytes, by_drive + 4 * own * gates, slope, size)
                move(by_echo + 4 * own * gates, slope, 4 * gates)
        if t:  # the first state is stored data, and gets no gradient
            product(slopes, gates, 1, weight, size, 1, 0, FROM_ZERO, by_hidden, size, going, size, gates)
    return DONE
