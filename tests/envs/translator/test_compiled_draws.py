"""Compiled draws against NumPy, `random`, Gymnasium and SciPy. A check covers the generators' states too."""

import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from envs.translator import random_calls
from gymnasium import spaces
from translating import compiled

from rollick.envs.translator.refusals import RefusalError

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("unoptimised"),
]


@pytest.fixture(autouse=True)
def seeded_globals():
    states = np.random.get_state(), random.getstate()
    np.random.seed(0)
    random.seed(0)
    yield
    np.random.set_state(states[0])
    random.setstate(states[1])


def check(function, *args, times=20):
    fleet = compiled(function, *args)
    for _ in range(times):
        fleet.check(0, "call")
    assert "left out" not in repr(fleet.result(0))
    return fleet


def of_generator(rng):
    common = random_calls.continuous(rng), random_calls.counts(rng), random_calls.choices(rng)
    return common, random_calls.only_generator(rng), hasattr(rng, "randint"), hasattr(rng, "integers")


def of_random_state(rng):
    common = random_calls.continuous(rng), random_calls.counts(rng), random_calls.choices(rng)
    return common, random_calls.only_random_state(rng), np.random.ranf()


def test_a_generator_draws_numpys_numbers():
    check(of_generator, np.random.default_rng(0))


def test_the_functions_of_np_random_draw_numpys_numbers():
    check(lambda: of_random_state(np.random))


def test_the_functions_of_random_draw_pythons_numbers():
    check(lambda: random_calls.python(random))


class Seeded(gym.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(), {}


def seeding(env, own):
    own.seed = 3 * own.seed + 1
    drawn = own.generator.random(), own.legacy.randn(), own.python.gauss(0, 1), env.reset()
    own.generator = np.random.default_rng([own.seed, 2])
    own.legacy = np.random.RandomState(own.seed % 2**32)
    own.python = random.Random(own.seed)
    np.random.seed(own.seed % 2**32)
    random.seed(-own.seed)
    own.space.seed(own.seed)
    return drawn, env.reset(seed=own.seed), own.legacy.randn(), np.random.rand(), random.random(), own.space.sample()


def test_seeds_start_generators_as_in_python_and_checkpoints_hold_them():
    env = Seeded()
    env.reset(seed=0)
    own = SimpleNamespace(seed=0, legacy=np.random.RandomState(1), python=random.Random(2), space=spaces.Discrete(99))
    own.generator = np.random.Generator(np.random.MT19937(3))
    fleet = check(seeding, env, own, times=25)
    state = fleet.state(0)
    fleet.call(0, "call")
    expected = fleet.result(0)
    fleet.set_state(0, state)
    fleet.call(0, "call")
    assert fleet.result(0) == expected


def samples(box, whole, discrete, nested, mask):
    return box.sample(), whole.sample(), discrete.sample(), discrete.sample(mask), nested.sample()


def test_spaces_sample_as_in_gymnasium_even_without_a_seed():
    box = spaces.Box(np.float32([-1, 0, -np.inf, -np.inf]), np.float32([1, np.inf, 2, np.inf]), seed=0)
    pair = spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(5)])
    nested = spaces.Dict({"pair": pair, "one": spaces.Discrete(3)}, seed=1)
    whole = spaces.Box(0, 9, (2, 2), np.int64, seed=2)
    check(samples, box, whole, spaces.Discrete(4, start=-1), nested, np.int8([1, 0, 0, 1]))


def of_scipy(stats, rng, frozen, parameters):
    return (
        stats.norm.rvs(),
        stats.norm.rvs(1, [2, 3], random_state=rng),
        stats.norm.rvs(1.5, 0),
        stats.uniform.rvs(loc=2, scale=3, size=2),
        stats.expon(scale=2.0).rvs(random_state=7),
        stats.gamma.rvs(2.5, scale=2),
        stats.beta.rvs(2, b=3),
        stats.lognorm.rvs(0.5, random_state=rng),
        stats.triang.rvs(0.3, 1, 2),
        stats.t.rvs(4),
        stats.chi2.rvs(4),
        stats.laplace.rvs(),
        stats.logistic.rvs(),
        stats.poisson.rvs(size=3, **parameters),
        stats.binom.rvs(10, 0.3, 2),
        stats.nbinom.rvs(n=3, p=0.4),
        stats.geom.rvs(0.2),
        stats.bernoulli.rvs(0.5),
        stats.randint.rvs(2, 9),
        stats.randint.rvs(2, 9, random_state=rng),
        frozen.rvs(),
        frozen.rvs((2, 1), rng),
    )


def test_scipys_distributions_draw_scipys_numbers():
    stats = pytest.importorskip("scipy.stats")
    frozen = stats.poisson(mu=4, loc=1)
    fleet = check(lambda rng, mu: of_scipy(stats, rng, frozen, {"mu": mu}), np.random.default_rng(0), 20)
    assert fleet.version == 1


@pytest.mark.parametrize(
    ("function", "construct"),
    [
        (lambda rng: np.random.seed(None), "seeding with None"),
        (lambda rng: np.random.seed(np.random.default_rng().integers(2)), "seeding with None"),
        (lambda rng: rng.zipf(2), "Generator.zipf"),
        (lambda rng: np.random.zipf(2), "RandomState.zipf"),
        (lambda rng: rng.multivariate_normal([0], [[1]]), "multivariate_normal"),
        (lambda rng: rng.random(out=np.zeros(2)), "the argument out"),
        (lambda rng: random.randbytes(2), "randbytes"),
        (lambda rng: random.sample([1, 2], 1, counts=[2, 2]), "the argument counts"),
    ],
)
def test_a_draw_that_is_not_translated_is_refused_and_never_left_out(function, construct):
    with pytest.raises(RefusalError, match=construct) as refusal:
        compiled(function, np.random.default_rng(0))
    assert refusal.value.lines[0].number == function.__code__.co_firstlineno
