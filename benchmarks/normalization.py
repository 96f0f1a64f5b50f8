"""Early learning of PPO with `normalize=True`, beside SB3 with `VecNormalize`. Prints a Markdown table."""

import gymnasium
import numpy as np
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rollick

N_ENVS, SEEDS = 8, 5
SETTINGS = {"n_steps": 256, "batch_size": 256}


def badly_scaled():
    scale, offset = np.float32([1e3, 1e-3, 1e2, 1e-2]), np.float32([500, 0, -50, 0])
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda x: x * scale + offset, space)


def ours(env, steps, seed):
    with rollick.PPO("MlpPolicy", env, n_envs=N_ENVS, normalize=True, backend="inline", seed=seed, **SETTINGS) as model:
        return model.learn(steps).logger.name_to_value["rollout/ep_rew_mean"]


def theirs(env, steps, seed):
    seed *= 100  # SB3 gives its environments consecutive seeds
    model = stable_baselines3.PPO("MlpPolicy", VecNormalize(make_vec_env(env, N_ENVS, seed)), seed=seed, **SETTINGS)
    return np.mean([episode["r"] for episode in model.learn(steps).ep_info_buffer])


def cell(train, env, rollouts):
    scores = [train(env, rollouts * N_ENVS * SETTINGS["n_steps"], seed) for seed in range(SEEDS)]
    return f"{np.mean(scores):.0f} ± {np.std(scores, ddof=1) / SEEDS**0.5:.0f}"


if __name__ == "__main__":
    print("| Environment | Rollouts | Rollick | Rollick, one rollout later | SB3 |\n" + "| --- " * 5 + "|")
    for name, env, n in (
        ("CartPole-v1", "CartPole-v1", 10),
        ("Hopper-v5", "Hopper-v5", 15),
        ("CartPole-v1, observations scaled by 0.001 to 1000", badly_scaled, 10),
    ):
        print(
            f"| {name} | {n} | {cell(ours, env, n)} | {cell(ours, env, n + 1)} | {cell(theirs, env, n)} |", flush=True
        )
