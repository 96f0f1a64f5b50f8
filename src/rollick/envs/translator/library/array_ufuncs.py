"""Ufuncs and operators on arrays: broadcasting, the result's dtype, and writing into an existing array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import (
    BOOL,
    NUMBERS,
    SEQUENCES,
    DType,
    as_array,
    converted,
    dtype_of,
    is_foreign,
    operand,
)
from rollick.envs.translator.library.array_layout import Shape, common_shape, stretched, whole
from rollick.envs.translator.library.array_primitives import element, new_array, same_memory, set_element
from rollick.envs.translator.library.primitives import is_constant
from rollick.envs.translator.library.registry import has_effects, methods_of, replaces, unsupported
from rollick.spaces.tree import Array


def mapped(function: Callable[..., Any], dtype: DType, *operands: Any) -> Any:
    """Apply a function of numbers to operands that are broadcast together. Without any axes, this gives a number."""
    shape: Shape = ()
    for value in operands:
        if isinstance(value, np.ndarray):
            shape = common_shape(shape, value.shape)
    if len(shape) == 0:
        return dtype.type(function(*tuple(_at(value, 0) for value in operands)))
    out = new_array(shape, dtype)
    _map_into(function, out, *tuple(_spread(value, shape) for value in operands))
    return out


def _map_into(function: Callable[..., Any], out: Array, *operands: Any) -> None:
    for position in range(out.size):
        set_element(out, position, function(*tuple(_at(value, position) for value in operands)))


def _spread(value: Any, shape: Shape) -> Any:
    return stretched(value, shape) if isinstance(value, np.ndarray) else value


def _at(value: Any, position: int) -> Any:
    return element(value, position) if isinstance(value, np.ndarray) else value


def apart_from(out: Array, value: Any) -> Any:
    """The value, copied if writing to `out` could change it."""
    if isinstance(value, np.ndarray) and same_memory(out, value):
        return converted(value, value.dtype)
    return value


def _result_dtype(ufunc: np.ufunc, *operands: Any) -> DType:
    return ufunc.resolve_dtypes((*tuple(_loop_key(value) for value in operands), None))[-1]


def _loop_key(value: Any) -> Any:
    return type(value) if type(value) is int or type(value) is float else dtype_of(value)


def _apply(ufunc: np.ufunc, *operands: Any) -> Any:
    return mapped(ufunc, _result_dtype(ufunc, *operands), *operands)


def require_same_kind(source: DType, target: DType) -> None:
    """Raise NumPy's error for a result that would lose its kind, as a float does in an array of integers."""
    if not np.can_cast(source, target, "same_kind"):
        raise TypeError("Cannot cast the result to the dtype of the output with casting rule 'same_kind'")


@has_effects
def _apply_into(ufunc: np.ufunc, out: Array, where: Any, *operands: Any) -> Array:
    require_same_kind(_result_dtype(ufunc, *operands), out.dtype)
    spread = tuple(_spread(apart_from(out, value), out.shape) for value in operands)
    chosen = _spread(apart_from(out, where), out.shape)
    for position in range(out.size):
        if _at(chosen, position):
            set_element(out, position, ufunc(*tuple(_at(value, position) for value in spread)))
    return out


@replaces(np.ufunc)
def _call(ufunc: np.ufunc, *arguments: Any, out: Any = None, where: Any = True, dtype: Any = None) -> Any:
    if ufunc.nout != 1 or ufunc.signature is not None:
        unsupported("this NumPy function on arrays", "Write it with operators, or in a loop over the numbers.")
    if len(arguments) == ufunc.nin + 1:
        return _call(ufunc, *arguments[:-1], out=arguments[-1], where=where, dtype=dtype)
    if len(arguments) != ufunc.nin:
        raise TypeError("a NumPy function was given the wrong number of arguments")
    if out is None and where is not True:
        unsupported("`where` without `out`, which leaves elements undefined", "Pass `out` too, or use np.where.")
    if dtype is not None:
        return _call(ufunc, *tuple(_cast(operand(value), np.dtype(dtype)) for value in arguments), out=out, where=where)
    if out is not None:
        return _apply_into(ufunc, out, operand(where), *tuple(operand(value) for value in arguments))
    for value in arguments:
        if is_foreign(value) and hasattr(value, "__array_ufunc__"):
            return value.__array_ufunc__(ufunc, "__call__", *arguments)
    if ufunc.nin == 1:
        return _apply(ufunc, operand(arguments[0]))
    return _apply(ufunc, operand(arguments[0]), operand(arguments[1]))


def _cast(value: Any, dtype: DType) -> Any:
    if type(value) is int:
        return dtype.type(value)
    require_same_kind(dtype_of(value), dtype)
    return as_array(value, dtype)


@replaces(np.divmod)
def _divmod(x1: Any, x2: Any) -> tuple[Any, Any]:
    return np.floor_divide(x1, x2), np.remainder(x1, x2)


def _is_operand(value: Any) -> bool:
    """Whether an array's operator takes the value. A pandas Series, for one, has its own operator called instead."""
    if is_foreign(value):
        return not hasattr(value, "__array_ufunc__") and not hasattr(value, "__radd__")
    return isinstance(value, (NUMBERS, np.ndarray, SEQUENCES))


def _repeats(ufunc: np.ufunc, number: Any, other: Any) -> bool:
    """Whether the operator repeats a sequence, as in `[0] * np.int64(3)`, where all others make an array of it."""
    return ufunc is np.multiply and isinstance(number, np.generic) and isinstance(other, (tuple, list))


def _forward(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if _repeats(ufunc, self, other):
            return other * whole(self)
        return _apply(ufunc, self, operand(other)) if _is_operand(other) else NotImplemented

    return method


def _reflected(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if _repeats(ufunc, self, other):
            return other * whole(self)
        return _apply(ufunc, operand(other), self) if _is_operand(other) else NotImplemented

    return method


def _in_place(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    @has_effects
    def method(self: Any, other: Any) -> Any:
        if other is None:
            return NotImplemented
        return _update(ufunc, self, operand(other))

    return method


def _update(ufunc: np.ufunc, a: Array, other: Any) -> Array:
    require_same_kind(_result_dtype(ufunc, a, other), a.dtype)
    _map_into(ufunc, a, a, _spread(apart_from(a, other), a.shape))
    return a


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        return _apply(ufunc, self)

    return method


def _equality(ufunc: np.ufunc, unlike: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, (str, bytes)):
            return mapped(lambda _: unlike, BOOL, self)
        return _apply(ufunc, self, operand(other)) if _is_operand(other) else NotImplemented

    return method


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}


@methods_of(np.generic)
class _Operators:
    """The operators of NumPy's numbers with an operand that is no number. Arrays have them too."""

    __lt__ = _forward(np.less)
    __le__ = _forward(np.less_equal)
    __gt__ = _forward(np.greater)
    __ge__ = _forward(np.greater_equal)
    __eq__ = _equality(np.equal, unlike=False)
    __ne__ = _equality(np.not_equal, unlike=True)


@methods_of(np.ndarray)
class _ArrayOperators(_Operators):
    """The operators of arrays."""

    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)
    __divmod__ = _divmod

    def __pow__(self: Any, other: Any) -> Any:
        """NumPy takes a shorter way for two exponents, which shows in the square of bools and the root of -inf."""
        if type(other) is int and is_constant(other) and other == 2:
            return _apply(np.square, self)
        if type(other) is float and self.dtype.kind == "f" and other == 0.5:
            return _apply(np.sqrt, self)
        return _apply(np.power, self, operand(other)) if _is_operand(other) else NotImplemented


for _name, _ufunc in _ARITHMETIC.items():
    setattr(_Operators, f"__{_name}__", _forward(_ufunc))
    setattr(_Operators, f"__r{_name}__", _reflected(_ufunc))
    setattr(_ArrayOperators, f"__i{_name}__", _in_place(_ufunc))
