"""The element-wise functions of programs, as formulas on SIMD vectors.

Every element goes through the same instructions, so its bits depend on neither its place nor the thread. True is 1 and
false is 0. A NaN in gives a NaN out, as in torch.

To add an element-wise function, with `torch.rsqrt` as the example:

1. Add an entry to FORMULAS, at the end of this file. It takes one to three `Vector`s, and returns one:

       "rsqrt": lambda x: 1.0 / x.llvm("sqrt"),

   A formula runs once, at compile time, and writes code. So it has no `if` on values, but `where(x < 0.0, yes, no)`.
   `kernels.vectors` lists what a `Vector` can do. No other kernel needs editing, and the next run compiles it.
2. Have the rule of the ATen operation use it, in `engines/fused/rules/pointwise.py` or `activations.py`:

       simple_rules(rsqrt=lambda x: x.apply("rsqrt"))

   Gradients are traced from autograd, so they need a rule only if torch has an operation of their own for them, as
   `tanh_backward` is for `tanh`.
3. Add a case to `tests/engines/test_operations.py`, which compares values and gradients with torch's. For an
   approximation, also add its range and error to `tests/engines/test_formulas.py`.

Step 1 is only for speed or accuracy: a rule can also combine existing formulas, at one pass over memory for each. A
function that has no formula and needs the C library goes into `SPECIAL_FUNCTIONS` of `kernels.elementwise` instead.
"""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from rollick.kernels.vectors import Vector, where

TANH_NUMERATOR = (1.0, 0.1338398, 3.4989961e-3, 2.0661264e-5, 1.3419824e-8)
TANH_DENOMINATOR = (1.0, 0.46717301, 2.5890207e-2, 3.2910384e-4, 7.8047304e-7)
"""tanh(x) is x times the ratio of these polynomials in x², within 4e-7 on [-9, 9]. It is a minimax fit."""
TANH_LIMIT = 9.0

_LOG_TWO_HIGH = 355 / 512  # few enough bits for its product with an exponent to be exact
_LOG_TWO_LOW = math.log(2) - _LOG_TWO_HIGH
_FRACTION_BITS = 23  # of a float32. Its exponent lies above them


def _int_constant(like: Vector, number: int) -> ir.Value:
    """A vector of int32, as wide as `like`, with `number` in every element."""
    return like.writer.int_vector([number] * like.writer.width)


def _small_expm1(x: Vector) -> Vector:
    """exp(x) - 1 by Taylor's series, for |x| up to half of log 2."""
    return x * x.polynomial([1 / math.factorial(n) for n in range(1, 8)])


def _exp(x: Vector) -> Vector:
    """exp(x) as 2**power * exp(rest), where `power` is whole and `rest` is small."""
    writer = x.writer
    builder = writer.builder
    limited = x.clamped(-87.0, 89.0)
    rounder = 1.5 * 2**23 + 126  # adding it leaves a whole number in the lowest bits: the biased exponent, less one
    shifted = limited.multiply_add(1 / math.log(2), rounder)
    power = shifted - rounder
    rest = power.multiply_add(-_LOG_TWO_LOW, power.multiply_add(-_LOG_TWO_HIGH, limited))
    bits = builder.shl(builder.bitcast(shifted.value, writer.int_vector), _int_constant(x, _FRACTION_BITS))
    half_scale = Vector(writer, builder.bitcast(bits, writer.float_vector))
    result = _small_expm1(rest).multiply_add(2.0, 2.0) * half_scale
    return where(x < -86.9, 0.0, result)


def _expm1(x: Vector) -> Vector:
    magnitude = abs(x)
    near_zero = _small_expm1(x)
    elsewhere = _exp(x) - 1.0
    return where(magnitude < 0.34, near_zero, elsewhere)


def _log(x: Vector) -> Vector:
    """log(x) as power * log(2) + log(fraction), where `power` is whole and `fraction` lies between √½ and √2."""
    writer = x.writer
    builder = writer.builder
    is_tiny = x < 1e-37  # a subnormal number has no usable exponent, so it is scaled up first
    scaled = where(is_tiny, x * 2.0**30, x)

    bits = builder.bitcast(scaled.value, writer.int_vector)
    root_of_half = _int_constant(x, int(np.float32(math.sqrt(0.5)).view(np.int32)))
    shift = _int_constant(x, _FRACTION_BITS)
    exponent = builder.ashr(builder.sub(bits, root_of_half), shift)
    fraction_bits = builder.sub(bits, builder.shl(exponent, shift))
    fraction = Vector(writer, builder.bitcast(fraction_bits, writer.float_vector))
    power = Vector(writer, builder.sitofp(exponent, writer.float_vector)) - where(is_tiny, 30.0, 0.0)

    ratio = (fraction - 1.0) / (fraction + 1.0)  # the log is twice its area hyperbolic tangent
    series = ratio * (ratio * ratio).polynomial([2 / n for n in (1, 3, 5, 7, 9)])
    if_finite = power.multiply_add(_LOG_TWO_HIGH, power.multiply_add(_LOG_TWO_LOW, series))
    if_positive = where(x < math.inf, if_finite, x)
    otherwise = where(x.equals(0.0), -math.inf, math.nan)
    return where(x > 0.0, if_positive, otherwise)


def _log1p(x: Vector) -> Vector:
    """log(1 + x), corrected for what the rounding of 1 + x loses."""
    rounded = x + 1.0
    log = _log(rounded)
    corrected = log * (x / (rounded - 1.0))
    unless_tiny = where(x > 1e7, log, corrected)
    return where(rounded.equals(1.0), x, unless_tiny)


def _tanh(x: Vector) -> Vector:
    limited = x.clamped(-TANH_LIMIT, TANH_LIMIT)
    square = limited * limited
    fit = limited * square.polynomial(TANH_NUMERATOR) / square.polynomial(TANH_DENOMINATOR)
    # At its limits the fit ends a last bit short of ±1, so there the limit itself is clamped to that.
    return where(square.equals(TANH_LIMIT**2), limited, fit).clamped(-1.0, 1.0)


def _erf(x: Vector) -> Vector:
    """erf(x): Taylor's series near zero, and else formula 7.1.26 of Abramowitz and Stegun (1964), within 1.5e-7."""
    magnitude = abs(x)
    square = x * x
    t = 1.0 / magnitude.multiply_add(0.3275911, 1.0)
    tail = t * t.polynomial([0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * _exp(-square)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    near_zero = x * square.polynomial(taylor)
    elsewhere = (1.0 - tail).llvm("copysign", x)
    return where(magnitude < 0.5, near_zero, elsewhere)


def _box_muller(first: Vector, second: Vector) -> Vector:
    """A standard normal number from two that are uniform on (0, 1]: sqrt(-2 log(first)) * cos(2π second)."""
    angle = (abs(second - 0.5) - 0.25) * (2 * math.pi)  # its sine is that cosine, and it lies within ±π/2
    sine = angle * (angle * angle).polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    radius = abs(_log(first) * -2.0).llvm("sqrt")
    return radius * sine


def _maximum(a: Vector, b: Vector) -> Vector:
    """The larger of two, or NaN if either is."""
    larger = where(a > b, a, b)
    return where(a.is_nan(), a, larger)


def _minimum(a: Vector, b: Vector) -> Vector:
    """The smaller of two, or NaN if either is."""
    smaller = where(a < b, a, b)
    return where(a.is_nan(), a, smaller)


def _elu(x: Vector, negative_scale: Vector, positive_scale: Vector) -> Vector:
    if_positive = x * positive_scale
    otherwise = _expm1(x) * negative_scale
    return where(x > 0.0, if_positive, otherwise)


def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    """start + weight * (end - start), computed from the nearer end, so that both ends are exact."""
    gap = end - start
    from_start = weight.multiply_add(gap, start)
    from_end = (weight - 1.0).multiply_add(gap, end)
    return where(weight < 0.5, from_start, from_end)


def _position(index: Vector, size: Vector, lowest: Vector) -> Vector:
    """The position that an index names on an axis of `size`, where a negative one counts from the end.

    It is NaN for an index that is below `lowest`, or not below `size`.
    """
    from_end = index + size
    from_start = where(index < size, index, math.nan)
    position = where(index < 0.0, from_end, from_start)
    return where(index < lowest, math.nan, position)


FORMULAS: dict[str, Callable[..., Vector]] = {
    # One input
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sqrt": lambda x: x.llvm("sqrt"),
    "floor": lambda x: x.llvm("floor"),
    "trunc": lambda x: x.llvm("trunc"),
    "round": lambda x: x.llvm("rint"),
    "relu": lambda x: where(x < 0.0, 0.0, x),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1.0 / (_exp(-x) + 1.0),
    "erf": _erf,
    # Two inputs
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "maximum": _maximum,
    "minimum": _minimum,
    "eq": lambda a, b: where(a.equals(b), 1.0, 0.0),
    "ne": lambda a, b: where(a.differs_from(b), 1.0, 0.0),
    "lt": lambda a, b: where(a < b, 1.0, 0.0),
    "le": lambda a, b: where(a <= b, 1.0, 0.0),
    "tanh_backward": lambda gradient, y: gradient * (-y).multiply_add(y, 1.0),
    "box_muller": _box_muller,
    # Three inputs
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0.0, gradient),
    "elu": _elu,
    "where": lambda condition, yes, no: where(condition.differs_from(0.0), yes, no),
    "clamp": lambda x, low, high: _minimum(_maximum(x, low), high),
    "multiply_add": lambda a, b, c: a.multiply_add(b, c),
    "lerp": _lerp,
    "position": _position,
}
"""Every formula, by the name that rules give to `Value.apply`. A formula has as many inputs as it has parameters."""
