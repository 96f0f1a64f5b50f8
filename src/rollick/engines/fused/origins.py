"""Telling the user's code from the libraries'."""

import bisect
import functools
import inspect
import os
import sys
import sysconfig
from types import FrameType

import numpy
import torch

from rollick import catalogue

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, numpy, catalogue))
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LIBRARY_MODULES = frozenset({"torch", "numpy", "rollick", "gymnasium", "optree", "numba", *sys.stdlib_module_names})


@functools.cache
def is_users_file(path: str) -> bool:
    """Whether a source file belongs to none of Python, torch, NumPy and Rollick."""
    is_standard = path.startswith("<frozen") or (path.startswith(_STANDARD) and "-packages" not in path)
    return not (is_standard or path.startswith(_LIBRARIES))


def is_users_module(name: str | None) -> bool:
    """Whether the module of that name is the user's, or of a package that only the user brought."""
    return name == "__main__" or (name or "").partition(".")[0] not in _LIBRARY_MODULES


def users_line(outermost: FrameType | None) -> str | None:
    """The innermost line of the user's that is running within the call at `outermost`, as "file:number"."""
    frame = inspect.currentframe()
    while frame is not None and frame is not outermost:
        if is_users_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class LineKeeper:
    """Knows which line of the user's is running, also while autograd works out that line's gradient.

    Attributes:
        outermost: The frame of the call that is traced. Lines outside it don't count.
    """

    def __init__(self) -> None:
        self.outermost: FrameType | None = None
        self._nodes: list[int] = []  # the number of the first autograd node that each call may have made
        self._lines: list[str | None] = []

    def note(self) -> None:
        """Remember the user's present line as the source of the autograd nodes that torch makes next."""
        self._nodes.append(torch._C._autograd._get_sequence_nr())  # noqa: SLF001 (torch has no public form)
        self._lines.append(users_line(self.outermost))

    def place(self) -> str:
        """Where the trace is, as words to end a sentence with, such as ", at file:number". They may be none."""
        node = torch._C._current_autograd_node()  # noqa: SLF001 (torch has no public form)
        if node is None:
            line = users_line(self.outermost)
            return f", at {line}" if line else ""
        number = node._sequence_nr()  # noqa: SLF001 (torch has no public form)
        line = self._lines[bisect.bisect(self._nodes, number) - 1]
        return f", in the gradient of {line or node.name()}"
