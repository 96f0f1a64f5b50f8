"""A goal environment whose observations say all that a test needs to work out any target by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces

LONGEST = 7
PLACES = 5
PIT = 4  # the place where an episode ends under any goal


class Route(gymnasium.Env):
    """Follows a random route whatever it is told, and shows the route and the step. It never terminates."""

    def __init__(self, continuous=False):
        place = spaces.Box(0, PLACES, (1,))
        self.observation_space = spaces.Dict(
            route=spaces.Box(0, PLACES, (LONGEST + 1,)),
            t=spaces.Box(0, LONGEST, (1,)),
            own_goal=place,
            achieved_goal=place,
            desired_goal=place,
        )
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.route = self.np_random.integers(PLACES, size=LONGEST + 1).astype(np.float32)
        self.goal = np.float32([self.np_random.integers(PLACES - 1)])
        self.t = 0
        return self.shown(), {}

    def step(self, action):
        self.t += 1
        obs = self.shown()
        info = {"toll": toll(self.t)}
        reward = self.compute_reward(obs["achieved_goal"][None], self.goal[None], [info])[0]
        return obs, float(reward), self.ends(obs), self.t == LONGEST, info

    def ends(self, obs):
        return False

    def shown(self):
        achieved = self.route[self.t : self.t + 1]
        obs = {"route": self.route, "t": np.float32([self.t]), "achieved_goal": achieved}
        return obs | {"own_goal": self.goal, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class SilentlyEndingRoute(Route):
    """It terminates at the goal, and in the pit."""

    def ends(self, obs):
        return bool(obs["achieved_goal"][0] in (self.goal[0], PIT))


class EndingRoute(SilentlyEndingRoute):
    """Like those of Gymnasium-Robotics, its `compute_terminated` takes one step."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)


def toll(t):
    """It is an int at first, as a script's numbers often are."""
    return 0 if t < 3 else t / 8


class TollRoute(Route):
    """Its reward has a part that only `info` tells."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - [step["toll"] for step in info]
