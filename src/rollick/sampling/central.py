"""Central inference for workers that go at their own pace: one model serves whichever are ready."""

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
class _Request:
    env: int  # the worker's first
    tables: Sequence[Table]
    served: bool = False
    error: Exception | None = None


class InferenceServer:
    """A request is the window of rows that the policy's views read, so recurrent state stays with its stream.

    Attributes:
        batches, requests: How many have been served.
    """

    def __init__(self, agent_groups: AgentGroups, tables: Sequence[Table], deadline: float) -> None:
        self.agent_groups, self._deadline = agent_groups, deadline
        self._windows = [Table.empty(t.layout, len(t.records), t.history + 1, t.history) for t in tables]
        self._queue: list[_Request] = []
        self._changed = threading.Condition()
        self._clients = self.batches = self.requests = 0

    def publish(self, actor_set: ActorSet) -> None:
        """The learner goes on changing its weights, so a copy acts."""
        self._dispatcher = ActorDispatcher(copy.deepcopy(actor_set), self.agent_groups)

    @contextlib.contextmanager
    def client(self) -> Iterator[None]:
        """A worker is collecting. A batch waits for all that are, but no longer than the deadline."""
        with self._changed:
            self._clients += 1
        try:
            yield
        finally:
            with self._changed:
                self._clients -= 1
                self._changed.notify_all()

    def serve(self, env: int, tables: Sequence[Table]) -> None:
        """Write actions into one worker's waiting rows. The first thread to ask does the work for its batch."""
        request = _Request(env, tables)
        with self._changed:
            self._queue.append(request)
            self._changed.notify_all()
            if len(self._queue) == 1:
                self._changed.wait_for(lambda: len(self._queue) >= self._clients, self._deadline)
                batch, self._queue, error = self._queue, [], None
                try:
                    self._act(batch)
                except Exception as raised:
                    error = raised
                for member in batch:
                    member.served, member.error = True, error
                self._changed.notify_all()
            self._changed.wait_for(lambda: request.served)
        if request.error is not None:
            raise request.error

    def _act(self, batch: list[_Request]) -> None:
        places = [
            (table, window, slice(request.env * len(members), request.env * len(members) + len(table.records)))
            for request in batch
            for table, window, members in zip(request.tables, self._windows, self.agent_groups.members, strict=True)
        ]
        for table, window, span in places:
            window.records[span] = table.tail().records
        self._dispatcher.serve(self._windows)
        for table, window, span in places:
            if window.layout.extras != table.layout.extras:
                raise ConfigError("A player returns columns of its own, which needs inference='local'.")
            table.records[range(len(table.records)), table.cursors] = window.records[span, -1]
        for window in self._windows:
            window["_state"][:] = EMPTY
        self.batches, self.requests = self.batches + 1, self.requests + len(batch)
