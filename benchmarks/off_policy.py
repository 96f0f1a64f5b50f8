"""How many steps the off-policy agents that `results.py` leaves out need to reach a goal.

    python benchmarks/off_policy.py [CASE ...]

Training stops when 100 deterministic episodes reach the goal. The return that is printed is that of 100 others.
"""

import sys
from typing import NamedTuple

import gymnasium

import rollick

SEEDS = (0, 1, 2)


class Strict(gymnasium.Wrapper):
    """Raises at an action that the last mask forbade."""

    def reset(self, **arguments):
        obs, self.info = self.env.reset(**arguments)
        return obs, self.info

    def step(self, action):
        if not self.info["action_mask"][action]:
            raise ValueError(f"The action {action} is illegal.")
        *result, self.info = self.env.step(action)
        return *result, self.info


def taxi():
    return Strict(gymnasium.make("Taxi-v4"))


class Case(NamedTuple):
    algorithm: str
    env: object
    goal: float
    budget: int
    every: int
    settings: dict


BRISK = {"learning_rate": 1e-3, "batch_size": 64, "target_update_interval": 250}
MEDIUM = {"net_arch": [128, 128]}
NOISY = {"noise_type": "normal", "noise_std": 0.1, "policy_kwargs": MEDIUM}
CASES = {
    "rainbow": Case(
        "Rainbow", "CartPole-v1", 475, 100_000, 2000, BRISK | {"normalize": "obs", "policy_kwargs": MEDIUM}
    ),
    "ddpg": Case("DDPG", "Pendulum-v1", -200, 20_000, 1000, NOISY),
    "taxi": Case("DQN", taxi, 7, 200_000, 50_000, BRISK | {"gamma": 0.9, "double_q": True, "dueling": True}),
}


class UntilGoal(rollick.Callback):
    def __init__(self, case):
        self.case, self.reached = case, False

    def on_update(self, update):
        if self.model.num_timesteps % self.case.every == 0:
            self.reached = rollick.evaluate(self.model, self.case.env, 100, seed=100, n_envs=50).mean >= self.case.goal
        return not self.reached


def main(names):
    if unknown := set(names) - set(CASES):
        sys.exit(f"There is no case {sorted(unknown)}. Choose from: {', '.join(CASES)}.")
    missed = 0
    for name in names or CASES:
        case = CASES[name]
        for seed in SEEDS:
            with getattr(rollick, case.algorithm)("MlpPolicy", case.env, seed=seed, **case.settings) as model:
                model.learn(case.budget, UntilGoal(case))
            mean = rollick.evaluate(model, case.env, 100, seed=200, n_envs=20).mean
            missed += mean < case.goal
            print(f"{name}, seed {seed}: {mean:.1f} (goal {case.goal}) after {model.num_timesteps:,} steps", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
