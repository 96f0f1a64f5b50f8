"""Workers on threads: for environments that wait, or that release the GIL."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from rollick.sampling.backends.local import LocalBackend
from rollick.sampling.worker import Assignment, Job, Report

_GRACE_SECONDS = 2.0  # for the other workers to stop, after one has failed

T = TypeVar("T")
_Task = tuple[Callable[[], Any], "futures.Future[Any]"]


class _WorkerThread:
    """A thread that calls functions in turn. Unlike an executor's, it still does so while the interpreter exits."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._is_busy = False
        self._thread = threading.Thread(target=self._serve, name="rollick-worker", daemon=True)
        self._thread.start()

    @property
    def can_be_waited_for(self) -> bool:
        """False if it hangs in an environment after an error, or if it is the caller, as in a garbage collection."""
        return not self._is_busy and threading.current_thread() is not self._thread

    def submit(self, function: Callable[[], T]) -> "futures.Future[T]":
        future: futures.Future[T] = futures.Future()
        self._tasks.put((function, future))
        return future

    def stop(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            self._do(*task)

    def _do(self, function: Callable[[], Any], future: "futures.Future[Any]") -> None:
        self._is_busy = True
        try:
            result = function()
        except BaseException as error:
            self._is_busy = False
            future.set_exception(error)
        else:
            self._is_busy = False
            future.set_result(result)


class ThreadBackend(LocalBackend):
    """Runs its workers side by side. Each has one thread, on which its environments are made, used and closed."""

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self._threads = [_WorkerThread() for _ in assignments]
        self._is_closing = False
        super().__init__(assignments)

    def call_on(self, worker: int, function: Callable[[], T]) -> T:
        thread = self._threads[worker]
        if self._is_closing and not thread.can_be_waited_for:
            return function()
        return thread.submit(function).result()

    def run_job(self, job: Job) -> list[Report]:
        pairs = zip(self._threads, self.workers, strict=True)
        running = [thread.submit(functools.partial(worker.run, job)) for thread, worker in pairs]
        try:
            done, _ = futures.wait(running, return_when=futures.FIRST_EXCEPTION)
            return [future.result() for future in running if future in done]
        except BaseException:
            for worker in self.workers:
                worker.driver.cancel()
            futures.wait(running, _GRACE_SECONDS)
            raise

    def close(self, after: BaseException | None = None) -> None:
        self._is_closing = True
        try:
            super().close(after)
        finally:
            for thread in self._threads:
                thread.stop()
