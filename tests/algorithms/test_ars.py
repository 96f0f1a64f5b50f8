"""ARS: its update beside sb3-contrib's, however the candidates are dealt out, and its files."""

from unittest import mock

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib.ars import LinearPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from toys import Counter, assert_same_weights
from worlds import HYBRID, NESTED, Strict

import rollick
from rollick import ARS, Callback, ConfigError, LinearSchedule, Sampler, Steps, View

REALS = spaces.Box(np.float32([-0.5, -2]), np.float32([1.5, 2]))
CHOICE = spaces.Discrete(3)


class Push(gymnasium.Env):
    """A point is pushed from a fixed start, until it is far away. So the weights alone decide a return and a length."""

    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space=REALS):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.place = np.array([0.8, -0.6])
        self.t = 0
        return np.float32([*self.place, 1]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        push = action if np.ndim(action) else [[0.31, 0], [-0.43, 0.1], [0, 0.37]][action]
        self.place = self.place + push
        self.t += 1
        distance = np.linalg.norm(self.place)
        return np.float32([*self.place, 1]), 2 - distance, bool(distance > 1.6), self.t == 6, {}


class Directions(Callback):
    """Keeps the directions of each update, and stops after so many."""

    def __init__(self, n_updates):
        self.n_updates = n_updates
        self.drawn = []

    def on_update(self, update):
        self.drawn.append(torch.tensor(self.model.parts.source._directions))
        return len(self.drawn) < self.n_updates


def weights_of(model):
    return parameters_to_vector(model.policy.parameters()).detach().clone()


SEARCH = {"n_delta": 5, "n_top": 3, "delta_std": 0.4, "learning_rate": 0.1, "alive_bonus_offset": -0.7}
NETWORK = {"zero_policy": False, "policy_kwargs": {"net_arch": [5]}}


@pytest.mark.parametrize(
    ("policy", "space", "settings", "own"),
    [
        ("LinearPolicy", REALS, SEARCH, {"engine": "fused"}),
        ("LinearPolicy", CHOICE, SEARCH | {"n_top": None}, {"engine": "torch", "n_envs": 4}),
        ("MlpPolicy", REALS, SEARCH | NETWORK | {"n_eval_episodes": 2}, {"engine": "fused", "n_envs": 3}),
        ("MlpPolicy", CHOICE, SEARCH | NETWORK, {"engine": "fused", "n_envs": 12}),
    ],
)
def test_updates_are_those_of_sb3_contrib(policy, space, settings, own):
    ours = ARS(policy, lambda: Push(space), seed=0, backend="inline", **settings, **own)
    theirs = sb3_contrib.ARS(policy, Push(space), **settings)
    theirs.weights = first = weights_of(ours)
    directions = Directions(3)
    ours.learn(10_000, directions)

    _, callback = theirs._setup_learn(10_000)
    with mock.patch("torch.normal", side_effect=directions.drawn):
        for _ in directions.drawn:
            theirs._do_one_update(callback, None)
    assert (theirs.weights - first).abs().max() > 0.05
    torch.testing.assert_close(weights_of(ours), theirs.weights, atol=1e-5, rtol=1e-4)
    assert (ours.num_timesteps, ours.num_updates) == (theirs.num_timesteps, 3)
    for name in ("rollout/return_std", "train/step_size", "train/delta_std"):
        assert ours.logger.name_to_value[name] == pytest.approx(theirs.logger.name_to_value[name], rel=1e-4)


def test_the_weights_are_the_same_wherever_the_candidates_play():
    def trained(env, **placement):
        with ARS("MlpPolicy", env, seed=1, engine="fused", **SEARCH, **NETWORK, **placement) as model:
            return model.learn(10_000, Directions(3))

    expected = trained(Push, n_envs=3, backend="inline")
    assert_same_weights(trained(Push, n_envs=3, backend="process", n_workers=2), expected)
    assert_same_weights(trained(Push, n_envs=4, backend="thread", inference="central"), expected)
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):  # whose members play on, while others finish
        assert_same_weights(trained(SyncVectorEnv([Push] * 3, autoreset_mode=mode)), expected)


def test_returns_are_discounted_and_follow_a_callbacks_edits():
    class Paid(Callback):
        def on_rollout_end(self, rollout):
            rollout[0]["reward"] = np.array([1.0, 2, 4, 0, 0, 0])

    model = ARS("LinearPolicy", Counter, n_delta=1, gamma=0.5, alive_bonus_offset=1, engine="torch", seed=0)
    model.learn(1, Paid())
    plus, minus = 2 + 3 / 2 + 5 / 4, 1 + 1 / 2 + 1 / 4
    assert model.logger.name_to_value["rollout/return_std"] == pytest.approx((plus - minus) / np.sqrt(2))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_candidates_obey_masks_in_nested_spaces_with_views(engine):
    settings = {"views": {"last": View("action", -1)}, "frame_stack": 2, "normalize": True, "n_envs": 3, "n_delta": 2}
    model = ARS("MlpPolicy", lambda: Strict(NESTED, HYBRID, "obs"), seed=0, engine=engine, **settings, **NETWORK)
    before = weights_of(model)
    model.learn(200)  # `Strict` raises on an illegal action
    assert not torch.equal(weights_of(model), before)
    assert model.policy.inputs.moments[0].max() == pytest.approx(model.num_timesteps, abs=0.01)


def test_in_a_game_a_candidates_return_is_that_of_its_own_agents():
    game = "classic/tictactoe-v3"
    with ARS("LinearPolicy", n_envs=4, n_delta=4, n_eval_episodes=2, seed=0, backend="inline") as model:
        returns = []

        class Compare(Callback):
            def on_rollout_end(self, rollout):
                own = [episode.reward for episode in rollout.episodes if episode.agent == "player_2"]
                found = self.model.parts.source._returns(rollout.tables[0])
                returns.append((len(own), sum(own), found.sum()))

        model.learn(500, Compare(), env=game, players={"player_1": "random", "player_2": model})
    assert all(count == 16 and of_episodes == of_candidates for count, of_episodes, of_candidates in returns)
    assert weights_of(model).any()


def test_a_run_that_is_stopped_midway_leaves_no_candidate_in_the_policy():
    class Stop(Callback):
        def on_step(self, rollout):
            return rollout.steps < 3

    model = ARS("LinearPolicy", Push, seed=0, delta_std=1.0).learn(1000, Stop())
    obs, _ = Push().reset()
    assert model.num_updates == 0
    np.testing.assert_array_equal(model.predict(obs)[0], [0, 0])
    assert len(model.inspect(obs)) == 0

    # The episode that was cut short counts for no candidate.
    expected = ARS("LinearPolicy", Push, seed=0, delta_std=1.0).learn(1)
    assert_same_weights(model.learn(1), expected)


def test_frozen_weights_are_neither_tried_nor_moved():
    model = ARS("MlpPolicy", Push, seed=0, engine="torch", **SEARCH, **NETWORK)
    first_layer = model.policy.actor[0].requires_grad_(False)
    n_frozen = len(parameters_to_vector(first_layer.parameters()))
    before = weights_of(model)
    directions = Directions(1)
    model.learn(1, directions)
    assert not directions.drawn[0][:, :n_frozen].any()
    assert (weights_of(model) != before).tolist() == [False] * n_frozen + [True] * (len(before) - n_frozen)


@pytest.mark.parametrize(
    ("policy", "space", "policy_kwargs"),
    [
        ("LinearPolicy", CHOICE, {}),
        ("LinearPolicy", REALS, {"with_bias": True}),
        ("MlpPolicy", REALS, {"net_arch": [4, 6], "activation_fn": torch.nn.Tanh}),
        ("MlpPolicy", REALS, {"net_arch": [], "squash_output": False}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_file_of_sb3_contribs_acts_as_it_does_there(policy, space, policy_kwargs):
    theirs = sb3_contrib.ARS(policy, Push(space), policy_kwargs=policy_kwargs, seed=0, **SEARCH).learn(50)
    vector_to_parameters(torch.randn_like(theirs.weights), theirs.policy.parameters())
    theirs.save("theirs.zip")
    ARS.from_sb3("theirs.zip", Push(space), engine="torch").save("ours.zip")
    ours = rollick.load("ours.zip")
    obs = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    np.testing.assert_allclose(ours.predict(obs)[0], theirs.predict(obs)[0], atol=1e-5)
    assert {name: getattr(ours, name) for name in SEARCH} == SEARCH
    assert (ours.num_timesteps, ours.parts.kind.policy) == (theirs.num_timesteps, policy)


def test_sb3_contribs_policy_class_and_its_lost_normalisation():
    assert len(weights_of(ARS(LinearPolicy, Push))) == 6
    sb3_contrib.ARS("LinearPolicy", VecNormalize(DummyVecEnv([Push]))).learn(1).save("theirs.zip")
    with pytest.warns(UserWarning, match="trained in a VecNormalize"):
        ARS.from_sb3("theirs.zip", Push)


def test_delta_std_follows_its_schedule():
    model = ARS("LinearPolicy", Counter, n_delta=1, delta_std=LinearSchedule(0.8), engine="torch").learn(24)
    assert model.logger.name_to_value["train/delta_std"] == pytest.approx(0.2)  # the last of 4 rollouts of 6 steps


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("MlpPolicy", {"n_top": 9}, "more than the n_delta=8"),
        ("MlpPolicy", {"n_steps": 9}, "whole episodes"),
        ("MlpPolicy", {"normalize": "reward"}, "always divides"),
        ("MlpPolicy", {"pool_size": 2}, "Leave out pool_size"),
        ("MlpLstmPolicy", {}, "LinearPolicy"),
        ("LinearPolicy", {"policy_kwargs": {"net_arch": [8]}}, "only with hidden layers"),
        ("MlpPolicy", {"policy_kwargs": {"activation_fn": torch.nn.PReLU}}, "actor.1.weight is none"),
        ("MlpPolicy", {"env": Push(spaces.Box(-np.inf, 1, (2,)))}, "squash_output needs finite bounds"),
    ],
)
def test_what_it_cannot_do_is_an_error(policy, settings, message):
    with pytest.raises(ConfigError, match=message):
        ARS(policy, **{"env": Push, **settings})


def test_only_ars_has_a_linear_policy_and_it_takes_no_rollout_of_the_users():
    with pytest.raises(ConfigError, match="LinearPolicy"):
        rollick.PPO("LinearPolicy")
    model = ARS("LinearPolicy", Push, engine="torch")
    with Sampler(Push) as sampler, pytest.raises(ConfigError, match="Call learn"):
        model.update(sampler.collect(model.policy, Steps(4)))
