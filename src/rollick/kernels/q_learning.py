"""The fused updates of DQN. `DQN._loss` is the torch definition."""

import math
from typing import Any, NamedTuple

import numpy as np

from rollick.kernels import optimisers
from rollick.kernels.binding import unpack
from rollick.kernels.dense import ACCUMULATE, BLOCK, GRADIENTS, LAST, OVERWRITE, VALUES, backward, forward, mirror, slab
from rollick.kernels.heads import ABSENT, Head, best_option, legal
from rollick.kernels.jit import kernel
from rollick.kernels.memory import load_number
from rollick.kernels.noise import mix
from rollick.kernels.records import record
from rollick.kernels.replay import ALPHA, Drawn, Ring, draw, prioritise
from rollick.kernels.views import CONSTANT, OBSERVED, Encoding, encode, source
from rollick.spaces.tree import Array


class Networks(NamedTuple):
    weights: Array
    online: Array  # its parameters come first in `weights`
    target: Array
    gradient: Array  # of the online network
    work: Array  # [2, ...]: for the online network, and for the target
    errors: Array  # [B]


class Learner(NamedTuple):
    """What `update` is bound to."""

    ring: Ring
    drawn: Drawn
    terms: Array
    encoding: Encoding
    head: Head
    net: Networks
    double: bool
    moments: Array
    rule: Array


@kernel
def _value(at: int, mask: int, outputs: Array, count: int, option: int) -> tuple[float, float]:
    """An option's value, and the weight of each legal advantage in a dueling head's mean.

    A dueling head has one output more than there are options: the state's value.
    """
    if len(outputs) == count:
        return float(outputs[option]), 0.0
    total, n_legal = 0.0, 0
    for other in range(count):
        if legal(at, mask, other):
            total, n_legal = total + outputs[other], n_legal + 1
    return outputs[count] + outputs[option] - total / n_legal, 1 / n_legal


@kernel
def _targets(
    ring: Ring, drawn: Drawn, first: int, n: int, encoding: Encoding, head: Head, net: Networks, double: bool
) -> None:
    """Leave the targets of a block of rows in `net.errors`."""
    last, count, judge = drawn.last[first : first + n], head.choices[0, 1], 0 if double else 1
    for side in range(judge, 2):
        layers = net.target if side else net.online
        encode(ring.records, ring.finals, last, 1, encoding, slab(layers, net.work[side], VALUES, 0, n))
        forward(net.weights, layers, net.work[side], n, False)
    ranks, values = slab(net.online, net.work[judge], VALUES, LAST, n), slab(net.target, net.work[1], VALUES, LAST, n)
    for i in range(n):
        at, _ = source(ring.records, ring.finals, last[i], 0, 1, OBSERVED, CONSTANT)
        mask = ABSENT if best_option(at, head.mask, ranks[i], 0, count) == ABSENT else head.mask
        value, _ = _value(at, mask, values[i], count, best_option(at, mask, ranks[i], 0, count))
        net.errors[first + i] = drawn.reward[first + i] + drawn.discount[first + i] * value


@kernel
def update(packed: Any, key: int, steps_before: int, n_updates: int) -> tuple[int, float]:
    """Take gradient steps, up to one that isn't finite. Returns how many were taken, and the sum of their losses."""
    ring, drawn, terms, encoding, head, net, double, moments, rule = unpack(packed)
    size, count, layers, work, losses = len(drawn.rows), head.choices[0, 1], net.online, net.work[0], 0.0
    for done in range(n_updates):
        draw(ring, mix(mix(key, steps_before + done), 0), terms, drawn)
        loss = 0.0
        for first in range(0, size, BLOCK):
            rows = drawn.rows[first : first + BLOCK]
            n = len(rows)
            _targets(ring, drawn, first, n, encoding, head, net, double)
            encode(ring.records, ring.finals, rows, 0, encoding, slab(layers, work, VALUES, 0, n))
            forward(net.weights, layers, work, n, False)
            outputs, slopes = slab(layers, work, VALUES, LAST, n), slab(layers, work, GRADIENTS, LAST, n)
            for i in range(n):
                at, weight = record(ring.records, rows[i]), drawn.weight[first + i] / size
                chosen = int(load_number(at + head.choices[0, 2], head.choices[0, 3], 0)) - head.choices[0, 4]
                value, share = _value(at, head.mask, outputs[i], count, chosen)
                error = net.errors[first + i] = value - net.errors[first + i]
                held = min(max(error, -1.0), 1.0)
                loss += weight * held * (error - 0.5 * held)  # Huber's
                for option in range(slopes.shape[1]):
                    part = 1.0 if option == count else (option == chosen) - share * legal(at, head.mask, option)
                    slopes[i, option] = weight * held * part
            backward(net.weights, layers, work, n, ACCUMULATE if first else OVERWRITE, net.gradient, False)
        norm = math.sqrt(optimisers.squared_norm(net.gradient, 0, len(net.gradient)))
        if not abs(norm + loss) < np.inf:
            return done, losses
        optimisers.step(net.weights, net.gradient, moments, 0, len(net.gradient), rule, steps_before + done + 1, norm)
        mirror(net.weights, layers)
        prioritise(ring, drawn.rows, net.errors, terms[ALPHA])
        losses += loss
    return n_updates, losses
