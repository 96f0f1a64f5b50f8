"""What is particular to TQC, CrossQ, QR-DQN and DroQ."""

import math

import numpy as np
import pytest
import torch
from replay_toys import Script, Wander, wander_with_reals
from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.common.utils import quantile_huber_loss
from torch import nn
from toys import assert_same_weights

import rollick
from rollick import DQN, QRDQN, SAC, TQC, ConfigError, CrossQ
from rollick.learning.losses import quantile_huber
from rollick.networks.renorm import BatchRenorm, batch_statistics

DROQ = {"layer_norm": True, "dropout_rate": 0.2}


def make(kind, networks=(), env=None, **settings):
    small = {"learning_starts": 12, "batch_size": 8, "buffer_size": 90, "seed": 0, "backend": "inline"}
    env = env or (Wander if issubclass(kind, DQN) else wander_with_reals)
    return kind("MlpPolicy", env, policy_kwargs={"net_arch": [16], **dict(networks)}, **small | settings)


def test_the_quantile_loss_by_hand():
    quantiles = torch.tensor([[[0.0, 3.0]]], requires_grad=True)  # their levels are 1/4 and 3/4
    losses = quantile_huber(quantiles, torch.tensor([[0.5, 5.0]]))
    expected = [(0.25 * 0.125 + 0.25 * 4.5) / 2, (0.25 * 2 + 0.75 * 1.5) / 2]
    torch.testing.assert_close(losses, torch.tensor([[expected]]))
    losses.sum().backward()
    torch.testing.assert_close(quantiles.grad, torch.tensor([[[-(0.25 * 0.5 + 0.25) / 2, (0.25 - 0.75) / 2]]]))


@pytest.mark.parametrize("scale", [0.1, 1, 300])
def test_the_quantile_loss_and_its_gradient_are_sb3_contribs(scale):
    generator = torch.Generator().manual_seed(0)
    quantiles = (scale * torch.randn(6, 3, 7, generator=generator)).requires_grad_()
    targets = scale * torch.randn(6, 11, generator=generator)
    ours = quantile_huber(quantiles, targets).mean()
    theirs = quantile_huber_loss(quantiles, targets[:, None], sum_over_quantiles=False)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, quantiles), torch.autograd.grad(theirs, quantiles))


def test_qrdqn_learns_the_quantiles_of_a_return():
    class Lottery(Script):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.rewards = [self.np_random.uniform(0, 40)]
            return result

    settings = {"learning_rate": rollick.LinearSchedule(0.1, 0), "train_freq": 50, "gradient_steps": 25}
    settings |= {"buffer_size": 3000, "batch_size": 64, "exploration_final_eps": 1}
    model = make(QRDQN, {"n_quantiles": 4}, lambda: Lottery([0], ["terminated"]), **settings).learn(3000)
    quantiles = model.policy.q_net([torch.zeros(1, 1)], None, None)[0]
    np.testing.assert_allclose(quantiles.detach(), [[5, 15, 25, 35]] * 3, atol=2)
    np.testing.assert_allclose(model.inspect(np.zeros(1, "f4")).q_values, [20] * 3, atol=1.5)


def test_qrdqns_target_is_the_best_legal_option():
    def env():
        return Script([0], masks=[[1, 0, 0], [1, 0, 1]])

    model = make(QRDQN, {"n_quantiles": 1}, env, learning_rate=0, gamma=1).learn(4)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    model.policy.q_net_target.net.layers[-1].bias.data[:] = torch.tensor([1.0, 9, 3])
    assert model.learn(16).logger.name_to_value["train/loss"] == pytest.approx(0.5 * (3 - 0.5))


def test_batch_renormalisation_is_sb3_contribs_through_its_warmup_and_at_its_limits():
    generator = torch.Generator().manual_seed(0)
    ours = BatchRenorm(3, momentum=0.1, eps=1e-3, warmup_steps=1)
    theirs = BatchRenorm1d(3, momentum=0.1, eps=1e-3, warmup_steps=1).double()
    for _ in range(4):
        x = torch.randn(9, 3, generator=generator) * torch.tensor([0.01, 1, 30]) + torch.tensor([-9, 0.3, 200])
        x.requires_grad_()
        direction = torch.randn(9, 3, generator=generator)
        with batch_statistics(ours):
            results = ours(x), theirs.train()(x.double()).float()
        gradients = [torch.autograd.grad((result * direction).sum(), x) for result in results]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(ours(x), theirs.eval()(x.double()).float(), atol=1e-5, rtol=1e-5)


def test_a_constant_feature_has_a_finite_gradient():
    layer = BatchRenorm(1, momentum=0.1, eps=1e-3, warmup_steps=0)
    x = torch.ones(4, 1, requires_grad=True)
    with batch_statistics(layer):
        for _ in range(2):
            assert torch.autograd.grad(layer(x)[0], x)[0].isfinite().all()


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_policy_delay_spaces_the_steps_of_the_actor_network_and_the_entropys_weight(engine):
    model = make(SAC, DROQ, policy_delay=3, gradient_steps=4, engine=engine).learn(14)
    optimisers = model.parts.state_dict()["optimisers"]
    steps = {group: {int(state["step"]) for state in states.values()} for group, states in optimisers.items()}
    assert steps == {"critic": {8}, "actor": {2}, "ent_coef": {2}}


def test_droqs_dropout_is_in_the_targets_too_and_only_in_training():
    policy = make(TQC, DROQ).policy
    assert [type(layer) for layer in policy.critic.towers[1]] == [
        nn.Linear,
        nn.Dropout,
        nn.LayerNorm,
        nn.ReLU,
        nn.Linear,
    ]
    assert [type(layer) for layer in policy.actor.layers] == [nn.Linear, nn.ReLU, nn.Linear]
    encoded = [torch.ones(50, field.width) for field in policy.inputs.features.fields]
    with torch.random.fork_rng():
        for is_training in (True, False):
            policy.train(is_training)
            for critics in (policy.critic, policy.critic_target):
                quantiles = critics(encoded, torch.zeros(50, 2))
                assert torch.allclose(quantiles, quantiles[0], atol=1e-6) != is_training


def test_the_fused_engine_drops_units_of_the_targets():
    """The critics are all zero and stay so. The target's one unit gives 1, or with dropout 0 or 2."""

    class OfOneState(Script):
        action_space = wander_with_reals().action_space

    def loss(dropout_rate):
        settings = {"learning_rate": 0, "tau": 0, "gamma": 1, "ent_coef": 0.0, "batch_size": 2000, "engine": "fused"}
        networks = {"dropout_rate": dropout_rate, "n_critics": 1, "net_arch": [1]}
        model = make(SAC, networks, lambda: OfOneState([0]), **settings)
        for parameter in model.policy.parameters():
            parameter.data.zero_()
        tower = model.policy.critic_target.net.towers[0]
        tower[0].bias.data.fill_(1)
        tower[-1].weight.data.fill_(1)
        return model.learn(13).logger.name_to_value["train/critic_loss"]

    assert loss(0) == pytest.approx(0.5)
    assert loss(0.5) == pytest.approx(0.5 * (0 + 2**2) / 2, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "networks", "own"),
    [
        (TQC, DROQ, {"policy_delay": 2}),
        (CrossQ, {"renorm_warmup_steps": 9}, {"critic_only_keys": ["x"]}),
        (QRDQN, {"n_quantiles": 5}, {"noisy": True, "target_update_interval": 20}),
    ],
)
def test_a_run_is_the_same_when_resumed_on_another_backend(kind, networks, own):
    settings = {"n_envs": 2, "train_freq": 3, "n_steps": 2, "prioritized_replay": True, "normalize": True}
    settings |= own | {"engine": "fused", "frame_stack": 2}
    whole = make(kind, networks, **settings).learn(120)

    class Stop(rollick.Callback):
        def on_update(self, update):
            return self.model.num_timesteps != 54

    assert make(kind, networks, **settings).learn(120, Stop(), checkpoint_dir="run").num_timesteps == 54
    with make(kind, networks, backend="thread", n_workers=2, **settings) as resumed:
        assert_same_weights(whole, resumed.learn(120, Stop(), checkpoint_dir="run"))
    resumed.save("agent")
    assert_same_weights(whole, rollick.load("agent"))


@pytest.mark.parametrize(
    ("kind", "networks", "settings", "message"),
    [
        (TQC, {"n_quantiles": 2}, {}, "leaves none of n_quantiles=2"),
        (TQC, {}, {"top_quantiles_to_drop_per_net": -1}, "0 or more"),
        (SAC, {"n_quantiles": 5}, {}, "no setting 'n_quantiles'"),
        (SAC, {"dropout_rate": 1}, {}, "below 1"),
        (SAC, {"layer_norm": True, "net_arch": []}, {}, "only with hidden layers"),
        (SAC, {}, {"policy_delay": 0}, "policy_delay=0"),
        (CrossQ, {}, {"tau": 0.005}, "CrossQ has none"),
        (CrossQ, {}, {"target_update_interval": 2}, "no setting 'target_update_interval'"),
        (CrossQ, {}, {"batch_size": 1}, "2 or more"),
        (CrossQ, {"batch_norm": False, "batch_norm_eps": 0.1}, {}, "only with batch_norm=True"),
        (CrossQ, {"renorm_warmup_steps": 2**24}, {}, "at most 16,777,215"),
        (QRDQN, {}, {"n_atoms": 51}, "no setting 'n_atoms'"),
        (QRDQN, {}, {"max_grad_norm": -math.inf}, "max_grad_norm"),
        (DQN, {"layer_norm": True, "net_arch": []}, {}, "only with hidden layers"),
    ],
)
def test_bad_settings(kind, networks, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(kind, networks, **settings)
