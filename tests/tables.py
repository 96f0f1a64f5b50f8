"""Small games with known answers. Worker processes import this module too."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

CLOCK = spaces.Box(0, 1e6, (1,))


class Turns(AECEnv):
    """Follows a script of (mover, rewards, ends), where `ends` maps agents to "terminated" or "truncated".

    Everybody sees the number of moves so far. An agent joins with its first turn or reward.
    """

    def __init__(self, script):
        self.script = script
        self.possible_agents = sorted({name for mover, rewards, ends in script for name in (mover, *rewards, *ends)})
        self.resets = 0

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.full(1, self.moves, np.float32)

    def reset(self, seed=None, options=None):
        self.resets, self.moves, self.agents = self.resets + 1, 0, []
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        self.agent_selection = self._join(self.script[0][0])

    def _join(self, name):
        if name not in self.agents:
            self.agents.append(name)
            self.rewards[name] = self._cumulative_rewards[name] = 0
            self.terminations[name] = self.truncations[name] = False
            self.infos[name] = {}
        return name

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        mover, rewards, ends = self.script[self.moves]
        assert mover == self.agent_selection
        self.moves, self._cumulative_rewards[mover] = self.moves + 1, 0
        self._clear_rewards()
        for name, reward in rewards.items():
            self.rewards[self._join(name)] = reward
        for name, end in ends.items():
            (self.terminations if end == "terminated" else self.truncations)[self._join(name)] = True
        self._accumulate_rewards()
        if self.moves < len(self.script):
            self.agent_selection = self._join(self.script[self.moves][0])
        self._deads_step_first()


class Together(ParallelEnv):
    """`lives` gives each agent's (first step, last step, end). Everybody sees the step, and is paid its number."""

    def __init__(self, lives):
        self.lives, self.possible_agents, self.resets = lives, list(lives), 0

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.resets, self.time = self.resets + 1, 0
        self.agents = [name for name, (first, _, _) in self.lives.items() if first == 0]
        return {name: np.zeros(1, np.float32) for name in self.agents}, {name: {} for name in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        told = [name for name, (first, last, _) in self.lives.items() if first <= self.time <= last]
        self.agents = [name for name in told if self.time < self.lives[name][1]]
        ends = {name: self.lives[name][2] for name in told if name not in self.agents}
        return (
            {name: np.full(1, self.time, np.float32) for name in told},
            {name: self.time * (name in actions) for name in told},
            {name: ends.get(name) == "terminated" for name in told},
            {name: ends.get(name) == "truncated" for name in told},
            {name: {} for name in told},
        )


class Unequal(ParallelEnv):
    """A picker is paid for naming the number that it sees, and a steerer for pushing the way that it is shown."""

    possible_agents = ("picker", "steerer")

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "picker" else spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "picker" else spaces.Box(-1, 1, (1,))

    def _deal(self):
        self.shown = {"picker": int(self.rng.integers(3)), "steerer": self.rng.uniform(-1, 1, 1).astype(np.float32)}
        return dict(self.shown)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), list(self.possible_agents), 0
        return self._deal(), {name: {} for name in self.agents}

    def step(self, actions):
        error = abs(actions["steerer"][0] - self.shown["steerer"][0])
        rewards = {"picker": float(actions["picker"] == self.shown["picker"]), "steerer": -float(error)}
        self.time += 1
        ends = dict.fromkeys(self.agents, self.time == 5)
        self.agents = [] if self.time == 5 else self.agents
        return self._deal(), rewards, ends, dict.fromkeys(ends, False), {name: {} for name in ends}


class Stuck(Turns):
    """On the second move, B's mask is empty."""

    def __init__(self):
        super().__init__([("A", {}, {}), ("B", {}, {"A": "terminated", "B": "terminated"})])

    def last(self, observe=True):
        *rest, _ = super().last(observe)
        return *rest, {"action_mask": np.full(3, self.moves != 1, np.int8)}

    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.infos["A"] = {"action_mask": np.ones(3, np.int8)}


def both(end):
    return {"A": end, "B": end}


def a_wins():
    return Turns([("A", {}, {}), ("B", {}, {}), ("A", {"A": 1, "B": -1}, both("terminated"))])


def first_legal(batch):
    return batch["mask"].argmax(1)
