"""A sampler's tables: made large enough before a bound, and put together again after it."""

import itertools
import operator
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from rollick.envs.recorder import Final
from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column, Layout
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table, convert
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.backends.base import Backend
from rollick.sampling.worker import Job, Report

_FIRST_CAPACITY = 32  # for a bound in episodes, whose length nobody knows
_WORTH_COPYING = 1 << 20  # bytes
_WHEN_AND_WHERE = operator.attrgetter("tick", "env")


class Storage:
    """
    Attributes:
        timing: The workers' seconds: in acting, and in all.
    """

    def __init__(self, backend: Backend, tables: list[Table] | None = None) -> None:
        self.backend = backend
        self.tables = tables or joined(backend.slabs)
        self.timing = [0.0, 0.0]
        self._handed: list[tuple[list[Table], int, object]] = []  # where each slab is, and its records
        self._capacity = 0
        self._room = 0  # a number of steps that the tables are known to have room for

    @property
    def is_handed(self) -> bool:
        """Whether the workers' slabs are windows on the tables."""
        return bool(self._handed)

    def exchange(self, actor_set: ActorSet, job: Job, rollout: Rollout) -> list[Report]:
        """Have every worker do the job. `rollout` is the one that holds these tables."""
        steps = 0 if job.reset else int(job.steps if job.quota is None else min(job.steps, _FIRST_CAPACITY))
        if not self._handed or steps > self._room:
            self.reserve(steps)
        self._room, before = 0, [table.cursors.copy() for table in self.tables]
        try:
            reports = self.backend.run(actor_set, job)
        except BaseException:
            # A hook may hold the rollout, which keeps the bounds that were finished. The rest may not even be here.
            for table, cursors in zip(self.tables, before, strict=True):
                table.cursors[:] = cursors
            raise
        for own, group, records in self._handed:
            if own[group].records is not records:
                self._take_in_outgrown()
                break
        endings = []
        for worker, report in enumerate(reports):
            rollout.steps += report.steps
            self.timing[0] += report.acting_seconds
            self.timing[1] += report.seconds
            if any(report.finals):
                self._keep_finals(worker, report.finals)
            endings += report.endings
        if endings:
            rollout.endings += sorted(endings, key=_WHEN_AND_WHERE)
        return reports

    def replace(self, tables: list[Table]) -> None:
        """Go on from other tables."""
        self.tables, self._handed, self._capacity = tables, [], 0

    def require(self, columns: Sequence[Mapping[str, Column]], history: int) -> None:
        """Give each group's table these columns, and this many rows of history. No rows may be in them yet."""
        for group, table in enumerate(self.tables):
            before = table.records
            if history > table.history:
                if (table["t"][table.waiting_rows()] > table.history).any():
                    raise ConfigError(
                        f"The actor looks {history} steps back, but only {table.history} of the running episodes "
                        "were kept. Call sampler.reset() first."
                    )
                table = self.tables[group] = table.tail(history)
            try:
                table.include(columns[group])
            except BadValueError as error:
                raise ConfigError(f"A column can't be added: {error}.") from None
            if table.records is not before:
                self._handed = []

    def reserve(self, steps: int) -> None:
        """Make sure that the workers hold tables with room for `steps` more."""
        if self._handed and all(table.room() >= steps for table in self.tables):
            return
        for table in self.tables:
            needed = table.capacity - table.room() + steps
            # A rollout that is extended again and again doubles, so that it is copied only a few times.
            capacity = max(needed, 2 * (needed - steps - table.history), self._capacity)
            table.move_to(self.backend.allocate(len(table.records), capacity, table.layout.width), table.layout)
        self.backend.attach(self.tables)
        self._handed = [(own, g, slab.records) for own in self.backend.slabs for g, slab in enumerate(own)]

    def _take_in_outgrown(self) -> None:
        self._handed = []
        for group, table in enumerate(self.tables):
            self._merge(table, [parts[group] for parts in self.backend.slabs])

    def _keep_finals(self, worker: int, finals: list[list[Final]]) -> None:
        envs_before = self.backend.firsts[worker] - self.backend.firsts[0]
        for table, members, own in zip(self.tables, self.backend.worker_groups[worker].members, finals, strict=True):
            first = envs_before * len(members)
            for stream, index, final in own:
                if index >= table.history:  # or else the row is an earlier rollout's
                    table.keep_final((first + stream) * table.capacity + index, final)

    def _merge(self, table: Table, slabs: list[Table]) -> None:
        layout: Layout = table.layout
        try:
            for slab in slabs:
                layout = layout.including(slab.layout.extras)
        except BadValueError as error:
            raise ConfigError(f"The environments disagree about a column: {error}.") from None
        capacity = max(slab.capacity for slab in slabs)
        if capacity > table.capacity:
            self._capacity = capacity
        records, first = np.zeros((len(table.records), capacity, layout.width), np.uint8), 0
        for slab in slabs:
            convert(slab.records, slab.layout, records[first : first + len(slab.records)], layout)
            first += len(slab.records)
        table.adopt(records, layout)

    def rewind(self) -> None:
        """Drop the rows, to go on in the same memory."""
        self._room = sys.maxsize
        for table in self.tables:
            table.rewind()
            self._room = min(self._room, table.capacity - 1 - table.history)

    def release(self, seen: bool) -> list[Table]:
        """The rows, in tables that nothing more is written to. If they were `seen`, windows on them may be held."""
        released, shared = self.tables, self.backend.shares_memory
        # People hold many rollouts, and each mapping of shared memory keeps a file open. So that is copied anyway, and
        # copying little is quicker than handing the workers new tables.
        if not seen and (shared or sum(table.records.nbytes for table in released) < _WORTH_COPYING):
            released = [table.copy() for table in released]
            self.rewind()
            return released
        self.replace([table.tail() for table in released])
        for table in released if shared else ():
            table.resize(table.capacity - table.room())
        return released


def joined(parts: Sequence[Sequence[Table]]) -> list[Table]:
    """Each group's table, from every worker's part of it."""
    tables = []
    for pieces in zip(*parts, strict=True):
        sizes = [len(piece.records) for piece in pieces]
        tables.append(Table.empty(pieces[0].layout, sum(sizes), pieces[0].history + 1, pieces[0].history))
        for piece, first in zip(pieces, itertools.accumulate(sizes, initial=0), strict=False):
            tables[-1].append(piece, first)
    return tables
