"""The base of the backends whose workers are in this process."""

import bisect
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rollick.errors import RollickError
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.asking import Answers, Request, answer_all
from rollick.sampling.backends.base import Backend
from rollick.sampling.worker import Assignment, Job, Report, Worker, raise_all, require_distinct

T = TypeVar("T")


class LocalBackend(Backend):
    """A backend that holds its `workers` as objects. A subclass says how they are run."""

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        super().__init__(assignments)
        self.workers: list[Worker] = []
        self._actor_set: ActorSet | None = None
        try:
            for worker, assignment in enumerate(assignments):
                self.workers.append(self.call_on(worker, functools.partial(Worker, assignment)))
            require_distinct(self.local_envs(), set())
        except BaseException as error:
            self.close(after=error)
            raise
        self.worker_groups = [worker.agent_groups for worker in self.workers]
        self.worker_tables = [worker.tables for worker in self.workers]
        self.compilations = [worker.compilation for worker in self.workers if worker.compilation is not None]

    @abstractmethod
    def run_job(self, job: Job) -> list[Report]:
        """Call every worker's `run`, and return the reports in the workers' order."""

    def call_on(self, worker: int, function: Callable[[], T]) -> T:
        """Call a function where this worker's environments may be used, and wait for its result."""
        return function()

    def ask(self, requests: Mapping[int, Request]) -> Answers:
        """Carry out requests to the environments in their order, until one fails."""
        parts = []
        by_worker = itertools.groupby(requests, lambda env: bisect.bisect_right(self.first_envs, env) - 1)
        for worker, envs in by_worker:
            own = {env: requests[env] for env in envs}
            parts.append(self.call_on(worker, functools.partial(answer_all, self.workers[worker].driver, own)))
            if parts[-1].error is not None:
                break
        return Answers.joined(parts)

    def fetch(self, envs: Iterable[int]) -> None:
        """Bring the Python objects of compiled environments up to date, between two jobs."""
        for env in envs:
            driver = self.workers[bisect.bisect_right(self.first_envs, env) - 1].driver
            driver.fetch(env - driver.first)

    def local_envs(self) -> list[Any]:
        return [env for worker in self.workers for env in worker.envs]

    def attach(self, tables: list[Table]) -> None:
        super().attach(tables)
        for worker, windows in zip(self.workers, self.worker_tables, strict=True):
            worker.attach(windows)

    def run_workers(self, actor_set: ActorSet, job: Job) -> list[Report]:
        if actor_set is not self._actor_set:
            self._actor_set = actor_set
            for worker in self.workers:
                worker.set_actors(actor_set)
        return self.run_job(job)

    def close(self, after: BaseException | None = None) -> None:
        errors = []
        for index, worker in enumerate(self.workers):
            try:
                self.call_on(index, worker.close)
            except RollickError as error:
                errors.append(error)
        raise_all(errors, after)
