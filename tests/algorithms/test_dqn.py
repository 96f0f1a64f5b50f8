import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from replay_toys import Frames, Script, Wander
from toys import Counter, zeros

import rollick
from rollick import DQN, CheckpointError, ConfigError, Rainbow, Sampler, Steps
from rollick.learning.losses import projected_distribution as project
from rollick.networks.q_policy import NoisyLinear

engines = pytest.mark.parametrize("engine", ["fused", "torch"])
ALL, GAPPED, NONE = [1, 1, 1], [1, 0, 1], [0, 0, 0]


def constant(env, online, target=None, **settings):
    """A model whose networks give these outputs everywhere, and that learns from its first row."""
    settings = {"gamma": 0.9, "learning_starts": 0, "batch_size": 1, "seed": 0} | settings
    model = DQN("MlpPolicy", env, policy_kwargs={"net_arch": []}, **settings)
    for net, outputs in ((model.policy.q_net, online), (model.policy.q_net_target.net, target or online)):
        net.layers[0].weight.data.zero_()
        net.layers[0].bias.data.copy_(torch.tensor(outputs))
    return model


def first_update(model, steps=1):
    with Sampler(model.parts.environments.env, backend="inline") as sampler:
        return model.update(sampler.collect(zeros, Steps(steps)))


def first_target(model, value):
    """Read off Huber's loss, for a target that is more than 1 above the `value` of action 0."""
    return value + first_update(model).metrics["train/loss"] + 0.5


@engines
@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize(
    ("rewards", "end", "next_mask", "target"),
    [
        ([0, 0], ["terminated"], GAPPED, 2.7),
        ([0], ["truncated"], GAPPED, 2.7),
        ([0], ["truncated"], NONE, 90),
        ([7], ["terminated"], NONE, 7),
        ([7], ["terminated", "truncated"], ALL, 7),
    ],
)
def test_targets_obey_the_next_mask(engine, double_q, rewards, end, next_mask, target):
    model = constant(lambda: Script(rewards, end, [ALL, next_mask]), [1, 100, 3], engine=engine, double_q=double_q)
    assert first_target(model, 1) == pytest.approx(target)


@engines
@pytest.mark.parametrize(("double_q", "target"), [(False, 45), (True, 9)])
def test_double_q_picks_with_the_online_network(engine, double_q, target):
    settings = {"engine": engine, "double_q": double_q}
    model = constant(lambda: Script([0], masks=[ALL, GAPPED]), [1, 100, 3], [50, 200, 10], **settings)
    assert first_target(model, 1) == pytest.approx(target)


@engines
@pytest.mark.parametrize(
    ("end", "next_mask", "target"), [("truncated", GAPPED, 2.7), ("truncated", NONE, 3.6), ("terminated", NONE, 0)]
)
def test_the_dueling_mean_is_over_legal_actions(engine, end, next_mask, target):
    # With V = 2 and advantages 1, 5, 3, the legal values are 1 and 3. Over all actions they are 0, 4 and 2.
    model = constant(lambda: Script([5], [end], [GAPPED, next_mask]), [1, 5, 3, 2], engine=engine, dueling=True)
    values = model.policy.q_net([torch.zeros(1, 1)], torch.tensor([GAPPED], dtype=torch.bool), None)
    assert values[0, ::2, 0].tolist() == [1, 3]
    assert model.predict([0], deterministic=True, action_masks=GAPPED)[0] == 2
    assert first_target(model, 1) == pytest.approx(5 + target)


@given(st.integers(0, 2**32), st.integers(2, 9), st.sampled_from([0, 0.5, 0.9, 1]))
def test_the_projection_is_the_triangular_kernel(seed, n_atoms, discount):
    """Equation 7 of Bellemare et al. (2017)."""
    rng, support = np.random.default_rng(seed), np.linspace(-2, 6, n_atoms)
    probabilities, reward = rng.dirichlet(np.ones(n_atoms), 6), np.append(rng.normal(0, 4, 3), [0, 2, 6])
    moved = (reward[:, None] + discount * support).clip(-2, 6)
    shares = (1 - abs(moved[:, :, None] - support) / (support[1] - support[0])).clip(0, 1)
    got = project(*map(torch.tensor, (probabilities, reward, np.full(6, discount), support)))
    np.testing.assert_allclose(got, np.einsum("bj,bji->bi", probabilities, shares), atol=1e-12)


@engines
def test_the_distributional_loss_by_hand(engine):
    # Atoms 0, 1, 2. The best legal next action is sure of 1, which moves to 0.35 + 0.9: shares of 0.75 and 0.25.
    online, target = [0, math.log(2), 0, *[0] * 6], [99, 0, 0, 0, 0, 99, 0, 99, 0]
    settings = {"n_atoms": 3, "v_min": 0, "v_max": 2, "engine": engine}
    model = constant(lambda: Script([0.35], masks=[ALL, GAPPED]), online, target, **settings)
    assert first_update(model).metrics["train/loss"] == pytest.approx(0.75 * math.log(0.75 / 0.5), rel=1e-5)


@engines
def test_targets_outside_the_support_bring_a_warning(engine):
    model = constant(lambda: Script([50]), [0] * 9, n_atoms=3, engine=engine)
    with pytest.warns(UserWarning, match="clipped to the distribution's range, -10 to 10. Widen"):
        first_update(model)


def test_another_support_cannot_be_loaded():
    Rainbow("MlpPolicy", Counter, v_min=0.1, v_max=3.3).save("agent")
    assert rollick.load("agent").policy.support[-1] == pytest.approx(3.3)
    with pytest.raises(CheckpointError, match=r"learnt for v_min=0\.1 and v_max=3\.3"):
        rollick.load("agent", v_max=9)


def test_a_noisy_layer_equals_noise_on_its_weights():
    layer, x = NoisyLinear(2, 3, 0.5).requires_grad_(False), torch.tensor([[0.3, -2.0]])
    before, after = torch.tensor([2.0, -3.0]), torch.tensor([1.0, -0.5, 0.0])
    noise = layer.noise(x, torch.tensor([[4, -9, 1, -0.25, 0]]))
    torch.testing.assert_close(noise, 0.5 / 2**0.5 * (x @ torch.outer(before, after) + after))


@pytest.mark.parametrize("network", ["q_net", "q_net_target.net"])
@engines
def test_each_update_has_fresh_noise_in_both_networks(engine, network):
    model = constant(lambda: Script([0]), [1, 2, 3], noisy=True, learning_rate=0, engine=engine)
    assert len({first_update(model).metrics["train/loss"] for _ in range(3)}) == 3
    quiet = model.policy.get_submodule(network).layers[0]
    quiet.weight_std.data.zero_(), quiet.bias_std.data.zero_()
    assert len({first_update(model).metrics["train/loss"] for _ in range(3)}) == 3


@engines
def test_noise_explores_unless_deterministic(engine):
    no_epsilon = {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = constant(lambda: Script([0]), [0, 0.1, 0], noisy=True, learning_rate=0, engine=engine, **no_epsilon)
    model.learn(4)
    assert set(model.predict(np.zeros((200, 1)))[0]) == {0, 1, 2}
    assert {int(model.predict([0], action_masks=GAPPED)[0]) for _ in range(40)} == {0, 2}
    assert set(model.predict(np.zeros((200, 1)), deterministic=True)[0]) == {1}


@engines
def test_epsilon_is_spread_over_the_legal_actions(engine):
    model = constant(lambda: Script([0], masks=[ALL, ALL]), [1, 100, 3], engine=engine)
    model.exploration_rate, obs, masks = 0.4, np.zeros((4000, 1)), np.tile(GAPPED, (4000, 1))
    counts = np.bincount(model.predict(obs, action_masks=masks)[0])
    np.testing.assert_allclose(counts, [800, 0, 3200], rtol=0.1)
    assert set(model.predict(obs, action_masks=masks, deterministic=True)[0]) == {2}
    assert {int(model.predict([0], action_masks=GAPPED)[0]) for _ in range(40)} == {0, 2}
    with pytest.raises(ConfigError, match="exploration_rate=2"):
        model.exploration_rate = 2


class Rates(rollick.Callback):
    def on_training_start(self):
        self.seen = []

    def on_rollout_start(self):
        self.seen.append(self.model.exploration_rate)


def test_epsilon_falls_after_the_warm_up():
    settings = {"exploration_fraction": 0.5, "exploration_initial_eps": 0.6, "exploration_final_eps": 0.1}
    DQN("MlpPolicy", Counter, train_freq=10, learning_starts=20, **settings).learn(100, rates := Rates())
    assert rates.seen == pytest.approx([1, 1, 0.4, 0.3, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1])


@engines
@pytest.mark.parametrize(("n_envs", "interval", "moves"), [(1, 10, 6), (3, 10, 6), (3, 1, 20), (1, 61, 0)])
def test_the_target_interval_counts_environment_steps_across_calls(engine, n_envs, interval, moves):
    settings = {"n_envs": n_envs, "backend": "inline", "train_freq": 2, "target_update_interval": interval}
    model = constant(lambda: Script([0]), [0] * 3, [1] * 3, engine=engine, tau=0.1, learning_rate=0, **settings)
    for _ in range(5):
        model.learn(6)
    model.save("agent")
    model = DQN.load("agent", env=model.parts.environments.env)
    for _ in range(5):
        model.learn(6)
    assert model.policy.q_net_target.net.layers[0].bias[0].item() == pytest.approx(0.9**moves, rel=1e-5)


PARTS = {"double_q": True, "dueling": True, "prioritized_replay": True, "n_steps": 3, "noisy": True, "n_atoms": 51}


@pytest.mark.parametrize("part", PARTS)
@engines
def test_each_part_of_rainbow_stands_alone_and_keeps_to_the_mask(engine, part):
    def weights(kind, **settings):
        model = kind("MlpPolicy", Wander, seed=0, learning_starts=40, learning_rate=0.01, engine=engine, **settings)
        return model.learn(80).policy.q_net.layers[0].weight

    assert getattr(Rainbow(), part) == PARTS[part]
    assert not torch.equal(weights(DQN, **{part: PARTS[part]}), weights(DQN))
    assert not torch.equal(weights(Rainbow, **{part: getattr(DQN(), part)}), weights(Rainbow))


def test_rainbow_explores_by_epsilon_only_without_noise():
    assert (Rainbow().exploration_final_eps, Rainbow(noisy=False).exploration_final_eps) == (0, 0.05)


@engines
def test_rainbow_learns_from_stacked_images(engine):
    settings = {"frame_stack": 4, "learning_starts": 8, "batch_size": 4, "buffer_size": 99, "engine": engine}
    model = Rainbow("CnnPolicy", lambda: Frames(36, 9), **settings)
    first = next(model.policy.q_net.parameters())
    before = first.clone()
    assert (model.learn(16).num_updates, first.shape[1], model.policy.support[-1]) == (2, 4, 10)
    assert not torch.equal(first, before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noisy_std": 0.1}, "only with noisy=True"),
        ({"v_min": 0}, "only with n_atoms above 1"),
        ({"n_atoms": 5, "v_min": 3, "v_max": 3}, "finite v_min below v_max"),
        ({"n_atoms": 5, "gamma": 1}, "finite v_min below v_max"),
        ({"exploration_final_eps": 1.5}, "exploration_final_eps"),
        ({"action_noise": rollick.NormalActionNoise(0, 1)}, "no setting 'action_noise'"),
        ({"policy_kwargs": {"net_arch": {"pi": [8], "qf": [8]}}}, "net_arch"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        DQN("MlpPolicy", Counter, **settings)
