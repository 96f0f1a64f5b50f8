"""A grocer's daily order: nested observations, a choice plus a quantity as the action, a mask, and hidden state.

The week's demand is forecast on its first day only, so an agent has to remember it. The same agent is trained
with an LSTM and without.
"""

import argparse

import gymnasium
import numpy as np
from gymnasium import spaces

import rollick

NOBODY, FARM, WHOLESALER = range(3)
UNIT_COST = {NOBODY: 0.0, FARM: 0.45, WHOLESALER: 0.6}  # a unit sells for 1
MEAN_DEMAND = (1, 8, 16)
NO_FORECAST = len(MEAN_DEMAND)
WEEK, DAYS = 6, 24


class Grocer(gymnasium.Env):
    observation_space = spaces.Dict(
        shop=spaces.Dict(stock=spaces.Box(0, 30, (1,)), weekday=spaces.Discrete(WEEK)),
        market=spaces.Dict(forecast=spaces.Discrete(NO_FORECAST + 1), open=spaces.MultiBinary(2)),
    )
    action_space = spaces.Dict(supplier=spaces.Discrete(3), quantity=spaces.Box(0, 20, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, 0.0
        return self.morning()

    def morning(self):
        weekday = self.day % WEEK
        if weekday == 0:
            self.level = int(self.np_random.integers(len(MEAN_DEMAND)))
        self.open = np.array([1, self.np_random.random() < 0.6, self.np_random.random() < 0.9], np.int8)
        obs = {
            "shop": {"stock": np.float32([self.stock]), "weekday": weekday},
            "market": {"forecast": NO_FORECAST if weekday else self.level, "open": self.open[1:]},
        }
        return obs, {"action_mask": {"supplier": self.open}}

    def step(self, action):
        supplier = int(action["supplier"])
        if not self.open[supplier]:
            raise ValueError(f"Supplier {supplier} is closed today.")
        bought = 0.0 if supplier == NOBODY else float(action["quantity"][0])
        sold = min(self.stock + bought, self.np_random.poisson(MEAN_DEMAND[self.level]))
        self.stock = float(int(0.1 * (self.stock + bought - sold)))  # nearly all that is left spoils
        self.day += 1
        obs, info = self.morning()
        return obs, sold - UNIT_COST[supplier] * bought, False, self.day == DAYS, info


def train(policy, steps, seed, **memory):
    model = rollick.PPO(
        policy,
        Grocer,
        n_envs=32,
        n_steps=DAYS,
        batch_size=192,
        n_epochs=4,
        gamma=0.5,
        learning_rate=rollick.LinearSchedule(5e-3),
        normalize=True,
        policy_kwargs={"net_arch": [32], "squash_output": True, "log_std_init": -0.5, **memory},
        seed=seed,
    )
    with model:
        return model.learn(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="training steps of each agent")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    agents = {
        "with memory": train("MultiInputLstmPolicy", args.steps, args.seed, lstm_hidden_size=32),
        "without memory": train("MultiInputPolicy", args.steps, args.seed),
    }
    for name, model in agents.items():
        result = rollick.evaluate(model, Grocer, n_episodes=200, seed=1, n_envs=50)
        print(f"Profit {name}: {result.mean:.1f} +/- {result.std / 200**0.5:.1f}")
    print("No illegal action was taken: the environment raises on one.")


if __name__ == "__main__":
    main()
