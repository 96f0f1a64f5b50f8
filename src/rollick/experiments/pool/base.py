"""What every pool does, wherever its tasks run."""

import collections
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable
from types import TracebackType
from typing import Self

from rollick.experiments.pool.tasks import Event, Failed, Finished, Parcel, Task, Warned


class Pool(ABC):
    """Runs tasks in other processes, in the order in which they came. Nothing moves unless `wait` is called.

    Each task gives a `Started`, any number of `Reported`, and then a `Finished` or a `Failed`. One whose process dies
    early may give only the last.

    Attributes:
        n_jobs: How many tasks run at once.
        shares_files: Whether a task surely sees this machine's files.
    """

    n_jobs: int
    shares_files: bool

    def __init__(self) -> None:
        self._waiting: collections.deque[Parcel] = collections.deque()
        self._running: set[Hashable] = set()
        self._warnings: set[str] = set()

    @property
    def n_unfinished(self) -> int:
        """How many tasks wait or run."""
        return len(self._waiting) + len(self._running)

    def submit(self, key: Hashable, task: Task) -> None:
        """Have `task(report)` called. Its events bear the `key`, which no other unfinished task may have."""
        self._waiting.append(Parcel.of(key, task))
        self._start_waiting()

    def stop(self, key: Hashable) -> None:
        """Have `report` return False in a task that runs. A task that still waits is dropped, and gives no event."""
        if key in self._running:
            self._ask_to_stop(key)
        self._waiting = collections.deque(parcel for parcel in self._waiting if parcel.key != key)

    def wait(self, seconds: float = 0.2) -> list[Event]:
        """The events since the last call. If there are none, it waits up to `seconds` for one."""
        events: list[Event] = []
        for pickled in self._receive(seconds):
            event = pickle.loads(pickled)
            if isinstance(event, Warned):
                self._warn_once(event.message)
                continue
            if isinstance(event, Finished | Failed):
                self._running.remove(event.key)
                self._release(event.key)
            events.append(event)
        self._start_waiting()
        return events

    @abstractmethod
    def close(self) -> None:
        """End the pool's processes, with any tasks that they still run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @abstractmethod
    def _start(self, parcel: Parcel) -> None:
        """Start a task, for which there is room."""

    @abstractmethod
    def _receive(self, seconds: float) -> list[bytes]:
        """The pickled events that have come, or that come first within `seconds`."""

    @abstractmethod
    def _ask_to_stop(self, key: Hashable) -> None:
        """Tell a running task that it is to stop."""

    @abstractmethod
    def _release(self, key: Hashable) -> None:
        """Make room, since this task has given its last event."""

    def _start_waiting(self) -> None:
        while self._waiting and len(self._running) < self.n_jobs:
            parcel = self._waiting.popleft()
            self._start(parcel)
            self._running.add(parcel.key)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=3)
