"""Small environments with known answers, shared by the tests. Worker processes import this module too."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Shows 0, 1, 2, ..., pays 1 a step, and ends on reaching `length`: by truncation, unless it `terminates`."""

    observation_space = spaces.Box(0, 1e6, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates, self.count = length, terminates, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        return np.full(1, self.count, np.float32), 1.0, over and self.terminates, over and not self.terminates, {}


def zeros(batch):
    """An actor that always takes action 0."""
    return np.zeros(len(batch.valid("obs")), np.int64)


def assert_same_weights(first, second):
    """Bit for bit."""
    mine, theirs = first.policy.state_dict(), second.policy.state_dict()
    assert list(mine) == list(theirs)
    for name in mine:
        np.testing.assert_array_equal(mine[name].numpy(), theirs[name].numpy(), err_msg=name)
