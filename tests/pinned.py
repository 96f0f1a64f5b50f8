"""The agents and runs that release 0.1.0 left in `fixtures/format-1/pinned/`, and the code that they were made with.

The files depend on every case, environment and class here, so none of these may change.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

import rollick
from rollick import LinearSchedule, OrnsteinUhlenbeckActionNoise, View

FOLDER = Path(__file__).parent / "fixtures" / "format-1" / "pinned"
CUT = 96  # the step of every saved agent and checkpoint
COMMAND_STEPS = 64  # of the run that `rollick train` made
COMMAND_RESUMED_STEPS = 96
ROWS = 3  # in a batch that `predict` is given


class Point(gymnasium.Env):
    """A point is pushed toward the origin. An episode ends when it strays, and is truncated after 11 steps."""

    observation_space = spaces.Box(-4, 4, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 3)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.position = 0.9 * self.position + 0.3 * self.push(action) + self.np_random.uniform(-0.3, 0.3, 3)
        self.steps += 1
        distance = float(np.abs(self.position).max())
        return self.observe(), 1 - distance, distance > 1.3, self.steps == 11, {}

    def observe(self):
        return self.position.astype(np.float32)

    def push(self, action):
        return np.array([action - 1, action == 0, -int(action == 2)])


class Steered(Point):
    """The actions are real, with bounds that differ and aren't symmetric."""

    action_space = spaces.Box(np.float32([-2, -1]), np.float32([2, 3]))

    def push(self, action):
        return np.array([action[0], action[1] - 1, action[0] - action[1]]) / 2


class Pictured(Steered):
    """The image has three unequal axes, so that a mix-up of their order shows."""

    observation_space = spaces.Box(0, 255, (5, 4, 3), np.uint8)

    def observe(self):
        return (128 + 40 * self.position + self.np_random.integers(-40, 40, (5, 4, 3))).clip(0, 255).astype(np.uint8)


class Masked(Point):
    observation_space = spaces.Dict({"action_mask": spaces.MultiBinary(3), "position": Point.observation_space})

    def observe(self):
        return {"action_mask": np.int8(np.arange(3) != self.np_random.integers(4)), "position": super().observe()}


class Nested(Point):
    observation_space = spaces.Dict(
        {
            "action_mask": spaces.MultiBinary(8),
            "position": Point.observation_space,
            "signs": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
        }
    )
    action_space = spaces.Dict(
        {"gear": spaces.Discrete(3), "stick": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])}
    )

    def observe(self):
        mask = np.int8(np.arange(8) != self.np_random.integers(8))
        signs = (self.steps % 3 - 1, np.int8(self.position[:2] > 0))
        return {"action_mask": mask, "position": super().observe(), "signs": signs}

    def push(self, action):
        notches, tilt = action["stick"]
        return np.array([action["gear"] - 1, *(notches * tilt)])


class Normed(nn.Module):
    features_dim = 6

    def __init__(self, observation_space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 6), nn.LayerNorm(6), nn.GELU())

    def forward(self, observations):
        return self.layers(observations)


class Filtered(nn.Module):
    features_dim = 6

    def __init__(self, observation_space):
        super().__init__()
        channels, height, width = observation_space.shape
        self.filters = nn.Conv2d(channels, 4, 3)
        self.dense = nn.Linear(4 * (height - 2) * (width - 2), 6)

    def forward(self, observations):
        return self.dense(self.filters(observations).relu().flatten(1)).relu()


class Averaging(rollick.ActorCritic):
    """The heads see a state of the policy's own, beside the sum of the last three."""

    columns = MappingProxyType({"state": np.zeros(4, np.float32)})
    views = MappingProxyType({"past": View("state", "-3:-1")})

    def build_memory(self, n_features):
        self.embed = nn.Linear(n_features, 4)
        return 8

    def remember(self, features, batch):
        state = self.embed(features[0]).tanh()
        both = torch.cat([state, batch["past"].sum(1)], dim=1)
        return (both, both), {"state": state}


def freeze_encoder(policy):
    policy.encoder.requires_grad_(False)


def freeze_first_layer(policy):
    policy.actor[0].requires_grad_(False)


_ON_POLICY = {"n_envs": 2, "n_steps": 16, "learning_rate": LinearSchedule(0.02, 0.01)}
_OFF_POLICY = {"learning_starts": 24, "batch_size": 8, "buffer_size": 64, "train_freq": 4, "learning_rate": 0.01}
_SETTINGS = {
    "PPO": _ON_POLICY | {"batch_size": 16, "n_epochs": 2, "ent_coef": 0.01},
    "A2C": _ON_POLICY,
    "TRPO": _ON_POLICY | {"batch_size": 16, "n_critic_updates": 2},
    "DQN": _OFF_POLICY | {"target_update_interval": 20, "exploration_final_eps": 0.3},
    "Rainbow": _OFF_POLICY | {"target_update_interval": 20, "n_atoms": 7, "v_min": -3, "v_max": 6},
    "SAC": _OFF_POLICY,
    "TD3": _OFF_POLICY,
    "DDPG": _OFF_POLICY,
}


@dataclass(frozen=True)
class Case:
    """A model with tiny networks.

    Attributes:
        network: Its `policy_kwargs`.
        freeze: What is done to its policy before it first learns.
        has_checkpoint: A checkpoint is kept, beside the saved agent.
        repeats: Later versions draw the same random numbers in its gradient steps, and so reach the same weights.
    """

    algorithm: str
    env: type
    settings: dict = field(default_factory=dict)
    network: dict = field(default_factory=dict)
    policy: str | type = "MlpPolicy"
    freeze: Callable | None = None
    has_checkpoint: bool = True
    repeats: bool = True

    def make(self):
        settings = _SETTINGS[self.algorithm] | self.settings
        network = {"net_arch": [8]} | self.network
        return getattr(rollick, self.algorithm)(self.policy, self.env, seed=1, policy_kwargs=network, **settings)

    def load(self, path, **settings):
        """Open a file of this case, with the classes that no file holds."""
        extractor = {key: value for key, value in self.network.items() if key == "features_extractor_class"}
        return rollick.load(path, policy=self.policy, policy_kwargs=extractor, **settings)

    @property
    def total(self):
        """The length of the whole run, which has two rollouts after the cut."""
        settings = _SETTINGS[self.algorithm] | self.settings
        steps = settings["train_freq"] if "train_freq" in settings else settings["n_steps"]
        return CUT + 2 * steps * settings.get("n_envs", 1)


_GSDE = {"use_sde": True, "sde_sample_freq": 3}
_VIEWS = {"frame_stack": 3, "views": {"last_action": View("action", -1), "last_reward": View("reward", -1)}}
_ADAMW = {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.1}, "activation_fn": nn.ELU}
_NORMED = {"features_extractor_class": Normed}
_MEMORY = {"lstm_hidden_size": 4}
_DROPOUT = _MEMORY | {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.2}}
_SHARED_MEMORY = _MEMORY | {"shared_lstm": True, "enable_critic_lstm": False}
_CNN = {"features_extractor_kwargs": {"features_dim": 8}, "net_arch": [], "ortho_init": False}
_FILTERED = {"features_extractor_class": Filtered}
_NOISE = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.array([0.3, 0.5]))}

CASES = {
    "ppo": Case("PPO", Point, {"normalize": True}, {"net_arch": {"pi": [8, 5], "vf": [7]}}),
    "ppo-lstm": Case("PPO", Point, {"max_seq_len": 4}, _MEMORY, "MlpLstmPolicy"),
    "ppo-dropout": Case("PPO", Point, network=_DROPOUT, policy="MlpLstmPolicy", repeats=False),
    # At higher learning rates the ReLUs of these two die, and their actions no longer depend on the image.
    "ppo-cnn": Case("PPO", Pictured, {"learning_rate": 2e-4}, _CNN, "CnnPolicy", has_checkpoint=False),
    "ppo-filters": Case("PPO", Pictured, {"learning_rate": 3e-3}, _FILTERED, "CnnPolicy"),
    "ppo-gsde": Case("PPO", Steered, _GSDE, {"log_std_init": -1}),
    "ppo-squashed": Case("PPO", Steered, network={"squash_output": True}),
    "ppo-nested": Case("PPO", Nested, {"normalize": True}, policy="MultiInputPolicy"),
    "ppo-views": Case("PPO", Steered, _VIEWS, has_checkpoint=False),
    "ppo-extractor": Case("PPO", Steered, network=_NORMED),
    "ppo-subclass": Case("PPO", Steered, policy=Averaging, has_checkpoint=False),
    "ppo-adamw": Case("PPO", Steered, network=_ADAMW),
    # The actor has taken fewer steps than the critic, so their optimiser states have different counts.
    "ppo-fine-tuned": Case("PPO", Steered, {"reference_kl_coef": 0.5, "value_warmup_steps": 32}),
    "ppo-frozen-encoder": Case("PPO", Steered, network=_NORMED, freeze=freeze_encoder),
    "ppo-frozen-layer": Case("PPO", Point, {"engine": "torch"}, freeze=freeze_first_layer, has_checkpoint=False),
    "a2c-gru": Case("A2C", Steered, network=_SHARED_MEMORY, policy="MlpGruPolicy", has_checkpoint=False),
    "a2c-gsde": Case(
        "A2C",
        Steered,
        {"use_sde": True, "normalize": True},
        {"full_std": False, "use_expln": True, "squash_output": True},
    ),
    "trpo": Case("TRPO", Point),
    "trpo-reals": Case("TRPO", Steered, has_checkpoint=False),
    "dqn-prioritized": Case("DQN", Point, {"prioritized_replay": True, "n_steps": 3, "frame_stack": 2}),
    "dqn-dueling": Case("DQN", Masked, {"dueling": True, "double_q": True}, policy="MultiInputPolicy"),
    "rainbow": Case("Rainbow", Point, repeats=False),
    "sac": Case("SAC", Steered, {"n_envs": 2, "normalize": True}),
    "sac-gsde": Case("SAC", Steered, _GSDE, {"log_std_init": -1}, repeats=False),
    "sac-extractor": Case("SAC", Steered, network=_NORMED, has_checkpoint=False),
    "td3": Case("TD3", Steered, _NOISE),
    "ddpg": Case("DDPG", Steered, {"noise_type": "normal", "noise_std": 0.2}, has_checkpoint=False),
}


def actions_of(model, observations, deterministic):
    """What `predict` gives for batches in turn, with its state passed along and a new episode in one row halfway.

    Each batch of observations or of actions is one vector, by `gymnasium.spaces.flatten`. Choices are one-hot there.
    """
    observation_space = batch_space(model.observation_space, ROWS)
    action_space = batch_space(model.action_space, ROWS)
    state = None
    actions = []
    for step, flat in enumerate(observations):
        starts = np.full(ROWS, step == 0)
        starts[1] |= step == len(observations) // 2
        rewards = np.arange(ROWS) - step / 4
        batch = spaces.unflatten(observation_space, flat)
        action, state = model.predict(batch, state, starts, deterministic, reward=rewards)
        actions.append(spaces.flatten(action_space, action))
    return np.array(actions)


def weights_of(model):
    return {name: tensor.numpy().copy() for name, tensor in model.policy.state_dict().items()}
