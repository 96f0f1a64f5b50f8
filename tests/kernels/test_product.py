import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from rollick.kernels import product

SIZE = st.one_of(st.integers(1, 20), st.sampled_from([31, 63, 64, 65, 127, 128, 129, 300]))


def operands(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def result(function, shape, *before, after=(), start=np.nan):
    """What a kernel writes, between two rows that it must leave alone."""
    fenced = np.full((shape[0] + 2, *shape[1:]), 7, np.float32)
    fenced[1:-1] = start
    function(*before, fenced[1:-1], *after)
    assert (fenced[[0, -1]] == 7).all()
    return fenced[1:-1]


@given(SIZE, SIZE, SIZE)
@example(65, 300, 129)  # panels, with a remainder in each direction
@example(300, 65, 300)
def test_the_products_are_numpys(m, k, n):
    a, b, bias, c, start = operands((m, k), (k, n), n, (m, n), (k, n))
    exact = a.astype(float)
    for found, expected in [
        (result(product.multiply, (m, n), a, b), exact @ b),
        (result(product.affine, (m, n), a, b, bias, after=[False]), exact @ b + bias),
        (result(product.slim_affine, (m, n), a, b.T.copy(), bias, after=[False]), exact @ b + bias),
        (result(product.multiply_transposed, (k, n), a, c, False), exact.T @ c),
        (result(product.multiply_transposed, (k, n), a, c, True, start=start), exact.T @ c + start),
        (result(product.sum_rows, (k,), a, False), exact.sum(0)),
        (result(product.transpose, (k, m), a), exact.T),
    ]:
        np.testing.assert_allclose(found, expected, atol=2e-4)


@given(SIZE, SIZE, SIZE)
@example(65, 300, 129)
def test_a_row_has_the_same_bits_in_any_batch_and_with_half_registers(m, k, n):
    a, b, bias = operands((m, k), (k, n), n)
    turned = b.T.copy()

    def halves(a, b, bias, out):  # called directly, since only some processors act in this way
        product._product(True, a.ctypes.data, k, 1, b.ctypes.data, bias.ctypes.data, 0, out.ctypes.data, m, n, k)

    for function, weights, halved in [
        (product.affine, b, result(halves, (m, n), a, b, bias)),
        (product.slim_affine, turned, result(product._dots, (m, n), True, a, turned, bias)),
    ]:
        whole = result(function, (m, n), a, weights, bias, after=[False])
        alone = [result(function, (1, n), row[None], weights, bias, after=[True])[0] for row in a]
        np.testing.assert_array_equal(alone, whole)
        np.testing.assert_array_equal(halved, whole)
