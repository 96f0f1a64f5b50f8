"""Tuned settings for well-known environments. Each serves all versions of its environment.

The numbers are those of RL Baselines3 Zoo (github.com/DLR-RM/rl-baselines3-zoo), except where a comment says otherwise.
"""

import copy
import re
from typing import Any, NamedTuple

from torch import nn

from rollick.learning.schedules import LinearSchedule as Linear


class Preset(NamedTuple):
    """An algorithm's tuned settings for the environment `name`, which is an id without its version, or "Atari"."""

    name: str
    policy: str
    total_timesteps: int
    settings: dict[str, Any]


_PRESETS: dict[tuple[str, str], Preset] = {}  # by the names of the algorithm and the environment


def find(algorithm: str, env_id: str) -> Preset | None:
    """A copy of the algorithm's preset for an environment's id, or for "Atari". None if there is none."""
    return copy.deepcopy(_PRESETS.get((algorithm, re.sub(r"[-_]v\d+$", "", env_id))))


def names(algorithm: str) -> list[str]:
    """The environments for which the algorithm has a preset."""
    return [name for owner, name in _PRESETS if owner == algorithm]


def _add(algorithms: str, envs: str, steps: float, policy: str = "MlpPolicy", **settings: object) -> None:
    """Register one preset for every pair of `algorithms` and `envs`, which are names with spaces between."""
    for algorithm in algorithms.split():
        for name in envs.split():
            _PRESETS[algorithm, name] = Preset(name, policy, int(steps), settings)


_LANDERS = "LunarLander LunarLanderContinuous"
_WIDE = {"net_arch": [256, 256]}
_WIDE_CRITICS = {"net_arch": {"pi": [256, 256], "qf": [2048, 2048]}}
_HARD_GOALS = {
    "replay_buffer_class": "HerReplayBuffer",
    "batch_size": 2048,
    "gamma": 0.95,
    "learning_rate": 1e-3,
    "tau": 0.05,
    "policy_kwargs": {"net_arch": [512, 512, 512]},
}
_SMALL_SEARCH: dict[str, Any] = {
    "normalize": "obs",
    "learning_rate": 0.018,
    "n_top": 1,
    "zero_policy": False,
    "policy_kwargs": {"net_arch": [16]},
}

# fmt: off
_add("PPO", "CartPole", 1e5, n_envs=8, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
     learning_rate=Linear(1e-3), clip_range=Linear(0.2))
_add("PPO", "Acrobot", 1e6, normalize=True, n_envs=16, n_steps=256, n_epochs=4, gae_lambda=0.94)
_add("PPO", "MountainCar", 1e6, normalize=True, n_envs=16, n_steps=16, n_epochs=4, gae_lambda=0.98)
_add("PPO", "MountainCarContinuous", 2e4, normalize=True, n_steps=8, batch_size=256, gamma=0.9999, gae_lambda=0.9,
     learning_rate=7.77e-5, clip_range=0.1, ent_coef=0.00429, vf_coef=0.19, max_grad_norm=5, use_sde=True,
     policy_kwargs={"log_std_init": -3.29, "ortho_init": False})
_add("PPO", "Pendulum", 1e5, n_envs=4, n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)
_add("PPO", _LANDERS, 1e6, n_envs=16, n_steps=1024, n_epochs=4, gamma=0.999, gae_lambda=0.98, ent_coef=0.01)
_add("PPO", "BipedalWalker", 5e6, normalize=True, n_envs=32, gamma=0.999, clip_range=0.18)
_add("PPO", "Swimmer", 1e6, normalize=True, n_envs=4, n_steps=1024, batch_size=256, gamma=0.9999, gae_lambda=0.98,
     learning_rate=6e-4)
_add("PPO", "Ant", 1e6, normalize=True)
# CleanRL's (github.com/vwxyzjn/cleanrl): the defaults, with normalisation and a falling learning rate.
_add("PPO", "HalfCheetah Hopper Walker2d Pusher", 1e6, normalize=True, learning_rate=Linear(3e-4))
_add("PPO", "InvertedPendulum", 1e6, normalize=True, n_steps=32, n_epochs=5, gamma=0.999, gae_lambda=0.9,
     learning_rate=2.22425e-4, clip_range=0.4, ent_coef=1.37976e-7, vf_coef=0.19816, max_grad_norm=0.3)
_add("PPO", "InvertedDoublePendulum", 1e6, normalize=True, n_steps=128, batch_size=512, gamma=0.98, gae_lambda=0.8,
     learning_rate=1.55454e-4, clip_range=0.4, ent_coef=1.05057e-6, vf_coef=0.695929)
_add("PPO", "Reacher", 1e6, normalize=True, n_steps=512, batch_size=32, n_epochs=5, gamma=0.9, gae_lambda=1.0,
     learning_rate=1.04019e-4, clip_range=0.3, ent_coef=7.52585e-8, vf_coef=0.950368, max_grad_norm=0.9)
_HUMANOID = _WIDE | {"activation_fn": nn.ReLU, "log_std_init": -2, "ortho_init": False}
_add("PPO", "Humanoid", 1e7, normalize=True, n_steps=512, batch_size=256, n_epochs=5, gamma=0.95, gae_lambda=0.9,
     learning_rate=3.56987e-5, clip_range=0.3, ent_coef=0.00238306, vf_coef=0.431892, max_grad_norm=2,
     policy_kwargs=_HUMANOID)
_add("PPO", "HumanoidStandup", 1e7, normalize=True, n_steps=512, batch_size=32, n_epochs=20, gae_lambda=0.9,
     learning_rate=2.55673e-5, clip_range=0.3, ent_coef=3.62109e-6, vf_coef=0.430793, max_grad_norm=0.7,
     policy_kwargs=_HUMANOID)
_add("PPO", "Atari", 1e7, "CnnPolicy", n_envs=8, n_steps=128, batch_size=256, n_epochs=4, ent_coef=0.01,
     learning_rate=Linear(2.5e-4), clip_range=Linear(0.1))

_add("A2C", "CartPole", 5e5, n_envs=8)
_add("A2C", "Acrobot", 5e5, normalize=True, n_envs=16)
_add("A2C", "MountainCar", 1e6, normalize=True, n_envs=16)
_add("A2C", "MountainCarContinuous", 1e5, normalize=True, n_envs=4, n_steps=100, use_sde=True, sde_sample_freq=16,
     policy_kwargs={"ortho_init": False})
_add("A2C", "Pendulum", 1e6, normalize=True, n_envs=8, n_steps=8, gamma=0.9, gae_lambda=0.9, vf_coef=0.4,
     learning_rate=Linear(7e-4), use_sde=True, policy_kwargs={"log_std_init": -2, "ortho_init": False})
_add("A2C", "LunarLander", 2e5, n_envs=8, gamma=0.995, learning_rate=Linear(8.3e-4), ent_coef=1e-5)

_add("TRPO", "CartPole", 1e5, n_envs=2, n_steps=512, batch_size=512, gae_lambda=0.98, cg_damping=1e-3,
     n_critic_updates=20)
_add("TRPO", "Acrobot", 1e5, normalize=True, n_envs=2, n_steps=1024)
_add("TRPO", "MountainCar", 1e5, normalize=True, n_envs=2, n_steps=1024, n_critic_updates=20)
_add("TRPO", "MountainCarContinuous", 5e4, normalize=True, n_envs=2, use_sde=True, sde_sample_freq=4)
_add("TRPO", "Pendulum", 1e5, n_envs=2, n_steps=1024, gamma=0.9, n_critic_updates=15, use_sde=True, sde_sample_freq=4)
_add("TRPO", "LunarLander", 2e5, n_envs=2, n_steps=512, gae_lambda=0.98, cg_damping=0.01, n_critic_updates=15)

_add("ARS", "CartPole", 5e4, "LinearPolicy", n_delta=2)
_add("ARS", "Pendulum LunarLanderContinuous", 2e6, **_SMALL_SEARCH, n_delta=4, delta_std=0.1)
_add("ARS", "LunarLander", 2e6, **_SMALL_SEARCH, n_delta=6, delta_std=0.1)
_add("ARS", "Acrobot", 5e5, **_SMALL_SEARCH, n_delta=4, delta_std=0.1)
_add("ARS", "MountainCar", 5e5, **_SMALL_SEARCH, n_delta=8, delta_std=0.1)
_add("ARS", "MountainCarContinuous", 5e5, **_SMALL_SEARCH, n_delta=4, delta_std=0.2)
_add("ARS", "BipedalWalker", 1e8, normalize="obs", n_delta=64, n_top=32, delta_std=0.0075, alive_bonus_offset=-0.1,
     policy_kwargs={"net_arch": [16]})
_add("ARS", "Swimmer", 2e6, "LinearPolicy", n_delta=1, delta_std=0.01)
_add("ARS", "Hopper", 7e6, "LinearPolicy", normalize="obs", learning_rate=0.01, n_top=4, delta_std=0.025,
     alive_bonus_offset=-1)
_add("ARS", "HalfCheetah", 1.25e7, "LinearPolicy", normalize="obs", n_delta=32, n_top=4, delta_std=0.03)
_add("ARS", "Walker2d", 7.5e7, "LinearPolicy", normalize="obs", learning_rate=0.03, n_delta=40, n_top=30,
     delta_std=0.025, alive_bonus_offset=-1)
_add("ARS", "Ant", 7.5e7, "LinearPolicy", normalize="obs", learning_rate=0.015, n_delta=60, n_top=20, delta_std=0.025,
     alive_bonus_offset=-1)
_add("ARS", "Humanoid", 2.5e8, "LinearPolicy", normalize="obs", n_delta=256, delta_std=0.0075, alive_bonus_offset=-5)

# Those of PQN's authors (github.com/mttga/purejaxql).
_add("PQN", "CartPole Acrobot", 5e5, n_envs=32, learning_rate=Linear(1e-4), reward_scale=0.1, exploration_final_eps=0.2)
_add("PQN", "Atari", 1e7, "CnnPolicy", n_envs=128, n_steps=32, n_epochs=2, learning_rate=2.5e-4, q_lambda=0.65,
     exploration_fraction=0.1, exploration_final_eps=0.001)

_add("DQN", "CartPole", 5e4, learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
     train_freq=256, gradient_steps=128, target_update_interval=10, exploration_fraction=0.16,
     exploration_final_eps=0.04, policy_kwargs=_WIDE)
_add("DQN", "MountainCar", 1.2e5, learning_rate=4e-3, batch_size=128, buffer_size=10_000, learning_starts=1000,
     gamma=0.98, train_freq=16, gradient_steps=8, target_update_interval=600, exploration_fraction=0.2,
     exploration_final_eps=0.07, policy_kwargs=_WIDE)
_add("DQN", "Acrobot LunarLander", 1e5, learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0,
     gradient_steps=-1, target_update_interval=250, exploration_fraction=0.12, exploration_final_eps=0.1,
     policy_kwargs=_WIDE)
_add("DQN", "Atari", 1e7, "CnnPolicy", buffer_size=100_000, learning_starts=100_000, target_update_interval=1000,
     exploration_final_eps=0.01)

_add("QRDQN", "CartPole", 5e4, learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
     train_freq=256, gradient_steps=128, target_update_interval=10, exploration_fraction=0.16,
     exploration_final_eps=0.04, policy_kwargs=_WIDE | {"n_quantiles": 10})
_add("QRDQN", "MountainCar", 1.2e5, learning_rate=4e-3, batch_size=128, buffer_size=10_000, learning_starts=1000,
     gamma=0.98, train_freq=16, gradient_steps=8, target_update_interval=600, exploration_fraction=0.2,
     exploration_final_eps=0.07, policy_kwargs=_WIDE | {"n_quantiles": 25})
_add("QRDQN", "Acrobot", 1e5, learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0,
     gradient_steps=-1, target_update_interval=250, exploration_fraction=0.12, exploration_final_eps=0.1,
     policy_kwargs=_WIDE | {"n_quantiles": 25})
_add("QRDQN", "LunarLander", 1e5, learning_rate=Linear(1.5e-3), batch_size=128, buffer_size=100_000,
     learning_starts=10_000, gamma=0.995, train_freq=256, gradient_steps=-1, target_update_interval=1,
     exploration_fraction=0.24, exploration_final_eps=0.18, policy_kwargs=_WIDE | {"n_quantiles": 170})
_add("QRDQN", "Atari", 1e7, "CnnPolicy", learning_starts=50_000, exploration_fraction=0.025)

# Rollick's own. For Atari, those of Hessel et al. (2018), as Dopamine (github.com/google/dopamine) has them.
_add("Rainbow", "CartPole", 5e4, normalize="obs", learning_rate=Linear(1e-3), batch_size=64,
     buffer_size=100_000, target_update_interval=250, policy_kwargs={"net_arch": [128, 128]})
_add("Rainbow", "Acrobot", 5e4, learning_rate=1e-3, buffer_size=100_000, train_freq=2, target_update_interval=100,
     v_min=-100, v_max=0, policy_kwargs={"net_arch": [128, 128]})
_add("Rainbow", "Atari", 1e7, "CnnPolicy", learning_rate=6.25e-5, learning_starts=20_000, target_update_interval=8000,
     policy_kwargs={"optimizer_kwargs": {"eps": 1.5e-4}})

_add("SAC TQC", "Pendulum", 2e4, learning_rate=1e-3)
_add("SAC", "MountainCarContinuous", 5e4, batch_size=512, buffer_size=50_000, learning_starts=0, gamma=0.9999, tau=0.01,
     train_freq=32, gradient_steps=32, ent_coef=0.1, use_sde=True,
     policy_kwargs={"net_arch": [64, 64], "log_std_init": -3.67})
_add("SAC TQC", "LunarLanderContinuous", 5e5, learning_rate=Linear(7.3e-4), learning_starts=10_000, tau=0.01,
     policy_kwargs={"net_arch": [400, 300]})
_add("SAC", "BipedalWalker", 5e5, learning_rate=7.3e-4, buffer_size=300_000, learning_starts=10_000, gamma=0.98,
     tau=0.02, train_freq=64, gradient_steps=64, use_sde=True,
     policy_kwargs={"net_arch": [400, 300], "log_std_init": -3})
_add("SAC TQC", "Ant HalfCheetah Walker2d", 1e6, learning_starts=10_000)
_add("SAC", "Hopper", 1e6, learning_starts=10_000)
_add("SAC TQC", "Humanoid", 2e6, learning_starts=10_000)
_add("SAC TQC", "Swimmer", 1e6, learning_starts=10_000, gamma=0.999)

_add("TQC", "MountainCarContinuous", 5e4, batch_size=512, buffer_size=50_000, learning_starts=0, gamma=0.9999, tau=0.01,
     train_freq=32, gradient_steps=32, ent_coef=0.1, use_sde=True,
     policy_kwargs={"net_arch": [64, 64], "log_std_init": -3.67, "use_expln": True})
_add("TQC", "BipedalWalker", 5e5, learning_rate=7.3e-4, buffer_size=300_000, learning_starts=10_000, gamma=0.98,
     tau=0.02, train_freq=64, gradient_steps=64, use_sde=True,
     policy_kwargs={"net_arch": [400, 300], "log_std_init": -3, "use_expln": True})
_add("TQC", "Hopper", 1e6, learning_starts=10_000, top_quantiles_to_drop_per_net=5)
_add("TQC", "FetchReach", 2e4, "MultiInputPolicy", replay_buffer_class="HerReplayBuffer", normalize=True, gamma=0.95,
     learning_rate=1e-3, learning_starts=1000, policy_kwargs={"net_arch": [64, 64], "n_critics": 1})
_add("TQC", "FetchPush FetchPickAndPlace", 1e6, "MultiInputPolicy", **_HARD_GOALS)
_add("TQC", "FetchSlide", 3e6, "MultiInputPolicy", **_HARD_GOALS)

_add("CrossQ", "Pendulum", 2e4, policy_delay=2, policy_kwargs=_WIDE)
_add("CrossQ", "MountainCarContinuous", 5e4, learning_rate=7e-4, buffer_size=50_000, gamma=0.9999, train_freq=32,
     gradient_steps=32, policy_delay=2, use_sde=True,
     policy_kwargs={"net_arch": [64, 64], "log_std_init": -1, "use_expln": True})
_add("CrossQ", "LunarLanderContinuous", 2e5, learning_starts=10_000)
_add("CrossQ", "BipedalWalker", 2e5, buffer_size=300_000, learning_starts=10_000, gamma=0.98,
     policy_kwargs={"net_arch": {"pi": [256, 256], "qf": [1024, 1024]}})
_add("CrossQ", "Ant HalfCheetah Hopper Humanoid HumanoidStandup Walker2d", 5e6, learning_starts=5000,
     policy_kwargs=_WIDE_CRITICS)
_add("CrossQ", "Swimmer", 5e6, learning_starts=5000, gamma=0.999, policy_kwargs=_WIDE_CRITICS)

# The Zoo's numbers for TD3 serve DDPG here too.
_add("TD3 DDPG", "Pendulum", 2e4, buffer_size=200_000, learning_starts=10_000, gamma=0.98, train_freq=(1, "episode"),
     gradient_steps=-1, noise_type="normal", noise_std=0.1)
_add("TD3 DDPG", "MountainCarContinuous", 3e5, noise_type="ornstein-uhlenbeck", noise_std=0.5)

# Rollick's own, for board games by self-play.
_add("PPO", "classic/tictactoe", 5e5, n_envs=32, pool_size=8, n_steps=128, batch_size=256, n_epochs=4,
     learning_rate=Linear(2e-3), ent_coef=0.1, policy_kwargs={"net_arch": [128, 128]})
_add("PPO", "classic/connect_four", 1.2e6, normalize="obs", n_envs=32, pool_size=8, pool_every=100_000, pool_share=0.75,
     n_steps=128, batch_size=256, n_epochs=4, gamma=0.8, gae_lambda=0.7, learning_rate=Linear(1e-3), ent_coef=0.02,
     policy_kwargs=_WIDE | {"activation_fn": nn.ReLU})
_add("DQN", "classic/tictactoe", 3e5, n_envs=32, pool_size=8, learning_rate=Linear(1e-3), batch_size=128,
     buffer_size=200_000, updates_per_step=0.125, target_update_interval=4000, double_q=True, exploration_fraction=0.5,
     exploration_final_eps=0.2, policy_kwargs={"net_arch": [128, 128]})
# fmt: on
