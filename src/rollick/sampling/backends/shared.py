"""Memory that a parent shares with its workers.

It has no name in any file system, so it is gone with the last process that maps it, however that ends. On
Linux it doesn't count against `/dev/shm` either, whose 64 MB in Docker would end in a bus error.
"""

import mmap
import os
import secrets
import sys
import tempfile
from multiprocessing import reduction
from typing import Any

import numpy as np

from rollick.errors import RollickError
from rollick.spaces.tree import Array


class Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self._file: Any = None
        self._name = f"rollick-{secrets.token_hex(16)}"
        try:
            if sys.platform == "win32":
                memory = mmap.mmap(-1, size, self._name)
            else:
                if hasattr(os, "memfd_create"):
                    self._file = open(os.memfd_create("rollick"), "r+b", buffering=0)  # noqa: SIM115
                else:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                self._file.truncate(size)
                memory = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            raise RollickError(
                f"{size / 1e6:,.0f} MB of shared memory can't be had: {error}. Collect fewer steps at a time, or "
                "use backend='thread'."
            ) from error
        self.bytes: Array = np.frombuffer(memory, np.uint8)

    def send(self, connection: Any, pid: int) -> None:
        connection.send((self.size, self._name))
        if self._file is not None:
            reduction.send_handle(connection, self._file.fileno(), pid)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def receive(connection: Any) -> Array:
    """The bytes of a block that the other end sends."""
    size, name = connection.recv()
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, size, name), np.uint8)
    with open(reduction.recv_handle(connection), "r+b", buffering=0) as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
