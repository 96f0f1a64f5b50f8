"""Matrix products, triangular systems and the Cholesky factor."""

from collections.abc import Sequence

import numpy as np

from rollick.engines.fused.arrays import concatenate, matmul, total
from rollick.engines.fused.graph import UntraceableError, Value
from rollick.engines.fused.rules.registry import simple_rules


def _add_product(start: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    """`beta * start + alpha * (a @ b)`. With a `beta` of 0, not even a NaN in `start` counts."""
    if a.ndim == 2 and start.ndim == 1 and beta == alpha == 1:
        return matmul(a, b, start)
    product = matmul(a, b) * alpha
    return product + start * beta if beta else product


def _add_product_with_vector(start: Value, a: Value, vector: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _add_product(start.unsqueeze(-1), a, vector.unsqueeze(1), beta, alpha).select(1, 0)


def _dot(a: Value, b: Value) -> Value:
    return matmul(a.unsqueeze(0), b.unsqueeze(1)).reshape()


def _solve_triangular(a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    """Solve `a @ x = b`, or without `left` `x @ a = b`, by substitution: one row of the solution after another."""
    if not left:
        solution = _solve_triangular(a.transposed, b.transposed, upper=not upper, unitriangular=unitriangular)
        return solution.transposed
    size = a.shape[-1]
    order = reversed(range(size)) if upper else range(size)
    rows = []
    for i in order:
        row = b.narrow(-2, i, 1)
        if not unitriangular:
            row = row / a.narrow(-2, i, 1).narrow(-1, i, 1)
        rows.append(row)
        b = b - a.narrow(-1, i, 1) * row
    shape = rows[-1].shape  # by then, it is broadcast over the stacks of both
    if upper:
        rows.reverse()
    return concatenate([row.expand(shape) for row in rows], -2)


def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    """The factor, column by column, and the order of the first leading minor that isn't positive, or else 0."""
    if check_errors:
        raise UntraceableError("it uses cholesky_ex with check_errors=True")
    rest = a.transposed if upper else a
    size = a.shape[-1]
    columns = []
    failed = a.graph.constant(0)
    for i in range(size):
        pivot = rest.select(-1, i).select(-1, i)
        failed = failed.choose(failed, (pivot > 0).choose(0, i + 1))
        column = rest.narrow(-1, i, 1) / pivot.apply("sqrt").unsqueeze(-1).unsqueeze(-1)
        columns.append(a.graph.constant(np.arange(size)[:, None] >= i).choose(column, 0))
        rest = rest - columns[-1] * columns[-1].transposed
    factor = concatenate(columns, -1)
    if upper:
        factor = factor.transposed
    return factor, failed


def _trilinear(
    a: Value, b: Value, c: Value, a_lacks: Sequence[int], b_lacks: Sequence[int], c_lacks: Sequence[int],
    summed: Sequence[int], unroll_dim: int = 1,
) -> Value:  # fmt: skip
    """The sum of `a * b * c` along the `summed` axes, once each has been given the axes that it lacks."""
    product = _with_axes(a, a_lacks) * _with_axes(b, b_lacks) * _with_axes(c, c_lacks)
    return total(product, summed) if summed else product


def _with_axes(x: Value, added: Sequence[int]) -> Value:
    """A view with axes of length 1 at these places."""
    rank = x.ndim + len(added)
    for axis in sorted(axis % rank for axis in added):
        x = x.unsqueeze(axis)
    return x


def _cross(a: Value, b: Value, dim: int = -1) -> Value:
    ax, ay, az = (a.narrow(dim, i, 1) for i in range(3))
    bx, by, bz = (b.narrow(dim, i, 1) for i in range(3))
    return concatenate([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], dim)


simple_rules(
    mm=matmul,
    bmm=matmul,
    addmm=_add_product,
    baddbmm=_add_product,
    mv=lambda a, vector: matmul(a, vector.unsqueeze(1)).select(1, 0),
    addmv=_add_product_with_vector,
    dot=_dot,
    vdot=_dot,
    _trilinear=_trilinear,
    linalg_cross=_cross,
    linalg_solve_triangular=_solve_triangular,
    linalg_cholesky_ex=_cholesky,
)
