"""Stacks of dense layers. The torch definition is `nn.Sequential` of `nn.Linear`, `nn.Tanh` and `nn.ReLU`.

`weights` is `[2, size]`: the parameters as torch holds them, and a mirror with each matrix transposed.
`layers` has a row per layer: inputs, outputs, first weight, first bias, activation.
`work` is `[2, layers + 1, floats]`: the values that enter each layer (and leave the last), and their gradients.
"""

from typing import Any

import numpy as np

from rollick.kernels.jit import inlined, kernel
from rollick.kernels.memory import address_of, aligned, matrix, move, vector
from rollick.kernels.product import SLIM, affine, multiply, multiply_transposed, slim_affine, sum_rows, transpose
from rollick.kernels.simd import choose, multiply_add
from rollick.spaces.tree import Array

LINEAR, TANH, RELU = range(3)
VALUES, GRADIENTS = range(2)
LAST = -1
BLOCK = 128
"""Rows that pass through the layers at a time, few enough for their values to stay in the cache."""

_ZERO, _ONE, _SATURATED = np.float32(0), np.float32(1), np.float32(9)


def workspace(*towers: Array, copies: int, rows: int = BLOCK) -> Array:
    """`[copies, ...]` of `work`, each large enough for that many rows in any of the `towers`."""
    widest = max(int(layers[:, :2].max()) for layers in towers)
    # The odd cache line keeps the slabs from competing for the same cache sets.
    return aligned(copies, 2, max(map(len, towers)) + 1, (max(rows, 2 * SLIM) * widest + 95) // 16 * 16)


@kernel
def _place(layers: Array, work: Array, side: int, index: int) -> tuple[int, int]:
    index = len(layers) if index == LAST else index
    width = layers[index, 0] if index < len(layers) else layers[index - 1, 1]
    return (side * work.shape[1] + index) * work.shape[2], width


@inlined
def slab(layers: Array, work: Array, side: int, index: int, n: int) -> Any:
    """The `[n, width]` VALUES or GRADIENTS that enter layer `index`, or leave the LAST."""
    first, width = _place(layers, work, side, index)
    return matrix(work, first, n, width)


@kernel
def tanh(x: Any) -> Any:
    """A rational minimax fit on [-9, 9], within 4e-7 in float32. It vectorises, and libm's does not."""
    x = _SATURATED if x > _SATURATED else -_SATURATED if x < -_SATURATED else x
    z = x * x
    p = multiply_add(multiply_add(multiply_add(1.3419824e-8, z, 2.0661264e-5), z, 3.4989961e-3), z, 0.1338398)
    q = multiply_add(multiply_add(multiply_add(7.8047304e-7, z, 3.2910384e-4), z, 2.5890207e-2), z, 0.46717301)
    return x * multiply_add(p, z, 1.0) / multiply_add(q, z, 1.0)


@kernel
def mirror(weights: Array, layers: Array) -> None:
    """Bring the transposed copies up to date."""
    for index in range(len(layers)):
        n_in, n_out, first = layers[index, 0], layers[index, 1], layers[index, 2]
        transpose(matrix(weights, first, n_out, n_in), matrix(weights, weights.shape[1] + first, n_in, n_out))


@kernel
def forward(weights: Array, layers: Array, work: Array, n: int, acting: bool) -> None:
    """Pass the `n` rows in the first slab through the layers."""
    for index in range(len(layers)):
        n_in, n_out, first = layers[index, 0], layers[index, 1], layers[index, 2]
        x, out = slab(layers, work, VALUES, index, n), slab(layers, work, VALUES, index + 1, n)
        bias = vector(weights, layers[index, 3], n_out)
        if n_out <= SLIM:
            slim_affine(x, matrix(weights, first, n_out, n_in), bias, out, acting)
        else:
            affine(x, matrix(weights, weights.shape[1] + first, n_in, n_out), bias, out, acting)
        y = vector(out, 0, n * n_out)
        if layers[index, 4] == TANH:
            for i in range(len(y)):
                y[i] = tanh(y[i])
        elif layers[index, 4] == RELU:
            for i in range(len(y)):
                y[i] = _ZERO if y[i] < _ZERO else y[i]


@kernel
def move_row(layers: Array, work: Array, source: int, target: int) -> None:
    """After `forward`, put what one row had in the hidden layers in the place of another."""
    for index in range(1, len(layers) if source != target else 1):
        values = slab(layers, work, VALUES, index, max(source, target) + 1)
        move(address_of(values[target]), address_of(values[source]), 4 * values.shape[1])


# What `backward` does with the parameters' gradients.
OVERWRITE, ACCUMULATE, SKIP = range(3)


@kernel
def learn(x: Array, delta: Array, layer: Array, mode: int, gradient: Array, spare: Array) -> None:
    """A layer's part of the `gradient`, from its inputs `x` and its outputs' gradient. `spare` holds 2 SLIM rows."""
    n_in, n_out = layer[0], layer[1]
    by_weight = matrix(gradient, layer[2], n_out, n_in)
    if n_in <= 2 * SLIM:  # it is the transpose that fills the registers
        turned = matrix(spare, 0, n_in, n_out)
        multiply_transposed(x, delta, False, turned)
        for j in range(n_in):
            for i in range(n_out):
                by_weight[i, j] = turned[j, i] + (by_weight[i, j] if mode == ACCUMULATE else _ZERO)
    else:
        multiply_transposed(delta, x, mode == ACCUMULATE, by_weight)
    sum_rows(delta, mode == ACCUMULATE, vector(gradient, layer[3], n_out))


@kernel
def backward(weights: Array, layers: Array, work: Array, n: int, mode: int, gradient: Array, to_input: bool) -> None:
    """After `forward`, carry the last GRADIENTS slab back, if need be `to_input`. `gradient` is laid out like the
    parameters."""
    for index in range(len(layers) - 1, -1, -1):
        n_in, n_out, first = layers[index, 0], layers[index, 1], layers[index, 2]
        delta, by_input = slab(layers, work, GRADIENTS, index + 1, n), slab(layers, work, GRADIENTS, index, n)
        d, y = vector(delta, 0, n * n_out), vector(slab(layers, work, VALUES, index + 1, n), 0, n * n_out)
        if layers[index, 4] == TANH:
            for i in range(len(d)):
                d[i] *= _ONE - y[i] * y[i]
        elif layers[index, 4] == RELU:
            for i in range(len(d)):
                d[i] = choose(y[i] > _ZERO, d[i], _ZERO)
        if mode != SKIP:
            learn(slab(layers, work, VALUES, index, n), delta, layers[index], mode, gradient, by_input)
        if index > 0 or to_input:
            multiply(delta, matrix(weights, first, n_out, n_in), by_input)
