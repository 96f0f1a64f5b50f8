"""Stand-ins of `np.random.Generator` and `np.random.RandomState`, whose methods are the functions of `np.random`."""

import math
from typing import Any, Self

import numpy as np
from gymnasium import error
from gymnasium.utils import seeding
from numba.np.random import distributions

from rollick.envs.translator.library import random_choices, random_integers
from rollick.envs.translator.library import random_formulas as formulas
from rollick.envs.translator.library.array_primitives import set_element
from rollick.envs.translator.library.random_bits import (
    Bits,
    MersenneTwister,
    bits_with,
    blank_twister,
    methods_have_effects,
    refuse_entropy,
    refuse_subclass,
    seeded_pcg64,
)
from rollick.envs.translator.library.random_shapes import as_shape, draw
from rollick.envs.translator.library.registry import has_effects, replaces, stands_in_for, unsupported
from rollick.spaces.tree import Array

# Below this largest concentration, a `Generator` draws from a Dirichlet distribution by breaking a stick.
_SMALL_CONCENTRATION = 0.1


@methods_have_effects
class _Distributions:
    """The methods that a `Generator` and a `RandomState` have in common."""

    bits: Bits
    is_legacy: bool

    def next_normal(self) -> float:
        raise NotImplementedError

    def next_exponential(self) -> float:
        raise NotImplementedError

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.uniform, self, size, float, low, high)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.normal, self, size, float, loc, scale)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.lognormal, self, size, float, mean, sigma)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.exponential, self, size, float, scale)

    def standard_exponential(self, size: Any = None) -> Any:
        return draw(formulas.exponential, self, size, float, 1.0)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.gamma, self, size, float, shape, scale)

    def standard_gamma(self, shape: Any, size: Any = None) -> Any:
        return draw(formulas.standard_gamma, self, size, float, shape)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        return draw(formulas.beta, self, size, float, a, b)

    def chisquare(self, df: Any, size: Any = None) -> Any:
        return draw(formulas.chisquare, self, size, float, df)

    def f(self, dfnum: Any, dfden: Any, size: Any = None) -> Any:
        return draw(formulas.f, self, size, float, dfnum, dfden)

    def standard_t(self, df: Any, size: Any = None) -> Any:
        return draw(formulas.standard_t, self, size, float, df)

    def standard_cauchy(self, size: Any = None) -> Any:
        return draw(formulas.standard_cauchy, self, size, float)

    def pareto(self, a: Any, size: Any = None) -> Any:
        return draw(formulas.pareto, self, size, float, a)

    def weibull(self, a: Any, size: Any = None) -> Any:
        return draw(formulas.weibull, self, size, float, a)

    def power(self, a: Any, size: Any = None) -> Any:
        return draw(formulas.power, self, size, float, a)

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.rayleigh, self, size, float, scale)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.laplace, self, size, float, loc, scale)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.logistic, self, size, float, loc, scale)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.gumbel, self, size, float, loc, scale)

    def triangular(self, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
        return draw(formulas.triangular, self, size, float, left, mode, right)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return draw(formulas.poisson, self, size, int, lam)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return draw(formulas.binomial, self, size, int, n, p)

    def negative_binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return draw(formulas.negative_binomial, self, size, int, n, p)

    def geometric(self, p: Any, size: Any = None) -> Any:
        return draw(formulas.geometric, self, size, int, p)

    def multivariate_normal(self, *arguments: Any, **keywords: Any) -> Any:
        edit = "Keep L = np.linalg.cholesky(cov) from __init__, and use mean + L @ rng.standard_normal(len(mean))."
        unsupported("multivariate_normal", edit)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Array:
        shares = np.asarray(pvals, np.float64)
        if shares.ndim != 1 or len(np.shape(n)) > 0:
            unsupported("multinomial with several distributions at once", "Call it once for each.")
        if n < 0:
            raise ValueError("n < 0")
        total = 0.0
        for j in range(shares.size):
            if not 0 <= shares[j] <= 1:
                raise ValueError("pvals < 0, pvals > 1 or pvals contains NaNs")
            if total > 1.0 + 1e-12:
                raise ValueError("sum(pvals[:-1]) > 1.0")
            total += float(shares[j])
        counts = np.zeros((*as_shape(size), shares.size), np.int64)
        for start in range(0, counts.size, shares.size):
            n_left = int(n)
            share_left = np.float64(1.0)
            for j in range(shares.size - 1):
                if n_left == 0:
                    break
                count = formulas.successes(self, n_left, float(shares[j] / share_left))
                set_element(counts, start + j, count)
                n_left -= count
                share_left = share_left - shares[j]
            set_element(counts, start + shares.size - 1, n_left)
        return counts

    def dirichlet(self, alpha: Any, size: Any = None) -> Array:
        concentrations = np.asarray(alpha, np.float64)
        if concentrations.ndim != 1:
            raise ValueError("alpha must be 1-dimensional")
        largest = 0.0
        for concentration in concentrations:
            if concentration < 0 or (self.is_legacy and concentration == 0):
                raise ValueError("alpha <= 0")
            largest = max(largest, float(concentration))
        draws = np.zeros((*as_shape(size), concentrations.size))
        for shares in draws.reshape(-1, concentrations.size):
            if not self.is_legacy and largest < _SMALL_CONCENTRATION:
                self._break_stick(concentrations, shares)
            else:
                self._share_by_gammas(concentrations, shares)
        return draws

    def _share_by_gammas(self, concentrations: Array, shares: Array) -> None:
        total = np.float64(0.0)
        for j in range(shares.size):
            shares[j] = formulas.standard_gamma(self, float(concentrations[j]))
            total = total + shares[j]
        for j in range(shares.size):
            shares[j] = shares[j] * (1.0 / total)

    def _break_stick(self, concentrations: Array, shares: Array) -> None:
        tails = np.zeros(shares.size + 1)
        for j in range(shares.size - 1, -1, -1):
            tails[j] = tails[j + 1] + concentrations[j]
        if tails[0] == 0:
            return
        rest = 1.0
        for j in range(shares.size - 1):
            piece = formulas.unchecked_beta(self, float(concentrations[j]), float(tails[j + 1]))
            shares[j] = rest * piece
            rest *= 1.0 - piece
            if tails[j + 1] == 0:
                break
        shares[-1] = rest

    def shuffle(self, x: Any) -> None:
        random_choices.shuffle(self.bits, x)

    def permutation(self, x: Any) -> Any:
        return random_choices.permutation(self.bits, x)


def _is_float32(dtype: Any) -> bool:
    if np.dtype(dtype) != np.float32 and np.dtype(dtype) != np.float64:
        raise TypeError("random floats need the dtype float32 or float64")
    return bool(np.dtype(dtype) == np.float32)


@stands_in_for("numpy.Generator")
@methods_have_effects
class Generator(_Distributions):
    """The stand-in of `np.random.Generator`."""

    is_legacy = False

    def __init__(self, bits: Bits) -> None:
        self.bits = bits

    @classmethod
    def of(cls, original: Any) -> Self:
        refuse_subclass(original, np.random.Generator)
        return cls(bits_with(original.bit_generator.state))

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(np.random.Generator, name)

    def restore(self, original: Any | None) -> Any:
        if original is None:
            return np.random.Generator(self.bits.restore(None))
        self.bits.restore(original.bit_generator)
        return original

    def next_normal(self) -> float:
        return float(distributions.random_standard_normal(self.bits))

    def next_exponential(self) -> float:
        return float(distributions.random_standard_exponential(self.bits))

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return draw(formulas.unit_float32 if _is_float32(dtype) else formulas.unit, self, size, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        formula = formulas.standard_normal_float32 if _is_float32(dtype) else formulas.standard_normal
        return draw(formula, self, size, dtype)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        return random_integers.integers(self.bits, low, high, size, dtype, endpoint, masks=False)

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        if axis != 0:
            unsupported("choice along another axis than the first", "Choose from the transposed array.")
        return random_choices.choice(self, a, size, replace, p, shuffle)


@stands_in_for("numpy.RandomState")
@methods_have_effects
class RandomState(_Distributions):
    """The stand-in of `np.random.RandomState`. It makes normal numbers in pairs, and keeps the second for later."""

    is_legacy = True

    def __init__(self, bits: Bits) -> None:
        self.bits = bits
        self.has_spare_normal = False
        self.spare_normal = 0.0

    @classmethod
    def of(cls, original: Any) -> Self:
        refuse_subclass(original, np.random.RandomState)
        state = original.get_state(legacy=False)
        stand_in = cls(bits_with(state))
        stand_in.has_spare_normal = bool(state["has_gauss"])
        stand_in.spare_normal = state["gauss"]
        return stand_in

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(np.random.RandomState, name)

    def restore(self, original: Any | None) -> Any:
        if original is None:
            original = np.random.RandomState(self.bits.restore(None))
        original.set_state(self.bits.numpy_state() | {"has_gauss": self.has_spare_normal, "gauss": self.spare_normal})
        return original

    def seed(self, seed: Any = None) -> None:
        bits = self.bits
        if seed is None:
            refuse_entropy()
        if not isinstance(bits, MersenneTwister):
            raise TypeError("can only re-seed a MT19937 BitGenerator")
        if isinstance(seed, (list, tuple, range, np.ndarray)):
            if len(seed) == 0:
                raise ValueError("Seed must be non-empty")
            if isinstance(seed, np.ndarray) and seed.size == 1:
                bits.start_from_word(_seed_word(seed[0]))
            else:
                bits.start_from_words([_seed_word(number) for number in seed])
        else:
            bits.start_from_word(_seed_word(seed))
        self.has_spare_normal = False
        self.spare_normal = 0.0

    def next_normal(self) -> float:
        if self.has_spare_normal:
            spare = self.spare_normal
            self.has_spare_normal = False
            self.spare_normal = 0.0
            return spare
        # Marsaglia's polar method
        while True:
            x = 2.0 * self.bits.next_double() - 1.0
            y = 2.0 * self.bits.next_double() - 1.0
            squared_radius = x * x + y * y
            if 0.0 < squared_radius < 1.0:
                factor = math.sqrt(-2.0 * math.log(squared_radius) / squared_radius)
                self.has_spare_normal = True
                self.spare_normal = factor * x
                return factor * y

    def next_exponential(self) -> float:
        return -math.log(1.0 - self.bits.next_double())

    def random_sample(self, size: Any = None) -> Any:
        return draw(formulas.unit, self, size, float)

    random = random_sample

    def standard_normal(self, size: Any = None) -> Any:
        return draw(formulas.standard_normal, self, size, float)

    def rand(self, *shape: int) -> Any:
        return self.random_sample(shape if len(shape) > 0 else None)

    def randn(self, *shape: int) -> Any:
        return self.standard_normal(shape if len(shape) > 0 else None)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        return random_integers.integers(self.bits, low, high, size, dtype, endpoint=False, masks=True)

    def random_integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        if high is None:
            return self.randint(1, int(low) + 1, size, np.int64)
        return self.randint(low, int(high) + 1, size, np.int64)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        return random_choices.choice(self, a, size, replace, p, shuffles=True)


def _seed_word(seed: Any) -> np.uint32:
    if not isinstance(seed, (int, np.integer)):
        raise TypeError("a seed must be an integer, or a sequence of integers")
    if not 0 <= seed <= 0xFFFFFFFF:
        raise ValueError("Seed must be between 0 and 2**32 - 1")
    return np.uint32(seed)


@replaces(np.random.Generator)
def generator(bit_generator: Bits) -> Generator:
    return Generator(bit_generator)


@replaces(np.random.default_rng)
def default_rng(seed: Any = None) -> Generator:
    if isinstance(seed, Generator):
        return seed
    return Generator(seed if isinstance(seed, Bits) else seeded_pcg64(seed))


@replaces(seeding.np_random)
def generator_and_seed(seed: Any = None) -> tuple[Generator, int]:
    if seed is None:
        refuse_entropy()
    if not isinstance(seed, int):
        raise error.Error("Seed must be a python integer")
    if seed < 0:
        raise error.Error("Seed must be greater or equal to zero")
    return Generator(seeded_pcg64(seed)), seed


@replaces(np.random.RandomState)
def seeded_random_state(seed: Any = None) -> RandomState:
    if isinstance(seed, Bits):
        return RandomState(seed)
    state = RandomState(blank_twister())
    state.seed(seed)
    return state


GLOBAL_STATE: Any = vars(np.random.mtrand)["_rand"]
"""The `RandomState` behind the functions of `np.random`."""


def generator_for(random_state: Any) -> Any:
    """What pandas and SciPy draw from, given their argument `random_state`."""
    if random_state is None or random_state is np.random:
        return GLOBAL_STATE
    return random_state if isinstance(random_state, _Distributions) else seeded_random_state(random_state)


# Unlike the other functions of `np.random`, these three aren't its bound methods.
@replaces(np.random.seed)
@has_effects
def _seed_global(seed: Any = None) -> None:
    GLOBAL_STATE.seed(seed)


@replaces(np.random.ranf, np.random.sample)
@has_effects
def _sample_global(size: Any = None) -> Any:
    return GLOBAL_STATE.random_sample(size)
