"""How a `size` and parameters that are arrays turn one draw into an array of draws."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import NUMBERS
from rollick.envs.translator.library.array_primitives import element, set_element
from rollick.envs.translator.library.registry import has_effects
from rollick.spaces.tree import Array


def as_shape(size: Any) -> tuple[int, ...]:
    """The shape that a `size` stands for. That of None is ()."""
    if size is None:
        return ()
    if isinstance(size, tuple):
        return size
    return (size,)


def drawn_shape(size: Any, parameters: tuple[Array, ...]) -> Any:
    """The shape of the draws for these parameters."""
    if size is None:
        return np.broadcast_shapes(*tuple(parameter.shape for parameter in parameters))
    return size


def _as_floats(parameter: Any) -> Any:
    if isinstance(parameter, NUMBERS) or (isinstance(parameter, np.ndarray) and parameter.ndim == 0):
        return float(parameter)
    return np.asarray(parameter, np.float64)


def are_numbers(values: tuple[Any, ...]) -> bool:
    """Whether none of the values is an array with axes."""
    axes: tuple[int, ...] = ()
    for value in values:
        axes = axes + np.shape(value)
    return len(axes) == 0


@has_effects
def draw(formula: Callable[..., Any], source: Any, size: Any, dtype: Any, *parameters: Any) -> Any:
    """One result of `formula(source, *parameters)`, or an array of them. The formula gets its parameters as floats."""
    return _draw(formula, source, size, dtype, *tuple(_as_floats(parameter) for parameter in parameters))


@has_effects
def _draw(formula: Callable[..., Any], source: Any, size: Any, dtype: Any, *parameters: Any) -> Any:
    if are_numbers(parameters):
        if size is None:
            return formula(source, *parameters)
        draws = np.empty(size, dtype)
        for i in range(draws.size):
            set_element(draws, i, formula(source, *parameters))
        return draws
    arrays = tuple(np.asarray(parameter) for parameter in parameters)
    draws = np.empty(drawn_shape(size, arrays), dtype)
    arrays = tuple(np.broadcast_to(array, draws.shape) for array in arrays)
    for i in range(draws.size):
        set_element(draws, i, formula(source, *tuple(float(element(array, i)) for array in arrays)))
    return draws
