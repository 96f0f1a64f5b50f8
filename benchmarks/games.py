"""Training and collection on PettingZoo's games: `python benchmarks/games.py [NAME ...]`."""

import argparse
import statistics
import time

import numpy as np
import pettingzoo
from torch import nn

import rollick
from rollick import DQN, PPO, LinearSchedule, Sampler, Steps

TIC_TAC_TOE, CONNECT_FOUR, SPREAD = "classic/tictactoe-v3", "classic/connect_four-v3", "mpe2:simple_spread_v4"
SELF_PLAY = {"n_envs": 32, "pool_size": 8, "pool_every": 20_000, "policy_kwargs": {"net_arch": [128, 128]}}
PPO_PLAY = SELF_PLAY | {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": LinearSchedule(2e-3)}
DQN_PLAY = SELF_PLAY | {
    "learning_rate": LinearSchedule(1e-3),
    "batch_size": 128,
    "buffer_size": 200_000,
    "updates_per_step": 0.125,
    "target_update_interval": 4000,
    "double_q": True,
    "exploration_fraction": 0.5,
    "exploration_final_eps": 0.2,
}
FOUR = {
    "learning_rate": LinearSchedule(1e-3),
    "gamma": 0.8,
    "gae_lambda": 0.7,
    "ent_coef": 0.02,
    "normalize": "obs",
    "pool_every": 100_000,
    "pool_share": 0.75,
    "policy_kwargs": {"net_arch": [256, 256], "activation_fn": nn.ReLU},
}
TEAM = {"n_envs": 16, "n_steps": 100, "batch_size": 480, "n_epochs": 5, "gamma": 0.9, "normalize": True}
RUNS = {
    "tic-tac-toe-ppo": (PPO, TIC_TAC_TOE, 500_000, PPO_PLAY | {"ent_coef": 0.1}),
    "tic-tac-toe-dqn": (DQN, TIC_TAC_TOE, 300_000, DQN_PLAY),
    "connect-four": (PPO, CONNECT_FOUR, 1_200_000, PPO_PLAY | FOUR),
    "spread": (PPO, SPREAD, 150_000, TEAM | {"learning_rate": LinearSchedule(2e-3)}),
    "spread-mappo": (PPO, SPREAD, 150_000, TEAM | {"learning_rate": LinearSchedule(2e-3), "central_critic": True}),
}


def train(name, seed):
    algorithm, env, steps, settings = RUNS[name]
    started = time.perf_counter()
    with algorithm("MlpPolicy", env, seed=seed, **settings) as model:
        model.learn(steps)
    print(f"{name}: {model.num_timesteps:,} steps in {time.perf_counter() - started:.0f} s")
    if env == SPREAD:
        for label, player in (("random", "random"), ("trained", model)):
            print(f"{label}: {rollick.evaluate(player, env, 1000, seed=1, n_envs=20).mean:.1f} per agent")
    else:
        print(rollick.match(model, "random", env, 1000, seed=1), flush=True)


def bare_rate(moves):
    """PettingZoo's own loop, with the cheapest possible choice of a legal move."""
    env, made, started = pettingzoo.make("aec", TIC_TAC_TOE), 0, time.perf_counter()
    draws = np.random.default_rng(0).integers(2520, size=moves + 9).tolist()
    while made < moves:
        env.reset()
        for _ in env.agent_iter():
            obs, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.step(None)
            else:
                legal = obs["action_mask"].nonzero()[0]
                env.step(legal[draws[made] % len(legal)])
                made += 1
    return made / (time.perf_counter() - started)


def collection(n_envs=16, steps=512, repeats=7):
    with PPO("MlpPolicy", TIC_TAC_TOE, seed=0) as model, Sampler(TIC_TAC_TOE, n_envs, backend="inline") as sampler:
        sampler.collect(model.policy, Steps(8))
        pairs = []
        for _ in range(repeats):
            started = time.perf_counter()
            made = sampler.collect(model.policy, Steps(steps)).steps
            pairs.append((made / (time.perf_counter() - started), bare_rate(made)))
    ours, bare = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    shares = sorted(mine / theirs for mine, theirs in pairs)
    print(f"collection: {ours:,.0f} moves/s on one core, against {bare:,.0f} for the bare loop")
    print(f"share: {statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: collection, {', '.join(RUNS)}")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.names or ["collection", *RUNS]:
        collection() if name == "collection" else train(name, arguments.seed)
