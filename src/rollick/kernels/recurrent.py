"""One LSTM or GRU layer over runs of rows, with no padding. The torch definitions are `nn.LSTM` and `nn.GRU`.

The runs lie end to end and advance side by side, the longest first, so those that go on are always a prefix.
A row's `drive` is its input's part of the gates, `W_ih x + b_ih`, and its `echo` the state's, `W_hh h + b_hh`.
"""

from typing import NamedTuple

import numpy as np

from rollick.kernels.dense import tanh
from rollick.kernels.jit import kernel
from rollick.kernels.memory import address_of, move, vector
from rollick.kernels.product import affine, multiply
from rollick.spaces.tree import Array

_HALF, _ONE = np.float32(0.5), np.float32(1)


class Runs(NamedTuple):
    starts: Array  # [runs]: the first row of each, by falling length
    counts: Array  # [longest]: how many runs reach each step


class Tape(NamedTuple):
    """What `forward` keeps of each row for `backward`."""

    gates: Array  # [N, 4H]: an LSTM's i, f, g, o; or a GRU's r, z, n and the echo of n
    hidden: Array  # [N, H]: the state before the row
    cell: Array  # [N, H]: likewise, in an LSTM


@kernel
def _copy(source: Array, target: Array) -> None:
    move(address_of(target), address_of(source), 4 * source.size)


@kernel
def _squash(drive: Array, echo: Array, gates: Array, first: int, size: int, logistic: bool) -> None:
    scale, shift = (_HALF, _HALF) if logistic else (_ONE, np.float32(0))
    a, b, out = vector(drive, first, size), vector(echo, first, size), vector(gates, first, size)
    for j in range(size):
        out[j] = shift + scale * tanh(scale * (a[j] + b[j]))


@kernel
def _lstm(drive: Array, echo: Array, gates: Array, h: Array, c: Array) -> None:
    n = len(h)
    for part in range(4):
        _squash(drive, echo, gates, part * n, n, part != 2)
    i, f, g, o = vector(gates, 0, n), vector(gates, n, n), vector(gates, 2 * n, n), vector(gates, 3 * n, n)
    for j in range(n):
        c[j] = cell = f[j] * c[j] + i[j] * g[j]
        h[j] = o[j] * tanh(cell)


@kernel
def _lstm_slopes(gates: Array, before: Array, by_h: Array, by_c: Array, slope: Array) -> None:
    """Turns `by_c` into the gradient by the cell `before`."""
    n = len(by_h)
    i, f, g, o = vector(gates, 0, n), vector(gates, n, n), vector(gates, 2 * n, n), vector(gates, 3 * n, n)
    di, df, dg, do = vector(slope, 0, n), vector(slope, n, n), vector(slope, 2 * n, n), vector(slope, 3 * n, n)
    # With few arrays in a loop, the compiler can rule out that they overlap, and vectorises it.
    for j in range(n):
        do[j] = tanh(f[j] * before[j] + i[j] * g[j])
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
def _gru(drive: Array, echo: Array, gates: Array, h: Array) -> None:
    n = len(h)
    _squash(drive, echo, gates, 0, 2 * n, True)
    r, z, new, last = vector(gates, 0, n), vector(gates, n, n), vector(gates, 2 * n, n), vector(echo, 2 * n, n)
    _copy(last, vector(gates, 3 * n, n))
    for j in range(n):
        last[j] *= r[j]
    _squash(drive, echo, gates, 2 * n, n, False)
    for j in range(n):
        h[j] = new[j] + z[j] * (h[j] - new[j])


@kernel
def _gru_slopes(gates: Array, before: Array, by_h: Array, direct: Array, by_drive: Array, by_echo: Array) -> None:
    """`direct` is the part of the gradient by the state `before` that doesn't pass through the echo."""
    n = len(by_h)
    r, z, new, last = vector(gates, 0, n), vector(gates, n, n), vector(gates, 2 * n, n), vector(gates, 3 * n, n)
    dr, dz, dnew = vector(by_drive, 0, n), vector(by_drive, n, n), vector(by_drive, 2 * n, n)
    for j in range(n):
        direct[j] = by_h[j] * z[j]
    for j in range(n):
        dnew[j] = (by_h[j] - direct[j]) * (_ONE - new[j] * new[j])
    for j in range(n):
        dz[j] = direct[j] * (before[j] - new[j]) * (_ONE - z[j])
    for j in range(n):
        dr[j] = dnew[j] * last[j] * r[j] * (_ONE - r[j])
    _copy(by_drive, by_echo)
    dlast = vector(by_echo, 2 * n, n)
    for j in range(n):
        dlast[j] *= r[j]


@kernel
def forward(
    runs: Runs,
    drive: Array,
    mirror: Array,
    bias: Array,
    state: Array,
    echo: Array,
    tape: Tape,
    out: Array,
    acting: bool,
) -> None:
    """Fill `out` `[N, H]` and the `tape`, from `drive` `[N, G]`, the weight's transpose `[H, G]` and `bias` `[G]`.

    `state` is `[2, runs, H]` for an LSTM and `[1, runs, H]` for a GRU, and moves to the end of each run. `echo`
    `[runs, G]` is room to work in.
    """
    for t in range(len(runs.counts)):
        affine(state[0, : runs.counts[t]], mirror, bias, echo, acting)
        for run in range(runs.counts[t]):
            row, h = runs.starts[run] + t, state[0, run]
            _copy(h, tape.hidden[row])
            if len(state) == 2:
                _copy(state[1, run], tape.cell[row])
                _lstm(drive[row], echo[run], tape.gates[row], h, state[1, run])
            else:
                _gru(drive[row], echo[run], tape.gates[row], h)
            _copy(h, out[row])


@kernel
def backward(
    runs: Runs, by_out: Array, weight: Array, tape: Tape, carried: Array, step: Array, by_drive: Array, by_echo: Array
) -> None:
    """From the gradient by `out`, those by the drive and the echo, both `[N, G]`. `weight` is `[G, H]`.

    For an LSTM the two are equal, and must be one array. `carried` `[2, runs, H]` starts at zero, and
    `step` `[runs, G]` is room to work in.
    """
    size = weight.shape[1]
    for t in range(len(runs.counts) - 1, -1, -1):
        for run in range(runs.counts[t]):
            row, by_h, other = runs.starts[run] + t, carried[0, run], carried[1, run]
            for j in range(size):
                by_h[j] += by_out[row, j]
            if len(weight) == 4 * size:
                _lstm_slopes(tape.gates[row], tape.cell[row], by_h, other, by_drive[row])
            else:
                for j in range(size):
                    by_h[j] += other[j]
                _gru_slopes(tape.gates[row], tape.hidden[row], by_h, other, by_drive[row], by_echo[row])
            _copy(by_echo[row], step[run])
        if t:  # the first state is stored data, and gets no gradient
            multiply(step[: runs.counts[t]], weight, carried[0])
