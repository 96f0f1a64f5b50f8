"""The worker: some environments, their actors, and one exchange per bound. Every backend runs this class."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollick.envs.batched import BatchedDriver
from rollick.envs.driver import IDLE, Driver, Options, failure
from rollick.envs.games import ParallelDriver, TurnDriver
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import Final
from rollick.envs.single import SingleDriver
from rollick.envs.source import Factory, Given, descends_from, is_batched, is_env
from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Ending
from rollick.experience.table import Table
from rollick.kernels import noise, records
from rollick.kernels.jit import specialised
from rollick.sampling.actor_set import ActorDispatcher, ActorSet
from rollick.sampling.actors import ServedActor
from rollick.seeding import Purpose, derive
from rollick.spaces.groups import AgentGroups


@dataclass(frozen=True)
class Assignment:
    """One worker's share of a sampler's environments, and how it is to be looked after."""

    factories: Sequence[Factory]
    first: int
    total: int
    options: Options
    timeout: float | None = None
    max_restarts: float = 0
    ray_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + len(self.factories))


class Job(NamedTuple):
    """Step every environment `steps` times or until it has met its `quota` of ends; or else reset it."""

    steps: float = math.inf
    quota: Sequence[float] | None = None  # for every environment of the sampler
    reset: bool = False
    restore: Mapping[int, EnvSnapshot] | None = None  # first bring the environments back, each from its memory
    remember: bool = False


class Report(NamedTuple):
    steps: int
    endings: list[Ending]
    finals: list[list[Final]]  # for each group
    quota: list[float]  # what is still owed
    written: list[set[str]]  # for each player, the columns that it turned out to write
    acting_seconds: float
    seconds: float
    snapshots: list[EnvSnapshot]
    problems: list[str]  # why environments couldn't be brought back


class Worker:
    """It writes into the tables that it is handed. One that is too small is moved to the worker's own memory,
    and the sampler finds that out by looking at it."""

    def __init__(self, assignment: Assignment, pulse: memoryview | None = None) -> None:
        self.assignment = assignment
        self.envs: list[Any] = []
        self.tables: list[Table] = []
        self._pulse = pulse or memoryview(bytearray(16)).cast("q")
        if assignment.timeout is not None:
            _compile_ahead()
        try:
            self.driver = self._build()
            self.agent_groups: AgentGroups = self.driver.agent_groups
            self.set_actors(ActorSet([], []))
            self.attach([self._first_table(group) for group in range(len(self.agent_groups.groups))])
            self.driver.begin()
        except BaseException as error:
            self.close(after=error)
            raise
        self._pulse[0] = IDLE

    def _build(self) -> Driver:
        first, options = self.assignment.first, self.assignment.options
        for index, factory in enumerate(self.assignment.factories, first):
            self._pulse[0] = index
            try:
                env = factory()
            except Exception as error:
                raise failure(index, "while being built", error) from None
            require_distinct([*self.envs, env])
            if not is_env(env):
                raise ConfigError(f"The factory of environment {index} returned {env!r:.80}, which is no environment.")
            self.envs.append(env)
        if any(map(is_batched, self.envs)):
            if self.assignment.total > 1:
                raise ConfigError("A batched environment must be the only one. Leave out n_envs, or give no list.")
            return BatchedDriver(self.envs[0], options, self._pulse)
        kinds = {
            SingleDriver
            if isinstance(env, gymnasium.Env)
            else TurnDriver
            if descends_from(env, "AECEnv")
            else ParallelDriver
            for env in self.envs
        }
        if len(kinds) > 1:
            raise ConfigError("The environments mix Gymnasium's, AEC and parallel interfaces. Use one of them.")
        return kinds.pop()(self.envs, first, options, self._pulse)

    def _first_table(self, group: int) -> Table:
        streams = [
            (env, agent) for env in range(self.agent_groups.n_envs) for agent in self.agent_groups.members[group]
        ]
        table = Table.empty(Layout(self.agent_groups.groups[group]), len(streams), 1, 0)
        seed, first = self.assignment.options.seed, self.assignment.first
        table["_key"][:] = np.array([derive(seed, Purpose.STREAM, first + env, agent) for env, agent in streams])
        return table

    def attach(self, tables: list[Table]) -> None:
        self.tables = self.dispatcher.tables = tables
        self.driver.attach(tables)

    def set_actors(self, actor_set: ActorSet) -> None:
        self.dispatcher = ActorDispatcher(actor_set, self.agent_groups, self.assignment.first)
        self.dispatcher.tables, self.driver.player_map = self.tables, actor_set.player_map

    def run(self, job: Job) -> Report:
        driver, dispatcher, first, started = self.driver, self.dispatcher, self.assignment.first, time.perf_counter()
        driver.steps, driver.endings, dispatcher.seconds, problems = 0, [], 0.0, []
        finals: list[list[Final]] = []
        for recorder in driver.recorders:
            recorder.finals = []
            finals.append(recorder.finals)
        if job.restore is not None:
            problems = driver.restore(list(map(job.restore.__getitem__, range(first, first + len(self.envs)))))
        if job.reset:
            driver.reset()
        else:
            # Actions that the parent chose for episodes that are now lost must not be taken.
            steps = (
                0
                if problems and any(isinstance(actor, ServedActor) for actor in dispatcher.actor_set.actors)
                else job.steps
            )
            driver.run(dispatcher.act, steps, job.quota and job.quota[first : first + self.agent_groups.n_envs])
        snapshots = driver.remember() if job.remember else []
        self._pulse[0] = IDLE
        seconds = time.perf_counter() - started
        return Report(
            driver.steps,
            driver.endings,
            finals,
            driver.quota,
            dispatcher.written,
            dispatcher.seconds,
            seconds,
            snapshots,
            problems,
        )

    def close(self, after: BaseException | None = None) -> None:
        """Close every environment that was made here. A failure is raised, or noted on an earlier error."""
        envs, self.envs, errors = self.envs, [], []
        for index, (env, factory) in enumerate(
            zip(envs, self.assignment.factories, strict=False), self.assignment.first
        ):
            try:
                if not isinstance(factory, Given):
                    env.close()
            except Exception as error:
                errors.append(failure(index, "while being closed", error))
        raise_all(errors, after)


def require_distinct(envs: Sequence[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise ConfigError("A factory returned an instance in use. Have it make a new environment at every call.")


def _compile_ahead() -> None:
    """Compile what drivers call between two environments' calls, or the wait would count against `timeout`."""
    block, rows, checks = np.zeros((1, 1, 1), np.uint8), np.zeros(1, np.int64), np.zeros((1, 1), np.int64)
    for function, row in ((records.begin_episode, 0), (records.close_row, 0), (records.close_rows, rows)):
        specialised(function, block, row, checks)
    specialised(records.carry_over, block, rows, block, 0, rows)
    noise.uniform(noise.mix(0, 0), 0)


def raise_all(errors: Sequence[BaseException], after: BaseException | None = None) -> None:
    """Raise the first of `errors` with the rest as notes, or note them all on an error that is under way."""
    for error in errors[after is None :]:
        (after or errors[0]).add_note(f"Also: {error}")
    if errors and after is None:
        raise errors[0]
