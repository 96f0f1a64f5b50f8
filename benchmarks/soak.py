"""Kill workers and whole runs at random moments, and compare the final weights with those of runs left alone.

    python benchmarks/soak.py [--trials 100] [--seed 0] [--only NAME ...]

Each trial is one run with one kill: SIGKILL to a worker, or SIGKILL, SIGTERM or SIGINT to the whole run, which is then
started again. The seed decides the moment. The script needs `fork`, which spares each run the import of torch.
"""

import argparse
import collections
import contextlib
import hashlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings

import psutil
import torch

from rollick import DQN, PPO, SAC, Callback

ON = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "normalize": True}
OFF = {"learning_starts": 50, "batch_size": 16, "buffer_size": 400, "policy_kwargs": {"net_arch": [16]}}
RUNS = {
    "ppo": (PPO, "MlpPolicy", "CartPole-v1", 6400, ON | {"frame_stack": 2}),
    "lstm": (PPO, "MlpLstmPolicy", "CartPole-v1", 1536, ON | {"policy_kwargs": {"lstm_hidden_size": 8}}),
    "dqn": (DQN, "MlpPolicy", "CartPole-v1", 3200, OFF | {"prioritized_replay": True, "n_steps": 3}),
    "sac": (SAC, "MlpPolicy", "Pendulum-v1", 1000, OFF),
    "self-play": (PPO, "MlpPolicy", "classic/tictactoe-v3", 2560, ON | {"pool_size": 2, "pool_every": 300}),
}
KILLS = ("worker", "SIGKILL", "worker", "SIGKILL", "SIGTERM", "SIGINT")
FORK = multiprocessing.get_context("fork")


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

    def result(self):
        self.process.join()
        return self.digest.value


def trial(name, kill, draws):
    """The final weights' digest, or None if the kill came too late to matter."""
    with tempfile.TemporaryDirectory() as folder:
        attempt, moment = Attempt(name, folder), max(1, draws.uniform(0, 0.9) * RUNS[name][3])
        while attempt.steps.value < moment and attempt.process.is_alive():
            time.sleep(0.001)
        workers = psutil.Process(attempt.process.pid).children()
        time.sleep(draws.uniform(0, 0.02))  # into any part of a round, or of a checkpoint
        if not (workers and attempt.process.is_alive()):
            return attempt.result() and None
        with contextlib.suppress(ProcessLookupError):
            os.kill(draws.choice(workers).pid, signal.SIGKILL) if kill == "worker" else os.kill(
                attempt.process.pid, getattr(signal, kill)
            )
        digest = attempt.result()
        if any(worker.status() != psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 5)[1]):
            return b"a worker outlived its run"
        if kill == "worker":
            return None if digest and not attempt.losses.value else digest
        return None if digest else Attempt(name, folder).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    draws, names, tally = random.Random(arguments.seed), arguments.only, collections.Counter()
    expected = {name: Attempt(name, None).result() for name in names}
    for number in range(arguments.trials):
        name, kill = names[number % len(names)], KILLS[number // len(names) % len(KILLS)]
        while (digest := trial(name, kill, draws)) is None:
            pass
        same = bool(digest) and digest == expected[name]
        tally[kill] += same
        print(f"{number + 1:3} {name:9} {kill:7} {'identical' if same else f'DIFFERENT: {digest}'}", flush=True)
    print(f"{tally.total()} of {arguments.trials} runs ended bit-identical: {dict(tally)}")
    return tally.total() != arguments.trials


if __name__ == "__main__":
    sys.exit(main())
