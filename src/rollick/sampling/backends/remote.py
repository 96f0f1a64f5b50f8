"""What workers in other processes share, here or on a cluster: watching them, and replacing those that are lost."""

import copy
import logging
import math
import pickle
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import cloudpickle

from rollick.envs.driver import IDLE
from rollick.errors import EnvError, RollickError
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.parcels import Packer
from rollick.sampling.worker import Assignment, Job, Report, Worker

_log = logging.getLogger("rollick")

POLL_SECONDS = 0.1
_BUILD_SECONDS = 60.0  # on top of `timeout`, for imports and for making the environments
FROZEN_SECONDS = 10.0
_LOSSES_IN_A_ROW = 3  # where restarts have no limit, a job that ends every worker must still end the run


class WorkerLostError(EnvError):
    """A worker died or hung, as opposed to an environment that raised."""


def portable(error: Exception) -> Exception:
    """The error in a form that the parent can load, with this process's traceback where that helps."""
    if isinstance(error, RollickError):
        return error
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RollickError(f"{type(error).__name__}: {error}")
    error.add_note(trace)
    return error


def opening(worker: Worker) -> bytes:
    """A new worker's first answer."""
    snapshots = worker.run(Job(0, remember=True)).snapshots if worker.assignment.max_restarts else []
    return cloudpickle.dumps((worker.agent_groups, worker.tables, snapshots))  # type: ignore[no-any-return]


class Link(ABC):
    """The parent's end of one worker. Once made, the worker builds its environments and answers with its `opening`."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.actor_set: Any = None  # the packed one that the worker has
        self._call, self._beat = (IDLE, 0), 0
        self.expect()

    @abstractmethod
    def receive(self) -> Any:
        """The answer that is ready. Raises `WorkerLostError` if there will be none."""

    @abstractmethod
    def pulse(self) -> Sequence[int] | None:
        """The `Driver.pulse`, and a count that rises while the process runs at all. None if there is no news."""

    @abstractmethod
    def kill(self) -> None: ...

    def expect(self) -> None:
        self._call_seen = self._beat_seen = time.monotonic()

    def watch(self) -> None:
        """Raise `WorkerLostError` if the worker hangs."""
        timeout = self.assignment.timeout
        if timeout is None:
            return
        pulse, now = self.pulse(), time.monotonic()
        spare = 0.0 if self._call[1] else _BUILD_SECONDS
        if pulse is not None:
            if (pulse[0], pulse[1]) != self._call:
                self._call, self._call_seen = (pulse[0], pulse[1]), now
            elif pulse[0] != IDLE and now - self._call_seen > timeout + spare:
                raise WorkerLostError(f"Environment {pulse[0]} hung: one call took over timeout={timeout:g} s.")
            if pulse[2] != self._beat:
                self._beat, self._beat_seen = pulse[2], now
        if now - self._beat_seen > max(timeout, FROZEN_SECONDS) + spare:
            raise self.lost(f"gave no sign of life for {now - self._beat_seen:.0f} s", self._call[0])

    def lost(self, fate: str, env: int = IDLE) -> WorkerLostError:
        if env != IDLE:
            return WorkerLostError(f"Environment {env} was being called when its worker process {fate}.")
        first, last = self.assignment.span.start, self.assignment.span.stop - 1
        whose = f"environment {first}" if first == last else f"environments {first} to {last}"
        return WorkerLostError(f"The worker process of {whose} {fate}.")


L = TypeVar("L", bound=Link)


class RemoteBackend(Backend, Generic[L]):
    """
    Attributes:
        losses: What became of each worker that was replaced.
        cancelled: Set from another thread, it ends the wait for the workers with an error.
    """

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        super().__init__(assignments)
        self.links: list[L] = []
        self.losses: list[str] = []
        self._packer = Packer()
        self.cancelled = False
        try:
            for assignment in assignments:
                self.links.append(self._start(assignment))
            answers = self._gather(lambda worker: None)
        except BaseException as error:
            self.close(after=error)
            raise
        self.worker_groups, self.slabs = [], []
        for first, (agent_groups, tables, snapshots) in zip(self.firsts, map(pickle.loads, answers), strict=True):
            self.worker_groups.append(agent_groups)
            self.slabs.append(tables)
            self._keep_snapshots(first, snapshots)

    @abstractmethod
    def _start(self, assignment: Assignment) -> L: ...

    @abstractmethod
    def _order(self, link: L, slabs: list[Table], actor_set: Any, job: Job) -> None:
        """`actor_set` is packed, or None if the worker has it."""

    @abstractmethod
    def _ready(self, links: list[L]) -> list[L]:
        """Those that have an answer or are gone, after waiting up to POLL_SECONDS for one."""

    @abstractmethod
    def _take(self, answer: Any, slabs: list[Table]) -> Report:
        """Bring a worker's slabs up to date."""

    def pack(self, actor_set: ActorSet) -> Any:
        """The lineup as it is now, in the form that `_order` takes. It equals the last if nothing has changed."""
        return self._packer.pack(actor_set)

    def _run(self, actor_set: Any, job: Job) -> list[Report]:
        packed = self.pack(actor_set) if isinstance(actor_set, ActorSet) else actor_set
        recovers = self.links[0].assignment.max_restarts > 0
        job = job._replace(remember=True) if recovers else job
        # A worker writes ahead of the cursors that we hold, so only the rows at those need to be kept safe.
        rows = [[(range(len(s.records)), s.cursors.copy()) for s in slabs] for slabs in self.slabs if recovers]
        kept = [[s.records[at] for s, at in zip(*pair, strict=True)] for pair in zip(self.slabs, rows, strict=False)]

        def order(worker: int, job: Job) -> None:
            link = self.links[worker]
            # An actor that hasn't changed here stays in place there, so that any state of its own goes on.
            self._order(link, self.slabs[worker], None if packed == link.actor_set else packed, job)
            link.actor_set = packed
            link.expect()

        def again(worker: int) -> Callable[[], None]:
            for slab, at, records in zip(self.slabs[worker], rows[worker], kept[worker], strict=True):
                slab.records[at] = records
            span = self.links[worker].assignment.span
            restore = {env: (job.restore or self.snapshots)[env] for env in range(span.start, span.stop)}
            return lambda: order(worker, job._replace(restore=restore))

        for worker in range(len(self.links)):
            order(worker, job)
        return [self._take(*pair) for pair in zip(self._gather(again), self.slabs, strict=True)]

    def _gather(self, again: Callable[[int], Callable[[], None] | None]) -> list[Any]:
        """Every worker's answer. For one that is replaced, `again` gives the order that follows its opening."""
        answers: dict[int, Any] = {}
        orders: dict[int, Callable[[], None] | None] = {}
        in_a_row = [0] * len(self.links)
        while pending := [worker for worker in range(len(self.links)) if worker not in answers]:
            if self.cancelled:
                raise RollickError("The collection was cancelled.")
            ready = self._ready([self.links[worker] for worker in pending])
            for worker in pending:
                link = self.links[worker]
                try:
                    if link not in ready:
                        link.watch()
                        continue
                    answer = link.receive()
                except WorkerLostError as error:
                    link.kill()
                    in_a_row[worker] += 1
                    self._allow_restart(link.assignment.max_restarts, in_a_row[worker], error)
                    self.links[worker] = self._start(link.assignment)
                    orders[worker] = again(worker)
                    continue
                if isinstance(answer, Exception):
                    raise answer
                if (follow := orders.pop(worker, None)) is None:
                    answers[worker] = answer
                else:
                    follow()
        return [answers[worker] for worker in range(len(self.links))]

    def _allow_restart(self, limit: float, in_a_row: int, error: WorkerLostError) -> None:
        if limit == math.inf and in_a_row > _LOSSES_IN_A_ROW:
            raise EnvError(f"{error} So did {_LOSSES_IN_A_ROW} workers before it, in the same bound.") from None
        if len(self.losses) >= limit:
            advice = f"All max_restarts={limit:g} are used up." if limit else "With max_restarts, it would be replaced."
            raise EnvError(f"{error} {advice}") from None
        self.losses.append(str(error))
        _log.warning("%s It is being replaced.", error)

    def split(self) -> list[Self]:
        """A backend for each worker, so that each can go at its own pace until they are `join`ed."""
        parts = []
        for worker, link in enumerate(self.links):
            part, one = copy.copy(self), slice(worker, worker + 1)
            part.links, part.firsts, part.worker_groups, part.slabs = (
                [link],
                self.firsts[one],
                self.worker_groups[one],
                self.slabs[one],
            )
            parts.append(part)
        return parts

    def join(self, parts: Sequence[Self]) -> None:
        self.links = [part.links[0] for part in parts]
