"""The base of the backends whose workers are in other processes: it waits for them, and replaces those it loses."""

import copy
import logging
import math
import pickle
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

from rollick.errors import EnvError, RollickError
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.backends.base import Backend
from rollick.sampling.backends.link import FirstAnswer, WorkerLink, WorkerLostError
from rollick.sampling.backends.packing import PackedActors, Packer, pickle_for_worker
from rollick.sampling.worker import Assignment, Job, Report
from rollick.spaces.tree import Array

_log = logging.getLogger("rollick")

POLL_SECONDS = 0.1
"""The longest that a wait for workers may block, before they are watched again."""
_LOSSES_IN_A_ROW = 3  # where restarts have no limit, a job that ends every worker must still end the run

LinkT = TypeVar("LinkT", bound=WorkerLink)


class _SavedRows:
    """A copy of the row at each cursor of a table.

    A worker writes ahead of the cursors that the parent holds, so it can spoil no other row before it is lost.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._index = range(len(table.records)), table.cursors.copy()
        self._records: Array = table.records[self._index]

    def put_back(self) -> None:
        """Undo whatever was written to those rows since."""
        self._table.records[self._index] = self._records


class RemoteBackend(Backend, Generic[LinkT]):
    """A backend with a `WorkerLink` to each of its workers. A subclass says how the messages travel.

    Attributes:
        links: One for each worker.
        losses: What became of each worker that was replaced.
        cancelled: Set from another thread, it ends the wait for the workers with an error.
    """

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        super().__init__(assignments)
        self.links: list[LinkT] = []
        self.losses: list[str] = []
        self.cancelled = False
        self._packer = Packer()
        self._first_pickles: dict[int, bytes] = {}  # of assignments, by their first environment
        try:
            for assignment in assignments:
                self.links.append(self.start_worker(assignment))
            answers = self._gather()
        except BaseException as error:
            self.close(after=error)
            raise
        self.worker_groups = []
        self.worker_tables = []
        for worker, pickled in enumerate(answers):
            answer: FirstAnswer = pickle.loads(pickled)
            self.worker_groups.append(answer.agent_groups)
            self.worker_tables.append(answer.tables)
            self.keep_snapshots(worker, answer.snapshots)
            if answer.compilation is not None:
                self.compilations.append(answer.compilation)

    # What a subclass must implement, besides `close`.

    @abstractmethod
    def start_worker(self, assignment: Assignment) -> LinkT:
        """Start a worker without waiting for it, and return the link to it."""

    @abstractmethod
    def send_job(self, link: LinkT, tables: list[Table], actors: PackedActors | None, job: Job) -> None:
        """Have a worker start a job, going on from its `tables`. `actors` is None if it has the right ones."""

    @abstractmethod
    def wait_for_answers(self, links: list[LinkT]) -> list[LinkT]:
        """Those of the links whose worker has answered or is gone, after waiting up to POLL_SECONDS for one."""

    @abstractmethod
    def take_answer(self, answer: Any, tables: list[Table]) -> Report:
        """Bring a worker's `tables` up to date with its answer to a job, and return the report in that."""

    # What all remote backends share.

    def pack(self, actor_set: ActorSet) -> PackedActors:
        """The actors as they are now, in the form that `send_job` takes. It equals the last if nothing has changed."""
        return self._packer.pack(actor_set)

    def run_workers(self, actor_set: ActorSet | PackedActors, job: Job) -> list[Report]:
        """Have every worker do the job. The replacement of a lost worker does it again, from the last snapshots."""
        actors = actor_set
        if job.requests is not None and self.links[0].packed_actors is not None:
            actors = self.links[0].packed_actors  # nobody acts, so the latest weights aren't needed
        elif isinstance(actor_set, ActorSet):
            actors = self.pack(actor_set)
        saved_rows = []
        if self.links[0].assignment.max_restarts > 0:
            job = job._replace(take_snapshots=True)
            saved_rows = [[_SavedRows(table) for table in tables] for tables in self.worker_tables]

        def send_again(worker: int) -> None:
            for saved in saved_rows[worker]:
                saved.put_back()
            snapshots = job.restore or self.snapshots
            restore = {env: snapshots[env] for env in self.links[worker].assignment.env_indices}
            self._send(worker, actors, job._replace(restore=restore))

        for worker in range(len(self.links)):
            self._send(worker, actors, job)
        answers = self._gather(send_again)
        return [self.take_answer(answer, tables) for answer, tables in zip(answers, self.worker_tables, strict=True)]

    def _send(self, worker: int, actors: PackedActors, job: Job) -> None:
        link = self.links[worker]
        # An actor that hasn't changed here stays in place there, so that any state of its own goes on.
        news = None if actors == link.packed_actors else actors
        if job.requests is not None:
            own = {env: job.requests[env] for env in link.assignment.env_indices if env in job.requests}
            job = job._replace(requests=own)
        self.send_job(link, self.worker_tables[worker], news, job)
        link.packed_actors = actors
        link.restart_clocks()

    def _gather(self, send_again: Callable[[int], None] | None = None) -> list[Any]:
        """Wait for every worker's answer, and replace those that are lost meanwhile.

        If the answers are to a job, `send_again` sends that job to a replacement, once that has started.
        """
        answers: dict[int, Any] = {}
        restarting: set[int] = set()  # the workers whose next answer is their first
        losses_in_a_row = [0] * len(self.links)
        while pending := [worker for worker in range(len(self.links)) if worker not in answers]:
            if self.cancelled:
                raise RollickError("The collection was cancelled.")
            ready = set(self.wait_for_answers([self.links[worker] for worker in pending]))
            for worker in pending:
                link = self.links[worker]
                try:
                    if link not in ready:
                        link.watch()
                        continue
                    answer = link.receive()
                except WorkerLostError as error:
                    losses_in_a_row[worker] += 1
                    self._replace_worker(worker, losses_in_a_row[worker], error)
                    restarting.add(worker)
                    continue
                if isinstance(answer, Exception):
                    raise answer
                if worker in restarting and send_again is not None:
                    restarting.remove(worker)
                    send_again(worker)
                else:
                    answers[worker] = answer
        return [answers[worker] for worker in range(len(self.links))]

    def pickled_assignment(self, assignment: Assignment) -> bytes:
        """What a new worker is sent. A replacement gets the first one's bytes, since it repeats all changes since."""
        pickled = self._first_pickles.get(assignment.first) or pickle_for_worker(assignment, "environment factory")
        if assignment.max_restarts:
            self._first_pickles[assignment.first] = pickled
        return pickled

    def _replace_worker(self, worker: int, losses_in_a_row: int, error: WorkerLostError) -> None:
        """Kill a lost worker and start another. Raises an `EnvError` if no more may be started."""
        link = self.links[worker]
        link.kill()
        limit = link.assignment.max_restarts
        if limit == math.inf and losses_in_a_row > _LOSSES_IN_A_ROW:
            raise EnvError(f"{error} So did {_LOSSES_IN_A_ROW} workers before it, in the same bound.") from None
        if len(self.losses) >= limit:
            advice = f"All max_restarts={limit:g} are used up." if limit else "With max_restarts, it would be replaced."
            raise EnvError(f"{error} {advice}") from None
        self.losses.append(str(error))
        _log.warning("%s It is being replaced.", error)
        self.links[worker] = self.start_worker(link.assignment)

    def split(self) -> list[Self]:
        """A backend for each worker, so that each can go at its own pace until they are `join`ed.

        They all share this backend's `snapshots` and `losses`.
        """
        parts = []
        for worker, link in enumerate(self.links):
            part = copy.copy(self)
            part.links = [link]
            part.first_envs = [self.first_envs[worker]]
            part.worker_groups = [self.worker_groups[worker]]
            part.worker_tables = [self.worker_tables[worker]]
            parts.append(part)
        return parts

    def join(self, parts: Sequence[Self]) -> None:
        """Take back the workers of the backends that `split` made, or their replacements."""
        self.links = [part.links[0] for part in parts]
