"""The torch updates are held to SB3's, and the fused ones to the torch ones."""

import inspect

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from replay_toys import Wander, wander_with_reals
from stable_baselines3.common.logger import Logger

import rollick
from rollick import Sampler, Steps, View
from rollick.kernels.noise import mix
from rollick.networks.batches import ROWS, Rows, StepNoise


def shake(policy):
    """So that no target network equals its online one."""
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.empty(parameter.shape).normal_(generator=generator)


EXTRAS = {"n_steps": 3, "prioritized_replay": True, "normalize": True, "frame_stack": 2}
EXTRAS |= {"views": {"last": View("action", -1), "paid": View("reward", "-2:-1")}}
UNEVEN = {"net_arch": {"pi": [9], "qf": [17, 5, 6]}, "n_critics": 3, "activation_fn": torch.nn.Tanh}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", {}),
        ("DQN", {"double_q": True, "max_grad_norm": 0.05}),
        ("DQN", {"dueling": True, "batch_size": 1, "policy_kwargs": {"net_arch": []}}),
        (
            "DQN",
            {"double_q": True, "dueling": True, "batch_size": 301, "target_update_interval": 1, "tau": 0.3} | EXTRAS,
        ),
        ("DQN", {"policy_kwargs": {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-3}}}),
        ("DQN", {"policy_kwargs": {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}}}),
        ("DQN", {"policy_kwargs": {"optimizer_class": torch.optim.RAdam}}),
        ("DQN", {"n_atoms": 11, "v_min": -4, "v_max": 5}),
        ("Rainbow", {"noisy": False, "batch_size": 301} | EXTRAS),
        ("SAC", {}),
        ("SAC", {"ent_coef": 0.3, "batch_size": 1, "target_update_interval": 2, "policy_kwargs": {"net_arch": []}}),
        ("SAC", {"ent_coef": "auto_0.2", "target_entropy": 0.5, "batch_size": 301, "policy_kwargs": UNEVEN} | EXTRAS),
        ("TD3", {"target_policy_noise": 0.7}),
        ("TD3", {"policy_delay": 3, "batch_size": 301, "tau": 0.3, "policy_kwargs": UNEVEN} | EXTRAS),
        ("DDPG", {}),
        ("DDPG", {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.5} | EXTRAS),
        ("SAC", {"policy_delay": 2, "policy_kwargs": UNEVEN | {"layer_norm": True}}),
        ("TQC", {"policy_delay": 2, "batch_size": 301, "policy_kwargs": UNEVEN | {"n_quantiles": 7}} | EXTRAS),
        (
            "QRDQN",
            {"double_q": True, "dueling": True, "policy_kwargs": {"n_quantiles": 9, "layer_norm": True}} | EXTRAS,
        ),
    ],
)
def test_fused_updates_are_those_of_autograd(name, settings):
    assert_engines_agree(name, settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Rainbow", {}),
        ("SAC", {"use_sde": True}),
        ("SAC", {"use_sde": True, "policy_kwargs": UNEVEN | {"use_expln": True, "log_std_init": 0.0}} | EXTRAS),
    ],
)
def test_fused_updates_with_noisy_weights_are_those_of_autograd(name, settings, monkeypatch):
    """Each engine has its own generator behind `torch.randn`, so both are given the same numbers in its place."""

    def randn(*shape, **_):
        return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))

    monkeypatch.setattr(torch, "randn_like", lambda like: randn(*like.shape))
    monkeypatch.setattr(torch, "randn", randn)
    assert_engines_agree(name, settings)


def assert_engines_agree(name, settings):
    env = Wander if name in ("DQN", "Rainbow", "QRDQN") else wander_with_reals
    settings = {"batch_size": 19, "policy_kwargs": {"net_arch": [24, 13]}} | settings
    fused, reference = models = [
        getattr(rollick, name)(
            "MlpPolicy", env, engine=engine, seed=1, learning_starts=0, gradient_steps=3, buffer_size=100, **settings
        )
        for engine in ("fused", "torch")
    ]
    for model in models:
        shake(model.policy)
    with Sampler(env, 2, backend="inline", seed=0) as sampler:
        for progress in (0.9, 0.5, 0.1):
            rollout = sampler.collect(fused.policy, Steps(25))
            got, expected = (model.update(rollout, progress) for model in models)
            assert got.gradient_steps == expected.gradient_steps == 3
            assert got.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-6)

    # An optimiser hides a gradient's scale from the weights, but not from its moments.
    got, expected = fused.parts.state_dict(), reference.parts.state_dict()
    assert got["optimisers"].keys() == expected["optimisers"].keys()
    for optimiser, parameters in expected["optimisers"].items():
        assert got["optimisers"][optimiser].keys() == parameters.keys()
        for parameter, moments in parameters.items():
            for key, value in moments.items():
                own = got["optimisers"][optimiser][parameter][key]
                np.testing.assert_allclose(own, value, atol=1e-4 * abs(value).max(), err_msg=f"{parameter} {key}")
    for key, value in expected["weights"].items():
        np.testing.assert_allclose(got["weights"][key], value, atol=1e-5, err_msg=key)
    np.testing.assert_allclose(fused.replay_buffer.ring.tree, reference.replay_buffer.ring.tree, rtol=1e-3)


def paired(ours, theirs):
    """Each network's parameters, here and in SB3."""
    if isinstance(theirs, sb3.DQN):
        names = ["q_net", "q_net_target"]
    else:
        names = ["critic", "critic_target"] + ["actor", "actor_target"] * isinstance(theirs, sb3.TD3)
    pairs = []
    for name in names:
        pairs += zip(getattr(ours.policy, name).parameters(), getattr(theirs.policy, name).parameters(), strict=True)
    if isinstance(theirs, sb3.SAC):
        actor, (*hidden, weight, bias) = theirs.actor, ours.policy.actor.parameters()
        pairs += zip(hidden, actor.latent_pi.parameters(), strict=True)
        if theirs.use_sde:
            pairs += zip((weight, bias, ours.policy.sde.log_std), (*actor.mu.parameters(), actor.log_std), strict=True)
        else:
            pairs += zip(weight.data.chunk(2), (actor.mu.weight, actor.log_std.weight), strict=True)
            pairs += zip(bias.data.chunk(2), (actor.mu.bias, actor.log_std.bias), strict=True)
        if theirs.log_ent_coef is not None:
            pairs.append((ours.policy.log_ent_coef, theirs.log_ent_coef))
    return pairs


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", {}),
        ("DQN", {"n_steps": 3, "max_grad_norm": 0.1, "gamma": 0.8}),
        ("SAC", {}),
        ("SAC", {"ent_coef": 0.2, "n_steps": 2, "tau": 0.2}),
        ("SAC", {"use_sde": True, "ent_coef": "auto_0.1"}),
        ("TD3", {"tau": 0.2, "target_policy_noise": 0.6}),
        ("DDPG", {"n_steps": 3}),
    ],
)
def test_torch_updates_are_those_of_sb3(name, settings, monkeypatch):
    """SB3 gets the same weights, steps, row numbers and noise. Its own buffer builds its minibatches."""

    def env():
        return gymnasium.make("CartPole-v1" if name == "DQN" else "Pendulum-v1", max_episode_steps=15)

    settings = settings | {"batch_size": 32, "buffer_size": 500, "learning_starts": 0, "learning_rate": 1e-3}
    ours = getattr(rollick, name)(
        "MlpPolicy", env, engine="torch", seed=0, policy_kwargs={"net_arch": [16, 16]}, **settings
    )
    with torch.random.fork_rng():
        theirs = getattr(sb3, name)("MlpPolicy", env(), device="cpu", policy_kwargs={"net_arch": [16, 16]}, **settings)
    theirs.set_logger(Logger(None, []))
    shake(ours.policy)
    for own, other in paired(ours, theirs):
        other.data.copy_(own)

    with Sampler(env, backend="inline", seed=0) as sampler:
        for step in range(6):
            rollout = sampler.collect(ours.policy, Steps(20))
            columns = (rollout[0][key] for key in ("obs", "next_obs", "action", "reward", "terminated", "truncated"))
            for obs, next_obs, action, reward, terminated, truncated in zip(*columns, strict=True):
                action = action if name == "DQN" else theirs.policy.scale_action(action)
                info = {"TimeLimit.truncated": truncated and not terminated}
                theirs.replay_buffer.add(obs, next_obs, np.array(action), reward, terminated or truncated, [info])

            matrix = torch.randn(16, 1, generator=torch.Generator().manual_seed(step))
            monkeypatch.setattr(torch, "randn_like", lambda _, matrix=matrix: matrix)
            metrics = ours.update(rollout).metrics
            with monkeypatch.context() as patch:
                buffer = theirs.replay_buffer
                patch.setattr(
                    buffer, "sample", lambda *_, buffer=buffer, **__: buffer._get_samples(ours.parts.source.drawn.rows)
                )
                if name != "DQN":
                    give_noise(patch, noises_of(ours, step), matrix if theirs.use_sde else None)
                theirs.train(gradient_steps=1, batch_size=32)
            expected = {key: float(value) for key, value in theirs.logger.name_to_value.items()}
            theirs.logger.name_to_value.clear()
            assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
    for own, other in paired(ours, theirs):
        torch.testing.assert_close(own.data, other.data, atol=2e-6, rtol=0)


def noises_of(model, step):
    """What that gradient step drew for the next action, and then for the fresh one."""
    buffer = model.replay_buffer
    rows = Rows(
        buffer.table, {ROWS: model.parts.source.drawn.rows}, torch.device("cpu"), step_key=mix(buffer.key, step)
    )
    return [rows.normal(1, StepNoise(purpose)) for purpose in (1, 2)]


def give_noise(patch, noises, matrix):
    def standard_normal(shape, **_):
        return noises.pop() if matrix is None else matrix.expand(shape)

    patch.setattr(torch.distributions.normal, "_standard_normal", standard_normal)
    patch.setattr(torch.Tensor, "normal_", lambda _, mean, std: mean + std * noises[0])


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3", "DDPG"])
def test_settings_and_networks_have_sb3s_defaults(name):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    kind, ours = getattr(sb3, name), getattr(rollick, name)("MlpPolicy", env)
    for key, parameter in inspect.signature(kind).parameters.items():
        if key not in {"policy", "env", "policy_kwargs", "seed", "device", *ours.parts.settings.refused}:
            assert getattr(ours, key) == parameter.default, key
    with torch.random.fork_rng():
        theirs = kind("MlpPolicy", env, buffer_size=9, device="cpu")
    assert all(own.shape == other.shape for own, other in paired(ours, theirs))
