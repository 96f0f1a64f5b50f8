"""The operations of an update that have an effect: optimiser steps, counters, logged sums and stops."""

import math

import numpy as np

from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import array_at, floats, load, store
from rollick.spaces.tree import Array

ADAM, RADAM, RMSPROP, SGD = range(4)
# An optimiser's `rule` is a float64 array of these. BETA1 is the momentum of RMSprop and SGD, and BETA2 RMSprop's
# alpha. DECAY is added to the gradient, and SHRINK is decoupled from it.
KIND, RATE, BETA1, BETA2, EPSILON, DECAY, SHRINK, DAMPENING, NESTEROV = range(9)
RULE_SIZE = 9

_ZERO, _TINY = np.float32(0), np.float32(1e-30)


@kernel
def _flushed(moment: float) -> float:
    """The moments of a dead unit would decay into subnormal numbers, which are many times slower."""
    return _ZERO if abs(moment) < _TINY else moment  # type: ignore[return-value]


@kernel
def _adam_terms(rule: Array, count: int) -> tuple[float, float, float]:
    """Step number `count` is `rate * mean / (sqrt(square) * root + epsilon)`. Returns those three."""
    beta2, power = rule[BETA2], math.pow(rule[BETA2], count)
    rate, root = rule[RATE] / (1 - math.pow(rule[BETA1], count)), 1 / math.sqrt(1 - power)
    if rule[KIND] == ADAM:
        return rate, root, rule[EPSILON]
    limit = 2 / (1 - beta2) - 1  # the rectification of Liu et al. (2020)
    length = limit - 2 * count * power / (1 - power)
    if length <= 5:
        return rate, 0.0, 1.0
    rectifier = math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    return rate * rectifier / root, 1.0, rule[EPSILON]


@operation
def descend(at: int, row: int, n_rows: int, step: int) -> int:
    """The next step of `torch.optim.Adam`, `AdamW`, `RAdam`, `RMSprop` or `SGD`, on a gradient times `scale`."""
    weights, means, squares, gradient, scale_at, rule_at, count_at = operands(at, row, 7)
    size = numbers(at, 1)[0]
    w, g, mean, square = floats(weights, size), floats(gradient, size), floats(means, size), floats(squares, size)
    rule, count = array_at(rule_at, np.float64, (RULE_SIZE,)), load(count_at, np.int64) + 1
    scale, decay, shrink = (
        load(scale_at, np.float32),
        np.float32(rule[DECAY]),
        np.float32(1 - rule[RATE] * rule[SHRINK]),
    )
    keep1, keep2, take2 = np.float32(rule[BETA1]), np.float32(rule[BETA2]), np.float32(1 - rule[BETA2])
    rate, epsilon = np.float32(rule[RATE]), np.float32(rule[EPSILON])
    if rule[KIND] == SGD:
        take1 = np.float32(1 - rule[DAMPENING] if count > 1 and keep1 else 1)
        direct, carried = (np.float32(1), keep1) if rule[NESTEROV] else (_ZERO, np.float32(1))
        for i in range(size):
            slope = g[i] * scale + decay * w[i]
            mean[i] = m = _flushed(keep1 * mean[i] + take1 * slope)
            w[i] -= rate * (direct * slope + carried * m)
    elif rule[KIND] == RMSPROP:
        for i in range(size):
            slope = g[i] * scale + decay * w[i]
            square[i] = v = _flushed(keep2 * square[i] + take2 * slope * slope)
            mean[i] = m = _flushed(keep1 * mean[i] + slope / (np.sqrt(v) + epsilon))
            w[i] -= rate * m
    else:
        terms, take1 = _adam_terms(rule, count), np.float32(1 - rule[BETA1])
        rate, root, epsilon = np.float32(terms[0]), np.float32(terms[1]), np.float32(terms[2])
        for i in range(size):
            slope = g[i] * scale + decay * w[i]
            mean[i] = m = _flushed(keep1 * mean[i] + take1 * slope)
            square[i] = v = _flushed(keep2 * square[i] + take2 * slope * slope)
            w[i] = shrink * w[i] - rate * m / (np.sqrt(v) * root + epsilon)
    return DONE


@operation
def count(at: int, row: int, n_rows: int, step: int) -> int:
    """Add a number to an int64."""
    counter = operands(at, row, 1)[0]
    store(counter, np.int64, load(counter, np.int64) + numbers(at, 1)[0])
    return DONE


@operation
def tally(at: int, row: int, n_rows: int, step: int) -> int:
    """Take a float into two float64: the sum so far, and how many there were."""
    sums, value = operands(at, row, 2)
    totals = array_at(sums, np.float64, (2,))
    totals[0] += load(value, np.float32)
    totals[1] += 1
    return DONE


@operation
def stop(at: int, row: int, n_rows: int, step: int) -> int:
    """End the call with a status, if a float isn't zero and the int64 `overridden` is."""
    condition, overridden = operands(at, row, 2)
    if load(condition, np.float32) != 0 and not load(overridden, np.int64):
        return numbers(at, 1)[0]  # type: ignore[no-any-return]
    return DONE
