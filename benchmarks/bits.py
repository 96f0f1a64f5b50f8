"""A small goal environment. Its module imports no torch, so a worker starts quickly."""

import gymnasium
import numpy as np
from gymnasium import spaces


class FlipBits(gymnasium.Env):
    """The task of Andrychowicz et al. (2017): reach a random goal from a random start, in one flip for each bit."""

    def __init__(self, n_bits=15):
        self.n_bits = n_bits
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(n_bits), desired_goal=spaces.MultiBinary(n_bits)
        )
        self.action_space = spaces.Discrete(n_bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.n_bits), dtype=np.int8)
        self.n_flips = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.n_flips += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        is_success = self.compute_terminated(self.bits, self.goal, {})
        return self.observe(), reward, is_success, self.n_flips == self.n_bits, {"is_success": is_success}

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(axis=-1).astype(np.float32)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal.tobytes() == desired_goal.tobytes()
