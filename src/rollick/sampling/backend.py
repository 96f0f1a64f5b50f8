"""What a sampler asks of the place where its workers run."""

from abc import ABC, abstractmethod

import numpy as np

from rollick.experience.table import Table
from rollick.sampling.worker import Job, Lineup, Report
from rollick.spaces.cast import Cast
from rollick.spaces.tree import Array


class Backend(ABC):
    """
    Attributes:
        firsts: The index of each worker's first environment.
        casts: What each worker found in its environments.
        slabs: Each worker's part of each table. At first they hold the opening observations. After `attach`
            they are windows on the sampler's tables, unless a worker had to move one to its own memory.
    """

    firsts: list[int]
    casts: list[Cast]
    slabs: list[list[Table]]
    shares_memory = False

    def allocate(self, streams: int, capacity: int, width: int) -> Array:
        """Zeroed records that the workers can reach."""
        return np.zeros((streams, capacity, width), np.uint8)

    def attach(self, tables: list[Table]) -> None:
        """Hand the workers their parts of tables whose records came from `allocate`."""
        self.slabs, first = [], 0
        for cast in self.casts:
            parts = []
            for table, members in zip(tables, cast.members, strict=True):
                span = slice(first * len(members), (first + cast.n_envs) * len(members))
                parts.append(Table(table.layout, table.records[span], table.history, table.cursors[span]))
            self.slabs.append(parts)
            first += cast.n_envs

    @abstractmethod
    def run(self, lineup: Lineup, job: Job) -> list[Report]:
        """Have every worker do the job, and bring `slabs` up to date."""

    @abstractmethod
    def close(self, after: BaseException | None = None) -> None:
        """Stop the workers. A failure is raised, or noted on the error `after` which this is called."""
