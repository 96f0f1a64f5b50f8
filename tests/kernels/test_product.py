"""The matrix product and the transpose, against NumPy in float64."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from rollick.kernels import product
from rollick.kernels.program import call

SIZE = st.one_of(st.integers(1, 20), st.sampled_from([31, 33, 50, 63, 64, 65, 127, 128, 129, 300]))


def operands(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def result(name, shape, inputs, numbers):
    """What an operation writes, between two rows that it must leave alone."""
    fenced = np.full((shape[0] + 2, *shape[1:]), 7, np.float32)
    fenced[1:-1] = np.nan
    call(name, [fenced[1:-1], *inputs], numbers)
    assert (fenced[[0, -1]] == 7).all()
    return fenced[1:-1]


def strides(array):
    return [stride // 4 for stride in array.strides]


def multiply(a, b, start=None):
    """`start + a @ b`. Either factor may be a transposed view, and `start` is one row or has them all."""
    m, k = a.shape
    n = b.shape[1]
    start_row = product.FROM_ZERO if start is None else strides(np.broadcast_to(start, (m, n)))[0]
    count = 1
    to_next = 0  # the stride to the next matrix of a stack
    numbers = [count, m, n, k, to_next, n, to_next, *strides(a), to_next, *strides(b), start_row]
    return result("multiply", (m, n), [a, b, a if start is None else start], numbers)


def dots(a, b, bias):
    """`a @ b.T + bias`, with a bias for each column or one for all."""
    m, k = a.shape
    n = len(b)
    row_strides = [n, k, k]  # of the result, `a` and `b`
    bias_step = int(len(bias) > 1)
    return result("dots", (m, n), [a, b, bias], [m, n, k, *row_strides, bias_step])


def transposed_view(array):
    """The same numbers, stored column by column."""
    return array.T.copy().T


@given(SIZE, SIZE, SIZE)
@example(65, 300, 129)  # panels, with a remainder in each direction
@example(300, 65, 300)
@example(300, 150, 1050)  # blocks, likewise
@example(150, 300, 1050)
def test_the_products_are_numpys(m, k, n):
    a, b, bias, c, start = operands((m, k), (k, n), n, (m, n), (k, n))
    exact = a.astype(float)
    for found, expected in [
        (multiply(a, b), exact @ b),
        (multiply(a, b, bias), exact @ b + bias),
        (multiply(a, transposed_view(b), bias), exact @ b + bias),
        (dots(a, b.T.copy(), bias), exact @ b + bias),
        (dots(a, b.T.copy(), bias[:1]), exact @ b + bias[0]),
        (multiply(a.T, c), exact.T @ c),
        (multiply(a.T, c, start), exact.T @ c + start),
        (multiply(a.T, transposed_view(c), start), exact.T @ c + start),
    ]:
        np.testing.assert_allclose(found, expected, atol=2e-4)


@given(st.integers(1, 3), SIZE, SIZE, SIZE)
def test_a_stack_of_products_is_numpys(count, m, k, n):
    a, b = operands((count, m, k), (count, k, n))
    numbers = [count, m, n, k, m * n, n, *strides(a), *strides(b), product.FROM_ZERO]
    np.testing.assert_allclose(result("multiply", (count, m, n), [a, b, a], numbers), a.astype(float) @ b, atol=2e-4)


@given(SIZE, SIZE)
def test_the_transpose_is_numpys(m, n):
    [a] = operands((m, n))
    fenced = np.full((n + 2, m + 1), 7, np.float32)
    expected = fenced.copy()
    expected[1:-1, :m] = a.T
    product.transpose(source=a.ctypes.data, source_row=n, target=fenced[1].ctypes.data, target_row=m + 1, m=m, n=n)
    np.testing.assert_array_equal(fenced, expected)


@given(SIZE, SIZE, SIZE)
@example(65, 300, 129)
@example(64, 4, 64)
@example(34, 23, 17)
@example(270, 130, 1030)
def test_a_row_has_the_same_bits_in_any_batch(m, k, n):
    a, b, bias = operands((m, k), (k, n), n)
    for function, weights in [(multiply, b), (multiply, transposed_view(b)), (dots, b.T.copy())]:
        alone = [function(row[None], weights, bias)[0] for row in a]
        np.testing.assert_array_equal(alone, function(a, weights, bias))
