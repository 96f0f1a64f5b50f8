"""Workers on threads: for environments that wait, or that release the GIL."""

from collections.abc import Sequence
from concurrent import futures

from rollick.sampling.backends.local import LocalBackend
from rollick.sampling.worker import Assignment, Job, Report

_GRACE_SECONDS = 2.0  # for the other workers to stop, after one has failed


class ThreadBackend(LocalBackend):
    """Runs its workers side by side in a pool of threads."""

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self._pool = futures.ThreadPoolExecutor(len(assignments), thread_name_prefix="rollick-worker")
        super().__init__(assignments)

    def run_job(self, job: Job) -> list[Report]:
        running = [self._pool.submit(worker.run, job) for worker in self.workers]
        try:
            done, _ = futures.wait(running, return_when=futures.FIRST_EXCEPTION)
            return [future.result() for future in running if future in done]
        except BaseException:
            for worker in self.workers:
                worker.driver.cancelled = True
            futures.wait(running, _GRACE_SECONDS)
            raise

    def close(self, after: BaseException | None = None) -> None:
        self._pool.shutdown(wait=False)
        super().close(after)
