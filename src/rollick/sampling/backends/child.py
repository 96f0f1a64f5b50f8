"""The main function of a worker process."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing import connection
from typing import Any

import cloudpickle

from rollick.errors import RollickError
from rollick.experience.table import Table
from rollick.sampling.backends import registry, shared
from rollick.sampling.backends.parcels import Unpacker, unpickle
from rollick.sampling.backends.remote import opening, portable
from rollick.sampling.worker import Worker


def main(handle: int, parent: int, lifeline: int) -> None:
    if sys.platform == "win32":
        pipe = connection.PipeConnection(handle)
    else:
        pipe = connection.Connection(handle)
        os.set_inheritable(handle, False)  # or a process that an environment starts would hide our death
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone, and nobody is left to tell
        pulse = shared.receive(pipe).data.cast("q")
        threading.Thread(target=_follow, args=(parent, pulse), daemon=True).start()
        signal.signal(signal.SIGTERM, _linger)
        signal.signal(signal.SIGINT, _linger)
        _serve(pipe, pulse, lifeline)


def _linger(number: int, frame: Any) -> None:
    """Slurm and systemd signal every process of a job. The parent needs us a moment longer, for its checkpoint."""
    signal.signal(number, signal.SIG_DFL)
    timer = threading.Timer(2.0, signal.raise_signal, [number])
    timer.daemon = True
    timer.start()


def _follow(parent: int, pulse: memoryview) -> None:
    """Give signs of life, and end this process when the parent has ended, even by SIGKILL."""
    while _waited_with(parent):
        pulse[2] += 1
    time.sleep(0.5)  # an idle worker closes its environments meanwhile
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # with whatever its environments started
    os._exit(1)


def _waited_with(parent: int) -> bool:
    """Wait a moment. False if the parent is gone."""
    if sys.platform == "win32":
        import _winapi

        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
        outcome = _winapi.WaitForSingleObject(handle, 250)
        _winapi.CloseHandle(handle)
        return outcome == _winapi.WAIT_TIMEOUT
    time.sleep(0.25)
    return os.getppid() == parent


def _tie(lifeline: int, tight: bool) -> None:
    """While it is `tight`, Linux kills our process group when the parent's end of this pipe closes. That ends even an
    environment that hangs without releasing the GIL, which `_follow` can't."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC if tight else 0)


def _serve(pipe: Any, pulse: memoryview, lifeline: int) -> None:
    specs, assignment = pipe.recv()
    _tie(lifeline, tight=True)
    try:
        registry.install(specs)
        worker = Worker(unpickle(assignment, "environment factory"), pulse)
        answer = opening(worker)
    except Exception as error:
        pipe.send(portable(error))
        return
    unpacker = Unpacker()
    try:
        while True:
            _tie(lifeline, tight=False)  # an idle worker gets to close its environments
            pipe.send(answer)
            if (order := pipe.recv()) is None:
                break
            _tie(lifeline, tight=True)
            answer = _obey(pipe, worker, unpacker, *order)
    finally:
        try:
            worker.close()
        except RollickError as error:
            pipe.send(error)
        else:
            pipe.send(None)


def _obey(
    pipe: Any,
    worker: Worker,
    unpacker: Unpacker,
    job: Any,
    cursors: Any,
    actor_set: bytes | None,
    storage: bytes | None,
) -> Any:
    try:
        if storage is not None:
            tables = []
            for layout, history, start, shape in pickle.loads(storage):
                records = shared.receive(pipe)[start:][: shape[0] * shape[1] * shape[2]].reshape(shape)
                tables.append(Table(layout, records, history))
            worker.attach(tables)
        if actor_set is not None:
            unpacker.deliver(actor_set, worker)
        handed = [table.records for table in worker.tables]
        for table, positions in zip(worker.tables, cursors, strict=True):
            table.cursors[:] = positions
        report = worker.run(job)
        tables = worker.tables
        moved = [None if t.records is r else cloudpickle.dumps(t) for t, r in zip(tables, handed, strict=True)]
        return report, [table.cursors.tolist() for table in tables], moved
    except Exception as error:
        return portable(error)
