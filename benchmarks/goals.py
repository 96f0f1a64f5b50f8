"""What hindsight replay learns, and how fast it trains beside Stable-Baselines3.

    python benchmarks/goals.py TASK [--seeds 0 1 2 3 4] [--library rollick sb3] [--steps N]

The tasks are "bits", "bits-alone" (the same without hindsight) and "fetch", which needs gymnasium-robotics. A score is
that of the deterministic policy in the same 200 episodes. The time is that of making the model and of `learn`.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
from bits import FlipBits
from counterparts import raw_predict, sb3_model

import rollick
from rollick.experiments.config import presets

EPISODES = 200
EVALUATION_SEED = 1_000_000


def fetch_reach():
    return gymnasium.make("fetch:FetchReach-v4")


class Task(NamedTuple):
    algorithm: str
    make_env: Callable[[], gymnasium.Env]
    steps: int
    settings: dict


FOR_BITS = {
    "learning_rate": 1e-3,
    "gamma": 0.9,
    "batch_size": 128,
    "target_update_interval": 500,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256]},
}
FOR_FETCH = presets.find("TQC", "FetchReach").settings
TASKS = {
    "bits": Task("DQN", FlipBits, 50_000, FOR_BITS | {"replay_buffer_class": "HerReplayBuffer"}),
    "bits-alone": Task("DQN", FlipBits, 50_000, FOR_BITS),
    "fetch": Task("TQC", fetch_reach, 20_000, FOR_FETCH),
}


def train_rollick(task, seed):
    algorithm = getattr(rollick, task.algorithm)
    with algorithm("MultiInputPolicy", task.make_env, seed=seed, **task.settings) as model:
        model.learn(task.steps)
    if model.engine != "fused":
        warnings.warn(f"The model ran on torch, since {model.engine_reason}.", stacklevel=1)
    return lambda obs: model.predict(obs, deterministic=True)[0]


def train_sb3(task, seed):
    from stable_baselines3.common.vec_env import DummyVecEnv

    model = sb3_model(task.algorithm, "MultiInputPolicy", DummyVecEnv([task.make_env]), seed, task.settings)
    model.learn(task.steps)
    predict = raw_predict(model)
    return lambda obs: predict(obs, deterministic=True)[0]


def evaluate(task, act):
    """The mean return, and the share of episodes that end in success."""
    env = task.make_env()
    total = 0.0
    successes = 0
    for episode in range(EPISODES):
        obs, _ = env.reset(seed=EVALUATION_SEED + episode)
        is_over = False
        while not is_over:
            obs, reward, terminated, truncated, info = env.step(act(obs))
            total += float(reward)
            is_over = terminated or truncated
        successes += bool(info["is_success"])
    return total / EPISODES, successes / EPISODES


def main():
    trainers = {"rollick": train_rollick, "sb3": train_sb3}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--library", choices=trainers, nargs="+", default=["rollick"])
    parser.add_argument("--steps", type=int, help="in place of the task's own number")
    arguments = parser.parse_args()
    task = TASKS[arguments.task]
    task = task._replace(steps=arguments.steps or task.steps)
    for library in arguments.library:
        returns = []
        for seed in arguments.seeds:
            started = time.perf_counter()
            started_cpu = time.process_time()
            act = trainers[library](task, seed)
            times = f"{time.perf_counter() - started:.1f} s ({time.process_time() - started_cpu:.1f} s of CPU)"
            mean, success = evaluate(task, act)
            returns.append(mean)
            print(f"{arguments.task}, {library}, seed {seed}: return {mean:.2f}, success {success:.1%}, {times}")
        print(f"{arguments.task}, {library}: median return {statistics.median(returns):.2f}", flush=True)


if __name__ == "__main__":
    main()
