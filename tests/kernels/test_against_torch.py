"""The fused engine's outputs, gradients and optimiser steps, held to the torch engine's over random shapes."""

import gymnasium
import numpy as np
import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_spaces import SPACES
from worlds import Strict, option_ranges

from rollick import A2C, PPO, Sampler, Steps, View
from rollick.training.callbacks import completed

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
    env, options, steps = problem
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
    """Adam's first moment after one unclipped step is a tenth of the gradient."""
    env, options, steps = problem
    more = {"n_epochs": 1, "batch_size": 999, "clip_range_vf": 0.1} if algorithm is PPO else {"use_rms_prop": False}
    fused, plain = twins(algorithm, env, options, max_grad_norm=np.inf, **more)
    with Sampler(env, 3, backend="inline", seed=0) as sampler:
        rollout = sampler.collect(fused.policy, Steps(steps))
    rng = np.random.default_rng(0)
    for trajectory in rollout:  # as after some epochs, so that both kinds of clipping come into play
        trajectory["log_prob"] += rng.normal(0, 0.2, steps)
        trajectory["value"] += rng.normal(0, 0.1, steps)
    expected = completed(plain._learn_from(rollout, edited=True))  # `update` would see that the rows aren't its own
    assert fused.update(rollout).metrics == pytest.approx(expected.metrics, rel=1e-3, abs=1e-4, nan_ok=True)
    ours, theirs = (model._state()["optimisers"]["policy"] for model in (fused, plain))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name]["exp_avg"], theirs[name]["exp_avg"], name, 1e-3)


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
    before = fused.policy._weights()
    with Sampler(env, 3, backend="inline", seed=0) as sampler:
        for _ in range(2):
            rollout = sampler.collect(fused.policy, Steps(min(steps, 3 * batch_size)))
            assert fused.update(rollout).gradient_steps == plain.update(rollout).gradient_steps
    ours, theirs = fused.policy._weights(), plain.policy._weights()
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
    completed(plain._learn_from(rollout, edited=True))
    fused.update(rollout)
    ours, theirs = (model._state()["optimisers"]["policy"] for model in (fused, plain))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name]["exp_avg"], theirs[name]["exp_avg"], name, 1e-3)
