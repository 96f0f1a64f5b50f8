"""The main function of a worker process, and what passes through the pipe between it and `process.py`.

    The parent sends                                The child answers
    the pulse's memory; then a pair of the          its `first_answer`
      registrations and the pickled assignment
    a job's message; then the memory of any         the job's result
      new windows
    None, to close                                  None

An exception may take the place of any answer. A job's message and result are plain tuples, which pickle quickest:
`_do_job` names their parts.
"""

import contextlib
import math
import os
import pickle
import signal
import sys
import threading
import time
from types import FrameType
from typing import NamedTuple, TypeAlias

import cloudpickle

from rollick.errors import RollickError
from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.sampling.backends import shared
from rollick.sampling.backends.link import build_worker, first_answer, run_job
from rollick.sampling.backends.packing import Unpacker
from rollick.sampling.backends.portable import PortableError
from rollick.sampling.backends.shared import Pipe
from rollick.sampling.pulse import PULSE_HEARTBEAT
from rollick.sampling.worker import Job, Report, Worker

_LINGER_SECONDS = 2.0
_HEARTBEAT_SECONDS = 0.25
_ORPHAN_SECONDS = 0.5  # between the parent's end and our own

Cursors: TypeAlias = list[list[int]]
"""The cursors of each of a worker's tables."""
JobResult: TypeAlias = tuple[Report, Cursors, list[bytes | None]]
"""The report, the new cursors, and each table pickled if it has outgrown its window and moved."""


class SharedWindow(NamedTuple):
    """Where a worker's part of a table lies in the table's shared memory."""

    layout: Layout
    history: int
    start: int  # in bytes
    shape: tuple[int, ...]  # streams, capacity, width


def main(handle: int, parent: int, lifeline: int) -> None:
    """Be a worker until the parent closes it or is gone.

    Args:
        handle: This process's end of the pipe to the parent.
        parent: The parent's process id.
        lifeline: The reading end of a pipe that is never written to, and that closes when the parent ends.
    """
    pipe = Pipe(handle)
    if sys.platform != "win32":
        os.set_inheritable(handle, False)  # or a process that an environment starts would hide our death
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone, and nobody is left to tell
        pulse = shared.receive(pipe).data.cast("q")
        threading.Thread(target=_beat_while_parent_lives, args=(parent, pulse), daemon=True).start()
        signal.signal(signal.SIGTERM, _delay_signal)
        signal.signal(signal.SIGINT, _delay_signal)
        _serve(pipe, pulse, lifeline)


def _delay_signal(number: int, frame: FrameType | None) -> None:
    """Obey a signal a little later.

    Slurm and systemd signal every process of a job. The parent needs us a moment longer, for its checkpoint.
    """
    signal.signal(number, signal.SIG_DFL)
    timer = threading.Timer(_LINGER_SECONDS, signal.raise_signal, [number])
    timer.daemon = True
    timer.start()


def _beat_while_parent_lives(parent: int, pulse: memoryview) -> None:
    """Give signs of life, and end this process when the parent has ended, even by SIGKILL."""
    while _parent_outlives_a_beat(parent):
        pulse[PULSE_HEARTBEAT] += 1
    end_after_parent(parent)


def end_after_parent(parent: int) -> None:
    """Wait until the parent has ended, and then end this process."""
    while _parent_outlives_a_beat(parent):
        pass
    time.sleep(_ORPHAN_SECONDS)  # an idle worker closes its environments meanwhile
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # with whatever its environments started
    os._exit(1)


def _parent_outlives_a_beat(parent: int) -> bool:
    """Wait until the next heartbeat is due. False if the parent is gone."""
    if sys.platform == "win32":
        import _winapi

        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
        outcome = _winapi.WaitForSingleObject(handle, int(1000 * _HEARTBEAT_SECONDS))
        _winapi.CloseHandle(handle)
        return outcome == _winapi.WAIT_TIMEOUT
    time.sleep(_HEARTBEAT_SECONDS)
    return os.getppid() == parent


def die_with_parent(lifeline: int, enabled: bool) -> None:
    """While `enabled`, have Linux kill our process group when the parent's end of the lifeline closes.

    That ends even an environment that hangs without releasing the GIL, which the heartbeat's thread can't.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC if enabled else 0)


def _serve(pipe: Pipe, pulse: memoryview, lifeline: int) -> None:
    """Make the worker, and answer the parent's messages."""
    registrations, assignment = pipe.recv()
    die_with_parent(lifeline, enabled=True)
    answer: bytes | JobResult | PortableError
    try:
        worker = build_worker(registrations, assignment, pulse)
        answer = first_answer(worker)
    except Exception as error:
        pipe.send(PortableError(error))
        return
    unpacker = Unpacker()
    try:
        while True:
            die_with_parent(lifeline, enabled=False)  # an idle worker gets to close its environments
            pipe.send(answer)
            message = pipe.recv()
            if message is None:
                break
            if sys.platform != "win32":
                os.sched_yield()  # waking up may have taken the core from the parent, which has more jobs to send
            die_with_parent(lifeline, enabled=True)
            try:
                answer = _do_job(pipe, worker, unpacker, *message)
            except Exception as error:
                answer = PortableError(error)
    finally:
        try:
            worker.close()
        except RollickError as error:
            pipe.send(PortableError(error))
        else:
            pipe.send(None)


def _do_job(
    pipe: Pipe,
    worker: Worker,
    unpacker: Unpacker,
    job: Job,
    cursors: Cursors,
    actors: bytes | None,
    windows: bytes | None,
) -> JobResult:
    """Do one job. The packed `actors` and the pickled list of `SharedWindow`s are None unless they have changed."""
    if windows is not None:
        worker.attach([_receive_table(pipe, window) for window in pickle.loads(windows)])
    if actors is not None:
        unpacker.deliver(actors, worker)
    records_before = [table.records for table in worker.tables]
    for table, own_cursors in zip(worker.tables, cursors, strict=True):
        table.cursors[:] = own_cursors
    report = run_job(worker, job)
    moved = [
        None if table.records is before else cloudpickle.dumps(table)
        for table, before in zip(worker.tables, records_before, strict=True)
    ]
    return report, [table.cursors.tolist() for table in worker.tables], moved


def _receive_table(pipe: Pipe, window: SharedWindow) -> Table:
    memory = shared.receive(pipe)
    records = memory[window.start : window.start + math.prod(window.shape)].reshape(window.shape)
    return Table(window.layout, records, window.history)
