"""An exported graph acts as `predict(deterministic=True)` does."""

import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from hypothesis import given, settings
from hypothesis import strategies as st
from random_spaces import SPACES
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from torch import nn
from worlds import HYBRID, NESTED, Strict

import rollick
from rollick import A2C, DDPG, DQN, PPO, SAC, TD3, TRPO, ConfigError, Rainbow, View
from rollick.integrations.graph import ExportedPolicy
from rollick.integrations.onnx import export

VECTOR = spaces.Box(-3, 9, (3,))
PIXELS = spaces.Box(0, 255, (5, 5, 3), np.uint8)
CHOICE = spaces.Discrete(5, start=-2)
REALS = spaces.Box(np.float32([-2, 0]), np.float32([1, 5]))
MIXED = spaces.Tuple(
    (spaces.MultiDiscrete([2, 3], start=[1, 4]), spaces.Box(-2, 2, (2,), np.int32), spaces.MultiBinary(2))
)
PAST = {"stack": View("obs", "-2:0"), "acted": View("action", [-1, -3]), "paid": View("reward", "-2:-1", pad="repeat")}


class Extractor(nn.Module):
    """It has layers that differ between training and evaluation, and takes the `len` of its batch."""

    features_dim = 4

    def __init__(self, space):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, x):
        return self.net(x.reshape(len(x), -1))


class Attending(rollick.ActorCritic):
    """A custom policy that stores a column, and attends to its past values."""

    columns: ClassVar = {"note": np.full(4, 0.5, np.float32)}
    views: ClassVar = {"notes": View("note", "-3:-1")}

    def build_memory(self, n_features):
        self.embed = nn.Linear(n_features, 4)
        self.attend = nn.MultiheadAttention(4, 2, batch_first=True)
        return 4

    def remember(self, features, batch):
        note = self.embed(features[0])
        keys = torch.cat([batch["notes"], note[:, None]], 1)
        is_padding = nn.functional.pad(~batch.valid("notes"), (0, 1))
        found = self.attend(note[:, None], keys, keys, key_padding_mask=is_padding, need_weights=False)[0][:, 0]
        return (found, found), {"note": note}


# Each case is the arguments of `make`.
CASES = {
    "nested": (PPO, "MultiInputPolicy", (NESTED, HYBRID, "obs"), {"normalize": True, "views": PAST}, {}),
    "lstm": (
        PPO,
        "MlpLstmPolicy",
        (VECTOR, HYBRID, "info"),
        {"normalize": True},
        {"lstm_hidden_size": 5, "n_lstm_layers": 2},
    ),
    "gru": (A2C, "MlpGruPolicy", (spaces.Discrete(7, start=3), MIXED, "method"), {}, {"lstm_hidden_size": 5}),
    "attention": (PPO, Attending, (VECTOR, REALS), {"use_sde": True}, {"squash_output": True}),
    "ars": (rollick.ARS, "MlpPolicy", (NESTED, HYBRID, "obs"), {"normalize": True, "n_envs": 2}, {}),
    "pqn": (rollick.PQN, "MlpGruPolicy", (VECTOR, CHOICE, "info"), {"n_steps": 16}, {"lstm_hidden_size": 5}),
    "trpo": (TRPO, "MlpPolicy", (spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-np.inf, 0.1, (2, 2))), {}, {}),
    "dqn": (
        DQN,
        "CnnPolicy",
        (PIXELS, CHOICE, "info"),
        {"frame_stack": 3},
        {"features_extractor_kwargs": {"features_dim": 8}},
    ),
    "bools": (A2C, "CnnPolicy", (spaces.Box(0, 1, (3, 3, 2), bool), CHOICE), {"frame_stack": 2}, {}),
    "sb3-extractor": (
        A2C,
        "MultiInputPolicy",
        (VECTOR, CHOICE, "obs"),
        {},
        {"features_extractor_class": CombinedExtractor},
    ),
    "rainbow": (Rainbow, "MlpPolicy", (VECTOR, CHOICE, "method"), {"fallback_action": 1, "v_max": 3, "v_min": -3}, {}),
    "sac": (SAC, "MlpPolicy", (VECTOR, REALS), {"normalize": True}, {}),
    "sac-sde": (SAC, "MlpPolicy", (VECTOR, REALS), {"use_sde": True}, {}),
    "td3": (TD3, "MlpPolicy", (VECTOR, REALS), {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.1}, {}),
    "ddpg": (DDPG, "MlpPolicy", (VECTOR, REALS), {}, {"features_extractor_class": Extractor}),
    "crossq-lstm": (rollick.CrossQ, "MlpLstmPolicy", (VECTOR, REALS), {"views": PAST, "max_seq_len": 2}, {}),
    "qrdqn-gru": (rollick.QRDQN, "MlpGruPolicy", (VECTOR, CHOICE, "info"), {"max_seq_len": 2}, {"n_quantiles": 4}),
    "tqc": (rollick.TQC, "MlpPolicy", (VECTOR, REALS), {}, {"dropout_rate": 0.1}),
}


def make(kind, policy, world, options, policy_kwargs):
    """A briefly trained model of the class `kind`, for the environment `Strict(*world)`."""
    sizes = {"n_steps": 16} if kind in (PPO, A2C, TRPO) else {"buffer_size": 50, "learning_starts": 12, "batch_size": 4}
    if kind in (rollick.ARS, rollick.PQN):
        sizes = {}
    policy_kwargs = {"net_arch": [12]} | policy_kwargs
    model = kind(policy, lambda: Strict(*world), seed=0, policy_kwargs=policy_kwargs, **sizes | options)
    model.learn(16)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # so that actions depend on the input
        for weight in (parameter for parameter in model.policy.parameters() if parameter.ndim > 1):
            weight += torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5
    return model


def parts(name, value):
    """The leaves of a nested value, by their names in the graph."""
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, inner in items for path, leaf in parts(f"{name}/{key}", inner).items()}


def assert_like_predict(model, world, run, inputs, n_envs, steps=25):
    """Play real episodes with `predict`, and run the graph beside it on its own state. Returns the actions."""
    envs = [Strict(*world) for _ in range(n_envs)]
    space = envs[0].observation_space
    seen = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    starts = np.ones(n_envs, bool)
    reward = np.zeros(n_envs, np.float32)
    taken = []
    predict_state = None
    state = np.zeros((n_envs, *inputs.get("state", [0])), np.float32)
    for t in range(steps):
        obs = concatenate(space, seen, create_empty_array(space, n_envs))
        masks = np.array([np.concatenate(env.legal) for env in envs]) if envs[0].masks else None
        graph_masks = masks
        if model.fallback_action is not None and t % 3 == 0:  # the graph is told of no legal action
            graph_masks = masks.copy()
            graph_masks[0] = False
            masks[0] = np.arange(-2, 3) == model.fallback_action
            envs[0].legal[0][:] = True
        action, predict_state = model.predict(
            obs, predict_state, starts, deterministic=True, action_masks=masks, reward=reward
        )
        state[starts] = 0
        feed = parts("obs", obs) | {"action_mask": graph_masks, "state": state, "reward": reward}
        found = run({name: feed[name] for name in inputs})
        expected = parts("action", action)
        state = found.pop("next_state", state)
        assert set(found) == set(expected)
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, atol=1e-5, rtol=0, strict=True, err_msg=f"{name}, step {t}")
        taken.append(np.concatenate([value.ravel() for value in expected.values()]))
        env_actions = iterate(batch_space(envs[0].action_space, n_envs), action)
        for i, (env, env_action) in enumerate(zip(envs, env_actions, strict=True)):
            seen[i], reward[i], terminated, truncated, _ = env.step(env_action)
            starts[i] = terminated or truncated
            if starts[i]:
                seen[i], _ = env.reset()
    return np.array(taken)


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_acts_as_predict_does_for_any_batch(case, capfd):
    kind, policy, world, options, policy_kwargs = CASES[case]
    model = make(kind, policy, world, options, policy_kwargs)
    before = model.policy.copy_of_weights()
    capfd.readouterr()
    export(model, "agent.onnx")
    assert capfd.readouterr() == ("", "")
    np.testing.assert_equal(model.policy.copy_of_weights(), before)
    onnx.checker.check_model("agent.onnx", full_check=True)
    assert [path.name for path in Path().iterdir()] == ["agent.onnx"]
    assert b"graph.py" not in Path("agent.onnx").read_bytes()

    session = onnxruntime.InferenceSession("agent.onnx")
    assert {value.shape[0] for value in session.get_inputs() + session.get_outputs()} == {"batch"}
    inputs = {value.name: value.shape[1:] for value in session.get_inputs()}
    output_names = [value.name for value in session.get_outputs()]

    def run(feed):
        return dict(zip(output_names, session.run(None, feed), strict=True))

    for n_envs in (1, 5):
        taken = assert_like_predict(model, world, run, inputs, n_envs)
    assert len(np.unique(taken, axis=0)) > 1


SHIFTS = st.lists(st.integers(-4, -1), min_size=1, max_size=3) | st.integers(-3, -1)
COLUMNS = st.sampled_from(["obs", "next_obs", "action", "reward", "t", "value", "truncated"])
VIEWS = st.lists(st.builds(View, COLUMNS, SHIFTS, st.sampled_from([None, "repeat", 1])), max_size=3)


@settings(max_examples=25)
@given(SPACES, SPACES, VIEWS, st.booleans())
def test_the_graph_has_the_views_and_actions_of_predict_in_any_space(observation_space, action_space, views, masked):
    has_mask = masked and Strict(observation_space, action_space).choices
    world = (observation_space, action_space, "info" if has_mask else None)
    options = {"views": {f"v{i}": view for i, view in enumerate(views)}, "engine": "torch", "normalize": True}
    model = make(A2C, "MlpPolicy", world, options, {})
    graph = ExportedPolicy(model.policy, fallback_action=None)

    def run(feed):
        outputs = graph(*map(torch.from_numpy, feed.values()))
        return {name: value.numpy() for name, value in zip(graph.outputs, outputs, strict=True)}

    inputs = {name: described.shape for name, described in graph.inputs.items()}
    assert_like_predict(model, world, run, inputs, n_envs=2, steps=12)


def test_what_cannot_be_exported_is_refused_and_no_file_is_lost(monkeypatch):
    class Branching(Extractor):
        def forward(self, x):
            return self.net(x if x.sum() > 0 else -x)

    Path("agent.onnx").write_text("an earlier export")
    model = PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"features_extractor_class": Branching})
    with pytest.raises(ConfigError, match="branch"):
        export(model, "agent.onnx")
    with pytest.raises(ConfigError, match="'log_prob'"):
        export(PPO("MlpPolicy", "Pendulum-v1", views={"odds": View("log_prob", -1)}), "agent.onnx")
    with pytest.raises(ConfigError, match="environment"):
        export(PPO("MlpPolicy"), "agent.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match=r"\[onnx\]"):
        export(model, "agent.onnx")
    assert Path("agent.onnx").read_text() == "an earlier export"
    assert "len" not in globals()


@pytest.mark.parametrize("space", [VECTOR, spaces.Dict(near=VECTOR, far=spaces.Box(0, 9, (2,), np.float64))])
def test_the_graph_holds_the_statistics_of_a_vec_normalize(space):
    keys = ["far"] if isinstance(space, spaces.Dict) else None
    env = VecNormalize(DummyVecEnv([lambda: Strict(space, REALS)]), clip_obs=1, norm_obs_keys=keys)
    model = A2C("MultiInputPolicy", VecMonitor(env), seed=0, policy_kwargs={"ortho_init": False}).learn(20)
    export(model, "agent.onnx")
    batched = batch_space(space, 9)
    batched.seed(0)
    raw = batched.sample()
    (found,) = onnxruntime.InferenceSession("agent.onnx").run(None, parts("obs", raw))
    expected, _ = model.predict(env.normalize_obs(raw), deterministic=True)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not np.allclose(found, model.predict(raw, deterministic=True)[0], atol=1e-3)


def test_a_vec_normalize_within_a_wrapper_that_changes_observations_is_refused():
    model = PPO("MlpPolicy", VecFrameStack(VecNormalize(rollick.make_vec_env("CartPole-v1")), 2))
    with pytest.raises(ConfigError, match="within a VecFrameStack"):
        export(model, "agent.onnx")
    assert not Path("agent.onnx").exists()


def test_a_model_with_a_fallback_for_each_agent_exports():
    fallbacks = {"player_1": 0, "player_2": 1}
    export(A2C("MlpPolicy", "classic/tictactoe-v3", fallback_action=fallbacks, engine="torch"), "agent.onnx")
    assert "action_mask" in [value.name for value in onnx.load("agent.onnx").graph.input]
