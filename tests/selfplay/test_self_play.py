"""Learning in games, and matches."""

import numpy as np
import pytest
from tables import Stuck, Together, Turns, Unequal, a_wins, both, first_legal
from toys import assert_same_weights, zeros

import rollick
from rollick import DQN, PPO, SAC, Callback, ConfigError, Sampler, Steps, View
from rollick.envs.player_map import PastOpponents, PlayerMap
from rollick.evaluation.matches import Outcomes

GAME = "classic/tictactoe-v3"
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "seed": 0}


def test_self_play_is_the_same_on_every_backend():
    def trained(backend, n_workers):
        settings = {"pool_size": 2, "pool_every": 96, "views": {"last": View("action", -1)}, "normalize": True}
        with PPO("MlpPolicy", GAME, n_envs=3, backend=backend, n_workers=n_workers, **settings, **SMALL) as model:
            return model.learn(400)

    first = trained("inline", 1)
    assert first.engine == "fused"
    for backend, n_workers in (("thread", 3), ("process", 2)):
        assert_same_weights(first, trained(backend, n_workers))


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        ("PPO", "MlpLstmPolicy", SMALL | {"policy_kwargs": {"lstm_hidden_size": 8}}),
        ("PPO", "CnnPolicy", SMALL),
        ("A2C", "MlpPolicy", {"n_steps": 1}),
        ("TRPO", "MlpPolicy", {"n_steps": 32, "n_critic_updates": 1}),
        ("DQN", "MlpPolicy", {"frame_stack": 2, "n_steps": 3, "pool_size": 2, "pool_every": 40}),
        ("Rainbow", "MlpPolicy", {}),
    ],
)
def test_every_algorithm_plays_only_legal_moves(algorithm, policy, settings):
    class Referee(Callback):
        rows = 0

        def on_rollout_end(self, rollout):
            for trajectory in rollout:
                assert trajectory["mask"][np.arange(len(trajectory)), trajectory["action"]].all()
                self.rows += len(trajectory)

    with getattr(rollick, algorithm)(policy, GAME, n_envs=2, backend="inline", **settings) as model:
        model.learn(192, referee := Referee())
    assert model.num_updates > 0
    assert 192 - 2 <= referee.rows <= 192  # one row of each game may still be open


def test_with_memory_the_first_ratio_is_one():
    settings = {"n_steps": 33, "batch_size": 999, "n_epochs": 1, "learning_rate": 0.0, "seed": 0}
    with PPO("MlpLstmPolicy", GAME, n_envs=2, policy_kwargs={"lstm_hidden_size": 8}, **settings) as model:
        assert model.learn(200).logger.name_to_value["train/approx_kl"] < 1e-10


def test_on_policy_and_off_policy_learners_share_a_game():
    picker = PPO(n_envs=4, n_steps=20, batch_size=40, learning_rate=3e-3, gamma=0.0, backend="inline", seed=0)
    steerer = SAC(batch_size=32, learning_rate=3e-3, gamma=0.0, policy_kwargs={"net_arch": [32]}, seed=0)
    with picker:
        picker.learn(4000, env=Unequal, players={"picker": picker, "steerer": steerer})
    assert picker.predict(np.arange(3), deterministic=True)[0].tolist() == [0, 1, 2]
    shown = np.array([[-0.5], [0.5]], np.float32)
    np.testing.assert_allclose(steerer.predict(shown, deterministic=True)[0], shown, atol=0.2)
    # One update for each step of all four environments, from the first rollout that ends after 100 steps.
    assert (steerer.num_timesteps, steerer.num_updates) == (4000, (4000 - 80) // 4)
    logged = picker.logger.name_to_value
    assert logged["rollout/ep_rew_mean/picker"] == logged["rollout/ep_rew_mean"] > 4
    assert logged["rollout/ep_rew_mean/steerer"] == steerer.logger.name_to_value["rollout/ep_rew_mean"] < 0


@pytest.mark.parametrize("other", ["random", zeros, "saved.zip", "policy"])
def test_a_learner_keeps_only_its_own_rows(other):
    with PPO("MlpPolicy", a_wins, seed=1) as rival:
        rival.save("saved.zip")
    with DQN("MlpPolicy", a_wins, seed=0) as model:
        model.learn(120, players={"A": rival.policy if other == "policy" else other, "B": model})
    assert len(model.replay_buffer) == 40
    assert set(model.replay_buffer.sample(200)["reward"].tolist()) == {-1}
    assert_same_weights(rival, PPO.load("saved.zip"))


def test_an_open_row_is_not_inherited_by_the_next_player():
    script = [("A", {"A": 7}, {}), ("B", {}, {}), ("A", {}, both("terminated"))]
    with Sampler(Turns(script)) as sampler, DQN("MlpPolicy", lambda: Turns(script)) as model:
        sampler.collect({"A": zeros, "B": model.policy}, Steps(1))
        model.update(sampler.collect({"A": model.policy, "B": zeros}, Steps(2)))
    assert model.replay_buffer.sample(20)["reward"].tolist() == [0] * 20


def test_the_low_level_route_takes_carried_rows():
    with PPO("MlpPolicy", GAME, **SMALL) as model, Sampler(GAME, seed=0) as sampler:
        for _ in range(3):
            rollout = sampler.collect(model.policy, Steps(17))
            assert model.update(rollout).gradient_steps == 2
    assert {version for trajectory in rollout for version in trajectory["policy_version"].tolist()} <= {1, 2}


def test_the_pool_rotates_seats_and_meets_every_past_version():
    player_map = PlayerMap(past_opponents=(PastOpponents(0, (1, 2, 3), 0.5),), key=5)
    games = [tuple(player_map.in_game(2, env, game)) for env in range(4) for game in range(500)]
    assert set(games) == {(0, 0), *((0, past) for past in (1, 2, 3)), *((past, 0) for past in (1, 2, 3))}
    assert games.count((0, 0)) == pytest.approx(1000, abs=70)
    assert sum(first == 0 != second for first, second in games) == pytest.approx(500, abs=60)


def test_the_pool_holds_frozen_past_versions_whose_rows_are_not_learnt_from():
    with DQN("MlpPolicy", a_wins, pool_size=3, pool_every=200, pool_share=1.0, seed=0) as model:
        model.learn(420)
    assert len(model.replay_buffer) == 210  # A's two rows in one game, and B's one in the next
    assert [member.version for member in model.parts.pool.members] == [0, 25, 75]  # an update every 4 steps from 100


def test_different_spaces_under_one_policy_name_the_agent():
    with pytest.raises(ConfigError, match=r"agent 'steerer', which shares a policy with 'picker'.*players="):
        PPO("MlpPolicy", Unequal)


@pytest.mark.parametrize(
    ("players", "message"),
    [
        (lambda model: {"A": model}, "misses the agent 'B'"),
        (lambda model: {"A": model, "B": model, "b": model}, "names the agent 'b'.*Did you mean 'B'"),
        (lambda model: {"A": "random", "B": "random"}, "gives no agent to the model"),
        (lambda model: {"A": model, "B": PPO(n_steps=8)}, "same n_steps"),
        (lambda model: [model], "must be a dict"),
    ],
)
def test_bad_players(players, message):
    with PPO("MlpPolicy", a_wins, **SMALL) as model, pytest.raises(ConfigError, match=message):
        model.learn(10, players=players(model))


def test_a_pool_needs_two_seats():
    with PPO("MlpPolicy", "CartPole-v1", pool_size=2) as model, pytest.raises(ConfigError, match="self-play"):
        model.learn(10)


def test_a_match_counts_each_seat():
    result = rollick.match(zeros, "random", a_wins, n_games=7, seed=0)
    assert result.seats == {"A": Outcomes(4, 0, 0, 3.0), "B": Outcomes(0, 0, 3, 3.0)}
    assert (result.wins, result.draws, result.losses, result.games, result.mean_length) == (4, 0, 3, 7, 3.0)
    assert "100.0% (51.0% to 100.0%)" in str(result)


def test_random_tic_tac_toe_has_its_known_odds():
    """By enumeration, the first player wins 737/1260 of random games, and 8/63 are drawn."""
    opener = rollick.match("random", "random", GAME, 1000, seed=0, seats=["player_1"])
    for outcome, share in (("wins", 737 / 1260), ("draws", 8 / 63)):
        low, high = opener.interval(outcome)
        assert low < share < high


def test_intervals_are_wilsons():
    from scipy.stats import binomtest

    for wins in (0, 3, 40):
        expected = binomtest(wins, 40).proportion_ci(method="wilson")
        assert Outcomes(wins, 0, 40 - wins, 1).interval("wins") == pytest.approx(tuple(expected), abs=1e-6)


def test_two_deterministic_players_are_warned_of():
    with PPO("MlpPolicy", GAME, seed=0) as first, DQN("MlpPolicy", GAME, frame_stack=2, seed=0) as second:
        with pytest.warns(UserWarning, match="count as one"):
            rollick.match(first, second, GAME, 10)
        assert rollick.match(first, first_legal, GAME, 10, deterministic=False).games == 10


def test_evaluate_gives_the_mean_over_agents():
    result = rollick.evaluate(zeros, lambda: Turns([("A", {"A": 3, "B": 1}, {}), ("B", {}, both("truncated"))]), 3)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([2, 2, 2], [2, 2, 2])


def test_self_play_learns_tic_tac_toe():
    with PPO("MlpPolicy", GAME, n_envs=8, n_steps=128, learning_rate=1e-3, backend="inline", seed=0) as model:
        assert rollick.match(model.learn(20_000), "random", GAME, 200, seed=0).score > 0.75


def test_games_go_on_from_one_call_to_the_next():
    with PPO("MlpPolicy", lambda: Together(dict.fromkeys("AB", (0, 10, "terminated"))), n_steps=4, seed=0) as model:
        for _ in range(5):
            model.learn(4, players={"A": model, "B": "random"}, reset_num_timesteps=False)
    assert [episode["l"] for episode in model.ep_info_buffer] == [10, 10]


def test_a_model_and_its_policy_are_one_player():
    with DQN("MlpPolicy", a_wins) as model, Sampler(a_wins) as sampler:
        model.update(sampler.collect({"A": model, "B": model.policy}, Steps(6)))
    assert len(model.replay_buffer) == 6


def test_baselines_can_be_given_a_fallback():
    assert rollick.match("random", first_legal, Stuck, 4, fallback_action=0).draws == 4
    assert rollick.evaluate({"A": "random", "B": first_legal}, Stuck, 2, fallback_action=0).lengths.tolist() == [2, 2]
    assert rollick.check(Stuck, 20, fallback_action=0).problems == []


def test_a_game_without_end_is_an_error(monkeypatch):
    monkeypatch.setattr("rollick.evaluation.endless._LONGEST_EPISODE", 300)
    with pytest.raises(rollick.EnvError, match="No game has ended in 300 steps"):
        rollick.match(zeros, zeros, lambda: Together(dict.fromkeys("AB", (0, 10**9, "terminated"))))


def test_a_matcher_keeps_the_best_agent():
    with PPO("MlpPolicy", GAME, **SMALL) as model:
        with pytest.raises(ConfigError, match="names the agent 'x'"):
            model.learn(96, rollick.Matcher(GAME, seats=["x"]))
        model.learn(96, matcher := rollick.Matcher(GAME, n_games=20, every=32, path="best.zip"))
    assert len(matcher.history) == 3
    assert rollick.match("best.zip", "random", GAME, 20, seed=0).score == matcher.best
