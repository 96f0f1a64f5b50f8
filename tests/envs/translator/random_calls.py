"""Calls of random generators, for comparing the stand-ins with NumPy and Python. Each function is in the subset."""

import enum

import numpy as np


class Side(enum.Enum):
    BUY = 1
    SELL = 2


def continuous(rng):
    return (
        rng.random(),
        rng.random((2, 2)),
        rng.uniform(),
        rng.uniform(-1, 2, size=4),
        rng.uniform(np.array([0, 1], np.float32), [[2.0], [3.5]]),
        rng.normal(1, 0.5),
        rng.normal([0.0, 5.0], 2, size=(3, 2)),
        rng.standard_normal(40),
        rng.lognormal(0.1, 0.3),
        rng.exponential(2.0, 20),
        rng.standard_exponential(),
        rng.gamma([0.0, 0.3, 1.0, 2.5], 2.0),
        rng.standard_gamma(3),
        rng.beta([0.5, 2.0, 0.001, 1e-200], [0.4, 0.7, 0.002, 1e-190]),
        rng.chisquare(3),
        rng.f(3, 4),
        rng.standard_t(5),
        rng.standard_cauchy(),
        rng.pareto(2.0),
        rng.weibull(1.5),
        rng.power(2.5),
        rng.rayleigh(2.0),
        rng.laplace(1.0, 2.0),
        rng.logistic(),
        rng.gumbel(1.0, 2.0),
        rng.triangular(0, 1, 4),
        rng.dirichlet([0.5, 1.0, 3.0]),
        rng.dirichlet(np.array([0.05, 0.01, 0.03]), size=2),
    )


def counts(rng):
    return (
        rng.poisson(3),
        rng.poisson([0.0, 0.5, 9.9, 10.0, 400.0]),
        rng.binomial(10, 0.3),
        rng.binomial([0, 5, 5, 20, 200, 5000, 5000], [0.5, 0.0, 1.0, 0.9, 0.4, 0.3, 0.8]),
        rng.negative_binomial(4, 0.3),
        rng.geometric([0.01, 0.3, 0.5, 1.0]),
        rng.multinomial(7, [0.2, 0.0, 0.5, 0.3]),
        rng.multinomial(300, [0.5, 0.5, 0.0], size=2),
    )


def choices(rng):
    cards = [1, 2, 3, 4, 5, 6]
    rng.shuffle(cards)
    rows = np.arange(8.0).reshape(4, 2)
    rng.shuffle(rows)
    return (
        cards,
        rows,
        rng.permutation(5),
        rng.permutation(rows),
        rng.permutation([0.5, 1.5, 2.5]),
        rng.choice(5),
        rng.choice(1),
        rng.choice(5, replace=False),
        rng.choice(range(3, 30, 4)),
        rng.choice(cards),
        rng.choice([1, 2.5]),
        rng.choice([True, False], p=[0.3, 0.7]),
        rng.choice(["up", "down"]),
        rng.choice([Side.BUY, Side.SELL], p=(0.5, 0.5)),
        rng.choice(3, p=np.array([0.1, 0.2, 0.7], np.float32)),
        rng.choice(cards, (2, 3)),
        rng.choice(4, 5, p=[0.5, 0.0, 0.25, 0.25]),
        rng.choice(cards, 4, replace=False),
        rng.choice(5, 4, replace=False, p=[0.8, 0.1, 0.0, 0.05, 0.05]),
    )


def only_generator(rng):
    return (
        rng.integers(5),
        rng.integers(-3, 4, endpoint=True),
        rng.integers(2.0, 7.5),
        rng.integers(1, 2),
        rng.integers(3_000_000_000, size=4),
        rng.integers(2**32),
        rng.integers(-(2**62), 2**62 + 2**61, size=4),
        rng.integers(0, 9, dtype=int),
        rng.integers(0, 2, 35, dtype=bool),
        rng.integers(-100, 100, 7, dtype=np.int8),
        rng.integers(0, 256, 5, dtype=np.uint8),
        rng.integers(0, 40_000, 5, dtype=np.uint16),
        rng.integers(-5, 5, dtype=np.int32),
        rng.integers([0, 5, 5], [[6], [100]]),
        rng.integers(0, np.array([3, 1, 100]), dtype=np.int8),
        rng.random(dtype=np.float32),
        rng.standard_normal(30, dtype=np.float32),
        rng.choice([(0, 1), (2, 3), (4, 5)]),
        rng.choice(np.eye(3), 2, replace=False),
        rng.choice(9, 4, replace=False, shuffle=False),
        rng.choice(10_001, 201, replace=False),
        rng.dirichlet([0.05, 0.0, 0.03, 0.0]),
    )


def only_random_state(rng):
    return (
        rng.rand(),
        rng.rand(2, 3),
        rng.randn(),
        rng.randn(2),
        rng.random_sample(2),
        rng.uniform(2, 1),
        rng.randint(5),
        rng.randint(-3, 40, size=(2, 2)),
        rng.randint(2**40),
        rng.randint(0, 2, 35, dtype=bool),
        rng.randint(-100, 100, 7, dtype=np.int8),
        rng.randint(0, 9, dtype=np.uint32),
        rng.randint([0, 5, 5], [[6], [100]]),
        rng.random_integers(6),
    )


def python(rng):
    cards = ["a", "b", "c", "d"]
    rng.shuffle(cards)
    return (
        cards,
        rng.random(),
        rng.getrandbits(5),
        rng.getrandbits(50),
        rng.randrange(8),
        rng.randrange(30, 3, -4),
        rng.randint(-2, np.int64(5)),
        rng.randint(0, 2**40),
        rng.choice(cards),
        rng.choice([(0, 1), (1, 0)]),
        rng.sample(cards, 3),
        rng.sample(range(30), 5),
        rng.sample(range(85), 6),
        rng.sample(range(86), 20),
        rng.choices(cards, k=3),
        rng.choices([1, 2, 3], [5, 0, 2], k=4),
        rng.choices([1, 2, 3], np.array([0.2, 0.3, 0.5])),
        rng.choices(cards, cum_weights=[0.1, 0.2, 0.5, 1.5]),
        rng.uniform(1, 3),
        rng.triangular(0, 4, 1),
        rng.gauss(0, 2),
        rng.normalvariate(1, 2),
        rng.lognormvariate(0, 0.5),
        rng.expovariate(2),
        rng.vonmisesvariate(1, 2),
        rng.gammavariate(0.5, 2),
        rng.betavariate(2, 3),
        rng.paretovariate(2),
        rng.weibullvariate(1, 2),
    )
