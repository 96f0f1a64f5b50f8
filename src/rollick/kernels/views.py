"""Reading a column at a shift. `source` is the one rule for acting, training, replay and `predict`."""

import numpy as np

from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import address_of, load, move
from rollick.kernels.records import CLOSED, EMPTY, FINAL, POSITION, STATE, T, neighbour, record
from rollick.spaces.tree import Array

# When a column's value is known: before the action (obs), after it (reward), or with the next row (next_obs).
OBSERVED, RESULT, FOLLOWING = range(3)
# What stands in for an entry outside the episode: a constant, or the nearest entry. A view for acting may
# repeat only earlier rows, or training would see a result that the actor could not have seen.
CONSTANT, REPEAT, REPEAT_EARLIER = range(3)


@kernel
def locate(records: Array, row: int, shift: int) -> int:
    """The row `shift` steps on in the same episode, or -1 if there is none or it isn't stored."""
    if shift == 0:
        return row
    other = neighbour(records, row, shift)
    here, there = record(records, row), record(records, other)
    consecutive = (
        load(there + STATE, np.uint8) != EMPTY
        and load(there + POSITION, np.int64) - load(here + POSITION, np.int64) == shift
        and load(there + T, np.int64) - load(here + T, np.int64) == shift
    )
    return other if consecutive else -1


@per_row
def _find(records: Array, finals: Array, row: int, shift: int, timing: int) -> int:
    if timing == OBSERVED and shift > 0:
        shift, timing = shift - 1, FOLLOWING
    other = locate(records, row, shift)
    if other < 0:
        return 0
    at = record(records, other)
    if timing != OBSERVED and load(at + STATE, np.uint8) < CLOSED:
        return 0
    if timing != FOLLOWING:
        return at
    final = load(at + FINAL, np.int32)
    return record(finals, final) if final >= 0 else record(records, neighbour(records, other, 1))


@kernel
def source(
    records: Array, finals: Array, row: int, shift: int, ahead: int, timing: int, padding: int
) -> tuple[int, bool]:
    """The address of the record that holds one entry of a view (0: the constant), and whether it is real.

    With `ahead` 1, the view is read as it will be one step after `row`, also past the episode's end.
    """
    shift += ahead
    at = _find(records, finals, row, shift, timing)
    if at or padding == CONSTANT:
        return at, at != 0
    if shift < 0:
        first = -load(record(records, row) + T, np.int64)
        if padding == REPEAT or first < ahead:
            at = _find(records, finals, row, first, timing)
    while shift > 0 and not at:
        shift -= 1
        at = _find(records, finals, row, shift, timing)
    return at, False


@kernel
def gather(
    records: Array, finals: Array, rows: Array, shifts: Array, ahead: int, timing: int, padding: int,
    offset: int, constant: Array, out: Array, valid: Array,
) -> None:  # fmt: skip
    """Copy one leaf's bytes into `out` `[B, K, bytes]`, for `rows` `[B]` and `shifts` `[K]`."""
    nbytes = len(constant)
    target = address_of(out)
    for i in range(len(rows)):
        for k in range(len(shifts)):
            at, valid[i, k] = source(records, finals, rows[i], shifts[k], ahead, timing, padding)
            move(target, at + offset if at else address_of(constant), nbytes)
            target += nbytes
