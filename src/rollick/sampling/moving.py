"""Taking a sampler's environments to another backend, by making them anew there and bringing them to the same state.

The tables stay as they are, so a move may come between any two steps of a collection.
"""

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollick.envs.journal import EnvSnapshot
from rollick.errors import ConfigError, RollickError
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.kernels.records import EMPTY
from rollick.sampling.actor_set import NO_ACTORS, ActorSet
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.packing import pickle_for_worker
from rollick.sampling.fingerprints import fingerprint
from rollick.sampling.storage import Storage
from rollick.sampling.worker import Job, Report
from rollick.sampling.worker_set import Choice, WorkerSet


class LoggedJob(NamedTuple):
    """A job, with the rows that it went on from and its actors as they were then, pickled."""

    job: Job
    tables: list[Table]
    actors: bytes

    @classmethod
    def of(cls, storage: Storage, actor_set: ActorSet, job: Job) -> "LoggedJob":
        """The entry for a job that is about to be done. Raises a `ConfigError` if the actors can't be pickled."""
        return cls(job, [table.tail() for table in storage.tables], pickle_for_worker(actor_set, "actor"))


def start_over(
    workers: WorkerSet, storage: Storage, actor_set: ActorSet, choice: Choice, log: Sequence[LoggedJob]
) -> None:
    """Close the environments, make new ones on the chosen backend, and have those do every job since the start.

    That is exact whatever state they keep, and never has two sets open. If they don't work there, they come back.
    """
    before = workers.choice
    workers.keep_only(None)
    try:
        repeated = _repeat(workers.start(choice), log)
    except RollickError as error:
        workers.keep_only(None, after=error)
        choice = before._replace(reason=f"the environments don't work with {choice.backend!r}: {_gist(error)}")
        repeated = _repeat(workers.start(choice), log)
    workers.use(repeated.backend, choice)
    storage.change_backend(repeated.backend)
    if not all(map(_wait_alike, storage.tables, repeated.tables)):  # they don't follow their seeds
        _exchange(storage, actor_set, Job(reset=True))


def move_if_exact(workers: WorkerSet, storage: Storage, actor_set: ActorSet, choice: Choice) -> str | None:
    """Bring new environments on the chosen backend to the state of the present ones, and then close those.

    Returns:
        Why that didn't work, in which case the present ones go on. None if it did.
    """
    try:
        state = _State.of(storage, actor_set)
        trial = Storage(workers.start(choice), [table.tail() for table in storage.tables])
        problem = state.restore(trial, actor_set)
    except RollickError as error:
        problem = _gist(error)
    if problem is not None:
        workers.keep_only(storage.backend)
        return problem
    workers.use(trial.backend, choice)
    storage.change_backend(trial.backend)
    return None


def move_anyway(workers: WorkerSet, storage: Storage, actor_set: ActorSet, choice: Choice) -> str | None:
    """Close the environments, and bring new ones on the chosen backend as near to their state as can be.

    Returns:
        What differs in the new ones, or None.
    """
    state = _State.of(storage, actor_set)
    workers.keep_only(None)
    workers.use(workers.start(choice), choice)
    storage.change_backend(workers.backend)
    return state.restore(storage, actor_set)


class _State(NamedTuple):
    """Each environment's snapshot and fingerprint, by its index."""

    snapshots: dict[int, EnvSnapshot]
    fingerprints: dict[int, int]

    @classmethod
    def of(cls, storage: Storage, actor_set: ActorSet) -> "_State":
        _exchange(storage, actor_set, Job(steps=0, take_snapshots=True))
        return cls(dict(storage.backend.snapshots), _fingerprints(storage))

    def restore(self, storage: Storage, actor_set: ActorSet) -> str | None:
        """Bring the storage's environments to this state. Returns what went wrong, or None."""
        for report in _exchange(storage, actor_set, Job(steps=0, restore=self.snapshots, is_quiet=True)):
            if report.problems:
                return report.problems[0]
        for env, found in _fingerprints(storage).items():
            if found != self.fingerprints[env]:
                return f"environment {env}: it holds state that outlasts an episode, and has no get_state for that"
        return None


def _fingerprints(storage: Storage) -> dict[int, int]:
    n_envs = sum(agent_groups.n_envs for agent_groups in storage.backend.worker_groups)
    answers = storage.ask(NO_ACTORS, dict.fromkeys(range(n_envs), fingerprint))
    if answers.error is not None:
        raise ConfigError(f"The state of the environments can't be read: {_gist(answers.error)}")
    return answers.values


def _repeat(backend: Backend, log: Sequence[LoggedJob]) -> Storage:
    """Have new workers do the logged jobs, on a storage of their own."""
    storage = Storage(backend)
    for job, tables, actors in log:
        storage.replace([table.tail() for table in tables])
        if job.requests is None:
            _exchange(storage, pickle.loads(actors), job._replace(is_quiet=True))
        else:
            error = storage.ask(NO_ACTORS, job.requests).error
            if error is not None:
                raise error
    return storage


def _exchange(storage: Storage, actor_set: ActorSet, job: Job) -> list[Report]:
    return storage.exchange(actor_set, job, Rollout(storage.backend.worker_groups[0], [], {}, ()))


def _wait_alike(first: Table, second: Table) -> bool:
    """Whether the streams of two tables are at the same steps, and show the same there."""
    first_rows = first.waiting_rows()
    second_rows = second.waiting_rows()
    if not np.array_equal(first["_state"][first_rows], second["_state"][second_rows]):
        return False
    is_filled = first["_state"][first_rows] != EMPTY
    columns = ["t", "_return", "obs"]
    if first.layout.spec.masked:
        columns.append("mask")
    return all(
        np.array_equal(one[first_rows[is_filled]], other[second_rows[is_filled]])
        for name in columns
        for one, other in zip(first.leaves(name), second.leaves(name), strict=True)
    )


def _gist(error: Exception) -> str:
    """The line of an error's message that names the cause. After a traceback, that is the last."""
    return str(error).strip().splitlines()[-1]
