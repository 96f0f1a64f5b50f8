"""Operations on single numbers, with the result types of Python and of NumPy 2."""

import enum
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rollick.envs.translator import preamble
from rollick.envs.translator.folding import fold
from rollick.envs.translator.frame import Frame
from rollick.envs.translator.functions import call_function, primitive
from rollick.envs.translator.kinds import Constants, Number
from rollick.envs.translator.library import numbers, primitives
from rollick.envs.translator.objects import is_number_dtype
from rollick.envs.translator.refusals import LimitError, RefusalError
from rollick.envs.translator.values import Value, class_of, constant, number

Operator = Callable[..., Any]

COMPARISONS: dict[Operator, str] = {
    operator.eq: "eq",
    operator.ne: "ne",
    operator.lt: "lt",
    operator.le: "le",
    operator.gt: "gt",
    operator.ge: "ge",
}
_PLAIN: dict[Operator, str] = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_BITWISE: dict[Operator, str] = {operator.and_: "and", operator.or_: "or", operator.xor: "xor"}
_TOO_LARGE = "an int needs more than 64 bits"


def _plain_class(value: Value) -> Any:
    return int if issubclass(value.kind.cls, enum.Enum) else value.kind.cls


def _is_pythons(cls: type) -> bool:
    return cls in (bool, int, float)


def as_real(frame: Frame, value: Value) -> str:
    """A number as LLVM's `double`."""
    conversion = "bitcast" if value.kind.is_real else "uitofp" if np.dtype(_plain_class(value)) == "u8" else "sitofp"
    return frame.emit(f"{conversion} i64 {frame.word(value)} to double")


def from_real(frame: Frame, real: str, cls: type) -> Value:
    """A `double` as a float of a class."""
    if cls is np.float32:
        real = frame.emit(f"fpext float {frame.emit(f'fptrunc double {real} to float')} to double")
    return number(cls, frame.emit(f"bitcast double {real} to i64"))


def from_bit(frame: Frame, bit: str, cls: type = bool) -> Value:
    """An `i1` as a bool."""
    return number(cls, frame.emit(f"zext i1 {bit} to i64"))


def is_nonzero(frame: Frame, value: Value) -> str:
    """A number's truth, as an `i1`."""
    if value.kind.is_real:
        return frame.emit(f"fcmp une double {as_real(frame, value)}, 0.0")
    return frame.compute("icmp ne", frame.word(value), 0)


def _wrapped(frame: Frame, word: str, cls: type) -> Value:
    """A word as a whole number of a class, without the bits that don't fit."""
    dtype = np.dtype(cls)
    if dtype.kind == "b":
        return from_bit(frame, frame.compute("icmp ne", word, 0), cls)
    if dtype.itemsize < 8:
        narrow = frame.emit(f"trunc i64 {word} to i{8 * dtype.itemsize}")
        word = frame.emit(f"{'zext' if dtype.kind == 'u' else 'sext'} i{8 * dtype.itemsize} {narrow} to i64")
    return number(cls, word)


def are_number_like(value: Value) -> bool:
    """Whether a value is one of some constants that are numbers too, as the members of an `IntFlag` are."""
    things = [ref.value for ref in value.kind.refs] if isinstance(value.kind, Constants) else []
    return bool(things) and all(isinstance(thing, enum.Enum) and isinstance(thing, int | float) for thing in things)


def _plain_number(member: Any) -> int | float:
    return float(member) if isinstance(member, float) else int(member)


def cast(frame: Frame, value: Value, cls: Any) -> Value:
    """A number as one of another class, as `astype` converts it."""
    if are_number_like(value):
        return cast(frame, fold(frame, _plain_number, [value]), cls)
    if not isinstance(value.kind, Number):
        frame.fail(TypeError, f"a number is needed, not {class_of(value.kind).__name__}")
    if value.kind.cls is cls:
        return value
    dtype = np.dtype(cls)
    if not is_number_dtype(dtype):
        raise RefusalError(f"numbers of the dtype {dtype}", "Use float32 or float64.")
    if value.is_constant and (dtype.kind in "fb" or not value.kind.is_real or abs(value.constant) < 2**63):
        whole = value.constant if dtype.kind in "fb" or not value.kind.is_real else int(value.constant)
        with np.errstate(all="ignore"):
            return constant(cls(np.asarray(whole).astype(dtype)[()]))
    if dtype.kind == "f":
        return from_real(frame, as_real(frame, value), cls)
    if dtype.kind == "b":
        return from_bit(frame, is_nonzero(frame, value), cls)
    word = _truncated(frame, as_real(frame, value), dtype) if value.kind.is_real else frame.word(value)
    return _wrapped(frame, word, cls)


def _truncated(frame: Frame, real: str, dtype: np.dtype[Any]) -> str:
    """A float's whole part. What doesn't fit the register that NumPy uses becomes what this processor makes of it."""
    word = frame.emit(f"call i64 @llvm.fptosi.sat.i64.f64(double {real})")
    if dtype == "u8":
        large = frame.emit(f"call i64 @llvm.fptoui.sat.i64.f64(double {real})")
        word = frame.emit(f"select i1 {frame.emit(f'fcmp ogt double {real}, 0.0')}, i64 {large}, i64 {word}")
    lowest = -(2.0**63) if dtype.itemsize == 8 or dtype == "u4" else -(2.0**31)
    highest = 2.0**64 if dtype == "u8" else -lowest
    with np.errstate(invalid="ignore"):
        beyond = [int(np.array(number).astype(dtype).astype(np.int64)) for number in (-np.inf, np.inf, np.nan)]
    tests = (f"olt double {real}, {lowest:.1f}", f"oge double {real}, {highest:.1f}", f"uno double {real}, 0.0")
    for test, instead in zip(tests, beyond, strict=True):
        word = frame.emit(f"select i1 {frame.emit(f'fcmp {test}')}, i64 {instead}, i64 {word}")
    return word


@primitive(primitives.cast)
def _cast(frame: Frame, value: Value, cls: Value) -> Value:
    return frame.by_kinds([value, cls], lambda ones: cast(frame, ones[0], ones[1].constant), constants=True)


@primitive(primitives.c_function)
def _c_function(frame: Frame, name: Value, *args: Value) -> Value:
    symbol = f"llvm.{name.constant}.f64" if name.constant in preamble.EXACT else name.constant
    frame.program.uses_float32 |= any(arg.kind.family is np.float32 for arg in args)
    reals = ", ".join(f"double {as_real(frame, cast(frame, arg, float))}" for arg in args)
    return from_real(frame, frame.emit(f"call double @{symbol}({reals})"), float)


def _result_class(frame: Frame, operation: Operator, *operands: Value) -> Any:
    """The class that Python gives the result."""
    try:
        with np.errstate(all="ignore"):
            return type(operation(*(_plain_class(operand)(1) for operand in operands)))
    except TypeError as error:
        frame.fail(TypeError, str(error))


def unary(frame: Frame, operation: Operator, value: Value) -> Value:
    """`-x`, `+x`, `~x` or `abs(x)`."""
    if value.is_constant:
        return fold(frame, operation, [value])
    cls = _result_class(frame, operation, value)
    value = cast(frame, value, cls)
    if operation is operator.pos:
        return value
    if value.kind.is_real:
        real = as_real(frame, value)
        instruction = (
            f"fneg double {real}" if operation is operator.neg else f"call double @llvm.fabs.f64(double {real})"
        )
        return from_real(frame, frame.emit(instruction), cls)
    word = value.words[0]
    if operation is operator.invert:
        return _wrapped(frame, frame.compute("xor", word, 1 if cls is np.bool_ else -1), cls)
    if operation is operator.abs and np.dtype(cls).kind != "i":
        return value
    negated = _on_integers(frame, operator.sub, constant(cls(0)), value)
    if operation is operator.neg:
        return negated
    return number(cls, _select(frame, frame.compute("icmp slt", word, 0), negated.words[0], word))


def _select(frame: Frame, condition: str, yes: str | int, no: str | int) -> str:
    return frame.emit(f"select i1 {condition}, i64 {yes}, i64 {no}")


def binary(frame: Frame, operation: Operator, a: Value, b: Value) -> Value:
    """An operator or a comparison on two numbers."""
    cls = _result_class(frame, operation, a, b)
    is_real = issubclass(cls, float | np.floating)
    # NumPy's power may differ from the C library's in the last bit, and folding must change nothing.
    if a.is_constant and b.is_constant and not (operation is operator.pow and is_real and cls is not float):
        return fold(frame, operation, [a, b])
    if operation in COMPARISONS:
        return from_bit(frame, _compare(frame, COMPARISONS[operation], a, b), cls)

    divides = operation in (operator.truediv, operator.floordiv, operator.mod)
    if divides and _is_pythons(cls) and not (b.is_constant and b.constant):
        frame.fail_if(frame.emit(f"xor i1 {is_nonzero(frame, b)}, true"), ZeroDivisionError, "division by zero")
    if is_real:
        return _on_reals(frame, operation, cast(frame, a, cls), cast(frame, b, cls))
    return _on_integers(frame, operation, _operand(frame, a, cls), _operand(frame, b, cls))


def _operand(frame: Frame, value: Value, cls: type) -> Value:
    """A whole number as an operand of a class. NumPy refuses a Python int that doesn't fit."""
    if value.kind.cls is int and cls is not int and np.dtype(cls) != "i8":
        return call_function(frame, numbers.as_numpy_number, [constant(cls), value])
    return cast(frame, value, cls)


def _compare(frame: Frame, relation: str, a: Value, b: Value) -> str:
    if a.kind.is_real or b.kind.is_real:
        cls = np.result_type(_plain_class(a)(1), _plain_class(b)(1)).type
        left, right = (as_real(frame, cast(frame, operand, cls)) for operand in (a, b))
        return frame.emit(f"fcmp {'une' if relation == 'ne' else f'o{relation}'} double {left}, {right}")
    predicate = relation if relation in ("eq", "ne") else f"s{relation}"
    is_unsigned = [np.dtype(_plain_class(operand)) == "u8" for operand in (a, b)]
    if not any(is_unsigned):
        return frame.compute(f"icmp {predicate}", frame.word(a), frame.word(b))
    pairs = zip((a, b), is_unsigned, strict=True)
    left, right = (frame.emit(f"{'zext' if flag else 'sext'} i64 {frame.word(x)} to i128") for x, flag in pairs)
    return frame.emit(f"icmp {predicate} i128 {left}, {right}")


def _on_reals(frame: Frame, operation: Operator, a: Value, b: Value) -> Value:
    """A float32 result is worked out in float64 and rounded, which gives the same bits."""
    cls = a.kind.cls
    frame.program.uses_float32 |= cls is np.float32
    if operation in _PLAIN or operation is operator.truediv:
        name = _PLAIN.get(operation, "div")
        return from_real(frame, frame.emit(f"f{name} double {as_real(frame, a)}, {as_real(frame, b)}"), cls)
    if operation is operator.pow:
        return call_function(frame, numbers.power_of_reals, [a, b])
    function = numbers.remainder_of_reals if operation is operator.mod else numbers.quotient_of_reals
    return cast(frame, call_function(frame, function, [cast(frame, x, np.float64) for x in (a, b)]), cls)


def _on_integers(frame: Frame, operation: Operator, a: Value, b: Value) -> Value:
    cls = a.kind.cls
    left = frame.word(a)
    right = frame.word(b)
    is_checked = cls is int and not frame.source.is_unchecked
    if operation in _BITWISE:
        return number(cls, frame.compute(_BITWISE[operation], left, right))
    if operation in _PLAIN and is_checked:
        both = frame.emit(f"call {{i64, i1}} @llvm.s{_PLAIN[operation]}.with.overflow.i64(i64 {left}, i64 {right})")
        frame.fail_if(frame.emit(f"extractvalue {{i64, i1}} {both}, 1"), LimitError, _TOO_LARGE)
        return number(cls, frame.emit(f"extractvalue {{i64, i1}} {both}, 0"))
    if operation in _PLAIN:
        return _wrapped(frame, frame.compute(_PLAIN[operation], left, right), cls)
    if operation is operator.pow:
        return call_function(frame, numbers.power_of_integers, [a, b])
    is_signed = np.dtype(cls).kind == "i"
    if operation in (operator.floordiv, operator.mod):
        return _wrapped(frame, _divide(frame, operation, left, right, is_signed), cls)

    if is_checked:
        frame.fail_if(frame.compute("icmp slt", right, 0), ValueError, "negative shift count")
    is_far = frame.compute("icmp ugt", right, 63)
    count = _select(frame, is_far, 63, right)
    if operation is operator.rshift and is_signed:
        return number(cls, frame.compute("ashr", left, count))
    shifted = _select(frame, is_far, 0, frame.compute("lshr" if operation is operator.rshift else "shl", left, count))
    if is_checked:
        frame.fail_if(frame.compute("icmp ne", frame.compute("ashr", shifted, count), left), LimitError, _TOO_LARGE)
    return _wrapped(frame, shifted, cls)


def _divide(frame: Frame, operation: Operator, left: str, right: str, is_signed: bool) -> str:
    """`//` or `%`, rounding down. By zero, both give 0, as in NumPy."""
    is_zero = frame.compute("icmp eq", right, 0)
    if not is_signed:
        divisor = _select(frame, is_zero, 1, right)
        return _select(frame, is_zero, 0, frame.compute("urem" if operation is operator.mod else "udiv", left, divisor))
    # The processor traps at a divisor of 0, and for the least number at one of -1. Both are dealt with as products.
    is_product = frame.emit(f"or i1 {is_zero}, {frame.compute('icmp eq', right, -1)}")
    divisor = _select(frame, is_product, 1, right)
    rest = frame.compute("srem", left, divisor)
    signs_differ = frame.compute("icmp slt", frame.compute("xor", rest, divisor), 0)
    rounds_down = frame.emit(f"and i1 {signs_differ}, {frame.compute('icmp ne', rest, 0)}")
    if operation is operator.mod:
        return frame.compute("add", rest, _select(frame, rounds_down, divisor, 0))
    quotient = frame.compute("sub", frame.compute("sdiv", left, divisor), _select(frame, rounds_down, 1, 0))
    return _select(frame, is_product, frame.compute("mul", left, right), quotient)
