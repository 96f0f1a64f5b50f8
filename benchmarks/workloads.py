"""What the speed benchmark runs. Settings that aren't named are SB3's defaults."""

import itertools
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Workload:
    """`warm_up` steps are taken first, and the next `steps` are timed.

    A workload travels as JSON. So in `settings`, `{"$class": name}` stands for one of `custom.CLASSES`, and
    `{"$linear": start}` for a schedule that falls from there to zero.
    """

    title: str
    algorithm: str
    env: str
    warm_up: int
    steps: int
    multiply_adds: float = 0  # of the updates, for each environment step
    n_envs: int = 1
    policy: str = "MlpPolicy"
    settings: dict = field(default_factory=dict)
    peers: tuple[str, ...] = ()
    baseline: str = "sb3"  # or "torch_engine", for an algorithm that SB3 lacks
    subclass: str | None = None  # one of `custom.CLASSES`, which Rollick runs in place of `algorithm`


def forward(*widths):
    """The multiply-adds of one row through dense layers."""
    return sum(a * b for a, b in itertools.pairwise(widths))


def trained(*widths):
    """Forward, the weights' gradient, and the gradient of every layer's input but the first's."""
    return 3 * forward(*widths) - widths[0] * widths[1]


def ppo(observations, outputs, epochs, hidden=(64, 64)):
    return epochs * (trained(observations, *hidden, outputs) + trained(observations, *hidden, 1))


def dqn(rows, *widths):
    return rows * (trained(*widths) + forward(*widths))


def tqc(rows, actor, critic, n_critics):
    """The actor runs on the next states and is trained. A critic has a target, is trained, and judges the actor."""
    return rows * (forward(*actor) + trained(*actor) + n_critics * (3 * forward(*critic) + trained(*critic)))


# The LSTM's four gates read the observation and the last output.
_LSTM = 4 * (2 * 256 * (2 * 4 + 3 * 64) + 3 * (forward(64, 64, 2) + forward(64, 64, 1)))
# Each convolution has positions x filters x patch.
_CNN = 4 * (2 * 20 * 20 * 32 * 256 + 3 * (9 * 9 * 64 * 512 + 7 * 7 * 64 * 576 + forward(3136, 512, 7)))
# The actor runs on the next states and is trained. Each critic has its target, is trained, and values the actor's
# actions. Each row then passes back through one of them.
_SAC = 256 * (
    forward(3, 256, 256, 2) + trained(3, 256, 256, 2) + 5 * forward(4, 256, 256, 1) + 2 * trained(4, 256, 256, 1)
)
# The targets run and the critics are trained. Every second time, the actor is trained through one critic.
_ACTOR, _CRITIC = (11, 400, 300, 3), (14, 400, 300, 1)
_TD3 = 256 * (forward(*_ACTOR) + 3 * forward(*_CRITIC) + 2 * trained(*_CRITIC) + trained(*_ACTOR) / 2)
# Actor and critic share an extractor, so their first layers pass a gradient back too.
_EXTRACTOR = 10 * (trained(4, 64) + 3 * (forward(64, 64, 64, 2) + forward(64, 64, 64, 1)))
_BOARD = 10 * (2 * 8 * 8 * 16 * 36 + 3 * (forward(1024, 128) + forward(128, 64, 64, 5) + forward(128, 64, 64, 1)))
# The critic's 20 passes, the actor's gradient, and 16 products with the Fisher matrix that each cost about as much.
_TRPO = 20 * trained(4, 64, 64, 1) + 17 * trained(4, 64, 64, 2)
# The passes are those of `_SAC`.
_SAC_GSDE = 512 * (
    forward(2, 64, 64, 2) + trained(2, 64, 64, 2) + 5 * forward(3, 64, 64, 1) + 2 * trained(3, 64, 64, 1)
)
# There are 51 atoms for the value and for each action. Double Q runs the online network on the next states too.
_RAINBOW = dqn(32 / 4, 4, 64, 64, 3 * 51) + 32 / 4 * forward(4, 64, 64, 3 * 51)
# Two critics are trained on the rows and on their next states together. Every second time, the actor is trained too.
_CROSSQ = 256 * (
    forward(3, 256, 256, 2) + 4 * trained(4, 256, 256, 1) + (trained(3, 256, 256, 2) + 4 * forward(4, 256, 256, 1)) / 2
)
_SHORT = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}

_USUAL = {
    "cartpole": Workload("PPO CartPole, defaults", "PPO", "CartPole-v1", 2048, 20_480, ppo(4, 2, 10), peers=("sbx",)),
    "pendulum": Workload(
        "PPO Pendulum, defaults", "PPO", "Pendulum-v1", 2048, 20_480, ppo(3, 1, 10), peers=("rltools",)
    ),
    "cartpole64": Workload(
        "PPO CartPole, 64 envs", "PPO", "CartPole-v1", 8192, 65_536, ppo(4, 2, 4), 64,
        settings=_SHORT | {"batch_size": 2048}, peers=("sbx",),
    ),
    "halfcheetah": Workload(
        "PPO HalfCheetah, 16 envs", "PPO", "HalfCheetah-v5", 4096, 24_576, ppo(17, 6, 4), 16,
        settings={"n_steps": 256, "batch_size": 512, "n_epochs": 4}, peers=("sbx", "rltools"),
    ),
    "lstm": Workload(
        "LSTM PPO CartPole", "PPO", "CartPole-v1", 1024, 4096, _LSTM, 8, "MlpLstmPolicy",
        _SHORT | {"policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64]}},
    ),
    "pong": Workload("CNN PPO Pong", "PPO", "ALE/Pong-v5", 1024, 2048, _CNN, 8, "CnnPolicy", _SHORT),
    "dqn": Workload(
        "DQN CartPole", "DQN", "CartPole-v1", 400, 20_000, dqn(32 / 4, 4, 64, 64, 2),
        # These two are SB3's defaults, and not SBX's.
        settings={"target_update_interval": 10_000, "policy_kwargs": {"net_arch": [64, 64]}}, peers=("sbx",),
    ),
    "sac": Workload("SAC Pendulum", "SAC", "Pendulum-v1", 270, 250, _SAC, peers=("sbx", "rltools")),
    # Other shapes and environments, which show whether the gains carry over.
    "acrobot": Workload(
        "PPO Acrobot, layers of 200, 100 and 50", "PPO", "Acrobot-v1", 1024, 8192, ppo(6, 3, 4, (200, 100, 50)), 8,
        settings=_SHORT | {"policy_kwargs": {"net_arch": [200, 100, 50]}},
    ),
    "odd": Workload(
        "PPO Pendulum, 3 envs, layers of 37, 19 and 5", "PPO", "Pendulum-v1", 1050, 21_000, ppo(3, 1, 7, (37, 19, 5)),
        3, settings={"n_steps": 350, "batch_size": 75, "n_epochs": 7, "policy_kwargs": {"net_arch": [37, 19, 5]}},
    ),
    "taxi": Workload("A2C Taxi, with masks in Rollick", "A2C", "Taxi-v4", 400, 5000, ppo(500, 6, 1)),
    "lander": Workload(
        "DQN LunarLander, layers of 256", "DQN", "LunarLander-v3", 400, 4000, dqn(128 / 4, 8, 256, 256, 4),
        settings={"batch_size": 128, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
    "hopper": Workload("TD3 Hopper", "TD3", "Hopper-v5", 270, 250, _TD3),
}  # fmt: skip

# The Zoo is RL Baselines3 Zoo, whose settings are Rollick's presets.
_CHANGED = {
    "elu": Workload(
        "PPO CartPole, ELU", "PPO", "CartPole-v1", 2048, 6144, ppo(4, 2, 10),
        settings={"policy_kwargs": {"activation_fn": {"$class": "ELU"}}},
    ),
    "adamw": Workload(
        "PPO CartPole, AdamW", "PPO", "CartPole-v1", 2048, 6144, ppo(4, 2, 10),
        settings={"policy_kwargs": {"optimizer_class": {"$class": "AdamW"}}},
    ),
    "extractor": Workload(
        "PPO CartPole, a features extractor", "PPO", "CartPole-v1", 2048, 4096, _EXTRACTOR,
        settings={"policy_kwargs": {"features_extractor_class": {"$class": "NormedExtractor"}}},
    ),
    "loss": Workload(
        "PPO CartPole, one more loss term in Rollick", "PPO", "CartPole-v1", 2048, 6144, ppo(4, 2, 10),
        subclass="PenalisedPPO",
    ),
    "gsde": Workload(
        "PPO Pendulum, the Zoo's, with gSDE", "PPO", "Pendulum-v1", 4096, 8192, ppo(3, 1, 10), 4,
        settings={"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
    "a2c": Workload(
        "A2C Pendulum, the Zoo's, with gSDE", "A2C", "Pendulum-v1", 1280, 25_600, ppo(3, 1, 1), 8,
        settings={
            "normalize": True, "n_steps": 8, "gamma": 0.9, "gae_lambda": 0.9, "vf_coef": 0.4, "use_sde": True,
            "learning_rate": {"$linear": 7e-4}, "policy_kwargs": {"log_std_init": -2, "ortho_init": False},
        },
    ),
    "trpo": Workload(
        "TRPO CartPole, the Zoo's", "TRPO", "CartPole-v1", 1024, 12_288, _TRPO, 2,
        settings={"n_steps": 512, "batch_size": 512, "gae_lambda": 0.98, "cg_damping": 1e-3, "n_critic_updates": 20},
    ),
    "sacgsde": Workload(
        "SAC MountainCarContinuous, the Zoo's, with gSDE", "SAC", "MountainCarContinuous-v0", 64, 640, _SAC_GSDE,
        settings={
            "batch_size": 512, "buffer_size": 50_000, "learning_starts": 0, "gamma": 0.9999, "tau": 0.01,
            "train_freq": 32, "gradient_steps": 32, "ent_coef": 0.1, "use_sde": True,
            "policy_kwargs": {"net_arch": [64, 64], "log_std_init": -3.67},
        },
    ),
    "board": Workload(
        "PPO on a board of 10x10x4, one convolution", "PPO", "board:Board-v0", 2048, 4096, _BOARD, 1, "CnnPolicy",
        {"policy_kwargs": {"features_extractor_class": {"$class": "BoardExtractor"}}},
    ),
    "rainbow": Workload("Rainbow CartPole", "Rainbow", "CartPole-v1", 400, 3200, _RAINBOW, baseline="torch_engine"),
}  # fmt: skip

_CONTRIB = {
    "qrdqn": Workload(
        "QR-DQN CartPole, the Zoo's", "QRDQN", "CartPole-v1", 1280, 3072, dqn(64 / 2, 4, 256, 256, 2 * 10),
        settings={
            "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000,
            "train_freq": 256, "gradient_steps": 128, "target_update_interval": 10, "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04, "policy_kwargs": {"net_arch": [256, 256], "n_quantiles": 10},
        },
    ),
    "tqc": Workload(
        "TQC Pendulum, the Zoo's", "TQC", "Pendulum-v1", 120, 250, tqc(256, (3, 256, 256, 2), (4, 256, 256, 25), 2),
        settings={"learning_rate": 1e-3},
    ),
    "her": Workload(
        "TQC FetchReach, the Zoo's, with hindsight", "TQC", "fetch:FetchReach-v4", 1020, 400,
        tqc(256, (16, 64, 64, 8), (20, 64, 64, 25), 1), policy="MultiInputPolicy",
        settings={
            "normalize": True, "gamma": 0.95, "learning_rate": 1e-3, "learning_starts": 1000,
            "replay_buffer_class": "HerReplayBuffer", "policy_kwargs": {"net_arch": [64, 64], "n_critics": 1},
        },
    ),
    "crossq": Workload(
        "CrossQ Pendulum, the Zoo's", "CrossQ", "Pendulum-v1", 120, 200, _CROSSQ,
        settings={"policy_delay": 2, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
}  # fmt: skip

GROUPS = {
    "Training, in steps a second": _USUAL,
    "What users commonly change": _CHANGED,
    "The algorithms of sb3-contrib": _CONTRIB,
}
"""The workloads of training by name, under the heading of their table."""

TRAINING = _USUAL | _CHANGED | _CONTRIB

COMPILED = {
    "compiled-cartpole64": replace(TRAINING["cartpole64"], steps=524_288, peers=("rejax",)),
    "compiled-cartpole1024": Workload(
        "PPO CartPole, 1,024 envs", "PPO", "CartPole-v1", 65_536, 983_040, n_envs=1024,
        settings={"n_steps": 32, "batch_size": 4096, "n_epochs": 1}, peers=("rejax",),
    ),
    "compiled-cartpole": replace(TRAINING["cartpole"], steps=102_400, peers=("rejax",)),
    "compiled-microgrid": replace(
        TRAINING["cartpole64"], title="PPO on a microgrid with pandas, 64 envs", env="microgrid:Microgrid-v0",
        steps=327_680, multiply_adds=0, peers=(),
    ),
    "compiled-dqn": replace(TRAINING["dqn"], steps=80_000, peers=()),
}  # fmt: skip
"""Rollick runs each with `compile_env=True` and without."""

COLLECTION = {
    "cartpole64": Workload(
        "CartPole, 64 envs", "PPO", "CartPole-v1", 8192, 393_216, n_envs=64, settings={"n_steps": 128}
    ),
    "halfcheetah": Workload(
        "HalfCheetah, 16 envs", "PPO", "HalfCheetah-v5", 4096, 65_536, n_envs=16, settings={"n_steps": 256}
    ),
}
"""Each has the name of the workload of training that steps the same environments."""

PROCESS = Workload("Import, and PPO's defaults on CartPole for 100,000 steps", "PPO", "CartPole-v1", 0, 100_000)

STARTUP = [
    Workload("PPO CartPole", "PPO", "CartPole-v1", 0, 2048),
    Workload("DQN CartPole", "DQN", "CartPole-v1", 0, 200),
    Workload("SAC Pendulum", "SAC", "Pendulum-v1", 0, 110),
    replace(TRAINING["lstm"], warm_up=0, steps=1024),
]
"""Each trains just past its first updates. They run in this order, and find the kernels that earlier ones compiled."""


def _rollouts(n_envs, n_steps):
    title = f"PPO CartPole, {n_envs} envs, n_steps {n_steps:,}"
    settings = _SHORT | {"n_steps": n_steps, "backend": "inline"}
    return Workload(title, "PPO", "CartPole-v1", n_envs * n_steps, 40_960, n_envs=n_envs, settings=settings)


def _replay(size):
    title = f"DQN CartPole, 16 envs, a full replay of {size:,}"
    settings = {"buffer_size": size, "learning_starts": size, "train_freq": 1, "gradient_steps": 4, "backend": "inline"}
    return Workload(title, "DQN", "CartPole-v1", size + 1600, 32_000, n_envs=16, settings=settings)


SCALING = [
    [_rollouts(16, 256), _rollouts(160, 256), _rollouts(16, 2560)],
    [_replay(20_000), _replay(200_000)],
]
"""Each list holds a base, and then the base with one size ten times as large."""
