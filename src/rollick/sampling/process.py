"""Workers in fresh interpreters, writing into shared memory."""

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

import cloudpickle

from rollick.envs.driver import IDLE
from rollick.errors import ConfigError, EnvError
from rollick.experience.table import Table
from rollick.sampling import registry
from rollick.sampling.backend import Backend
from rollick.sampling.shared import Block
from rollick.sampling.worker import Assignment, Job, Lineup, Report, raise_all
from rollick.spaces.tree import Array

# Unlike multiprocessing's "spawn", this never imports the user's script, which then needs no __main__ guard.
_BOOTSTRAP = (
    "import json, sys; sys.path[:], sys.argv[:], *ends = json.loads(sys.argv[1]); "
    "from rollick.sampling.child import main; main(*ends)"
)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0


def for_workers(value: Any, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise ConfigError(
            f"The {what} can't be sent to a worker process: {error}. Make what can't be pickled inside it, or use "
            "backend='thread' or 'inline'."
        ) from error


class _Child:
    """One worker process, and what it has been sent."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._opening = for_workers(assignment, "environment factory")
        self._pulse_block = Block(16)
        self.pulse = self._pulse_block.bytes.view("i8")
        self.pulse[0] = IDLE
        self.lineup: bytes | None = None
        self.attached = False
        self.busy = True
        self.pipe, theirs = multiprocessing.Pipe()
        handle = theirs.fileno()
        # In a process group of their own, workers get no Ctrl-C: the parent decides what follows one.
        options: dict[str, Any] = {"pass_fds": [handle], "process_group": 0}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
            options = {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        arguments = json.dumps([list(map(os.fspath, sys.path)), sys.argv, handle, os.getpid()])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, arguments],
                env=os.environ | dict.fromkeys(_THREAD_LIMITS, "1"),
                stdin=subprocess.DEVNULL,
                **options,
            )

    def open(self, specs: Any) -> None:
        with contextlib.suppress(ConnectionError):  # waiting for its answer finds out why
            self._pulse_block.send(self.pipe, self.process.pid)
            self.pipe.send((specs, self._opening))

    def obituary(self) -> EnvError:
        """The error for a worker whose pipe has closed."""
        try:
            code = self.process.wait(_GRACE_SECONDS)
            names = {-number.value: number.name for number in signal.Signals}
            fate = f"was killed by signal {-code} ({names[code]})" if code in names else f"exited with code {code}"
        except subprocess.TimeoutExpired:
            fate = "closed its connection"
        first, last = self.assignment.first, self.assignment.first + len(self.assignment.factories) - 1
        if self.pulse[0] != IDLE:
            return EnvError(f"Environment {self.pulse[0]} was being called when its worker process {fate}.")
        whose = f"environment {first}" if first == last else f"environments {first} to {last}"
        return EnvError(f"The worker process of {whose} {fate}, outside any call to an environment.")

    def kill(self) -> None:
        """End the worker, and on POSIX any process that its environments started."""
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.pipe.close()


class ProcessBackend(Backend):
    shares_memory = True

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self.children: list[_Child] = []
        self._fresh: list[Block] = []
        self._blocks: list[Block] = []
        try:
            for assignment in assignments:
                self.children.append(_Child(assignment))
            specs = registry.export()
            for child in self.children:
                child.open(specs)
            openings = self._answers()
        except BaseException as error:
            self.close(after=error)
            raise
        self.firsts = [assignment.first for assignment in assignments]
        self.casts = [cast for cast, _ in openings]
        self.slabs = [tables for _, tables in openings]

    def allocate(self, streams: int, capacity: int, width: int) -> Array:
        self._fresh.append(Block(streams * capacity * width))
        return self._fresh[-1].bytes.reshape(streams, capacity, width)

    def attach(self, tables: list[Table]) -> None:
        super().attach(tables)
        self._blocks, self._fresh = self._fresh, []
        for child in self.children:
            child.attached = False

    def run(self, lineup: Lineup, job: Job) -> list[Report]:
        pickled = for_workers(lineup, "actor")
        for child, slabs in zip(self.children, self.slabs, strict=True):
            self._order(child, slabs, pickled, job)
        reports = []
        for slabs, (report, cursors, moved) in zip(self.slabs, self._answers(), strict=True):
            for group, slab in enumerate(slabs):
                slab.cursors[:] = cursors[group]
                if moved[group] is not None:
                    slabs[group] = pickle.loads(moved[group])
            reports.append(report)
        return reports

    def _order(self, child: _Child, slabs: list[Table], lineup: bytes, job: Job) -> None:
        storage = None
        if not child.attached:
            starts = [s.records.ctypes.data - b.bytes.ctypes.data for s, b in zip(slabs, self._blocks, strict=True)]
            parts = [(s.layout, s.history, start, s.records.shape) for s, start in zip(slabs, starts, strict=True)]
            storage = cloudpickle.dumps(parts)
        # An actor that hasn't changed here stays in place there, so that any state of its own goes on.
        changed = None if lineup == child.lineup else lineup
        child.busy = True
        with contextlib.suppress(ConnectionError):  # waiting for its answer finds out why
            child.pipe.send((job, [slab.cursors.tolist() for slab in slabs], changed, storage))
            for block in self._blocks if storage else ():
                block.send(child.pipe, child.process.pid)
        child.lineup, child.attached = lineup, True

    def _answers(self) -> list[Any]:
        answers: dict[int, Any] = {}
        while len(answers) < len(self.children):
            ready = connection.wait([child.pipe for child in self.children if child.busy], _POLL_SECONDS)
            for index, child in enumerate(self.children):
                if child.pipe in ready:
                    try:
                        answers[index] = child.pipe.recv()
                    except (EOFError, ConnectionError):
                        raise child.obituary() from None
                    child.busy = False
                    if isinstance(answers[index], Exception):
                        raise answers[index]
                elif child.busy and not ready and child.process.poll() is not None and not child.pipe.poll():
                    raise child.obituary()
        return [answers[index] for index in range(len(self.children))]

    def close(self, after: BaseException | None = None) -> None:
        children, self.children, self._blocks, errors = self.children, [], [], []
        for child in children:
            with contextlib.suppress(OSError):
                child.pipe.send(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in children:
            # A worker in the middle of a bound gets a moment, since its rows are of no use any more.
            wait = deadline - time.monotonic() - (_GRACE_SECONDS - 0.5 if child.busy else 0)
            with contextlib.suppress(subprocess.TimeoutExpired, EOFError, OSError):
                child.process.wait(max(wait, 0))
                if not child.busy:
                    errors.append(child.pipe.recv())
            if not child.busy and child.process.poll() is None:
                errors.append(
                    EnvError(f"A worker was killed, since closing its environments took over {_GRACE_SECONDS:g} s.")
                )
            child.kill()
        raise_all(errors, after)
