"""The operation that takes an optimiser's step. The optimisers of `torch.optim` are its definition."""

import math

import numpy as np

from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import Address, array_at, floats, load
from rollick.spaces.tree import Array

ADAM, RADAM, RMSPROP, SGD = range(4)

# The slots of an optimiser's `rule`, which is float64 `[RULE_SIZE]`.
KIND = 0  # ADAM, RADAM, RMSPROP or SGD
RATE = 1  # the learning rate
BETA1 = 2  # for RMSprop and SGD, the momentum
BETA2 = 3  # for RMSprop, alpha
EPSILON = 4
DECAY = 5  # weight decay that is added to the gradient
SHRINK = 6  # weight decay that is decoupled from the gradient, as in AdamW
DAMPENING = 7  # of SGD's momentum
NESTEROV = 8  # 1 for SGD with Nesterov momentum
RULE_SIZE = 9

_ZERO = np.float32(0)
_ONE = np.float32(1)
_TINY = np.float32(1e-30)


@kernel
def _flushed(moment: np.float32) -> np.float32:
    """A moment, or zero if it is tiny. Those of a dead unit would decay into subnormal numbers, which are slow."""
    return _ZERO if abs(moment) < _TINY else moment


@kernel
def _adam_terms(rule: Array, count: int) -> tuple[float, float, float]:
    """The `rate`, `root_scale` and `epsilon` of step number `count`, from 1, of Adam or RAdam.

    The step is `rate * first_moment / (sqrt(second_moment) * root_scale + epsilon)`.
    """
    beta2 = rule[BETA2]
    beta2_power = math.pow(rule[BETA2], count)
    rate = rule[RATE] / (1 - math.pow(rule[BETA1], count))
    root_scale = 1 / math.sqrt(1 - beta2_power)
    if rule[KIND] == ADAM:
        return rate, root_scale, rule[EPSILON]
    # The rectification of Liu et al. (2020).
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * count * beta2_power / (1 - beta2_power)
    if rho <= 5:  # too few steps for the second moment to be used
        return rate, 0.0, 1.0
    rectifier = math.sqrt((rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho))
    return rate * rectifier / root_scale, 1.0, rule[EPSILON]


@operation
def descend(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Take the next step of `torch.optim.Adam`, `AdamW`, `RAdam`, `RMSprop` or `SGD`, on a gradient times a scale.

    Operands: the weights, the first and the second moments, which all change, and the gradient, each `[size]`; the
    scale, one float32; the `rule`; and the number of earlier steps, one int64. For RMSprop and SGD, the first moments
    are the momentum buffer.
    Numbers: `size`.
    """
    weights_at, first_at, second_at, gradient_at, scale_at, rule_at, count_at = operands(instruction, row, 7)
    (size,) = numbers(instruction, 1)
    weights = floats(weights_at, size)
    gradient = floats(gradient_at, size)
    initial_moments = floats(first_at, size)
    second_moments = floats(second_at, size)
    rule = array_at(rule_at, np.float64, (RULE_SIZE,))
    count = load(count_at, np.int64) + 1
    scale = load(scale_at, np.float32)

    decay = np.float32(rule[DECAY])
    shrink = np.float32(1 - rule[RATE] * rule[SHRINK])
    beta1 = np.float32(rule[BETA1])
    beta2 = np.float32(rule[BETA2])
    second_gain = np.float32(1 - rule[BETA2])
    rate = np.float32(rule[RATE])
    epsilon = np.float32(rule[EPSILON])

    if rule[KIND] == SGD:
        first_gain = np.float32(1 - rule[DAMPENING] if count > 1 and beta1 else 1)
        if rule[NESTEROV]:
            gradient_share = _ONE
            momentum_share = beta1
        else:
            gradient_share = _ZERO
            momentum_share = _ONE
        for i in range(size):
            g = gradient[i] * scale + decay * weights[i]
            m = _flushed(beta1 * initial_moments[i] + first_gain * g)
            initial_moments[i] = m
            weights[i] -= rate * (gradient_share * g + momentum_share * m)
    elif rule[KIND] == RMSPROP:
        for i in range(size):
            g = gradient[i] * scale + decay * weights[i]
            v = _flushed(beta2 * second_moments[i] + second_gain * g * g)
            second_moments[i] = v
            m = _flushed(beta1 * initial_moments[i] + g / (np.sqrt(v) + epsilon))
            initial_moments[i] = m
            weights[i] -= rate * m
    else:
        adam_rate, adam_root_scale, adam_epsilon = _adam_terms(rule, count)
        first_gain = np.float32(1 - rule[BETA1])
        rate = np.float32(adam_rate)
        root_scale = np.float32(adam_root_scale)
        epsilon = np.float32(adam_epsilon)
        for i in range(size):
            g = gradient[i] * scale + decay * weights[i]
            m = _flushed(beta1 * initial_moments[i] + first_gain * g)
            initial_moments[i] = m
            v = _flushed(beta2 * second_moments[i] + second_gain * g * g)
            second_moments[i] = v
            weights[i] = shrink * weights[i] - rate * m / (np.sqrt(v) * root_scale + epsilon)
    return DONE
