"""`backend="auto"` moves environments when that repays, and never so that a script means something else."""

import dataclasses
import enum
import functools
import itertools
import math
import os
import time
from typing import NamedTuple

import numpy as np
import pytest
import reachable
from reachable import Ageing, Configured, Levelled, PaidGlobally, Stored, Unseeded, only_in, pendulum
from toys import Counter, assert_same_weights, zeros
from worlds import pairs

from rollick import A2C, PPO, Episodes, Sampler, Steps, make_vec_env
from rollick.sampling import auto
from rollick.sampling.ties import Ties

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


@pytest.fixture
def processes_repay(monkeypatch):
    """A function that says whether they do from now on, in place of any timing."""
    monkeypatch.setattr(auto, "usable_cores", lambda: 2)
    monkeypatch.setattr(auto, "_WINDOW_SECONDS", 1e-9)
    return lambda repay: monkeypatch.setattr(auto, "_START_SECONDS", -math.inf if repay else math.inf)


def rewards(rollout):
    return [trajectory["reward"].tolist() for trajectory in rollout]


def test_an_early_move_keeps_state_that_outlasts_episodes(processes_repay):
    processes_repay(True)
    with Sampler(Ageing, 2, seed=0) as sampler:
        rollout = sampler.collect(zeros, Episodes(3))
        assert sampler.backend == "process"
    assert rewards(rollout) == [[1, 1, 1, 2, 2, 2, 3, 3, 3]] * 2
    assert [episode.env for episode in rollout.episodes] == [0, 1] * 3


def test_a_loop_of_short_runs_moves_late_with_its_changes_and_the_same_bits(processes_repay):
    def train(backend):
        processes_repay(False)
        with PPO("MlpPolicy", pendulum, n_envs=2, n_steps=32, backend=backend, **SMALL) as model:
            model.learn(64).get_env().set_attr("g", 3.0)
            backends = [model.learn(64).backend]
            processes_repay(True)
            backends += [model.learn(64).backend, model.learn(64).backend]
        return model, backends

    model, backends = train("auto")
    assert backends == ["inline", "process", "process"]
    assert_same_weights(model, train("inline")[0])


def test_a_late_move_that_would_lose_state_is_not_made(processes_repay):
    processes_repay(False)
    with Sampler(Ageing, 2, seed=0) as sampler:
        for _ in range(2):
            sampler.collect(zeros, Steps(6))
        processes_repay(True)
        assert rewards(sampler.collect(zeros, Steps(4))) == [[5, 5, 5, 6]] * 2
        assert sampler.backend == "inline"
        assert "likely to be faster, but environment 0" in sampler.backend_reason


def test_they_come_back_when_the_script_edits_what_they_read(processes_repay, monkeypatch):
    processes_repay(True)
    with Sampler(PaidGlobally, 2, seed=0) as sampler:
        sampler.collect(zeros, Steps(6))
        assert sampler.backend == "process"
        monkeypatch.setitem(reachable.PAY, "bonus", 5.0)
        with pytest.warns(UserWarning, match="changed 'PAY'"):
            assert rewards(sampler.collect(zeros, Steps(2))) == [[5, 5]] * 2


@pytest.mark.filterwarnings("error")
def test_they_come_back_exactly_when_the_script_wants_the_instances(processes_repay):
    processes_repay(True)
    envs = make_vec_env(Levelled, 2)
    with A2C("MlpPolicy", envs, n_steps=7, **SMALL) as model:
        envs.env_method("harder", 2.0)
        assert model.learn(14).backend == "process"
        assert [(env.level, env.count) for env in envs.envs] == [(2, 3)] * 2
        assert model.learn(14).backend == "inline"


def test_environments_that_fail_elsewhere_come_back(processes_repay):
    processes_repay(True)
    with Sampler(functools.partial(only_in, os.getpid()), 2) as sampler:
        assert pairs(sampler.collect(zeros, Steps(7))[1])[3:] == [(0, 1), (1, 2), (2, 3), (0, 1)]
        assert sampler.backend == "inline"
        assert "no licence here" in sampler.backend_reason


def test_no_episode_is_pieced_together_from_two_environments(processes_repay):
    processes_repay(True)
    with Sampler(Unseeded, 2) as sampler:
        for trajectory in sampler.collect(zeros, Steps(9)):
            np.testing.assert_array_equal(trajectory["next_obs"], trajectory["obs"] + 1)


def test_a_waiting_environment_is_made_on_the_thread_that_steps_it():
    with Sampler(Stored, 3) as sampler:
        assert pairs(sampler.collect(zeros, Steps(5))[2]) == [(0, 1), (1, 2), (2, 3), (0, 1), (1, 2)]
        assert sampler.backend == "thread"


def test_a_busy_processor_is_not_taken_for_waiting(processes_repay, monkeypatch):
    """The wall time is long and the processor time nil, but the thread never gave way by itself."""
    processes_repay(False)
    monkeypatch.setattr(auto, "_SLOW_STEP_SECONDS", 0)
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    with Sampler(Counter, 8) as sampler:
        sampler.collect(zeros, Steps(8))
        assert sampler.backend == "inline"


def test_a_factory_that_hands_out_ports_is_called_once_for_each(processes_repay):
    processes_repay(True)
    ports = [1, 2, 3]
    envs = make_vec_env(lambda: Counter(ports.pop()), 3)
    assert envs.action_space.n == 2
    with A2C("MlpPolicy", envs, **SMALL) as model:
        assert model.learn(30).backend == "inline"
        assert envs.get_attr("length") == [3, 2, 1]


def with_sink():
    seen = []

    class Logging(Counter):
        def close(self):
            seen.append(self.count)

    return Logging


def with_counter():
    class Numbered(Counter):
        made = 0

        def __init__(self):
            Numbered.made += 1

    return Numbered


def with_iterator():
    numbers = itertools.count(1)
    return lambda: Counter(next(numbers))


def with_dataclass():
    @dataclasses.dataclass
    class Shelf:
        length: int

    return lambda: Configured(Shelf(5))


class Side(enum.Enum):
    LEFT = 1


class Place(NamedTuple):
    side: Side


class Placed(Counter):
    def reset(self, **arguments):
        self.place = Place(Side.LEFT)
        return super().reset(**arguments)


def with_constants():
    sizes = {"length": 5}
    prices = np.arange(9.0)
    return lambda: Configured((sizes["length"], prices))


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (functools.partial(Configured, config={"level": 1}), "the dict 'config'"),
        (with_sink(), "the list 'seen'"),
        (with_counter(), "'Numbered', which changes"),
        (with_iterator(), "count 'numbers'"),
        (with_constants(), None),
        (with_dataclass(), None),
        (Placed, None),
        (PaidGlobally, None),
        (pendulum, None),
    ],
)
def test_what_ties_environments_to_the_script(factory, reason):
    ties = Ties([factory])
    envs = [factory(), factory()]
    ties.note_envs(envs)
    found = ties.reason_to_stay(envs)
    assert found is None if reason is None else reason in found


def test_an_object_that_the_script_got_from_them_keeps_them_inline(processes_repay):
    processes_repay(True)
    with A2C("MlpPolicy", lambda: Configured({"level": 1}), n_envs=2, **SMALL) as model:
        config = model.get_env().get_attr("config")[0]
        model.learn(20)
        config["level"] = 2
        assert model.get_env().get_attr("config") == [{"level": 2}, {"level": 1}]


def test_an_edit_of_a_copy_is_not_lost_in_silence(processes_repay):
    processes_repay(True)
    with A2C("MlpPolicy", lambda: Configured({"level": 1}), n_envs=2, **SMALL) as model:
        config = model.learn(20).get_env().get_attr("config")[0]
        config["level"] = 2
        with pytest.warns(UserWarning, match="its copy of the attributes .'config'"):
            model.learn(10)
