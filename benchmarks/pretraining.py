"""Whether `learn` keeps what `pretrain` cloned. Prints a Markdown row for each seed.

A rule is the teacher, and the model then learns with its default settings and `normalize=True`. It is scored on 20
episodes after pretraining, and again at even intervals. The training episodes explore, and count too.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import rollick

OFFSET = np.float32([50, -20, 10, 100])
N_EPISODES = 20
WINDOW = 10  # training episodes


def offset_cartpole():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs + OFFSET, space)


def balance(obs):
    position, velocity, angle, spin = obs - OFFSET
    return int(0.1 * position + 0.3 * velocity + 3 * angle + spin > 0)


def swing_up(obs):
    cosine, sine, spin = obs
    if cosine > 0.85:
        return np.clip([-10 * np.arctan2(sine, cosine) - 2 * spin], -2, 2)
    energy = 0.5 * spin**2 + 15 * (cosine - 1)
    return np.clip([-0.5 * energy * (1 if spin >= 0 else -1)], -2, 2)


class Task(NamedTuple):
    env: Any
    rule: Callable
    steps: int
    interval: int


CARTPOLE = Task(offset_cartpole, balance, steps=102_400, interval=2048)
TASKS = {
    "PPO": CARTPOLE,
    "DQN": CARTPOLE._replace(steps=51_200),
    "SAC": Task("Pendulum-v1", swing_up, steps=20_000, interval=2000),
}
SETTINGS = {"SAC": {"policy_kwargs": {"net_arch": [64, 64]}}}


class Returns(rollick.Callback):
    def __init__(self):
        self.returns = []

    def on_episode_end(self, episode):
        self.returns.append(episode.reward)


def row(name, seed, anchor_steps):
    task = TASKS[name]

    def score(player):
        return rollick.evaluate(player, task.env, n_episodes=N_EPISODES, seed=100 + seed).mean

    of_rule = score(lambda batch: np.array([task.rule(obs) for obs in batch["obs"]]))
    training = Returns()
    with getattr(rollick, name)("MlpPolicy", task.env, normalize=True, seed=seed, **SETTINGS.get(name, {})) as model:
        scores = [score(model.pretrain(task.rule, anchor_steps=anchor_steps, progress_bar=False))]
        while model.num_timesteps < task.steps:
            # DQN's chance of a random action is constant after pretraining, so several calls are as good as one.
            scores.append(score(model.learn(task.interval, training, reset_num_timesteps=False)))
    lowest_in_training = np.convolve(training.returns, np.ones(WINDOW) / WINDOW, "valid").min()
    figures = [of_rule, scores[0], min(scores), scores[-1], lowest_in_training]
    return f"| {name} | {seed} | {' | '.join(f'{figure:.0f}' for figure in figures)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", nargs="?", default="PPO", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--anchor-steps", type=int, help="by default that of pretrain")
    args = parser.parse_args()
    print(
        f"| Algorithm | Seed | Rule | Clone | Lowest score | Last score | Lowest mean of {WINDOW} training episodes |"
    )
    print("| --- " * 7 + "|")
    for seed in args.seeds:
        print(row(args.algorithm, seed, args.anchor_steps), flush=True)
