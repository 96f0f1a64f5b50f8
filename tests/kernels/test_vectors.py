"""What a formula can write with a `Vector`, against NumPy."""

import numba
import numpy as np
import pytest
from numba import types

from rollick.kernels.intrinsics import intrinsic
from rollick.kernels.simd import VECTOR_FLOATS, VectorWriter
from rollick.kernels.vectors import Vector, where

X = np.float32([-np.inf, -2, -0.5, 0, 0.5, 1, np.inf, np.nan])


def evaluated(formula):
    """The result of a formula of one input on X."""

    @intrinsic
    def apply(typing, target, source):
        def generate(context, builder, signature, args):
            target, source = args
            writer = VectorWriter(builder, VECTOR_FLOATS)
            writer.write(formula(Vector(writer, writer.read(source))).value, target)

        return types.void(types.int64, types.int64), generate

    out = np.empty_like(X)
    numba.njit(lambda target, source: apply(target, source))(out.ctypes.data, X.ctypes.data)
    return out


@pytest.mark.parametrize("formula", [lambda x: 3.0 + 2.0 * x, lambda x: 1.0 - abs(x) / 4.0, lambda x: 1.0 / (-x + 4.0)])
def test_a_number_may_stand_on_either_side_of_an_operator(formula):
    np.testing.assert_array_equal(evaluated(formula), formula(X))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda x: x < 0.5, X < 0.5),
        (lambda x: x <= 0.5, X <= 0.5),
        (lambda x: x > 0.5, X > 0.5),
        (lambda x: x >= 0.5, X >= 0.5),
        (lambda x: x.equals(0.5), X == 0.5),
        (lambda x: x.differs_from(0.5), X != 0.5),
        (lambda x: x.is_nan(), np.isnan(X)),
    ],
)
def test_comparisons_treat_nan_as_numpy_does(condition, expected):
    np.testing.assert_array_equal(evaluated(lambda x: where(condition(x), 1.0, 0.0)), expected)


def test_a_formula_that_branches_on_its_elements_is_refused():
    with pytest.raises(TypeError, match="Write where"):
        evaluated(lambda x: x if x > 0.0 else -x)
