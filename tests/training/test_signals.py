"""Whole processes that are interrupted or killed."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from faults import Drift
from toys import assert_same_weights

from rollick import DQN, PPO, Callback

SCRIPT = """
import ctypes, time
import faults, rollick

class Stalling(faults.Drift):
    calls = 0

    def step(self, action):
        self.calls += 1
        if self.calls == 25:
            print("stalled", flush=True)
            ctypes.PyDLL(None).sleep(600)  # which keeps the GIL
        return super().step(action)

class Slow(rollick.Callback):
    def on_update(self, update):
        time.sleep(0.6)

model = rollick.PPO("MlpPolicy", [faults.Drift, Stalling], n_steps=10, backend="process", n_workers=2, seed=0)
model.learn(100, Slow(), checkpoint_dir="run")
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_in_a_stalled_round_ends_every_process(number, code):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    shared_before = set(Path("/dev/shm").glob("*rollick*"))
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=env, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "stalled\n"
            workers = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(number)
            assert run.wait(60) == code
        finally:
            run.kill()
    assert len(workers) == 2
    assert [worker for worker in psutil.wait_procs(workers, 5)[1] if worker.status() != psutil.STATUS_ZOMBIE] == []
    assert set(Path("/dev/shm").glob("*rollick*")) == shared_before
    saved = [path.name for path in Path("run").glob("*.zip")]
    assert saved == ([] if number == signal.SIGKILL else ["checkpoint-000000000040.zip"])
    with PPO("MlpPolicy", Drift, n_envs=2, n_steps=10, seed=0) as alone, PPO(n_envs=2, n_steps=10, seed=0) as resumed:
        assert_same_weights(alone.learn(100), resumed.learn(100, env=Drift, checkpoint_dir="run"))


@pytest.fixture(autouse=True)
def _default_sigterm():
    """A Ray cluster of an earlier test leaves a handler behind."""
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, before)


class Sender(Callback):
    def __init__(self, number, event):
        self.number = number
        setattr(self, event, self.send)

    def send(self, *payload):
        if self.model.num_timesteps == self.at:
            signal.raise_signal(self.number)

    at = 160


@pytest.mark.parametrize("event", ["on_rollout_start", "on_rollout_end", "on_update"])
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_in_a_quick_round_saves_and_restores_the_handlers(event, number, error):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with DQN("MlpPolicy", "CartPole-v1", seed=0) as alone, DQN("MlpPolicy", "CartPole-v1", seed=0) as model:
        alone.learn(300)
        with pytest.raises(error):
            model.learn(300, Sender(number, event), checkpoint_dir="run")
        (saved,) = Path("run").glob("*.zip")
        assert 156 <= int(saved.stem.partition("-")[2]) <= 164
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
        assert_same_weights(alone, model.learn(300, checkpoint_dir="run"))


def test_a_handler_of_the_users_runs_after_the_save():
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(len(list(Path("run").glob("*.zip")))))
    try:
        with DQN("MlpPolicy", "CartPole-v1", seed=0) as model:
            model.learn(300, Sender(signal.SIGTERM, "on_update"), checkpoint_dir="run")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, model.num_timesteps) == ([1], 160)


def test_an_update_that_is_cut_is_undone():
    class Cutter(torch.optim.Adam):
        def step(self):
            super().step()
            signal.raise_signal(signal.SIGINT)

    make = functools.partial(
        PPO, "MlpPolicy", "CartPole-v1", n_steps=64, policy_kwargs={"optimizer_class": Cutter}, seed=0
    )
    with make() as model, make() as untouched:
        with pytest.raises(KeyboardInterrupt):
            model.learn(64, checkpoint_dir="run")
        assert_same_weights(model, untouched)
        assert (model.num_timesteps, model.num_updates) == (0, 0)


def test_a_signal_to_the_workers_too_still_saves():
    class Scheduler(Sender):
        def send(self, *payload):
            for link in (
                self.model.parts.environments.sampler.storage.backend.links
                if self.model.num_timesteps == self.at
                else ()
            ):
                link.process.terminate()
            super().send()

    with DQN("MlpPolicy", "CartPole-v1", backend="process", seed=0) as model, pytest.raises(SystemExit):
        model.learn(300, Scheduler(signal.SIGTERM, "on_rollout_start"), checkpoint_dir="run")
    assert [path.name for path in Path("run").glob("*.zip")] == ["checkpoint-000000000164.zip"]
