"""A pool of long-lived processes on this machine. `child.py` is their side."""

import contextlib
import multiprocessing
import pickle
import queue
import subprocess
import threading
import time
from collections.abc import Hashable
from multiprocessing import connection

from rollick.experiments.pool import child
from rollick.experiments.pool.base import Pool
from rollick.experiments.pool.tasks import Failed, Parcel
from rollick.kernels.lanes import most_lanes
from rollick.machine import usable_cores
from rollick.sampling.backends.process import fate_of, kill_group, start_interpreter

_SAVING_SECONDS = 60.0  # for a run to write its checkpoint, when the pool is closed under it


class _Process:
    """The parent's end of one of the pool's processes, which may keep `n_cores` busy."""

    def __init__(self, n_cores: int) -> None:
        self.pipe, their_pipe = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        # Torch may have more threads here than the process has cores, so they must sleep while they wait.
        variables = {"OMP_NUM_THREADS": str(min(n_cores, most_lanes())), "OMP_WAIT_POLICY": "PASSIVE"}
        with their_pipe, their_lifeline:
            self.process = start_interpreter(child.__name__, their_pipe.fileno(), their_lifeline.fileno(), variables)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()
        self.send(n_cores)

    def send(self, message: object) -> None:
        """Send a message without waiting. A process reads none while it imports, and a pipe holds little."""
        self._outbox.put(message)

    def receive(self) -> tuple[list[bytes], bool]:
        """The events that have come, and whether the process still lives."""
        lives = self.process.poll() is None
        events = []
        try:
            while self.pipe.poll():
                events.append(self.pipe.recv_bytes())
        except (EOFError, OSError):
            lives = False
        return events, lives

    def kill(self) -> None:
        """End the process, and any that it has started."""
        kill_group(self.process)
        self._outbox.put(None)
        self._sender.join(1.0)
        self.pipe.close()
        self._lifeline.close()

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out why
            while True:
                message = self._outbox.get()
                self.pipe.send(message)
                if message is None:
                    return


class ProcessPool(Pool):
    """Runs tasks in processes that import torch once. One that dies fails its task, and is replaced."""

    shares_files = True

    def __init__(self, n_jobs: int | None, n_tasks: int | None) -> None:
        super().__init__()
        self.n_jobs = n_jobs or usable_cores()
        if n_tasks is not None:
            self.n_jobs = max(1, min(self.n_jobs, n_tasks))
        self._cores_each = max(1, usable_cores() // self.n_jobs)
        self._idle = [_Process(self._cores_each) for _ in range(self.n_jobs)]
        self._busy: dict[Hashable, _Process] = {}

    def close(self) -> None:
        """A run that writes checkpoints is given time for a last one, unless Ctrl-C ends that wait."""
        busy = list(self._busy.values())
        everyone = [*self._idle, *busy]
        self._idle = []
        self._busy = {}
        try:
            for each in busy:
                each.process.terminate()
            deadline = time.monotonic() + _SAVING_SECONDS
            for each in busy:
                while each.receive()[1] and time.monotonic() < deadline:  # it may be waiting to send an event
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        each.process.wait(0.05)
        finally:
            for each in everyone:
                each.kill()

    def _start(self, parcel: Parcel) -> None:
        worker = self._living_idle_process()
        worker.send(parcel)
        self._busy[parcel.key] = worker

    def _living_idle_process(self) -> _Process:
        while self._idle:
            worker = self._idle.pop()
            if worker.process.poll() is None:
                return worker
            worker.kill()
        return _Process(self._cores_each)

    def _receive(self, seconds: float) -> list[bytes]:
        if not self._busy:
            return []
        connection.wait([worker.pipe for worker in self._busy.values()], seconds)
        events = []
        for key, worker in self._busy.items():
            received, lives = worker.receive()
            events += received
            if not (lives or received):  # what it sent comes first, since that may be its task's last event
                events.append(pickle.dumps(Failed(key, f"Its process {fate_of(worker.process)}.")))
                worker.process.kill()
                worker.process.wait()
        return events

    def _ask_to_stop(self, key: Hashable) -> None:
        self._busy[key].send(child.STOP)

    def _release(self, key: Hashable) -> None:
        self._idle.append(self._busy.pop(key))
