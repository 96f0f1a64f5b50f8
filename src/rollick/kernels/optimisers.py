"""Gradient clipping and optimiser steps over a span of the flat parameters."""

import math

import numpy as np

from rollick.kernels.jit import kernel, reduction
from rollick.kernels.memory import vector
from rollick.spaces.tree import Array

ADAM, RMSPROP = range(2)
# An optimiser's `rule` is a float64 array of these.
KIND, RATE, BETA1, BETA2, EPSILON, DECAY, MAX_NORM = range(7)

_ZERO, _TINY = np.float32(0), np.float32(1e-30)


@reduction
def squared_norm(gradient: Array, first: int, last: int) -> float:
    span = vector(gradient, first, last - first)
    total = _ZERO
    for i in range(len(span)):
        total += span[i] * span[i]
    return float(total)


@kernel
def step(
    weights: Array, gradient: Array, moments: Array, first: int, last: int, rule: Array, count: int, norm: float
) -> None:
    """Step number `count`, from 1, of `torch.optim.Adam` or `RMSprop`, after `clip_grad_norm_`.

    `moments` is `[2, size]`, and `norm` is that of the whole gradient.
    """
    size = last - first
    w, g = vector(weights, first, size), vector(gradient, first, size)
    mean, square = vector(moments, first, size), vector(moments, moments.shape[1] + first, size)
    beta1, beta2, rate, unbias = 0.0, rule[BETA2], rule[RATE], 1.0
    if rule[KIND] == ADAM:
        beta1 = rule[BETA1]
        rate /= 1 - math.pow(beta1, count)
        unbias = 1 / math.sqrt(1 - math.pow(beta2, count))
    scale = np.float32(min(1.0, rule[MAX_NORM] / (norm + 1e-6)))
    keep1, take1, keep2, take2 = np.float32(beta1), np.float32(1 - beta1), np.float32(beta2), np.float32(1 - beta2)
    stride, root, eps, decay = np.float32(rate), np.float32(unbias), np.float32(rule[EPSILON]), np.float32(rule[DECAY])
    for i in range(size):
        slope = g[i] * scale + decay * w[i]
        m = keep1 * mean[i] + take1 * slope
        v = keep2 * square[i] + take2 * slope * slope
        # The moments of a dead unit would decay into subnormal numbers, which are many times slower.
        mean[i] = _ZERO if abs(m) < _TINY else m
        square[i] = _ZERO if v < _TINY else v
        w[i] -= stride * m / (np.sqrt(v) * root + eps)


@kernel
def polyak(weights: Array, source: int, target: int, size: int, tau: float) -> None:
    """Move a span of the weights, and of their mirror, the share `tau` of the way to another."""
    keep, take = np.float32(1 - tau), np.float32(tau)
    for base in (0, weights.shape[1]):
        online, lagging = vector(weights, base + source, size), vector(weights, base + target, size)
        for i in range(size):
            lagging[i] = keep * lagging[i] + take * online[i]
