"""Opposed teams with different spaces: in `evaluate`, `Evaluator`, `match` and the log."""

import numpy as np
import pytest
from hunts import Hunt
from tables import Turns, a_wins
from toys import assert_same_weights, zeros

import rollick
from rollick import DQN, PPO, ConfigError, Evaluator, Logger, Matcher
from rollick.selfplay.teams import agents_called, team_name

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "policy_kwargs": {"net_arch": []}}


def lineup(hunters, prey):
    return {"hunter_0": hunters, "hunter_1": hunters, "prey_0": prey}


def trained(*callbacks, logger=None):
    hunters = PPO(**SMALL)
    prey = DQN(learning_starts=4, batch_size=4, seed=0, policy_kwargs={"net_arch": []})
    if logger is not None:
        hunters.set_logger(logger)
        prey.set_logger(logger)
    with hunters:
        hunters.learn(16, list(callbacks), env=Hunt, players=lineup(hunters, prey))
    return hunters, prey


@pytest.fixture(scope="module")
def models():
    return trained()


def test_teams_are_named_for_their_agents():
    agents = ["red_0", "red_1", "blue", "blue_1", 7]
    assert team_name({"red_1", "red_0"}, agents) == "red"
    assert team_name(["red_1"], agents) == "red_1"
    assert team_name(["blue", "blue_1"], agents) == "blue+blue_1"
    assert [agents_called(name, agents) for name in ("blue", "7", "green")] == [["blue"], [7], []]
    assert [agents_called(name, agents) for name in ("7+red_1", "7+green")] == [["red_1", 7], []]


def test_evaluate_reports_each_team_and_agent(models):
    hunters, prey = models
    prey.save("prey.zip")
    for players in ("random", lineup(hunters, "prey.zip")):
        result = rollick.evaluate(players, Hunt, 3)
        assert {name: team.returns.tolist() for name, team in result.teams.items()} == {
            "hunter": [4, 4, 4],
            "prey": [5, 5, 5],
        }
        assert [agent.mean for agent in result.agents.values()] == [2, 6, 5]
        with pytest.warns(UserWarning, match=r"all the teams \['hunter', 'prey'\], whose returns differ"):
            assert result.mean == pytest.approx(13 / 3)
    assert repr(result) == "Evaluation(hunter: mean=4, std=0; prey: mean=5, std=0; episodes=3)"


def test_agents_with_equal_spaces_are_told_apart_by_their_players():
    assert list(rollick.evaluate(zeros, a_wins, 1).teams) == ["A+B"]
    teams = rollick.evaluate({"A": zeros, "B": "random"}, a_wins, 1).teams
    assert (teams["A"].mean, teams["B"].mean) == (1, -1)
    assert not rollick.evaluate("random", "CartPole-v1", 1).teams


def test_an_agent_that_never_joins_has_no_part_in_its_teams_mean():
    def game():
        env = Turns([("A", {"A": 3}, {"A": "terminated"})])
        env.possible_agents = ["A", "B"]
        return env

    result = rollick.evaluate(zeros, game, 1)
    assert (result.mean, result.teams["A+B"].mean, result.agents["B"].mean) == (3, 3, 0)


def test_a_match_finds_each_sides_team_and_compares_their_means(models):
    hunters, prey = models
    as_dict = {"hunter_0": hunters, "hunter_1": "random"}
    for first, second, seats in (
        (hunters, "random", None),
        ("random", prey, None),
        (as_dict, prey, None),
        ("random", "random", ["hunter"]),
        ("random", "random", [["hunter_1", "hunter_0"]]),
    ):
        result = rollick.match(first, second, Hunt, 2, seats=seats)
        assert list(result.seats) == ["hunter"]
        assert (result.losses, result.mean_return, result.opponent_return) == (2, 4, 5)
    assert str(result).splitlines()[1].split()[-2:] == ["4", "5"]
    assert rollick.match(prey, as_dict, Hunt, 2).wins == 2
    assert rollick.match(prey, "random", Hunt, 2, seats=["prey_0"]).losses == 2  # alone, it must beat every agent


def test_sides_that_make_no_match_are_refused(models):
    hunters, _ = models
    for second, seats, message in (
        (hunters, None, "'prey_0', which shares a policy with 'hunter_0', has the observation space"),
        ({"hunter_0": "random"}, None, "is to play 'prey_0'"),
        ("random", ["hunters"], "Did you mean"),
        ("random", ["hunter", ["hunter_0", "hunter_1"]], "different agents or teams"),
        ("random", [list(Hunt.possible_agents)], "each side needs some"),
    ):
        with pytest.raises(ConfigError, match=message):
            rollick.match(hunters, second, Hunt, 2, seats=seats)


def test_callbacks_score_the_models_own_team_and_leave_training_as_it_is(models):
    evaluator = Evaluator(Hunt, 2, every=8)
    on_instance = Evaluator(Hunt(), 2, every=8)
    matcher = Matcher(Hunt, n_games=2, every=16)
    hunters, prey = trained(evaluator, on_instance, matcher)
    assert evaluator.history == on_instance.history == [(8, 4), (16, 4)]
    logged = hunters.logger.name_to_value
    assert [logged[f"eval/mean_reward{team}"] for team in ("", "/hunter", "/prey")] == [4, 4, 5]
    assert (logged["eval/score"], logged["eval/mean_return"], logged["eval/opponent_return"]) == (0, 4, 5)
    assert_same_weights(hunters, models[0])
    assert_same_weights(prey, models[1])


def test_an_evaluator_takes_players_of_its_own():
    with PPO("MlpPolicy", a_wins, **SMALL) as model:
        evaluator = Evaluator(a_wins, 1, players={"A": "random", "B": model})
        model.learn(8, evaluator)
        assert evaluator.best == -1
        for players, message in (({"A": "random", "B": zeros}, "no agent to the model"), ({"A": model}, "misses")):
            with pytest.raises(ConfigError, match=message):
                model.learn(8, Evaluator(a_wins, players=players))


def test_each_learner_has_its_own_columns(models):
    hunters, prey = models
    _, in_shared_log = trained(logger=Logger("log", ["csv"]))
    for logged in (hunters.logger.name_to_value, in_shared_log.logger.name_to_value):
        assert logged["hunter/rollout/ep_rew_mean"] == logged["rollout/ep_rew_mean"] == 4
        assert logged["prey/rollout/ep_rew_mean"] == 5
        assert logged["hunter/train/loss"] == logged["train/loss"] != logged["prey/train/loss"]
        assert logged["prey/train/loss"] == prey.logger.name_to_value["train/loss"]
        assert logged["prey/rollout/exploration_rate"] == pytest.approx(prey.exploration_final_eps)
    table = np.genfromtxt("log/progress.csv", delimiter=",", names=True, deletechars="")
    assert table["step"].tolist() == [8, 16]
    assert table["prey/rollout/ep_rew_mean"].tolist() == [5, 5]
