"""Who is credited with what."""

import numpy as np
import pettingzoo
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import Stuck, Together, Turns, Unequal, a_wins, both, first_legal
from toys import zeros

from rollick import ConfigError, EnvError, Episodes, Reset, Sampler, Steps, View


def rows(trajectory):
    columns = (trajectory["obs"][:, 0], trajectory["reward"], trajectory["next_obs"][:, 0])
    columns += (trajectory["terminated"], trajectory["truncated"])
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("backend", ["inline", "thread", "process"])
def test_the_loser_is_paid_on_its_last_row(backend):
    with Sampler(a_wins, 2, backend=backend, seed=0) as sampler:
        rollout = sampler.collect(zeros, Episodes(1))
    assert [(t.env, t.agent) for t in rollout] == [(0, "A"), (0, "B"), (1, "A"), (1, "B")]
    for a, b in (rollout[:2], rollout[2:]):
        assert rows(a) == [(0, 0, 2, False, False), (2, 1, 3, True, False)]
        assert rows(b) == [(1, -1, 3, True, False)]
    assert rollout.steps == 6
    assert sorted((e.env, e.agent, e.reward, e.length) for e in rollout.episodes)[:2] == [
        (0, "A", 1, 2),
        (0, "B", -1, 1),
    ]


def test_an_open_row_is_carried_over_a_cut():
    game = Turns([("A", {"A": 1}, {}), ("B", {"A": 2}, {}), ("A", {}, both("terminated"))])
    with Sampler(game) as sampler:
        assert [len(t) for t in sampler.collect(zeros, Steps(1))] == [0, 0]
        a, b = sampler.collect(zeros, Steps(1))
    assert rows(a) == [(0, 3, 2, False, False)]
    assert len(b) == 0


def test_one_agent_dies_early_and_the_other_runs_out_of_time():
    game = Together({"A": (0, 2, "terminated"), "B": (0, 5, "truncated")})
    with Sampler(game) as sampler:
        before = game.resets
        a, b = sampler.collect(zeros, Steps(5))
    assert game.resets == before + 1
    assert rows(a) == [(0, 1, 1, False, False), (1, 2, 2, True, False)]
    assert rows(b) == [(t, t + 1, t + 1, False, t == 4) for t in range(5)]


def test_a_late_joiner_starts_its_own_count():
    with Sampler(Together({"A": (0, 4, "terminated"), "B": (2, 4, "terminated")})) as sampler:
        _, b = sampler.collect(zeros, Episodes(2))
    assert b["t"].tolist() == [0, 1, 0, 1]
    assert b["episode"].tolist() == [0, 0, 1, 1]
    assert b["reward"].tolist() == [3, 4, 3, 4]


def test_an_agent_that_never_moves_has_a_return_and_no_row():
    with Sampler(Turns([("A", {"A": -1, "B": 1}, both("terminated"))])) as sampler:
        rollout = sampler.collect(zeros, Steps(1))
    assert len(rollout[1]) == 0
    assert {(e.agent, e.reward, e.length) for e in rollout.episodes} == {("A", -1, 1), ("B", 1, 0)}


@st.composite
def scripts(draw):
    alive, script = ["A", "B", "C"], []
    while alive:
        mover = draw(st.sampled_from(alive))
        rewards = {name: draw(st.integers(-3, 3)) for name in alive}
        leaving = alive if len(script) == 7 else [name for name in alive if draw(st.integers(0, 5)) == 0]
        script.append((mover, rewards, {name: draw(st.sampled_from(["terminated", "truncated"])) for name in leaving}))
        alive = [name for name in alive if name not in leaving]
    return script


def ledger(script, name):
    """An agent's rows, worked out from the script alone."""
    turns = [move for move, (mover, _, _) in enumerate(script) if mover == name]
    (last, end), = [(move + 1, ends[name]) for move, (_, _, ends) in enumerate(script) if name in ends]  # fmt: skip
    return [
        (a, sum(rewards[name] for _, rewards, _ in script[a:b]), b, *(b == last and end == e for e in ENDS))
        for a, b in zip(turns, [*turns[1:], last], strict=False)
    ]


ENDS = ("terminated", "truncated")


@given(scripts(), st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_any_order_of_turns_and_cuts_gives_the_ledgers_rows(script, cuts):
    views = {"before": View("reward", -1)}
    with Sampler(lambda: Turns(script), backend="inline", views=views) as sampler:
        rollouts = [sampler.collect(zeros, Steps(n)) for n in cuts] + [sampler.collect(zeros, Episodes(1))]
    games = sum(rollout.steps for rollout in rollouts) // len(script)
    for place, name in enumerate("ABC"):
        expected = ledger(script, name)
        assert [row for rollout in rollouts for row in rows(rollout[place])] == expected * games
        before = [0, *(row[1] for row in expected)][: len(expected)]
        assert np.concatenate([rollout[place]["before"] for rollout in rollouts]).tolist() == before * games


def test_a_forced_reset_drops_only_the_open_row():
    answers = iter([Steps(3), Reset(), Episodes(1), None])
    script = [("A", {"A": 1}, {}), ("B", {}, {}), ("A", {"A": 5}, {}), ("B", {}, both("terminated"))]
    with Sampler(Turns(script)) as sampler:
        a, _ = sampler.collect(zeros, lambda rollout: next(answers))
    assert rows(a) == [(0, 1, 2, False, False), (0, 1, 2, False, False), (2, 5, 4, True, False)]
    assert a["episode"].tolist() == [0, 1, 1]


def test_all_streams_that_wait_on_a_player_form_one_batch():
    sizes = {"pair": [], "lone": []}

    def actor(name):
        return lambda batch: sizes[name].append(len(batch["obs"])) or zeros(batch)

    pair, lives = actor("pair"), dict.fromkeys("ABC", (0, 9, "terminated"))
    with Sampler(lambda: Together(lives), 4, backend="inline") as sampler:
        sampler.collect({"A": pair, "B": actor("lone"), "C": pair}, Steps(2))
    assert sizes == {"pair": [8, 8], "lone": [4, 4]}


def test_real_tic_tac_toe_matches_pettingzoos_own_loop():
    with Sampler("classic/tictactoe-v3", seed=0) as sampler:
        rollout = sampler.collect("random", Episodes(20))
    env = pettingzoo.make("aec", "classic/tictactoe-v3")
    by_agent = {trajectory.agent: trajectory for trajectory in rollout}
    seen = dict.fromkeys(by_agent, 0)
    for _ in range(20):
        env.reset()
        for name in env.agent_iter():
            (obs, reward, terminated, _, _), own, row = env.last(), by_agent[name], seen[name]
            if terminated:
                assert (own["reward"][row - 1], own["terminated"][row - 1]) == (reward, True)
                np.testing.assert_array_equal(own["next_obs"]["observation"][row - 1], obs["observation"])
            else:
                np.testing.assert_array_equal(own["mask"][row], obs["action_mask"])
                seen[name] += 1
            env.step(None if terminated else own["action"][row])
    assert seen == {name: len(own) for name, own in by_agent.items()}


def test_agents_with_different_spaces_get_their_own_columns():
    with Sampler(Unequal, seed=0) as sampler:
        picker, steerer = sampler.collect({"picker": lambda b: b["obs"], "steerer": lambda b: b["obs"]}, Steps(7))
    assert picker["reward"].tolist() == [1] * 7
    assert steerer["reward"].tolist() == [0] * 7


def test_a_registered_game_reaches_worker_processes():
    pettingzoo.register("aec", "tests/wins-v0", a_wins)
    with Sampler("tests/wins-v0", 2, backend="process") as sampler:
        assert sampler.collect(zeros, Steps(3))[0]["reward"].tolist() == [0, 1]


def test_an_empty_mask_names_the_agent_unless_there_is_a_fallback():
    with pytest.raises(EnvError, match=r"agent 'B'.*no legal action.*fallback_action"), Sampler(Stuck) as sampler:
        sampler.collect(first_legal, Steps(2))
    for fallback in (2, {"B": 2}):
        with Sampler(Stuck, fallback_action=fallback) as sampler:
            assert sampler.collect(first_legal, Steps(2))[1]["action"].tolist() == [2]


@pytest.mark.parametrize(
    ("players", "message"),
    [({"A": zeros}, "misses the agent 'B'"), ({"A": zeros, "B": zeros, "Z": zeros}, "names the agent 'Z'")],
)
def test_a_mapping_must_name_just_the_agents(players, message):
    with Sampler(a_wins) as sampler, pytest.raises(ConfigError, match=message):
        sampler.collect(players, Steps(1))


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (Together({"A": (0, 2, None), "B": (0, 4, "terminated")}), "agent 'A': it left the game, neither"),
        (Turns([("A", {"B": np.nan}, {}), ("B", {}, both("terminated"))]), "agent 'B': the reward is nan"),
    ],
)
def test_a_faulty_game_names_the_agent(game, message):
    with pytest.raises(EnvError, match=message), Sampler(game) as sampler:
        sampler.collect(zeros, Steps(4))
