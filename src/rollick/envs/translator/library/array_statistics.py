"""Covariances, fitted polynomials, slopes and histograms."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import FLOAT, INT, as_array, float_dtype, takes_array
from rollick.envs.translator.library.array_layout import whole
from rollick.envs.translator.library.array_primitives import element, new_array
from rollick.envs.translator.library.array_searching import insertion_point
from rollick.envs.translator.library.array_shapes import atleast_2d, vector
from rollick.envs.translator.library.registry import replaces, unsupported
from rollick.envs.translator.refusals import LimitError
from rollick.spaces.tree import Array

_LEAST_INDEPENDENT = 1e-6
"""How much of a column of length 1 must be left apart from the others, for a fit to agree with NumPy's."""


def _variables(values: Any, rowvar: bool) -> Array:
    """A matrix with a row for each variable."""
    a = as_array(values, FLOAT)
    if a.ndim > 2:
        raise ValueError("the data have more than 2 dimensions")
    return atleast_2d(a if rowvar else a.T)


def _covariances(x: Any, y: Any, rowvar: bool, ddof: int) -> Array:
    rows = _variables(x, rowvar) if y is None else np.concatenate((_variables(x, rowvar), _variables(y, rowvar)))
    deviations = rows - rows.mean(1, keepdims=True)
    return as_array(deviations @ deviations.T * np.divide(1, max(rows.shape[1] - ddof, 0)))


def _single_or_matrix(matrix: Array, x: Any, y: Any) -> Array:
    """Of a single variable, NumPy gives the one element without any axes."""
    if y is None and np.ndim(x) < 2:
        return matrix.reshape(())
    if matrix.shape[0] == 1:
        raise LimitError("a covariance matrix has only one variable. Pass that as a vector.")
    return matrix


@replaces(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Array:
    return _single_or_matrix(_covariances(m, y, rowvar, int(not bias) if ddof is None else ddof), m, y)


@replaces(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariances = _covariances(x, y, rowvar, 1)
    deviations = np.sqrt(np.diag(covariances))
    return np.clip(_single_or_matrix(covariances / deviations[:, None] / deviations, x, y), -1, 1)


@replaces(np.polyfit)
def _polyfit(x: Any, y: Any, deg: int) -> Array:
    return _fitted_polynomial(as_array(x, FLOAT), as_array(y, FLOAT), int(deg))


def _fitted_polynomial(x: Array, y: Array, degree: int) -> Array:
    """Least squares by the modified Gram-Schmidt process, with the heights as one more column."""
    if y.ndim > 1:
        unsupported("np.polyfit of several columns", "Fit one column at a time.")
    if degree < 0:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or x.size == 0 or x.shape != y.shape:
        raise TypeError("expected x and y to be vectors of one length, and not empty")
    n = degree + 1
    columns = new_array((n + 1, x.size), FLOAT)
    scales = new_array((n,), FLOAT)
    for k in range(n):
        powers = x ** (degree - k)
        scales[k] = np.sqrt(powers @ powers)
        columns[k] = powers / scales[k]
    columns[n] = y

    triangle = new_array((n, n + 1), FLOAT)
    for k in range(n):
        triangle[k, k] = np.sqrt(columns[k] @ columns[k])
        if not triangle[k, k] > _LEAST_INDEPENDENT:
            raise LimitError("np.polyfit is poorly conditioned. Give it more points, or a lower degree.")
        unit = columns[k] / triangle[k, k]
        for later in range(k + 1, n + 1):
            triangle[k, later] = unit @ columns[later]
            columns[later] -= unit * triangle[k, later]
    return as_array(np.linalg.solve(triangle[:, :n], triangle[:, n]) / scales)


@takes_array(np.gradient)
def _gradient(f: Array, spacing: Any = 1.0) -> Array:
    if f.ndim != 1 or np.ndim(spacing) != 0:
        unsupported("np.gradient of anything but an evenly spaced vector", "Subtract slices of the array.")
    if f.size < 2:
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    heights = as_array(f, float_dtype(f.dtype))
    out = new_array(f.shape, heights.dtype)
    for position in range(f.size):
        before = max(position - 1, 0)
        after = min(position + 1, f.size - 1)
        out[position] = (heights[after] - heights[before]) / ((after - before) * spacing)
    return out


@takes_array(np.trapezoid)
def _trapezoid(y: Array, x: Any = None, dx: float = 1.0) -> Any:
    widths = dx if x is None else np.diff(x)
    return np.sum(widths * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@takes_array(np.histogram)
def _histogram(a: Array, bins: Any = 10, range: Any = None) -> tuple[Array, Array]:
    if isinstance(bins, (int, np.integer)):
        return _counted(a, _even_edges(vector(a), whole(bins), range))
    return _counted(a, np.array(bins))


def _even_edges(values: Array, n_bins: int, limits: Any) -> Array:
    if n_bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if limits is not None:
        low, high = limits
    elif values.size == 0:
        low, high = 0, 1
    else:
        low, high = values.min(), values.max()
    if not (np.isfinite(low) and np.isfinite(high) and low <= high):
        raise ValueError("the range of a histogram must be finite and not reversed")
    if low == high:
        low, high = low - 0.5, high + 0.5
    dtype = float_dtype(np.result_type(type(low)(0), type(high)(0), values.dtype))
    return np.linspace(low, high, n_bins + 1, dtype=dtype)


def _counted(a: Array, edges: Array) -> tuple[Array, Array]:
    if edges.ndim != 1 or edges.size == 0 or np.any(edges[:-1] > edges[1:]):
        raise ValueError("`bins` must be a vector that increases monotonically")
    counts = new_array((edges.size - 1,), INT)
    for position in range(a.size):
        value = element(a, position)
        if counts.size > 0 and edges[0] <= value <= edges[-1]:  # the last bin has its upper edge too
            counts[min(insertion_point(edges, value, "right"), counts.size) - 1] += 1
    return counts, edges
