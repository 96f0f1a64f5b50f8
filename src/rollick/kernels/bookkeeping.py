"""The operations that keep track of an update: counters, logged sums and early stops."""

import numpy as np

from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.pointers import Address, array_at, load, store

_TALLY_SUM, _TALLY_COUNT = range(2)


@operation
def count(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Add to a counter.

    Operands: the counter, which is one int64.
    Numbers: what to add.
    """
    (counter,) = operands(instruction, row, 1)
    (increment,) = numbers(instruction, 1)
    store(counter, np.int64, load(counter, np.int64) + increment)
    return DONE


@operation
def tally(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Add a value to a running sum, from which its mean is logged.

    Operands: two float64, which are the sum so far and the number of values in it; and the value, one float32.
    """
    totals_at, value_at = operands(instruction, row, 2)
    totals = array_at(totals_at, np.float64, (2,))
    totals[_TALLY_SUM] += load(value_at, np.float32)
    totals[_TALLY_COUNT] += 1
    return DONE


@operation
def stop(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """End the program's call with a status, if a condition holds.

    Operands: `condition`, one float32 that holds unless it is zero; and `overridden`, one int64 that turns this
    operation off unless it is zero.
    Numbers: the status.
    """
    condition, overridden = operands(instruction, row, 2)
    if load(condition, np.float32) != 0 and not load(overridden, np.int64):
        status: int = numbers(instruction, 1)[0]
        return status
    return DONE
