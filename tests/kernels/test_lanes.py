"""An update has the same bits on any number of lanes, however its operations are shared out."""

import functools
import threading

import numpy as np
import pytest
from extractors import Regularised

from rollick import PPO, SAC, TRPO, Rainbow
from rollick.engines.fused import assembly, schedule
from rollick.kernels import lanes

NETWORK = {"net_arch": [48, 32]}
ON = {"n_steps": 128, "n_epochs": 3, "batch_size": 64, "policy_kwargs": NETWORK}
OFF = {"batch_size": 33, "buffer_size": 1000, "gradient_steps": 3, "learning_starts": 40, "policy_kwargs": NETWORK}
RUNS = {
    "ppo": (PPO, "MlpPolicy", 256, ON),
    "stopped": (PPO, "MlpPolicy", 256, ON | {"target_kl": 1e-4, "learning_rate": 3e-3}),  # a lane halts the others
    "uneven": (PPO, "MlpPolicy", 1, ON | {"n_steps": 306, "batch_size": 301}),  # the last minibatch has five rows
    "parts": (PPO, "MlpPolicy", 1, ON | {"n_steps": 530, "batch_size": 530}),  # gradients add up four blocks
    "lstm": (PPO, "MlpLstmPolicy", 256, ON | {"max_seq_len": 20, "policy_kwargs": NETWORK | {"lstm_hidden_size": 12}}),
    "dropout": (PPO, "MlpPolicy", 256, ON | {"policy_kwargs": NETWORK | {"features_extractor_class": Regularised}}),
    "trpo": (TRPO, "MlpPolicy", 100, {"n_steps": 100, "n_critic_updates": 2, "policy_kwargs": NETWORK}),
    "sac": (SAC, "MlpPolicy", 48, OFF),
    "rainbow": (Rainbow, "MlpPolicy", 60, OFF),
}


def train(name):
    algorithm, policy, steps, settings = RUNS[name]
    env = "CartPole-v1" if algorithm is Rainbow else "Pendulum-v1"
    with algorithm(policy, env, engine="fused", seed=0, **settings) as model:
        model.learn(steps)
    logged = {key: value for key, value in model.logger.name_to_value.items() if key.startswith("train/")}
    state = model.parts.state_dict()
    return {"updates": model.num_updates, "weights": state["weights"], "optimisers": state["optimisers"]} | logged


@functools.cache
def in_sequence(name):
    """The result with every operation whole, in the order of the trace."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembly, "best_schedule", lambda ops, *_: schedule.in_sequence(ops))
        return train(name)


def by_branches(ops, rows, n_lanes, n_steps):
    return schedule._by_branches(schedule._tasks(ops, rows, 1, 1), n_lanes)


def in_blocks(ops, rows, n_lanes, n_steps):
    n_blocks = min(2 * n_lanes, rows)
    return schedule._in_blocks(schedule._tasks(ops, rows, n_blocks, n_lanes), n_blocks, n_lanes)


def assert_same_bits_on(n_lanes, name, way, monkeypatch):
    """Returns the most lanes that had instructions in one program."""
    expected, busy_lanes, threads, work = in_sequence(name), [1], {threading.get_ident()}, lanes.work

    def watched_work(own, board, code, segments, n_steps):
        threads.add(threading.get_ident())
        busy_lanes.append(np.count_nonzero(segments[:, 0, lanes.END] > segments[:, 0, lanes.FIRST]))
        work(own, board, code, segments, n_steps)

    for cost in (
        "_SIGNAL",
        "_HANDOVER",
        "_TRANSFER",
        "_WAKING",
        "_OVERHEAD",
    ):  # so that these small networks repay threads
        monkeypatch.setattr(schedule, cost, 0.0)
    monkeypatch.setattr(schedule, "_WORTH_SPLITTING", 1.0)
    monkeypatch.setattr(assembly, "best_schedule", way)
    monkeypatch.setattr(lanes, "most_lanes", lambda: n_lanes)
    monkeypatch.setattr(lanes, "work", watched_work)
    np.testing.assert_equal(train(name), expected)
    assert expected["updates"] > 0
    assert (len(threads) > 1) == (n_lanes > 1)
    return max(busy_lanes)


@pytest.mark.parametrize(
    ("way", "n_lanes"),
    [(in_blocks, 1), *((way, n_lanes) for way in (by_branches, in_blocks) for n_lanes in (2, 3, 8))],
)
@pytest.mark.parametrize("name", ["ppo", "stopped", "uneven", "lstm", "sac"])
def test_every_schedule_gives_the_bits_of_one_thread(name, way, n_lanes, monkeypatch):
    assert assert_same_bits_on(n_lanes, name, way, monkeypatch) == n_lanes


@pytest.mark.parametrize("way", [by_branches, in_blocks])
@pytest.mark.parametrize("name", ["dropout", "trpo", "rainbow", "parts"])
def test_so_do_random_numbers_running_statistics_second_derivatives_and_partial_sums(name, way, monkeypatch):
    assert assert_same_bits_on(3, name, way, monkeypatch) == 3


@pytest.mark.parametrize("n_lanes", [1, 2, 3, 8])
def test_the_chosen_schedule_uses_more_lanes_where_they_cost_nothing(n_lanes, monkeypatch):
    assert min(n_lanes, 2) <= assert_same_bits_on(n_lanes, "uneven", schedule.best_schedule, monkeypatch) <= n_lanes


def test_target_kl_stops_both_updates_midway():
    assert 2 <= in_sequence("stopped")["updates"] < 6 < in_sequence("ppo")["updates"]


@pytest.mark.parametrize(("limit", "expected"), [("", 4), ("2", 2), ("9", 4), ("0", 1), ("many", 4)])
def test_omp_num_threads_limits_the_lanes(limit, expected, monkeypatch):
    monkeypatch.setattr(lanes, "usable_cores", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert lanes.most_lanes() == expected
