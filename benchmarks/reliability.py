"""What reliability costs: `python benchmarks/reliability.py [memory] [checkpoints] [faults]`."""

import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from rollick import DQN, PPO, Callback, EnvError
from rollick.persistence.folder import CheckpointFolder
from rollick.training import checkpoints
from rollick.training.launch import RunArguments, running


class Gauge(Callback):
    """The resident megabytes of this process and its workers, after every million steps."""

    def __init__(self):
        self.readings = []

    def on_update(self, update):
        if self.model.num_timesteps // 1_000_000 > len(self.readings):
            family = [psutil.Process(), *psutil.Process().children()]
            self.readings.append(round(sum(process.memory_info().rss for process in family) / 1e6, 1))


def memory():
    runs = {
        "PPO on 2 processes": lambda: PPO(
            "MlpPolicy", "CartPole-v1", n_envs=64, n_steps=128, batch_size=2048, n_epochs=4, max_restarts=1, seed=0
        ),
        "prioritised DQN": lambda: DQN(
            "MlpPolicy",
            "CartPole-v1",
            n_envs=16,
            buffer_size=200_000,
            prioritized_replay=True,
            backend="inline",
            seed=0,
        ),
    }
    for name, make in runs.items():
        with make() as model, tempfile.TemporaryDirectory() as folder:
            model.learn(5_000_000, gauge := Gauge(), checkpoint_dir=folder, checkpoint_every=250_000)
        print(f"{name}: {gauge.readings} MB after each million steps", flush=True)


def checkpoint_cost():
    """One checkpoint's time, as a share of a minute."""
    runs = {
        "PPO, HalfCheetah, 16 environments": (PPO, "MlpPolicy", "HalfCheetah-v5", 8192, {"n_envs": 16, "n_steps": 256}),
        "CNN PPO, Pong, 8 environments": (
            PPO,
            "CnnPolicy",
            "ALE/Pong-v5",
            128,
            {"n_envs": 8, "n_steps": 16, "n_epochs": 1},
        ),
        "DQN, CartPole, a million rows in replay": (
            DQN,
            "MlpPolicy",
            "CartPole-v1",
            1_000_000,
            {"n_envs": 16, "train_freq": 64},
        ),
    }
    for name, (algorithm, policy, env, steps, settings) in runs.items():
        with (
            algorithm(policy, env, seed=0, **settings) as model,
            running(model, RunArguments(total_timesteps=steps, log_interval=None)) as run,
            tempfile.TemporaryDirectory() as path,
        ):
            run.take_all_rounds()
            seconds = []
            for number in range(5):
                started = time.perf_counter()
                CheckpointFolder(Path(path)).write(checkpoints.capture(run), number)
                seconds.append(time.perf_counter() - started)
            size, middle = max(Path(path).iterdir()).stat().st_size, sorted(seconds)[2]
        print(f"{name}: {size / 1e6:.1f} MB in {middle:.3f} s, {middle / 60:.2%} of a minute", flush=True)


def faults():
    """The seconds from a kill or a Ctrl-C to the error, with every worker gone."""
    for name, expected in (("a worker's death", EnvError), ("Ctrl-C, with a checkpoint", KeyboardInterrupt)):
        with (
            PPO("MlpPolicy", "HalfCheetah-v5", n_envs=16, backend="process") as model,
            tempfile.TemporaryDirectory() as folder,
        ):
            model.learn(1)
            worker = psutil.Process().children()[-1]
            target = (worker.pid, signal.SIGKILL) if expected is EnvError else (os.getpid(), signal.SIGINT)
            threading.Timer(0.3, os.kill, target).start()
            started = time.perf_counter() + 0.3
            try:
                model.learn(10**9, checkpoint_dir=folder)
            except expected:
                model.close()
                print(f"{name}: {time.perf_counter() - started:.2f} s", flush=True)


if __name__ == "__main__":
    parts = {"memory": memory, "checkpoints": checkpoint_cost, "faults": faults}
    for part in [parts[name] for name in sys.argv[1:] or parts]:
        part()
