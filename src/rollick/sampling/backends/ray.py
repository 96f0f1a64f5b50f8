"""Workers as Ray actors. An order carries the rows that a worker goes on from, and its answer the new ones."""

import contextlib
import importlib
import importlib.util
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from rollick import checks
from rollick.envs.driver import IDLE
from rollick.errors import ConfigError, EnvError, RollickError, missing_extra, suggest
from rollick.experience.table import Table
from rollick.sampling.actor_set import ActorSet
from rollick.sampling.backends import registry
from rollick.sampling.backends.parcels import Unpacker, for_workers, unpickle
from rollick.sampling.backends.remote import POLL_SECONDS, Link, RemoteBackend, opening, portable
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
_WAIT_SECONDS = 60.0
_GRACE_SECONDS = 3.0
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def check_options(name: str, value: Any) -> dict[str, Any]:
    options = checks.mapping(name, value)
    for key in options.keys() - _OPTIONS.keys():
        raise ConfigError(f"{name} has no {key!r}. {suggest(key, _OPTIONS)}")
    return {key: _OPTIONS[key](f"{name}[{key!r}]", option) for key, option in options.items()}


@contextlib.contextmanager
def private_nodes() -> Iterator[None]:
    """Nodes that are started meanwhile listen on loopback only, report no usage, and call no other host."""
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
    """This process's one connection to Ray. If we made it, it ends with the last backend that uses it."""

    def __init__(self) -> None:
        self.is_local = False
        self._users, self._ours = 0, False
        self._address: str | None = None
        self._lock = threading.Lock()

    def acquire(self, address: str | None) -> Any:
        if importlib.util.find_spec("ray") is None:
            raise missing_extra("backend='ray'", "ray")
        ray = importlib.import_module("ray")
        with self._lock:
            if not ray.is_initialized():
                self._connect(ray, address or os.environ.get("RAY_ADDRESS") or "local")
            elif address not in (None, "auto", self._address, ray.get_runtime_context().gcs_address):
                raise ConfigError(f"ray_options names the address {address!r}, but Ray is connected elsewhere already.")
            self._users += 1
        return ray

    def _connect(self, ray: Any, address: str) -> None:
        handler, hook, local = signal.getsignal(signal.SIGTERM), sys.excepthook, address == "local"
        options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if local else {}
        try:
            with private_nodes() if local else contextlib.nullcontext():
                ray.init(address, configure_logging=False, **options)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"Ray can't be reached at {address!r}: {error}") from None
        finally:
            sys.excepthook = hook
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
        self._ours, self.is_local, self._address = True, local, address

    def release(self, ray: Any) -> None:
        with self._lock:
            self._users -= 1
            if self._ours and not self._users:
                self._ours = self.is_local = False
                ray.shutdown()


_CONNECTION = _Connection()


class Host:
    """The Ray actor around a worker. Messages are pickled here, so that spaces and actors of the user's pass."""

    def __init__(self) -> None:
        self._pulse = memoryview(bytearray(24)).cast("q")
        self._pulse[0] = IDLE
        self._worker: Any = None
        self._unpacker = Unpacker()

    def open(self, path: list[str], specs: bytes, assignment: bytes) -> Any:
        sys.path += [folder for folder in path if folder not in sys.path and os.path.exists(folder)]
        try:
            registry.install(specs)
            self._worker = Worker(unpickle(assignment, "environment factory"), self._pulse)
            return opening(self._worker)
        except Exception as error:
            return [portable(error)]  # Ray would raise a bare one, wrapped in a class of its own

    def work(self, order: bytes, actor_set: bytes | None) -> Any:
        try:
            job, tables = pickle.loads(order)
            for table in tables:
                table.resize(table.capacity + int(job.steps if job.quota is None and not job.reset else 0))
            self._worker.attach(tables)
            if actor_set is not None:
                self._unpacker.deliver(actor_set, self._worker)
            report = self._worker.run(job)
            for table in tables:
                table.resize(table.capacity - table.room())
            return cloudpickle.dumps((report, tables))
        except Exception as error:
            return [portable(error)]

    def pulse(self) -> list[int]:
        self._pulse[2] += 1
        return list(self._pulse)

    def close(self) -> list[Exception]:
        try:
            if self._worker is not None:
                self._worker.close()
        except RollickError as error:
            return [error]
        return []


class _Actor(Link):
    def __init__(self, ray: Any, host: Any, assignment: Assignment, loss: str | None) -> None:
        super().__init__(assignment)
        self._ray, options = ray, dict(assignment.ray_options)
        options.pop("address", None)
        self._wait = options.pop("wait", _WAIT_SECONDS)
        # A cluster of our own is one machine, whose cores the system shares out as it does for processes. And after the
        # loss of a node, a worker had better share a core than wait for one.
        self._resources = {"num_cpus": 0 if _CONNECTION.is_local or loss else 1} | options
        self._loss = f"{loss} " if loss else ""
        packed = for_workers(assignment, "environment factory")
        try:
            self.actor = host.options(scheduling_strategy="SPREAD", **self._resources).remote()
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray refuses ray_options={options}: {error}") from None
        self._asked = self._ask()
        self.answer = self.actor.open.remote(list(map(os.fspath, sys.path)), registry.export(), packed)
        self._deadline: float | None = time.monotonic() + self._wait

    def _ask(self) -> Any:
        return self.actor.pulse.options(**{"concurrency_group": "watch"} if self.assignment.timeout else {}).remote()

    def pulse(self) -> Sequence[int] | None:
        if not self._ray.wait([self._asked], timeout=0)[0]:
            return None
        asked, self._asked, self._deadline = self._asked, self._ask(), None
        return self._get(asked)  # type: ignore[no-any-return]

    def watch(self) -> None:
        if self._deadline is None:
            super().watch()
        elif self.pulse() is not None:
            self.expect()
        elif time.monotonic() > self._deadline:
            raise ConfigError(
                f"{self._loss}Ray started no worker with {self._resources} within {self._wait:g} s. The cluster has "
                f"{self._ray.available_resources()} free. Ask for less, or raise ray_options={{'wait': seconds}}."
            )

    def receive(self) -> Any:
        answer, self.answer, self._deadline = self._get(self.answer), None, None
        return answer[0] if isinstance(answer, list) else answer

    def _get(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise self.lost(f"was lost ({str(error).strip().splitlines()[-1].strip()})") from None
        except errors.RayError as error:
            raise EnvError(f"Ray can't run the worker: {error}") from None

    def kill(self) -> None:
        self._ray.kill(self.actor)
        self.actor = None


class RayBackend(RemoteBackend[_Actor]):
    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self._ray = ray = _CONNECTION.acquire(assignments[0].ray_options.get("address"))
        # To answer while an environment hangs, an actor needs threads. Then environments aren't on its main one.
        self._host = ray.remote(concurrency_groups={"watch": 1})(Host) if assignments[0].timeout else ray.remote(Host)
        self._packed: tuple[bytes, Any] = b"", None
        super().__init__(assignments)

    def pack(self, actor_set: ActorSet) -> Any:
        """Each version of the weights goes into the object store once, whatever the number of workers."""
        pickled = super().pack(actor_set)
        if pickled != self._packed[0]:
            self._packed = pickled, self._ray.put(pickled)
        return self._packed[1]

    def _start(self, assignment: Assignment) -> _Actor:
        return _Actor(self._ray, self._host, assignment, self.losses[-1] if self.losses else None)

    def _order(self, link: _Actor, slabs: list[Table], actor_set: Any, job: Job) -> None:
        link.answer = link.actor.work.remote(cloudpickle.dumps((job, [slab.tail() for slab in slabs])), actor_set)

    def _ready(self, links: list[_Actor]) -> list[_Actor]:
        answers = [link.answer for link in links]
        self._ray.wait(answers, timeout=POLL_SECONDS)
        ready = set(self._ray.wait(answers, num_returns=len(answers), timeout=0)[0])
        return [link for link in links if link.answer in ready]

    def _take(self, answer: Any, slabs: list[Table]) -> Report:
        report, tables = pickle.loads(answer)
        for slab, table, finals in zip(slabs, tables, report.finals, strict=True):
            earlier = (slab.cursors - slab.history).tolist()
            finals[:] = [(stream, index + earlier[stream], final) for stream, index, final in finals]
            slab.append(table)
        return report  # type: ignore[no-any-return]

    def close(self, after: BaseException | None = None) -> None:
        ray, links, self._ray, self.links, errors = self._ray, self.links, None, [], []
        if ray is None:
            return
        try:
            if ray.is_initialized():  # or else the user has shut it down, and the actors with it
                links = [link for link in links if link.actor is not None]
                closing = [link.actor.close.remote() for link in links if link.answer is None]
                for done in ray.wait(closing, num_returns=len(closing), timeout=_GRACE_SECONDS)[0] if closing else ():
                    with contextlib.suppress(ray.exceptions.RayActorError):  # nothing is left to close
                        errors += ray.get(done)
                for link in links:
                    link.kill()
        finally:
            _CONNECTION.release(ray)
        raise_all(errors, after)
