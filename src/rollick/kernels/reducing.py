"""The operations that go along an axis. Long sums are matrix products with ones, and so are not here."""

import numpy as np

from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import reduction
from rollick.kernels.pointers import array_at, floats, store

REDUCTIONS = ("sum", "prod", "max", "argmax")
_SUM, _PRODUCT, _MAX, _ARGMAX = range(4)
SCANS = ("cumsum", "cumprod", "argsort")
_RUNNING_SUM, _RUNNING_PRODUCT, _ARGSORT = range(3)


@operation
def reduce(at: int, row: int, n_rows: int, step: int) -> int:
    """Reduce the middle axis of a contiguous `[outer, size, inner]`. A NaN is the largest, and the first of equals."""
    out, source = operands(at, row, 2)
    kind, outer, size, inner = numbers(at, 4)
    results, values = array_at(out, np.float32, (outer, inner)), array_at(source, np.float32, (outer, size, inner))
    for i in range(outer):
        for j in range(inner):
            total, best, k = values[i, 0, j], 0, 1
            if kind == _SUM:
                while k < size:
                    total, k = total + values[i, k, j], k + 1
            elif kind == _PRODUCT:
                while k < size:
                    total, k = total * values[i, k, j], k + 1
            elif kind == _MAX:
                total_of_all = abs(total)  # it is NaN if any is, which keeps that test out of the loop
                while k < size:
                    value = values[i, k, j]
                    total, total_of_all, k = value if value > total else total, total_of_all + abs(value), k + 1
                total = total if total_of_all == total_of_all else total_of_all
            else:
                while k < size and total == total:
                    if not values[i, k, j] <= total:
                        total, best = values[i, k, j], k
                    k += 1
            results[i, j] = best if kind == _ARGMAX else total
    return DONE


@operation
def scan(at: int, row: int, n_rows: int, step: int) -> int:
    """One of the SCANS of each row of a contiguous `[outer, size]`. The sort is stable, and puts NaN last."""
    out, source = operands(at, row, 2)
    kind, outer, size = numbers(at, 3)
    results, values = array_at(out, np.float32, (outer, size)), array_at(source, np.float32, (outer, size))
    for i in range(outer):
        total = 1.0 if kind == _RUNNING_PRODUCT else 0.0
        for j in range(size):
            value, place = values[i, j], j
            if kind != _ARGSORT:
                total = total * value if kind == _RUNNING_PRODUCT else total + value
                results[i, j] = total
                continue
            while place and value == value and not values[i, int(results[i, place - 1])] <= value:
                results[i, place] = results[i, place - 1]
                place -= 1
            results[i, place] = j
    return DONE


@reduction
def _squared_norm(address: int, size: int) -> float:
    values, total = floats(address, size), np.float32(0)
    for i in range(size):
        total += values[i] * values[i]
    return float(total)


@operation
def squares(at: int, row: int, n_rows: int, step: int) -> int:
    """The sum of the squares of a contiguous array."""
    out, source = operands(at, row, 2)
    store(out, np.float32, _squared_norm(source, numbers(at, 1)[0]))
    return DONE
