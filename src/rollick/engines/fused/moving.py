"""Floats of the user's as inputs of a program, so that one that a callback anneals needs no further trace."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree
import torch
from torch import Tensor

from rollick.spaces.tree import Array


class FloatInput(NamedTuple):
    """A Python float that a program reads afresh at every call.

    Attributes:
        array: The one float32 that the program reads.
        compute: Works out the present value, which is to be written there.
    """

    array: Array
    compute: Callable[[], float]


def _arithmetic(
    operation: Callable[[Any, Any], Any], is_reflected: bool = False
) -> Callable[["MovingFloat", object], Any]:
    """The method of `MovingFloat` for a binary operator. With `is_reflected`, the float is its right operand."""

    def method(self: "MovingFloat", other: object) -> Any:
        if isinstance(other, Tensor):
            tensor = self.as_tensor()
            return operation(other, tensor) if is_reflected else operation(tensor, other)
        if not isinstance(other, MovingFloat | int | float):
            return NotImplemented
        compute_other: Callable[[], float] = other.compute if isinstance(other, MovingFloat) else lambda: other
        if is_reflected:
            return MovingFloat(lambda: operation(compute_other(), self.compute()), self.inputs)
        return MovingFloat(lambda: operation(self.compute(), compute_other()), self.inputs)

    return method


class MovingFloat:
    """Stands in for a float during a trace.

    Arithmetic with other numbers stays in Python, in double precision. Where the result meets a tensor it becomes an
    input of the program. Any other use, such as a comparison, is a TypeError.

    Args:
        compute: Gives the value, at any later time.
        inputs: Takes each input that is made.
    """

    __array_ufunc__ = None

    def __init__(self, compute: Callable[[], float], inputs: list[FloatInput]) -> None:
        self.compute = compute
        self.inputs = inputs

    def as_tensor(self) -> Tensor:
        """A tensor without axes that holds the present value, and that is a new input of the program."""
        number = np.full(1, self.compute(), np.float32)
        self.inputs.append(FloatInput(number, self.compute))
        # Unseen by the tracer, so that it counts as memory from outside.
        with torch._C._DisableTorchDispatch():  # noqa: SLF001 (torch has no public form)
            return torch.from_numpy(number)[0]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(lambda leaf: leaf.as_tensor() if isinstance(leaf, cls) else leaf, given)
        return function(*args, **kwargs)

    def __neg__(self) -> "MovingFloat":
        return MovingFloat(lambda: -self.compute(), self.inputs)

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError("only a Python number will do here")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse
    __add__ = _arithmetic(operator.add)
    __radd__ = _arithmetic(operator.add, is_reflected=True)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, is_reflected=True)
    __mul__ = _arithmetic(operator.mul)
    __rmul__ = _arithmetic(operator.mul, is_reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, is_reflected=True)
    __pow__ = _arithmetic(operator.pow)
    __rpow__ = _arithmetic(operator.pow, is_reflected=True)
