"""How fast an environment is by itself, without the time that Rollick takes around its calls."""

import contextlib
import functools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import gymnasium

from rollick.envs.driver import Compilation
from rollick.envs.source import Factory, InstanceFactory
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.actors import Acting, RandomActor
from rollick.sampling.worker import Assignment, Job, Worker
from rollick.spaces.tree import Array

_STEPS_AT_ONCE = 100
_DRAWS_KEPT = 16


def steps_per_second(assignment: Assignment, n_steps: int) -> float:
    """Play `n_steps` random legal actions in new environments, and time only their own methods."""
    with contextlib.ExitStack() as stack:
        stopwatch = _Stopwatch(stack)
        timed_factories = [stopwatch.timed_factory(factory) for factory in assignment.factories]
        worker = stack.enter_context(contextlib.closing(Worker(replace(assignment, factories=timed_factories))))
        worker.set_actors(ActorSet([_ThriftyActor()], [{}]))
        worker.run(Job(1))  # the first step pays for checks and caches
        stopwatch.seconds = 0.0
        steps = 0
        for done in range(0, n_steps, _STEPS_AT_ONCE):
            worker.attach([table.tail() for table in worker.tables])
            steps += worker.run(Job(min(n_steps - done, _STEPS_AT_ONCE))).steps
        return max(steps, 1) / stopwatch.seconds


def compiled_speed(assignment: Assignment, n_steps: int) -> tuple[Compilation, float | None]:
    """Compile new environments if that is possible, and time `n_steps` random legal actions with their recording.

    Returns:
        What came of compiling, and the steps per second on one core. Those are None after a refusal.
    """
    options = replace(assignment.options, compile_env="auto")
    with contextlib.closing(Worker(replace(assignment, options=options))) as worker:
        assert worker.compilation is not None
        if worker.compilation.refusal is not None:
            return worker.compilation, None
        worker.set_actors(ActorSet([_ThriftyActor()], [{}]))
        for _ in range(0, n_steps, _STEPS_AT_ONCE):
            worker.attach([table.tail() for table in worker.tables])
            worker.run(Job(_STEPS_AT_ONCE))
        driver: Any = worker.driver
        return worker.compilation, driver.timed_steps / driver.timed_seconds


class _ThriftyActor(RandomActor):
    """Draws a few random actions for each batch of masks, and then picks among those.

    A draw at every step would push a quick environment out of the processor's caches, and halve its speed.
    """

    def __init__(self) -> None:
        self._draws: dict[tuple[int, int, bytes], list[Array]] = defaultdict(list)
        self._picker = random.Random(0)

    def attach(self, table: Table, views: Mapping[str, View], written: set[str]) -> Acting:
        draw = super().attach(table, views, written)
        layout = table.layout
        actions = table.records.reshape(-1, layout.width)[:, layout.action_bytes]
        masks = table["mask"] if layout.spec.masked else None

        def act(rows: Array) -> None:
            draws = self._draws[id(layout.spec), len(rows), b"" if masks is None else masks[rows].tobytes()]
            if len(draws) < _DRAWS_KEPT:
                draw(rows)
                draws.append(actions[rows])
            else:
                actions[rows] = self._picker.choice(draws)

        return act


class _Stopwatch:
    """Adds up the `seconds` that environments spend in their own methods. `stack` gives them those methods back."""

    _METHODS = ("step", "reset", "last", "action_masks")

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.seconds = 0.0
        self._stack = stack
        self._is_running = False

    def timed_factory(self, factory: Factory) -> Factory:
        """A factory of the same environments, which are timed."""
        if isinstance(factory, InstanceFactory):
            self._time_methods(factory.env)
            return factory
        return lambda: self._time_methods(factory())

    def _time_methods(self, env: Any) -> Any:
        for name in self._METHODS:
            owner = env
            while isinstance(owner, gymnasium.Wrapper) and not hasattr(owner, name):
                owner = owner.env
            method = getattr(owner, name, None)
            if callable(method):
                self._stack.enter_context(mock.patch.object(owner, name, self._timed(method)))
        return env

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)  # drivers read the signature
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:  # one of these methods has called another
                return method(*args, **kwargs)
            self._is_running = True
            started = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - started
                self._is_running = False

        return timed
