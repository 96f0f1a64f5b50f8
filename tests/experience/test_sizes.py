"""Sizes beyond the memory are refused at once, and many keys cost no more each than few."""

import sys

import gymnasium as gym
import numpy as np
import pytest

from rollick import PPO, ConfigError, ReplayBuffer, Sampler, Steps, View, machine
from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.experience.views import Reader
from rollick.spaces.spec import Spec

MEGABYTE_ROWS = gym.spaces.Box(0, 1, (250_000,))


class Still(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, space=MEGABYTE_ROWS):
        self.observation_space = space
        self.obs = space.sample()

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, False, {}


def first_action(batch):
    return np.zeros(len(batch["obs"]), int)


def collect(steps, **options):
    with Sampler(Still, backend="inline", **options) as sampler:
        return sampler.collect(first_action, Steps(steps))


@pytest.fixture(autouse=True)
def _one_gigabyte(monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 1e9)


def test_a_table_neither_starts_nor_grows_beyond_the_memory():
    layout = Layout(Spec(MEGABYTE_ROWS, Still.action_space, False))
    with pytest.raises(ConfigError, match=r"Storing 500 steps .* each of 4 streams needs 2\.0 GB"):
        Table.empty(layout, streams=4, capacity=500, history=0)
    table = Table.empty(layout, streams=4, capacity=1, history=0)
    with pytest.raises(ConfigError, match=r"needs 4\.0 GB"):
        table.resize(1000)


def test_a_frame_stack():
    with pytest.raises(ConfigError, match=r"'obs' at 3,000 shifts .* needs 3\.0 GB.* frame_stack"):
        PPO("MlpPolicy", Still, frame_stack=3000)
    with pytest.raises(ConfigError, match="frame_stack reaches at most 1,000,000 steps"):
        PPO("MlpPolicy", "CartPole-v1", frame_stack=10**9)


def test_the_history_that_a_view_needs():
    with pytest.raises(ConfigError, match=r"Storing 2,001 steps .* needs 2\.0 GB"):
        collect(1, views={"long_ago": View("obs", -2000)})


def test_a_view_of_a_whole_trajectory():
    (trajectory,) = collect(20, views={"ahead": View("obs", "1:100")})
    with pytest.raises(ConfigError, match=r"100 shifts for 20 rows needs 2\.0 GB"):
        trajectory["ahead"]


def test_a_one_hot_input():
    with pytest.raises(ConfigError, match="input of 10,000,000,000 features needs"):
        PPO("MlpPolicy", lambda: Still(gym.spaces.Discrete(10**10)))


def test_a_sample_with_its_views():
    buffer = ReplayBuffer(4, views={"last": View("obs", "-3:0")})
    buffer.add(collect(2))
    with pytest.raises(ConfigError, match=r"A sample of 200 rows needs 2\.0 GB"):  # 2 + 2 * 4 observations a row
        buffer.sample(200)
    with pytest.raises(ConfigError, match="Lower batch_size"):
        buffer.sample(10**12)


def lines_for_a_view_of_each_key(n_keys):
    space = gym.spaces.Dict({f"key{i}": gym.spaces.Box(0, 1) for i in range(n_keys)})
    layout = Layout(Spec(space, Still.action_space, False))
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        readers = [Reader(View(f"obs/{key}", -1), layout) for key in space]
    finally:
        sys.settrace(earlier)
    assert [reader.indices for reader in readers] == [[i] for i in range(n_keys)]
    return lines


def test_views_of_many_keys_are_not_quadratic():
    assert lines_for_a_view_of_each_key(200) < 11 * lines_for_a_view_of_each_key(20)
