"""Workers in fresh interpreters, writing into shared memory."""

import contextlib
import json
import math
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

import cloudpickle

from rollick.envs.driver import IDLE
from rollick.experience.table import Table
from rollick.sampling.backends import registry
from rollick.sampling.backends.parcels import for_workers
from rollick.sampling.backends.remote import FROZEN_SECONDS, POLL_SECONDS, Link, RemoteBackend
from rollick.sampling.backends.shared import Block
from rollick.sampling.worker import Assignment, Job, Report, raise_all
from rollick.spaces.tree import Array

# Unlike multiprocessing's "spawn", this never imports the user's script, which then needs no __main__ guard.
_BOOTSTRAP = (
    "import gc, json, sys; sys.path[:], sys.argv[:], *ends = json.loads(sys.argv[1]); "
    "gc.disable(); from rollick.sampling.backends.child import main; gc.enable(); main(*ends)"
)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_GRACE_SECONDS = 3.0
_CLOSE_SECONDS = 10.0


class _Child(Link):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._opening: bytes | None = for_workers(assignment, "environment factory")
        self._pulse_block = Block(24)
        self._pulse = self._pulse_block.bytes.view("i8")
        self._pulse[0] = IDLE
        self.blocks: list[Block] = []  # those that it has mapped
        self.busy = True
        self.pipe, theirs = multiprocessing.Pipe()
        handle = theirs.fileno()
        # In a process group of their own, workers get no Ctrl-C: the parent decides what follows one.
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        options: dict[str, Any] = {"pass_fds": [handle, lifeline.fileno()], "process_group": 0}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
            options = {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        arguments = json.dumps([list(map(os.fspath, sys.path)), sys.argv, handle, os.getpid(), lifeline.fileno()])
        with theirs, lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, arguments],
                env=os.environ | dict.fromkeys(_THREAD_LIMITS, "1"),
                stdin=subprocess.DEVNULL,
                **options,
            )

    def open(self) -> None:
        """Send the assignment, if that is still to do. It waits for the interpreter, so all are started first."""
        opening, self._opening = self._opening, None
        if opening is not None:
            with contextlib.suppress(ConnectionError):  # waiting for its answer finds out why
                self._pulse_block.send(self.pipe, self.process.pid)
                self.pipe.send((registry.export(), opening))
            if self.assignment.timeout is not None and sys.platform != "win32":
                # A frozen worker would block us in the middle of a long message, where nobody watches it.
                limit = struct.pack("ll", math.ceil(max(self.assignment.timeout, FROZEN_SECONDS)), 0)
                with socket.socket(fileno=os.dup(self.pipe.fileno())) as twin:
                    twin.setblocking(True)
                    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                        twin.setsockopt(socket.SOL_SOCKET, option, limit)

    def pulse(self) -> Sequence[int]:
        return self._pulse.tolist()  # type: ignore[no-any-return]

    def receive(self) -> Any:
        # A process that an environment forked can keep the pipe open after the worker's death.
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                answer, self.busy = self.pipe.recv(), False
                return answer
        try:
            code = self.process.wait(_GRACE_SECONDS)
            names = {-number.value: number.name for number in signal.Signals}
            fate = f"was killed by signal {-code} ({names[code]})" if code in names else f"exited with code {code}"
        except subprocess.TimeoutExpired:
            fate = "closed its connection"
        raise self.lost(fate, int(self._pulse[0]))

    def kill(self) -> None:
        """End the worker, and on POSIX any process that its environments started."""
        if sys.platform != "win32" and not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.pipe.close()
        self._lifeline.close()


class ProcessBackend(RemoteBackend[_Child]):
    shares_memory = True
    _fresh: tuple[Block, ...] = ()
    _blocks: list[Block]

    def allocate(self, streams: int, capacity: int, width: int) -> Array:
        self._fresh += (Block(streams * capacity * width),)
        return self._fresh[-1].bytes.reshape(streams, capacity, width)

    def attach(self, tables: list[Table]) -> None:
        super().attach(tables)
        self._blocks, self._fresh = list(self._fresh), ()

    def _start(self, assignment: Assignment) -> _Child:
        return _Child(assignment)

    def _order(self, link: _Child, slabs: list[Table], actor_set: Any, job: Job) -> None:
        storage = None
        if link.blocks is not self._blocks:
            starts = [s.records.ctypes.data - b.bytes.ctypes.data for s, b in zip(slabs, self._blocks, strict=True)]
            parts = [(s.layout, s.history, start, s.records.shape) for s, start in zip(slabs, starts, strict=True)]
            storage = cloudpickle.dumps(parts)
        link.blocks, link.busy = self._blocks, True
        try:
            link.pipe.send((job, [slab.cursors.tolist() for slab in slabs], actor_set, storage))
            for block in self._blocks if storage else ():
                block.send(link.pipe, link.process.pid)
        except BlockingIOError:  # it has stopped reading
            link.process.kill()
        except ConnectionError:
            pass  # waiting for its answer finds out why

    def _ready(self, links: list[_Child]) -> list[_Child]:
        for link in links:
            link.open()
        ready = connection.wait([link.pipe for link in links], POLL_SECONDS)
        return [link for link in links if link.pipe in ready or (not ready and link.process.poll() is not None)]

    def _take(self, answer: Any, slabs: list[Table]) -> Report:
        report, cursors, moved = answer
        for group, slab in enumerate(slabs):
            slab.cursors[:] = cursors[group]
            if moved[group] is not None:
                slabs[group] = pickle.loads(moved[group])
        return report  # type: ignore[no-any-return]

    def close(self, after: BaseException | None = None) -> None:
        children, self.links, self._blocks, errors = self.links, [], [], []
        for child in children:
            with contextlib.suppress(OSError):
                child.pipe.send(None)
        started = time.monotonic()
        for child in children:
            # A worker in the middle of a bound gets only a moment, since its rows are of no use any more.
            patience = started + (0.5 if child.busy else _CLOSE_SECONDS if after is None else _GRACE_SECONDS)
            with contextlib.suppress(subprocess.TimeoutExpired, EOFError, OSError):
                if child.busy:
                    child.process.wait(max(patience - time.monotonic(), 0))
                elif not child.pipe.poll(max(patience - time.monotonic(), 0)):
                    errors.append(child.lost(f"was killed, since closing took over {patience - started:.0f} s"))
                else:
                    errors += filter(None, [child.pipe.recv()])
                    child.process.wait(max(started + _GRACE_SECONDS - time.monotonic(), 0))  # for its exit handlers
            child.kill()
        raise_all(errors, after)
