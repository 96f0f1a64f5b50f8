"""Compiled environments give the rollouts that the Python drivers give, which are the independent implementation."""

import functools
import importlib
from pathlib import Path

import gymnasium
import numpy as np
import optree
import pytest
from compilable import Depot, Hurdles, Nim, Race, Walk

import rollick
from rollick import Episodes, Sampler, Steps, View
from rollick.envs.compiled import roller
from rollick.envs.player_map import PastOpponents, PlayerMap
from rollick.sampling import worker

pytestmark = pytest.mark.filterwarnings("ignore:The compiled environment leaves out")


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    """Have even these few steps shared out, on any machine."""
    monkeypatch.setattr(worker, "most_lanes", lambda: 3)
    monkeypatch.setattr(roller, "_WORTH_SHARING_NANOSECONDS", 1e-3)


def assert_same(compiled, python):
    assert compiled.steps == python.steps
    assert compiled.episodes == python.episodes
    assert [(end.tick, end.player, end.moves) for end in compiled.endings] == [
        (end.tick, end.player, end.moves) for end in python.endings
    ]
    assert repr([end.info for end in compiled.episodes]) == repr([end.info for end in python.episodes])  # types too
    for found, expected in zip(compiled, python, strict=True):
        assert (found.start, found.keys()) == (expected.start, expected.keys())
        for name in expected.keys():  # noqa: SIM118
            same = functools.partial(np.testing.assert_array_equal, err_msg=name, strict=True)
            optree.tree_map(same, found[name], expected[name])


def compare(make, n_envs, plays, **arguments):
    """Collect with each actor and bound in both forms. Returns how many episodes ended."""
    n_episodes = 0
    with (
        Sampler(make, n_envs, backend="inline", seed=3, **arguments) as python,
        Sampler(make, n_envs, seed=3, compile_env=True, **arguments) as compiled,
    ):
        assert compiled.backend == "inline"
        for actor, bound in plays:
            rollout = python.collect(actor, bound)
            assert_same(compiled.collect(actor, bound), rollout)
            n_episodes += len(rollout.episodes)
    return n_episodes


def test_a_policy_a_function_and_chance_in_steps_and_in_episodes():
    model = rollick.PPO("MlpLstmPolicy", Walk, seed=0, engine="fused", views={"last": View("action", -1)})

    def towards_the_middle(batch):
        return {"action": -np.sign(batch["obs"][:, 0]).astype(int), "distance": abs(batch["obs"][:, 0])}

    plays = [(model, Steps(20)), (model, Episodes(2)), (model, Steps(1))]
    plays += [("random", Episodes(2)), (towards_the_middle, Steps(12))]
    assert compare(Walk, 111, plays) > 300


def test_nested_spaces_masks_a_fallback_and_info_keys():
    fallback = {"amount": np.zeros(2), "kind": 3, "pair": np.array([0, 1])}
    model = rollick.PPO("MultiInputPolicy", Depot, seed=0, engine="fused")
    plays = [(model, Steps(2)), (model, Steps(30)), ("random", Steps(9))]
    info_keys = {"profit": 0, "levels": np.zeros(2, np.float32), "odd": -1}
    assert compare(Depot, 5, plays, fallback_action=fallback, info_keys=info_keys) > 20


def test_the_inventory_example_compiles_unchanged(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    grocer = importlib.import_module("inventory").Grocer
    assert compare(grocer, 3, [("random", Steps(100))]) == 12


def test_info_keys_without_defaults_take_the_form_of_a_first_step():
    fallback = {"amount": np.zeros(2), "kind": 3, "pair": np.array([0, 1])}
    assert compare(Depot, 2, [("random", Steps(12))], fallback_action=fallback, info_keys=["profit", "levels"])
    with pytest.raises(rollick.ConfigError, match="first step has no 'loss'"):
        Sampler(Depot, compile_env=True, info_keys=["loss"])


def test_a_monitor_reports_the_rewards_before_scaling():
    def make():
        return gymnasium.wrappers.TransformReward(gymnasium.wrappers.RecordEpisodeStatistics(Walk()), lambda r: r / 8)

    assert compare(make, 2, [("random", Steps(30))]) > 4


def test_a_parallel_game_with_two_groups_of_agents():
    snail = rollick.PPO("MlpPolicy", None, seed=0, engine="fused")
    hare = rollick.PPO("MlpPolicy", None, seed=1, engine="fused")
    with Sampler(Race, 1) as sampler:
        snail.build_for(sampler.agent_groups.specs["snail_0"])
        hare.build_for(sampler.agent_groups.specs["hare"])
    players = {"snail_0": snail, "hare": hare, "snail_1": snail}
    plays = [(players, Steps(25)), (players, Episodes(2)), (players | {"hare": "random"}, Steps(11))]
    assert compare(Race, 5, plays, info_keys=["place"], central_state=True) > 60


def test_masks_that_are_asked_for_by_agent():
    assert compare(Hurdles, 2, [("random", Steps(20))])
    with Sampler(Hurdles, 1, seed=0) as sampler:
        snails = [each for each in sampler.collect("random", Steps(20)) if each.agent != "hare"]
    for snail in snails:
        assert snail["mask"].tolist() == [[True, (place + t) % 3 != 1] for place, t in snail["obs"].tolist()]
    assert snails


def test_a_turn_based_game_with_past_opponents():
    models = [rollick.PPO("MlpPolicy", Nim, seed=seed, engine="fused") for seed in range(3)]
    actors = [model.as_actor(False) for model in models]
    seats = PlayerMap((0, 0), (PastOpponents(player=0, past=(1, 2), share=0.6),), key=11)
    with Sampler(Nim, 7, seed=1, backend="inline") as python, Sampler(Nim, 7, seed=1, compile_env=True) as compiled:
        for bound in (Steps(31), Episodes(2)):
            expected = python.collect_with(actors, bound, keep=True, player_map=seats)
            assert_same(compiled.collect_with(actors, bound, keep=True, player_map=seats), expected)
            assert {ending.player for ending in expected.endings} == {0, 1, 2}
        assert_same(compiled.collect("random", Steps(9)), python.collect("random", Steps(9)))
