"""`inspect` against torch's own distributions, hand-set weights, and `predict`."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rollick
from rollick import DQN, PPO, SAC, TD3, ConfigError

SMALL = {"seed": 0, "policy_kwargs": {"net_arch": []}}


def set_layer(layer, weight, bias):
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(weight))
        layer.bias.copy_(torch.tensor(bias))


def test_probabilities_and_value_by_hand():
    model = PPO("MlpPolicy", "MountainCar-v0", **SMALL)
    set_layer(model.policy.actor[0], [[0.0, 0]] * 3, [0, math.log(2), math.log(5)])
    set_layer(model.policy.critic[0], [[2.0, 100]], [1.0])
    obs = np.float32([-0.5, 0.02])
    found = model.inspect(obs, action=1)
    assert found.probs == pytest.approx([1 / 8, 2 / 8, 5 / 8])
    assert (found.value, found.log_prob) == pytest.approx((2, math.log(2 / 8)))
    assert (sorted(found), found.q_values, found["value"]) == (["log_prob", "probs", "value"], None, found.value)

    masked = model.inspect(np.stack([obs, obs]), action_masks=[[1, 1, 0], [0, 1, 1]], action=[2, 2])
    assert masked.probs == pytest.approx(np.array([[1 / 3, 2 / 3, 0], [0, 2 / 7, 5 / 7]]))
    assert masked.log_prob == pytest.approx([-math.inf, math.log(5 / 7)])


def test_observations_are_normalised():
    model = PPO("MlpPolicy", "MountainCar-v0", normalize="obs", **SMALL)
    set_layer(model.policy.critic[0], [[1.0, 0]], [0.0])
    model.policy.inputs.moments.copy_(torch.tensor([[10.0, 10], [-1, 0], [0.25, 1]]))  # counts, means, variances
    assert model.inspect(np.float32([0, 0])).value == pytest.approx(2)


def test_q_values_by_hand():
    model = DQN("MlpPolicy", "MountainCar-v0", **SMALL)
    set_layer(model.policy.q_net.layers[0], [[1.0, 0]] * 3, [1.0, 2, 3])
    found = model.inspect(np.float32([-1, 0]), deterministic=True, action_masks=[1, 1, 0])
    assert (found.q_values.tolist(), found.value, found.action) == ([0, 1, -math.inf], 1, 1)
    assert sorted(found) == ["q_values", "value"]


def test_a_gaussian_is_torchs():
    model = PPO("MlpPolicy", "Pendulum-v1", seed=0, policy_kwargs={"log_std_init": -1})
    found = model.inspect(np.float32([1, 0, 3]), action=[0.7])
    assert found.std == pytest.approx([math.exp(-1)])
    assert found.mean == pytest.approx(model.predict(np.float32([1, 0, 3]), deterministic=True)[0], abs=1e-6)
    assert found.log_prob == pytest.approx(
        Normal(float(found.mean[0]), math.exp(-1)).log_prob(torch.tensor(0.7)).item()
    )


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_squashed_gaussian_is_torchs(use_sde):
    model = SAC("MlpPolicy", "Pendulum-v1", seed=0, use_sde=use_sde, policy_kwargs={"net_arch": [8]})
    obs = np.float32([1, 0, 3])
    found = model.inspect(obs, action=[1.0])  # the limits are -2 and 2
    theirs = TransformedDistribution(Normal(float(found.mean[0]), float(found.std[0])), TanhTransform())
    assert found.log_prob == pytest.approx(theirs.log_prob(torch.tensor(0.5)).item(), rel=1e-4)
    assert 2 * np.tanh(found.mean) == pytest.approx(model.predict(obs, deterministic=True)[0], abs=1e-6)


def test_critics_value_the_action_within_its_limits():
    model = TD3("MlpPolicy", "Pendulum-v1", **SMALL)
    for bias, tower in enumerate(model.policy.critic.towers):
        set_layer(tower[0], [[1.0, 0, 0, 10]], [float(bias)])
    found = model.inspect(np.float32([[0.5, 0, 0]]), action=[[-1.0]])
    assert (found.q_values.tolist(), list(found)) == ([[-4.5, -3.5]], ["q_values"])


def test_memory_goes_on_as_in_collection():
    model = PPO("MlpLstmPolicy", "CartPole-v1", seed=0, policy_kwargs={"lstm_hidden_size": 8})
    with rollick.Sampler("CartPole-v1", backend="inline", seed=0) as sampler:
        [rows] = sampler.collect(model.policy, rollick.Steps(40))
    state = None
    for step in range(len(rows)):
        found = model.inspect(rows["obs"][step], state, rows["t"][step] == 0, action=rows["action"][step])
        assert (found.value, found.log_prob) == pytest.approx((rows["value"][step], rows["log_prob"][step]), abs=1e-5)
        state = found.state


def test_it_shows_the_next_prediction_and_changes_none():
    inspected, left_alone = (PPO("MlpPolicy", "Pendulum-v1", seed=0) for _ in range(2))
    obs = gym.make("Pendulum-v1").reset(seed=0)[0]
    for _ in range(3):
        shown = inspected.inspect(obs).action
        assert shown == inspected.predict(obs)[0] == left_alone.predict(obs)[0]


@pytest.mark.parametrize("action", [3, [0, 1], "left"])
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(ConfigError, match="action"):
        PPO("MlpPolicy", "MountainCar-v0").inspect(np.zeros(2, np.float32), action=action)
