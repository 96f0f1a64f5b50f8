"""Kernels' machine code on the disk, which any number of processes may read and write at once.

Numba's own cache numbers its files in an index, so two processes can give one number to different code. Here there is
no index: a file is named after what it holds, appears whole or not at all, and begins with a checksum. So the cache
needs no lock, which not every file system has.
"""

import functools
import hashlib
import os
import pickle
import secrets
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numba import types
from numba.core import caching, serialize, sigutils
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

_CHECKSUM_BYTES = hashlib.sha256().digest_size

unwritable_folders: set[Path] = set()
"""The folders in which this process has failed to store a kernel."""


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """What Numba asks for the machine code of one function, before it compiles that.

    Args:
        folder: Where the files are. Its name must change with the source of the function and of all that it calls.
    """

    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self._folder = folder
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def load_overload(self, signature: Sequence[types.Type], context: BaseContext) -> CompileResult | None:
        """The machine code for a signature. With None, Numba compiles it and then calls `save_overload`."""
        arguments, _ = sigutils.normalize_signature(signature)
        pickled = read_checked(self._path(arguments, context))
        if pickled is None:
            return None
        # Numba would now import all that it can compile, and SciPy: half a second that machine code doesn't need.
        rtsys.initialize(context)
        stored_arguments, parts = pickle.loads(pickled)
        if stored_arguments != tuple(arguments):  # two types may have one name
            return None
        return CompileResult._rebuild(context, *parts)  # noqa: SLF001 - Numba has no public way

    def save_overload(self, signature: Sequence[types.Type], compiled: CompileResult) -> None:
        """Store what was just compiled. A full disk is a warning, since this process has its machine code."""
        if compiled.library.has_dynamic_globals:
            _warn_once(f"The kernel {self._name} holds addresses of this process, so every run compiles it again.")
            return
        arguments, _ = sigutils.normalize_signature(signature)
        pickled = serialize.dumps((tuple(arguments), compiled._reduce()))  # noqa: SLF001 - Numba has no public way
        write_checked(self._path(arguments, compiled.target_context), pickled)

    def _path(self, arguments: Sequence[types.Type], context: BaseContext) -> Path:
        """The file for these types of arguments, on this kind of processor."""
        variant = f"{list(map(str, arguments))} {context.codegen().magic_tuple()}"
        return self._folder / f"{self._name}-{hashlib.sha256(variant.encode()).hexdigest()[:16]}.nbc"


def read_checked(path: Path) -> bytes | None:
    """What `write_checked` stored in a file of the cache. None if it isn't there, or is damaged."""
    try:
        stored = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        _warn_once(f"Kernels in {path.parent} can't be read ({error.strerror}), so they are compiled again.")
        return None
    content = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != hashlib.sha256(content).digest():
        _warn_once(f"Some kernels in {path.parent} are damaged. They are compiled and stored again.")
        return None
    return content


def write_checked(path: Path, content: bytes) -> None:
    """Store a file of the cache, after its checksum. A failure is a warning."""
    try:
        _replace(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        report_unwritable(path.parent, error)


def report_unwritable(folder: Path, error: OSError) -> None:
    """Warn that the cache can't be written, unless that has been said."""
    if folder not in unwritable_folders:
        unwritable_folders.add(folder)
        warnings.warn(
            f"Rollick can't store its kernels in {folder} ({error.strerror}), so the next run compiles them again. "
            "Make room there, or set NUMBA_CACHE_DIR to another folder.",
            stacklevel=2,
        )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _replace(path: Path, content: bytes) -> None:
    """Give `path` this content in one step. It isn't synced to the disk, since the checksum shows any loss."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
