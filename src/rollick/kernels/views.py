"""Reading a column at a shift. `source` is the one rule for acting, training, replay and `predict`.

`finals` are records `[1, n, record bytes]` that hold the observations after episodes' last rows.
"""

import numpy as np

from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import Address, address_of, load, move
from rollick.kernels.records import CLOSED, EMPTY, FINAL, POSITION, STATE, T, neighbour, record
from rollick.spaces.tree import Array

# A column's timing says when its value is known.
OBSERVED = 0  # before the action, like `obs`
RESULT = 1  # after the action, like `reward`
FOLLOWING = 2  # with the next row, like `next_obs`

# A view's padding says what stands in for an entry outside the episode.
CONSTANT = 0
REPEAT = 1  # the nearest entry
REPEAT_EARLIER = 2  # for acting: only an earlier row's, or training would see a result that the actor could not have

NO_ROW = -1
"""In place of a row's number: there is no such row."""
NO_RECORD = 0
"""In place of a record's address: there is no such record."""


@kernel
def locate(records: Array, row: int, shift: int) -> int:
    """The number of the row `shift` steps on from `row` in the same episode, or NO_ROW if none is stored."""
    if shift == 0:
        return row
    other = neighbour(records, row, shift)
    at = record(records, row)
    other_at = record(records, other)
    consecutive = (
        load(other_at + STATE, np.uint8) != EMPTY
        and load(other_at + POSITION, np.int64) - load(at + POSITION, np.int64) == shift
        and load(other_at + T, np.int64) - load(at + T, np.int64) == shift
    )
    return other if consecutive else NO_ROW


@per_row
def _find_entry(records: Array, finals: Array, row: int, shift: int, timing: int) -> Address:
    """The address of the record that holds a column's value `shift` steps on from `row`, or NO_RECORD."""
    if timing == OBSERVED and shift > 0:  # as the next observation of the row before, it is found after an end too
        shift -= 1
        timing = FOLLOWING
    other = locate(records, row, shift)
    if other < 0:
        return NO_RECORD
    at = record(records, other)
    if timing != OBSERVED and load(at + STATE, np.uint8) < CLOSED:
        return NO_RECORD
    if timing != FOLLOWING:
        return at
    final = load(at + FINAL, np.int32)
    if final >= 0:
        return record(finals, final)
    return record(records, neighbour(records, other, 1))


@kernel
def source(
    records: Array, finals: Array, row: int, shift: int, ahead: int, timing: int, padding: int
) -> tuple[Address, bool]:
    """The address of the record that holds one entry of a view, and whether that entry is real and not padding.

    The address is NO_RECORD where the view's constant stands in. With `ahead` 1 in place of 0, the view is read as it
    will be one step after `row`, also past the episode's end.
    """
    shift += ahead
    at = _find_entry(records, finals, row, shift, timing)
    if at != NO_RECORD or padding == CONSTANT:
        return at, at != NO_RECORD
    if shift < 0:  # before the episode: repeat its first entry
        shift_to_first = -load(record(records, row) + T, np.int64)
        if padding == REPEAT or shift_to_first < ahead:
            at = _find_entry(records, finals, row, shift_to_first, timing)
    while shift > 0 and at == NO_RECORD:  # after the episode, or not known yet: repeat the latest entry
        shift -= 1
        at = _find_entry(records, finals, row, shift, timing)
    return at, False


@kernel
def gather(
    records: Array,
    finals: Array,
    rows: Array,
    shifts: Array,
    ahead: int,
    timing: int,
    padding: int,
    offset: int,
    constant: Array,
    out: Array,
    valid: Array,
) -> None:
    """Copy one leaf of a view, as bytes, for `rows` `[B]` and `shifts` `[K]`.

    Args:
        records: The records that `rows` numbers.
        finals: The records of the observations after episodes' last rows.
        rows: int64 `[B]`.
        shifts: int64 `[K]`.
        ahead: 1 to read the view as it will be one step later; else 0.
        timing: OBSERVED, RESULT or FOLLOWING.
        padding: CONSTANT, REPEAT or REPEAT_EARLIER.
        offset: The leaf's byte offset in a record.
        constant: uint8 `[bytes]`: the leaf's value where no record stands in.
        out: Gets the entries. It is contiguous uint8, with room for `[B, K, bytes]`.
        valid: bool `[B, K]`. Gets whether each entry is real.
    """
    nbytes = len(constant)
    target = address_of(out)
    for i in range(len(rows)):
        for k in range(len(shifts)):
            at, is_real = source(records, finals, rows[i], shifts[k], ahead, timing, padding)
            valid[i, k] = is_real
            value_at = at + offset if at != NO_RECORD else address_of(constant)
            move(target, value_at, nbytes)
            target += nbytes


@kernel
def find_records(
    records: Array,
    finals: Array,
    rows: Array,
    shifts: Array,
    ahead: int,
    timing: int,
    padding: int,
    numbers: Array,
    valid: Array,
) -> None:
    """Like `gather`, but `numbers` `[B, K]` gets each record's number. Those of `finals` follow the `records`."""
    n_streams, capacity, width = records.shape
    n_records = n_streams * capacity
    for i in range(len(rows)):
        for k in range(len(shifts)):
            at, valid[i, k] = source(records, finals, rows[i], shifts[k], ahead, timing, padding)
            if at == NO_RECORD:
                numbers[i, k] = NO_ROW
            elif 0 <= at - address_of(records) < n_records * width:
                numbers[i, k] = (at - address_of(records)) // width
            else:
                numbers[i, k] = n_records + (at - address_of(finals)) // width
