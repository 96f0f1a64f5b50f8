"""How a `size` and parameters that are arrays turn one draw into an array of draws."""

from collections.abc import Callable
from typing import Any

import numpy as np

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


@has_effects
def draw(formula: Callable[..., Any], source: Any, size: Any, dtype: Any, *parameters: Any) -> Any:
    """One result of `formula(source, *parameters)`, or an array of them. The formula gets its parameters as floats."""
    axes: tuple[int, ...] = ()
    for parameter in parameters:
        axes = axes + np.shape(parameter)
    if len(axes) == 0:
        numbers = tuple(float(parameter) for parameter in parameters)
        if size is None:
            return formula(source, *numbers)
        draws = np.empty(size, dtype)
        for i in range(draws.size):
            set_element(draws, i, formula(source, *numbers))
        return draws
    arrays = tuple(np.asarray(parameter) for parameter in parameters)
    draws = np.empty(drawn_shape(size, arrays), dtype)
    arrays = tuple(np.broadcast_to(array, draws.shape) for array in arrays)
    for i in range(draws.size):
        set_element(draws, i, formula(source, *tuple(float(element(array, i)) for array in arrays)))
    return draws
