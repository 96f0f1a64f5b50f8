"""How `backend="auto"` chooses.

Where a row's action doesn't depend on its batch, every backend gives the same rows, so the choice may rest
on timing. Otherwise it rests on the arguments and the number of cores alone.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rollick.errors import ConfigError, EnvError
from rollick.machine import usable_cores
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import RandomActor
from rollick.sampling.backends.inline import InlineBackend
from rollick.sampling.backends.parcels import for_workers
from rollick.sampling.worker import Assignment, Job

_START_SECONDS = 1.0  # a fresh interpreter with NumPy, Numba and Gymnasium
_EXCHANGE_SECONDS = 1.5e-3  # with new weights, and waking the workers and then the learner
_PROBE_SECONDS = 0.02
_MOST_THREADS = 32


class Choice(NamedTuple):
    backend: str
    n_workers: int
    reason: str


class Probe:
    """One throwaway environment from each distinct factory. They tell the spaces, and what a step costs."""

    def __init__(self, whole: Assignment) -> None:
        self.whole = whole
        firsts = {id(f): (i, f) for i, f in reversed(list(enumerate(whole.factories)))}
        self.backend = InlineBackend(
            [replace(whole, factories=[f], first=i) for i, f in sorted(firsts.values(), key=lambda x: x[0])]
        )

    def choose(
        self, actor_set: ActorSet, n_workers: int | None, per_bound: float, expected: float, central: bool
    ) -> Choice:
        """`per_bound` and `expected` are the steps of all environments, in one bound and in the whole run."""
        n_envs = self.whole.total
        workers = n_workers or min(usable_cores(), n_envs)
        inline, exchanged = n_workers or 1, n_envs if central else per_bound
        if all(actor.batch_invariant for actor in actor_set.actors):
            try:
                wall, busy = self._time_steps()
            except EnvError as error:  # the actor may never take the random action that caused this
                return Choice("inline", inline, f"timing with random actions failed: {error}")
            measured = f"a step takes {wall * 1e6:,.0f} microseconds"
            if wall > 2e-4 and busy < wall / 2:
                return Choice("thread", n_workers or min(n_envs, _MOST_THREADS), f"{measured}, mostly waiting")
            saved = expected * (wall * (1 - 1 / workers) - _EXCHANGE_SECONDS / exchanged)
            worthwhile = saved > _START_SECONDS
        else:
            large = (
                max(sum(leaf.nbytes for leaf in spec.obs.leaves) for spec in self.backend.worker_groups[0].groups)
                > 4096
            )
            measured = f"the torch engine has {expected:,.0f} steps to go"
            worthwhile = workers > 1 and per_bound >= 256 and expected >= (10_000 if large else 100_000)
            worthwhile &= large or not central  # an exchange at every step repays only costly steps
        if not worthwhile and n_workers is None:
            return Choice("inline", 1, f"{measured}, so processes would not repay their start")
        try:
            for_workers(self.whole, "environment factory"), central or for_workers(actor_set, "actor")
        except ConfigError as error:
            return Choice("inline", inline, str(error))
        return Choice("process", workers, measured)

    def _time_steps(self) -> tuple[float, float]:
        """The mean wall and processor seconds of a step."""
        walls, busies = [], []
        for worker in self.backend.workers[:8]:
            worker.set_actors(ActorSet([RandomActor()], [{}]))
            worker.run(Job(1))  # the first step pays for checks and caches
            spent, best, steps = 0.0, (math.inf, 0.0), 1
            while spent < _PROBE_SECONDS and steps <= 64:
                started = time.process_time()
                report = worker.run(Job(steps))
                busy = time.process_time() - started - report.acting_seconds
                best = min(best, ((report.seconds - report.acting_seconds) / steps, busy / steps))
                spent, steps = spent + report.seconds, 2 * steps
            walls.append(best[0])
            busies.append(best[1])
        return _mean(walls), _mean(busies)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
