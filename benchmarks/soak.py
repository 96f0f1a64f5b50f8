"""Kill workers and whole runs at random moments, and compare the final weights with those of runs left alone.

    python benchmarks/soak.py [--trials 100] [--seed 0] [--jobs N] [--only NAME ...]

Each trial is one run with one kill: SIGKILL to a worker, or SIGKILL, SIGTERM or SIGINT to the whole run, which is then
started again. The seed decides the moment. The script needs `fork`, which spares each run the import of torch.
"""

import argparse
import collections
import contextlib
import functools
import hashlib
import importlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from bits import FlipBits
from custom import PenalisedPPO

from rollick import DQN, PPO, SAC, Callback
from rollick.machine import usable_cores

ON = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "normalize": True}
OFF = {"learning_starts": 50, "batch_size": 16, "buffer_size": 400, "policy_kwargs": {"net_arch": [16]}}
RUNS = {
    "ppo": (PPO, "MlpPolicy", "CartPole-v1", 6400, ON | {"frame_stack": 2}),
    "lstm": (PPO, "MlpLstmPolicy", "CartPole-v1", 1536, ON | {"policy_kwargs": {"lstm_hidden_size": 8}}),
    "dqn": (DQN, "MlpPolicy", "CartPole-v1", 3200, OFF | {"prioritized_replay": True, "n_steps": 3}),
    "sac": (SAC, "MlpPolicy", "Pendulum-v1", 1000, OFF),
    "self-play": (PPO, "MlpPolicy", "classic/tictactoe-v3", 2560, ON | {"pool_size": 2, "pool_every": 300}),
    "compiled": (PPO, "MlpPolicy", "CartPole-v1", 6400, ON | {"compile_env": True}),
    "own-loss": (PenalisedPPO, "MlpPolicy", "Pendulum-v1", 3200, ON),
    "hindsight": (DQN, "MultiInputPolicy", FlipBits, 1600, OFF | {"replay_buffer_class": "HerReplayBuffer"}),
}
KILLS = ("worker", "SIGKILL", "SIGTERM", "SIGINT", "worker", "SIGKILL")
FORK = multiprocessing.get_context("fork")
HUNG = b"the run hung"
PATIENCE = 600  # seconds, after which a run counts as hung
LATE_IMPORTS = ("torch._dynamo", "pettingzoo.classic.tictactoe.tictactoe", "gymnasium.envs.classic_control")
"""What every run would otherwise import for itself."""


class Beacon(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_update(self, update):
        self.steps.value = self.model.num_timesteps


def train(name, folder, steps, losses, digest):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("error", ".*resume")
    logging.getLogger("rollick").setLevel(logging.ERROR)
    algorithm, policy, env, total, settings = RUNS[name]
    saving = {"checkpoint_dir": folder, "checkpoint_every": total // 10} if folder else {}
    model = algorithm(policy, env, n_envs=2, backend="process", n_workers=2, max_restarts=1, seed=0, **settings)
    with model, contextlib.suppress(KeyboardInterrupt):
        model.learn(total, Beacon(steps), **saving)
        losses.value = len(model.parts.environments.sampler.storage.backend.losses)
        digest.value = (
            hashlib.sha256(b"".join(w.tobytes() for w in model.policy.copy_of_weights().values())).hexdigest().encode()
        )


class Attempt:
    """One process that trains."""

    def __init__(self, name, folder):
        self.steps, self.losses, self.digest = FORK.RawValue("q"), FORK.RawValue("q"), FORK.RawArray("c", 65)
        self.process = FORK.Process(target=train, args=(name, folder, self.steps, self.losses, self.digest))
        self.process.start()
        self.deadline = time.monotonic() + PATIENCE

    def is_under_way(self):
        return self.process.is_alive() and time.monotonic() < self.deadline

    def result(self):
        """The final weights' digest, which is empty if the run didn't get there."""
        self.process.join(max(0, self.deadline - time.monotonic()))
        if self.process.is_alive():
            self.process.kill()
            return HUNG
        return self.digest.value


def undisturbed(name):
    return Attempt(name, None).result()


def trial(name, kill, draws):
    """The final weights' digest, or what went wrong. None if the kill came too late to matter."""
    with tempfile.TemporaryDirectory() as folder:
        attempt = Attempt(name, folder)
        process = psutil.Process(attempt.process.pid)
        moment = max(1, draws.uniform(0, 0.9) * RUNS[name][3])
        while attempt.steps.value < moment and attempt.is_under_way():
            time.sleep(0.002)
        workers = []
        with contextlib.suppress(psutil.NoSuchProcess):
            workers = process.children()
        time.sleep(draws.uniform(0, 0.02))  # into any part of a round, or of a checkpoint
        is_killed = bool(workers) and attempt.is_under_way()
        if is_killed:
            with contextlib.suppress(ProcessLookupError):
                if kill == "worker":
                    os.kill(draws.choice(workers).pid, signal.SIGKILL)
                else:
                    os.kill(process.pid, getattr(signal, kill))
        digest = attempt.result()
        if digest == HUNG:
            return digest
        if not all(map(has_ended, workers)):
            return b"a worker outlived its run"
        if is_killed and kill != "worker" and not digest:
            return Attempt(name, folder).result()
        if digest and not attempt.losses.value:
            return None
        return digest


def has_ended(worker):
    """Whether a process is gone within five seconds. An orphan that nobody has waited for stays, as a zombie."""
    deadline = time.monotonic() + 5
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def timely_trial(seed, number, name, kill):
    """Repeat a trial until its kill comes in time."""
    draws = random.Random(f"{seed} {number}")
    while (digest := trial(name, kill, draws)) is None:
        pass
    return digest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="trials at a time (default: one a core)")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    if min(arguments.trials, arguments.jobs) < 1:
        parser.error("--trials and --jobs must be 1 or more")
    for module in LATE_IMPORTS:
        importlib.import_module(module)

    # Every run meets the first kill, then every run the second, and so on.
    numbers = range(arguments.trials)
    names = [arguments.only[number % len(arguments.only)] for number in numbers]
    kills = [KILLS[number // len(arguments.only) % len(KILLS)] for number in numbers]
    tally = collections.Counter()
    with ProcessPoolExecutor(arguments.jobs, FORK) as pool:
        expected = dict(zip(arguments.only, pool.map(undisturbed, arguments.only), strict=True))
        if broken := [name for name, digest in expected.items() if digest in (b"", HUNG)]:
            raise SystemExit(f"These runs fail even when they are left alone: {', '.join(broken)}")
        digests = pool.map(functools.partial(timely_trial, arguments.seed), numbers, names, kills)
        for number, name, kill, digest in zip(numbers, names, kills, digests, strict=True):
            is_same = digest == expected[name]
            tally[kill] += is_same
            print(f"{number + 1:3} {name:9} {kill:7} {'identical' if is_same else f'DIFFERENT: {digest}'}", flush=True)
    print(f"{tally.total()} of {arguments.trials} runs ended bit-identical: {dict(tally)}")
    return tally.total() != arguments.trials


if __name__ == "__main__":
    sys.exit(main())
