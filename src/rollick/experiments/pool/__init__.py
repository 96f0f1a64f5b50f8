"""Many trainings at once: in long-lived processes on this machine, or as Ray tasks. Importing this imports no torch."""

from collections.abc import Mapping
from typing import Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.experiments.pool.base import Pool
from rollick.experiments.pool.tasks import Event, Failed, Finished, Report, Reported, Started, Task

__all__ = ["Event", "Failed", "Finished", "Pool", "Report", "Reported", "Started", "Task", "open_pool"]


def open_pool(
    backend: str = "process",
    n_jobs: int | None = None,
    ray_options: Mapping[str, Any] | None = None,
    n_tasks: int | None = None,
) -> Pool:
    """A pool, which is to be used in a `with` statement. Its processes begin to import torch at once.

    Args:
        backend: "process" or "ray".
        n_jobs: How many tasks run at once. By default one for each core of the machine, or of the cluster.
        ray_options: The Ray cluster's address, and each task's resources.
        n_tasks: How many tasks there will be, if that is known. No more processes than that are started.
    """
    backend = checks.one_of("process", "ray")("backend", backend)
    n_jobs = checks.optional(checks.whole())("n_jobs", n_jobs)
    if backend == "ray":
        from rollick.experiments.pool.ray import RayPool

        return RayPool(n_jobs, ray_options or {})
    if ray_options:
        raise ConfigError("ray_options has an effect only with backend='ray'.")
    from rollick.experiments.pool.processes import ProcessPool

    return ProcessPool(n_jobs, n_tasks)
