"""Memory that a parent shares with its workers.

It has no name in any file system, so it is gone with the last process that maps it, however that ends. On
Linux it doesn't count against `/dev/shm` either, whose 64 MB in Docker would end in a bus error.
"""

import mmap
import os
import secrets
import socket
import sys
import tempfile
from multiprocessing import connection, reduction
from typing import IO, TypeAlias

import numpy as np

from rollick.errors import RollickError
from rollick.spaces.tree import Array

if sys.platform == "win32":
    Pipe: TypeAlias = connection.PipeConnection
else:
    Pipe: TypeAlias = connection.Connection


class SharedBytes:
    """Zeroed memory that this process can share with its workers.

    Attributes:
        array: The memory, as `size` bytes.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._file: IO[bytes] | None = None  # Windows shares by name, and other systems by an open file
        self._name = f"rollick-{secrets.token_hex(16)}"
        try:
            if sys.platform == "win32":
                memory = mmap.mmap(-1, size, self._name)
            else:
                self._file = _nameless_file()
                self._file.truncate(size)
                memory = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            raise RollickError(
                f"{size / 1e6:,.0f} MB of shared memory can't be had: {error}. Collect fewer steps at a time, or "
                "use backend='thread'."
            ) from error
        self.array: Array = np.frombuffer(memory, np.uint8)

    def send(self, pipe: Pipe) -> None:
        """Share the memory with the process that calls `receive` at the other end of the pipe."""
        pipe.send((self.size, self._name))
        if self._file is not None:
            with socket_of(pipe) as twin:
                reduction.sendfds(twin, [self._file.fileno()])

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rollick"), "r+b", buffering=0)
    return tempfile.TemporaryFile()


def socket_of(pipe: Pipe) -> socket.socket:
    """A socket on the same connection as a pipe.

    Under `socket.setdefaulttimeout`, making one stops the pipe from blocking too, so that is undone.
    """
    twin = socket.socket(fileno=os.dup(pipe.fileno()))
    twin.setblocking(True)
    return twin


def receive(pipe: Pipe) -> Array:
    """Map the memory that `SharedBytes.send` shares at the other end of the pipe, and return it as bytes."""
    size, name = pipe.recv()
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, size, name), np.uint8)
    with socket_of(pipe) as twin:
        [handle] = reduction.recvfds(twin, 1)
    with open(handle, "r+b", buffering=0) as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
