"""An environment that draws from `np.random` or `random` has a state of its own, and no other pays for that."""

import random
import threading
import warnings
from random import uniform

import gymnasium
import numpy as np
import pytest
from faults import Drift, SelfSeeded
from gymnasium import spaces
from numpy.random import standard_normal
from stable_baselines3.common.vec_env import DummyVecEnv
from tables import Together

from rollick import Sampler, Steps
from rollick.envs import global_random
from rollick.envs.survey import NUMPY, PYTHON, survey


class Noisy(gymnasium.Env):
    """It shows what `draw` gives, from its step `quiet` on. Episodes have five steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, draw, quiet=0):
        self.draw, self.quiet = draw, quiet

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.draw() if self.t > self.quiet else 0]), 0.0, self.t == 5, False, {}


class Lottery(Together):
    def __init__(self):
        super().__init__({"A": (0, 4, "terminated")})

    def step(self, actions):
        observations, *rest = super().step(actions)
        return {name: np.float32([random.random()]) for name in observations}, *rest


def through_a_library():
    return float(eval("np.random.rand()"))  # no reading of the code can see this


KINDS = {
    "numpy, late": lambda: Noisy(lambda: np.random.normal(), quiet=3),
    "python, late": lambda: Noisy(lambda: random.gauss(0, 1), quiet=3),
    "a library": lambda: Noisy(through_a_library),
    "a wrapper": lambda: gymnasium.wrappers.TransformObservation(Drift(), lambda obs: obs + np.random.rand(), None),
    "a game": Lottery,
}


def observations(sampler, steps=13):
    return np.array([trajectory["next_obs"] for trajectory in sampler.collect("random", Steps(steps))])


def played(env, seed=0, **options):
    with Sampler(env, 3, seed=seed, **{"backend": "inline"} | options) as sampler:
        return observations(sampler)


def process_state():
    return np.random.get_state(legacy=False), random.getstate()


@pytest.mark.parametrize("kind", KINDS)
def test_draws_follow_the_seed_and_leave_the_process_alone(kind):
    np.random.seed(1)
    np.random.normal()  # NumPy now holds the second of a pair
    before = process_state()
    first = played(KINDS[kind])
    np.testing.assert_equal(process_state(), before)

    np.random.seed(2)
    random.seed(2)
    np.testing.assert_array_equal(played(KINDS[kind], backend="thread", n_workers=3), first)
    drawn = np.concatenate([first[first != 0], *(part[part != 0] for part in played(KINDS[kind], seed=1))])
    assert len(set(drawn)) == len(drawn) > 20


def test_processes_give_the_same_draws():
    def imported_by_name():  # pickle takes this by value, and with it the generators behind the two functions
        offset = np.random.rand()
        return Noisy(lambda: offset + standard_normal() + uniform(0, 1), quiet=3)

    envs = [KINDS["numpy, late"], imported_by_name, KINDS["a library"]]
    np.testing.assert_array_equal(played(envs, backend="process", n_workers=2), played(envs))


@pytest.mark.parametrize("batch", [DummyVecEnv, gymnasium.vector.SyncVectorEnv])
def test_a_batched_environment_has_one_state_for_its_members(batch):
    before = process_state()
    first, second = (played(batch([KINDS["numpy, late"]] * 3)) for _ in range(2))
    np.testing.assert_equal(process_state(), before)
    np.testing.assert_array_equal(first, second)
    assert first.any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", [2, 5, 9])
def test_a_restored_environment_draws_on_as_it_would_have(kind, cut):
    with Sampler(KINDS[kind], 2, seed=0, backend="inline") as first, warnings.catch_warnings(action="error"):
        observations(first, cut)
        position = first.snapshot()
        with Sampler(KINDS[kind], 2, seed=0, backend="inline") as second:
            observations(second, 1)
            second.restore(*position)
            np.testing.assert_array_equal(observations(second), observations(first))


def test_an_environment_that_seeds_them_gets_the_usual_numbers():
    class Seeding(Noisy):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                np.random.seed(7)
                random.seed(7)
            return super().reset(seed=seed)

    found = played(lambda: Seeding(lambda: np.random.normal() + random.gauss(0, 1)))
    numpy, python = np.random.RandomState(7), random.Random(7)
    expected = np.float32([numpy.normal() + python.gauss(0, 1) for _ in range(13)])
    np.testing.assert_array_equal(found[..., 0], [expected] * 3)


def test_what_a_factory_draws_follows_the_seed():
    def build(seed, index):
        return global_random.build(lambda: (np.random.rand(), random.random()), seed, index)

    before = process_state()
    assert build(0, 0) == build(0, 0)
    assert len({*build(0, 0), *build(0, 1), *build(1, 0)}) == 6
    np.testing.assert_equal(process_state(), before)


class Dice:
    def roll(self):
        return sum(standard_normal() for _ in range(2))


def importing():
    import random

    return random.random()


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (lambda: Noisy(Dice().roll), {NUMPY}),
        (lambda: Noisy(lambda: Dice().roll()), {NUMPY}),
        (lambda: Noisy(np.random), {NUMPY}),
        (lambda: Noisy(random.random), {PYTHON}),
        (lambda: Noisy(importing), {PYTHON}),
        (lambda: Noisy(lambda: np.random.default_rng(0).normal() + random.Random(0).random()), set()),
        (SelfSeeded, set()),
        (lambda: gymnasium.make("CartPole-v1"), set()),
    ],
)
def test_which_generators_the_code_mentions(env, expected):
    assert survey(env()).generators == expected


@pytest.mark.parametrize(("env", "most"), [("CartPole-v1", 0), (SelfSeeded, 8)])
def test_other_environments_do_not_pay(env, most, monkeypatch):
    swaps = []
    swap = global_random.GlobalRandom._swap
    monkeypatch.setattr(global_random.GlobalRandom, "_swap", lambda self: swaps.append(swap(self)))
    with Sampler(env, backend="inline") as sampler:
        observations(sampler, 100)
    assert len(swaps) <= most


def test_environments_may_wait_for_each_other_on_threads(monkeypatch):
    monkeypatch.setattr(global_random, "_TRIAL_PATIENCE_SECONDS", 0.05)
    barrier = threading.Barrier(3, timeout=20)
    assert played(lambda: Noisy(barrier.wait), backend="thread", n_workers=3).sum() == 13 * (0 + 1 + 2)
