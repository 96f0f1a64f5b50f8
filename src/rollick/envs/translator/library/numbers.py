"""Conversions of numbers, and the operations on them that take more than a few instructions."""

import datetime
import math
import operator
from typing import Any, NoReturn

import numpy as np

from rollick.envs.translator.library.primitives import Text, c_function, cast, evaluated, is_constant, record
from rollick.envs.translator.library.registry import methods_of, replaces, unsupported
from rollick.envs.translator.refusals import LimitError

NUMBERS: Any = (int, float, np.number, np.bool_)
REALS: Any = (float, np.floating)


def fail_at(index: int, size: int) -> NoReturn:
    """Raise the error for an index that is out of bounds."""
    raise IndexError(f"index {index} is out of bounds for a length of {size}")


@evaluated
def _convert_constant(cls: type, thing: Any, *more: Any) -> Any:
    return cls(thing, *more)


@replaces(int)
def to_int(x: Any = 0, *base: Any) -> Any:
    if isinstance(x, REALS):
        if not abs(x) < 9.2e18:
            if x != x:
                raise ValueError("cannot convert float NaN to integer")
            if abs(x) == math.inf:
                raise OverflowError("cannot convert float infinity to integer")
            raise LimitError("an int needs more than 64 bits")
    elif isinstance(x, np.uint64):
        if x >> 63:
            raise LimitError("an int needs more than 64 bits")
    elif not isinstance(x, NUMBERS):
        return _convert_constant(int, x, *base) if is_constant(x) else _method(x, "__int__")()
    return cast(x, int)


@replaces(float)
def to_float(x: Any = 0.0) -> Any:
    if is_constant(x):
        return _convert_constant(float, x)
    return cast(x, float) if isinstance(x, NUMBERS) else _method(x, "__float__")()


@replaces(bool)
def to_bool(x: Any = False) -> bool:
    return operator.truth(x)


@replaces(operator.index)
def to_index(x: Any) -> Any:
    return cast(x, int) if isinstance(x, (int, np.integer)) else _method(x, "__index__")()


def _method(thing: Any, name: str) -> Any:
    if isinstance(thing, REALS) or not hasattr(thing, name):
        raise TypeError("a value can't be taken for this kind of number")
    return getattr(thing, name)


def as_numpy_number(cls: Any, x: Any) -> Any:
    """`np.int8(x)` and the like. A Python number must fit, and one of NumPy's wraps around."""
    if isinstance(x, np.generic) or not issubclass(cls, np.integer):
        return cast(x, cls)
    return _if_it_fits(cls, to_int(x))


def as_element(cls: Any, x: Any) -> Any:
    """A number as it is assigned to an element of an array of whole numbers."""
    if isinstance(x, np.generic) and not _is_checked(cls):
        return cast(x, cls)
    return _if_it_fits(cls, to_int(x) if isinstance(x, REALS) else x)


@evaluated
def _is_checked(cls: Any) -> bool:
    """NumPy lets its own numbers wrap around only into an unsigned array."""
    return issubclass(cls, np.signedinteger)


def _if_it_fits(cls: Any, whole: Any) -> Any:
    converted = cast(whole, cls)
    if converted != whole:
        raise OverflowError(f"Python integer {whole} out of bounds for {cls.__name__}")
    return converted


def remainder_of_reals(a: Any, b: Any) -> Any:
    """`a % b`, which has the sign of `b`."""
    rest = c_function("fmod", a, b)
    if rest == 0:
        return c_function("copysign", 0.0, b)
    return rest + cast(b, float) if (rest < 0) != (b < 0) else rest


def quotient_of_reals(a: Any, b: Any) -> Any:
    """`a // b`, which agrees with `%` where `floor(a / b)` wouldn't."""
    if b == 0:
        return a / b
    rest = c_function("fmod", a, b)
    whole = (a - rest) / b
    if rest != 0 and (rest < 0) != (b < 0):
        whole -= 1.0
    if whole == 0:
        return cast(c_function("copysign", 0.0, a / b), np.float64)
    floor = cast(c_function("floor", whole), np.float64)
    return floor + 1.0 if whole - floor > 0.5 else floor


def power_of_reals(a: Any, b: Any) -> Any:
    """`a ** b` for two floats of one class."""
    result = c_function("pow", a, b)
    if type(a) is float and not abs(result) < math.inf and abs(a) < math.inf and abs(b) < math.inf:
        if a == 0:
            raise ZeroDivisionError("0.0 cannot be raised to a negative power")
        if result != result:
            raise LimitError("a negative number to a fractional power is a complex number")
        raise OverflowError("Numerical result out of range")
    return cast(result, type(a))


def power_of_integers(a: Any, b: Any) -> Any:
    """`a ** b` for two whole numbers of one class."""
    if b < 0:
        if type(a) is not int:
            raise ValueError("Integers to negative integer powers are not allowed.")
        return power_of_reals(cast(a, float), cast(b, float))
    if is_constant(b) and b == 2:
        return a * a
    result = cast(1, type(a))
    while b > 0:
        if b & 1:
            result *= a
        b >>= 1
        if b > 0:
            a *= a
    return result


@replaces(pow)
def _pow(base: Any, exp: Any) -> Any:
    return base**exp


@replaces(divmod)
def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


@replaces(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None and isinstance(number, NUMBERS):
        return to_int(c_function("rint", number) if isinstance(number, REALS) else number)
    if isinstance(number, np.generic):
        return np.round(number, ndigits)
    if isinstance(number, float):
        return _round_float(number, ndigits)
    if isinstance(number, int):
        return _round_int(int(number), ndigits)
    return _method(number, "__round__")() if ndigits is None else _method(number, "__round__")(ndigits)


def _round_int(number: int, ndigits: int) -> Any:
    if ndigits >= 0:
        return number
    unit = 1
    for _ in range(-ndigits):
        unit *= 10
    units, rest = divmod(number, unit)
    rounds_up = 2 * rest > unit or (2 * rest == unit and units % 2 == 1)
    return (units + rounds_up) * unit


def _round_float(number: float, ndigits: int) -> Any:
    """Python rounds the exact value, so at a tie the error of the scaling decides."""
    if abs(ndigits) > 22:
        raise LimitError("round has more than 22 digits")
    scale = 10.0 ** abs(ndigits)
    scaled = number * scale if ndigits >= 0 else number / scale
    if not abs(scaled) < 2.0**52:
        return number
    whole = c_function("rint", scaled)
    if abs(scaled - whole) == 0.5:
        error = c_function("fma", number, scale, -scaled) if ndigits >= 0 else c_function("fma", -scaled, scale, number)
        if error != 0:
            whole = c_function("ceil", scaled) if error > 0 else c_function("floor", scaled)
    return whole / scale if ndigits >= 0 else whole * scale


@methods_of(int)
class _IntMethods:
    def bit_length(self: Any) -> int:
        rest = abs(self)
        n = 0
        while rest:
            rest >>= 1
            n += 1
        return n

    def bit_count(self: Any) -> int:
        rest = abs(self)
        n = 0
        while rest:
            rest &= rest - 1
            n += 1
        return n


@methods_of(float)
class _FloatMethods:
    def is_integer(self: Any) -> bool:
        return bool(abs(self) < math.inf and c_function("floor", self) == self)


# Ufuncs on numbers.


def _sign(x: Any) -> Any:
    return x if x != x else cast(int(x > 0) - int(x < 0), type(x))


def _logaddexp(a: Any, b: Any) -> Any:
    larger = np.maximum(a, b)
    return larger + math.log(2) if a == b else larger + c_function("log1p", c_function("exp", -abs(a - b)))


def _fmod(a: Any, b: Any) -> Any:
    return c_function("fmod", a, b) if isinstance(a, REALS) else (abs(a) % abs(b)) * _sign(a)


def _rounding(name: str) -> Any:
    return lambda x: c_function(name, x) if isinstance(x, REALS) else x


def _in_c(name: str) -> Any:
    return lambda *numbers: c_function(name, *numbers)


_SAME_IN_C = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
_SAME_IN_C += ("sqrt", "cbrt", "fabs", "rint", "hypot", "copysign", "nextafter")  # type: ignore[assignment]
_COMPARISONS = {
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
_KERNELS: dict[Any, Any] = {
    **{getattr(np, name): _in_c(name) for name in _SAME_IN_C},
    **{getattr(np, f"arc{name}"): _in_c(f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{getattr(np, name): _rounding(name) for name in ("floor", "ceil", "trunc")},
    **_COMPARISONS,
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.float_power: operator.pow,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: operator.abs,
    np.invert: operator.invert,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.fmod: _fmod,
    np.sign: _sign,
    np.logaddexp: _logaddexp,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.maximum: lambda a, b: a if a > b or a != a else b,
    np.minimum: lambda a, b: a if a < b or a != a else b,
    np.fmax: lambda a, b: a if a > b or b != b else b,
    np.fmin: lambda a, b: a if a < b or b != b else b,
    np.logical_and: lambda a, b: bool(a) & bool(b),
    np.logical_or: lambda a, b: bool(a) | bool(b),
    np.logical_xor: lambda a, b: bool(a) ^ bool(b),
    np.logical_not: lambda x: not x,
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(cast(x, float)) == math.inf,
    np.isfinite: lambda x: abs(cast(x, float)) < math.inf,
    np.signbit: lambda x: c_function("copysign", 1.0, x) < 0,
    np.heaviside: lambda x, at_zero: at_zero if x == 0 else x if x != x else cast(x > 0, type(x)),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
}


@evaluated
def _plan(ufunc: np.ufunc, *classes: Any) -> tuple[Any, tuple[Any, ...], type]:
    """The function for a ufunc, the classes that its operands get, and the class of its result."""
    if ufunc not in _KERNELS:
        unsupported(f"the ufunc {ufunc.__name__}", "Compute the same with what the manual lists as translated.")
    given = [
        cls if cls in (int, float) else np.dtype(cls if issubclass(cls, np.generic | bool) else int) for cls in classes
    ]
    *operands, result = (dtype.type for dtype in ufunc.resolve_dtypes((*given, None)))
    if ufunc in _COMPARISONS and not issubclass(operands[0], np.floating):  # these are exact for any whole numbers
        operands = list(classes)
    return _KERNELS[ufunc], tuple(operands), result


def ufunc_on_numbers(ufunc: np.ufunc, *numbers: Any) -> Any:
    """A ufunc of one number, or of two."""
    if len(numbers) == 1:
        kernel, classes, result = _plan(ufunc, type(numbers[0]))
        return cast(kernel(as_numpy_number(classes[0], numbers[0])), result)
    a, b = numbers
    kernel, classes, result = _plan(ufunc, type(a), type(b))
    return cast(kernel(as_numpy_number(classes[0], a), as_numpy_number(classes[1], b)), result)


@replaces(str)
def _text(thing: Any = "") -> Any:
    if is_constant(thing):
        return _convert_constant(str, thing)
    if not isinstance(thing, (NUMBERS, datetime.date, datetime.timedelta)):
        unsupported("a string that is made from a container", "Keep the values themselves.")
    return record(Text, "{}", thing)
