"""The stand-ins of random generators, run as plain Python, against NumPy and the standard library."""

import random

import numpy as np
import pytest
from envs.translator import random_calls
from gymnasium.utils import seeding

from rollick.envs.translator.library import random_bits, random_numpy, random_python
from rollick.envs.translator.library.registry import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

COMMON = (random_calls.continuous, random_calls.counts, random_calls.choices)
KINDS = {
    "Generator": (np.random.default_rng, random_numpy.Generator, (*COMMON, random_calls.only_generator)),
    "Generator(MT19937)": (
        lambda seed: np.random.Generator(np.random.MT19937(seed)),
        random_numpy.Generator,
        (random_calls.continuous, random_calls.only_generator),
    ),
    "RandomState": (np.random.RandomState, random_numpy.RandomState, (*COMMON, random_calls.only_random_state)),
    "Random": (random.Random, random_python.Random, (random_calls.python,)),
}


def state_of(generator):
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def assert_same(found, expected, where):
    assert type(found) is type(expected), where
    if np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-300, err_msg=where, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=where, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_draws_types_and_states_are_those_of_the_original(kind):
    make, stand_in_class, all_calls = KINDS[kind]
    original = make(0)
    stand_in = stand_in_class.of(original)
    for _ in range(25):
        for calls in all_calls:
            for i, (found, expected) in enumerate(zip(calls(stand_in), calls(original), strict=True)):
                assert_same(found, expected, f"{calls.__name__}[{i}]")
            np.testing.assert_equal(state_of(stand_in.restore(None)), state_of(original))
            stand_in = stand_in_class.of(original)


@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1, 2**32, 2**63 - 1, np.int64(5), [1, 2**40, 3, 4, 5], (9,)], ids=str)
def test_a_seed_starts_a_generator_as_in_numpy(seed):
    assert state_of(random_numpy.default_rng(seed).restore(None)) == state_of(np.random.default_rng(seed))
    np.testing.assert_equal(random_bits.seeded_twister(seed).numpy_state(), np.random.MT19937(seed).state)


@pytest.mark.parametrize("seed", [0, 2**32 - 1, np.int64(5), [3], np.array([3]), [1, 2, 3], range(700)], ids=str)
def test_a_seed_starts_a_random_state_as_in_numpy(seed):
    found = random_numpy.seeded_random_state(seed).restore(None)
    np.testing.assert_equal(state_of(found), state_of(np.random.RandomState(seed)))


@pytest.mark.parametrize("seed", [0, 7, -7, 2**32, 2**63 - 1])
def test_a_seed_starts_random_as_in_python(seed):
    assert random_python.seeded_random(seed).restore(None).getstate() == random.Random(seed).getstate()


def test_gymnasiums_seeding_gives_the_generator_and_the_seed():
    generator, seed = random_numpy.generator_and_seed(11)
    assert seed == 11
    assert state_of(generator.restore(None)) == state_of(seeding.np_random(11)[0])


@pytest.mark.parametrize(
    "start",
    [
        random_numpy.default_rng,
        random_numpy.generator_and_seed,
        random_numpy.seeded_random_state,
        random_python.seeded_random,
    ],
)
def test_seeding_with_none_is_refused_with_the_edit(start):
    with pytest.raises(UnsupportedError, match="if seed is not None"):
        start(None)


def test_generators_that_draw_in_another_way_are_refused():
    with pytest.raises(UnsupportedError, match="Philox"):
        random_numpy.Generator.of(np.random.Generator(np.random.Philox(0)))
    with pytest.raises(UnsupportedError, match="SystemRandom"):
        random_python.Random.of(random.SystemRandom())


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("Generator", "integers(3, 3)"),
        ("Generator", "integers(0, 300, dtype=np.uint8)"),
        ("Generator", "integers(-1, 3, dtype=np.uint8)"),
        ("Generator", "uniform(2, 1)"),
        ("Generator", "uniform(0, np.inf)"),
        ("Generator", "uniform([0, 1], 2, size=3)"),
        ("Generator", "normal(0, -1)"),
        ("Generator", "poisson(np.nan)"),
        ("Generator", "binomial(3, 1.5)"),
        ("Generator", "multinomial(3, [0.8, 0.8, 0.1])"),
        ("Generator", "choice([])"),
        ("Generator", "choice(0)"),
        ("Generator", "choice(2, p=[0.5, 0.6])"),
        ("Generator", "choice(2, p=[1.0])"),
        ("Generator", "choice(2, 3, replace=False)"),
        ("Generator", "choice(2, 2, replace=False, p=[1, 0])"),
        ("RandomState", "choice([(0, 1), (1, 0)])"),
        ("RandomState", "randint(0)"),
        ("RandomState", "seed(-1)"),
        ("Random", "randrange(0)"),
        ("Random", "choice([])"),
        ("Random", "sample([1], 2)"),
        ("Random", "sample({1, 2}, 1)"),
        ("Random", "choices([1, 2], [0, 0])"),
    ],
)
def test_bad_parameters_raise_what_the_original_raises(kind, call):
    make, stand_in_class, _ = KINDS[kind]
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
        eval(f"rng.{call}", {"np": np, "rng": make(0)})
    with pytest.raises(expected.type):
        eval(f"rng.{call}", {"np": np, "rng": stand_in_class.of(make(0))})
