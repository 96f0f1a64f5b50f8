"""The main function of a pool's process.

The parent sends the process's share of the cores, and then a `Parcel` for each task, `STOP` for the task that is
running, and None to close. The process sends pickled events.
"""

import contextlib
import gc
import os
import signal
import sys
import threading

from rollick import catalogue, machine
from rollick.experiments.pool.tasks import Parcel
from rollick.sampling.backends.child import die_with_parent, end_after_parent
from rollick.sampling.backends.shared import Pipe

STOP = "stop"


def main(handle: int, parent: int, lifeline: int) -> None:
    """Run tasks until the parent closes the pool or is gone. The arguments are those of a sampler's worker."""
    pipe = Pipe(handle)
    if sys.platform != "win32":
        os.set_inheritable(handle, False)  # or a process that a task starts would hide our death
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a task may print, from outside the terminal's process group
    die_with_parent(lifeline, enabled=True)
    threading.Thread(target=end_after_parent, args=(parent,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the parent is gone, or knows of it
        machine.share_cores(pipe.recv())
        catalogue.lookup("Algorithm")
        gc.freeze()  # so that the collection after each task needn't look through torch's modules
        while (message := pipe.recv()) is not None:
            if message != STOP:  # which has come too late for its task
                _run(message, pipe)


def _run(parcel: Parcel, pipe: Pipe) -> None:
    lock = threading.Lock()  # any thread may warn

    def send(event: bytes) -> None:
        with lock:
            pipe.send_bytes(event)

    # All that can come while a task runs is the request to stop, which is read after it.
    send(parcel.run(send, is_stopped=pipe.poll))
