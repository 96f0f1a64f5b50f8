"""The element-wise functions of programs, as formulas on SIMD vectors.

Every element goes through the same instructions, so its bits depend on neither its place nor the thread. True is 1 and
false is 0. A NaN in gives a NaN out, as in torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from rollick.kernels.simd import INT32, Code

TANH_NUMERATOR = (1.0, 0.1338398, 3.4989961e-3, 2.0661264e-5, 1.3419824e-8)
TANH_DENOMINATOR = (1.0, 0.46717301, 2.5890207e-2, 3.2910384e-4, 7.8047304e-7)
"""tanh(x) is x times the ratio of these polynomials in x², within 4e-7 on [-9, 9]. It is a minimax fit."""

_LOG_TWO_HIGH = 355 / 512  # few enough bits for its product with an exponent to be exact
_LOG_TWO_LOW = math.log(2) - _LOG_TWO_HIGH


class Vector:
    """A vector of floats in the code that is being written. Arithmetic on it writes more code."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code = code
        self.value = value

    def of(self, other: "Vector | float") -> Any:
        """The LLVM value of another vector, or of a number in every lane."""
        if isinstance(other, Vector):
            return other.value
        return self.code.floats([float(np.float32(other))] * self.code.lanes)

    def _apply(self, name: str, *args: "Vector | float") -> "Vector":
        return Vector(self.code, getattr(self.code.builder, name)(*map(self.of, args)))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply("fadd", self, other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply("fsub", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._apply("fsub", other, self)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply("fmul", self, other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._apply("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._apply("fdiv", other, self)

    def __neg__(self) -> "Vector":
        return self._apply("fneg", self)

    def builtin(self, name: str, *others: "Vector") -> "Vector":
        """One of LLVM's own functions, such as "sqrt"."""
        code = self.code
        return Vector(code, code.call(f"llvm.{name}.v{code.lanes}f32", code.floats, self.value, *map(self.of, others)))

    def times_plus(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        return Vector(self.code, self.code.multiply_add(self.value, self.of(factor), self.of(addend)))

    def test(self, relation: str, other: "Vector | float", yes: "Vector | float", no: "Vector | float") -> "Vector":
        """`yes` where the relation holds, and else `no`. With a NaN, only "!=" holds."""
        builder = self.code.builder
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        return Vector(
            self.code, builder.select(compare(relation, self.value, self.of(other)), self.of(yes), self.of(no))
        )

    def clamped(self, low: float, high: float) -> "Vector":
        raised = self.test("<", low, low, self)
        return raised.test(">", high, high, raised)

    def polynomial(self, coefficients: Sequence[float]) -> "Vector":
        """With the constant term first."""
        total = Vector(self.code, self.of(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total


def _whole_numbers(code: Code, number: int) -> Any:
    return ir.VectorType(INT32, code.lanes)([number] * code.lanes)


def _small_expm1(x: Vector) -> Vector:
    """Taylor's series, for |x| up to half of log 2."""
    return x * x.polynomial([1 / math.factorial(n) for n in range(1, 8)])


def _exp(x: Vector) -> Vector:
    code, builder = x.code, x.code.builder
    held = x.clamped(-87.0, 89.0)
    rounder = 1.5 * 2**23 + 126  # adding it leaves a whole number in the lowest bits: the biased exponent, less one
    shifted = held.times_plus(1 / math.log(2), rounder)
    power = shifted - rounder
    rest = power.times_plus(-_LOG_TWO_LOW, power.times_plus(-_LOG_TWO_HIGH, held))
    bits = builder.shl(builder.bitcast(shifted.value, _whole_numbers(code, 0).type), _whole_numbers(code, 23))
    half_scale = Vector(code, builder.bitcast(bits, code.floats))
    return x.test("<", -86.9, 0.0, _small_expm1(rest).times_plus(2.0, 2.0) * half_scale)


def _expm1(x: Vector) -> Vector:
    return x.builtin("fabs").test("<", 0.34, _small_expm1(x), _exp(x) - 1.0)


def _log(x: Vector) -> Vector:
    code, builder = x.code, x.code.builder
    normal = x.test("<", 1e-37, x * 2.0**30, x)
    bits = builder.bitcast(normal.value, _whole_numbers(code, 0).type)
    root_of_half = _whole_numbers(code, int(np.float32(math.sqrt(0.5)).view(np.int32)))
    exponent = builder.ashr(builder.sub(bits, root_of_half), _whole_numbers(code, 23))
    fraction = Vector(
        code, builder.bitcast(builder.sub(bits, builder.shl(exponent, _whole_numbers(code, 23))), code.floats)
    )
    power = Vector(code, builder.sitofp(exponent, code.floats)) - x.test("<", 1e-37, 30.0, 0.0)
    ratio = (fraction - 1.0) / (fraction + 1.0)  # the log is twice its area hyperbolic tangent
    series = ratio * (ratio * ratio).polynomial([2 / n for n in (1, 3, 5, 7, 9)])
    finite = power.times_plus(_LOG_TWO_HIGH, power.times_plus(_LOG_TWO_LOW, series))
    return x.test(">", 0.0, x.test("<", math.inf, finite, x), x.test("==", 0.0, -math.inf, math.nan))


def _log1p(x: Vector) -> Vector:
    rounded = x + 1.0
    log = _log(rounded)
    return rounded.test("==", 1.0, x, x.test(">", 1e7, log, log * (x / (rounded - 1.0))))


def _tanh(x: Vector) -> Vector:
    held = x.clamped(-9.0, 9.0)
    square = held * held
    fit = held * square.polynomial(TANH_NUMERATOR) / square.polynomial(TANH_DENOMINATOR)
    return square.test("==", 81.0, held, fit).clamped(-1.0, 1.0)  # the fit itself ends a last bit short of 1


def _erf(x: Vector) -> Vector:
    """Taylor's series near zero, and else formula 7.1.26 of Abramowitz and Stegun (1964), within 1.5e-7."""
    size, square = x.builtin("fabs"), x * x
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    t = 1.0 / size.times_plus(0.3275911, 1.0)
    tail = t * t.polynomial([0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * _exp(-square)
    return size.test("<", 0.5, x * square.polynomial(terms), (1.0 - tail).builtin("copysign", x))


def _box_muller(first: Vector, second: Vector) -> Vector:
    """A standard normal number from two that are uniform on (0, 1]."""
    angle = ((second - 0.5).builtin("fabs") - 0.25) * (2 * math.pi)  # its sine is the cosine of a turn times `second`
    sine = angle * (angle * angle).polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return (_log(first) * -2.0).builtin("fabs").builtin("sqrt") * sine


def _maximum(a: Vector, b: Vector) -> Vector:
    return a.test("!=", a, a, a.test(">", b, a, b))


def _minimum(a: Vector, b: Vector) -> Vector:
    return a.test("!=", a, a, a.test("<", b, a, b))


def _lerp(start: Vector, end: Vector, share: Vector) -> Vector:
    gap = end - start
    return share.test("<", 0.5, share.times_plus(gap, start), (share - 1.0).times_plus(gap, end))


def _position(index: Vector, size: Vector, lowest: Vector) -> Vector:
    """An index from `lowest` up, where a negative one counts from the end. NaN if it is out of range."""
    return index.test("<", lowest, math.nan, index.test("<", 0.0, index + size, index.test("<", size, index, math.nan)))


FORMULAS: dict[str, Callable[..., Vector]] = {
    "neg": lambda x: -x,
    "abs": lambda x: x.builtin("fabs"),
    "sqrt": lambda x: x.builtin("sqrt"),
    "floor": lambda x: x.builtin("floor"),
    "trunc": lambda x: x.builtin("trunc"),
    "round": lambda x: x.builtin("rint"),
    "relu": lambda x: x.test("<", 0.0, 0.0, x),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1.0 / (_exp(-x) + 1.0),
    "erf": _erf,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "maximum": _maximum,
    "minimum": _minimum,
    "eq": lambda a, b: a.test("==", b, 1.0, 0.0),
    "ne": lambda a, b: a.test("!=", b, 1.0, 0.0),
    "lt": lambda a, b: a.test("<", b, 1.0, 0.0),
    "le": lambda a, b: a.test("<=", b, 1.0, 0.0),
    "tanh_backward": lambda slope, y: slope * (-y).times_plus(y, 1.0),
    "box_muller": _box_muller,
    "threshold_backward": lambda slope, x, edge: x.test("<=", edge, 0.0, slope),
    "elu": lambda x, below, above: x.test(">", 0.0, x * above, _expm1(x) * below),
    "where": lambda condition, yes, no: condition.test("!=", 0.0, yes, no),
    "clamp": lambda x, low, high: _minimum(_maximum(x, low), high),
    "multiply_add": lambda a, b, c: a.times_plus(b, c),
    "lerp": _lerp,
    "position": _position,
}
