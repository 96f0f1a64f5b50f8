"""Environments for the replay buffer and the off-policy algorithms. Worker processes import this module too."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Script(gymnasium.Env):
    """Shows 0, 1, 2, ... and pays `rewards` in turn. The last step sets the flags in `end`. `masks` go by state."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, rewards, end=("truncated",), masks=None):
        self.rewards, self.end, self.masks = rewards, end, masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._observe()

    def step(self, action):
        self.count += 1
        (obs, info), end = self._observe(), self.end if self.count == len(self.rewards) else ()
        return obs, self.rewards[self.count - 1], "terminated" in end, "truncated" in end, info

    def _observe(self):
        info = {} if self.masks is None else {"action_mask": np.array(self.masks[self.count], bool)}
        return np.full(1, self.count, np.float32), info


class Wander(gymnasium.Env):
    """Random nested observations and short episodes. With options, it has masks, and raises at an illegal action."""

    observation_space = spaces.Dict(
        {
            "x": spaces.Box(-9, 9, (3,)),
            "rest": spaces.Tuple([spaces.Discrete(4, start=-1), spaces.Box(0, 9, (2,), "u1")]),
        }
    )

    def __init__(self, action_space=None):
        self.action_space = spaces.Discrete(4, start=2) if action_space is None else action_space
        self.masked = isinstance(self.action_space, spaces.Discrete)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(live=True)

    def step(self, action):
        assert self.action_space.contains(action), f"{action} is outside the space"
        assert not self.masked or self.mask[action - self.action_space.start], f"{action} is illegal"
        terminated, truncated = (self.np_random.random(2) < 0.1).tolist()
        reward = self.np_random.normal() + float(spaces.flatten(self.action_space, action)[0])
        obs, info = self._observe(live=not (terminated or truncated))
        return obs, reward, terminated, truncated, info

    def _observe(self, live):
        rng = self.np_random
        obs = {"x": rng.uniform(-1, 3, 3).astype("f4"), "rest": (rng.integers(-1, 3), rng.integers(0, 3, 2, "u1"))}
        if not self.masked:
            return obs, {}
        self.mask = rng.random(self.action_space.n) < 0.3
        self.mask[rng.integers(self.action_space.n)] |= live
        return obs, {"action_mask": self.mask}


def wander_with_reals():
    return Wander(spaces.Box(np.float32([-2, 1]), np.float32([2, 4])))


def legal_choice(batch):
    """An actor for `Wander` that writes a column of its own."""
    noise = batch.uniform(4)
    return {"action": 2 + (noise * batch["mask"]).argmax(1), "note": noise[:, 0]}


class Frames(gymnasium.Env):
    """Grey pictures whose every pixel is the number of the step."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=84, length=250):
        self.observation_space, self.length = spaces.Box(0, 255, (side, side, 1), "u1"), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(self.observation_space.shape, "u1"), {}

    def step(self, action):
        self.count += 1
        return np.full(self.observation_space.shape, self.count, "u1"), 1.0, self.count == self.length, False, {}
