"""What a sampler asks of the place where its workers run.

A backend starts one `Worker` for each `Assignment`, and then has all of them do one `Job` at a time. To add one:

1. Make a file beside this one, with a subclass of whichever of these is nearest:

   - `LocalBackend`, for workers in this process. Implement `run_job`. An example is `thread.py`.
   - `RemoteBackend`, for workers elsewhere. Implement `start_worker`, `send_job`, `wait_for_answers`, `take_answer`
     and `close`, and a `WorkerLink`. Timeouts, restarts and asynchronous collection then come with it. Examples
     are `process.py`, whose workers share memory with the sampler, and `ray.py`, whose workers send their rows.
   - `Backend`, for anything else. Set `worker_groups` and `worker_tables` in `__init__`, and implement `run_workers`
     and `close`.

2. Give it a name in `BACKENDS`, in `registry.py`. `Sampler` and every model then take that name as `backend=`.
   Every program imports the file, so import an optional package only when the backend starts.
3. Add the name to `BACKENDS` in `tests/worlds.py`, which runs the sampler's tests on it, and to `docs/sampler.md`.
"""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollick.envs.driver import Compilation, Doubt
from rollick.envs.journal import EnvSnapshot
from rollick.experience.table import Table
from rollick.machine import usable_cores
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.worker import Assignment, Job, Report
from rollick.spaces.groups import AgentGroups
from rollick.spaces.tree import Array


class Backend(ABC):
    """A sampler's workers, in the place where they run. A subclass starts them in `__init__`.

    Attributes:
        first_envs: The index of each worker's first environment.
        worker_groups: The agents and spaces that each worker found in its environments.
        worker_tables: Each worker's part of each group's table. At first they hold the opening observations. After
            `attach` they are windows on the sampler's tables, unless a worker had to move one to its own memory.
        compilations: What came of `compile_env` in each worker. It is empty if that is off.
        snapshots: Each environment's, by its index, as of the last job that took snapshots.
        shares_memory: Whether `allocate` gives memory that other processes map. No rollout may keep that.
        default_max_restarts: How many lost workers are replaced, unless the user says.
    """

    worker_groups: list[AgentGroups]
    worker_tables: list[list[Table]]
    shares_memory = False
    default_max_restarts: float = 0

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self.first_envs = [assignment.first for assignment in assignments]
        self.snapshots: dict[int, EnvSnapshot] = {}
        self.compilations: list[Compilation] = []
        self._warned = False
        self._process_id = os.getpid()

    # What a backend must implement.

    @abstractmethod
    def run_workers(self, actor_set: ActorSet, job: Job) -> list[Report]:
        """Have every worker do the job with these actors, bring `worker_tables` up to date, and return the reports."""

    @abstractmethod
    def close(self, after: BaseException | None = None) -> None:
        """Stop the workers. A failure is raised, or noted on the error `after` which this is called."""

    # What a backend may override.

    @classmethod
    def default_workers(cls, n_factories: int) -> int:
        """How many workers share so many environment objects, unless the user says."""
        return min(usable_cores(), n_factories)

    def allocate(self, streams: int, capacity: int, width: int) -> Array:
        """Zeroed, contiguous `[streams, capacity, width]` bytes for a table's records, which workers can reach."""
        return np.zeros((streams, capacity, width), np.uint8)

    def attach(self, tables: list[Table]) -> None:
        """Hand the workers their windows on tables whose records came from `allocate`."""
        self.worker_tables = []
        first_env = 0
        for agent_groups in self.worker_groups:
            windows = []
            for table, members in zip(tables, agent_groups.members, strict=True):
                streams = slice(first_env * len(members), (first_env + agent_groups.n_envs) * len(members))
                windows.append(Table(table.layout, table.records[streams], table.history, table.cursors[streams]))
            self.worker_tables.append(windows)
            first_env += agent_groups.n_envs

    def local_envs(self) -> list[Any] | None:
        """The environments themselves, or None if they aren't in this process."""
        return None

    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one whose workers these are, so that it must leave them alone."""
        return os.getpid() != self._process_id

    def direct_runner(self) -> Callable[[Job], Report] | None:
        """A function that does a `Job` of `repeat_steps` at less cost than `run`, or None if there is none.

        It needs one worker with one table, whose report lists the episodes in the order of their ends, and which
        never outgrows a window that has room for the steps. `Storage.repeater` uses it.
        """
        return None

    # What all backends share.

    def run(self, actor_set: ActorSet, job: Job) -> list[Report]:
        """Have every worker do the job. Keep the snapshots that they report, and warn once of an inexact resume."""
        reports = self.run_workers(actor_set, job)
        for worker, report in enumerate(reports):
            if report.snapshots:
                self.keep_snapshots(worker, report.snapshots)
            if report.problems and not job.is_quiet and not self._warned:
                self._warned = True
                warnings.warn(_inexact_resume(report.problems[0]), stacklevel=2)
        return reports

    def keep_snapshots(self, worker: int, snapshots: Sequence[EnvSnapshot]) -> None:
        """Bring `snapshots` up to date with a worker's, which hold only what is new since its last."""
        for env, snapshot in enumerate(snapshots, self.first_envs[worker]):
            self.snapshots[env] = snapshot.after(self.snapshots.get(env))


def _inexact_resume(problem: str) -> str:
    """The warning for one of the problems that `Driver.restore` returns."""
    if isinstance(problem, Doubt):
        return (
            f"This resume isn't exact, unless this makes no difference in {problem}. The episodes go on. Make the "
            "environment as it was, and give it get_state() and set_state(state) for what outlasts an episode."
        )
    return (
        f"This resume isn't exact, because of {problem}. Environments like that start a fresh episode. Give them "
        "get_state() and set_state(state), or draw randomness from self.np_random."
    )
