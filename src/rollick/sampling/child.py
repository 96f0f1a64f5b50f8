"""The main function of a worker process."""

import contextlib
import os
import pickle
import sys
import threading
import time
import traceback
from multiprocessing import connection
from typing import Any

import cloudpickle

from rollick.errors import ConfigError, RollickError
from rollick.experience.table import Table
from rollick.sampling import registry, shared
from rollick.sampling.worker import Worker


def main(handle: int, parent: int) -> None:
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    if sys.platform == "win32":
        pipe = connection.PipeConnection(handle)
    else:
        pipe = connection.Connection(handle)
        os.set_inheritable(handle, False)  # or a process that an environment starts would hide our death
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone, and nobody is left to tell
        _serve(pipe)


def _follow(parent: int) -> None:
    """End this process when the parent has ended, even by SIGKILL and while an environment hangs."""
    if sys.platform == "win32":
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    while sys.platform != "win32" and os.getppid() == parent:
        time.sleep(0.25)
    time.sleep(0.5)  # an idle worker closes its environments meanwhile
    os._exit(1)


def _serve(pipe: Any) -> None:
    pulse = shared.receive(pipe).data.cast("q")
    specs, assignment = pipe.recv()
    registry.install(specs)
    try:
        worker = Worker(_unpickle(assignment, "environment factory"), pulse)
    except Exception as error:
        pipe.send(_portable(error))
        return
    try:
        pipe.send_bytes(cloudpickle.dumps((worker.cast, worker.tables)))
        while (order := pipe.recv()) is not None:
            pipe.send(_obey(pipe, worker, *order))
    finally:
        try:
            worker.close()
        except RollickError as error:
            pipe.send(error)


def _obey(pipe: Any, worker: Worker, job: Any, cursors: Any, lineup: bytes | None, storage: bytes | None) -> Any:
    try:
        if storage is not None:
            tables = []
            for layout, history, start, shape in pickle.loads(storage):
                records = shared.receive(pipe)[start:][: shape[0] * shape[1] * shape[2]].reshape(shape)
                tables.append(Table(layout, records, history))
            worker.attach(tables)
        if lineup is not None:
            worker.cast_players(_unpickle(lineup, "actor"))
        handed = [table.records for table in worker.tables]
        for table, positions in zip(worker.tables, cursors, strict=True):
            table.cursors[:] = positions
        report = worker.run(job)
        tables = worker.tables
        moved = [None if t.records is r else cloudpickle.dumps(t) for t, r in zip(tables, handed, strict=True)]
        return report, [table.cursors.tolist() for table in tables], moved
    except Exception as error:
        return _portable(error)


def _unpickle(data: bytes, what: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ConfigError(
            f"A worker process can't load the {what}: {error!r}. Use backend='thread' or 'inline'."
        ) from None


def _portable(error: Exception) -> Exception:
    """The error in a form that the parent can load, with this process's traceback where that helps."""
    if isinstance(error, RollickError):
        return error
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RollickError(f"{type(error).__name__}: {error}")
    error.add_note(trace)
    return error
