"""Floats of the user's as inputs of a program, so that one that a callback anneals needs no further trace."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import optree
import torch
from torch import Tensor

from rollick.spaces.tree import Array

Feed = tuple[Array, Callable[[], float]]
"""The float32 that a program reads, and what works out its present value."""


def _arithmetic(operation: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[["MovingFloat", Any], Any]:
    def method(self: "MovingFloat", other: Any) -> Any:
        if isinstance(other, Tensor):
            return operation(other, self.as_tensor()) if is_reflected else operation(self.as_tensor(), other)
        if not isinstance(other, MovingFloat | int | float):
            return NotImplemented
        others: Callable[[], float] = other.compute if isinstance(other, MovingFloat) else lambda: other
        left, right = (others, self.compute) if is_reflected else (self.compute, others)
        return MovingFloat(lambda: operation(left(), right()), self.feeds)

    return method


class MovingFloat:
    """Stands in for a float during a trace.

    Arithmetic with other numbers stays in Python, in double precision. Where the result meets a tensor it becomes an
    input of the program. Any other use, such as a comparison, is a TypeError.

    Args:
        compute: Gives the value, at any later time.
        feeds: Takes each input that is made.
    """

    __array_ufunc__ = None

    def __init__(self, compute: Callable[[], float], feeds: list[Feed]) -> None:
        self.compute = compute
        self.feeds = feeds

    def as_tensor(self) -> Tensor:
        number = np.full(1, self.compute(), np.float32)
        self.feeds.append((number, self.compute))
        with torch._C._DisableTorchDispatch():  # so that it counts as memory from outside
            return torch.from_numpy(number)[0]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(lambda own: own.as_tensor() if isinstance(own, cls) else own, given)
        return function(*args, **kwargs)

    def __neg__(self) -> "MovingFloat":
        return MovingFloat(lambda: -self.compute(), self.feeds)

    def _refuse(self, *others: Any) -> NoReturn:
        raise TypeError("only a Python number will do here")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse
    __add__, __radd__ = (_arithmetic(operator.add, is_reflected) for is_reflected in (False, True))
    __sub__, __rsub__ = (_arithmetic(operator.sub, is_reflected) for is_reflected in (False, True))
    __mul__, __rmul__ = (_arithmetic(operator.mul, is_reflected) for is_reflected in (False, True))
    __truediv__, __rtruediv__ = (_arithmetic(operator.truediv, is_reflected) for is_reflected in (False, True))
    __pow__, __rpow__ = (_arithmetic(operator.pow, is_reflected) for is_reflected in (False, True))
