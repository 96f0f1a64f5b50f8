"""The two ends of the link between a parent and a worker in another process, whatever carries their messages."""

import pickle
import time
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from rollick.envs.code_pickling import pickle_with_source
from rollick.envs.driver import IDLE, Compilation
from rollick.envs.journal import EnvSnapshot
from rollick.errors import EnvError
from rollick.experience.table import Table
from rollick.sampling.asking import Answers, Request, UnsendableError, answer_all
from rollick.sampling.backends import env_registrations
from rollick.sampling.backends.packing import PackedActors, unpickle_in_worker
from rollick.sampling.backends.portable import PortableError, pickle_for_script
from rollick.sampling.pulse import PulseReading
from rollick.sampling.worker import Assignment, Job, Report, Worker
from rollick.spaces.groups import AgentGroups

FROZEN_SECONDS = 10.0
"""The least time without a heartbeat after which a worker counts as frozen. A longer `timeout` takes its place."""
_BUILD_SECONDS = 60.0  # on top of `timeout`, for imports and for making the environments
_KEEP_HERE = "With backend='inline' or 'thread', nothing has to be sent."


class WorkerLostError(EnvError):
    """A worker died or hung, as opposed to an environment that raised."""


class FirstAnswer(NamedTuple):
    """What a worker tells its parent when it has made its environments."""

    agent_groups: AgentGroups
    tables: list[Table]  # with the opening observations
    snapshots: Sequence[EnvSnapshot]  # only if the worker is to be replaced when it is lost
    compilation: Compilation | None


def build_worker(registrations: bytes, assignment: bytes, pulse: memoryview) -> Worker:
    """In a new process, make the worker. The parent sent `env_registrations.export()` and the pickled assignment."""
    env_registrations.install(registrations)
    return Worker(unpickle_in_worker(assignment, "environment factory"), pulse)


def first_answer(worker: Worker) -> bytes:
    """A new worker's pickled `FirstAnswer`."""
    snapshots: Sequence[EnvSnapshot] = ()
    if worker.assignment.max_restarts:
        snapshots = worker.run(Job(steps=0, take_snapshots=True)).snapshots
    pickled: bytes = cloudpickle.dumps(FirstAnswer(worker.agent_groups, worker.tables, snapshots, worker.compilation))
    return pickled


def pack_requests(requests: Mapping[int, Request]) -> dict[int, bytes]:
    """Each request pickled, for a `Job`. Raises an `UnsendableError` if one can't be."""
    distinct = {id(request): request for request in requests.values()}
    try:
        pickled = {key: pickle_with_source(request) for key, request in distinct.items()}
    except Exception as error:
        raise UnsendableError(f"The arguments can't be sent to a worker process: {error}. {_KEEP_HERE}") from error
    return {env: pickled[id(request)] for env, request in requests.items()}


def run_job(worker: Worker, job: Job) -> Report:
    """In a worker's process, do a job. Its snapshots are taken after its requests, and so hold their changes."""
    if job.requests is None:
        report = worker.run(job)
        report.answers = None
        return report
    problems: Sequence[str] = ()
    if job.restore is not None:
        problems = worker.run(Job(steps=0, restore=job.restore)).problems
    answers = _packed_answers(worker, job.requests)
    report = worker.run(job._replace(restore=None))
    report.problems = problems
    report.answers = answers
    return report


def _packed_answers(worker: Worker, packed: Mapping[int, bytes]) -> bytes:
    try:
        requests = {env: pickle.loads(request) for env, request in packed.items()}
    except Exception as error:
        return _packed_refusal(f"A worker process can't load the arguments: {error!r}.")
    values, failure = answer_all(worker.driver, requests)
    if any(isinstance(value, types.MethodType) for value in values.values()):
        return _packed_refusal("A method from a worker process would act on a copy. Call it through env_method.")
    try:
        return pickle_for_script((values, None if failure is None else PortableError(failure)))
    except Exception as error:
        return _packed_refusal(f"The answer can't be sent from its worker process: {error}.")


def _packed_refusal(reason: str) -> bytes:
    return pickle.dumps(({}, UnsendableError(f"{reason} {_KEEP_HERE}")))


def unpack_answers(report: Report) -> Answers:
    """The answers in the report of a job with requests."""
    assert report.answers is not None
    try:
        return Answers(*pickle.loads(report.answers))
    except Exception as error:
        return Answers({}, UnsendableError(f"The answer of a worker process can't be loaded: {error!r}. {_KEEP_HERE}"))


class WorkerLink(ABC):
    """The parent's end of one worker in another process.

    Making a link starts the worker, which calls `build_worker` and then sends its `first_answer`.

    Attributes:
        assignment: The worker's environments.
        packed_actors: The actors that the worker was last sent.
    """

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.packed_actors: PackedActors | None = None
        self._last_pulse = PulseReading(called_env=IDLE, call_count=0, heartbeat=0)
        self.restart_clocks()

    @abstractmethod
    def receive(self) -> Any:
        """The worker's answer that is ready, which may be an exception. Raises `WorkerLostError` if none will come."""

    @abstractmethod
    def read_pulse(self) -> PulseReading | None:
        """The worker's pulse, without waiting. None if there is no news of it."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker at once."""

    def restart_clocks(self) -> None:
        """Count the worker's time from now, because it has something new to do."""
        now = time.monotonic()
        self._call_seen_at = now
        self._heartbeat_seen_at = now

    def watch(self) -> None:
        """Raise `WorkerLostError` if there is a timeout, and an environment hangs or the whole worker is frozen."""
        timeout = self.assignment.timeout
        if timeout is None:
            return
        pulse = self.read_pulse()
        now = time.monotonic()
        last = self._last_pulse
        allowance = _BUILD_SECONDS if last.call_count == 0 else 0.0
        if pulse is not None:
            if pulse.called_env != last.called_env or pulse.call_count != last.call_count:
                self._call_seen_at = now
            elif pulse.called_env != IDLE and now - self._call_seen_at > timeout + allowance:
                raise WorkerLostError(f"Environment {pulse.called_env} hung: one call took over timeout={timeout:g} s.")
            if pulse.heartbeat != last.heartbeat:
                self._heartbeat_seen_at = now
            self._last_pulse = pulse
        silence = now - self._heartbeat_seen_at
        if silence > max(timeout, FROZEN_SECONDS) + allowance:
            raise self.lost_error(f"gave no sign of life for {silence:.0f} s", self._last_pulse.called_env)

    def lost_error(self, fate: str, called_env: int = IDLE) -> WorkerLostError:
        """The error for the loss of this worker. `fate` says what its process did, such as "exited with code 3"."""
        if called_env != IDLE:
            return WorkerLostError(f"Environment {called_env} was being called when its worker process {fate}.")
        envs = self.assignment.env_indices
        whose = f"environment {envs[0]}" if len(envs) == 1 else f"environments {envs[0]} to {envs[-1]}"
        return WorkerLostError(f"The worker process of {whose} {fate}.")
