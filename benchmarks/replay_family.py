"""The returns of TQC, CrossQ and recurrent SAC after a fixed number of steps.

    python benchmarks/replay_family.py [CASE ...] [--seeds 0 1 2 3 4]

A return is the last agent's mean over 100 deterministic episodes, which are those of `results.py`. TQC and CrossQ
have their presets' settings, which are those of RL Baselines3 Zoo, and fewer than its 20,000 steps.
"""

import argparse
import statistics
from typing import NamedTuple

import gymnasium
import numpy as np
from learning import evaluate

import rollick
from rollick.experiments.config import presets


class Case(NamedTuple):
    algorithm: str
    env: str
    steps: int
    settings: dict
    policy: str = "MlpPolicy"
    hides_velocity: bool = False

    def make_env(self):
        env = gymnasium.make(self.env)
        if not self.hides_velocity:
            return env
        angle_only = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[:2], angle_only)


BLIND = {"learning_rate": 3e-3, "batch_size": 128, "buffer_size": 50_000, "policy_kwargs": {"net_arch": [64, 64]}}
LSTM = BLIND | {"max_seq_len": 8, "burn_in": 4, "policy_kwargs": {"net_arch": [64, 64], "lstm_hidden_size": 32}}
CASES = {
    "tqc-pendulum": Case("TQC", "Pendulum-v1", 10_000, presets.find("TQC", "Pendulum").settings),
    "crossq-pendulum": Case("CrossQ", "Pendulum-v1", 6000, presets.find("CrossQ", "Pendulum").settings),
    "lstm-sac-blind": Case("SAC", "Pendulum-v1", 10_000, LSTM, "MlpLstmPolicy", hides_velocity=True),
    "sac-blind": Case("SAC", "Pendulum-v1", 10_000, BLIND, hides_velocity=True),
}


def final_return(case, seed):
    kind = getattr(rollick, case.algorithm)
    with kind(case.policy, case.make_env, seed=seed, backend="inline", engine="fused", **case.settings) as model:
        return evaluate(case, model.learn(case.steps).predict).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"By default all: {', '.join(CASES)}.")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {sorted(unknown)}")
    for name in arguments.cases or CASES:
        returns = []
        for seed in arguments.seeds:
            returns.append(final_return(CASES[name], seed))
            print(f"{name}, seed {seed}: {returns[-1]:.1f} after {CASES[name].steps:,} steps", flush=True)
        if len(returns) > 1:
            print(f"{name}: median {statistics.median(returns):.1f}", flush=True)


if __name__ == "__main__":
    main()
