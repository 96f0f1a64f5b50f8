"""Asynchronous collection: each worker keeps producing pieces, and the learner takes whichever are ready."""

import copy
import threading
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rollick.envs.journal import EnvSnapshot
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.sampling.backends.remote import POLL_SECONDS, RemoteBackend
from rollick.sampling.central import InferenceServer
from rollick.sampling.storage import Storage, joined
from rollick.sampling.worker import Job

if TYPE_CHECKING:
    from rollick.sampling.sampler import Sampler

_DROPS_IN_A_ROW = 5


@dataclass(eq=False)
class _Piece:
    """One bound of one worker."""

    worker: int
    envs: int
    version: int
    rollout: Rollout
    draws: int = 0


class AsyncCollector:
    """A thread for each worker runs the same exchange as a synchronous sampler, on tables of its own.

    A draw has as many rows as a synchronous rollout. A worker starts a piece only if at most `max_staleness` draws lie
    ahead of it, which bounds the queue and keeps pieces fresh as long as workers are about equally fast.

    Attributes:
        taken, dropped: The steps that have arrived, and those of them that were too old to train on.
    """

    def __init__(self, sampler: "Sampler", max_staleness: int, max_reuse: int, deadline: float, remember: bool) -> None:
        whole = sampler.storage
        assert whole is not None
        assert isinstance(whole.backend, RemoteBackend)
        self._sampler, self._whole, self._backend = sampler, whole, whole.backend
        self._max_staleness, self._max_reuse, self._remember = max_staleness, max_reuse, remember
        snapshots = sampler.snapshot()[1] if remember else {}
        whole.reserve(0)
        self._parts: list[RemoteBackend[Any]] = self._backend.split()
        self._storages = [Storage(part, [slab.tail() for slab in part.slabs[0]]) for part in self._parts]
        self._tails = [[table.tail() for table in storage.tables] for storage in self._storages]
        self._snapshots = snapshots
        for storage in self._storages:
            storage.timing = whole.timing
        self.server = (
            None if sampler._central is None else InferenceServer(sampler.agent_groups, whole.tables, deadline)
        )
        self.taken = self.dropped = 0
        self._drops, self._warned = [0] * len(self._parts), False  # each worker's, in a row
        self._fresh: list[_Piece] = []
        self._used: list[_Piece] = []
        self._ahead = 0  # environments in pieces that are under way, that wait, or that the learner is training on
        self._training = 0
        self._published: tuple[int, Any, int] | None = None
        self._closing = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=self._produce, args=(worker,), name="rollick-feed", daemon=True)
            for worker in range(len(self._parts))
        ]
        for thread in self._threads:
            thread.start()

    def draw(self, version: int, n_steps: int) -> Rollout:
        """Publish the players as they are now, as `version`, and wait for enough rows that are recent enough.

        A stream's pieces are joined, so its trajectory may be longer than a piece, or empty.
        """
        wanted, actor_set = self._sampler.n_envs, self._backend.pack(self._sampler._for_workers)
        if self.server is not None:
            self.server.publish(self._sampler.actor_set)
        arrived: list[_Piece] = []
        with self._changed:
            self._published, self._ahead, self._training = (
                (version, actor_set, n_steps),
                self._ahead - self._training,
                0,
            )
            self._used = [piece for piece in self._used if version - piece.version <= self._max_staleness]
            self._changed.notify_all()
            while True:
                if self._error is not None:
                    raise self._error
                for piece in [piece for piece in self._fresh if version - piece.version > self._max_staleness]:
                    self._fresh.remove(piece)
                    arrived.append(piece)
                    self._note_drop(piece.worker)
                    self._ahead, self.dropped = self._ahead - piece.envs, self.dropped + piece.rollout.steps
                    self._changed.notify_all()
                if self._fresh and sum(piece.envs for piece in self._fresh + self._used) >= wanted:
                    break
                self._changed.wait(POLL_SECONDS)
            fresh, again = [], list[_Piece]()
            while self._fresh and self._training < wanted:
                fresh.append(self._fresh.pop(0))
                self._training += fresh[-1].envs
        for piece in reversed(self._used):
            if self._training + sum(other.envs for other in again) < wanted:
                again.insert(0, piece)
        self._used += fresh
        for piece in fresh:
            self._drops[piece.worker] = 0
        for piece in again + fresh:
            piece.draws += 1
            if piece.draws == self._max_reuse:  # the worker's older pieces go too, so that what is drawn has no gap
                later = self._used.index(piece) + 1
                self._used = [p for p in self._used[:later] if p.worker != piece.worker] + self._used[later:]
        return self._assemble(again, fresh, arrived + fresh, n_steps)

    def _note_drop(self, worker: int) -> None:
        self._drops[worker] += 1
        if self._drops[worker] == _DROPS_IN_A_ROW and not self._warned:
            self._warned, span = True, self._parts[worker].links[0].assignment.span
            warnings.warn(
                f"The last {_DROPS_IN_A_ROW} pieces from the environments {list(range(span.start, span.stop))} were "
                "too old, so nothing is learnt from those. Raise max_staleness, or give slow workers fewer of them.",
                stacklevel=2,
            )

    def _assemble(self, again: list[_Piece], fresh: list[_Piece], arrived: list[_Piece], n_steps: int) -> Rollout:
        most = int(np.bincount([piece.worker for piece in again + fresh]).max()) * n_steps
        tables = [Table.empty(t.layout, len(t.records), t.history + most + 1, t.history) for t in self._whole.tables]
        rollout = self._sampler._rollout(tables)
        for pieces in (again, fresh):
            rollout.seen = [table.cursors.copy() for table in tables]
            for piece in pieces:
                for table, part, members in zip(
                    tables, piece.rollout.tables, rollout.agent_groups.members, strict=True
                ):
                    table.append(part, self._backend.firsts[piece.worker] * len(members))
        for piece in arrived:
            rollout.steps += piece.rollout.steps
            rollout.endings += piece.rollout.endings
        self.taken += rollout.steps
        return rollout

    def _produce(self, worker: int) -> None:
        envs, room = self._parts[worker].worker_groups[0].n_envs, (self._max_staleness + 1) * self._sampler.n_envs
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closing or (self._published and self._ahead + envs <= room))
                    if self._closing or self._published is None:
                        return
                    version, actor_set, n_steps = self._published
                    self._ahead += envs
                rollout = self._collect(worker, actor_set, n_steps)
                span = self._parts[worker].links[0].assignment.span
                own = {env: self._backend.snapshots[env] for env in range(span.start, span.stop) if self._remember}
                with self._changed:
                    self._fresh.append(_Piece(worker, envs, version, rollout))
                    self._tails[worker] = [table.tail() for table in rollout.tables]
                    self._snapshots |= copy.deepcopy(own)
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _collect(self, worker: int, actor_set: Any, n_steps: int) -> Rollout:
        storage = self._storages[worker]
        rollout = self._sampler._rollout(storage.tables)
        if self.server is None:
            storage.exchange(actor_set, Job(n_steps, remember=self._remember), rollout)
        else:
            storage.reserve(n_steps)
            with self.server.client():
                for left in reversed(range(n_steps)):
                    self.server.serve(self._backend.firsts[worker], storage.tables)
                    storage.exchange(actor_set, Job(1, remember=self._remember and not left), rollout)
        rollout.tables = [table.copy() for table in storage.tables]
        storage.rewind()
        return rollout

    def snapshot(self) -> tuple[list[Table], dict[int, EnvSnapshot]]:
        """As `Sampler.snapshot`, with each worker at the end of its last whole piece."""
        with self._changed:
            return joined(self._tails), dict(self._snapshots)

    def close(self, after: BaseException | None = None) -> None:
        """Let the pieces under way end, and hand the workers back. Pieces that wait are dropped."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        try:
            for thread in self._threads if after is None else ():
                thread.join()
            if after is None and self._error is not None:
                raise self._error
        except BaseException as error:
            after = error
            raise
        finally:
            for part in self._parts:
                part.cancelled = True
            for thread in self._threads:
                thread.join()
            self._backend.join(self._parts)
            if after is None:
                self._whole.replace(joined(self._tails))
            else:
                self._sampler.abort(after)
