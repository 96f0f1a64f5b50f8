"""The worker, which holds some environments and does jobs on them. Every backend runs this one class."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollick.envs.batched import BatchedDriver
from rollick.envs.driver import IDLE, PULSE_ENV, Compilation, Doubt, Driver, DriverOptions, cause_of, env_error
from rollick.envs.games import ParallelDriver, TurnDriver
from rollick.envs.global_random import build
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import Final
from rollick.envs.single import SingleDriver
from rollick.envs.source import Factory, InstanceFactory, descends_from, is_batched, is_env, is_gymnasiums_own
from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Ending
from rollick.experience.table import Table
from rollick.kernels import noise, records
from rollick.kernels.jit import specialised
from rollick.kernels.lanes import most_lanes
from rollick.machine import require_memory
from rollick.sampling.actor_set import NO_ACTORS, ActorDispatcher, ActorSet
from rollick.sampling.actors import ServedActor
from rollick.sampling.pulse import local_pulse
from rollick.seeding import Purpose, derive, env_seed
from rollick.spaces.groups import AgentGroups

_TELLING_BYTES = 1 << 26  # the growth of the process from which it shows what an environment takes


@dataclass(frozen=True)
class Assignment:
    """One worker's share of a sampler's environments, and how the worker is supervised.

    Attributes:
        factories: One for each of the worker's environments.
        first: The sampler's index of the worker's first environment.
        total: How many factories the whole sampler has.
        options: What the worker's driver needs to know.
        timeout: The seconds that one call to an environment may take.
        max_restarts: How many lost workers the backend replaces in all. It may be infinite.
        ray_options: The sampler's argument of that name.
    """

    factories: Sequence[Factory]
    first: int
    total: int
    options: DriverOptions
    timeout: float | None = None
    max_restarts: float = 0
    ray_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def env_indices(self) -> range:
        """The sampler's indices of the worker's environments."""
        return range(self.first, self.first + len(self.factories))


class Job(NamedTuple):
    """What every worker is to do in one exchange.

    Attributes:
        steps: The most steps that each environment takes.
        quota: For every environment of the sampler, the number of episode ends after which it stops.
        reset: Whether to start fresh episodes, in place of any steps.
        from_seeds: Whether that reset is the run's first once more, with its seeds.
        restore: The snapshots that the environments are first brought back to, by environment index.
        requests: The script's requests by environment index, which come after `restore`. `Storage.ask` sends them.
        is_quiet: Whether the caller deals with an inexact `restore` itself, so that nobody is warned.
        take_snapshots: Whether to report snapshots of the environments at the end.
        repeat_steps: In place of all the above: take the last job's number of steps again, its rows being dropped.
        is_watched: Whether the script's code may have run since the last job.
    """

    steps: float = math.inf
    quota: Sequence[float] | None = None
    reset: bool = False
    restore: Mapping[int, EnvSnapshot] | None = None
    take_snapshots: bool = False
    repeat_steps: int = 0
    from_seeds: bool = False
    requests: Mapping[int, Any] | None = None
    is_quiet: bool = False
    is_watched: bool = True


@dataclass(slots=True)
class Report:
    """What came of one worker's job, apart from the rows in its tables.

    Attributes:
        steps: The steps of all its environments, added up.
        endings: The episodes that ended.
        finals: For each group of agents, the final observations of those episodes.
        quota: The episode ends that each of its environments still owes.
        written: For each player, the columns that it turned out to write.
        acting_seconds: The time spent in choosing actions.
        seconds: The time of the whole job.
        snapshots: One for each of its environments, if the job asked for them.
        problems: Why environments couldn't be brought back to their snapshots.
        answers: From a worker in another process, the pickled `Answers` to the job's requests.
    """

    steps: int = 0
    endings: list[Ending] = field(default_factory=list)
    finals: Sequence[list[Final]] = ()
    quota: Sequence[float] = ()
    written: Sequence[set[str]] = ()
    acting_seconds: float = 0.0
    seconds: float = 0.0
    snapshots: Sequence[EnvSnapshot] = ()
    problems: Sequence[str] = ()
    answers: bytes | None = None


class Worker:
    """Makes the environments of an assignment, and steps them into the tables that it is handed.

    A table that is too small is moved to the worker's own memory. `Storage` finds that out by looking at it.

    Attributes:
        envs: The environments. There are none after `close`.
        tables: The worker's part of each group's table. At first they hold only the opening observations.
        driver: Steps the environments and writes their rows.
        dispatcher: Has the actors write the actions.
        compilation: What came of `compile_env`. None if that is off.
    """

    def __init__(self, assignment: Assignment, pulse: memoryview | None = None) -> None:
        self.assignment = assignment
        self.envs: list[Any] = []
        self.tables: list[Table] = []
        self.compilation: Compilation | None = None
        self._report = Report()
        self._pulse = local_pulse() if pulse is None else pulse
        if assignment.timeout is not None:
            _compile_ahead()
        try:
            self._make_envs()
            self.driver = self._make_driver()
            self.agent_groups: AgentGroups = self.driver.agent_groups
            self.set_actors(NO_ACTORS)
            self.attach([self._first_table(group) for group in range(len(self.agent_groups.groups))])
            self.driver.begin()
            if assignment.options.compile_env:
                self.compilation = self._compile()
        except BaseException as error:
            self.close(after=error)
            raise
        self._pulse[PULSE_ENV] = IDLE

    def _make_envs(self) -> None:
        made: set[int] = set()
        bytes_after_first = 0
        for index, factory in enumerate(self.assignment.factories, self.assignment.first):
            self._pulse[PULSE_ENV] = index
            try:
                env = build(factory, self.assignment.options.seed, index)
            except Exception as error:
                raise env_error(index, "while being built", error) from cause_of(error)
            require_distinct([env], made)
            if not is_env(env):
                raise ConfigError(f"The factory of environment {index} returned {env!r:.80}, which is no environment.")
            self.envs.append(env)
            count = len(self.envs)
            if count == 1:  # which also paid for imports
                bytes_after_first = _peak_bytes()
            elif count >= 8 and count.bit_count() == 1:
                self._require_room(_peak_bytes() - bytes_after_first, count - 1)

    def _require_room(self, n_bytes: int, n_envs: int) -> None:
        """Refuse to go on if so many environments took so many bytes, and all of them wouldn't fit."""
        if n_bytes > _TELLING_BYTES:
            wanted = len(self.assignment.factories)
            require_memory(n_bytes / n_envs * wanted, f"Making {wanted:,} of these environments", "Lower n_envs")

    def _make_driver(self) -> Driver:
        assignment = self.assignment
        if any(map(is_batched, self.envs)):
            if assignment.total > 1:
                raise ConfigError("A batched environment must be the only one. Leave out n_envs, or give no list.")
            return BatchedDriver(self.envs[0], assignment.options, self._pulse)
        driver_classes = set(map(_driver_class, self.envs))
        if len(driver_classes) > 1:
            raise ConfigError("The environments mix Gymnasium's, AEC and parallel interfaces. Use one of them.")
        driver_class: type[Driver] = driver_classes.pop()
        if not assignment.options.compile_env:
            return driver_class(self.envs, assignment.first, assignment.options, self._pulse)
        from rollick.envs.compiled.drivers import COMPILED_DRIVERS  # the translator takes a while to import
        from rollick.envs.compiled.wrapper import as_written

        envs = list(map(as_written, self.envs))
        return COMPILED_DRIVERS[driver_class](envs, assignment.first, assignment.options, self._pulse)

    def _compile(self) -> Compilation:
        from rollick.envs.compiled.driver import CompiledDriver

        assignment = self.assignment
        if isinstance(self.driver, CompiledDriver):
            # The cores are shared out as the environments are. A pulse can tell of only one call at a time.
            n_threads = 1 if assignment.timeout else max(1, most_lanes() * len(self.envs) // assignment.total)
            return self.driver.compile(n_threads)
        refusal = (
            "A batched environment can't be compiled. Give an id, or a function that makes one environment, "
            "together with n_envs."
        )
        if assignment.options.compile_env is True:
            raise ConfigError(refusal)
        return Compilation(refusal)

    def _first_table(self, group: int) -> Table:
        """A group's table with room for the opening observations, and the key of each stream's random numbers."""
        keys = [
            derive(self.assignment.options.seed, Purpose.STREAM, self.assignment.first + env, agent)
            for env in range(self.agent_groups.n_envs)
            for agent in self.agent_groups.members[group]
        ]
        table = Table.empty(Layout(self.agent_groups.groups[group]), len(keys), capacity=1, history=0)
        table["_key"][:] = np.array(keys)
        return table

    def attach(self, tables: list[Table]) -> None:
        """Write into these tables from now on, one for each group of agents."""
        self.tables = tables
        self.dispatcher.tables = tables
        self.driver.attach(tables)

    def set_actors(self, actor_set: ActorSet) -> None:
        """Act with these actors from now on."""
        self.dispatcher = ActorDispatcher(actor_set, self.agent_groups, self.assignment.first)
        self.dispatcher.tables = self.tables
        self.driver.player_map = actor_set.player_map
        self.driver.actors = self.dispatcher

    def run(self, job: Job) -> Report:
        """Do one job but for its requests, and return the worker's one `Report`, which the next job overwrites.

        A round may be a few cheap steps, beside which every call shows, and so would making a new report.
        """
        started = perf_counter()
        driver = self.driver
        dispatcher = self.dispatcher
        report = self._report

        driver.steps = 0
        driver.endings = []
        driver.is_watched = job.is_watched
        dispatcher.seconds = 0.0
        for recorder in driver.recorders:
            recorder.finals.clear()

        steps = job.repeat_steps
        if steps:
            # The driver still has the last job's quota, and the table has room, so `Driver.run` has nothing to check.
            driver.tick = 0
            while driver.tick < steps:
                driver.play(dispatcher.act, steps - driver.tick)
        else:
            self._do(job, report)
        self._pulse[PULSE_ENV] = IDLE

        report.steps = driver.steps
        report.endings = driver.endings
        report.acting_seconds = dispatcher.seconds
        report.seconds = perf_counter() - started
        return report

    def _do(self, job: Job, report: Report) -> None:
        """Restore, reset or step, and take snapshots, as the job asks. Fill in what a repeat leaves as it is."""
        driver = self.driver
        steps = job.steps
        report.problems = ()
        if job.restore is not None:
            report.problems = driver.restore([job.restore[env] for env in self.assignment.env_indices])
            if self._is_served() and not all(isinstance(problem, Doubt) for problem in report.problems):
                steps = 0  # the parent chose its actions for episodes that are lost
        if job.from_seeds and not isinstance(driver, BatchedDriver):
            for i, index in enumerate(self.assignment.env_indices):
                driver.restart(i, env_seed(self.assignment.options.seed, index))
        elif job.reset:
            driver.reset()
        elif job.quota is None:
            driver.run(self.dispatcher.act, steps, None)
        else:
            first = self.assignment.first
            driver.run(self.dispatcher.act, steps, job.quota[first : first + self.agent_groups.n_envs])
        report.finals = [recorder.finals for recorder in driver.recorders]
        report.quota = driver.quota
        report.written = self.dispatcher.written
        report.snapshots = driver.take_snapshots() if job.take_snapshots else ()

    def _is_served(self) -> bool:
        """Whether the parent process writes the actions."""
        return any(isinstance(actor, ServedActor) for actor in self.dispatcher.actor_set.actors)

    def give_envs_away(self) -> None:
        """Leave the closing of the environments to somebody else."""
        self.assignment = replace(self.assignment, factories=list(map(InstanceFactory, self.envs)))

    def close(self, after: BaseException | None = None) -> None:
        """Close every environment that was made here. A failure is raised, or noted on the earlier error `after`."""
        envs = self.envs
        self.envs = []
        errors = []
        # There are fewer environments than factories if one of those failed.
        for index, env, factory in zip(self.assignment.env_indices, envs, self.assignment.factories, strict=False):
            try:
                if self.compilation is not None and not is_gymnasiums_own(factory):
                    self.driver.show(index - self.assignment.first)  # to its own `close`, or to the script
                if not isinstance(factory, InstanceFactory):
                    env.close()
            except Exception as error:
                failure = env_error(index, "while being closed", error)
                failure.__cause__ = failure.__cause__ or cause_of(error)
                errors.append(failure)
        if self.compilation is not None:
            self.driver.close()
        raise_all(errors, after)


def _driver_class(env: Any) -> type[SingleDriver | TurnDriver | ParallelDriver]:
    if isinstance(env, gymnasium.Env):
        return SingleDriver
    if descends_from(env, "AECEnv"):
        return TurnDriver
    return ParallelDriver


def require_distinct(envs: Sequence[Any], in_use: set[int]) -> None:
    """Raise a `ConfigError` if an environment is, or wraps, an instance whose id is `in_use`. Their ids are added."""
    for env in envs:
        key = id(getattr(env, "unwrapped", env))
        if key in in_use:
            raise ConfigError("A factory returned an instance in use. Have it make a new environment at every call.")
        in_use.add(key)


def _peak_bytes() -> int:
    """The most memory that this process has held. Where the system doesn't say, 0."""
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _compile_ahead() -> None:
    """Compile what drivers call between two environments' calls, or the wait would count against `timeout`."""
    block = np.zeros((1, 1, 1), np.uint8)
    rows = np.zeros(1, np.int64)
    checks = np.zeros((1, 1), np.int64)
    specialised(records.begin_episode, block, 0, checks)
    specialised(records.close_row, block, 0, checks)
    specialised(records.close_rows, block, rows, checks)
    specialised(records.carry_over, block, rows, block, 0, rows)
    noise.uniform(noise.mix(0, 0), 0)


def raise_all(errors: Sequence[BaseException], after: BaseException | None = None) -> None:
    """Raise the first of `errors` with the rest as notes. If an error `after` is under way, note them all on that."""
    if after is not None:
        for error in errors:
            after.add_note(f"Also: {error}")
    elif errors:
        raise_all(errors[1:], after=errors[0])
        raise errors[0]
