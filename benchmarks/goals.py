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
import numpy as np
from gymnasium import spaces

import rollick
from rollick.experiments.config import presets

EPISODES = 200
EVALUATION_SEED = 1_000_000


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
    import sb3_contrib
    import stable_baselines3 as sb3
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    settings = dict(task.settings)
    env = DummyVecEnv([task.make_env])
    is_normalised = settings.pop("normalize", False)
    if is_normalised:
        env = VecNormalize(env, gamma=settings["gamma"])
    buffer = sb3.HerReplayBuffer if settings.pop("replay_buffer_class", None) else None
    algorithm = getattr(sb3 if hasattr(sb3, task.algorithm) else sb3_contrib, task.algorithm)
    model = algorithm("MultiInputPolicy", env, seed=seed, device="cpu", replay_buffer_class=buffer, **settings)
    model.learn(task.steps)
    return lambda obs: model.predict(env.normalize_obs(obs) if is_normalised else obs, deterministic=True)[0]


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
