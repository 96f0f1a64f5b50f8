"""A custom policy: attention over a view of its own past states.

The task shows a stream of symbols, one of them marked, and at the end asks which one that was.
"""

import argparse
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import rollick

SYMBOLS, LENGTH = 4, 8
WIDTH, WINDOW = 32, 8


class MarkedSymbol(gymnasium.Env):
    observation_space = spaces.Dict(
        symbol=spaces.Discrete(SYMBOLS), marked=spaces.Discrete(2), asked=spaces.Discrete(2)
    )
    action_space = spaces.Discrete(SYMBOLS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbols = self.np_random.integers(SYMBOLS, size=LENGTH + 1)
        self.t, self.marked = 0, self.np_random.integers(LENGTH - 1)
        return self.show(), {}

    def show(self):
        return {
            "symbol": self.symbols[self.t],
            "marked": int(self.t == self.marked),
            "asked": int(self.t == LENGTH - 1),
        }

    def step(self, action):
        self.t += 1
        over = self.t == LENGTH
        return self.show(), float(over and action == self.symbols[self.marked]), over, False, {}


class AttentionPolicy(rollick.ActorCritic):
    """Each step stores one state, and attends to those of the steps before it.

    As in Transformer-XL (Dai et al., 2019), past states are read as they were stored: no gradient flows into them.
    """

    columns: ClassVar = {"state": np.zeros(WIDTH, np.float32)}
    views: ClassVar = {"past": rollick.View("state", f"-{WINDOW}:-1")}

    def build_memory(self, n_features):
        self.embed = nn.Sequential(nn.Linear(n_features, WIDTH), nn.LayerNorm(WIDTH))
        self.ages = nn.Parameter(torch.zeros(WINDOW + 1, WIDTH))
        self.attend = nn.MultiheadAttention(WIDTH, num_heads=4, batch_first=True)
        return 2 * WIDTH

    def remember(self, features, batch):
        state = self.embed(features[0])
        # The present state is among the keys, so that an episode's first step has something to attend to.
        keys = torch.cat([batch["past"], state[:, None]], dim=1) + self.ages
        padding = nn.functional.pad(~batch.valid("past"), (0, 1))
        found, _ = self.attend(state[:, None], keys, keys, key_padding_mask=padding, need_weights=False)
        both = torch.cat([state, found[:, 0]], dim=1)
        return (both, both), {"state": state}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000, help="training steps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    settings = {"n_envs": 32, "n_steps": 2 * LENGTH, "batch_size": 256, "n_epochs": 4, "learning_rate": 2e-3}
    with rollick.PPO(
        AttentionPolicy, MarkedSymbol, policy_kwargs={"net_arch": [32]}, seed=args.seed, **settings
    ) as model:
        model.learn(args.steps)
    result = rollick.evaluate(model, MarkedSymbol, n_episodes=400, seed=1, n_envs=50)
    print(f"Share of right answers: {result.mean:.2f} (chance is {1 / SYMBOLS:.2f})")


if __name__ == "__main__":
    main()
