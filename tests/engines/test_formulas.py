"""The accuracy of the element-wise functions over wide ranges, against torch in float64."""

import math

import numpy as np
import pytest
import torch
from compiled import Compiled
from torch.nn import functional as F

from rollick.engines.fused import checking


def spread(low, high):
    """Positive numbers, evenly spaced in their logs."""
    return torch.logspace(math.log10(low), math.log10(high), 20_001)


def both_signs(high):
    return torch.cat([spread(1e-30, high), -spread(1e-30, high), torch.linspace(-high, high, 20_001)])


NEAR_ONE = 1 - spread(6e-8, 1)

# The function, its arguments, and the largest relative and absolute errors.
RANGES = {
    "exp": (torch.exp, torch.cat([both_signs(86), torch.linspace(86, 88.7, 999)]), 3e-7, 0),
    "exp_far_below": (torch.exp, -spread(86, 1e38), 3e-7, 2e-38),
    "expm1": (torch.expm1, both_signs(88), 6e-7, 0),
    "log": (torch.log, torch.cat([spread(1e-44, 3e38), NEAR_ONE[:-1], 2 - NEAR_ONE]), 4e-7, 0),
    "log1p": (torch.log1p, torch.cat([spread(1e-37, 3e38), -NEAR_ONE, -spread(1e-37, 0.5)]), 5e-7, 0),
    "tanh": (torch.tanh, both_signs(30), 6e-7, 0),
    "sigmoid": (torch.sigmoid, both_signs(86), 4e-7, 0),
    "erf": (torch.erf, both_signs(12), 1e-6, 0),
    "erfc": (torch.erfc, both_signs(9), 6e-6, 0),
    "erfinv": (torch.erfinv, torch.cat([NEAR_ONE, -NEAR_ONE, spread(1e-15, 0.9)]), 2e-6, 0),
    "elu": (F.elu, both_signs(100), 6e-7, 0),
    "softplus": (F.softplus, both_signs(80), 1e-6, 0),
    "logsigmoid": (F.logsigmoid, both_signs(80), 1e-6, 0),
    "silu": (F.silu, both_signs(80), 1e-6, 0),
    "mish": (F.mish, both_signs(80), 2e-6, 0),
    "gelu": (F.gelu, both_signs(1e4), 1e-6, 1e-6),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), both_signs(1e4), 1e-6, 2e-7),
    "sinh": (torch.sinh, both_signs(88), 1e-6, 0),
    "cosh": (torch.cosh, both_signs(88), 1e-6, 0),
    "asinh": (torch.asinh, both_signs(1e38), 1e-6, 0),
    "acosh": (torch.acosh, 1 + spread(1e-7, 1e38), 1e-6, 0),
    "atanh": (torch.atanh, torch.cat([NEAR_ONE, -spread(1e-30, 0.9)]), 1e-6, 0),
    "sin": (torch.sin, both_signs(1e6), 2e-7, 0),
    "lgamma": (torch.lgamma, spread(1e-20, 1e20), 2e-7, 1e-12),
    "digamma": (torch.digamma, torch.cat([spread(1e-20, 1e20), -spread(1e-3, 0.999) - 3]), 2e-7, 1e-9),
    "trigamma": (lambda x: x.polygamma(1), torch.cat([spread(1e-15, 1e20), -spread(1e-3, 0.999) - 3]), 2e-7, 0),
}


@pytest.mark.parametrize("name", RANGES)
def test_accuracy(name):
    function, x, relative, absolute = RANGES[name]
    [found] = Compiled(lambda: function(x)).run()
    np.testing.assert_allclose(found, function(x.double()), rtol=relative, atol=absolute)


def test_bounded_functions_stay_within_their_limits():
    x = both_signs(40)
    tanh, erf, sigmoid = Compiled(lambda: (x.tanh(), x.erf(), x.sigmoid())).run()
    assert max(abs(tanh).max(), abs(erf).max(), sigmoid.max()) <= 1
    assert sigmoid.min() >= 0


def test_box_muller():
    first = np.geomspace(1e-30, 1, 301, dtype=np.float32)
    second = np.linspace(1e-7, 1, 401, dtype=np.float32)
    compiled = Compiled(lambda: ())
    graph = compiled.graph
    normal = checking.keep(graph.outside(first).unsqueeze(1).apply("box_muller", graph.outside(second)))
    linked = compiled.link()
    compiled.run(linked)
    expected = np.sqrt(-2 * np.log(first.astype(float)))[:, None] * np.cos(2 * np.pi * second.astype(float))
    np.testing.assert_allclose(checking.read(linked, normal), expected, atol=5e-6)
