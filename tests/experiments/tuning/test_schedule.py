"""The decisions of a search, on a simulated pool and clock. No agent is trained here."""

import dataclasses
import functools
import json
import math
import types
from pathlib import Path

import numpy as np
import pytest
from toys import Counter

import rollick
from rollick.errors import CheckpointError, ConfigError, RollickError
from rollick.experiments.pool import Failed, Finished, Reported
from rollick.experiments.tuning import api, ledger, schedule, search
from rollick.experiments.tuning.ledger import Record
from rollick.experiments.tuning.runs import LOOKS, Goal, Outcome, Progress

SPACE = {"replace": True, "gamma": {"low": 0.5, "high": 1.0}, "n_epochs": {"low": 1, "high": 30}}
OVERHEAD = 1.0
TICK = 0.5


def quality(settings):
    return -100 * abs(settings["gamma"] - 0.7)


def noisy_quality(settings, share):
    luck = np.random.default_rng([settings["seed"], int(settings["gamma"] * 1e6), settings["n_epochs"]]).normal()
    return quality(settings) + luck - 10 * (1 - share)


class SimulatedPool:
    """A run makes 100,000 / n_epochs steps a second, and `score(settings, share done)` says how good it is."""

    def __init__(self, score=noisy_quality, n_jobs=2, killed_at=math.inf, hangs=lambda settings: False):
        self.score = score
        self.n_jobs = n_jobs
        self.killed_at = killed_at
        self.hangs = hangs
        self.now = 0.0
        self.tasks = []
        self.running = {}
        self.stopped = set()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def close(self):
        pass

    def submit(self, key, task):
        assert len(self.running) < self.n_jobs
        self.tasks.append(task)
        self.running[key] = (task, self.now)

    def stop(self, key):
        self.stopped.add(key)

    def wait(self):
        self.now += TICK
        if self.now > self.killed_at:
            raise KeyboardInterrupt
        running = {key: run for key, run in self.running.items() if not self.hangs(run[0].plan.settings)}
        events = [self.event(key, *run) for key, run in running.items()]
        for event in events:
            if not isinstance(event, Reported):
                del self.running[event.key]
        return events

    def event(self, key, task, started):
        settings = task.plan.settings
        rate = 100_000 / settings["n_epochs"]
        total = task.plan.total_timesteps if task.seconds is None else round(rate * task.seconds)
        seconds = min(max(self.now - started - OVERHEAD, 0), total / rate)
        share = seconds / (total / rate)
        try:
            score = self.score(settings, share)
        except FloatingPointError as error:
            return Failed(key, str(error), "a traceback")
        looks = () if task.confirms else tuple(self.score(settings, look) for look in LOOKS if look <= share)
        progress = Progress(total, round(share * total), seconds, looks)
        reached = task.goal.threshold is not None and seconds > 0 and score >= task.goal.threshold
        if share == 1 or reached:
            agent = f"{settings['gamma']} {settings['seed']}".encode() if task.confirms else None
            return Finished(key, Outcome(progress, score, reached, OVERHEAD, agent))
        return Finished(key, Outcome(progress)) if key in self.stopped else Reported(key, progress)


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda handle: None)

    def run(pool, **arguments):
        monkeypatch.setattr(api, "open_pool", lambda *_: pool)
        monkeypatch.setattr(schedule, "time", types.SimpleNamespace(monotonic=lambda: pool.now))
        request = api.Request
        with monkeypatch.context() as patch:
            patch.setattr(api, "Request", lambda **given: request(**given, started=0.0))
            usual = {"minutes": 10, "space": SPACE, "seed": 0, "out": "out", "preset": False, "progress_bar": False}
            return rollick.tune(**({"env": "CartPole-v1"} | usual | arguments))

    return run


def records():
    return [json.loads(path.read_text()) for path in sorted(Path("out/trials").glob("*.json"))]


def summary():
    return json.loads(Path("out/summary.json").read_text())


def test_a_search_starts_from_the_defaults_prunes_repeats_and_confirms_in_time(tune, capsys):
    pool = SimulatedPool()
    result = tune(pool, progress_bar=True)
    assert 540 < pool.now == result.seconds == summary()["seconds"] <= 600
    assert "left" in capsys.readouterr().out
    assert [(task.plan.settings["gamma"], task.plan.settings["n_epochs"]) for task in pool.tasks[:2]] == [
        (0.99, 10),
        (0.75, 16),
    ]
    assert abs(result.settings["gamma"] - 0.7) < 0.02

    searched = [record for record in records() if not record["confirms"]]
    pruned = [record for record in searched if record["ending"] == "pruned"]
    assert len(pruned) > 5
    assert all(record["steps"] < record["total"] for record in pruned)
    repeated = [quality(record["settings"]) for record in searched if record["seed"] > 0]
    assert len(repeated) >= 3
    assert np.mean(repeated) > np.mean([quality(record["settings"]) for record in searched])

    assert len(result.finalists) == 4
    assert result.finalists[-1].name == "defaults"
    assert all(finalist.seeds == [100, 101, 102, 103, 104] for finalist in result.finalists)
    settings = {"n_epochs": 10} | result.settings
    fresh = {seed: noisy_quality(settings | {"seed": seed}, 1) for seed in range(100, 105)}
    assert result.confirmed == summary()["confirmed"] == pytest.approx(np.mean(sorted(fresh.values())[1:4]))
    assert summary()["agent_seed"] == max(fresh, key=fresh.get)
    assert result.agent.read_text() == f"{settings['gamma']} {summary()['agent_seed']}"
    assert result.steps == round(100_000 / settings["n_epochs"] * 1200 / 56)


def test_a_winner_by_luck_is_not_reported(tune):
    def score(settings, share):
        if settings["gamma"] == 0.99:
            return 5.0
        return 1000.0 if settings["seed"] < 100 else 1.0

    result = tune(SimulatedPool(score), minutes=3)
    assert (result.confirmed, result.settings) == (5.0, {})
    assert "No settings did better than the defaults" in str(result)
    assert "1000.0" not in Path("out/summary.json").read_text()


def test_the_least_time_to_a_threshold(tune):
    def score(settings, share):  # few epochs get there soonest, and many would end highest
        return share * 1000 / settings["n_epochs"] if share < 1 else 100 + settings["n_epochs"]

    result = tune(SimulatedPool(score), threshold=100, minutes=4)
    winner = result.finalists[0]
    assert result.settings["n_epochs"] <= 2
    assert winner.seconds_to_threshold == summary()["seconds_to_threshold"] == np.median(winner.times)
    assert winner.seconds_to_threshold < result.finalists[-1].seconds_to_threshold / 3
    assert "Confirmed time to 100" in str(result)


@pytest.mark.parametrize("n_jobs", [1, 2, 8])
def test_the_time_holds_with_fixed_steps_and_slow_settings(tune, n_jobs):
    pool = SimulatedPool(lambda settings, share: float(settings["n_epochs"]), n_jobs)  # the slowest would be best
    space = SPACE | {"n_epochs": {"low": 1, "high": 100_000, "log": True}}
    result = tune(pool, steps=30_000, space=space, minutes=3)
    assert pool.now <= 180
    assert {task.plan.total_timesteps for task in pool.tasks} == {30_000}
    assert summary()["runs"]["too slow"] > 0
    assert len(result.finalists[0].seeds) >= 3
    assert len({tuple(finalist.seeds) for finalist in result.finalists}) == 1


def test_runs_that_are_too_long_for_the_time_are_refused_early(tune):
    pool = SimulatedPool()
    with pytest.raises(ConfigError, match=r"10,000,000 steps takes about 16 min 40 s"):
        tune(pool, steps=1e7)
    assert pool.now < 100


def test_a_run_that_hangs_costs_only_its_job(tune):
    pool = SimulatedPool(n_jobs=4, hangs=lambda settings: settings["gamma"] == 0.75 and settings["n_epochs"] == 16)
    assert len(tune(pool, minutes=3).finalists[0].seeds) >= 3
    assert pool.now <= 180


def test_without_a_confirmed_run_there_is_no_figure_and_more_time_gives_one(tune):
    with pytest.raises(RollickError, match="no figure to report"):
        tune(SimulatedPool(hangs=lambda settings: settings["seed"] >= 100), minutes=1)
    assert not Path("out/summary.json").exists()
    assert len(tune(SimulatedPool(), minutes=2).finalists[0].seeds) == 5


def test_failed_runs_are_recorded_and_never_win(tune):
    def score(settings, share):
        if settings["gamma"] < 0.72 and (share > 0.1 if settings["n_epochs"] % 2 else settings["seed"] > 0):
            raise FloatingPointError("It diverged.")
        return noisy_quality(settings, share)

    result = tune(SimulatedPool(score))
    assert result.settings["gamma"] >= 0.72
    assert {failure["error"] for failure in summary()["failures"]} == {"It diverged."}
    assert summary()["runs"]["failed"] == len(summary()["failures"]) > 0
    assert "It diverged." in str(result)


def test_the_verdict_names_settings_that_lost_only_by_failing(tune):
    def score(settings, share):
        if settings["gamma"] == 0.7 and settings["seed"] == 101:
            raise FloatingPointError("It diverged.")
        return quality(settings)

    tune(SimulatedPool(score), space={"replace": True, "gamma": [0.7, 0.99]})
    assert summary()["verdict"].endswith("but failed on more seeds: candidate 1. The defaults win.")
    assert [len(each["agents"]) for each in summary()["finalists"]] == [5, 4]


def test_a_search_in_which_all_runs_fail_ends_soon_and_leaves_its_folder_usable(tune):
    def score(settings, share):
        raise FloatingPointError("No licence.")

    pool = SimulatedPool(score)
    with pytest.raises(RollickError, match=r"have all failed\. The first: No licence"):
        tune(pool)
    assert pool.now < 10
    tune(SimulatedPool(), minutes=1, seed=1)
    assert summary()["failures"] == []


@pytest.mark.parametrize("killed_at", [60, 150])  # in the search, and in the confirmation
def test_a_killed_search_goes_on_and_repeats_no_run(tune, killed_at):
    with pytest.raises(KeyboardInterrupt):
        tune(SimulatedPool(killed_at=killed_at), minutes=3, seed=7)
    before = records()
    assert any(record["confirms"] for record in before) == (killed_at == 150)
    pool = SimulatedPool()
    result = tune(pool, minutes=3, seed=None)
    assert all(record in records() for record in before)
    assert len(records()) == len(before) + len(pool.tasks) - len(pool.running)
    assert result.seconds == max(record["clock"] for record in before) + pool.now <= 180
    assert result.finalists[0].seeds[0] == 107

    idle = SimulatedPool()
    assert tune(idle, minutes=3, seed=7) == result
    assert tune(idle, minutes=1, seed=7) == result
    assert tune(idle, minutes=1.1, seed=7).finalists == result.finalists
    assert idle.tasks == []
    assert 240 < tune(SimulatedPool(), minutes=5, seed=7).seconds <= 300
    assert summary()["candidates"] > len({record["candidate"] for record in before})


def test_a_folder_serves_one_search(tune):
    tune(SimulatedPool(), minutes=1)
    for other in ({"seed": 1}, {"steps": 10}, {"n_envs": 3}, {"space": SPACE | {"gamma": [0.5, 0.6]}}):
        with pytest.raises(ConfigError, match="can't go on with"):
            tune(SimulatedPool(), minutes=1, **other)
    with pytest.raises(ConfigError, match="neither empty nor the folder of a search"):
        tune(SimulatedPool(), out="out/trials")
    with ledger.claimed(Path("out")), pytest.raises(CheckpointError, match="Another search"):
        tune(SimulatedPool(), minutes=1)


def test_a_search_does_not_go_on_in_an_environment_of_another_factory(tune):
    result = tune(SimulatedPool(), minutes=1, env=functools.partial(Counter, length=4))
    assert tune(SimulatedPool(), minutes=1, env=functools.partial(Counter, length=4)) == result
    with pytest.raises(ConfigError, match="has the environment's factory or arguments="):
        tune(SimulatedPool(), minutes=1, env=functools.partial(Counter, length=5))


def test_a_small_space_is_tried_once_and_ends_early(tune):
    pool = SimulatedPool()
    tune(pool, space={"replace": True, "gamma": [0.6, 0.7, 0.99], "n_epochs": [5, 10]}, steps=20_000)
    first_runs = [task.plan.settings for task in pool.tasks if task.plan.settings["seed"] == 0]
    tried = sorted((settings["gamma"], settings["n_epochs"]) for settings in first_runs)
    assert tried == [(gamma, n_epochs) for gamma in (0.6, 0.7, 0.99) for n_epochs in (5, 10)]
    assert pool.now < 100


def test_on_a_plateau_the_whole_space_is_drawn_from_and_nothing_is_pruned_or_repeated(tune):
    tune(SimulatedPool(lambda settings, share: -200.0))
    searched = [record for record in records() if not record["confirms"]]
    assert {(record["ending"], record["seed"]) for record in searched} == {("finished", 0)}
    assert np.std([record["settings"]["gamma"] for record in searched[10:]]) > 0.1  # of a uniform draw, 0.14


def finished(score, looks=()):
    return Record(1, False, 0, {}, {}, "finished", clock=0.0, score=score, looks=list(looks))


@pytest.mark.parametrize(
    ("rivals", "own", "is_behind"),
    [
        ([5, 6], 0, False),  # too few
        ([1, 2, 3, 4, 5], 2.5, False),  # 3 of 5 are ahead
        ([1, 2, 3, 4, 5], 2, True),  # 3.5 of 5
        ([0, 0, 0, 0, 9], 0, False),
        ([0, 0, 0, 9, 9], 0, True),  # 2 and three halves of 5
    ],
)
def test_who_is_pruned_at_the_first_look(rivals, own, is_behind):
    for sign, goal in ((1, Goal()), (-1, Goal("cost", minimize=True))):
        searched = {number: [finished(0.0, [sign * look])] for number, look in enumerate(rivals)}
        assert search.is_behind(Progress(100, 25, 1.0, (sign * own,)), searched, goal) == is_behind


def test_leaders_go_by_their_mean_and_then_by_how_soon_they_learnt():
    searched = {
        0: [finished(500.0, [500])],  # the defaults are confirmed anyway
        1: [finished(500.0), finished(100.0)],
        2: [finished(500.0, [10])],
        3: [finished(500.0, [400])],
        4: [finished(500.0), dataclasses.replace(finished(None), ending="failed")],
        5: [dataclasses.replace(finished(None, [500]), ending="pruned")],
    }
    assert search.leaders(searched, Goal()) == [3, 2, 1]
    assert search.leaders(searched, Goal("cost", minimize=True)) == [1, 2, 3]
