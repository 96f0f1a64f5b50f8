"""A sampler's tables: made large enough before a bound, and put together again after it."""

import itertools
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column, Layout
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table, convert
from rollick.sampling.backend import Backend
from rollick.sampling.lineup import Lineup
from rollick.sampling.worker import Job, Report

_FIRST_CAPACITY = 32  # for a bound in episodes, whose length nobody knows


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

    def exchange(self, lineup: Lineup, job: Job, rollout: Rollout) -> list[Report]:
        """Have every worker do the job. `rollout` is the one that holds these tables."""
        steps = 0 if job.reset else int(job.steps if job.quota is None else min(job.steps, _FIRST_CAPACITY))
        if not self._handed or steps > self._room:
            self.reserve(steps)
        self._room = 0
        reports = self.backend.run(lineup, job)
        self.absorb(reports)
        endings = []
        for report in reports:
            rollout.steps += report.steps
            endings += report.endings
            self.timing[0] += report.acting_seconds
            self.timing[1] += report.seconds
        if endings:
            rollout._endings += sorted(endings, key=lambda ending: (ending.tick, ending.episode.env))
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

    def absorb(self, reports: Sequence[Report]) -> None:
        """Take in what the workers wrote elsewhere: outgrown tables, and final observations."""
        slabs = self.backend.slabs
        for own, group, records in self._handed:
            if own[group].records is not records:
                self._handed = []
        for group, table in () if self._handed else enumerate(self.tables):
            self._merge(table, [parts[group] for parts in slabs])
        for worker, report in enumerate(reports):
            for group, finals in enumerate(report.finals) if any(report.finals) else ():
                table, firsts, cast = self.tables[group], self.backend.firsts, self.backend.casts[worker]
                first = (firsts[worker] - firsts[0]) * len(cast.members[group])
                for stream, index, final in finals:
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

    def release(self) -> None:
        """Leave the tables to whoever holds them, and go on in new ones."""
        released = self.tables
        self.replace([table.tail() for table in released])
        if self.backend.shares_memory:  # each mapping keeps a file open, and people hold many rollouts
            for table in released:
                table.resize(table.capacity - table.room())


def joined(parts: Sequence[Sequence[Table]]) -> list[Table]:
    """Each group's table, from every worker's part of it."""
    tables = []
    for pieces in zip(*parts, strict=True):
        sizes = [len(piece.records) for piece in pieces]
        tables.append(Table.empty(pieces[0].layout, sum(sizes), pieces[0].history + 1, pieces[0].history))
        for piece, first in zip(pieces, itertools.accumulate(sizes, initial=0), strict=False):
            tables[-1].append(piece, first)
    return tables
