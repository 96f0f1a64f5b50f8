"""Central inference for workers that go at their own pace: one set of actors serves whichever are ready."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollick.errors import ConfigError
from rollick.experience.table import Table
from rollick.kernels.records import EMPTY
from rollick.sampling.actor_set import ActorDispatcher, ActorSet
from rollick.spaces.groups import AgentGroups


@dataclass
class _ActionRequest:
    """One worker's wish for actions in the waiting rows of its tables."""

    first_env: int
    tables: Sequence[Table]
    served: bool = False
    error: Exception | None = None


class InferenceServer:
    """Acts in batches for the threads of an `AsyncCollector`.

    A request brings the rows that the policy's views read, so recurrent state stays with its stream.

    Attributes:
        batches: How many batches have been served.
        requests: How many requests were in those batches.
    """

    def __init__(self, agent_groups: AgentGroups, tables: Sequence[Table], deadline: float) -> None:
        """`tables` are the sampler's. A batch waits up to `deadline` seconds for more requests."""
        self.agent_groups = agent_groups
        self.batches = 0
        self.requests = 0
        self._deadline = deadline
        # The actors act on these. They have room for the history and the waiting row of every stream.
        self._batch_tables = [
            Table.empty(table.layout, len(table.records), capacity=table.history + 1, history=table.history)
            for table in tables
        ]
        self._queue: list[_ActionRequest] = []
        self._n_clients = 0
        self._changed = threading.Condition()

    def publish(self, actor_set: ActorSet) -> None:
        """Act with a copy of these actors from now on, since the learner goes on changing their weights."""
        self._dispatcher = ActorDispatcher(copy.deepcopy(actor_set), self.agent_groups)

    @contextlib.contextmanager
    def client(self) -> Iterator[None]:
        """Count one more worker as collecting. A batch waits for all that are, but no longer than the deadline."""
        with self._changed:
            self._n_clients += 1
        try:
            yield
        finally:
            with self._changed:
                self._n_clients -= 1
                self._changed.notify_all()

    def serve(self, first_env: int, tables: Sequence[Table]) -> None:
        """Write actions into one worker's waiting rows. The first thread to ask does the work for its batch."""
        request = _ActionRequest(first_env, tables)
        with self._changed:
            self._queue.append(request)
            self._changed.notify_all()
            if len(self._queue) == 1:
                self._changed.wait_for(lambda: len(self._queue) >= self._n_clients, self._deadline)
                batch = self._queue
                self._queue = []
                error = None
                try:
                    self._act(batch)
                except Exception as raised:
                    error = raised
                for member in batch:
                    member.served = True
                    member.error = error
                self._changed.notify_all()
            self._changed.wait_for(lambda: request.served)
        if request.error is not None:
            raise request.error

    def _act(self, batch: list[_ActionRequest]) -> None:
        """Copy the requests' last rows into the batch tables, act on those, and copy the waiting rows back."""
        copies = []
        for request in batch:
            groups = zip(request.tables, self._batch_tables, self.agent_groups.members, strict=True)
            for table, batch_table, members in groups:
                first_stream = request.first_env * len(members)
                streams = slice(first_stream, first_stream + len(table.records))
                batch_table.records[streams] = table.tail().records
                copies.append((table, batch_table, streams))
        self._dispatcher.serve(self._batch_tables)
        for table, batch_table, streams in copies:
            if batch_table.layout.extras != table.layout.extras:
                raise ConfigError("A player returns columns of its own, which needs inference='local'.")
            table.records[range(len(table.records)), table.cursors] = batch_table.records[streams, -1]
        for batch_table in self._batch_tables:
            batch_table["_state"][:] = EMPTY
        self.batches += 1
        self.requests += len(batch)
