"""A sampler's tables: made large enough before a job, and put together again after it."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rollick.envs.recorder import Final
from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column
from rollick.experience.rollout import Ending, Rollout
from rollick.experience.table import Table, convert, require_room
from rollick.kernels.jit import specialised
from rollick.kernels.records import carry_over
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.asking import Answers, Request, UnsendableError
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.link import pack_requests, unpack_answers
from rollick.sampling.backends.local import LocalBackend
from rollick.sampling.backends.packing import PackedActors
from rollick.sampling.worker import Job, Report
from rollick.spaces.tree import Array

ACTING_SECONDS = 0
ALL_SECONDS = 1
"""Indices into `Storage.timing`."""

_FIRST_CAPACITY = 32  # rows for a bound in episodes, whose length nobody knows
_FEW_FINALS = 12  # up to so many are quicker one by one
_WORTH_COPYING_BYTES = 1 << 20
_BY_TICK_AND_ENV = operator.attrgetter("tick", "env")


class Storage:
    """The tables that a backend's workers write into, each on a window of its own.

    Attributes:
        tables: One for each group of agents, with the streams of all workers.
        timing: The workers' seconds in the present run, added up: in acting, and in all.
        stepping_seconds: Their seconds without the acting, since the storage was made.
    """

    def __init__(self, backend: Backend, tables: list[Table] | None = None) -> None:
        self.backend = backend
        self.tables = tables or join_worker_tables(backend.worker_tables)
        self.timing = [0.0, 0.0]
        self.stepping_seconds = 0.0
        # For each window that is handed out: its worker's list of tables, its index there, and its records. Where
        # that place holds other records, the worker has outgrown the window. It is empty while no windows are out.
        self._windows: list[tuple[list[Table], int, Array]] = []
        self._grown_capacity = 0  # the capacity that a worker last grew to, which the next tables start with
        self._known_room = 0  # a number of steps that the tables are known to have room for

    def exchange(self, actor_set: ActorSet | PackedActors, job: Job, rollout: Rollout) -> list[Report]:
        """Have every worker do the job, and add the results to `rollout`, which holds these tables."""
        if job.reset:
            steps = 0
        elif job.quota is None:
            steps = int(job.steps)
        else:
            steps = int(min(job.steps, _FIRST_CAPACITY))
        if not self._windows or steps > self._known_room:
            self.reserve(steps)
        self._known_room = 0

        cursors_before = [table.cursors.copy() for table in self.tables]
        try:
            reports = self.backend.run(actor_set, job)
        except BaseException:
            # A hook may hold the rollout, which keeps the bounds that were finished. The rest may not even be here.
            for table, cursors in zip(self.tables, cursors_before, strict=True):
                table.cursors[:] = cursors
            raise

        for own_tables, group, records in self._windows:
            if own_tables[group].records is not records:
                self._take_in_outgrown()
                break
        endings: list[Ending] = []
        for worker, report in enumerate(reports):
            self._take_in(report, worker)
            rollout.steps += report.steps
            endings += report.endings
        if endings:
            rollout.endings += sorted(endings, key=_BY_TICK_AND_ENV)
        return reports

    def ask(self, actor_set: ActorSet, requests: Mapping[int, Request], take_snapshots: bool = False) -> Answers:
        """Have the environments answer requests, between two steps. Only the loss of a worker is raised."""
        backend = self.backend
        if isinstance(backend, LocalBackend):
            return backend.ask(requests)
        try:
            job = Job(steps=0, requests=pack_requests(requests), take_snapshots=take_snapshots)
        except UnsendableError as error:
            return Answers({}, error)
        reports = self.exchange(actor_set, job, Rollout(backend.worker_groups[0], [], {}, ()))
        return Answers.joined(map(unpack_answers, reports))

    def repeater(self, steps: int, rollout: Rollout, is_watched: bool) -> Callable[[], Rollout] | None:
        """A quick way to rewind and then repeat the last exchange, which took `steps` steps into `rollout`.

        DQN's round is four steps and A2C's five. With a cheap environment, a whole exchange takes as long as those.
        The function overwrites `rollout` and returns it. It is good until anything else is done with the storage,
        and only for actors that bring no new columns. None is returned if the backend has no `direct_runner`, or
        if the last exchange didn't fit its windows.
        """
        run = self.backend.direct_runner() if self._windows else None
        if run is None:
            return None
        (table,) = self.tables
        job = Job(repeat_steps=steps, is_watched=is_watched)
        # With `n_finals`, this is `table.rewind` without Numba's dispatch on types, which takes 3% of such a round.
        rewind_rows = functools.partial(
            _specialised_carry_over(), table.records, table.cursors, table.records, table.history, table.cursors
        )

        def repeat() -> Rollout:
            rewind_rows()
            table.n_finals = 0
            report = run(job)
            self._take_in(report, 0)
            rollout.steps = report.steps
            rollout.endings = report.endings
            return rollout

        return repeat

    def _take_in(self, report: Report, worker: int) -> None:
        """Count a worker's time, and store the final observations of its episodes."""
        timing = self.timing
        timing[ACTING_SECONDS] += report.acting_seconds
        timing[ALL_SECONDS] += report.seconds
        self.stepping_seconds += report.seconds - report.acting_seconds
        if any(report.finals):
            self._keep_finals(report.finals, worker)

    def _keep_finals(self, finals: Sequence[list[Final]], worker: int) -> None:
        backend = self.backend
        envs_before = backend.first_envs[worker] - backend.first_envs[0]
        for table, members, own in zip(self.tables, backend.worker_groups[worker].members, finals, strict=True):
            first_stream = envs_before * len(members)
            if len(own) > _FEW_FINALS:
                table.keep_finals(own, first_stream)
                continue
            for stream, index, final in own:
                if index >= table.history:  # or else the row is an earlier rollout's
                    table.keep_final((first_stream + stream) * table.capacity + index, final)

    def replace(self, tables: list[Table]) -> None:
        """Go on from other tables."""
        self.tables = tables
        self._windows = []
        self._grown_capacity = 0

    def change_backend(self, backend: Backend) -> None:
        """Go on with other workers, whose environments are where the tables have them."""
        self.backend = backend
        self._windows = []

    def require_memory_for(self, steps: int) -> None:
        """Raise a `ConfigError` if so many steps of every environment don't fit into the machine's memory."""
        for table in self.tables:
            require_room(len(table.records), steps, table.layout.width)

    def require(self, columns: Sequence[Mapping[str, Column]], history: int) -> None:
        """Give each group's table these columns, and this many rows of history. No rows may be in them yet."""
        for group, table in enumerate(self.tables):
            records_before = table.records
            if history > table.history:
                if (table["t"][table.waiting_rows()] > table.history).any():
                    raise ConfigError(
                        f"The actor looks {history} steps back, but only {table.history} of the running episodes "
                        "were kept. Call sampler.reset() first."
                    )
                table = table.tail(history)
                self.tables[group] = table
            try:
                table.include(columns[group])
            except BadValueError as error:
                raise ConfigError(f"A column can't be added: {error}.") from None
            if table.records is not records_before:
                self._windows = []

    def reserve(self, steps: int) -> None:
        """Make sure that the workers hold windows with room for `steps` more."""
        if self._windows and all(table.room() >= steps for table in self.tables):
            return
        for table in self.tables:
            used = table.capacity - table.room()
            # A rollout that is extended again and again doubles, so that it is copied only a few times.
            capacity = max(used + steps, 2 * (used - table.history), self._grown_capacity)
            require_room(len(table.records), capacity, table.layout.width)
            table.move_to(self.backend.allocate(len(table.records), capacity, table.layout.width), table.layout)
        self.backend.attach(self.tables)
        self._windows = [
            (own_tables, group, window.records)
            for own_tables in self.backend.worker_tables
            for group, window in enumerate(own_tables)
        ]

    def _take_in_outgrown(self) -> None:
        """Put the tables together anew, since a worker has moved its part to memory of its own."""
        self._windows = []
        for group, table in enumerate(self.tables):
            self._merge(table, [own_tables[group] for own_tables in self.backend.worker_tables])

    def _merge(self, table: Table, parts: list[Table]) -> None:
        """Give `table` new records that hold the rows and columns of all its workers' parts."""
        layout = table.layout
        try:
            for part in parts:
                layout = layout.including(part.layout.extras)
        except BadValueError as error:
            raise ConfigError(f"The environments disagree about a column: {error}.") from None
        capacity = max(part.capacity for part in parts)
        if capacity > table.capacity:
            self._grown_capacity = capacity
        records = np.zeros((len(table.records), capacity, layout.width), np.uint8)
        first_stream = 0
        for part in parts:
            convert(part.records, part.layout, records[first_stream : first_stream + len(part.records)], layout)
            first_stream += len(part.records)
        table.adopt(records, layout)

    def rewind(self) -> None:
        """Drop the rows, to go on in the same memory."""
        self._known_room = sys.maxsize
        for table in self.tables:
            table.rewind()
            self._known_room = min(self._known_room, table.capacity - 1 - table.history)

    def release(self, seen: bool) -> list[Table]:
        """Return the rows in tables that nothing more is written to, and go on without them.

        `seen` says that the user's code has seen the tables, and so may hold arrays that are windows on them.
        """
        released = self.tables
        is_shared = self.backend.shares_memory
        # People hold many rollouts, and each mapping of shared memory keeps a file open. So that is copied anyway, and
        # copying little is quicker than handing the workers new tables.
        if not seen and (is_shared or sum(table.records.nbytes for table in released) < _WORTH_COPYING_BYTES):
            released = [table.copy() for table in released]
            self.rewind()
            return released
        self.replace([table.tail() for table in released])
        if is_shared:
            for table in released:
                table.resize(table.capacity - table.room())  # which moves it out of shared memory
        return released


@functools.cache
def _specialised_carry_over() -> Callable[[Array, Array, Array, int, Array], None]:
    """The kernel `carry_over`, for contiguous records and cursors only."""
    records = np.zeros((1, 1, 1), np.uint8)
    cursors = np.zeros(1, np.int64)
    return specialised(carry_over, records, cursors, records, 0, cursors)


def join_worker_tables(worker_tables: Sequence[Sequence[Table]]) -> list[Table]:
    """Each group's whole table, from every worker's part of it."""
    tables = []
    for parts in zip(*worker_tables, strict=True):
        history = parts[0].history
        n_streams = sum(len(part.records) for part in parts)
        table = Table.empty(parts[0].layout, n_streams, capacity=history + 1, history=history)
        first_stream = 0
        for part in parts:
            table.append(part, first_stream)
            first_stream += len(part.records)
        tables.append(table)
    return tables
