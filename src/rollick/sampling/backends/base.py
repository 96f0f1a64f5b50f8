"""What a sampler asks of the place where its workers run."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from rollick.envs.journal import EnvSnapshot
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.worker import Assignment, Job, Report
from rollick.spaces.groups import AgentGroups
from rollick.spaces.tree import Array


class Backend(ABC):
    """
    Attributes:
        firsts: The index of each worker's first environment.
        casts: What each worker found in its environments.
        slabs: Each worker's part of each table. At first they hold the opening observations. After `attach`
            they are windows on the sampler's tables, unless a worker had to move one to its own memory.
        memories: Each environment, by its index, as of the last job that was to remember it.
    """

    worker_groups: list[AgentGroups]
    slabs: list[list[Table]]
    shares_memory = False

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self.firsts = [assignment.first for assignment in assignments]
        self.snapshots: dict[int, EnvSnapshot] = {}
        self._warned = False

    def allocate(self, streams: int, capacity: int, width: int) -> Array:
        """Zeroed records that the workers can reach."""
        return np.zeros((streams, capacity, width), np.uint8)

    def attach(self, tables: list[Table]) -> None:
        """Hand the workers their parts of tables whose records came from `allocate`."""
        self.slabs, first = [], 0
        for agent_groups in self.worker_groups:
            parts = []
            for table, members in zip(tables, agent_groups.members, strict=True):
                span = slice(first * len(members), (first + agent_groups.n_envs) * len(members))
                parts.append(Table(table.layout, table.records[span], table.history, table.cursors[span]))
            self.slabs.append(parts)
            first += agent_groups.n_envs

    def run(self, actor_set: ActorSet, job: Job) -> list[Report]:
        """Have every worker do the job, and bring `slabs` up to date."""
        reports = self._run(actor_set, job)
        for worker, report in enumerate(reports):
            if report.snapshots:
                self._keep_snapshots(self.firsts[worker], report.snapshots)
            if report.problems and not self._warned:
                self._warned = True
                warnings.warn(
                    f"This resume isn't exact, because of {report.problems[0]}. Environments like that start a fresh "
                    "episode. Give them get_state() and set_state(state), or draw randomness from self.np_random.",
                    stacklevel=2,
                )
        return reports

    def _keep_snapshots(self, first: int, snapshots: Sequence[EnvSnapshot]) -> None:
        for index, snapshot in enumerate(snapshots, first):
            self.snapshots[index] = snapshot.after(self.snapshots.get(index))

    @abstractmethod
    def _run(self, actor_set: ActorSet, job: Job) -> list[Report]: ...

    @abstractmethod
    def close(self, after: BaseException | None = None) -> None:
        """Stop the workers. A failure is raised, or noted on the error `after` which this is called."""
