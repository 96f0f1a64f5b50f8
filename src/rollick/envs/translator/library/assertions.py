"""The checks of `np.testing`, with which environments guard their invariants."""

from typing import Any

import numpy as np

from rollick.envs.translator.library.registry import has_effects, replaces


def _require(holds: Any, actual: Any, desired: Any, err_msg: Any) -> None:
    shapes_fit = np.ndim(actual) == 0 or np.ndim(desired) == 0 or np.shape(actual) == np.shape(desired)
    if not shapes_fit or not np.all(holds(actual, desired)):
        raise AssertionError(f"{actual} differs from {desired}. {err_msg}")


@replaces(np.testing.assert_allclose)
@has_effects
def _assert_allclose(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, equal_nan: bool = True, err_msg: Any = ""
) -> None:
    _require(lambda a, b: np.isclose(a, b, rtol, atol, equal_nan), actual, desired, err_msg)


@replaces(np.testing.assert_array_equal)
@has_effects
def _assert_array_equal(actual: Any, desired: Any, err_msg: Any = "") -> None:
    _require(lambda a, b: np.equal(a, b) | (np.isnan(a) & np.isnan(b)), actual, desired, err_msg)


def _agree_to(decimal: Any, a: Any, b: Any) -> Any:
    return np.isclose(a, b, 0, 0, equal_nan=True) | (np.abs(np.subtract(b, a)) < 1.5 * 10.0**-decimal)


@replaces(np.testing.assert_array_almost_equal)
@has_effects
def _assert_array_almost_equal(actual: Any, desired: Any, decimal: Any = 6, err_msg: Any = "") -> None:
    _require(lambda a, b: _agree_to(decimal, a, b), actual, desired, err_msg)


@replaces(np.testing.assert_almost_equal)
@has_effects
def _assert_almost_equal(actual: Any, desired: Any, decimal: Any = 7, err_msg: Any = "") -> None:
    _assert_array_almost_equal(actual, desired, decimal, err_msg)
