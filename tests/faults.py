"""Environments that die, hang or keep secrets. Worker processes import this module too."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def strike(kind, marker):
    """Go wrong once, or with no `marker` every time. The marker is a file, so that it outlasts the process."""
    if marker is not None:
        if Path(marker).exists():
            return
        Path(marker).touch()
    if kind == "hang":
        time.sleep(600)
    elif kind == "exit":
        os._exit(3)
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "segfault": signal.SIGSEGV}[kind])


def doomed(env, at, kind="kill", marker=None):
    """`env`, or the environment of that id, whose process is struck in its call number `at` to `step`."""
    from rollick.envs.source import make

    env = make(env) if isinstance(env, str) else env
    step, calls = env.step, iter(range(1, 10**9))

    def stepping(action):
        if next(calls) == at:
            strike(kind, marker)
        return step(action)

    env.step = stepping
    return env


class Drift(gymnasium.Env):
    """An endless random walk that takes `seconds` a step."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def noise(self):
        return self.np_random.normal()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.noise()
        return np.array([self.place], np.float32), {}

    def step(self, action):
        time.sleep(self.seconds) if self.seconds else None
        self.place = 0.9 * self.place + action - 0.5 + self.noise()
        return np.array([self.place], np.float32), -abs(self.place), False, False, {}


class Unseeded(Drift):
    def noise(self):
        return np.random.default_rng().normal()


class SelfSeeded(Drift):
    """It keeps generators of its own, as many environments do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.new, self.old, self.plain = (
                np.random.default_rng(seed),
                np.random.RandomState(seed),
                random.Random(seed),
            )
        return super().reset(seed=seed)

    def noise(self):
        return self.new.normal() + self.old.normal() + self.plain.gauss(0, 1)


class Ageing(Drift):
    """It remembers how many episodes it has had, which shows only in the episodes after the present one."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def noise(self):
        return self.np_random.normal() + self.episodes


class Candid(Ageing):
    def get_state(self):
        return {"episodes": self.episodes, "place": self.place}

    def set_state(self, state):
        self.episodes, self.place = state["episodes"], state["place"]


def limited(kind, steps=7):
    return lambda: gymnasium.wrappers.TimeLimit(kind(), steps)
