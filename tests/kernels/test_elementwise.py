"""A formula gives an element the same bits in an array of any size, though large arrays get wider vectors."""

import numpy as np
import pytest

from rollick.kernels.elementwise import FORMULA_NUMBERS
from rollick.kernels.program import call

SIZE = 256 + 8 + 3  # whole registers, a shorter vector and a tail


def applied(name, inputs, steps):
    size = len(inputs[0])
    fenced = np.full(size + 2, 7, np.float32)
    call("formula", [fenced[1:], *inputs], [FORMULA_NUMBERS[name], size, 0, *steps])
    assert fenced[0] == fenced[-1] == 7
    return fenced[1:-1]


@pytest.mark.parametrize("steps", [(1, 1, 1), (1, 0, 0), (0, 1, 0)])
def test_an_element_has_the_same_bits_alone(steps):
    inputs = np.random.default_rng(0).normal(scale=3, size=(3, SIZE)).astype(np.float32)
    inputs[0, 5:9] = np.nan, np.inf, -np.inf, 0
    for name in FORMULA_NUMBERS:
        alone = [
            applied(name, [values[i * step :][:1] for values, step in zip(inputs, steps, strict=True)], steps)[0]
            for i in range(SIZE)
        ]
        np.testing.assert_array_equal(applied(name, inputs, steps), alone, err_msg=name)
