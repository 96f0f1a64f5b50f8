"""A game of two teams that have different spaces."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

PAY = {"hunter_0": 1.0, "hunter_1": 3.0, "prey_0": 2.5}


class Hunt(ParallelEnv):
    """Each of its two steps gives every agent its `PAY`, whatever it does. So the returns are 2, 6 and 5."""

    metadata = {"name": "hunt"}  # noqa: RUF012
    possible_agents = tuple(PAY)

    def observation_space(self, agent):
        return spaces.Box(0, 2, (2 if agent == "prey_0" else 1,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "prey_0" else 2)

    def _observations(self):
        return {name: np.full(self.observation_space(name).shape, self.t, np.float32) for name in PAY}

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = list(PAY)
        return self._observations(), {name: {} for name in PAY}

    def step(self, actions):
        assert all(self.action_space(name).contains(action) for name, action in actions.items())
        self.t += 1
        is_over = self.t == 2
        if is_over:
            self.agents = []
        return self._observations(), PAY, dict.fromkeys(PAY, is_over), dict.fromkeys(PAY, False), {}
