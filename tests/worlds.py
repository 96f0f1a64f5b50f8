"""Environments for the tests of sampling, spaces and views. Worker processes import this module too."""

import copy
import os
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from toys import Counter

BACKENDS = ("inline", "thread", "process")

NESTED = spaces.Dict(
    position=spaces.Box(-5, 5, (2,)),
    parts=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Dict(bits=spaces.MultiBinary(2)))),
    dials=spaces.MultiDiscrete([2, 3], start=[1, 4]),
)
HYBRID = spaces.Dict(amount=spaces.Box(-1, 2, (2,)), kind=spaces.Discrete(4, start=2))


class Script(gymnasium.Env):
    """Plays `episodes` in a circle. Each is (observations, rewards, "terminated", "truncated" or "both")."""

    observation_space = spaces.Box(-1e6, 1e6, (1,))
    action_space = spaces.Discrete(1000)

    def __init__(self, *episodes):
        self.episodes, self.played, self.t = episodes, -1, 0

    def reset(self, *, seed=None, options=None):
        self.played, self.t = self.played + 1, 0
        return np.float32([self.episodes[self.played % len(self.episodes)][0][0]]), {}

    def step(self, action):
        observations, rewards, ending = self.episodes[self.played % len(self.episodes)]
        self.t += 1
        over = self.t == len(rewards)
        flags = over and ending != "truncated", over and ending != "terminated"
        return np.float32([observations[self.t]]), rewards[self.t - 1], *flags, {}


def option_ranges(space):
    """(path, element, first value, number of values) of every choice in an action, in the order of a flat mask."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [((key, *path), *rest) for key, child in children for path, *rest in option_ranges(child)]
    if isinstance(space, spaces.Discrete):
        return [((), 0, int(space.start), int(space.n))]
    if isinstance(space, spaces.MultiDiscrete):
        return [((), i, int(a), int(n)) for i, (a, n) in enumerate(zip(space.start.flat, space.nvec.flat, strict=True))]
    return [((), i, 0, 2) for i in range(np.prod(space.shape))] if isinstance(space, spaces.MultiBinary) else []


class Strict(gymnasium.Env):
    """Random observations, masks, rewards and ends in any spaces. It raises on an illegal or misshapen action.

    `masks` is None, "obs", "info" or "method".
    """

    def __init__(self, observation_space=NESTED, action_space=HYBRID, masks=None, legal_share=0.5, end_chance=0.15):
        self.observation_space = self.inner = copy.deepcopy(observation_space)
        self.action_space, self.masks = action_space, masks
        self.legal_share, self.end_chance = legal_share, end_chance
        self.choices = option_ranges(action_space)
        if masks == "obs":
            mask_space = spaces.MultiBinary(sum(n for *_, n in self.choices))
            self.observation_space = spaces.Dict(observation=self.inner, action_mask=mask_space)
        if masks == "method":
            self.action_masks = lambda: np.concatenate(self.legal)

    def show(self):
        self.legal = [self.np_random.random(n) < (self.legal_share if self.masks else 1) for *_, n in self.choices]
        for options in self.legal:
            options[self.np_random.integers(len(options))] = True
        obs, mask = self.inner.sample(), np.concatenate([np.zeros(0), *self.legal]).astype(np.int8)
        if self.masks == "obs":
            return {"observation": obs, "action_mask": mask}, {}
        return obs, {"action_mask": mask} if self.masks == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.inner.seed(seed)
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        for (path, element, start, _), options in zip(self.choices, self.legal, strict=True):
            part = action
            for key in path:
                part = part[key]
            assert options[np.ravel(part)[element] - start], f"{action!r} is illegal"
        terminated, truncated = self.np_random.random(2) < self.end_chance / 2
        obs, info = self.show()
        return obs, float(self.np_random.normal()), bool(terminated), bool(truncated), info


class Faulty(Counter):
    """A counter whose result of step `at`, a list, goes through `spoil`."""

    def __init__(self, spoil, at=2):
        super().__init__(100)
        self.spoil, self.at = spoil, at

    def step(self, action):
        result = list(super().step(action))
        if self.count == self.at + 1:
            self.spoil(result)
        return tuple(result)


def explode(*_):
    raise ZeroDivisionError("the reactor melted")


class Reporter(Counter):
    """Tells about its process in `info`."""

    def step(self, action):
        threads = int(os.environ["OPENBLAS_NUM_THREADS"])
        return *super().step(action)[:4], {"torch": "torch" in sys.modules, "pid": os.getpid(), "threads": threads}


class Reusing(Counter):
    """Returns the same array every time, as environments that wrap a simulator do."""

    def __init__(self):
        super().__init__()
        self.buffer = np.zeros(1, np.float32)

    def reset(self, **options):
        self.buffer[:] = super().reset(**options)[0]
        return self.buffer, {}

    def step(self, action):
        self.buffer[:], *rest = super().step(action)
        return self.buffer, *rest


class Sleepy(Counter):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


class Informative(Counter):
    """`info` always has "count", which is whole at first, and has "bonus" only at an episode's end."""

    def step(self, action):
        *result, _ = super().step(action)
        info = {"count": self.count if self.count < 2 else self.count + 0.5, "nested": {"pair": np.float32([1, 2])}}
        return *result, info | ({"bonus": 7.0} if result[3] else {})


def pairs(trajectory):
    """(observation, next observation) of each row of a counter."""
    return list(zip(trajectory["obs"][:, 0].tolist(), trajectory["next_obs"][:, 0].tolist(), strict=True))


def noisy(batch):
    """An actor of two options that draws from the stream's own noise."""
    return (batch.uniform(1)[:, 0] < 0.5).astype(np.int64)


def with_extras(batch):
    obs = batch["obs"][:, 0]
    return {"action": np.zeros(len(obs), int), "double": 2 * obs, "parts": {"pair": np.stack([obs, -obs], axis=1)}}


def accumulate(batch):
    """An actor whose state is the sum of the episode's observations, on top of the initial state."""
    return {"action": np.zeros(len(batch["obs"]), int), "state": batch["last_state"] + batch["obs"][:, 0]}
