"""Asynchronous collection: each worker keeps collecting, and the learner takes whatever is ready.

A *fragment* is what one worker collects in one bound. Messages and the manual call it a piece.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from rollick.envs.journal import EnvSnapshot
from rollick.experience.rollout import Rollout
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.asking import Answers, Request
from rollick.sampling.backends.link import WorkerLink
from rollick.sampling.backends.packing import PackedActors
from rollick.sampling.backends.remote import POLL_SECONDS, RemoteBackend
from rollick.sampling.central import InferenceServer
from rollick.sampling.storage import Storage, join_worker_tables
from rollick.sampling.worker import Job
from rollick.spaces.groups import AgentGroups

_DROPS_IN_A_ROW = 5  # of one worker's fragments, before a warning


class PreparedSampler(Protocol):
    """All that an `AsyncCollector` uses of a `Sampler`, on which `prepare` has been called."""

    agent_groups: AgentGroups
    storage: Storage | None
    actor_set: ActorSet
    worker_actor_set: ActorSet
    ask_borrower: Callable[[Mapping[int, Request]], Answers] | None

    @property
    def acts_centrally(self) -> bool:
        """Whether the actors run in this process, so that the workers have only stand-ins."""

    def new_rollout(self, tables: list[Table]) -> Rollout:
        """A rollout on these tables, with the views, columns and players of the present actors."""

    def snapshot(self) -> tuple[list[Table], dict[int, EnvSnapshot]]:
        """Copies of the rows that the streams go on from, and each environment's snapshot by its index."""

    def abort(self, error: BaseException) -> None:
        """Stop the workers because of `error`."""


@dataclass(eq=False)
class _Fragment:
    """What one worker collected in one bound, with the policy of `version`."""

    worker: int
    n_envs: int
    version: int
    rollout: Rollout
    draws: int = 0


class _Published(NamedTuple):
    """What the learner last gave the workers to collect with."""

    version: int
    actors: PackedActors
    n_steps: int


class AsyncCollector:
    """Borrows a sampler's workers until `close`, and has each collect at its own pace.

    A thread for each worker runs the same exchange as a synchronous sampler, on tables of its own. A draw has as many
    rows as a synchronous rollout. A worker starts a fragment only if at most `max_staleness` draws lie ahead of it,
    which limits the queue and keeps fragments fresh as long as workers are about equally fast.

    Args:
        sampler: A sampler that is prepared for its actors, and whose workers are in other processes.
        max_staleness: By how many policy versions a fragment may lag when it is drawn.
        max_reuse: In how many draws one fragment may be.
        deadline: With central inference, the seconds that a batch waits for more workers.
        remember: Whether workers take snapshots of their environments after each fragment, which `snapshot` needs.

    Attributes:
        taken: The steps that have arrived from the workers.
        dropped: Those of them that were too old to train on.
        server: What acts for the workers with central inference, and else None.
    """

    def __init__(
        self, sampler: PreparedSampler, max_staleness: int, max_reuse: int, deadline: float, take_snapshots: bool
    ) -> None:
        storage = sampler.storage
        assert storage is not None
        assert isinstance(storage.backend, RemoteBackend)
        self._sampler = sampler
        self._sampler_storage = storage
        self._backend: RemoteBackend[WorkerLink] = storage.backend
        self._n_envs = sampler.agent_groups.n_envs
        self._max_staleness = max_staleness
        self._max_reuse = max_reuse
        self._takes_snapshots = take_snapshots
        self._snapshots: dict[int, EnvSnapshot] = {}
        if take_snapshots:
            _, self._snapshots = sampler.snapshot()

        # Each of these lists has an entry for each worker.
        storage.reserve(0)
        self._backends = self._backend.split()
        self._storages = [Storage(own, [table.tail() for table in own.worker_tables[0]]) for own in self._backends]
        for own_storage in self._storages:
            own_storage.timing = storage.timing
        self._tails = [[table.tail() for table in own.tables] for own in self._storages]  # after its last fragment
        self._drops_in_a_row = [0] * len(self._backends)

        self.server: InferenceServer | None = None
        if sampler.acts_centrally:
            self.server = InferenceServer(sampler.agent_groups, storage.tables, deadline)
        self.taken = 0
        self.dropped = 0
        self._warned = False
        self._reusable: list[_Fragment] = []  # those that were drawn and may be again, oldest first
        self._envs_in_training = 0  # in the fresh fragments of the last draw

        # The threads share what follows, and `_tails` and `_snapshots`, under this condition's lock.
        self._changed = threading.Condition()
        self._fresh: list[_Fragment] = []  # those that wait for their first draw
        self._envs_ahead = 0  # in fragments that are under way, that wait, or that the learner is training on
        self._published: _Published | None = None
        self._n_collecting = 0  # workers with a fragment under way
        self._is_paused = False
        self._closing = False
        self._error: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._produce, args=(worker,), name="rollick-feed", daemon=True)
            for worker in range(len(self._backends))
        ]
        for thread in self._threads:
            thread.start()
        sampler.ask_borrower = self.ask

    @property
    def waiting_envs(self) -> int:
        """The environments of the fragments that wait for their first draw, added up."""
        with self._changed:
            return sum(fragment.n_envs for fragment in self._fresh)

    @property
    def has_failed(self) -> bool:
        """Whether a worker has met an error, which the next `draw` raises."""
        return self._error is not None

    def draw(self, version: int, n_steps: int) -> Rollout:
        """Publish the actors as they are now, as `version`, and wait for enough rows that are recent enough.

        Fragments are `n_steps` long from now on. A stream's fragments are joined, so its trajectory may be longer
        than one, or empty.
        """
        published = _Published(version, self._backend.pack(self._sampler.worker_actor_set), n_steps)
        if self.server is not None:
            self.server.publish(self._sampler.actor_set)
        oldest_version = version - self._max_staleness
        with self._changed:
            self._published = published
            self._envs_ahead -= self._envs_in_training
            self._envs_in_training = 0
            self._reusable = [fragment for fragment in self._reusable if fragment.version >= oldest_version]
            self._changed.notify_all()
            dropped = self._wait_for_enough(oldest_version)
            fresh = []
            while self._fresh and self._envs_in_training < self._n_envs:
                fresh.append(self._fresh.pop(0))
                self._envs_in_training += fresh[-1].n_envs
        reused = self._latest_reusable(self._n_envs - self._envs_in_training)
        self._count_draw(reused, fresh)

        rollout = self._join(reused, fresh, n_steps)
        for fragment in dropped + fresh:
            rollout.steps += fragment.rollout.steps
            rollout.endings += fragment.rollout.endings
        self.taken += rollout.steps
        return rollout

    def _wait_for_enough(self, oldest_version: int) -> list[_Fragment]:
        """Wait, holding the lock, until a draw with something fresh in it can be made. Return what was too old."""
        dropped = []
        while True:
            if self._error is not None:
                raise self._error
            for fragment in [fragment for fragment in self._fresh if fragment.version < oldest_version]:
                self._drop(fragment)
                dropped.append(fragment)
            if self._fresh and sum(fragment.n_envs for fragment in self._fresh + self._reusable) >= self._n_envs:
                return dropped
            self._changed.wait(POLL_SECONDS)

    def _drop(self, fragment: _Fragment) -> None:
        self._fresh.remove(fragment)
        self._drops_in_a_row[fragment.worker] += 1
        if self._drops_in_a_row[fragment.worker] == _DROPS_IN_A_ROW and not self._warned:
            self._warned = True
            warnings.warn(
                f"The last {_DROPS_IN_A_ROW} pieces from the environments {list(self._env_indices(fragment.worker))} "
                "were too old, so nothing is learnt from those. Raise max_staleness, or give slow workers fewer of "
                "them.",
                stacklevel=3,
            )
        self._envs_ahead -= fragment.n_envs
        self.dropped += fragment.rollout.steps
        self._changed.notify_all()

    def _latest_reusable(self, missing_envs: int) -> list[_Fragment]:
        """The latest fragments that make up for so many environments, oldest first."""
        reused: list[_Fragment] = []
        for fragment in reversed(self._reusable):
            if missing_envs <= 0:
                break
            reused.insert(0, fragment)
            missing_envs -= fragment.n_envs
        return reused

    def _count_draw(self, reused: list[_Fragment], fresh: list[_Fragment]) -> None:
        """Note that these fragments are drawn, and forget those that are used up."""
        self._reusable += fresh
        for fragment in fresh:
            self._drops_in_a_row[fragment.worker] = 0
        for fragment in reused + fresh:
            fragment.draws += 1
            if fragment.draws == self._max_reuse:
                # The worker's older fragments go too, so that what is drawn has no gap.
                after = self._reusable.index(fragment) + 1
                of_others = [other for other in self._reusable[:after] if other.worker != fragment.worker]
                self._reusable = of_others + self._reusable[after:]

    def _join(self, reused: list[_Fragment], fresh: list[_Fragment], n_steps: int) -> Rollout:
        """A rollout with the rows of these fragments. Its `seen` marks where the fresh ones begin."""
        most_of_one_worker = int(np.bincount([fragment.worker for fragment in reused + fresh]).max())
        tables = [
            Table.empty(own.layout, len(own.records), own.history + most_of_one_worker * n_steps + 1, own.history)
            for own in self._sampler_storage.tables
        ]
        rollout = self._sampler.new_rollout(tables)
        self._append(reused, rollout)
        rollout.seen = [table.cursors.copy() for table in tables]
        self._append(fresh, rollout)
        return rollout

    def _append(self, fragments: list[_Fragment], rollout: Rollout) -> None:
        for fragment in fragments:
            first_env = self._backend.first_envs[fragment.worker]
            groups = zip(rollout.tables, fragment.rollout.tables, rollout.agent_groups.members, strict=True)
            for table, part, members in groups:
                table.append(part, first_env * len(members))

    def _env_indices(self, worker: int) -> range:
        return self._backends[worker].links[0].assignment.env_indices

    def _produce(self, worker: int) -> None:
        """The main function of a worker's thread: collect fragments until `close`, or until an error."""
        n_envs = self._backends[worker].worker_groups[0].n_envs
        most_envs_ahead = (self._max_staleness + 1) * self._n_envs

        def may_go_on() -> bool:
            has_room = self._envs_ahead + n_envs <= most_envs_ahead
            return self._closing or (self._published is not None and has_room and not self._is_paused)

        try:
            while True:
                with self._changed:
                    self._changed.wait_for(may_go_on)
                    published = self._published
                    if self._closing or published is None:
                        return
                    self._envs_ahead += n_envs
                    self._n_collecting += 1
                rollout = self._collect(worker, published.actors, published.n_steps)
                with self._changed:
                    self._fresh.append(_Fragment(worker, n_envs, published.version, rollout))
                    self._note_position(worker, rollout.tables)
                    self._n_collecting -= 1
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _note_position(self, worker: int, tables: list[Table]) -> None:
        """Keep where an idle worker is, for `snapshot`. The caller holds the lock."""
        self._tails[worker] = [table.tail() for table in tables]
        if self._takes_snapshots:
            self._snapshots |= copy.deepcopy({env: self._backend.snapshots[env] for env in self._env_indices(worker)})

    def ask(self, requests: Mapping[int, Request]) -> Answers:
        """Let the fragments under way end, and have the environments answer requests before the next begin."""
        parts = []
        with self._changed:
            self._is_paused = True
            try:
                while self._n_collecting and self._error is None:
                    self._changed.wait(POLL_SECONDS)
                if self._error is not None:
                    raise self._error
                for worker, storage in enumerate(self._storages):
                    own = {env: requests[env] for env in self._env_indices(worker) if env in requests}
                    if own:
                        parts.append(storage.ask(self._sampler.worker_actor_set, own, self._takes_snapshots))
                        self._note_position(worker, storage.tables)
            finally:
                self._is_paused = False
                self._changed.notify_all()
        return Answers.joined(parts)

    def _collect(self, worker: int, actors: PackedActors, n_steps: int) -> Rollout:
        """The rows of one fragment, in tables of their own."""
        storage = self._storages[worker]
        rollout = self._sampler.new_rollout(storage.tables)
        if self.server is None:
            storage.exchange(actors, Job(n_steps, take_snapshots=self._takes_snapshots), rollout)
        else:
            storage.reserve(n_steps)
            with self.server.client():
                for steps_left in reversed(range(n_steps)):
                    self.server.serve(self._backend.first_envs[worker], storage.tables)
                    job = Job(1, take_snapshots=self._takes_snapshots and steps_left == 0)
                    storage.exchange(actors, job, rollout)
        rollout.tables = [table.copy() for table in storage.tables]
        storage.rewind()
        return rollout

    def snapshot(self) -> tuple[list[Table], dict[int, EnvSnapshot]]:
        """What `Sampler.snapshot` returns, with each worker at the end of its last whole fragment."""
        with self._changed:
            return join_worker_tables(self._tails), dict(self._snapshots)

    def close(self, after: BaseException | None = None) -> None:
        """Let the fragments under way end, and hand the workers back. Fragments that wait are dropped.

        If this is called `after` an error, or meets one, nothing is waited for and the sampler is closed too.
        """
        self._sampler.ask_borrower = None
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        try:
            if after is None:
                for thread in self._threads:
                    thread.join()
                if self._error is not None:
                    raise self._error
        except BaseException as error:
            after = error
            raise
        finally:
            for backend in self._backends:
                backend.cancelled = True
            for thread in self._threads:
                thread.join()
            self._backend.join(self._backends)
            if after is None:
                self._sampler_storage.replace(join_worker_tables(self._tails))
            else:
                self._sampler.abort(after)
