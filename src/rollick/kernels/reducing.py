"""The operations that go along an axis. Long sums are matrix products with ones, and so are not here."""

import numpy as np

from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import reduction
from rollick.kernels.pointers import Address, array_at, floats, store

REDUCTIONS = ("sum", "prod", "max", "argmax")
"""The kinds of `reduce`, which an instruction names by index."""
_SUM, _PRODUCT, _MAX, _ARGMAX = range(len(REDUCTIONS))

SCANS = ("cumsum", "cumprod", "argsort")
"""The kinds of `scan`, which an instruction names by index."""
_RUNNING_SUM, _RUNNING_PRODUCT, _ARGSORT = range(len(SCANS))


@operation
def reduce(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Reduce the middle axis of an array. A NaN counts as the largest number, and "argmax" gives the first of equals.

    Operands: `out` `[outer, inner]` and `source` `[outer, size, inner]`, both contiguous.
    Numbers: the index among the REDUCTIONS, and those sizes.
    """
    out, source = operands(instruction, row, 2)
    kind, outer, size, inner = numbers(instruction, 4)
    results = array_at(out, np.float32, (outer, inner))
    values = array_at(source, np.float32, (outer, size, inner))
    for i in range(outer):
        for j in range(inner):
            result = values[i, 0, j]
            best = 0
            k = 1
            if kind == _SUM:
                while k < size:
                    result = result + values[i, k, j]
                    k += 1
            elif kind == _PRODUCT:
                while k < size:
                    result = result * values[i, k, j]
                    k += 1
            elif kind == _MAX:
                magnitudes = abs(result)  # their sum is NaN if any value is, which keeps that test out of the loop
                while k < size:
                    value = values[i, k, j]
                    result = value if value > result else result
                    magnitudes = magnitudes + abs(value)
                    k += 1
                if magnitudes != magnitudes:
                    result = magnitudes
            else:
                while k < size and result == result:  # the first NaN ends the search
                    if not values[i, k, j] <= result:
                        result = values[i, k, j]
                        best = k
                    k += 1
            results[i, j] = best if kind == _ARGMAX else result
    return DONE


@operation
def scan(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Compute the running sums, the running products or the sorting order of each row of an array.

    The sort is stable, and puts NaN last.

    Operands: `out` and `source`, both contiguous `[outer, size]`.
    Numbers: the index among the SCANS, and those sizes.
    """
    out, source = operands(instruction, row, 2)
    kind, outer, size = numbers(instruction, 3)
    results = array_at(out, np.float32, (outer, size))
    values = array_at(source, np.float32, (outer, size))
    for i in range(outer):
        total = 1.0 if kind == _RUNNING_PRODUCT else 0.0
        for j in range(size):
            value = values[i, j]
            if kind != _ARGSORT:
                total = total * value if kind == _RUNNING_PRODUCT else total + value
                results[i, j] = total
                continue
            # An insertion sort: the indices of larger values and of NaNs move up, unless this value is a NaN itself.
            place = j
            while place and value == value and not values[i, int(results[i, place - 1])] <= value:
                results[i, place] = results[i, place - 1]
                place -= 1
            results[i, place] = j
    return DONE


@reduction
def _squared_norm(address: Address, size: int) -> float:
    values = floats(address, size)
    total = np.float32(0)
    for i in range(size):
        total += values[i] * values[i]
    return float(total)


@operation
def squares(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Compute the sum of the squares of an array.

    Operands: `out`, which is one float, and the contiguous `source` `[size]`.
    Numbers: `size`.
    """
    out, source = operands(instruction, row, 2)
    (size,) = numbers(instruction, 1)
    store(out, np.float32, _squared_norm(source, size))
    return DONE
