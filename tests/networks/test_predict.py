"""`policy.predict`, on a model's policy and on copies of it."""

import copy
import pickle

import numpy as np
import pytest
import torch

import rollick
from rollick import A2C, DQN, TD3

OBSERVATIONS = np.random.default_rng(0).normal(size=(60, 4))


def test_a_policy_and_its_copies_predict_as_the_model_does():
    def make():
        return A2C("MlpGruPolicy", "CartPole-v1", normalize=True, seed=0).learn(10)

    expected = make().predict(OBSERVATIONS, episode_start=True)
    policy = make().policy
    for each in (policy, copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        np.testing.assert_equal(each.predict(OBSERVATIONS, episode_start=True), expected)
    with pytest.warns(UserWarning, match="without the state") as caught:
        policy.predict(OBSERVATIONS)
    assert caught[0].filename == __file__


def test_a_copy_acts_with_its_own_weights_and_a_model_with_the_policy_that_it_is_assigned():
    model = A2C("MlpPolicy", "CartPole-v1", seed=0)
    other = copy.deepcopy(model.policy)
    with torch.no_grad():
        model.policy.actor[-1].bias[0] = 50
        other.actor[-1].bias[1] = 50
    assert other.predict(OBSERVATIONS)[0].all()
    assert not model.policy.predict(OBSERVATIONS)[0].any()
    model.policy = other
    assert model.predict(OBSERVATIONS)[0].all()


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [(DQN, "CartPole-v1", {}), (TD3, "Pendulum-v1", {"noise_type": "normal", "noise_std": 1})],
)
def test_a_policy_without_a_distribution_never_explores(kind, env, settings):
    model = kind("MlpPolicy", env, buffer_size=9, engine="torch", seed=0, **settings)
    observations = OBSERVATIONS[:, : model.observation_space.shape[0]]
    greedy, _ = model.predict(observations, deterministic=True)
    np.testing.assert_array_equal(model.policy.predict(observations)[0], greedy)
    assert (model.predict(observations)[0] != greedy).any()


def test_a_loaded_agent_gives_a_player_that_never_explores():
    DQN("MlpPolicy", "CartPole-v1", buffer_size=9, seed=0).save("agent")
    model = rollick.load("agent", force_reset=True)
    with rollick.Sampler("CartPole-v1", backend="inline", seed=0) as sampler:
        rows = sampler.collect(model.as_actor(deterministic=True), rollick.Steps(40))[0]
    np.testing.assert_array_equal(rows["action"], model.policy.predict(rows["obs"])[0])
