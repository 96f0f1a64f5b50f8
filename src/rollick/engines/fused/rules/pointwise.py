"""Arithmetic, comparisons, casts and elementary functions."""

import functools
import math

import torch

from rollick.engines.fused.graph import UntraceableError, Value
from rollick.engines.fused.rules.registry import Call, rule, simple_rules

Number = Value | float
"""An argument that torch may give as a tensor or as a plain number."""

_LARGE = 1e9  # beside its square, 1 doesn't count
_WINITZKI = 0.147  # the constant of his approximation to erf
_ERFC_FIT = (
    0.51079138, 0.68716106, 0.55893851, 0.14573625, -0.17184793, -0.10294061, 0.095140701, 0.048117499, -0.058547193,
)  # fmt: skip
"""With t = 1 / (1 + x / 2), erfc(x) is t exp(-x²) times this polynomial in t - 1/2. It is fitted for x up to 10."""


def _applied(name: str, x: Value, *others: Number) -> Value:
    return x.apply(name, *others)


# The kernels have an element-wise function with the same name and arguments for each of these.
_AS_THEY_ARE = (
    "neg abs sqrt floor trunc relu exp expm1 log log1p tanh sigmoid erf mul maximum minimum eq ne lt le "
    "tanh_backward threshold_backward where lerp fmod atan2 sin cos tan asin acos lgamma digamma"
)
simple_rules(**{name: functools.partial(_applied, name) for name in _AS_THEY_ARE.split()})


def sign(x: Value) -> Value:
    """-1, 0 or 1, by the sign of each element."""
    return (x > 0) - (x < 0)


def truth(x: Value) -> Value:
    """1 where an element isn't zero, and else 0."""
    return x if x.dtype is torch.bool else x.apply("ne", 0)


def is_finite(x: Value) -> Value:
    """1 where an element is neither infinite nor NaN, and else 0."""
    return abs(x) < math.inf


def reciprocal_root(x: Value) -> Value:
    """1 / sqrt(x)."""
    return 1 / x.apply("sqrt")


def _clamp(x: Value, low: Number | None = None, high: Number | None = None) -> Value:
    if low is not None and high is not None:
        return x.apply("clamp", low, high)
    if low is not None:
        return x.apply("maximum", low)
    if high is not None:
        return x.apply("minimum", high)
    return x


def _floor_divide(a: Value, b: Number) -> Value:
    rest = a.apply("fmod", b)
    quotient = ((a - rest) / b).apply("round") - (rest * b < 0)
    return a.graph.apply("eq", b, 0).choose(a / b, quotient)


def _remainder(a: Value, b: Number) -> Value:
    rest = a.apply("fmod", b)
    return (rest * b < 0).choose(rest + b, rest)


def _divide(a: Value, b: Number, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return a / b if rounding_mode is None else (a / b).apply("trunc")


def power(x: Value, exponent: Number) -> Value:
    """`x ** exponent`. Common constant exponents avoid the slow general function."""
    known = exponent.number if isinstance(exponent, Value) else exponent
    if known in (-2, -1, -0.5):
        return 1 / power(x, -known)
    if known in (2, 3, 4):
        return power(x, known - 1) * x
    if known == 1:
        return x
    if known == 0.5:
        return x.apply("sqrt")
    if known == 0:
        return x.graph.constant(1).expand(x.shape)
    return x.apply("pow", exponent)


def _round(x: Value, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).apply("round") * scale
    return (x * scale).apply("round") / scale


def _erfc(x: Value) -> Value:
    """The complementary error function. Its tail keeps its relative accuracy, which 1 - erf(x) would lose."""
    t = 1 / abs(x).apply("multiply_add", 0.5, 1)
    factor = x.graph.constant(_ERFC_FIT[-1])
    for coefficient in reversed(_ERFC_FIT[:-1]):
        factor = factor.apply("multiply_add", t - 0.5, coefficient)
    tail = t * factor * (-x * x).apply("exp")
    return (x < 0).choose(2 - tail, tail)


def _inverse_erf(x: Value) -> Value:
    """Winitzki's approximation, and two of Newton's steps."""
    size = abs(x)
    log = (-size).apply("log1p") + size.apply("log1p")
    middle = log / 2 + 2 / (math.pi * _WINITZKI)
    ratio = abs(log) / _WINITZKI
    y = (ratio / ((middle * middle + ratio).apply("sqrt") + middle)).apply("sqrt")
    for _ in range(2):
        excess = (size < 0.5).choose(y.apply("erf") - size, (1 - size) - _erfc(y))
        y = y - excess * (y * y).apply("exp") * (math.sqrt(math.pi) / 2)
    return sign(x) * size.apply("eq", 1).choose(math.inf, y)


def _asinh(x: Value) -> Value:
    near = (abs(x) + x * x / (1 + (x * x + 1).apply("sqrt"))).apply("log1p")
    return sign(x) * (abs(x) > _LARGE).choose(abs(x).apply("log") + math.log(2), near)


def _acosh(x: Value) -> Value:
    near = (x - 1 + (x - 1).apply("sqrt") * (x + 1).apply("sqrt")).apply("log1p")
    return (x > _LARGE).choose(x.apply("log") + math.log(2), near)


def _hypot(a: Value, b: Value) -> Value:
    scale = abs(a).apply("maximum", abs(b)).apply("clamp", 1e-30, 1e30)  # so that no square leaves float32
    length = (power(a / scale, 2) + power(b / scale, 2)).apply("sqrt") * scale
    return (abs(a).apply("eq", math.inf) + abs(b).apply("eq", math.inf)).choose(math.inf, length)


def _unless_nan(name: str, a: Value, b: Value) -> Value:
    """The function `name` of both, or where one is NaN the other."""
    return a.apply("ne", a).choose(b, b.apply("ne", b).choose(a, a.apply(name, b)))


def _nan_to_num(x: Value, nan: float | None = None, high: float | None = None, low: float | None = None) -> Value:
    largest = torch.finfo(torch.float32).max
    high = largest if high is None else high
    low = -largest if low is None else low
    ends = (x > 0).choose(high, low)
    return is_finite(x).choose(x, x.apply("ne", x).choose(nan or 0.0, ends))


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = a.apply("eq", b).choose(0, abs(a - b))  # equal infinities have no difference
    return a.apply("maximum", b) + (-gap).apply("exp").apply("log1p")


def _x_times(log: str, x: Value, y: Number) -> Value:
    """x times that logarithm of y. It is 0 where x is, unless y is NaN."""
    y = x.graph.lift(y)
    return x.apply("eq", 0).choose(y.apply("ne", y).choose(y, 0), x * y.apply(log))


def _logit(x: Value, eps: float | None = None) -> Value:
    clamped = x if eps is None else x.apply("clamp", eps, 1 - eps)
    return (clamped / (1 - clamped)).apply("log")


def _logit_backward(grad: Value, x: Value, eps: float | None = None) -> Value:
    inside = (x >= (eps or 0)) * (x <= 1 - (eps or 0))
    return inside.choose(grad / (x * (1 - x)), math.nan if eps is None else 0)


simple_rules(
    sub=lambda a, b, alpha=1: a - a.graph.lift(b) * alpha,
    rsub=lambda a, b, alpha=1: a.graph.lift(b) - a * alpha,
    div=_divide,
    floor_divide=_floor_divide,
    remainder=_remainder,
    pow=power,
    reciprocal=lambda x: 1 / x,
    rsqrt=reciprocal_root,
    addcmul=lambda x, a, b, value=1: x + a * b * value,
    addcdiv=lambda x, a, b, value=1: x + a / b * value,
    ceil=lambda x: -(-x).apply("floor"),
    frac=lambda x: x - x.apply("trunc"),
    sign=sign,
    sgn=sign,
    gt=lambda a, b: a > b,
    ge=lambda a, b: a >= b,
    isnan=lambda x: x.apply("ne", x),
    isinf=lambda x: abs(x).apply("eq", math.inf),
    isposinf=lambda x: x.apply("eq", math.inf),
    isneginf=lambda x: x.apply("eq", -math.inf),
    nan_to_num=_nan_to_num,
    logical_not=lambda x: x.apply("eq", 0),
    logical_and=lambda a, b: truth(a) * truth(b),
    logical_or=lambda a, b: truth(a).apply("maximum", truth(b)),
    logical_xor=lambda a, b: truth(a).apply("ne", truth(b)),
    clamp=_clamp,
    clamp_min=lambda x, low: x.apply("maximum", low),
    clamp_max=lambda x, high: x.apply("minimum", high),
    masked_fill=lambda x, mask, value: mask.choose(value, x),
    log2=lambda x: x.apply("log") / math.log(2),
    log10=lambda x: x.apply("log") / math.log(10),
    exp2=lambda x: x.graph.apply("pow", 2, x),
    erfc=_erfc,
    erfinv=_inverse_erf,
    round=_round,
    hypot=_hypot,
    fmax=functools.partial(_unless_nan, "maximum"),
    fmin=functools.partial(_unless_nan, "minimum"),
    deg2rad=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    special_entr=lambda x: (x < 0).choose(-math.inf, -_x_times("log", x, x)),
    native_dropout_backward=lambda grad, kept, scale: grad * kept * scale,
    atan=lambda x: x.apply("atan2", 1),
    sinh=lambda x: (x.apply("expm1") - (-x).apply("expm1")) / 2,
    cosh=lambda x: (x.apply("exp") + (-x).apply("exp")) / 2,
    atanh=lambda x: (x.apply("log1p") - (-x).apply("log1p")) / 2,
    asinh=_asinh,
    acosh=_acosh,
    logaddexp=_log_add_exp,
    xlogy=functools.partial(_x_times, "log"),
    special_xlog1py=functools.partial(_x_times, "log1p"),
    logit=_logit,
    logit_backward=_logit_backward,
    sigmoid_backward=lambda grad, y: grad * (1 - y) * y,
)


@rule("add")
def _add(call: Call, a: Value, b: Number, alpha: float = 1) -> Value:
    result = call.graph.lift(a) + call.graph.lift(b) * alpha
    return truth(result) if call.result.dtype is torch.bool else result


@rule("polygamma")
def _polygamma(call: Call, order: int, x: Value) -> Value:
    if order > 1:
        raise UntraceableError(f"it uses polygamma of order {order}")
    return x.apply("trigamma" if order else "digamma")


@rule("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
def _bitwise(call: Call, a: Value, *others: Number) -> Value:
    name = call.operation.overloadpacket.__name__.rstrip("_")
    if call.result.dtype is not torch.bool:
        raise UntraceableError(f"it uses {name} on whole numbers")
    formula = {"bitwise_not": "eq", "bitwise_and": "mul", "bitwise_or": "maximum", "bitwise_xor": "ne"}[name]
    return a.apply(formula, *(others or [0]))


def cast(x: Value, dtype: torch.dtype | None) -> Value:
    """The numbers that `x` would hold as a tensor of `dtype`. With None, they stay as they are."""
    if dtype is None:
        return x
    if dtype is torch.bool:
        return truth(x)
    if x.dtype is not None and x.dtype.is_floating_point and not dtype.is_floating_point:
        return x.apply("trunc")
    return x


@rule("_to_copy", "clone", "lift_fresh_copy")
def _to_copy(call: Call, x: Value, **options: object) -> Value:
    return cast(x, call.result.dtype)


@rule("copy", "fill")
def _copy(call: Call, target: Value, source: Number, non_blocking: bool = False) -> Value:
    if not isinstance(source, Value):
        source = torch.tensor(source).to(call.result.dtype).item()
    return cast(call.graph.lift(source), call.result.dtype).expand(target.shape)


@rule("zero")
def _zero(call: Call, target: Value) -> Value:
    return call.graph.constant(0).expand(target.shape)
