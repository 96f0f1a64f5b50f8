"""Each algorithm's ready search space. It is the same for every environment.

The ranges cover most of the tuned settings in RL Baselines3 Zoo (github.com/DLR-RM/rl-baselines3-zoo). The centre of a
space is tried right after the defaults, so it is meant to be a sound recipe: the middle of each range and of each list
of numbers, and the first of any other list.
"""

from rollick.experiments.tuning.ranges import Choices, Dimension, Range

_Space = dict[str, Dimension]

_NORMALIZE = Choices.of(True, "obs", False)
_NARROW = Choices.of([64, 64], [32, 32], [128, 128], [256, 256])
_WIDE = Choices.of([128, 128], [64, 64], [256, 256])
_GAMMA = Choices.of(0.9, 0.95, 0.98, 0.99, 0.995, 0.999)
_ENTROPY = Choices.of(0.0, 0.001, 0.003, 0.01, 0.03)
_SDE: _Space = {"use_sde": Choices.of(False, True), "sde_sample_freq": Choices.of(4, 16, 64)}

_ON_POLICY: _Space = {
    "normalize": _NORMALIZE,
    "net_arch": _NARROW,
    "learning_rate": Range(2e-4, 5e-3, log=True, decay=True),
    "gamma": Choices.of(0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9999),
    "gae_lambda": Choices.of(0.8, 0.9, 0.95, 0.98, 0.99, 1.0),
    "n_envs": Choices.of(8, 16, 32),
    "n_steps": Choices.of(16, 32, 64, 128, 256, 512, 1024),
    **_SDE,
}
_EPOCHS: _Space = {"batch_size": Choices.of(64, 128, 256, 512), "n_epochs": Choices.of(2, 4, 10)}

_OFF_POLICY: _Space = {
    "normalize": Choices.of("obs", False, True),
    "net_arch": _WIDE,
    "learning_rate": Range(1e-4, 5e-3, log=True),
    "gamma": _GAMMA,
    "n_envs": Choices.of(1, 4, 16),
    "batch_size": Choices.of(64, 128, 256),
    "updates_per_step": Choices.of(0.0625, 0.125, 0.25, 0.5, 1.0),
    "n_steps": Choices.of(1, 3, 5),
    "learning_starts": Choices.of(100, 1000, 5000),
}
_TAU: _Space = {"tau": Choices.of(0.002, 0.005, 0.01, 0.02, 0.05)}
_Q_LEARNING: _Space = _OFF_POLICY | {
    "learning_rate": Range(1e-4, 5e-3, log=True, decay=True),
    "buffer_size": Choices.of(10_000, 100_000, 1_000_000),
    "target_update_interval": Choices.of(100, 250, 500, 2000, 10_000),
}
_EPSILON: _Space = {
    "exploration_fraction": Range(0.05, 0.5, log=True),
    "exploration_final_eps": Range(0.01, 0.2, log=True),
}
_DQN: _Space = _Q_LEARNING | _EPSILON | {"double_q": Choices.of(True, False), "dueling": Choices.of(False, True)}

READY: dict[str, _Space] = {
    "OnPolicyAlgorithm": _ON_POLICY | _EPOCHS,
    "PPO": _ON_POLICY | _EPOCHS | {"ent_coef": _ENTROPY, "clip_range": Choices.of(0.1, 0.2, 0.3)},
    "A2C": _ON_POLICY
    | {
        "n_steps": Choices.of(5, 8, 16, 32, 64),
        "gae_lambda": Choices.of(0.8, 0.9, 0.95, 0.98, 1.0),
        "ent_coef": _ENTROPY,
        "normalize_advantage": Choices.of(False, True),
    },
    "TRPO": _ON_POLICY
    | {
        "n_envs": Choices.of(2, 8, 16),
        "n_steps": Choices.of(128, 256, 512, 1024),
        "target_kl": Range(0.002, 0.05, log=True),
        "cg_damping": Choices.of(0.001, 0.01, 0.1),
        "n_critic_updates": Choices.of(5, 10, 20),
    },
    "ARS": {
        "normalize": Choices.of("obs", False),
        "net_arch": Choices.of([16], [32, 32], [64, 64]),
        "learning_rate": Range(0.005, 0.08, log=True),
        "delta_std": Range(0.01, 0.3, log=True),
        "n_envs": Choices.of(4, 8, 16),
        "n_delta": Choices.of(4, 8, 16, 32, 64),
        "n_top": Choices.of(1, 2, 4),
        "zero_policy": Choices.of(False, True),
    },
    "PQN": {
        "normalize": Choices.of("obs", False, True),
        "net_arch": _WIDE,
        "learning_rate": Range(1e-4, 3e-3, log=True, decay=True),
        "gamma": _GAMMA,
        "q_lambda": Choices.of(0.5, 0.65, 0.8, 0.9, 0.95),
        "n_envs": Choices.of(16, 32, 64),
        "n_steps": Choices.of(16, 32, 64, 128),
        **_EPOCHS,
        **_EPSILON,
    },
    "OffPolicyAlgorithm": _OFF_POLICY,
    "DQN": _DQN,
    "QRDQN": _DQN | {"n_quantiles": Choices.of(10, 25, 50, 200)},
    "Rainbow": _Q_LEARNING | {"noisy_std": Choices.of(0.1, 0.5, 1.0)},
    "SAC": _OFF_POLICY | _TAU | _SDE,
    "TQC": _OFF_POLICY | _TAU | _SDE | {"top_quantiles_to_drop_per_net": Choices.of(0, 2, 5)},
    "CrossQ": _OFF_POLICY | _SDE | {"policy_delay": Choices.of(1, 2, 3)},
    "TD3": _OFF_POLICY
    | _TAU
    | {"noise_type": Choices.of("normal", "ornstein-uhlenbeck"), "noise_std": Range(0.05, 0.5, log=True)},
}
"""The spaces, by the names of Rollick's classes."""


def ready_space(algorithm: type) -> dict[str, Dimension]:
    """The space of the nearest of Rollick's classes that the algorithm is or derives from. DDPG has TD3's."""
    own_names = [base.__name__ for base in algorithm.__mro__ if base.__module__.startswith("rollick.")]
    return dict(next(READY[name] for name in own_names if name in READY))
