"""How `backend="auto"` chooses.

Where a row's action doesn't depend on its batch, every backend gives the same rows, so the choice may rest
on timing. Otherwise it rests on the arguments and the number of cores alone.
"""

import math
import time
from dataclasses import replace
from typing import NamedTuple

from rollick.envs.source import InstanceFactory
from rollick.errors import ConfigError, EnvError
from rollick.machine import usable_cores
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import RandomActor
from rollick.sampling.backends.inline import InlineBackend
from rollick.sampling.backends.packing import pickle_for_worker
from rollick.sampling.worker import Assignment, Job, Worker

# What processes cost.
_START_SECONDS = 1.0  # a fresh interpreter with NumPy, Numba and Gymnasium
_EXCHANGE_SECONDS = 1.5e-3  # with new weights, and waking the workers and then the learner

# How far the timing of steps goes.
_MOST_TIMED_ENVS = 8
_TIMING_SECONDS = 0.02  # for each environment
_MOST_STEPS_AT_ONCE = 64

# Threads are for slow steps that mostly wait.
_SLOW_STEP_SECONDS = 2e-4
_MOST_THREADS = 32

# The rule for actors that timing must not decide for.
_LARGE_OBSERVATION_BYTES = 4096
_LEAST_STEPS_PER_BOUND = 256
_LEAST_STEPS = 100_000
_LEAST_STEPS_IF_LARGE = 10_000


class Choice(NamedTuple):
    """The name of a backend, its number of workers, and the reason in words for the user."""

    backend: str
    n_workers: int
    reason: str


class _StepTime(NamedTuple):
    """The seconds of one environment's step, without the acting."""

    wall: float
    processor: float


def choose_from_arguments(whole: Assignment, n_workers: int | None) -> tuple[str, str] | None:
    """The backend and the reason, where a sampler's arguments leave only one. None if a `Probe` must choose."""
    if whole.timeout or whole.max_restarts:
        return "process", "only a process can be stopped and replaced"
    if whole.total == 1 or n_workers == 1 or any(isinstance(factory, InstanceFactory) for factory in whole.factories):
        return "inline", "there is one worker, or instances that are the user's"
    return None


class Probe:
    """One throwaway environment from each distinct factory. They tell the spaces, and what a step costs."""

    def __init__(self, whole: Assignment) -> None:
        self._whole = whole
        by_factory: dict[int, Assignment] = {}
        for index, factory in enumerate(whole.factories):
            if id(factory) not in by_factory:
                by_factory[id(factory)] = replace(whole, factories=[factory], first=index)
        self.backend = InlineBackend(list(by_factory.values()))

    def choose(
        self, actor_set: ActorSet, n_workers: int | None, steps_per_bound: float, expected_steps: float, central: bool
    ) -> Choice:
        """Choose the backend for these actors.

        Args:
            actor_set: The actors of the first collection.
            n_workers: The user's argument.
            steps_per_bound: The steps of all environments in one bound.
            expected_steps: The steps of all environments in the whole run.
            central: Whether the actors run in this process, which takes an exchange at every step.
        """
        n_envs = self._whole.total
        n_processes = n_workers or min(usable_cores(), n_envs)
        if all(actor.batch_invariant for actor in actor_set.actors):
            try:
                step = self._mean_step_time()
            except EnvError as error:  # the actor may never take the random action that caused this
                return Choice("inline", n_workers or 1, f"timing with random actions failed: {error}")
            reason = f"a step takes {step.wall * 1e6:,.0f} microseconds"
            if step.wall > _SLOW_STEP_SECONDS and step.processor < step.wall / 2:
                return Choice("thread", n_workers or min(n_envs, _MOST_THREADS), f"{reason}, mostly waiting")
            steps_per_exchange = n_envs if central else steps_per_bound
            saved_per_step = step.wall * (1 - 1 / n_processes) - _EXCHANGE_SECONDS / steps_per_exchange
            worthwhile = expected_steps * saved_per_step > _START_SECONDS
        else:
            reason = f"the torch engine has {expected_steps:,.0f} steps to go"
            worthwhile = n_processes > 1 and self._is_enough_work(steps_per_bound, expected_steps, central)
        if not worthwhile and n_workers is None:
            return Choice("inline", 1, f"{reason}, so processes would not repay their start")
        try:
            pickle_for_worker(self._whole, "environment factory")
            if not central:
                pickle_for_worker(actor_set, "actor")
        except ConfigError as error:
            return Choice("inline", n_workers or 1, str(error))
        return Choice("process", n_processes, reason)

    def _is_enough_work(self, steps_per_bound: float, expected_steps: float, central: bool) -> bool:
        """Whether processes are likely to repay their cost, judged without timing."""
        if steps_per_bound < _LEAST_STEPS_PER_BOUND:
            return False
        specs = self.backend.worker_groups[0].groups
        observation_bytes = max(sum(leaf.nbytes for leaf in spec.obs.leaves) for spec in specs)
        if observation_bytes > _LARGE_OBSERVATION_BYTES:
            return expected_steps >= _LEAST_STEPS_IF_LARGE
        return expected_steps >= _LEAST_STEPS and not central  # an exchange at every step repays only costly steps

    def _mean_step_time(self) -> _StepTime:
        times = [_best_step_time(worker) for worker in self.backend.workers[:_MOST_TIMED_ENVS]]
        return _StepTime(
            wall=sum(step.wall for step in times) / len(times),
            processor=sum(step.processor for step in times) / len(times),
        )


def _best_step_time(worker: Worker) -> _StepTime:
    """The time of a step with random actions, in the quickest of some jobs that double in length."""
    worker.set_actors(ActorSet([RandomActor()], [{}]))
    worker.run(Job(steps=1))  # the first step pays for checks and caches
    best = _StepTime(wall=math.inf, processor=0.0)
    spent = 0.0
    steps = 1
    while spent < _TIMING_SECONDS and steps <= _MOST_STEPS_AT_ONCE:
        started = time.process_time()
        report = worker.run(Job(steps))
        processor = time.process_time() - started - report.acting_seconds
        wall = report.seconds - report.acting_seconds
        best = min(best, _StepTime(wall / steps, processor / steps))
        spent += report.seconds
        steps *= 2
    return best
