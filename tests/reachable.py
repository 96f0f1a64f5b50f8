"""Environments for the tests of reaching and moving them. Worker processes import this module too."""

import os
import sqlite3
import time

import gymnasium
import numpy as np
from toys import Counter

PAY = {"bonus": 0.0}


class Levelled(Counter):
    """Episodes of four steps, each of which pays `level`. It remembers the arguments of its resets."""

    def __init__(self):
        super().__init__(4)
        self.level = 0.0
        self.asked = None

    def reset(self, *, seed=None, options=None):
        self.asked = seed, options and options["start"]
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.level, *rest

    def harder(self, by=1.0):
        self.level += by
        return self.level

    def pid(self):
        return os.getpid()

    def fail(self):
        raise PickyError("valve", 7)


class PickyError(Exception):
    """Pickle alone can't bring this back, since its constructor doesn't take its `args`."""

    def __init__(self, part, code):
        super().__init__(f"{part} failed with {code}")
        self.code = code


class Failing(Levelled):
    def step(self, action):
        self.fail()


class Ageing(Counter):
    """Pays the number of its resets so far: state that outlasts an episode."""

    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.resets), *rest


class Configured(Levelled):
    def __init__(self, config):
        super().__init__()
        self.config = config


class PaidGlobally(Levelled):
    def step(self, action):
        self.level = PAY["bonus"]
        return super().step(action)


class Stored(Counter):
    """Waits in every step, and has a connection that only the thread that opened it may use."""

    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")

    def step(self, action):
        time.sleep(0.01)
        self.database.execute("select 1")
        return super().step(action)

    def close(self):
        self.database.close()


class Unseeded(Counter):
    def reset(self, **arguments):
        super().reset(**arguments)
        self.offset = np.float32(int.from_bytes(os.urandom(2)))
        return np.float32([self.offset]), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + self.offset, *rest


def only_in(pid):
    """A counter, but only in this process."""
    if os.getpid() != pid:
        raise OSError("no licence here")
    return Counter()


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=20)
