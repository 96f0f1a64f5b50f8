"""How `backend="auto"` chooses. The environments start inline, and move when another backend would repay that.

Where a row's action doesn't depend on its batch, every backend gives the same rows. The choice may then rest on
timing, and is considered again before each collection. Otherwise it is made once, from the arguments and the number
of cores alone. Either way, environments stay if `ties.py` finds that a move would change what the script means.
"""

import logging
import math
import sys
import time
import warnings
from collections.abc import Mapping
from types import MethodType
from typing import Any, NamedTuple

from rollick.envs.changes import may_change
from rollick.envs.requests import EnvRequest
from rollick.envs.source import InstanceFactory
from rollick.envs.survey import survey
from rollick.errors import ConfigError
from rollick.experience.rollout import Rollout
from rollick.machine import own_cores, usable_cores
from rollick.sampling import moving
from rollick.sampling.actor_set import NO_ACTORS, ActorSet
from rollick.sampling.actors import FunctionActor
from rollick.sampling.asking import Answers, Request
from rollick.sampling.backends.packing import pickle_for_worker
from rollick.sampling.storage import Storage
from rollick.sampling.ties import ScriptValues, Ties, is_editable, open_handle
from rollick.sampling.worker import Assignment, Job, Report
from rollick.sampling.worker_set import Choice, WorkerSet

_log = logging.getLogger("rollick")

# What processes cost.
_START_SECONDS = 1.0  # a fresh interpreter with NumPy, Numba and Gymnasium
_EXCHANGE_SECONDS = 1.5e-3  # with new weights, and waking the workers and then the learner

# How far the timing of steps goes.
_TIMED_STEPS = 4  # at the start, after one that pays for checks and caches
_TIMED_STEPS_IF_WAITING = 2
_WINDOW_SECONDS = 0.05  # the least stepping between two later estimates
_MOST_LOGGED_JOBS = 256

# Threads are for slow steps that mostly wait.
_SLOW_STEP_SECONDS = 2e-4
_MOST_THREADS = 32

# The rule for actors that timing must not decide for.
_LARGE_OBSERVATION_BYTES = 4096
_LEAST_STEPS_PER_BOUND = 256
_LEAST_STEPS = 100_000
_LEAST_STEPS_IF_LARGE = 10_000


class Workload(NamedTuple):
    """What a sampler is about to collect.

    Attributes:
        actor_set: The actors.
        worker_actor_set: The actors as the workers get them.
        steps_per_bound: The steps of all environments in one bound.
        is_stepwise: Whether this process has work between two steps, so that each takes an exchange.
        expected_steps: The steps of all environments in the whole call of `learn`.
    """

    actor_set: ActorSet = NO_ACTORS
    worker_actor_set: ActorSet = NO_ACTORS
    steps_per_bound: float = 1
    is_stepwise: bool = False
    expected_steps: float = 0


class _StepTime(NamedTuple):
    """The seconds of one environment's step, without the acting, and whether it mostly waited."""

    seconds: float
    waits: bool = False


class _Reading(NamedTuple):
    """The steps so far, the wall time that they took without the acting, and the processor time of this process."""

    steps: int
    seconds: float
    processor_seconds: float


def choose_from_arguments(whole: Assignment, n_workers: int | None) -> tuple[str, str] | None:
    """The backend and the reason, where a sampler's arguments leave only one. None if an `AutoBackend` must choose."""
    if whole.timeout or whole.max_restarts:
        return "process", "only a process can be stopped and replaced"
    if whole.total == 1 or n_workers == 1 or any(isinstance(factory, InstanceFactory) for factory in whole.factories):
        return "inline", "there is one worker, or instances that are the user's"
    return None


class AutoBackend:
    """Starts a sampler's workers inline, and decides whether and when they move.

    Attributes:
        has_begun: Whether it has seen actors, or has settled without them.
        is_timing: Whether it wants the next step as a job of its own.
    """

    def __init__(self, whole: Assignment, n_workers: int | None) -> None:
        self._n_workers = n_workers
        self._n_envs = whole.total
        self._n_processes = n_workers or min(usable_cores(), whole.total)
        self._ties = Ties(whole.factories)
        started = time.perf_counter()
        self.workers = WorkerSet(whole, Choice("inline", n_workers or 1, "'auto' starts there, and times the steps"))
        self._making_seconds = time.perf_counter() - started
        self._ties.note_envs(self._envs())
        self.storage = Storage(self.workers.backend)

        self.has_begun = False
        self.is_timing = False
        self._is_open = True  # whether the environments may still leave this thread
        self._workload = Workload()
        self._log: list[moving.LoggedJob] = []
        self._is_log_whole = True  # whether it holds all that the environments have been through
        self._handed: dict[tuple[int, str], Any] = {}  # attributes that the script holds, by environment and name
        self._copies: dict[tuple[int, str], ScriptValues] = {}  # the same, once the environments have their own
        self._first_times: list[_StepTime] = []
        self._last_estimate = math.inf  # the seconds of a step
        self._last_reading = self._read()
        self._steps_taken = 0
        if self.workers.is_compiled and n_workers is None:
            self.stay("the environments are compiled, and run on all cores here")

    @property
    def has_moved(self) -> bool:
        """Whether the environments are on another backend than inline."""
        return self.workers.choice.backend != "inline"

    @property
    def wants_exchanges(self) -> bool:
        """Whether the sampler's exchanges are to go through `exchange`, to be timed or logged."""
        return self.is_timing or self._is_log_whole

    def is_tied(self) -> bool:
        """Whether the environments are inline, and share something with the script that keeps them there."""
        return not self.has_moved and self._ties.reason_to_stay(self._envs()) is not None

    def begin(self, workload: Workload) -> None:
        """Take note of new actors. For those that timing must not decide for, choose now."""
        is_first = not self.has_begun
        self.has_begun = True
        self._workload = workload
        if not self._is_open:
            return
        actors = workload.actor_set.actors
        for actor in actors:
            if isinstance(actor, FunctionActor):
                self._ties.note_actor(actor.function)
        if all(actor.batch_invariant for actor in actors):
            self.is_timing |= is_first
            return
        reason = f"the torch engine has {workload.expected_steps:,.0f} steps to go"
        if not is_first:
            self.stay("the policy went over to the torch engine")
        elif self._n_workers or (self._n_processes > 1 and self._is_enough_work()):
            self._move(Choice("process", self._n_processes, reason))
        else:
            self.stay(f"{reason}, so processes would not repay their start")

    def reconsider(self, workload: Workload) -> None:
        """Before a collection: move if that now repays, or come back if the script has changed what they read."""
        self._workload = workload
        if self.workers.choice.backend == "process":
            self._warn_of_edited_copies()
            edited = self._ties.edited()
            if edited is not None:
                self.stay(f"the script changed {edited!r}, which they read")
        elif self._is_open and not self.is_timing:
            seconds = self._recent_step_seconds()
            if seconds is not None:
                self._choose(_StepTime(seconds))

    def stay(self, reason: str) -> None:
        """Have the environments in this process from now on. Those that were moved to other processes come back."""
        self.has_begun = True
        inline = Choice("inline", self._n_workers or 1, reason)
        if self._is_open:
            self._settle()
            self.workers.choice = inline
        elif self.workers.choice.backend == "process":
            problem = moving.move_anyway(self.workers, self.storage, self._workload.worker_actor_set, inline)
            if problem is not None:
                warnings.warn(
                    f"backend='auto' had moved the environments to other processes, and made them anew here since "
                    f"{reason}. They aren't as they were, because of {problem}. Pass backend='inline' to avoid this.",
                    stacklevel=3,
                )

    def note_answered(self, requests: Mapping[int, Request], answers: Answers) -> None:
        """Note the changes that new environments must get too, and the parts of these that the script now holds."""
        answered = {env: request for env in answers.values if isinstance(request := requests[env], EnvRequest)}
        changes = {env: request for env, request in answered.items() if may_change(request)}
        if changes:
            self._add_to_log(NO_ACTORS, Job(steps=0, requests=changes))
        for env, request in answered.items():
            if request.kind == "get_attr":
                self._note_handed(env, request.name, answers.values[env])
            elif request.kind == "set_attr":
                self._note_handed(env, request.name, request.args[0])

    def _note_handed(self, env: int, name: str, value: object) -> None:
        if self.workers.choice.backend == "process":
            self._copies[env, name] = ScriptValues(enters_classes=False)
            self._copies[env, name].add(name, value)
        elif self._is_open and (is_editable(value) or isinstance(value, MethodType)):
            self.stay(f"the script shares the attribute {name!r} with the environments")
        elif self._is_open:
            self._handed[env, name] = value

    def _warn_of_edited_copies(self) -> None:
        edited = {name for (_, name), copy in self._copies.items() if copy.changed()}
        if edited:
            self._copies = {(env, name): copy for (env, name), copy in self._copies.items() if name not in edited}
            warnings.warn(
                f"The script has edited its copy of the attributes {sorted(edited)}. backend='auto' has moved the "
                "environments to other processes, which don't see that. Use set_attr, or pass backend='inline'.",
                stacklevel=3,
            )

    # The first jobs.

    def exchange(self, actor_set: ActorSet, job: Job, rollout: Rollout) -> list[Report]:
        """Do one of the sampler's first exchanges. After enough steps have been timed, choose."""
        self._add_to_log(actor_set, job)
        processor_before = time.process_time()
        waits_before = _voluntary_waits()
        reports = self.storage.exchange(actor_set, job, rollout)
        steps = sum(report.steps for report in reports)
        if self.is_timing and steps:
            acting = sum(report.acting_seconds for report in reports)
            wall = (sum(report.seconds for report in reports) - acting) / steps
            processor = (time.process_time() - processor_before) / steps
            # A busy processor also makes the wall time long, but the system then takes the core away by force.
            gave_way = _voluntary_waits() - waits_before >= steps / 2
            waits = gave_way and wall > _SLOW_STEP_SECONDS and processor < wall / 2
            self._note_first_time(_StepTime(wall if waits else min(wall, processor), waits))
        return reports

    def forget_jobs(self) -> None:
        """Give up the log, since it can't bring new environments to where these are."""
        self._log = []
        self._is_log_whole = False

    def _add_to_log(self, actor_set: ActorSet, job: Job) -> None:
        if len(self._log) >= _MOST_LOGGED_JOBS:
            self.forget_jobs()
        if self._is_log_whole:
            try:
                self._log.append(moving.LoggedJob.of(self.storage, actor_set, job))
            except ConfigError as error:
                self.stay(str(error))

    def _note_first_time(self, step: _StepTime) -> None:
        self._first_times.append(step)
        timed = self._first_times[1:]
        waits = all(step.waits for step in timed)
        if len(timed) < (_TIMED_STEPS_IF_WAITING if waits else _TIMED_STEPS):
            return
        self.is_timing = False
        self._last_estimate = min(step.seconds for step in timed)
        self._choose(_StepTime(self._last_estimate, waits))
        self.forget_jobs()
        self._last_reading = self._read()

    # Choosing.

    def _choose(self, step: _StepTime) -> None:
        """Move if that is likely to repay. A loop of short runs is expected to go on for as long as it has lasted."""
        workload = self._workload
        steps_ahead = max(workload.expected_steps, self._steps_taken)
        reason = f"a step takes {step.seconds * 1e6:,.0f} microseconds"
        # Environments that draw from a global generator would take turns on threads.
        if step.waits and not any(survey(env).generators for env in self._envs()):
            choice = Choice("thread", self._n_workers or min(self._n_envs, _MOST_THREADS), f"{reason}, mostly waiting")
            saved_per_step = step.seconds * (1 - 1 / choice.n_workers)
            cost = self._making_seconds
        else:
            choice = Choice("process", self._n_workers or int(min(self._n_processes, own_cores())), reason)
            steps_per_exchange = self._n_envs if workload.is_stepwise else workload.steps_per_bound
            saved_per_step = step.seconds * (1 - 1 / choice.n_workers) - _EXCHANGE_SECONDS / steps_per_exchange
            to_repeat = self._sum_at_cursors("t") * step.seconds
            cost = _START_SECONDS + (self._making_seconds + to_repeat) / choice.n_workers
        if self._n_workers or steps_ahead * saved_per_step > cost:
            self._move(choice)
        else:
            self.workers.choice = self.workers.choice._replace(reason=f"{reason}, so a move would not repay yet")

    def _is_enough_work(self) -> bool:
        """Whether processes are likely to repay their cost, judged without timing."""
        workload = self._workload
        if workload.steps_per_bound < _LEAST_STEPS_PER_BOUND:
            return False
        specs = self.workers.agent_groups.groups
        observation_bytes = max(sum(leaf.nbytes for leaf in spec.obs.leaves) for spec in specs)
        if observation_bytes > _LARGE_OBSERVATION_BYTES:
            return workload.expected_steps >= _LEAST_STEPS_IF_LARGE
        # An exchange at every step repays only costly steps.
        return workload.expected_steps >= _LEAST_STEPS and not workload.is_stepwise

    def _move(self, choice: Choice) -> None:
        """Move, unless something speaks against it. Either way, that is the last time."""
        actor_set = self._workload.worker_actor_set
        obstacle = self._obstacle_to(choice)
        log = self._log if self._is_log_whole else None
        self._settle()
        if obstacle is None and log is not None:
            moving.start_over(self.workers, self.storage, actor_set, choice, log)
        elif obstacle is None:
            obstacle = moving.move_if_exact(self.workers, self.storage, actor_set, choice)
        if obstacle is not None:
            reason = f"backend={choice.backend!r} is likely to be faster, but {obstacle}"
            self.workers.choice = self.workers.choice._replace(reason=reason)
        for (env, name), value in self._handed.items():
            self._note_handed(env, name, value)
        self._handed = {}
        if not self.has_moved:
            _log.warning("The environments stay inline: %s. Name a backend to decide.", self.workers.choice.reason)

    def _obstacle_to(self, choice: Choice) -> str | None:
        envs = self._envs()
        obstacle = self._ties.reason_to_stay(envs)
        if obstacle is None and not self._is_log_whole:
            # Two sets are open during a late move, which state outside this process wouldn't survive.
            handle = open_handle(envs)
            if handle is not None:
                obstacle = f"they are under way, and hold a {handle}"
            elif choice.backend == "thread":
                obstacle = "they are under way, and wait for something outside this process"
        if obstacle is None and choice.backend == "process":
            try:
                pickle_for_worker(self.workers.whole, "environment factory")
                pickle_for_worker(self._workload.worker_actor_set, "actor")
            except ConfigError as error:
                obstacle = f"something can't be pickled ({error.__cause__})"
        return obstacle

    def _settle(self) -> None:
        self._is_open = False
        self.is_timing = False
        self.forget_jobs()

    # Later estimates.

    def _recent_step_seconds(self) -> float | None:
        """A new estimate of a step's time, if there were enough steps for one. One slow stretch doesn't raise it."""
        before = self._last_reading
        if self.storage.stepping_seconds - before.seconds < _WINDOW_SECONDS:
            return None
        now = self._read()
        self._last_reading = now
        steps = now.steps - before.steps
        if steps <= 0:  # a checkpoint has taken the streams back
            return None
        self._steps_taken += steps
        earlier = self._last_estimate
        seconds = min(now.seconds - before.seconds, now.processor_seconds - before.processor_seconds)
        self._last_estimate = seconds / steps
        return min(earlier, self._last_estimate)

    def _read(self) -> _Reading:
        return _Reading(self._sum_at_cursors("_position"), self.storage.stepping_seconds, time.process_time())

    def _sum_at_cursors(self, column: str) -> int:
        return sum(int(table[column][table.waiting_rows()].sum()) for table in self.storage.tables)

    def _envs(self) -> list[Any]:
        return self.workers.backend.local_envs() or []


def _voluntary_waits() -> int:
    """How often this thread has given up its core to wait. Where the system doesn't count that, always 0."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
