"""A pool whose tasks are Ray's. Ray is optional, so its objects have no types here."""

import os
import pickle
import sys
import time
from collections.abc import Hashable, Mapping
from typing import Any

from rollick import machine
from rollick.errors import ConfigError
from rollick.experiments.pool.base import Pool
from rollick.experiments.pool.tasks import Failed, Parcel
from rollick.sampling.backends.ray import CONNECTION, WAIT_SECONDS, check_options


class Mailbox:
    """The Ray actor through which running tasks and the pool reach each other. Tasks are known by their numbers."""

    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._stopped: set[int] = set()

    def post(self, event: bytes) -> None:
        """Keep a task's event."""
        self._events.append(event)

    def take(self) -> list[bytes]:
        """Hand over the events that have been kept."""
        events = self._events
        self._events = []
        return events

    def stop(self, number: int) -> None:
        """Note that a task is to stop."""
        self._stopped.add(number)

    def is_stopped(self, number: int) -> bool:
        """Whether a task is to stop."""
        return number in self._stopped


def _run(parcel: Parcel, mailbox: Any, number: int, n_cores: int) -> bytes:
    """The Ray task."""
    ray = sys.modules["ray"]
    machine.share_cores(n_cores)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in a pool of processes, if torch is yet to be imported
    return parcel.run(
        send=lambda event: ray.get(mailbox.post.remote(event)),
        is_stopped=lambda: ray.get(mailbox.is_stopped.remote(number)),
    )


class RayPool(Pool):
    """Runs tasks on a cluster that is given, or on one that it starts on this machine. Ray reuses its processes."""

    def __init__(self, n_jobs: int | None, ray_options: Mapping[str, Any]) -> None:
        super().__init__()
        options = check_options("ray_options", ray_options)
        address = options.pop("address", None)
        self._wait_seconds = options.pop("wait", WAIT_SECONDS)
        self._resources = {"num_cpus": 1} | options
        self._cores_each = max(1, int(self._resources["num_cpus"]))
        self._ray = ray = CONNECTION.acquire(address)
        self._references: dict[Hashable, Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._n_started = 0
        self._deadline: float | None = None  # for the first sign of any task
        self._mailbox: Any = None
        try:
            self.shares_files = CONNECTION.is_local
            self._asked_jobs = n_jobs
            self._count_jobs()
            self._function = self._remote_function(options)
            self._mailbox = self._mailbox_on_this_node()
        except BaseException:
            CONNECTION.release(ray)
            raise

    def close(self) -> None:
        mailbox = self._mailbox
        if mailbox is None:
            return
        self._mailbox = None
        try:
            if self._ray.is_initialized():  # or else the user has shut it down
                for reference in self._references.values():
                    self._ray.cancel(reference, force=True)
                self._ray.kill(mailbox)
        finally:
            CONNECTION.release(self._ray)

    def _remote_function(self, options: Mapping[str, Any]) -> Any:
        try:
            # By default Ray would repeat a task that kills its process, and end a process after one task with a GPU.
            return self._ray.remote(max_retries=0, max_calls=0, **self._resources)(_run)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray refuses ray_options={options}: {error}") from None

    def _mailbox_on_this_node(self) -> Any:
        """A new mailbox, which the loss of another node leaves alone."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=True)
        return self._ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()

    def _count_jobs(self) -> None:
        """Follow the cluster's size. A task more than it has room for waits there, so that an autoscaler sees it."""
        n_cores = machine.usable_cores() if CONNECTION.is_local else self._ray.cluster_resources().get("CPU", 0)
        room = int(n_cores // (self._resources["num_cpus"] or 1))
        self.n_jobs = self._asked_jobs or max(1, room if CONNECTION.is_local else room + 1)

    def _start(self, parcel: Parcel) -> None:
        if not self._n_started:
            self._deadline = time.monotonic() + self._wait_seconds
        self._n_started += 1
        self._numbers[parcel.key] = self._n_started
        self._references[parcel.key] = self._function.remote(parcel, self._mailbox, self._n_started, self._cores_each)

    def _receive(self, seconds: float) -> list[bytes]:
        references = list(self._references.values())
        if not references:
            return []
        self._ray.wait(references, timeout=seconds)
        ready, _ = self._ray.wait(references, num_returns=len(references), timeout=0)
        events: list[bytes] = self._ray.get(self._mailbox.take.remote())  # all that the ready tasks have posted
        events += [self._last_event(key) for key, reference in self._references.items() if reference in ready]
        if events:
            self._deadline = None
        elif self._deadline is not None and time.monotonic() > self._deadline:
            raise ConfigError(
                f"Ray started no run with {self._resources} within {self._wait_seconds:g} s. The cluster has "
                f"{self._ray.available_resources()} free. Ask for less, or raise ray_options={{'wait': seconds}}."
            )
        self._count_jobs()
        return events

    def _last_event(self, key: Hashable) -> bytes:
        try:
            event: bytes = self._ray.get(self._references[key])
        except self._ray.exceptions.RayError as error:
            return pickle.dumps(Failed(key, f"Ray couldn't finish it ({type(error).__name__}).", str(error)))
        return event

    def _ask_to_stop(self, key: Hashable) -> None:
        self._mailbox.stop.remote(self._numbers[key])

    def _release(self, key: Hashable) -> None:
        del self._references[key]
        del self._numbers[key]
