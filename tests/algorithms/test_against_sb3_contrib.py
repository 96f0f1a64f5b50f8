"""TQC, CrossQ and QR-DQN: their defaults and their updates on both engines are held to sb3-contrib's."""

import inspect
import math

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import torch
from stable_baselines3.common.logger import Logger

import rollick
from rollick import CheckpointError, Sampler, Steps
from rollick.kernels.noise import mix
from rollick.networks.batches import ROWS, Rows, StepNoise

pytestmark = pytest.mark.filterwarnings("ignore:.*train_freq only as a pickle")


def env_of(name):
    return lambda: gymnasium.make("CartPole-v1" if name == "QRDQN" else "Pendulum-v1", max_episode_steps=15)


def their_model(name, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = getattr(sb3_contrib, name)("MlpPolicy", env_of(name)(), device="cpu", buffer_size=500, **settings)
        for parameter in theirs.policy.parameters():  # so that no target network equals its online one
            parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.set_logger(Logger(None, []))
    return theirs


def as_ours(theirs, **settings):
    theirs.save("theirs")
    name = type(theirs).__name__
    return getattr(rollick, name).from_sb3("theirs", env_of(name), **settings)


def add_rows(theirs, trajectory):
    columns = (trajectory[key] for key in ("obs", "next_obs", "action", "reward", "terminated", "truncated"))
    for obs, next_obs, action, reward, terminated, truncated in zip(*columns, strict=True):
        if not isinstance(theirs, sb3_contrib.QRDQN):
            action = theirs.policy.scale_action(action)
        info = {"TimeLimit.truncated": truncated and not terminated}
        theirs.replay_buffer.add(obs, next_obs, np.array(action), reward, terminated or truncated, [info])


def train_alike(theirs, ours, step, patch):
    """Have sb3-contrib take one step on the row numbers and the noise of our latest step. Returns its log."""
    drawn = ours.parts.source.drawn.rows
    buffer = ours.replay_buffer
    rows = Rows(buffer.table, {ROWS: drawn}, torch.device("cpu"), step_key=mix(buffer.key, step))
    noises = [rows.normal(1, StepNoise(purpose)) for purpose in (1, 2)]  # for the next action, and the fresh one
    if isinstance(theirs, sb3_contrib.TQC):
        noises.reverse()
    patch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noises.pop(0))
    patch.setattr(theirs.replay_buffer, "sample", lambda *_, **__: theirs.replay_buffer._get_samples(drawn))
    theirs.logger.name_to_value.clear()
    theirs.train(gradient_steps=1, batch_size=len(drawn))
    return {key: float(value) for key, value in theirs.logger.name_to_value.items()}


# A bias that batch norm cancels has a gradient of mere rounding. A wide eps keeps Adam from following that.
STEADY = {"optimizer_kwargs": {"eps": 1e-3, "betas": [0.5, 0.999]}}


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize(
    ("name", "settings", "networks"),
    [
        ("QRDQN", {}, {"n_quantiles": 20}),
        ("QRDQN", {"n_steps": 3, "max_grad_norm": 0.1, "gamma": 0.8}, {"n_quantiles": 1}),
        ("TQC", {}, {}),
        (
            "TQC",
            {"top_quantiles_to_drop_per_net": 3, "ent_coef": 0.2, "n_steps": 2},
            {"n_critics": 3, "n_quantiles": 5},
        ),
        ("CrossQ", {}, STEADY),
        ("CrossQ", {"policy_delay": 1, "n_steps": 2}, STEADY | {"renorm_warmup_steps": 1, "batch_norm_momentum": 0.3}),
    ],
)
def test_updates_are_those_of_sb3_contrib(name, settings, networks, engine, monkeypatch):
    """It gets the same weights, steps, row numbers and noise. Its own buffer builds its minibatches."""
    common = {"batch_size": 32, "learning_starts": 0, "learning_rate": 1e-3}
    theirs = their_model(name, policy_kwargs={"net_arch": [16, 12]} | networks, **common, **settings)
    ours = as_ours(theirs, engine=engine, seed=0)
    with Sampler(env_of(name), backend="inline", seed=0) as sampler:
        for step in range(6):
            rollout = sampler.collect(ours.policy, Steps(20))
            add_rows(theirs, rollout[0])
            metrics = ours.update(rollout).metrics
            with monkeypatch.context() as patch:
                expected = train_alike(theirs, ours, step, patch)
            assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)

    expected = as_ours(theirs).policy.state_dict()
    for key, weight in ours.policy.state_dict().items():
        torch.testing.assert_close(weight, expected[key], atol=5e-6, rtol=1e-5, msg=lambda text, key=key: key + text)


@pytest.mark.parametrize("name", ["QRDQN", "TQC", "CrossQ"])
def test_settings_networks_and_optimisers_have_sb3_contribs_defaults(name):
    ours = getattr(rollick, name)("MlpPolicy", env_of(name), engine="torch")
    for key, parameter in inspect.signature(getattr(sb3_contrib, name)).parameters.items():
        if key == "max_grad_norm":
            assert (ours.max_grad_norm, parameter.default) == (math.inf, None)
        elif key not in {"policy", "env", "policy_kwargs", "seed", "device", *ours.parts.settings.refused}:
            assert getattr(ours, key) == parameter.default, key

    theirs = their_model(name)
    shapes = {key: value.shape for key, value in as_ours(theirs).policy.state_dict().items()}
    assert {key: value.shape for key, value in ours.policy.state_dict().items()} == shapes
    networks = {"q_net": theirs.policy} if name == "QRDQN" else {"actor": theirs.actor, "critic": theirs.critic}
    for group, network in networks.items():
        own = ours.parts.learner.engine.optimisers[group].inner.defaults
        assert (own["betas"], own["eps"]) == (network.optimizer.defaults["betas"], network.optimizer.defaults["eps"])


def test_crossqs_betas_are_adams_own_in_a_file_with_other_optimizer_kwargs():
    theirs = their_model("CrossQ", policy_kwargs={"net_arch": [4], "optimizer_kwargs": {"eps": 1e-5}})
    own = as_ours(theirs, engine="torch").parts.learner.engine.optimisers["critic"].inner.defaults
    assert (own["betas"], own["eps"]) == (theirs.critic.optimizer.defaults["betas"], 1e-5)


@pytest.mark.parametrize(("name", "other"), [("QRDQN", "DQN"), ("TQC", "SAC"), ("CrossQ", "SAC"), ("CrossQ", "TD3")])
def test_a_file_of_another_algorithm_is_named(name, other):
    their_model(name, policy_kwargs={"net_arch": [4]}).save("theirs")
    with pytest.raises(CheckpointError, match=f"Use {name}.from_sb3"):
        getattr(rollick, other).from_sb3("theirs", env_of(name))


def test_sb3_contribs_policy_classes_stand_for_their_names():
    model = rollick.TQC(sb3_contrib.tqc.MlpPolicy, "Pendulum-v1", policy_kwargs={"net_arch": [4], "n_quantiles": 3})
    assert model.policy.critic.towers[0][-1].out_features == 3
