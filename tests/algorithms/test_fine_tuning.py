import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from toys import assert_same_weights

import rollick
from rollick import A2C, PPO, ConfigError, LinearSchedule, Sampler, Steps

SMALL = {"policy_kwargs": {"net_arch": [8]}, "backend": "inline", "seed": 1}
ENGINES = pytest.mark.parametrize("engine", ["fused", "torch"])


class Bandit(gymnasium.Env):
    """Pays 1 for option 0. Option 2 is never legal."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == 0), True, False, {}


class BatchNormed(nn.Sequential):
    features_dim = 4

    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 4), nn.BatchNorm1d(4))


@ENGINES
def test_the_penalty_leads_to_the_known_optimum(engine):
    # Over p, p - KL((1/2, 1/2) || (p, 1 - p)) is greatest where 1 + 1 / 2p = 1 / 2(1 - p), at 1 / sqrt(2).
    rate = LinearSchedule(0.02, 0)
    model = A2C(
        "MlpPolicy", Bandit, n_envs=64, n_steps=1, reference_kl_coef=1.0, learning_rate=rate, engine=engine, **SMALL
    )
    model.learn(64 * 200)
    chance = model.policy.actor(torch.ones(1))[:2].softmax(0)[0].item()
    assert chance == pytest.approx(0.5**0.5, abs=0.02)


@ENGINES
def test_the_policy_leaves_the_reference_as_the_penalty_decays(engine):
    seen = []

    class Note(rollick.Callback):
        def on_update(self, update):
            seen.append((update.metrics["train/reference_kl_coef"], update.metrics["train/reference_kl"]))

    model = PPO(
        "MlpPolicy", Bandit, n_envs=64, n_steps=1, n_epochs=4, learning_rate=0.01, engine=engine,
        reference_kl_coef=LinearSchedule(20, 0, end_fraction=0.5), **SMALL,
    )  # fmt: skip
    model.learn(64 * 20, Note())
    weights, kls = np.transpose(seen)
    np.testing.assert_allclose(weights, [18, 16, 14, 12, 10, 8, 6, 4, 2] + [0] * 11, atol=1e-9)
    assert kls[:5].max() < 0.02
    assert kls[-1] > 0.3


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@ENGINES
def test_the_kl_is_from_the_pretrained_policy_with_its_own_normalisation(engine, env):
    PPO("MlpPolicy", env, n_steps=64, normalize=True, learning_rate=0.01, **SMALL).learn(64).save("old.zip")
    old = PPO.load("old.zip")
    model = PPO.load("old.zip", env, reference_kl_coef=0.01, n_epochs=1, engine=engine).learn(320)
    with Sampler(env, seed=5) as sampler:
        rollout = sampler.collect(model.policy, Steps(40))

    def distribution(policy):
        _, mean, variance = policy.inputs.moments
        outputs = policy.actor(((torch.tensor(rollout[0]["obs"]) - mean) / variance.sqrt()).clamp(-10, 10).float())
        return Categorical(logits=outputs) if env == "CartPole-v1" else Normal(outputs, policy.log_std.exp())

    expected = kl_divergence(distribution(old.policy), distribution(model.policy)).mean().item()
    assert expected > 1e-4
    assert model.update(rollout).metrics["train/reference_kl"] == pytest.approx(expected, rel=2e-3)


@ENGINES
@settings(max_examples=5)
@given(st.integers(3, 20), st.integers(1, 3))
def test_a_recurrent_reference_keeps_its_own_state_across_rollouts(engine, n_steps, n_envs):
    shape = SMALL | {"policy_kwargs": {"net_arch": [], "lstm_hidden_size": 6, "ortho_init": False}}
    model = A2C("MlpLstmPolicy", "CartPole-v1", reference_kl_coef=0.01, learning_rate=0.03, engine=engine, **shape)
    old = A2C("MlpLstmPolicy", "CartPole-v1", **shape).policy
    states = [None] * n_envs
    with Sampler("CartPole-v1", n_envs, seed=2, backend="inline") as sampler:
        for _ in range(4):
            rollout, kls = sampler.collect(model.policy, Steps(n_steps)), []
            for env, rows in enumerate(rollout):
                for obs, t, stored in zip(rows["obs"], rows["t"], rows[model.policy.state_column], strict=True):
                    hidden, states[env] = old.memory.rnn(torch.tensor(obs)[None], states[env] if t else None)
                    now = model.policy.actor(torch.tensor(stored[:6]))
                    kls.append(kl_divergence(Categorical(logits=old.actor(hidden[0])), Categorical(logits=now)).item())
            assert model.update(rollout).metrics["train/reference_kl"] == pytest.approx(np.mean(kls), abs=1e-6)
    assert np.mean(kls) > 1e-5


@ENGINES
@pytest.mark.parametrize("kind", [PPO, A2C])
@pytest.mark.parametrize(
    ("policy", "shape", "trained"),
    [
        ("MlpPolicy", {"optimizer_class": torch.optim.AdamW}, {"critic"}),
        ("MlpPolicy", {"features_extractor_class": BatchNormed}, {"critic"}),
        ("MlpLstmPolicy", {"lstm_hidden_size": 4}, {"critic", "critic_memory"}),
    ],
)
def test_the_warm_up_changes_only_the_critic(engine, kind, policy, shape, trained):
    options = SMALL | {"policy_kwargs": shape, "n_steps": 16, "normalize": True, "ent_coef": 0.1}
    model = kind(policy, "Pendulum-v1", value_warmup_steps=20, engine=engine, **options)
    before = model.policy.copy_of_weights()

    def changed():
        return {
            name.split(".")[0] for name, now in model.policy.copy_of_weights().items() if (now != before[name]).any()
        }

    model.learn(16).save("agent.zip")
    model = kind.load("agent.zip", "Pendulum-v1", policy_kwargs=shape).learn(16)
    assert changed() == trained
    model.learn(16)
    assert changed() >= {"actor", "log_std", "inputs"}


@ENGINES
def test_the_reference_is_saved_and_can_be_dropped(engine):
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=32, reference_kl_coef=LinearSchedule(1), engine=engine, **SMALL)
    first = model.policy.copy_of_weights()
    model.learn(64).save("agent.zip")
    loaded = PPO.load("agent.zip", "CartPole-v1")
    np.testing.assert_equal(loaded.parts.state_dict()["fine_tuning"]["reference"]["weights"], first)
    model.set_env("CartPole-v1")
    assert_same_weights(loaded.learn(64), model.learn(64))
    assert loaded.engine == engine
    assert PPO.load("agent.zip", reference_kl_coef=0).parts.state_dict()["fine_tuning"]["reference"] is None


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="vf_coef"):
        A2C("MlpPolicy", vf_coef=0, value_warmup_steps=10)
    with pytest.raises(ConfigError, match="reference_kl_coef"):
        PPO("MlpPolicy", reference_kl_coef=-1)
    with pytest.raises(ConfigError, match="leave max_reuse out"):
        PPO("MlpLstmPolicy", reference_kl_coef=0.1, max_staleness=2, max_reuse=2)


@pytest.mark.parametrize("engine", ["auto", "fused", "torch"])
def test_a_frozen_critic_cannot_warm_up(engine):
    model = A2C("MlpPolicy", "CartPole-v1", value_warmup_steps=10, engine=engine)
    model.policy.critic.requires_grad_(False)
    with pytest.raises(ConfigError, match="Unfreeze"):
        model.learn(10)
