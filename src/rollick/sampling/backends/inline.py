"""Workers that take turns in the caller's thread."""

from collections.abc import Callable

from rollick.envs.single import SingleDriver
from rollick.sampling.backends.local import LocalBackend
from rollick.sampling.worker import Job, Report


class InlineBackend(LocalBackend):
    """Runs one worker after the other."""

    @classmethod
    def default_workers(cls, n_factories: int) -> int:
        return 1

    def run_job(self, job: Job) -> list[Report]:
        return [worker.run(job) for worker in self.workers]

    def is_inherited(self) -> bool:
        """Never, since a fork has environments of its own."""
        return False

    def direct_runner(self) -> Callable[[Job], Report] | None:
        """A lone worker's own `run`, if it has plain Gymnasium environments."""
        if len(self.workers) == 1 and isinstance(self.workers[0].driver, SingleDriver):
            return self.workers[0].run
        return None
