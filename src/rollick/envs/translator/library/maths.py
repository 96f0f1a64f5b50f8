"""The module `math`."""

import math
from typing import Any

from rollick.envs.translator.library.numbers import NUMBERS, REALS, to_float, to_int
from rollick.envs.translator.library.primitives import c_function
from rollick.envs.translator.library.registry import replaces

_MAY_OVERFLOW = ("exp", "exp2", "expm1", "sinh", "cosh", "pow", "tgamma", "lgamma")


def _checked(name: str, x: Any, y: Any = None) -> Any:
    """A function of C's library, with Python's errors for a result that isn't finite."""
    x = to_float(x)
    y = None if y is None else to_float(y)
    result = c_function(name, x) if y is None else c_function(name, x, y)
    if not abs(result) < math.inf:
        if result != result and x == x and (y is None or y == y):
            raise ValueError("math domain error")
        if abs(x) < math.inf and (y is None or abs(y) < math.inf):
            if name in _MAY_OVERFLOW and x != 0:
                raise OverflowError("math range error")
            raise ValueError("math domain error")
    return result


def _replace_with_c(name: str, in_c: str) -> None:
    replaces(getattr(math, name))(lambda *numbers: _checked(in_c, *numbers))


for _name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
    _replace_with_c(_name, _name)
for _name in ("exp", "exp2", "expm1", "log2", "log10", "log1p", "sqrt", "cbrt", "erf", "erfc", "lgamma"):
    _replace_with_c(_name, _name)
for _name in ("pow", "fmod", "fabs", "copysign", "nextafter"):
    _replace_with_c(_name, _name)
_replace_with_c("gamma", "tgamma")


@replaces(math.log)
def _log(x: Any, base: Any = None) -> Any:
    return _checked("log", x) if base is None else _checked("log", x) / _checked("log", base)


def _whole(name: str, x: Any) -> Any:
    return to_int(x if isinstance(x, NUMBERS) and not isinstance(x, REALS) else c_function(name, to_float(x)))


replaces(math.floor)(lambda x: _whole("floor", x))
replaces(math.ceil)(lambda x: _whole("ceil", x))
replaces(math.trunc)(lambda x: _whole("trunc", x))
replaces(math.isnan)(lambda x: to_float(x) != to_float(x))
replaces(math.isinf)(lambda x: abs(to_float(x)) == math.inf)
replaces(math.isfinite)(lambda x: abs(to_float(x)) < math.inf)
replaces(math.radians)(lambda x: to_float(x) * (math.pi / 180))
replaces(math.degrees)(lambda x: to_float(x) * (180 / math.pi))


@replaces(math.hypot)
def _hypot(*coordinates: Any) -> Any:
    return _length(coordinates)


def _length(coordinates: Any) -> Any:
    """A sum of squares is exact for whole numbers, where ties between distances are common."""
    total = 0.0
    for x in coordinates:
        total += to_float(x) * to_float(x)
    if 1e-290 < total < 1e290:
        return c_function("sqrt", total)
    length = 0.0
    for x in coordinates:
        length = c_function("hypot", length, to_float(x))
    return length


@replaces(math.dist)
def _dist(p: Any, q: Any) -> Any:
    return _length(tuple(to_float(a) - to_float(b) for a, b in zip(p, q, strict=True)))


@replaces(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a = to_float(a)
    b = to_float(b)
    gap = abs(a - b)
    return a == b or (gap < math.inf and gap <= max(to_float(rel_tol) * max(abs(a), abs(b)), to_float(abs_tol)))


@replaces(math.modf)
def _modf(x: Any) -> Any:
    whole = c_function("trunc", to_float(x))
    return c_function("copysign", 0.0 if abs(whole) == math.inf else to_float(x) - whole, to_float(x)), whole


@replaces(math.prod)
def _prod(numbers: Any, *, start: Any = 1) -> Any:
    for x in numbers:
        start = start * x
    return start


def rounded_off(a: Any, b: Any) -> Any:
    """What the sum of two numbers loses, as a float, of the exact one."""
    x = to_float(a)
    y = to_float(b)
    total = x + y
    return (x - total) + y if abs(x) >= abs(y) else (y - total) + x


@replaces(math.fsum)
def _fsum(numbers: Any) -> Any:
    """Neumaier's compensated sum, which is within rounding of the exact one."""
    total = 0.0
    lost = 0.0
    for item in numbers:
        x = to_float(item)
        lost += rounded_off(total, x)
        total += x
    return total + lost if abs(total) < math.inf else total


@replaces(math.gcd)
def _gcd(*numbers: Any) -> Any:
    divisor = 0
    for item in numbers:
        rest = abs(to_int(item))
        while rest:
            divisor, rest = rest, divisor % rest
    return divisor


@replaces(math.isqrt)
def _isqrt(n: Any) -> Any:
    root = to_int(_checked("sqrt", n))
    return root - 1 if root * root > n else root


@replaces(math.factorial)
def _factorial(n: Any) -> Any:
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    return _prod(range(2, n + 1))


@replaces(math.comb)
def _comb(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    ways = int(k <= n)
    for i in range(min(k, n - k)):
        ways = ways * (to_int(n) - i) // (i + 1)
    return ways
