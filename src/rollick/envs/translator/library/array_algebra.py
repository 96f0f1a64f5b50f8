"""Products of vectors and matrices, and norms. Sums of floats agree with NumPy's within rounding."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    FLOAT,
    as_array,
    float_dtype,
    scalar_or_array,
    takes_array,
    with_leading_axes,
)
from rollick.envs.translator.library.array_layout import common_shape, lane, section, stretched
from rollick.envs.translator.library.array_primitives import element, new_array, set_element
from rollick.envs.translator.library.array_reductions import greatest, least, total
from rollick.envs.translator.library.array_shapes import atleast_1d, diagonal, expand_dims, flip, squeeze, vector
from rollick.envs.translator.library.registry import methods_of, replaces, unsupported
from rollick.spaces.tree import Array


def _inner(a: Array, b: Array) -> Any:
    if a.size != b.size:
        raise ValueError("the shapes of a product's operands are not aligned")
    dtype = np.result_type(a.dtype, b.dtype)
    wide = FLOAT if dtype.kind == "f" else dtype
    result = wide.type(0)
    for position in range(a.size):
        result = np.add(result, np.multiply(wide.type(element(a, position)), wide.type(element(b, position))))
    return dtype.type(result)


@replaces(np.matmul)
def matmul(x1: Any, x2: Any) -> Any:
    return _matrix_product(as_array(x1), as_array(x2))


def _matrix_product(a: Array, b: Array) -> Any:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("matmul: an operand does not have enough dimensions")
    if a.ndim == 1 and b.ndim == 1:
        return _inner(a, b)
    if a.ndim == 1:
        return squeeze(_matrix_product(expand_dims(a, 0), b), -2)
    if b.ndim == 1:
        return squeeze(_matrix_product(a, expand_dims(b, 1)), -1)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError("the shapes of a product's operands are not aligned")
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    left = stretched(a, batch + a.shape[-2:])
    right = stretched(b, batch + b.shape[-2:])
    rows = a.shape[-2]
    columns = b.shape[-1]
    out = new_array((*batch, rows, columns), np.result_type(a.dtype, b.dtype))
    for position in range(out.size):
        row = position // columns
        column = row // rows * columns + position % columns
        set_element(out, position, _inner(lane(left, out.ndim - 1, row), lane(right, out.ndim - 2, column)))
    return out


@methods_of(np.ndarray)
class _MatrixOperators:
    __matmul__ = matmul

    def __rmatmul__(self: Any, other: Any) -> Any:
        return matmul(other, self)


@replaces(np.dot)
def dot(a: Any, b: Any) -> Any:
    return _dot(as_array(a), as_array(b))


def _dot(a: Array, b: Array) -> Any:
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if a.ndim > 1 and b.ndim > 2:
        unsupported("np.dot with a second operand of more than two axes", "Use the operator @.")
    return _matrix_product(a, b)


@replaces(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return _inner(vector(as_array(a)), vector(as_array(b)))


@replaces(np.inner)
def _inner_product(a: Any, b: Any) -> Any:
    return _dot(as_array(a), as_array(b).T)


@replaces(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return expand_dims(vector(as_array(a)), 1) * vector(as_array(b))


@takes_array(np.trace)
def trace(a: Array, offset: int = 0) -> Any:
    return total(diagonal(a, offset), -1)


@replaces(np.cross)
def _cross(a: Any, b: Any) -> Any:
    return _cross_product(as_array(a), as_array(b))


def _cross_product(a: Array, b: Array) -> Any:
    if a.shape[-1] not in (2, 3) or b.shape[-1] not in (2, 3):
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    if a.shape[-1] == 2 and b.shape[-1] == 2:
        return as_array(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    u = _in_space(a)
    v = _in_space(b)
    return np.roll(u, -1, -1) * np.roll(v, 1, -1) - np.roll(u, 1, -1) * np.roll(v, -1, -1)


def _in_space(a: Array) -> Array:
    out = new_array((*a.shape[:-1], 3), a.dtype)
    out[..., : a.shape[-1]] = a
    return out


@takes_array(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: int | None = None, keepdims: bool = False) -> Any:
    a = as_array(x, float_dtype(x.dtype))
    if axis is None and (ord is None or (ord == 2 and a.ndim == 1) or (ord == "fro" and a.ndim == 2)):
        length = np.sqrt(_inner(vector(a), vector(a)))
        return np.full((1,) * a.ndim, length) if keepdims else length
    if isinstance(axis, tuple) or (axis is None and a.ndim != 1):
        unsupported("this norm of a matrix", "Write it with np.abs, np.sum and np.max.")
    if ord is None or ord == 2:
        return np.sqrt(total(a * a, axis, keepdims=keepdims))
    if ord == 1:
        return total(np.abs(a), axis, keepdims=keepdims)
    if ord == 0:
        return total(a != 0, axis, a.dtype, keepdims=keepdims)
    if ord == np.inf:
        return greatest(np.abs(a), axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return least(np.abs(a), axis, keepdims=keepdims)
    return total(np.abs(a) ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))


@replaces(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Array:
    return _convolution(atleast_1d(a), atleast_1d(v), mode)


def _convolution(a: Array, v: Array, mode: str) -> Array:
    if a.ndim != 1 or v.ndim != 1 or a.size == 0 or v.size == 0 or mode not in ("full", "same", "valid"):
        raise ValueError("np.convolve takes two vectors that aren't empty, and the mode 'full', 'same' or 'valid'")
    shorter = min(a.size, v.size)
    dropped = 0 if mode == "full" else (shorter - 1) * (1 if mode == "same" else 2)
    out = new_array((a.size + v.size - 1 - dropped,), np.result_type(a.dtype, v.dtype))
    for position in range(out.size):
        last = position + dropped // 2
        start = max(last - v.size + 1, 0)
        length = min(last + 1, a.size) - start
        kernel = flip(section(v, 0, last - start - length + 1, length))
        set_element(out, position, _inner(section(a, 0, start, length), kernel))
    return out


@replaces(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    points = as_array(x)
    coefficients = as_array(p)
    result = scalar_or_array(np.zeros(points.shape, np.result_type(points.dtype, coefficients.dtype)))
    for coefficient in coefficients:
        result = result * points + coefficient
    return result


@replaces(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    if len(a) < len(v):  # NumPy swaps them, which moves the middle of an even length
        return flip(_convolution(as_array(v), flip(as_array(a)), mode)).copy()
    return _convolution(as_array(a), flip(as_array(v)), mode)


@replaces(np.kron)
def _kron(a: Any, b: Any) -> Any:
    return _blocks(as_array(a), as_array(b))


def _blocks(a: Array, b: Array) -> Any:
    ndim = max(a.ndim, b.ndim)
    outer = with_leading_axes(a, ndim)
    inner = with_leading_axes(b, ndim)
    products = expand_dims(outer, tuple(range(1, 2 * ndim, 2))) * expand_dims(inner, tuple(range(0, 2 * ndim, 2)))
    return products.reshape(tuple(m * n for m, n in zip(outer.shape, inner.shape, strict=True)))


def _square(a: Array) -> Array:
    """A square matrix as a new array of doubles, in which NumPy computes whatever the dtype is."""
    if a.ndim > 2:
        unsupported("np.linalg on a stack of matrices", "Call it for one matrix at a time.")
    if a.ndim < 2 or a.shape[0] != a.shape[1]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    return a.astype(FLOAT)


def _eliminate(rows: Array) -> float:
    """Make the leading square of a matrix triangular, with partial pivoting. Returns the sign of the permutation."""
    n, width = rows.shape
    sign = 1.0
    for k in range(n):
        pivot = k + int(np.abs(rows[k:, k]).argmax())
        if pivot != k:
            sign = -sign
            for column in range(width):
                rows[k, column], rows[pivot, column] = rows[pivot, column], rows[k, column]
        for row in range(k + 1, n if rows[k, k] != 0 else 0):
            factor = rows[row, k] / rows[k, k]
            for column in range(k, width):
                rows[row, column] -= factor * rows[k, column]
    return sign


@takes_array(np.linalg.det)
def _determinant(a: Array) -> Any:
    rows = _square(a)
    sign = _eliminate(rows)
    return float_dtype(a.dtype).type(sign * diagonal(rows).prod())


@takes_array(np.linalg.solve)
def _solve(a: Array, b: Any) -> Array:
    return _solution(a, as_array(b))


def _solution(a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return squeeze(_solution(a, expand_dims(b, 1)), 1)
    if b.ndim > 2:
        unsupported("np.linalg on a stack of matrices", "Call it for one matrix at a time.")
    rows = np.concatenate((_square(a), b.astype(FLOAT)), 1)
    _eliminate(rows)
    n, width = rows.shape
    for k in range(n - 1, -1, -1):
        if rows[k, k] == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        for column in range(n, width):
            rows[k, column] /= rows[k, k]
            for row in range(k):
                rows[row, column] -= rows[row, k] * rows[k, column]
    return rows[:, n:].astype(np.result_type(float_dtype(a.dtype), float_dtype(b.dtype)))


@takes_array(np.linalg.inv)
def _inverse(a: Array) -> Array:
    return _solution(a, np.eye(len(a), dtype=a.dtype))
