"""One draw from each of NumPy's distributions, with NumPy's checks of the parameters.

Where Numba has NumPy's algorithm in plain Python, that is called. A `RandomState` keeps older algorithms for normal and
exponential numbers, so whatever builds on those asks its source for them.
"""

import math
from typing import Any, Protocol

import numba
import numpy as np
from numba.np.random import distributions, generator_core

from rollick.envs.translator.library.random_bits import Bits
from rollick.envs.translator.library.registry import replaces

_LARGEST_RATE = 9.223372006484771e18
_TINY_BETA_SHAPE = 3e-103

# NumPy 2.5 corrected a constant in its algorithm for large binomial draws, but kept the old one for a `RandomState`.
if np.lib.NumpyVersion(np.__version__) >= "2.5.0":
    from numba.cpython._binomial import make_binomial_btpe
    from numba.np.random.legacy import _binomial_btpe_squeeze

    _legacy_btpe = make_binomial_btpe(generator_core.next_double, _binomial_btpe_squeeze)
else:
    _legacy_btpe = distributions.random_binomial_btpe


class Source(Protocol):
    """The stand-in of a `Generator`, or if it `is_legacy`, of a `RandomState`."""

    bits: Bits
    is_legacy: bool

    def next_normal(self) -> float:
        """A draw from the standard normal distribution."""

    def next_exponential(self) -> float:
        """A draw from the standard exponential distribution."""


@replaces(numba.float32)
def _numba_float32(number: Any) -> np.float32:
    return np.float32(number)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _refuse(condition: bool, message: str) -> None:
    """For the checks that let NaN pass."""
    if condition:
        raise ValueError(message)


def unit(source: Source) -> float:
    return source.bits.next_double()


def unit_float32(source: Source) -> float:
    return float(generator_core.next_float(source.bits))


def uniform(source: Source, low: float, high: float) -> float:
    width = high - low
    if not math.isfinite(width):
        raise OverflowError("Range exceeds valid bounds")
    _refuse(not source.is_legacy and width < 0, "high - low < 0")
    return low + width * source.bits.next_double()


def standard_normal(source: Source) -> float:
    return source.next_normal()


def standard_normal_float32(source: Source) -> float:
    return float(distributions.random_standard_normal_f(source.bits))


def normal(source: Source, loc: float, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    return loc + scale * source.next_normal()


def lognormal(source: Source, mean: float, sigma: float) -> float:
    _refuse(sigma < 0, "sigma < 0")
    return float(np.exp(mean + sigma * source.next_normal()))


def exponential(source: Source, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    return scale * source.next_exponential()


def standard_gamma(source: Source, shape: float) -> float:
    _refuse(shape < 0, "shape < 0")
    if shape == 0.0:
        return 0.0
    if shape == 1.0:
        return source.next_exponential()
    if shape < 1.0:
        return _small_gamma(source, shape)
    # Marsaglia and Tsang (2000)
    d = shape - 1.0 / 3.0
    c = 1.0 / math.sqrt(9.0 * d)
    while True:
        x = source.next_normal()
        v = 1.0 + c * x
        if v <= 0.0:
            continue
        v = v * v * v
        u = source.bits.next_double()
        if u < 1.0 - 0.0331 * (x * x) * (x * x) or np.log(u) < 0.5 * x * x + d * (1.0 - v + np.log(v)):
            return d * v


def _small_gamma(source: Source, shape: float) -> float:
    while True:
        u = source.bits.next_double()
        limit = source.next_exponential()
        if u > 1.0 - shape:
            tail = -math.log((1.0 - u) / shape)
            u = 1.0 - shape + shape * tail
            limit += tail
        x = float(np.power(u, 1.0 / shape))
        if x <= limit:
            return x


def gamma(source: Source, shape: float, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    return scale * standard_gamma(source, shape)


def beta(source: Source, a: float, b: float) -> float:
    _refuse(a <= 0, "a <= 0")
    _refuse(b <= 0, "b <= 0")
    return unchecked_beta(source, a, b)


def unchecked_beta(source: Source, a: float, b: float) -> float:
    """A beta draw for which one of the shapes may be zero."""
    if not (a <= 1.0 and b <= 1.0):
        x = standard_gamma(source, a)
        return float(np.divide(x, x + standard_gamma(source, b)))
    if not source.is_legacy and max(a, b) < _TINY_BETA_SHAPE:
        return float((a + b) * source.bits.next_double() < a)
    # Jöhnk (1964)
    while True:
        u = source.bits.next_double()
        v = source.bits.next_double()
        x = math.pow(u, np.divide(1.0, a))
        y = math.pow(v, np.divide(1.0, b))
        if x + y > 1.0:
            continue
        if (x > 0 and y > 0) or (source.is_legacy and x + y > 0):
            return x / (x + y)
        log_odds = np.log(u) / a - np.log(v) / b  # since a power has underflowed
        return float(np.exp(min(log_odds, np.float64(0)) - np.log1p(np.exp(-abs(log_odds)))))


def chisquare(source: Source, df: float) -> float:
    _refuse(df <= 0, "df <= 0")
    return 2.0 * standard_gamma(source, df / 2.0)


def f(source: Source, dfnum: float, dfden: float) -> float:
    numerator = chisquare(source, dfnum) * dfden
    return float(np.divide(numerator, chisquare(source, dfden) * dfnum))


def standard_t(source: Source, df: float) -> float:
    _refuse(df <= 0, "df <= 0")
    numerator = math.sqrt(df / 2.0) * source.next_normal()
    return float(numerator / np.sqrt(standard_gamma(source, df / 2.0)))


def standard_cauchy(source: Source) -> float:
    numerator = source.next_normal()
    return float(np.divide(numerator, source.next_normal()))


def pareto(source: Source, a: float) -> float:
    _refuse(a <= 0, "a <= 0")
    exponent = source.next_exponential() / a
    return float(np.exp(exponent) - 1.0 if source.is_legacy else np.expm1(exponent))


def weibull(source: Source, a: float) -> float:
    _refuse(a < 0, "a < 0")
    if a == 0.0:
        return 0.0
    return float(np.power(source.next_exponential(), 1.0 / a))


def power(source: Source, a: float) -> float:
    _refuse(a <= 0, "a <= 0")
    exponent = -source.next_exponential()
    return math.pow(1.0 - math.exp(exponent) if source.is_legacy else -math.expm1(exponent), 1.0 / a)


def rayleigh(source: Source, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    if source.is_legacy:
        return scale * math.sqrt(-2.0 * math.log1p(-source.bits.next_double()))
    return scale * math.sqrt(2.0 * source.next_exponential())


def laplace(source: Source, loc: float, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    return float(distributions.random_laplace(source.bits, loc, scale))


def logistic(source: Source, loc: float, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    return float(distributions.random_logistic(source.bits, loc, scale))


def gumbel(source: Source, loc: float, scale: float) -> float:
    _refuse(scale < 0, "scale < 0")
    while True:
        u = 1.0 - source.bits.next_double()
        if u < 1.0:
            return loc - scale * math.log(-math.log(u))


def triangular(source: Source, left: float, mode: float, right: float) -> float:
    _refuse(left > mode, "left > mode")
    _refuse(mode > right, "mode > right")
    _refuse(left == right, "left == right")
    return float(distributions.random_triangular(source.bits, left, mode, right))


def poisson(source: Source, lam: float) -> int:
    _require(lam >= 0, "lam < 0 or lam is NaN")
    _require(lam <= _LARGEST_RATE, "lam value too large")
    return int(distributions.random_poisson(source.bits, lam))


def binomial(source: Source, n: float, p: float) -> int:
    _require(0 <= p <= 1, "p < 0, p > 1 or p is NaN")
    _require(n >= 0, "n < 0")
    if n >= 2.0**53:
        raise OverflowError("a compiled environment takes a binomial's n only below 2**53")
    if source.is_legacy and (int(n) == 0 or p == 0):
        source.bits.next_double()  # the older algorithm draws although the result is certain
    rarer = min(p, 1.0 - p)
    if source.is_legacy and int(n) * rarer > 30.0:
        count = int(_legacy_btpe(source.bits, int(n), rarer))
        return count if p <= 0.5 else int(n) - count
    return successes(source, int(n), p)


def successes(source: Source, n: int, p: float) -> int:
    """A binomial draw without checks."""
    return int(distributions.random_binomial(source.bits, n, p))


def negative_binomial(source: Source, n: float, p: float) -> int:
    _require(n > 0, "n <= 0")
    _require(0 < p <= 1, "p <= 0, p > 1 or p is NaN")
    return poisson(source, gamma(source, n, (1.0 - p) / p))


def geometric(source: Source, p: float) -> int:
    _require(0 < p <= 1, "p <= 0, p > 1 or p contains NaNs")
    if p >= 1.0 / 3.0:
        return int(distributions.random_geometric_search(source.bits, p))
    if source.is_legacy:
        return math.ceil(math.log1p(-source.bits.next_double()) / math.log(1.0 - p))
    return math.ceil(-source.next_exponential() / math.log1p(-p))
