"""Drawing from replay in chunks of consecutive steps, for a policy with memory.

A stream is a sequence of *states*: one for each row, and one more after each row that no other continues. Such a state
is a final observation, or the newest one. A chunk is a stretch of that sequence, and may span several episodes:

    burn-in | the states that are trained on | the states that their n-step windows end in

It begins earlier than a drawn row by up to `burn_in` rows of that row's episode. All chunks but the last have one size.
"""

import numpy as np

from rollick.kernels.jit import kernel, per_row
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import load
from rollick.kernels.records import CLOSED, EMPTY, STATE, T, neighbour, record
from rollick.kernels.replay import ReplayDraw, Ring, closed_row, continuation, draw, window
from rollick.kernels.views import NO_ROW
from rollick.spaces.tree import Array

_SPARE_ROWS = -1  # what a draw's key is mixed with for `_fill_spare_rows`; each chunk's start has a number from 0


@per_row
def _next_closed(ring: Ring, row: int) -> int:
    """The next row of the same stream that can be drawn. After the newest comes the oldest."""
    stream, _ = divmod(row, ring.records.shape[1])
    first: int = stream * ring.records.shape[1]
    while True:
        row = neighbour(ring.records, row, 1)
        if load(record(ring.records, row) + STATE, np.uint8) == EMPTY and row != first + ring.cursors[stream]:
            row = first  # the rest of the ring was never used
        if load(record(ring.records, row) + STATE, np.uint8) == CLOSED:
            return row


@kernel
def _lay_out(ring: Ring, terms: Array, out: ReplayDraw, chunk: int, n_further: int) -> None:
    """Write one chunk, whose first row and weight are at the index `chunk` of `out`.

    It has `n_further` more states than rows. A row whose state has no action gets the number NO_ROW.
    """
    records = ring.records
    chunks = out.chunks
    row = out.rows[chunk]
    weight = out.weight[chunk]
    first_row = chunk * chunks.length
    n_rows = min(chunks.length, len(out.rows) - first_row)
    first_step = first_row + chunk * n_further

    n_burnt = 0
    while n_burnt < chunks.burn_in and closed_row(records, row, -1) != NO_ROW:
        row = neighbour(records, row, -1)
        n_burnt += 1

    opens = True
    is_after = False
    for k in range(n_rows + n_further):
        step = first_step + k
        chunks.steps[step] = row
        chunks.is_after[step] = is_after
        chunks.opens[step] = opens
        if n_burnt <= k < n_burnt + n_rows:
            i = first_row + k - n_burnt
            last, out.reward[i], out.discount[i] = window(records, row, terms)
            window_length = 1 + load(record(records, last) + T, np.int64) - load(record(records, row) + T, np.int64)
            out.rows[i] = NO_ROW if is_after else row
            out.last[i] = last
            out.weight[i] = weight
            chunks.place[i] = step
            chunks.next_place[i] = step + window_length

        opens = is_after
        following = _next_closed(ring, row) if is_after else continuation(records, row)
        is_after = following == NO_ROW
        if not is_after:
            row = following


@kernel
def _fill_spare_rows(key: int, out: ReplayDraw) -> None:
    """Put a copy of a random row of the minibatch in the place of each NO_ROW, so that a loss needs no mask.

    A copy of the row before would count the last steps of episodes twice, and so bias the targets.
    """
    chunks = out.chunks
    for i in range(len(out.rows)):
        other = i
        attempt = 0
        while out.rows[other] == NO_ROW:
            other = int(uniform(mix(key, i), attempt) * len(out.rows))
            attempt += 1
        out.rows[i] = out.rows[other]
        out.last[i] = out.last[other]
        out.reward[i] = out.reward[other]
        out.discount[i] = out.discount[other]
        out.weight[i] = out.weight[other]
        chunks.place[i] = chunks.place[other]
        chunks.next_place[i] = chunks.next_place[other]


@kernel
def draw_chunks(ring: Ring, key: int, terms: Array, out: ReplayDraw) -> None:
    """Fill `out` with chunks, whose first rows are drawn as `replay.draw` draws. Each row has its chunk's weight.

    `out.chunks` must have room for `burn_in + terms[N_STEPS]` states besides the rows of each chunk.
    """
    n = -(-len(out.rows) // out.chunks.length)
    starts = ReplayDraw(out.rows[:n], out.last[:n], out.reward[:n], out.discount[:n], out.weight[:n], out.chunks)
    draw(ring, key, terms, starts)
    n_further = (len(out.chunks.steps) - len(out.rows)) // n
    for chunk in range(n - 1, -1, -1):  # backwards, so that none overwrites a start that is still needed
        _lay_out(ring, terms, out, chunk, n_further)
    _fill_spare_rows(mix(key, _SPARE_ROWS), out)
