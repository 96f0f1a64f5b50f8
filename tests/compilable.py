"""Environments in the Python that compiles, for the tests of running them. Worker processes import this module too."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Walk(gymnasium.Env):
    """A walk on a line, with noise and a wind. It counts its steps over all episodes, which no reset brings back."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    observation_space = spaces.Box(-100, 100, (3,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.wind = 0.25
        self.steps_ever = 0
        self.trap = -1  # the step that goes wrong
        self.mishap = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1.0, 1.0)
        if options is not None:
            self.place = options["place"]
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.place, self.t, self.steps_ever % 7], np.float32)

    def step(self, action):
        reward = -abs(self.place)
        if self.steps_ever == self.trap:
            reward = self.go_wrong()
        self.place += int(action) + self.wind + self.np_random.uniform(-0.5, 0.5)
        self.t += 1
        self.steps_ever += 1
        return self.observe(), reward, abs(self.place) > 4, self.t == 9, {"is_success": self.place > 0}

    def go_wrong(self):
        if self.mishap == 0:
            raise ValueError("the bridge is down")
        while self.mishap == 1:
            self.place += 1.0
        return float("nan")

    def move_to(self, place):
        self.place = place

    def render(self):
        return f"at {self.place:.3f} after {self.steps_ever}"


class Depot(gymnasium.Env):
    """Has nested observations and actions, a nested mask that may leave nothing, and an info whose type changes."""

    observation_space = spaces.Dict(
        stock=spaces.Box(-100, 100, (2, 2), np.float64),
        parts=spaces.Tuple((spaces.Discrete(9, start=-1), spaces.MultiBinary(2))),
        dials=spaces.MultiDiscrete([2, 3], start=[1, 4]),
    )
    action_space = spaces.Dict(
        amount=spaces.Box(-0.5, 0.5, (2,)), kind=spaces.Discrete(3, start=2), pair=spaces.MultiDiscrete([2, 3])
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = np.zeros((2, 2))
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return {"stock": self.stock, "parts": (self.t - 1, [self.t % 2, 1]), "dials": np.array([1, 4 + self.t % 3])}

    def action_masks(self):
        kinds = np.array([self.t % 4 == 0, self.t % 4 == 1, self.t % 4 < 3])
        return {"kind": kinds, "pair": (np.array([1, self.t % 2]), np.array([0, 1, 1], np.int8))}

    def step(self, action):
        self.t += 1
        self.stock[0, 0] += action["amount"][0]
        self.stock[0, 1] -= action["amount"][1]
        self.stock[1, 0] += action["kind"]
        self.stock[1, 1] += action["pair"][0] - action["pair"][1]
        info = {"profit": 1 if self.t < 3 else self.stock[0, 0], "levels": self.stock[1].astype(np.float32)}
        if self.t % 2:
            info["odd"] = np.uint8(self.t)
        return self.observe(), np.float32(self.stock[0, 1]), self.np_random.random() < 0.2, self.t == 6, info


class Talker(Walk):
    """Can't be compiled."""

    def step(self, action):
        print(end="")
        return super().step(action)


class Race(ParallelEnv):
    """Three runners leave the race one by one. The hare has other spaces than the two snails."""

    metadata = {"name": "race"}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = ["snail_0", "hare", "snail_1"]

    def observation_space(self, agent):
        return spaces.Discrete(50) if agent == "hare" else spaces.Box(0, 50, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "hare" else 2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.places = {agent: 0 for agent in self.agents}  # noqa: C420
        self.goal = 3 + seed % 4
        self.t = 0
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def observe(self, agent):
        if agent == "hare":
            return self.places[agent]
        return np.array([self.places[agent], self.t], np.float32)

    def step(self, actions):
        self.t += 1
        for agent, action in actions.items():
            self.places[agent] += int(action)
        observations = {agent: self.observe(agent) for agent in self.agents}
        rewards = {agent: 0.5 * float(actions[agent]) for agent in self.agents}
        terminations = {agent: self.places[agent] >= self.goal for agent in self.agents}
        truncations = {agent: self.t >= 8 for agent in self.agents}  # noqa: C420
        infos = {agent: {"place": self.places[agent]} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not terminations[agent] and not truncations[agent]]
        return observations, rewards, terminations, truncations, infos


class Hurdles(Race):
    """A race in which a runner may have to stand still, as `action_masks(agent)` says."""

    def action_masks(self, agent):
        may_run = (self.t + self.places[agent]) % 3 != 1
        return [True, may_run, may_run] if agent == "hare" else [True, may_run]


class Nim(AECEnv):
    """Two players take one to three sticks in turn, and who takes the last wins."""

    metadata = {"name": "nim"}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(0, 20, (1,)), action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        self.sticks = 2 + seed % 9
        self.rewards = {agent: 0 for agent in self.agents}  # noqa: C420
        self._cumulative_rewards = {agent: 0 for agent in self.agents}  # noqa: C420
        self.terminations = {agent: False for agent in self.agents}  # noqa: C420
        self.truncations = {agent: False for agent in self.agents}  # noqa: C420
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = "first"

    def observe(self, agent):
        mask = np.array([self.sticks > 0, self.sticks > 1, self.sticks > 2], np.int8)
        return {"observation": np.array([self.sticks], np.float32), "action_mask": mask}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        other = "second" if agent == "first" else "first"
        self._cumulative_rewards[agent] = 0
        self.sticks -= int(action) + 1
        if self.sticks == 0:
            self.rewards[agent] = 1
            self.rewards[other] = -1
            self.terminations = {name: True for name in self.agents}  # noqa: C420
        self.agent_selection = other
        self._accumulate_rewards()
