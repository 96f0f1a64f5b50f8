import numpy as np
import pytest
import torch
from extractors import Regularised
from gymnasium import spaces
from replay_toys import Frames, Wander, wander_with_reals
from stable_baselines3.common import noise as sb3_noise
from toys import Counter

import rollick
from rollick import DDPG, SAC, TD3, ConfigError, NormalActionNoise, OrnsteinUhlenbeckActionNoise, Sampler, Steps

engines = pytest.mark.parametrize("engine", ["fused", "torch"])
SMALL = {"net_arch": [8]}


class Still(Counter):
    """Always shows 1. An action's middle is (0, 3), and its half range (2, 1)."""

    action_space = spaces.Box(np.float32([-2, 2]), np.float32([2, 4]))

    def reset(self, **arguments):
        return np.ones(1, np.float32), super().reset(**arguments)[1]

    def step(self, action):
        return np.ones(1, np.float32), *super().step(action)[1:]


def constant(kind, outputs, length=10**6, **settings):
    settings = {"learning_starts": 0, "seed": 0, "policy_kwargs": SMALL} | settings
    model = kind("MlpPolicy", lambda: Still(length), **settings)
    last = model.policy.actor.layers[-1]
    last.weight.data.zero_(), last.bias.data.copy_(torch.tensor(outputs))
    return model


def unit_actions(model, steps, n_envs=1):
    """`[n_envs, steps, 2]`, in [-1, 1], from two rollouts."""
    with Sampler(model.parts.environments.env, n_envs, backend="inline", seed=0) as sampler:
        rollouts = [sampler.collect(model.policy, Steps(n)) for n in (1, steps - 1)]
    return (np.concatenate([[own["action"] for own in rollout] for rollout in rollouts], axis=1) - [0, 3]) / [2, 1]


@engines
@pytest.mark.parametrize(("kind", "outputs"), [(SAC, [9, 9, -9, -9]), (TD3, [9, 9])])
def test_the_warm_up_is_uniform(engine, kind, outputs):
    model = constant(kind, outputs, engine=engine, learning_starts=1)
    np.testing.assert_allclose(model.predict([1])[0], [2, 4], err_msg="predict has no warm-up")
    actions = unit_actions(model, 20, 100).reshape(-1, 2)
    np.testing.assert_allclose(np.quantile(actions, [0, 0.25, 0.5, 1], axis=0).T, [[-1, -0.5, 0, 1]] * 2, atol=0.07)
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.07


@engines
def test_sac_draws_a_squashed_gaussian(engine):
    model = constant(SAC, [0.5, -1, np.log(0.3), np.log(0.1)], engine=engine)
    predicted = (model.predict(np.ones((2000, 1)))[0] - [0, 3]) / [2, 1]
    for draws in np.arctanh([predicted, unit_actions(model, 20, 100).reshape(-1, 2)]):
        np.testing.assert_allclose([draws.mean(0), draws.std(0)], [[0.5, -1], [0.3, 0.1]], rtol=0.06)
    np.testing.assert_allclose(model.predict([1], deterministic=True)[0], [0.924234, 2.238406], rtol=1e-5)


@engines
@pytest.mark.parametrize(
    ("settings", "mean", "sigma"),
    [
        ({}, [0, 0], [0, 0]),
        ({"noise_type": "normal", "noise_std": 0.2}, [0, 0], [0.2, 0.2]),
        ({"action_noise": NormalActionNoise([0.3, 0], [0.1, 0.2])}, [0.3, 0], [0.1, 0.2]),
        ({"action_noise": sb3_noise.NormalActionNoise(np.array([0.3, 0]), np.full(2, 0.1))}, [0.3, 0], [0.1, 0.1]),
    ],
)
def test_normal_noise_is_in_units_of_the_half_range(engine, settings, mean, sigma):
    constant(TD3, [0, 0], engine=engine, **settings).save("agent")
    model = rollick.load("agent", env=Still)
    predicted = (model.predict(np.ones((2000, 1)))[0] - [0, 3]) / [2, 1]
    for actions in (predicted, unit_actions(model, 20, 100).reshape(-1, 2)):
        np.testing.assert_allclose([actions.mean(0), actions.std(0)], [mean, sigma], atol=0.015)
    assert model.predict([1], deterministic=True)[0].tolist() == [0, 3]


def test_noise_stays_within_the_bounds():
    actions = unit_actions(constant(DDPG, [0, 0], noise_type="normal", noise_std=9), 50)
    assert (actions.min(), actions.max()) == (-1, 1)


@engines
def test_ornstein_uhlenbeck_noise_is_sb3s_and_starts_anew_with_each_episode(engine):
    noise = sb3_noise.OrnsteinUhlenbeckActionNoise(np.array([0.8, 0]), np.zeros(2), 0.5, 0.4, np.array([0, -0.9]))
    model = constant(DDPG, [0, 0], length=4, engine=engine, action_noise=noise)
    expected = [noise() for _ in range(4)]
    np.testing.assert_allclose(unit_actions(model, 8)[0], expected * 2, atol=1e-6)
    state = None
    for step in range(8):
        action, state = model.predict([1], state, episode_start=step % 4 == 0)
        np.testing.assert_allclose((action - [0, 3]) / [2, 1], expected[step % 4], atol=1e-6)


def test_ornstein_uhlenbeck_steps_have_the_root_of_dt_as_their_scale():
    model = constant(DDPG, [0, 0], action_noise=OrnsteinUhlenbeckActionNoise(0, 0.2, theta=2, dt=0.25))
    actions = unit_actions(model, 40, 50)
    assert (actions[:, 1:] - 0.5 * actions[:, :-1]).std() == pytest.approx(0.1, rel=0.05)


@engines
def test_another_actors_rows_mix_with_those_that_have_noise(engine):
    model = constant(DDPG, [0, 0], engine=engine, batch_size=4, noise_type="ornstein-uhlenbeck", noise_std=0.1)
    with Sampler(Still, backend="inline") as sampler:
        for actor in (lambda _: np.float32([[1, 2]]), model.policy):
            assert model.update(sampler.collect(actor, Steps(4))).gradient_steps == 1
            sampler.reset()
    assert len(np.unique(model.replay_buffer.sample(200)["action"], axis=0)) == 1 + 4


@pytest.mark.parametrize(
    ("settings", "period"),
    [
        ({"sde_sample_freq": 4}, 4),
        ({}, 12),
        ({"use_sde_at_warmup": True, "learning_starts": 99, "train_freq": 3}, 3),
        ({"learning_starts": 99}, 1),
    ],
)
@engines
def test_gsde_keeps_its_noise_for_a_while(engine, settings, period):
    actions = unit_actions(constant(SAC, [0, 0], use_sde=True, engine=engine, **settings), 12, 2)
    runs = actions.reshape(-1, period, 2)
    np.testing.assert_array_equal(runs, runs[:, :1].repeat(period, axis=1))
    assert len(np.unique(runs[:, 0, 0])) == len(runs)


@engines
def test_gsde_has_the_deviation_that_training_assumes_and_is_drawn_anew_after_an_update(engine):
    model = constant(SAC, [0, 0], use_sde=True, learning_rate=0, batch_size=4, engine=engine)
    _, latent = model.policy.actor([torch.ones(1, 1)])
    draws = np.arctanh(unit_actions(model, 2, 500)[:, 0])
    assert draws.std() == pytest.approx(np.exp(-3) * latent.norm().item(), rel=0.07)
    before = unit_actions(model, 2)
    assert not np.array_equal(unit_actions(model.learn(1), 2), before)
    assert model.predict([1], deterministic=True)[0].tolist() == [0, 3]


@engines
@pytest.mark.parametrize("kind", [SAC, TD3])
def test_nested_and_fixed_actions(engine, kind):
    space = spaces.Dict(a=spaces.Box(-1, 5, (2, 2), np.float64), b=spaces.Box(np.float32([0, 2]), np.float32([1, 2])))
    model = kind(
        "MlpPolicy", lambda: Wander(space), engine=engine, learning_starts=5, batch_size=4, policy_kwargs=SMALL
    )
    assert model.learn(12).num_updates == 7
    assert space.contains(model.predict(Wander().reset(seed=0)[0])[0])


class Steered(Frames):
    action_space = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("kind", [SAC, TD3])
@pytest.mark.parametrize("shared", [False, True])
@engines
def test_a_shared_encoder_is_trained_by_the_actor_alone(engine, kind, shared):
    options = SMALL | {"share_features_extractor": shared, "features_extractor_kwargs": {"features_dim": 8}}
    settings = {"learning_starts": 4, "batch_size": 4, "buffer_size": 9, "engine": engine, "seed": 0}
    model = kind("CnnPolicy", lambda: Steered(4), policy_kwargs=options, **settings)
    encoders = [own.encoder for own in (model.policy.actor, model.policy.critic, model.policy.critic_target.net)]
    before = [next(encoder.parameters()).clone() for encoder in encoders]
    model.learn(8)
    assert not any(torch.equal(next(own.parameters()), old) for own, old in zip(encoders, before, strict=True))
    assert (encoders[0] is encoders[1]) == shared
    assert any("encoder" in name for name in model.parts.learner.engine.optimisers["critic"].named) != shared


@engines
@pytest.mark.parametrize("kind", [SAC, TD3])
def test_a_target_takes_over_batch_norms_statistics(engine, kind):
    options = SMALL | {"features_extractor_class": Regularised}
    model = kind("MlpPolicy", "Pendulum-v1", engine=engine, learning_starts=8, batch_size=4, policy_kwargs=options)
    policy = model.learn(12).policy
    online, target = (critic.encoder.extractor[1] for critic in (policy.critic, policy.critic_target.net))
    assert online.running_mean.any()
    assert torch.equal(target.running_mean, online.running_mean)
    assert torch.equal(target.running_var, online.running_var)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (TD3, {"noise_type": "normal"}, "both noise_type and noise_std"),
        (TD3, {"noise_std": 0.1}, "both noise_type and noise_std"),
        (TD3, {"noise_type": "normal", "noise_std": 0.1, "action_noise": NormalActionNoise(0, 1)}, "either"),
        (TD3, {"noise_type": "ornstein_uhlenbeck", "noise_std": 0.1}, "Did you mean 'ornstein-uhlenbeck'"),
        (TD3, {"action_noise": 0.1}, "must be a NormalActionNoise"),
        (TD3, {"action_noise": NormalActionNoise(0, [1, 1, 1])}, "sigma .* one number or 2"),
        (TD3, {"action_noise": NormalActionNoise(0, -1)}, "not negative"),
        (TD3, {"action_noise": NormalActionNoise(0, None)}, "sigma is None"),
        (TD3, {"action_noise": OrnsteinUhlenbeckActionNoise(np.nan, 1)}, "mean is nan"),
        (TD3, {"use_sde": True}, "no setting 'use_sde'"),
        (DDPG, {"policy_delay": 2}, "no setting 'policy_delay'"),
        (SAC, {"ent_coef": "auto_0"}, "'auto_0.1'"),
        (SAC, {"ent_coef": 0.1, "target_entropy": -1}, "only with ent_coef='auto'"),
        (SAC, {"sde_sample_freq": 4}, "only with use_sde=True"),
        (SAC, {"policy_kwargs": {"log_std_init": -2}}, "only with use_sde=True"),
    ],
)
def test_bad_settings(kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        kind("MlpPolicy", wander_with_reals, **settings)
