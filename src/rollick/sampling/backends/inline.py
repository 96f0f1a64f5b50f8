"""Workers that take turns in the caller's thread."""

from collections.abc import Sequence

from rollick.errors import RollickError
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.backends.base import Backend
from rollick.sampling.worker import Assignment, Job, Report, Worker, raise_all, require_distinct


class InlineBackend(Backend):
    def __init__(self, assignments: Sequence[Assignment]) -> None:
        super().__init__(assignments)
        self.workers: list[Worker] = []
        self._actor_set: ActorSet | None = None
        try:
            for assignment in assignments:
                self.workers.append(Worker(assignment))
            require_distinct([env for worker in self.workers for env in worker.envs])
        except BaseException as error:
            self.close(after=error)
            raise
        self.worker_groups = [worker.agent_groups for worker in self.workers]
        self.slabs = [worker.tables for worker in self.workers]

    def attach(self, tables: list[Table]) -> None:
        super().attach(tables)
        for worker, slabs in zip(self.workers, self.slabs, strict=True):
            worker.attach(slabs)

    def _run(self, actor_set: ActorSet, job: Job) -> list[Report]:
        if actor_set is not self._actor_set:
            self._actor_set = actor_set
            for worker in self.workers:
                worker.set_actors(actor_set)
        return self._work(job)

    def _work(self, job: Job) -> list[Report]:
        return [worker.run(job) for worker in self.workers]

    def close(self, after: BaseException | None = None) -> None:
        errors = []
        for worker in self.workers:
            try:
                worker.close()
            except RollickError as error:
                errors.append(error)
        raise_all(errors, after)
