"""One LSTM or GRU layer over runs of rows, with no padding. The torch definitions are `nn.LSTM` and `nn.GRU`.

A *run* is a sequence of consecutive rows of one episode. The runs lie end to end and advance side by side, the longest
first, so those that go on are always a prefix.

There are N rows, H hidden units, and G gate values for each row: 4H in an LSTM (i, f, g, o) and 3H in a GRU (r, z, n).
Before their activations, the gates are made of an *input term* `W_ih x + b_ih` and a *hidden term* `W_hh h + b_hh`.
The *tape* `[N, TAPE_PARTS, H]` keeps for each row what the backward pass needs. `d_x` is the loss's gradient with
respect to `x`. All arrays are contiguous float32, given by their addresses.
"""

import numpy as np

from rollick.kernels.formulas import TANH_DENOMINATOR, TANH_LIMIT, TANH_NUMERATOR
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import inlined, kernel
from rollick.kernels.pointers import Address, array_at, floats, move
from rollick.kernels.product import FROM_ZERO, product
from rollick.kernels.simd import multiply_add
from rollick.spaces.tree import Array

# The parts of a row's gates, each `[H]`. The tape of a GRU has a fourth: the hidden term of n.
_I, _F, _G, _O = range(4)
_R, _Z, _N, _N_HIDDEN_TERM = range(4)
_LSTM_GATES = 4

# The parts of a row's tape, each `[H]`.
_TAPE_HIDDEN = 0  # the output of the row before
_TAPE_CELL = 1  # an LSTM's cell of the row before
_TAPE_GATES = 2  # from here on: the gates, after their activations
TAPE_PARTS = 6

# The rows of `runs`, which is int32 `[_RUN_ROWS, N]`. The runs are sorted by falling length.
_STARTS = 0  # for each run: its first row
_COUNTS = 1  # for each step: how many runs reach it
_LENGTHS = 2  # for each run: its rows
_RUN_ROWS = 3

# Where the parts of the scratch memory start, in units of `N * H` floats. The first is a hidden state for each run.
_SCRATCH_CELLS = 1
_SCRATCH_GATES = 2
_SCRATCH_RUNS = 6

_ZERO = np.float32(0)
_HALF = np.float32(0.5)
_ONE = np.float32(1)
_TANH_LIMIT = np.float32(TANH_LIMIT)


def scratch_floats(n: int, size: int) -> int:
    """The floats of scratch memory that `unroll` and `unroll_backward` need for `n` rows of `size` hidden units."""
    return _SCRATCH_RUNS * n * size + _RUN_ROWS * n + 16


@kernel
def _tanh(x: np.float32) -> np.float32:
    """The approximation of tanh from `kernels.formulas`. A loop with it vectorises, and one with libm's does not."""
    x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
    x = _TANH_LIMIT if x > _TANH_LIMIT else x
    square = x * x
    numerator = np.float32(TANH_NUMERATOR[-1])
    denominator = np.float32(TANH_DENOMINATOR[-1])
    for power in (3, 2, 1, 0):
        numerator = multiply_add(numerator, square, TANH_NUMERATOR[power])
        denominator = multiply_add(denominator, square, TANH_DENOMINATOR[power])
    return x * numerator / denominator


@kernel
def _find_runs(opens_at: Address, n: int, runs_at: Address) -> None:
    """Fill `runs` from `opens` `[n]`, which isn't zero in the first row of each run."""
    opens = floats(opens_at, n)
    runs = array_at(runs_at, np.int32, (_RUN_ROWS, n))
    n_runs = 0
    start = 0
    for i in range(n):
        runs[_COUNTS, i] = 0
        runs[_COUNTS, i - start] += 1
        if i + 1 == n or opens[i + 1]:  # a run ends: insert it after those that are at least as long
            place = n_runs
            while place and runs[_LENGTHS, place - 1] <= i - start:
                runs[_STARTS, place] = runs[_STARTS, place - 1]
                runs[_LENGTHS, place] = runs[_LENGTHS, place - 1]
                place -= 1
            runs[_STARTS, place] = start
            runs[_LENGTHS, place] = i + 1 - start
            n_runs += 1
            start = i + 1


@inlined
def _part(address: Address, index: int, size: int) -> Array:
    """Row `index` of the `[rows, size]` floats at an address."""
    return floats(address + 4 * index * size, size)


@kernel
def _activate(input_term: Address, hidden_term: Address, gates: Address, first: int, count: int, sigmoid: bool) -> None:
    """Write `count` gate values from number `first`: the sigmoid, or else the tanh, of the sum of their two terms."""
    scale = _HALF if sigmoid else _ONE  # sigmoid(x) = ½ + ½ tanh(½ x)
    shift = _HALF if sigmoid else _ZERO
    a = floats(input_term + 4 * first, count)
    b = floats(hidden_term + 4 * first, count)
    out = floats(gates + 4 * first, count)
    for j in range(count):
        out[j] = shift + scale * _tanh(scale * (a[j] + b[j]))


@kernel
def _lstm_step(
    input_term: Address, hidden_term: Address, gates: Address, hidden: Address, cell: Address, size: int
) -> None:
    """For one row, write the gates `[4H]`, and advance `hidden` and `cell`, both `[H]`."""
    for part in range(_LSTM_GATES):
        _activate(input_term, hidden_term, gates, first=part * size, count=size, sigmoid=part != _G)
    i = _part(gates, _I, size)
    f = _part(gates, _F, size)
    g = _part(gates, _G, size)
    o = _part(gates, _O, size)
    h = floats(hidden, size)
    c = floats(cell, size)
    for j in range(size):
        new_cell = f[j] * c[j] + i[j] * g[j]
        c[j] = new_cell
        h[j] = o[j] * _tanh(new_cell)


@kernel
def _lstm_step_backward(tape: Address, d_hidden: Address, d_cell: Address, d_terms: Address, size: int) -> None:
    """For one row, write the gradient `[4H]` that both terms have, and move `d_cell` `[H]` back to the row before."""
    c_before = _part(tape, _TAPE_CELL, size)
    d_h = floats(d_hidden, size)
    d_c = floats(d_cell, size)
    i = _part(tape, _TAPE_GATES + _I, size)
    f = _part(tape, _TAPE_GATES + _F, size)
    g = _part(tape, _TAPE_GATES + _G, size)
    o = _part(tape, _TAPE_GATES + _O, size)
    d_i = _part(d_terms, _I, size)
    d_f = _part(d_terms, _F, size)
    d_g = _part(d_terms, _G, size)
    d_o = _part(d_terms, _O, size)
    # With few arrays in a loop, the compiler can rule out that they overlap, and vectorises it.
    for j in range(size):
        d_o[j] = _tanh(f[j] * c_before[j] + i[j] * g[j])  # it holds the cell's tanh until the third loop
    for j in range(size):
        d_c[j] += d_h[j] * o[j] * (_ONE - d_o[j] * d_o[j])
    for j in range(size):
        d_o[j] *= d_h[j] * o[j] * (_ONE - o[j])
    for j in range(size):
        d_i[j] = d_c[j] * g[j] * i[j] * (_ONE - i[j])
    for j in range(size):
        d_g[j] = d_c[j] * i[j] * (_ONE - g[j] * g[j])
    for j in range(size):
        d_c[j] *= f[j]
        d_f[j] = d_c[j] * c_before[j] * (_ONE - f[j])


@kernel
def _gru_step(input_term: Address, hidden_term: Address, gates: Address, hidden: Address, size: int) -> None:
    """For one row, write the gates and the hidden term of n, `[4H]`, and advance `hidden` `[H]`.

    It overwrites the last third of `hidden_term`.
    """
    _activate(input_term, hidden_term, gates, first=0, count=2 * size, sigmoid=True)  # r and z
    r = _part(gates, _R, size)
    z = _part(gates, _Z, size)
    n = _part(gates, _N, size)
    n_hidden_term = _part(hidden_term, _N, size)
    h = floats(hidden, size)
    move(gates + 4 * _N_HIDDEN_TERM * size, hidden_term + 4 * _N * size, 4 * size)
    for j in range(size):
        n_hidden_term[j] *= r[j]
    _activate(input_term, hidden_term, gates, first=_N * size, count=size, sigmoid=False)
    for j in range(size):
        h[j] = n[j] + z[j] * (h[j] - n[j])


@kernel
def _gru_step_backward(
    tape: Address, d_hidden: Address, d_bypass: Address, d_input_term: Address, d_hidden_term: Address, size: int
) -> None:
    """For one row, write the gradients of both terms, each `[3H]`, and move `d_bypass` `[H]` back to the row before.

    `d_bypass` is the part of the hidden state's gradient that comes through `z * h`, and not through the hidden term.
    """
    h_before = _part(tape, _TAPE_HIDDEN, size)
    d_h = floats(d_hidden, size)
    bypass = floats(d_bypass, size)
    r = _part(tape, _TAPE_GATES + _R, size)
    z = _part(tape, _TAPE_GATES + _Z, size)
    n = _part(tape, _TAPE_GATES + _N, size)
    n_hidden_term = _part(tape, _TAPE_GATES + _N_HIDDEN_TERM, size)
    d_r = _part(d_input_term, _R, size)
    d_z = _part(d_input_term, _Z, size)
    d_n = _part(d_input_term, _N, size)
    d_n_hidden_term = _part(d_hidden_term, _N, size)
    for j in range(size):
        d_h[j] += bypass[j]
        bypass[j] = d_h[j] * z[j]
    for j in range(size):
        d_n[j] = (d_h[j] - bypass[j]) * (_ONE - n[j] * n[j])
    for j in range(size):
        d_z[j] = bypass[j] * (h_before[j] - n[j]) * (_ONE - z[j])
    for j in range(size):
        d_r[j] = d_n[j] * n_hidden_term[j] * r[j] * (_ONE - r[j])
    move(d_hidden_term, d_input_term, 4 * 2 * size)  # for r and z, both terms have the same gradient
    for j in range(size):
        d_n_hidden_term[j] = d_n[j] * r[j]


@operation
def unroll(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Run an LSTM or a GRU layer over runs of rows.

    Operands: `out` `[N, H]` and the tape, which it fills; scratch memory of `scratch_floats(N, H)` floats; the input
    terms `[N, G]`; the transposed `W_hh` `[H, G]`; `b_hh` `[G]`; the states before each row, `[N, 2H]` for an LSTM's
    hidden state and cell or `[N, H]` for a GRU; and `opens` `[N]`, which marks the first row of each run. Only those
    rows' states are read.
    Numbers: N, H and G, which tells an LSTM from a GRU.
    """
    out, tape, scratch, input_terms, weight, bias, states, opens = operands(instruction, row, 8)
    n, size, n_gates = numbers(instruction, 3)
    hiddens = scratch
    cells = scratch + 4 * _SCRATCH_CELLS * n * size
    hidden_terms = scratch + 4 * _SCRATCH_GATES * n * size
    runs_at = scratch + 4 * _SCRATCH_RUNS * n * size
    _find_runs(opens, n, runs_at)
    runs = array_at(runs_at, np.int32, (_RUN_ROWS, n))
    part_bytes = 4 * size
    is_lstm = n_gates == _LSTM_GATES * size

    cell_offset = part_bytes if is_lstm else 0  # a GRU has no cell, and gets a copy of its hidden state as that
    for run in range(runs[_COUNTS, 0]):
        state = states + runs[_STARTS, run] * (cell_offset + part_bytes)
        move(hiddens + run * part_bytes, state, part_bytes)
        move(cells + run * part_bytes, state + cell_offset, part_bytes)

    for t in range(runs[_LENGTHS, 0]):
        n_active: int = np.int64(runs[_COUNTS, t])  # type: ignore[assignment]  # an int32 would compile `product` again
        product(
            a=hiddens, a_row=size, a_step=1,
            b=weight, b_row=n_gates, b_column=1,
            start=bias, start_row=0,
            out=hidden_terms, out_row=n_gates,
            m=n_active, n=n_gates, k=size,
        )  # fmt: skip
        for run in range(n_active):
            i = runs[_STARTS, run] + t
            hidden = hiddens + run * part_bytes
            cell = cells + run * part_bytes
            row_tape = tape + i * TAPE_PARTS * part_bytes
            move(row_tape + _TAPE_HIDDEN * part_bytes, hidden, part_bytes)
            move(row_tape + _TAPE_CELL * part_bytes, cell, part_bytes)
            input_term = input_terms + 4 * i * n_gates
            hidden_term = hidden_terms + 4 * run * n_gates
            gates = row_tape + _TAPE_GATES * part_bytes
            if is_lstm:
                _lstm_step(input_term, hidden_term, gates, hidden, cell, size)
            else:
                _gru_step(input_term, hidden_term, gates, hidden, size)
            move(out + i * part_bytes, hidden, part_bytes)
    return DONE


@operation
def unroll_backward(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """From the gradient of `unroll`'s output, compute those of its input terms and its hidden terms.

    Operands: those two gradients, both `[N, G]`, which it fills; scratch memory of `scratch_floats(N, H)` floats; the
    output's gradient `[N, H]`; `W_hh` `[G, H]`; the tape; and `opens` `[N]`. In an LSTM the two gradients are equal,
    and only the first is written.
    Numbers: N, H and G, which tells an LSTM from a GRU.
    """
    d_input_terms, d_hidden_terms, scratch, d_out, weight, tape, opens = operands(instruction, row, 7)
    n, size, n_gates = numbers(instruction, 3)
    d_hiddens = scratch
    d_carries = scratch + 4 * _SCRATCH_CELLS * n * size  # an LSTM's `d_cell`, or a GRU's `d_bypass`
    d_step_terms = scratch + 4 * _SCRATCH_GATES * n * size  # of the hidden terms of one step
    runs_at = scratch + 4 * _SCRATCH_RUNS * n * size
    _find_runs(opens, n, runs_at)
    runs = array_at(runs_at, np.int32, (_RUN_ROWS, n))
    part_bytes = 4 * size

    all_d_hiddens = floats(d_hiddens, runs[_COUNTS, 0] * size)
    all_d_carries = floats(d_carries, runs[_COUNTS, 0] * size)
    for j in range(len(all_d_hiddens)):
        all_d_hiddens[j] = 0
        all_d_carries[j] = 0

    for t in range(runs[_LENGTHS, 0] - 1, -1, -1):
        n_active: int = np.int64(runs[_COUNTS, t])  # type: ignore[assignment]  # an int32 would compile `product` again
        for run in range(n_active):
            i = runs[_STARTS, run] + t
            d_hidden = d_hiddens + run * part_bytes
            d_carry = d_carries + run * part_bytes
            row_tape = tape + i * TAPE_PARTS * part_bytes
            d_hidden_term = d_step_terms + 4 * run * n_gates
            d_input_term = d_input_terms + 4 * i * n_gates
            d_h = floats(d_hidden, size)
            d_row_out = _part(d_out, i, size)
            for j in range(size):
                d_h[j] += d_row_out[j]
            if n_gates == _LSTM_GATES * size:
                _lstm_step_backward(row_tape, d_hidden, d_carry, d_hidden_term, size)
                move(d_input_term, d_hidden_term, 4 * n_gates)
            else:
                _gru_step_backward(row_tape, d_hidden, d_carry, d_input_term, d_hidden_term, size)
                move(d_hidden_terms + 4 * i * n_gates, d_hidden_term, 4 * n_gates)
        if t:  # the first state is stored data, and gets no gradient
            product(
                a=d_step_terms, a_row=n_gates, a_step=1,
                b=weight, b_row=size, b_column=1,
                start=0, start_row=FROM_ZERO,
                out=d_hiddens, out_row=size,
                m=n_active, n=size, k=n_gates,
            )  # fmt: skip
    return DONE
