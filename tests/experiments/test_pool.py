"""The pool of processes, with tasks that stand in for trainings."""

import os
import signal
import sys
import threading
import time
import warnings

import gymnasium
import psutil
import pytest
import torch

from rollick.errors import ConfigError
from rollick.experiments.pool import Failed, Finished, Reported, Started, open_pool


@pytest.fixture(scope="module")
def pool():
    with open_pool(n_jobs=1) as pool:
        yield pool


def drained(pool):
    events = []
    while pool.n_unfinished:
        events += pool.wait()
    return events


def test_tasks_run_in_order_in_one_process_and_report(pool):
    def task(report):
        assert report("half")
        return os.getpid()

    pool.submit("a", task)
    pool.submit(("b", 1), task)
    events = drained(pool)
    pid = events[2].value
    assert pid != os.getpid()
    assert [type(event) for event in events] == [Started, Reported, Finished] * 2
    assert events == [("a",), ("a", "half"), ("a", pid), (("b", 1),), (("b", 1), "half"), (("b", 1), pid)]


def test_a_task_stops_when_asked_and_the_next_does_not(pool):
    def endless(report):
        while report(None):
            time.sleep(0.01)
        return "stopped"

    pool.submit("endless", endless)
    pool.submit("dropped", endless)
    pool.submit("next", lambda report: report(None))
    pool.stop("dropped")
    pool.stop("endless")
    ends = [event for event in drained(pool) if isinstance(event, Finished)]
    assert ends == [("endless", "stopped"), ("next", True)]


def test_a_task_finds_the_registrations_folder_and_threads_of_its_maker(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(gymnasium.registry, "Late-v0", gymnasium.envs.registration.EnvSpec("Late-v0", "late:Late"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    pool.submit(0, lambda report: ("Late-v0" in gymnasium.registry, os.getcwd(), torch.get_num_threads()))
    assert drained(pool)[-1].value == (True, str(tmp_path), 3)


def test_a_warning_is_repeated_once(pool):
    for key in range(2):
        pool.submit(key, lambda report: warnings.warn("mind the gap", stacklevel=1))
    with pytest.warns(UserWarning, match="mind the gap") as caught:
        drained(pool)
    assert len(caught) == 1


def test_what_cannot_be_sent_is_refused(pool):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="can't be sent"):
        pool.submit(0, lambda report: lock)


def test_an_error_or_a_death_fails_only_its_task(pool):
    pool.submit("raises", lambda report: 1 / 0)
    pool.submit("dies", lambda report: os.kill(os.getpid(), signal.SIGKILL))
    pool.submit("lives", lambda report: 7)
    raises, dies, lives = [event for event in drained(pool) if not isinstance(event, Started)]
    assert raises.error == "ZeroDivisionError: division by zero"
    assert "in <lambda>" in raises.details
    assert dies == Failed("dies", "Its process was killed by signal 9 (SIGKILL).")
    assert lives == Finished("lives", 7)


def test_closing_lets_a_task_save_and_then_ends_its_process(pool, tmp_path):
    def task(report):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            report(os.getpid())
            time.sleep(600)
        finally:
            time.sleep(0.2)
            (tmp_path / "saved").touch()

    pool.submit(0, task)
    reports = []
    while not reports:
        reports = [event for event in pool.wait() if isinstance(event, Reported)]
    pool.close()
    assert (tmp_path / "saved").exists()
    assert not psutil.pid_exists(reports[0].value)
