"""From a network's outputs to actions. `networks.distributions` is the torch definition.

A head's outputs are the logits of every option of every choice, then the mean of every real number.
"""

import math
from typing import NamedTuple

import numpy as np

from rollick.kernels.jit import kernel
from rollick.kernels.noise import normal, uniform
from rollick.kernels.pointers import F64, load, load_number, store_number
from rollick.spaces.tree import Array

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
ABSENT = -1


class HeadLayout(NamedTuple):
    """Where the parts of an action lie among the outputs and in a record."""

    choices: Array  # [choices, 5]: first option, options, byte offset, type code, first value
    reals: Array  # [reals, 4]: byte offset and type code of the action, then of the Gaussian draw behind it
    bounds: Array  # [2, reals]: low, high
    action_noise: Array  # [5, reals or 0]: mean, deviation, and an Ornstein-Uhlenbeck process's start, theta and dt
    mask: int  # byte offsets, or ABSENT
    log_prob: int
    value: int
    noise: int
    squashed: bool


@kernel
def legal(at: int, mask: int, option: int) -> bool:
    return mask == ABSENT or bool(load(at + mask + option, np.uint8))


@kernel
def best_option(at: int, mask: int, scores: Array, first: int, count: int) -> int:
    """The legal option with the highest score, or ABSENT if none is legal."""
    best = ABSENT
    for option in range(first, first + count):
        if legal(at, mask, option) and (best == ABSENT or scores[option] > scores[best]):
            best = option
    return best


@kernel
def log_partition(at: int, mask: int, logits: Array, first: int, count: int) -> float:
    """The log of the sum of `exp(logit)` over the legal options."""
    top = float(logits[best_option(at, mask, logits, first, count)])
    total = 0.0
    for option in range(first, first + count):
        if legal(at, mask, option):
            total += math.exp(logits[option] - top)
    return top + math.log(total)


@kernel
def draw_choices(at: int, head: HeadLayout, logits: Array, key: int, greedy: bool) -> float:
    """Store the action's choices in the record at `at`, and return their log-probability."""
    choices, log_prob = head.choices, 0.0
    for c in range(len(choices)):
        first, count = choices[c, 0], choices[c, 1]
        partition = log_partition(at, head.mask, logits, first, count)
        # The best option also takes what rounding leaves over, so that an illegal one is never reached.
        chosen = best_option(at, head.mask, logits, first, count)
        if not greedy:
            left = uniform(key, c)
            for option in range(first, first + count):
                if legal(at, head.mask, option):
                    left -= math.exp(logits[option] - partition)
                    if left < 0:
                        chosen = option
                        break
        store_number(at + choices[c, 2], choices[c, 3], float(chosen - first + choices[c, 4]))
        log_prob += logits[chosen] - partition
    return log_prob


@kernel
def store_real(at: int, head: HeadLayout, j: int, action: float) -> None:
    if head.reals[j, 1] > F64:  # an integer Box
        action = min(max(np.rint(action), head.bounds[0, j]), head.bounds[1, j])
    store_number(at + head.reals[j, 0], head.reals[j, 1], action)


@kernel
def from_unit(head: HeadLayout, j: int, unit: float) -> float:
    """Map [-1, 1] to the bounds of real number `j`."""
    return float(head.bounds[0, j] + 0.5 * (unit + 1) * (head.bounds[1, j] - head.bounds[0, j]))


@kernel
def stored_unit(at: int, head: HeadLayout, j: int) -> float:
    """Real number `j` of the stored action, as the environment got it, mapped from its bounds to [-1, 1]."""
    low, high = head.bounds[0, j], head.bounds[1, j]
    action = min(max(load_number(at + head.reals[j, 0], head.reals[j, 1], 0), low), high)
    return float(2 * (action - low) / (high - low) - 1) if high > low else 0.0


@kernel
def draw_reals(at: int, head: HeadLayout, mean: Array, log_std: Array, noise: Array, key: int, greedy: bool) -> float:
    """Store the action's real numbers, and return their log-density. An empty `noise` is drawn here."""
    log_prob = 0.0
    for j in range(len(head.reals)):
        std = math.exp(log_std[j])
        offset = 0.0 if greedy else noise[j] if len(noise) else std * normal(key, len(head.choices) + j)
        draw = float(np.float64(np.float32(mean[j] + offset)))  # in a kernel, float() alone leaves a float32 as it is
        log_prob -= 0.5 * ((draw - mean[j]) / std) ** 2 + log_std[j] + HALF_LOG_TAU
        store_number(at + head.reals[j, 2], head.reals[j, 3], draw)
        if head.squashed:
            unit = math.tanh(draw)
            log_prob -= math.log(1 - unit * unit + 1e-6)
            draw = from_unit(head, j, unit)
        store_real(at, head, j, draw)
    return log_prob


@kernel
def choose_by_value(at: int, head: HeadLayout, values: Array, key: int, epsilon: float) -> float:
    """Store the best legal option, or with probability `epsilon` any legal one. Returns the sum of the values."""
    count, options, total = head.choices[0, 1], 0, 0.0
    for option in range(count):
        options += legal(at, head.mask, option)
        total += values[option]
    chosen = best_option(at, head.mask, values, 0, count)
    if uniform(key, 0) < epsilon:
        left = int(uniform(key, 1) * options)
        for option in range(count):
            if legal(at, head.mask, option):
                chosen = option if left == 0 else chosen
                left -= 1
    store_number(at + head.choices[0, 2], head.choices[0, 3], float(chosen + head.choices[0, 4]))
    return total
