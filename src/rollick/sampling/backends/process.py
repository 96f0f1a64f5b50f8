"""Workers in fresh interpreters, writing into shared memory. `child.py` is their side, and lists the messages."""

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
from collections.abc import Mapping
from multiprocessing import connection
from typing import Any

import cloudpickle
import numpy as np

from rollick.envs.driver import IDLE, PULSE_ENV
from rollick.experience.table import Table
from rollick.sampling.backends import child, env_registrations
from rollick.sampling.backends.child import JobResult, SharedWindow
from rollick.sampling.backends.link import FROZEN_SECONDS, WorkerLink
from rollick.sampling.backends.remote import POLL_SECONDS, RemoteBackend
from rollick.sampling.backends.shared import SharedBytes, socket_of
from rollick.sampling.pulse import PULSE_BYTES, PulseReading
from rollick.sampling.worker import Assignment, Job, Report, raise_all
from rollick.spaces.tree import Array

# Unlike multiprocessing's "spawn", this never imports the user's script, which then needs no __main__ guard.
_BOOTSTRAP = (
    "import gc, json, sys; sys.path[:], sys.argv[:], *ends = json.loads(sys.argv[1]); "
    "gc.disable(); from {module} import main; gc.enable(); main(*ends)"
)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_GRACE_SECONDS = 3.0  # for a process to exit, and after an error for its environments to close
_CLOSE_SECONDS = 10.0  # for its environments to close otherwise
_BUSY_CLOSE_SECONDS = 0.5  # for a worker in the middle of a job, whose rows are of no use any more


class ProcessLink(WorkerLink):
    """The parent's end of one worker process.

    Attributes:
        process: The worker's interpreter.
        pipe: Carries the messages both ways.
        mapped: The shared memory of the tables that the worker has.
        busy: Whether the worker owes an answer.
    """

    def __init__(self, assignment: Assignment, pickled: bytes) -> None:
        super().__init__(assignment)
        self._unsent_assignment: bytes | None = pickled
        self._pulse_memory = SharedBytes(PULSE_BYTES)
        self._pulse = self._pulse_memory.array.view(np.int64)
        self._pulse[PULSE_ENV] = IDLE
        self.mapped: list[SharedBytes] = []
        self.busy = True
        self.pipe, their_pipe = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        with their_pipe, their_lifeline:
            self.process = start_interpreter(child.__name__, their_pipe.fileno(), their_lifeline.fileno(), {})

    def send_assignment(self) -> None:
        """Send the assignment, if that is still to do. It waits for the interpreter, so all are started first."""
        assignment = self._unsent_assignment
        if assignment is None:
            return
        self._unsent_assignment = None
        with contextlib.suppress(ConnectionError):  # waiting for its answer finds out why
            self._pulse_memory.send(self.pipe)
            self.pipe.send((env_registrations.export(), assignment))
        if self.assignment.timeout is not None and sys.platform != "win32":
            # A frozen worker would block us in the middle of a long message, where nobody watches it.
            seconds = math.ceil(max(self.assignment.timeout, FROZEN_SECONDS))
            timeval = struct.pack("ll", seconds, 0)
            with socket_of(self.pipe) as twin:
                for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                    twin.setsockopt(socket.SOL_SOCKET, option, timeval)

    def read_pulse(self) -> PulseReading:
        return PulseReading(*self._pulse.tolist())

    def receive(self) -> Any:
        # A process that an environment forked can keep the pipe open after the worker's death.
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                answer = self.pipe.recv()
                self.busy = False
                return answer
        raise self.lost_error(fate_of(self.process), int(self._pulse[PULSE_ENV]))

    def wait_until_closed(self, asked_at: float, patience: float) -> Exception | None:
        """Wait for a worker that was told to close at the monotonic time `asked_at`, and return any failure.

        An idle worker has `patience` seconds to close its environments.
        """

        def left_of(seconds: float) -> float:
            return max(asked_at + seconds - time.monotonic(), 0)

        env_error: Exception | None = None
        with contextlib.suppress(subprocess.TimeoutExpired, EOFError, OSError):
            if self.busy:
                self.process.wait(left_of(_BUSY_CLOSE_SECONDS))
            elif self.pipe.poll(left_of(patience)):
                env_error = self.pipe.recv()
                self.process.wait(left_of(_GRACE_SECONDS))  # for its exit handlers
            else:
                env_error = self.lost_error(f"was killed, since closing took over {patience:.0f} s")
        return env_error

    def kill(self) -> None:
        """End the worker, and on POSIX any process that its environments started."""
        if not self.pipe.closed:
            kill_group(self.process)
        self.pipe.close()
        self._lifeline.close()


def fate_of(process: "subprocess.Popen[bytes]") -> str:
    """What became of a process that gives no answer, in words."""
    try:
        code = process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return "closed its connection"
    signal_names = {number.value: number.name for number in signal.Signals}
    if -code in signal_names:
        return f"was killed by signal {-code} ({signal_names[-code]})"
    return f"exited with code {code}"


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """End a process of `start_interpreter`'s, and on POSIX any that it has started."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def start_interpreter(
    module: str, handle: int, lifeline: int, variables: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Start a process that runs the `module`'s `main` with these ends of two pipes, and these environment `variables`.

    It has a process group of its own, and so gets no Ctrl-C: the parent decides what follows one.
    """
    options: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        options = {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        options = {"pass_fds": [handle, lifeline], "process_group": 0}
    arguments = json.dumps([list(map(os.fspath, sys.path)), sys.argv, handle, os.getpid(), lifeline])
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP.format(module=module), arguments],
        env=os.environ | dict.fromkeys(_THREAD_LIMITS, "1") | dict(variables),
        stdin=subprocess.DEVNULL,
        **options,
    )


class ProcessBackend(RemoteBackend[ProcessLink]):
    """Runs each worker in a process of its own on this machine. The tables lie in memory that all share."""

    shares_memory = True
    _allocated: tuple[SharedBytes, ...] = ()  # since the last `attach`; a tuple, as `split`'s copies mustn't share it
    _attached: list[SharedBytes]  # one for each table

    def allocate(self, streams: int, capacity: int, width: int) -> Array:
        memory = SharedBytes(streams * capacity * width)
        self._allocated += (memory,)
        return memory.array.reshape(streams, capacity, width)

    def attach(self, tables: list[Table]) -> None:
        super().attach(tables)
        self._attached = list(self._allocated)
        self._allocated = ()

    def start_worker(self, assignment: Assignment) -> ProcessLink:
        return ProcessLink(assignment, self.pickled_assignment(assignment))

    def send_job(self, link: ProcessLink, tables: list[Table], actors: bytes | None, job: Job) -> None:
        windows = None
        if link.mapped is not self._attached:
            windows = self._pickled_windows(tables)
            link.mapped = self._attached
        link.busy = True
        cursors = [table.cursors.tolist() for table in tables]
        try:
            link.pipe.send((job, cursors, actors, windows))
            if windows is not None:
                for memory in self._attached:
                    memory.send(link.pipe)
        except BlockingIOError:  # it has stopped reading
            link.process.kill()
        except ConnectionError:
            pass  # waiting for its answer finds out why

    def _pickled_windows(self, tables: list[Table]) -> bytes:
        windows = []
        for table, memory in zip(tables, self._attached, strict=True):
            start = table.records.ctypes.data - memory.array.ctypes.data
            windows.append(SharedWindow(table.layout, table.history, start, table.records.shape))
        pickled: bytes = cloudpickle.dumps(windows)
        return pickled

    def wait_for_answers(self, links: list[ProcessLink]) -> list[ProcessLink]:
        for link in links:
            link.send_assignment()
        readable = set(connection.wait([link.pipe for link in links], POLL_SECONDS))
        if readable:
            return [link for link in links if link.pipe in readable]
        return [link for link in links if link.process.poll() is not None]

    def take_answer(self, answer: JobResult, tables: list[Table]) -> Report:
        report, cursors, moved = answer
        for group, pickled in enumerate(moved):
            tables[group].cursors[:] = cursors[group]
            if pickled is not None:
                tables[group] = pickle.loads(pickled)
        return report

    def close(self, after: BaseException | None = None) -> None:
        links = self.links
        self.links = []
        self._attached = []
        for link in links:
            with contextlib.suppress(OSError):
                link.pipe.send(None)
        asked_at = time.monotonic()
        patience = _CLOSE_SECONDS if after is None else _GRACE_SECONDS
        failures = []
        for link in links:
            env_error = link.wait_until_closed(asked_at, patience)
            if env_error is not None:
                failures.append(env_error)
            link.kill()
        raise_all(failures, after)
