"""What PPO, A2C and TRPO make of a rollout."""

import numpy as np
import pytest
import torch
from extractors import Regularised
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Counter, assert_same_weights, zeros
from worlds import BACKENDS, HYBRID, NESTED, Script, Strict

import rollick
from rollick import (
    A2C,
    PPO,
    TRPO,
    ActorCritic,
    Callback,
    ConfigError,
    Episodes,
    Reset,
    RollickError,
    Sampler,
    Steps,
    View,
)

ENGINES = pytest.mark.parametrize("engine", ["fused", "torch"])


def targets(model, env, *bounds):
    """The value targets of a rollout."""
    script = iter(bounds)
    with Sampler(env) as sampler:
        table = sampler.collect(model.policy, lambda rollout: next(script, None)).tables[0]
    return model.parts.source.with_targets(table, table.rows()).returns.tolist()


def valuing_the_observation(engine, env, policy="MlpPolicy", gae_lambda=0):
    """A model whose critic gives its one input."""
    model = PPO(policy, env, gamma=0.9, gae_lambda=gae_lambda, engine=engine, policy_kwargs={"net_arch": []})
    model.policy.critic[0].weight.data[:] = 1
    return model


@ENGINES
@pytest.mark.parametrize(("ending", "target"), [("truncated", 19), ("both", 1), ("terminated", 1)])
def test_a_last_row_bootstraps_from_the_final_observation_not_the_next_reset(engine, ending, target):
    env = Script(([100, 20], [1], ending))
    assert targets(valuing_the_observation(engine, env), env, Steps(2)) == pytest.approx([target, target])


@ENGINES
def test_a_forced_reset_and_a_cut_bootstrap_and_end_the_trace(engine):
    model = valuing_the_observation(engine, Counter, gae_lambda=1)
    assert targets(model, Counter, Steps(2), Reset(), Steps(1)) == pytest.approx([3.52, 2.8, 1.9])


@ENGINES
def test_a_recurrent_critic_values_the_final_observation_with_the_episodes_state(engine):
    class RunningSum(ActorCritic):
        columns, views = {"sum": np.zeros(1, np.float32)}, {"before": View("sum", -1)}

        def remember(self, features, batch):
            total = batch["before"] + features[1]
            return (total, total), {"sum": total}

    env = Script(([1, 2, 3], [0, 0], "truncated"))
    assert targets(valuing_the_observation(engine, env, RunningSum), env, Steps(4)) == pytest.approx(2 * [2.7, 5.4])


def test_observation_statistics_follow_the_update_and_rewards_are_scaled_as_by_vec_normalize():
    class Keep(Callback):
        def on_rollout_end(self, rollout):
            rows.append(rollout[0])
            means.append(self.model.policy.inputs.moments[1].item())

    def make():
        return Script(([0, 4, 8, 12], [1, -2, 30], "truncated"))

    rows, means = [], []
    model = PPO("MlpPolicy", make, n_steps=4, gamma=0.9, normalize=True).learn(12, Keep())
    assert means == pytest.approx([0, 3, 3.5], abs=1e-3)
    assert model.policy.inputs.moments[1:, 0].tolist() == pytest.approx([4, 32 / 3], abs=1e-3)
    assert rows[0]["reward"].tolist() == [1, -2, 30, 1]
    reference = VecNormalize(DummyVecEnv([make]), gamma=0.9)
    reference.reset()
    for _ in range(12):
        reference.step([0])
    rewards = np.array([1.0, 30, 1e4])
    np.testing.assert_allclose(
        model.parts.learner.rewards.apply(rewards), reference.normalize_reward(rewards), rtol=1e-5
    )


@pytest.mark.parametrize(("normalize", "obs", "reward"), [(False, 0, 0), ("obs", 1, 0), ("reward", 0, 1)])
def test_either_half_of_normalisation(normalize, obs, reward):
    model = PPO("MlpPolicy", Counter, n_steps=8, normalize=normalize).learn(8)
    assert ("inputs.moments" in model.policy.state_dict(), model.parts.learner.rewards.factor != 1) == (obs, reward)


@ENGINES
def test_schedules_get_the_share_that_remains(engine):
    asked = []
    model = PPO("MlpPolicy", Counter, n_steps=8, engine=engine, learning_rate=lambda left: asked.append(left) or 0.0)
    before = model.policy.copy_of_weights()
    model.learn(32)
    assert list(dict.fromkeys(asked)) == [0.75, 0.5, 0.25, 0]
    np.testing.assert_equal(model.policy.copy_of_weights(), before)
    with pytest.raises(ConfigError, match=r"clip_range\(0\)=-1"):
        PPO("MlpPolicy", Counter, n_steps=8, engine=engine, clip_range=lambda left: left or -1).learn(8)


@pytest.mark.parametrize("engine", ["auto", "fused", "torch"])
def test_a_schedule_that_is_never_valid_is_not_blamed_on_the_engine(engine):
    with pytest.raises(ConfigError, match=r"^clip_range\([01]\)=-1"):
        PPO("MlpPolicy", Counter, n_steps=8, engine=engine, clip_range=lambda left: -1).learn(8)


@ENGINES
def test_any_bound_takes_the_place_of_n_steps(engine):
    model = PPO("MlpPolicy", lambda: Counter(5), n_envs=2, bound=Episodes(3), batch_size=8, n_epochs=2, engine=engine)
    assert (model.learn(1).num_timesteps, model.num_updates) == (30, 8)


@ENGINES
def test_update_on_your_own_rollouts_is_what_learn_does(engine):
    settings = {"n_envs": 2, "n_steps": 40, "n_epochs": 2, "normalize": True, "seed": 4, "engine": engine}
    model = PPO("MlpPolicy", "CartPole-v1", **settings)
    with Sampler("CartPole-v1", 2, seed=4) as sampler:
        for _ in range(3):
            rollout = sampler.collect(model.policy, Steps(40))
            assert model.update(rollout).gradient_steps == 4
        assert_same_weights(model, PPO("MlpPolicy", "CartPole-v1", **settings).learn(240))
        with pytest.raises(ConfigError, match="policy version 2, and the model is at 3"):
            model.update(rollout)
        with pytest.raises(ConfigError, match=r"only from its own actions|policy version"):
            model.update(sampler.collect(zeros, Steps(4)))
        rollout = sampler.collect(model.policy, Steps(4))
        rollout[1]["action"][2] = 7
        with pytest.raises(ConfigError, match="row 2 of trajectory 1, action holds 7"):
            model.update(rollout)


def test_a_fresh_model_refuses_the_rows_of_an_actor_that_followed_it():
    model = PPO("MlpPolicy", Counter)
    with Sampler(Counter) as sampler:
        sampler.collect(model.policy, Steps(4))
        with pytest.raises(ConfigError, match="only from its own actions"):
            model.update(sampler.collect(zeros, Steps(4)))


@ENGINES
def test_a_loss_that_is_not_finite_stops_before_its_step(engine):
    model = PPO("MlpPolicy", lambda: Script(([0, 1], [1e38], "both")), n_steps=8, engine=engine)
    before = model.policy.copy_of_weights()
    with pytest.raises(RollickError, match="NaN or infinite at update 1"):
        model.learn(8)
    np.testing.assert_equal(model.policy.copy_of_weights(), before)


@pytest.mark.parametrize(
    ("policy", "engine"), [("MlpPolicy", "fused"), ("MlpPolicy", "torch"), ("MlpLstmPolicy", "torch")]
)
def test_trpo_stays_in_its_region(policy, engine):
    options = {"lstm_hidden_size": 8} if "Lstm" in policy else {}
    model = TRPO(
        policy, "CartPole-v1", target_kl=0.003, n_critic_updates=2, policy_kwargs=options, engine=engine, seed=0
    )
    with Sampler("CartPole-v1", seed=0) as sampler:
        rollout = sampler.collect(model.policy, Steps(128))
    table = rollout.tables[0]

    def chances():
        batch = next(model.parts.source.epochs.batches(model.parts.source.with_targets(table, table.rows()), 128, None))
        return torch.distributions.Categorical(logits=model.policy(batch)[0].log_p[0].detach())

    before, metrics = chances(), model.update(rollout).metrics
    moved = torch.distributions.kl_divergence(chances(), before).mean().item()
    assert 0 < moved < 0.003
    assert moved == pytest.approx(metrics["train/kl_divergence_loss"], rel=0.01)


PICTURED = spaces.Dict(picture=spaces.Box(0, 255, (6, 6, 2), np.uint8), rest=NESTED)
VIEWS = {"action_before": View("action", -1), "reward_before": View("reward", "-2:-1")}
MEMORY = {"lstm_hidden_size": 4}
WIDEST = {"use_sde": True, "policy_kwargs": MEMORY | {"squash_output": True}}
OPTIONS = [
    (PPO, "MlpPolicy", NESTED, "obs", {"frame_stack": 3}),
    (PPO, "MlpLstmPolicy", NESTED, "info", {"frame_stack": 2, "max_seq_len": 5, "policy_kwargs": MEMORY}),
    (PPO, "MultiInputGruPolicy", PICTURED, "method", WIDEST | {"engine": "torch"}),
    (A2C, "CnnLstmPolicy", PICTURED, "obs", {"frame_stack": 2, "policy_kwargs": MEMORY}),
    (TRPO, "MlpLstmPolicy", NESTED, "method", {"use_sde": True, "sde_sample_freq": 3, "policy_kwargs": MEMORY}),
    (PPO, "MultiInputGruPolicy", PICTURED, "method", WIDEST),
    (TRPO, "MlpPolicy", NESTED, "info", {"use_sde": True, "sde_sample_freq": 3}),
]


class FirstRatio(Callback):
    """Before each update, the policy must give every row the probability and the value that it was acted on with."""

    def on_rollout_end(self, rollout):
        model, table = self.model, rollout.tables[0]
        data = model.parts.source.with_targets(table, table.rows())
        with torch.no_grad():
            for minibatch in model.parts.source.epochs.batches(data, 7, np.random.default_rng(0)):
                distribution, value = model.policy(minibatch)
                ratio = (distribution.log_prob(minibatch.actions) - minibatch.old_log_prob).exp()
                np.testing.assert_allclose(ratio, 1, atol=1e-5)
                np.testing.assert_allclose(value, minibatch.old_values, atol=1e-5)


# A worker process takes seconds to import torch, so that backend gets only the widest combinations.
@pytest.mark.parametrize(
    ("algorithm", "policy", "observation_space", "masks", "settings", "backend"),
    [
        (*row, backend)
        for i, row in enumerate(OPTIONS)
        for backend in BACKENDS
        if backend != "process" or i in (0, 2, 5, 6)
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_every_option_with_every_other_on_every_backend(algorithm, policy, observation_space, masks, settings, backend):
    def make():
        return Strict(observation_space, HYBRID, masks)

    settings = settings | {"n_envs": 3, "n_steps": 12, "views": VIEWS, "normalize": True, "seed": 0, "n_workers": 2}
    with algorithm(policy, make, backend=backend, **settings) as model:
        before = model.policy.copy_of_weights()
        model.learn(100, FirstRatio())
    assert model.engine == settings.get("engine", "torch" if algorithm is TRPO and "Lstm" in policy else "fused")
    after = model.policy.copy_of_weights()
    assert all(
        np.isfinite(after[name]).all() and (after[name] != before[name]).any() for name in after if after[name].size
    )
    assert_same_weights(model, algorithm(policy, make, backend="inline", **settings).learn(100, FirstRatio()))


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_dropout_and_batch_norm_give_the_same_weights_on_every_backend(algorithm):
    def trained(backend, n_workers):
        options = {"features_extractor_class": Regularised, "net_arch": [8]}
        settings = {"n_envs": 3, "n_steps": 12, "policy_kwargs": options, "engine": "fused", "seed": 0}
        with algorithm("MlpPolicy", "Pendulum-v1", backend=backend, n_workers=n_workers, **settings) as model:
            return model.learn(100)

    first = trained("inline", 1)
    assert first.policy.encoder.extractor[1].running_mean.all()
    assert_same_weights(first, trained("thread", 3))
    assert_same_weights(first, trained("process", 2))


@pytest.mark.parametrize(
    ("algorithm", "settings", "steps"),
    [
        (PPO, {"n_steps": 32, "batch_size": 256, "learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.8}, 30_000),
        (A2C, {}, 30_000),
        (TRPO, {"n_steps": 64, "n_critic_updates": 5}, 20_000),
    ],
)
def test_cartpole_is_learnt(algorithm, settings, steps):
    model = algorithm("MlpPolicy", "CartPole-v1", n_envs=8, seed=0, **settings).learn(steps)
    assert rollick.evaluate(model, "CartPole-v1", 8, seed=1, n_envs=8).mean > 100  # a random policy gets 22
