"""The fused engine's outputs, gradients and optimiser steps, held to the torch engine's over random shapes."""

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from random_spaces import SPACES
from worlds import HYBRID, NESTED, Strict, option_ranges

from rollick import A2C, PPO, TRPO, Sampler, Steps, View
from rollick.learning.updates import completed

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")  # a Box without axes gets a NumPy scalar

WIDTHS = st.lists(st.sampled_from([1, 3, 8, 15, 16, 17, 33, 64, 70]), max_size=3)
VIEWS = {"stack": View("obs", "-2:0"), "action_before": View("action", -1), "rewards": View("reward", [-3, -1])}
CRITICS = [{}, {"enable_critic_lstm": False}, {"enable_critic_lstm": False, "shared_lstm": True}]


@st.composite
def problems(draw):
    obs, action = draw(SPACES), draw(SPACES)
    masks = draw(st.sampled_from([None, "obs", "info", "method"])) if option_ranges(action) else None
    activation = draw(st.sampled_from([torch.nn.Tanh, torch.nn.ReLU]))
    options = {
        "policy_kwargs": {"net_arch": {"pi": draw(WIDTHS), "vf": draw(WIDTHS)}, "activation_fn": activation},
        "views": {name: VIEWS[name] for name in sorted(draw(st.sets(st.sampled_from(sorted(VIEWS)))))},
        "normalize": draw(st.booleans()),
        "normalize_advantage": draw(st.booleans()),
        "ent_coef": 0.1,
        "seed": draw(st.integers(0, 99)),
    }
    options["policy"] = draw(st.sampled_from(["MlpPolicy", "MlpPolicy", "MlpLstmPolicy", "MlpGruPolicy"]))
    if options["policy"] != "MlpPolicy":
        shape = {"lstm_hidden_size": draw(st.sampled_from([1, 2, 5, 16, 37])), "n_lstm_layers": draw(st.integers(1, 3))}
        options["policy_kwargs"] |= shape | draw(st.sampled_from(CRITICS))
        options["max_seq_len"] = draw(st.sampled_from([1, 3, 32]))
    return (lambda: Strict(obs, action, masks)), options, draw(st.sampled_from([1, 5, 33, 100]))


def hybrid_world():
    return Strict(NESTED, HYBRID, "info")


def twins(algorithm, env, options, **more):
    """A model on each engine, with the same weights. They are moved off their start, where outputs are near zero."""
    fused, plain = (algorithm(env=env, engine=engine, **options, **more) for engine in ("fused", "torch"))
    generator = torch.Generator().manual_seed(0)
    for parameter in fused.policy.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    plain.policy.load_state_dict(fused.policy.state_dict())
    return fused, plain


def assert_close(first, second, name, share):
    np.testing.assert_allclose(first, second, atol=1e-6 + share * np.abs(second).max(initial=0), err_msg=name)


@given(problems())
def test_acting(problem):
    assert_same_acting(*problem)


def assert_same_acting(env, options, steps):
    found = []
    for model in twins(PPO, env, options):
        with Sampler(env, 3, backend="inline", seed=0) as sampler:
            found.append(sampler.collect(model.policy, Steps(steps))[2])
    for name in ("action", "log_prob", "value"):
        for pair in zip(*(optree.tree_leaves(trajectory[name]) for trajectory in found), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4, rtol=1e-4, err_msg=name)


@settings(max_examples=70)
@given(problems(), st.sampled_from([PPO, A2C]))
def test_gradients(problem, algorithm):
    assert_same_gradients(algorithm, *problem)


def assert_same_gradients(algorithm, env, options, steps):
    """Adam's first moment after one unclipped step is a tenth of the gradient."""
    more = {"n_epochs": 1, "batch_size": 999, "clip_range_vf": 0.1} if algorithm is PPO else {"use_rms_prop": False}
    fused, plain = twins(algorithm, env, options, max_grad_norm=np.inf, **more)
    with Sampler(env, 3, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(fused.policy, Steps(steps))
    rng = np.random.default_rng(0)
    for trajectory in rollout:  # as after some epochs, so that both kinds of clipping come into play
        trajectory["log_prob"] += rng.normal(0, 0.2, steps)
        trajectory["value"] += rng.normal(0, 0.1, steps)
    expected = completed(plain.parts.learn_from(rollout))  # `update` would see that the rows aren't its own
    assert fused.update(rollout).metrics == pytest.approx(expected.metrics, rel=1e-3, abs=1e-4, nan_ok=True)
    ours, theirs = (model.parts.state_dict()["optimisers"]["policy"] for model in (fused, plain))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name]["exp_avg"], theirs[name]["exp_avg"], name, 1e-3)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize(
    ("use_sde", "shape"),
    [
        (False, {"squash_output": True}),
        (True, {}),
        (True, {"squash_output": True, "log_std_init": -2.0}),
        (True, {"full_std": False, "use_expln": True}),
    ],
)
def test_state_dependent_noise_and_squashing(policy, use_sde, shape):
    shape = shape | {"net_arch": [17, 9]} | ({"lstm_hidden_size": 5} if "Lstm" in policy else {})
    options = {"policy": policy, "policy_kwargs": shape, "ent_coef": 0.1, "seed": 0}
    if use_sde:
        options |= {"use_sde": True, "sde_sample_freq": 4}
    assert_same_acting(hybrid_world, options, 33)
    assert_same_gradients(PPO, hybrid_world, options, 33)


def assert_same_updates(fused, plain, env, n_updates, share):
    """Both learn from the fused model's rollouts. Their metrics and the changes of their weights must agree."""
    before = fused.policy.copy_of_weights()
    with Sampler(env, 3, backend="inline", seed=0) as sampler:
        for _ in range(n_updates):
            rollout = sampler.collect(fused.policy, Steps(20))
            expected, found = completed(plain.parts.learn_from(rollout)), fused.update(rollout)
            assert found.gradient_steps == expected.gradient_steps
            assert found.metrics == pytest.approx(expected.metrics, rel=share, abs=1e-5)
    ours, theirs = fused.policy.copy_of_weights(), plain.policy.copy_of_weights()
    for name in ours:
        assert (theirs[name] != before[name]).any() or not ours[name].size, name
        assert_close(ours[name] - before[name], theirs[name] - before[name], name, share)
    return found.metrics


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"eps": 1e-3, "weight_decay": 0.3}),
        (torch.optim.RAdam, {"eps": 1e-3, "betas": (0.8, 0.9)}),
        (torch.optim.RAdam, {"eps": 1e-3, "weight_decay": 0.3}),
        (torch.optim.RAdam, {"eps": 1e-3, "weight_decay": 0.3, "decoupled_weight_decay": True}),
        (torch.optim.RMSprop, {"eps": 1e-2, "momentum": 0.5, "weight_decay": 0.1}),
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_other_optimisers(kind, options):
    """RAdam rectifies its steps from the sixth on, and these are twelve."""
    shape = {"net_arch": [17], "optimizer_class": kind, "optimizer_kwargs": options}
    settings = {"policy_kwargs": shape, "n_epochs": 2, "batch_size": 20, "learning_rate": 3e-3, "seed": 0}
    assert_same_updates(*twins(PPO, hybrid_world, settings, clip_range=10.0), hybrid_world, 2, 1e-3)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_fine_tuning(algorithm, policy):
    """One update warms the critic up, and the others move away from the reference."""
    shape = {"net_arch": [17], "optimizer_class": torch.optim.SGD} | (
        {"lstm_hidden_size": 5} if "Gru" in policy else {}
    )
    settings = {"policy": policy, "policy_kwargs": shape, "learning_rate": 0.1, "seed": 0}
    models = twins(algorithm, hybrid_world, settings, reference_kl_coef=2.0, value_warmup_steps=60)
    assert assert_same_updates(*models, hybrid_world, 3, 1e-3)["train/reference_kl"] > 1e-5


@pytest.mark.parametrize(
    ("action", "settings"),
    [
        (spaces.Discrete(4), {}),
        (spaces.Box(-1, 2, (2,)), {"sub_sampling_factor": 2, "normalize_advantage": False}),
        (spaces.Box(-1, 2, (2,)), {"use_sde": True}),
        (HYBRID, {"target_kl": 0.5}),
    ],
)
def test_trust_region_steps(action, settings):
    """With few steps of conjugate gradients, since each further one magnifies the engines' last bits."""

    def env():
        return Strict(NESTED, action, "info" if option_ranges(action) else None)

    options = {"policy_kwargs": {"net_arch": [17, 9]}, "cg_max_steps": 4, "batch_size": 25, "n_critic_updates": 2}
    metrics = assert_same_updates(*twins(TRPO, env, options | settings, seed=0), env, 2, 1e-2)
    assert metrics["train/is_line_search_success"] == 1


@given(
    problems(),
    st.sampled_from([7, 64, 150]),
    st.sampled_from(
        [
            {"optimizer_kwargs": {"eps": 1e-3}},
            {"optimizer_kwargs": {"eps": 1e-3, "betas": (0.5, 0.9), "weight_decay": 0.1}},
            {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-2, "alpha": 0.9}},
        ]
    ),
)
def test_optimiser_steps(problem, batch_size, optimiser):
    env, options, steps = problem
    # The slope of a ReLU jumps, so the engines' last bits could send two long runs apart.
    options["policy_kwargs"] |= optimiser | {"activation_fn": torch.nn.Tanh}
    fused, plain = twins(PPO, env, options, n_epochs=2, batch_size=batch_size, clip_range=10.0)
    before = fused.policy.copy_of_weights()
    with Sampler(env, 3, backend="inline", seed=0) as sampler:
        for _ in range(2):
            rollout = sampler.collect(fused.policy, Steps(min(steps, 3 * batch_size)))
            assert fused.update(rollout).gradient_steps == plain.update(rollout).gradient_steps
    ours, theirs = fused.policy.copy_of_weights(), plain.policy.copy_of_weights()
    for name in ours:
        assert_close(ours[name] - before[name], theirs[name] - before[name], name, 1e-2)


@pytest.mark.parametrize(("policy", "longest"), [("MlpLstmPolicy", 300), ("MlpGruPolicy", 10**9)])
def test_gradients_through_chunks_that_are_longer_than_a_block(policy, longest):
    def env():
        return gymnasium.make("Pendulum-v1", max_episode_steps=450)

    options = {"policy": policy, "policy_kwargs": {"lstm_hidden_size": 8}, "max_seq_len": longest, "seed": 0}
    fused, plain = twins(A2C, env, options, use_rms_prop=False, max_grad_norm=np.inf)
    with Sampler(env, 2, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(fused.policy, Steps(500))
    completed(plain.parts.learn_from(rollout))
    fused.update(rollout)
    ours, theirs = (model.parts.state_dict()["optimisers"]["policy"] for model in (fused, plain))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name]["exp_avg"], theirs[name]["exp_avg"], name, 1e-3)
