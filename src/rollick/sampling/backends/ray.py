"""Workers as Ray actors. A job's message carries the rows that a worker goes on from, and its answer the new ones.

Ray is optional, so it is imported only when a backend starts, and its objects have no types here.
"""

import contextlib
import importlib
import importlib.util
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import cloudpickle

from rollick import checks
from rollick.errors import ConfigError, EnvError, RollickError, missing_extra, suggest
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.backends import env_registrations
from rollick.sampling.backends.link import WorkerLink, build_worker, first_answer, run_job
from rollick.sampling.backends.packing import PackedActors, Unpacker
from rollick.sampling.backends.portable import PortableError
from rollick.sampling.backends.remote import POLL_SECONDS, RemoteBackend
from rollick.sampling.pulse import PULSE_HEARTBEAT, PulseReading, local_pulse
from rollick.sampling.worker import Assignment, Job, Report, Worker, raise_all

_OPTIONS: dict[str, checks.Check] = {
    "address": checks.path,
    "wait": checks.positive,
    "num_cpus": checks.real(),
    "num_gpus": checks.real(),
    "memory": checks.whole(),
    "resources": checks.mapping,
    "runtime_env": checks.mapping,
}
WAIT_SECONDS = 60.0  # for the cluster to start a worker, by default
_GRACE_SECONDS = 3.0  # for a worker's environments to close
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_WATCH_GROUP = "watch"  # the Ray actor's concurrency group that reports its pulse


def check_options(name: str, value: Any) -> dict[str, Any]:
    """Check the argument `ray_options`, here called `name`, and return it as a dict."""
    options = checks.mapping(name, value)
    for key in options:
        if key not in _OPTIONS:
            raise ConfigError(f"{name} has no {key!r}. {suggest(key, _OPTIONS)}")
    return {key: _OPTIONS[key](f"{name}[{key!r}]", option) for key, option in options.items()}


@contextlib.contextmanager
def private_nodes() -> Iterator[None]:
    """A context in which new Ray nodes listen on loopback only, report no usage, and call no other host."""
    from unittest import mock

    with (
        mock.patch.dict(os.environ, _PRIVATE),
        # Ray reads the variable when it is imported, which may have been earlier.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no reporting, this server would ask the clouds' metadata services where it runs.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


class _Connection:
    """This process's one connection to Ray. If we made it, it ends with the last backend that uses it.

    Attributes:
        is_local: Whether it is to a cluster that we started on this machine.
    """

    def __init__(self) -> None:
        self.is_local = False
        self._n_users = 0
        self._is_ours = False
        self._address: str | None = None
        self._lock = threading.Lock()

    def acquire(self, address: str | None) -> ModuleType:
        """Connect unless Ray is connected already, count one more user, and return the `ray` module."""
        if importlib.util.find_spec("ray") is None:
            raise missing_extra("backend='ray'", "ray")
        ray = importlib.import_module("ray")
        with self._lock:
            if not ray.is_initialized():
                self._connect(ray, address or os.environ.get("RAY_ADDRESS") or "local")
            elif address not in (None, "auto", self._address, ray.get_runtime_context().gcs_address):
                raise ConfigError(f"ray_options names the address {address!r}, but Ray is connected elsewhere already.")
            self._n_users += 1
        return ray

    def _connect(self, ray: ModuleType, address: str) -> None:
        # Ray replaces these two, and we leave the process as we found it.
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        excepthook = sys.excepthook
        is_local = address == "local"
        try:
            if is_local:
                with private_nodes():
                    ray.init(address, configure_logging=False, include_dashboard=False, _node_ip_address="127.0.0.1")
            else:
                ray.init(address, configure_logging=False)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"Ray can't be reached at {address!r}: {error}") from None
        finally:
            sys.excepthook = excepthook
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)
        self._is_ours = True
        self.is_local = is_local
        self._address = address

    def release(self, ray: ModuleType) -> None:
        """Count one user less, and shut down a connection of ours that has none left."""
        with self._lock:
            self._n_users -= 1
            if self._is_ours and not self._n_users:
                self._is_ours = False
                self.is_local = False
                ray.shutdown()


CONNECTION = _Connection()


class RayWorker:
    """The Ray actor around a worker.

    Messages are pickled here, so that the user's spaces and actors pass. An error is returned in a list, since Ray
    would raise a bare one, wrapped in a class of its own.
    """

    def __init__(self) -> None:
        self._pulse = local_pulse()
        self._worker: Worker | None = None
        self._unpacker = Unpacker()

    def open(self, path: list[str], registrations: bytes, assignment: bytes) -> bytes | list[PortableError]:
        """Make the worker, and return its first answer. `path` is the parent's `sys.path`."""
        sys.path += [folder for folder in path if folder not in sys.path and os.path.exists(folder)]
        try:
            self._worker = build_worker(registrations, assignment, self._pulse)
            return first_answer(self._worker)
        except Exception as error:
            return [PortableError(error)]

    def work(self, message: bytes, actors: bytes | None) -> bytes | list[PortableError]:
        """Do a pickled job on the tables that come with it, and return the report and the tables, pickled."""
        try:
            worker = self._worker
            assert worker is not None
            job, tables = pickle.loads(message)
            known_steps = int(job.steps) if job.quota is None and not job.reset else 0
            for table in tables:
                table.resize(table.capacity + known_steps)
            worker.attach(tables)
            if actors is not None:
                self._unpacker.deliver(actors, worker)
            report = run_job(worker, job)
            for table in tables:
                table.resize(table.capacity - table.room())  # so that no empty rows are sent
            answer: bytes = cloudpickle.dumps((report, tables))
            return answer
        except Exception as error:
            return [PortableError(error)]

    def pulse(self) -> list[int]:
        """The numbers of the worker's pulse. Being able to answer counts as a heartbeat."""
        self._pulse[PULSE_HEARTBEAT] += 1
        return list(self._pulse)

    def close(self) -> list[PortableError]:
        """Close the environments, and return any failure."""
        try:
            if self._worker is not None:
                self._worker.close()
        except RollickError as error:
            return [PortableError(error)]
        return []


class RayLink(WorkerLink):
    """The parent's end of one `RayWorker`.

    Attributes:
        ray_actor: Ray's handle of the worker. It is None after `kill`.
        pending_answer: Ray's reference to the answer that the worker owes, if it owes one.
    """

    def __init__(
        self, ray: ModuleType, remote_class: Any, assignment: Assignment, pickled: bytes, last_loss: str | None
    ) -> None:
        """`remote_class` is `RayWorker` as `ray.remote` returns it. `last_loss` is the backend's latest, if any."""
        super().__init__(assignment)
        self._ray = ray
        self._last_loss = last_loss
        options = dict(assignment.ray_options)
        options.pop("address", None)
        self._wait_seconds = options.pop("wait", WAIT_SECONDS)
        # A cluster of our own is one machine, whose cores the system shares out as it does for processes. And after the
        # loss of a node, a worker had better share a core than wait for one.
        default_cpus = 0 if CONNECTION.is_local or last_loss else 1
        self._resources = {"num_cpus": default_cpus} | options
        try:
            self.ray_actor = remote_class.options(scheduling_strategy="SPREAD", **self._resources).remote()
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray refuses ray_options={options}: {error}") from None
        self._pending_pulse = self._ask_for_pulse()
        path = list(map(os.fspath, sys.path))
        self.pending_answer = self.ray_actor.open.remote(path, env_registrations.export(), pickled)
        self._start_deadline: float | None = time.monotonic() + self._wait_seconds  # None once the worker has started

    def _ask_for_pulse(self) -> Any:
        options = {"concurrency_group": _WATCH_GROUP} if self.assignment.timeout else {}
        return self.ray_actor.pulse.options(**options).remote()

    def read_pulse(self) -> PulseReading | None:
        ready, _ = self._ray.wait([self._pending_pulse], timeout=0)
        if not ready:
            return None
        self._pending_pulse = self._ask_for_pulse()
        self._start_deadline = None
        return PulseReading(*self._get(ready[0]))

    def watch(self) -> None:
        """Also raise a `ConfigError` if the cluster takes too long to start the worker."""
        if self._start_deadline is None:
            super().watch()
        elif self.read_pulse() is not None:
            self.restart_clocks()
        elif time.monotonic() > self._start_deadline:
            loss = f"{self._last_loss} " if self._last_loss else ""
            raise ConfigError(
                f"{loss}Ray started no worker with {self._resources} within {self._wait_seconds:g} s. The cluster has "
                f"{self._ray.available_resources()} free. Ask for less, or raise ray_options={{'wait': seconds}}."
            )

    def receive(self) -> Any:
        answer = self._get(self.pending_answer)
        self.pending_answer = None
        self._start_deadline = None
        return answer[0] if isinstance(answer, list) else answer  # a list holds an error

    def _get(self, reference: Any) -> Any:
        """The value of a Ray reference, with Ray's errors turned into ours."""
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            last_line = str(error).strip().splitlines()[-1].strip()
            raise self.lost_error(f"was lost ({last_line})") from None
        except errors.RayError as error:
            raise EnvError(f"Ray can't run the worker: {error}") from None

    def kill(self) -> None:
        self._ray.kill(self.ray_actor)
        self.ray_actor = None


class RayBackend(RemoteBackend[RayLink]):
    """Runs each worker as a Ray actor, on a cluster that is given or on one that it starts on this machine."""

    default_max_restarts = math.inf

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        ray = CONNECTION.acquire(assignments[0].ray_options.get("address"))
        self._ray = ray
        self._is_closed = False
        if assignments[0].timeout:
            # To answer while an environment hangs, a Ray actor needs threads. Then environments aren't on its main one.
            self._remote_class = ray.remote(concurrency_groups={_WATCH_GROUP: 1})(RayWorker)
        else:
            self._remote_class = ray.remote(RayWorker)
        self._last_packed = b""
        self._last_reference: Any = None
        super().__init__(assignments)

    def pack(self, actor_set: ActorSet) -> PackedActors:
        """A reference into Ray's object store, where each version of the weights goes once for all workers."""
        packed = super().pack(actor_set)
        if packed != self._last_packed:
            self._last_reference = self._ray.put(packed)
            self._last_packed = packed
        return self._last_reference

    def start_worker(self, assignment: Assignment) -> RayLink:
        last_loss = self.losses[-1] if self.losses else None
        return RayLink(self._ray, self._remote_class, assignment, self.pickled_assignment(assignment), last_loss)

    def send_job(self, link: RayLink, tables: list[Table], actors: PackedActors | None, job: Job) -> None:
        message = cloudpickle.dumps((job, [table.tail() for table in tables]))
        link.pending_answer = link.ray_actor.work.remote(message, actors)

    def wait_for_answers(self, links: list[RayLink]) -> list[RayLink]:
        answers = [link.pending_answer for link in links]
        self._ray.wait(answers, timeout=POLL_SECONDS)  # for the first
        ready_answers, _ = self._ray.wait(answers, num_returns=len(answers), timeout=0)
        ready = set(ready_answers)
        return [link for link in links if link.pending_answer in ready]

    def take_answer(self, answer: bytes, tables: list[Table]) -> Report:
        result: tuple[Report, list[Table]] = pickle.loads(answer)
        report, new_tables = result
        for table, new_rows, finals in zip(tables, new_tables, report.finals, strict=True):
            # The worker counted its rows from the tail that it was sent, and here earlier rows may lie before them.
            rows_before = (table.cursors - table.history).tolist()
            finals[:] = [(stream, index + rows_before[stream], final) for stream, index, final in finals]
            table.append(new_rows)
        return report

    def close(self, after: BaseException | None = None) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        links = [link for link in self.links if link.ray_actor is not None]
        self.links = []
        failures = []
        try:
            if self._ray.is_initialized():  # or else the user has shut it down, and the Ray actors with it
                failures = self._close_envs([link for link in links if link.pending_answer is None])
                for link in links:
                    link.kill()
        finally:
            CONNECTION.release(self._ray)
        raise_all(failures, after)

    def _close_envs(self, idle_links: list[RayLink]) -> list[Exception]:
        """Have idle workers close their environments, and return the failures."""
        if not idle_links:
            return []
        closing = [link.ray_actor.close.remote() for link in idle_links]
        closed, _ = self._ray.wait(closing, num_returns=len(closing), timeout=_GRACE_SECONDS)
        failures = []
        for reference in closed:
            with contextlib.suppress(self._ray.exceptions.RayActorError):  # nothing is left to close
                failures += self._ray.get(reference)
        return failures
