"""Environments whose rewards follow from something that the agents don't see."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LENGTH = 4


class Weather(ParallelEnv):
    """Each step pays every agent the weather, which only `state()` shows. Agent i observes `[t, i]`.

    All are truncated after `LENGTH` steps, but with `dies_at` the last agent is terminated at that step.
    """

    metadata = {"name": "weather"}  # noqa: RUF012
    render_mode = None

    def __init__(self, has_state=True, dies_at=None, state_size=2):
        self.possible_agents = ["a", "b"]
        self.dies_at = dies_at
        self.state_size = state_size
        if has_state:
            self.state_space = spaces.Box(-9, 9, (state_size,))

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.resize(np.float32([self.t, self.weather]), self.state_size)

    def _observations(self):
        return {name: np.float32([self.t, self.possible_agents.index(name)]) for name in self.agents}

    def reset(self, seed=None, options=None):
        self.generator = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.t = 0
        self.weather = self.generator.uniform(-1, 1)
        return self._observations(), {name: {} for name in self.agents}

    def step(self, actions):
        rewards = dict.fromkeys(self.agents, self.weather)
        self.t += 1
        self.weather = self.generator.uniform(-1, 1)
        terminations = {name: name == "b" and self.t == self.dies_at for name in self.agents}
        truncations = dict.fromkeys(self.agents, self.t == LENGTH)
        result = self._observations(), rewards, terminations, truncations, {name: {} for name in self.agents}
        self.agents = [name for name in self.agents if not (terminations[name] or truncations[name])]
        return result


class Stateless(Weather):
    """Without `state()` or `state_space`."""

    state = ParallelEnv.state

    def __init__(self, dies_at=None):
        super().__init__(has_state=False, dies_at=dies_at)


class Informed(gymnasium.Env):
    """Each step pays the number `obs["hidden"]["weather"]`. With discrete actions, the first is illegal."""

    def __init__(self, is_continuous=False):
        hidden = spaces.Dict(weather=spaces.Box(-1, 1, (1,)), season=spaces.Discrete(3, start=2))
        parts = {"hidden": hidden, "seen": spaces.Box(-1, 1, (3,))}
        if not is_continuous:
            parts["action_mask"] = spaces.MultiBinary(3)
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(3)

    def _observe(self):
        numbers = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        self.weather = float(numbers[0])
        obs = {"hidden": {"weather": numbers[:1], "season": 2 + self.t % 3}, "seen": numbers[1:]}
        if isinstance(self.action_space, spaces.Discrete):
            obs["action_mask"] = np.int8([0, 1, 1])
        return obs

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        reward = self.weather
        self.t += 1
        return self._observe(), reward, False, self.t == LENGTH, {}
