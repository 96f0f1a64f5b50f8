"""Gymnasium's wrappers and spaces compile from their own source, and agree with Python."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from translating import play, same


class Tank(gym.Env):
    """Continuous actions and observations."""

    def __init__(self):
        self.observation_space = spaces.Box(-5, 5, (2, 2))
        self.action_space = spaces.Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels = np.zeros((2, 2), np.float32)
        return self.levels.copy(), {}

    def step(self, action):
        self.levels[0] = np.clip(self.levels[0] + action, -5, 5)
        self.levels[1] = self.np_random.random()
        return self.levels.copy(), float(self.levels.sum()), bool(self.levels[0, 0] > 3), False, {}


class Shop(gym.Env):
    """Discrete actions, and observations with parts of every sort."""

    def __init__(self):
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            stock=spaces.Discrete(9, start=-1),
            price=spaces.Box(0, 1, (2,)),
            pair=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([3, 9])]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 3
        return self.observe(0), {}

    def step(self, action):
        self.stock += int(action) - 1
        return self.observe(action), action - 0.5, self.stock in (0, 6), False, {}

    def observe(self, action):
        pair = np.array([action == 1, True], np.int8), np.array([action, self.stock])
        return {"stock": self.stock, "price": np.full(2, self.stock / 7, np.float32), "pair": pair}


def wrapped(env, *layers):
    """The environment in some wrappers, each given as its class and its further arguments, from the inside out."""
    for cls, *args in layers:
        env = cls(env, *args)
    return env


def if_it_exists(name, *args):
    """A layer that older versions of Gymnasium lack."""
    return (getattr(wrappers, name), *args) if hasattr(wrappers, name) else (gym.Wrapper,)


STACKS = {
    "actions and rewards": (
        Tank,
        (wrappers.TimeLimit, 7),
        (wrappers.RescaleAction, -1, 1),
        (wrappers.TransformAction, lambda action: -action, None),
        if_it_exists("DiscretizeAction", 3),
        if_it_exists("RepeatAction", 2),
        (wrappers.TransformReward, lambda reward: reward / 2),
        (wrappers.NormalizeReward,),
        (wrappers.ClipReward, -1, 1),
        (wrappers.RecordEpisodeStatistics,),
        (wrappers.OrderEnforcing,),
    ),
    "arrays": (
        Tank,
        (wrappers.ClipAction,),
        (wrappers.RescaleObservation, 0, 1),
        (wrappers.TransformObservation, lambda obs: 1 - obs, None),
        (wrappers.ReshapeObservation, (4,)),
        (wrappers.DtypeObservation, np.float64),
        (wrappers.MaxAndSkipObservation, 2),
        (wrappers.NormalizeObservation,),
        (wrappers.DelayObservation, 2),
        (wrappers.FrameStackObservation, 3),
        (wrappers.Autoreset,),
    ),
    "dicts": (
        Shop,
        (wrappers.StickyAction, 0.4),
        (wrappers.DelayObservation, 2),
        (functools.partial(wrappers.FrameStackObservation, padding_type="zero"), 3),
    ),
    "flattened": (
        Shop,
        (wrappers.TimeLimit, 7),
        (wrappers.FilterObservation, ["stock", "pair"]),
        (wrappers.FlattenObservation,),
        (wrappers.TimeAwareObservation,),
    ),
}


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # while ClipAction is made
@pytest.mark.parametrize("name", STACKS)
def test_wrappers_agree_with_python(name, unoptimised):
    make, *layers = STACKS[name]
    fleet = play(lambda: wrapped(make(), *layers), steps=25)
    assert all("the time of day" in reason for reason in fleet.left_out)


def test_the_wrappers_of_stable_baselines_agree_with_python(unoptimised):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    contrib = pytest.importorskip("sb3_contrib.common.wrappers")

    def play_masked(env):
        obs, _ = env.reset()
        results = [env.step(2) for _ in range(3)]
        return obs, results[-1][-1]["episode"]["r"], env.action_masks()

    env = contrib.ActionMasker(monitor.Monitor(Shop()), lambda env: [env.unwrapped.stock > 0, True, False])
    env.reset(seed=0)
    assert same(play_masked, env)[1:] == (4.5, [True, True, False])


EVERY_SPACE = spaces.Dict(
    box=spaces.Box(-1, 1, (2,)),
    picture=spaces.Box(0, 9, (2, 3), np.uint8),
    discrete=spaces.Discrete(4, start=2),
    pair=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([2, 5]), spaces.Discrete(2)]),
)


def test_members_of_spaces_are_told_from_other_values(unoptimised):
    def members(space, x):
        pair = space["pair"]
        inside = x in space, space["box"].contains(x["box"]), 2 in space["discrete"], [1, 4] in pair[1]
        outside = x["box"] + 2 in space["box"], 1 in space["discrete"], 2.0 in space["discrete"], x["pair"][:2] in pair
        return inside, outside, [0, 2, 1] in pair[0], x["box"].astype(float) in space["box"], {"box": x["box"]} in space

    EVERY_SPACE.seed(0)
    assert same(members, EVERY_SPACE, EVERY_SPACE.sample()) == ((True,) * 4, (False,) * 4, False, False, False)


def test_values_are_flattened_and_restored(unoptimised):
    def there_and_back(space, x):
        flat = spaces.flatten(space, x)
        return flat.size, spaces.flatdim(space), spaces.unflatten(space, flat), list(space), len(list(space["pair"]))

    EVERY_SPACE.seed(0)
    assert same(there_and_back, EVERY_SPACE, EVERY_SPACE.sample())[:2] == (24, 24)


def test_spaces_draw_the_samples_that_python_draws(unoptimised):
    def samples(space, mask):
        return space["box"].sample(), space["discrete"].sample(), space["discrete"].sample(mask), space["pair"].sample()

    EVERY_SPACE.seed(0)
    assert same(samples, EVERY_SPACE, np.array([0, 0, 1, 0], np.int8))[2] == 4
