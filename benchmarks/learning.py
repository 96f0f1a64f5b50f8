"""The tasks of results.py, and one training run: `python learning.py TASK LIBRARY SEED` prints it as JSON."""

import json
import sys
import time
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from counterparts import raw_predict, sb3_model

import rollick
from rollick.experiments.config import presets

EPISODES = 100
_POINTS = 50
_WORTH_COMPILING = 500_000  # steps
_EVALUATION_SEED = 1_000_000


class Task(NamedTuple):
    algorithm: str
    env: str
    published: float
    blind: bool = False  # an LSTM, and no velocities
    by_training: bool = False  # scored by the last episodes of training, as CleanRL does

    @property
    def title(self):
        return f"LSTM PPO, {self.env} without velocities" if self.blind else f"{self.algorithm}, {self.env}"

    @property
    def short_below(self):
        """The score below which a run falls short: 10% below the published return."""
        return self.published - 0.1 * abs(self.published)

    def preset(self):
        preset = presets.find(self.algorithm, self.env)
        if not self.blind:
            return preset
        networks = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
        settings = preset.settings | {"normalize": True, "policy_kwargs": networks}
        return preset._replace(policy="MlpLstmPolicy", settings=settings)

    def make_env(self):
        env = gymnasium.make(self.env)
        if not self.blind:
            return env
        return gymnasium.wrappers.TransformObservation(env, lambda obs: obs * np.float32([1, 0, 1, 0]), None)


# The cheapest come first. Published returns are from RL Baselines3 Zoo's benchmark.md, and for MuJoCo from CleanRL.
TASKS = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 500),
    "trpo-cartpole": Task("TRPO", "CartPole-v1", 500),
    "trpo-pendulum": Task("TRPO", "Pendulum-v1", -175),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", -172),
    "lstm-cartpole": Task("PPO", "CartPole-v1", 500, blind=True),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 500),
    "a2c-cartpole": Task("A2C", "CartPole-v1", 500),
    "ppo-mountaincar": Task("PPO", "MountainCar-v0", -110),
    "a2c-pendulum": Task("A2C", "Pendulum-v1", -163),
    "ppo-acrobot": Task("PPO", "Acrobot-v1", -73.5),
    "dqn-acrobot": Task("DQN", "Acrobot-v1", -76.6),
    "ppo-lunarlander": Task("PPO", "LunarLander-v3", 242),
    "td3-pendulum": Task("TD3", "Pendulum-v1", -152),
    "ppo-halfcheetah": Task("PPO", "HalfCheetah-v4", 1443, by_training=True),
    "sac-pendulum": Task("SAC", "Pendulum-v1", -157),
    "ppo-hopper": Task("PPO", "Hopper-v4", 2383, by_training=True),
}


def train_rollick(task, seed, episodes):
    class Note(rollick.Callback):
        def on_episode_end(self, episode):
            episodes.append((self.model.num_timesteps, episode.reward))

    _, policy, steps, settings = task.preset()
    if steps >= _WORTH_COMPILING:
        settings["compile_env"] = "auto"
    with getattr(rollick, task.algorithm)(policy, task.make_env, seed=seed, backend="inline", **settings) as model:
        return model.learn(steps, Note()).predict


def train_sb3(task, seed, episodes):
    from stable_baselines3.common import callbacks, env_util

    class Note(callbacks.BaseCallback):
        def _on_step(self):
            ended = (info["episode"] for info in self.locals["infos"] if "episode" in info)
            episodes.extend((self.num_timesteps, episode["r"]) for episode in ended)
            return True

    _, policy, steps, settings = task.preset()
    env = env_util.make_vec_env(task.make_env, settings.pop("n_envs", 1))
    # SB3 seeds environment i with seed + i, so neighbouring seeds would share episodes.
    model = sb3_model(task.algorithm, policy, env, 1000 * seed, settings)
    return raw_predict(model.learn(steps, Note()))


def evaluate(task, predict):
    """The deterministic policy's return in each of the same episodes, for every library and seed."""
    envs = gymnasium.vector.SyncVectorEnv([task.make_env] * EPISODES)
    obs, state = envs.reset(seed=_EVALUATION_SEED)[0], None
    returns, running = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        action, state = predict(obs, state, np.full(EPISODES, state is None), deterministic=True)
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns


def run(task, library, seed):
    episodes, started = [], time.process_time()
    predict = {"rollick": train_rollick, "sb3": train_sb3}[library](task, seed, episodes)
    seconds = time.process_time() - started
    ends, returns = np.array(episodes).T
    bins = np.ceil(ends * _POINTS / ends.max())
    curve = [(ends[bins == b].mean(), returns[bins == b].mean()) for b in np.unique(bins)]
    score = (returns[-EPISODES:] if task.by_training else evaluate(task, predict)).mean()
    return {"score": score, "seconds": seconds, "curve": curve}


if __name__ == "__main__":
    print(f"\n{json.dumps(run(TASKS[sys.argv[1]], sys.argv[2], int(sys.argv[3])))}")
