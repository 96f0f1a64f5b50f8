"""From a network's outputs to the action in a record. `networks.distributions` is the torch definition.

An action consists of *choices*, each of which picks one of its *options*, and of *reals*, the numbers of its Boxes. A
head's outputs are the logits of every option of every choice, then the mean of every real. Options are numbered through
all choices, and a mask has one byte for each.
"""

import math
from typing import NamedTuple

import numpy as np

from rollick.kernels.jit import kernel
from rollick.kernels.noise import normal, uniform
from rollick.kernels.pointers import F64, Address, load, load_number, store_number
from rollick.spaces.tree import Array

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
ABSENT = -1
"""In place of a byte offset or an option: there is none."""

# The columns of `HeadLayout.choices`.
FIRST_OPTION = 0
N_OPTIONS = 1
CHOICE_OFFSET = 2  # in a record, in bytes
CHOICE_TYPE = 3  # the type code that it is stored in
FIRST_VALUE = 4  # what is stored for its first option
CHOICE_COLUMNS = 5

# The columns of `HeadLayout.reals`: byte offsets in a record, and type codes.
REAL_OFFSET = 0
REAL_TYPE = 1
DRAW_OFFSET = 2  # of the Gaussian draw behind the real, before squashing and rounding
DRAW_TYPE = 3
REAL_COLUMNS = 4

# The rows of `HeadLayout.limits`.
LOW, HIGH = range(2)

# The rows of `HeadLayout.action_noise`. The last three belong to an Ornstein-Uhlenbeck process.
NOISE_MEAN, NOISE_STD, NOISE_START, NOISE_THETA, NOISE_DT = range(5)
NOISE_ROWS = 5


class HeadLayout(NamedTuple):
    """Where the parts of an action lie among a network's outputs and in a record.

    Attributes:
        choices: int64 `[choices, CHOICE_COLUMNS]`.
        reals: int64 `[reals, REAL_COLUMNS]`.
        limits: float64 `[2, reals]`: the limits of each real.
        action_noise: float64 `[NOISE_ROWS, reals]`, or `[NOISE_ROWS, 0]` if no noise is added to actions.
        mask: The byte offset of the mask in a record, or ABSENT.
        log_prob: The byte offset of the action's float32 log-probability, or ABSENT.
        value: The byte offset of the float32 value, or ABSENT.
        noise: The byte offset of the float32 `[reals]` state of an Ornstein-Uhlenbeck process, or ABSENT.
        squashed: Whether a draw goes through tanh, and from [-1, 1] to the limits.
    """

    choices: Array
    reals: Array
    limits: Array
    action_noise: Array
    mask: int
    log_prob: int
    value: int
    noise: int
    squashed: bool


@kernel
def _is_legal(at: Address, mask_offset: int, option: int) -> bool:
    return mask_offset == ABSENT or bool(load(at + mask_offset + option, np.uint8))


@kernel
def _best_option(at: Address, mask_offset: int, scores: Array, first: int, count: int) -> int:
    """The legal option with the highest score among the `count` from `first`, or ABSENT if none is legal."""
    best = ABSENT
    for option in range(first, first + count):
        if _is_legal(at, mask_offset, option) and (best == ABSENT or scores[option] > scores[best]):
            best = option
    return best


@kernel
def _log_partition(at: Address, mask_offset: int, logits: Array, first: int, count: int) -> float:
    """The log of the sum of `exp(logit)` over the legal options among the `count` from `first`."""
    top = float(logits[_best_option(at, mask_offset, logits, first, count)])
    total = 0.0
    for option in range(first, first + count):
        if _is_legal(at, mask_offset, option):
            total += math.exp(logits[option] - top)
    return top + math.log(total)


@kernel
def draw_choices(at: Address, head: HeadLayout, logits: Array, key: int, greedy: bool) -> float:
    """Draw each choice from `logits` `[options]`, store it in the record at `at`, and return their log-probability."""
    choices = head.choices
    log_prob = 0.0
    for choice in range(len(choices)):
        first = choices[choice, FIRST_OPTION]
        count = choices[choice, N_OPTIONS]
        log_partition = _log_partition(at, head.mask, logits, first, count)
        # The best option also takes what rounding leaves over, so that an illegal one is never reached.
        chosen = _best_option(at, head.mask, logits, first, count)
        if not greedy:
            mass_left = uniform(key, choice)
            for option in range(first, first + count):
                if _is_legal(at, head.mask, option):
                    mass_left -= math.exp(logits[option] - log_partition)
                    if mass_left < 0:
                        chosen = option
                        break
        value = chosen - first + choices[choice, FIRST_VALUE]
        store_number(at + choices[choice, CHOICE_OFFSET], choices[choice, CHOICE_TYPE], float(value))
        log_prob += logits[chosen] - log_partition
    return log_prob


@kernel
def store_real(at: Address, head: HeadLayout, j: int, action: float) -> None:
    """Store real number `j` of the action in the record at `at`. For an integer Box, it is rounded and clipped."""
    if head.reals[j, REAL_TYPE] > F64:  # an integer type
        action = min(max(np.rint(action), head.limits[LOW, j]), head.limits[HIGH, j])
    store_number(at + head.reals[j, REAL_OFFSET], head.reals[j, REAL_TYPE], action)


@kernel
def from_unit(head: HeadLayout, j: int, unit: float) -> float:
    """Map a number from [-1, 1] to the limits of real number `j`."""
    low = head.limits[LOW, j]
    high = head.limits[HIGH, j]
    return float(low + 0.5 * (unit + 1) * (high - low))


@kernel
def stored_unit(at: Address, head: HeadLayout, j: int) -> float:
    """Real number `j` of the action in the record at `at`, clipped to its limits and mapped from those to [-1, 1]."""
    low = head.limits[LOW, j]
    high = head.limits[HIGH, j]
    stored = load_number(at + head.reals[j, REAL_OFFSET], head.reals[j, REAL_TYPE], index=0)
    action = min(max(stored, low), high)
    if high > low:
        return float(2 * (action - low) / (high - low) - 1)
    return 0.0


@kernel
def draw_reals(
    at: Address, head: HeadLayout, mean: Array, log_std: Array, noise: Array, key: int, greedy: bool
) -> float:
    """Draw each real from a Gaussian, store it in the record at `at`, and return their log-density.

    `mean` and `log_std` are `[reals]`. `noise` `[reals]` is what to add to the means; if it is empty, that is drawn
    here.
    """
    log_prob = 0.0
    for j in range(len(head.reals)):
        std = math.exp(log_std[j])
        if greedy:
            deviation = 0.0
        elif len(noise):
            deviation = noise[j]
        else:
            deviation = std * normal(key, len(head.choices) + j)  # the choices have used the key's first slots
        # The density is that of the float32 that is stored. In a kernel, float() alone leaves a float32 as it is.
        draw = float(np.float64(np.float32(mean[j] + deviation)))
        log_prob -= 0.5 * ((draw - mean[j]) / std) ** 2 + log_std[j] + HALF_LOG_TAU
        store_number(at + head.reals[j, DRAW_OFFSET], head.reals[j, DRAW_TYPE], draw)
        action = draw
        if head.squashed:
            unit = math.tanh(draw)
            log_prob -= math.log(1 - unit * unit + 1e-6)
            action = from_unit(head, j, unit)
        store_real(at, head, j, action)
    return log_prob


@kernel
def choose_by_value(at: Address, head: HeadLayout, values: Array, key: int, epsilon: float) -> float:
    """Store the legal option with the highest of `values` `[options]`, or with probability `epsilon` any legal one.

    The action must be a single choice. Returns the sum of the values, which isn't finite if one of them isn't.
    """
    choice = 0
    count = head.choices[choice, N_OPTIONS]
    n_legal = 0
    total = 0.0
    for option in range(count):
        n_legal += int(_is_legal(at, head.mask, option))
        total += values[option]
    chosen = _best_option(at, head.mask, values, first=0, count=count)
    if uniform(key, 0) < epsilon:
        to_skip = int(uniform(key, 1) * n_legal)
        for option in range(count):
            if _is_legal(at, head.mask, option):
                if to_skip == 0:
                    chosen = option
                to_skip -= 1
    value = chosen + head.choices[choice, FIRST_VALUE]
    store_number(at + head.choices[choice, CHOICE_OFFSET], head.choices[choice, CHOICE_TYPE], float(value))
    return total
