"""The worker: some environments, their actors, and one exchange per bound. Every backend runs this class."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollick.envs.batched import BatchedDriver
from rollick.envs.driver import IDLE, Driver, Options, failure
from rollick.envs.single import SingleDriver
from rollick.envs.source import Factory, Given, is_batched
from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Episode
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.sampling.actors import Acting, Actor, BadActionError
from rollick.seeding import Purpose, derive
from rollick.spaces.cast import Cast
from rollick.spaces.tree import Array


@dataclass(frozen=True)
class Assignment:
    """One worker's share of a sampler's environments."""

    factories: Sequence[Factory]
    first: int
    total: int
    options: Options


class Lineup(NamedTuple):
    """Who acts. Each player has an actor, and the views that it is given."""

    actors: Sequence[Actor]
    views: Sequence[Mapping[str, View]]


class Job(NamedTuple):
    """Step every environment `steps` times or until it has met its `quota` of ends; or else reset it."""

    steps: float = math.inf
    quota: Sequence[float] | None = None  # for every environment of the sampler
    reset: bool = False


class Report(NamedTuple):
    steps: int
    episodes: list[tuple[int, Episode]]
    finals: list[list[tuple[int, int, Array]]]  # for each group
    quota: list[float]  # what is still owed
    written: list[set[str]]  # for each player, the columns that it turned out to write
    acting_seconds: float
    seconds: float


class Worker:
    """It writes into the tables that it is handed. One that is too small is moved to the worker's own memory,
    and the sampler finds that out by looking at it."""

    def __init__(self, assignment: Assignment, pulse: memoryview | None = None) -> None:
        self.assignment = assignment
        self.envs: list[Any] = []
        self.tables: list[Table] = []
        self._lineup = Lineup([], [])
        self._written: list[set[str]] = []
        self._bound: dict[tuple[int, int], tuple[Array, Acting]] = {}
        self._acting_seconds = 0.0
        self._pulse = pulse or memoryview(bytearray(16)).cast("q")
        try:
            self.driver = self._build()
            self.cast: Cast = self.driver.cast
            self.attach([self._first_table(group) for group in range(len(self.cast.groups))])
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
            if any(env is other for other in self.envs):
                raise ConfigError(f"The factory of environment {index} returned an instance in use. Make a new one.")
            if not (isinstance(env, gymnasium.Env) or is_batched(env)):
                raise ConfigError(f"The factory of environment {index} returned {env!r:.80}, which is no environment.")
            self.envs.append(env)
        if any(map(is_batched, self.envs)):
            if self.assignment.total > 1:
                raise ConfigError("A batched environment must be the only one. Leave out n_envs, or give no list.")
            return BatchedDriver(self.envs[0], options, self._pulse)
        return SingleDriver(self.envs, first, options, self._pulse)

    def _first_table(self, group: int) -> Table:
        streams = [(env, agent) for env in range(self.cast.n_envs) for agent in self.cast.members[group]]
        table = Table.empty(Layout(self.cast.groups[group]), len(streams), 1, 0)
        seed, first = self.assignment.options.seed, self.assignment.first
        table["_key"][:] = np.array([derive(seed, Purpose.STREAM, first + env, agent) for env, agent in streams])
        return table

    def attach(self, tables: list[Table]) -> None:
        self.tables = tables
        self.driver.attach(tables)
        self._bound = {}

    def cast_players(self, lineup: Lineup) -> None:
        self._lineup, self._bound = lineup, {}
        self._written = [set() for _ in lineup.actors]

    def run(self, job: Job) -> Report:
        driver, started = self.driver, time.perf_counter()
        driver.steps, driver.episodes, self._acting_seconds = 0, [], 0.0
        for recorder in driver.recorders:
            recorder.finals = []
        if job.reset:
            driver.reset()
        else:
            first = self.assignment.first
            driver.run(self._act, job.steps, job.quota and job.quota[first : first + self.cast.n_envs])
        self._pulse[0] = IDLE
        finals = [recorder.finals for recorder in driver.recorders]
        seconds = time.perf_counter() - started
        return Report(driver.steps, driver.episodes, finals, driver.quota, self._written, self._acting_seconds, seconds)

    def _act(self, group: int, player: int, rows: Array) -> None:
        started, table = time.perf_counter(), self.tables[group]
        bound = self._bound.get((group, player))
        if bound is None or bound[0] is not table.records:
            acting = self._lineup.actors[player].bind(table, self._lineup.views[player], self._written[player])
            bound = self._bound[group, player] = table.records, acting
        try:
            bound[1](rows)
        except BadActionError as error:
            members = self.cast.members[group]
            env, place = divmod(error.row // table.capacity, len(members))
            whose = f" of agent {self.cast.agents[members[place]]!r}" if self.cast.is_game else ""
            when = f"at step {table['_position'][error.row]}{whose}"
            raise failure(self.assignment.first + env, when, error) from None
        self._acting_seconds += time.perf_counter() - started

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


def raise_all(errors: Sequence[BaseException], after: BaseException | None = None) -> None:
    """Raise the first of `errors` with the rest as notes, or note them all on an error that is under way."""
    for error in errors[after is None :]:
        (after or errors[0]).add_note(f"Also: {error}")
    if errors and after is None:
        raise errors[0]
