"""Two threads inside one kernel, with results that don't depend on which thread does what.

A kernel is a sequence of phases with two tasks each, and no task reads what the other of its phase writes.
Every lane runs the whole kernel, takes its own task and then the other if that is still free, and waits for
both. So one lane alone does everything, and a lane that gets no core holds nobody up.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels.jit import kernel
from rollick.kernels.memory import address_of, intrinsic
from rollick.machine import usable_cores
from rollick.spaces.tree import Array

# The board is `[4, 16]` int64, so that each counter has cache lines of its own. Rows 0 and 1 count each
# task's claims.
_FINISHED, _HALTED = 2, 3


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@intrinsic
def _advance(typing: Any, address: Any, expected: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        after = builder.add(args[1], args[1].type(1))
        return builder.extract_value(builder.cmpxchg(_counter(builder, args[0]), args[1], after, "seq_cst"), 1)

    return types.boolean(types.int64, types.int64), generate


@intrinsic
def _increment(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", _counter(builder, args[0]), ir.IntType(64)(1), "seq_cst")

    return types.void(types.int64), generate


@intrinsic
def _read(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_counter(builder, args[0]), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def _give_way(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), name), [])

    return types.void(), generate


@kernel
def claim(board: Array, phase: int, task: int) -> bool:
    """Whether this lane gets to do `task` (0 or 1) of `phase`. If so, it must `finish`."""
    return bool(_advance(address_of(board[task]), phase))


@kernel
def finish(board: Array) -> None:
    _increment(address_of(board[_FINISHED]))


@kernel
def halt(board: Array) -> None:
    """Called in a task: no later phase is to run."""
    _increment(address_of(board[_HALTED]))


@kernel
def proceed(board: Array, phase: int) -> bool:
    """Wait until both tasks of `phase` are finished. False if a task has called `halt`."""
    spins = 0
    while _read(address_of(board[_FINISHED])) < 2 * (phase + 1):
        spins += 1
        if spins > 4000:
            _give_way()
    return bool(_read(address_of(board[_HALTED])) == 0)


class Lanes:
    """Runs such kernels, with a second thread where there is a core for it and the work repays waking it."""

    WORTH_A_THREAD = 8e6
    """Multiply-adds in a call."""

    def __init__(self) -> None:
        self.board = np.zeros((4, 16), np.int64)
        self._helper: ThreadPoolExecutor | None = None
        # People who run one training per core say so with OMP_NUM_THREADS.
        self._paired = usable_cores() > 1 and os.environ.get("OMP_NUM_THREADS") != "1"

    def run(self, function: Callable[..., None], work: float, *args: Any) -> None:
        """Call `function(lane, board, *args)` on one lane or two."""
        if not self._paired or work < self.WORTH_A_THREAD:
            self.board.fill(0)
            function(0, self.board, *args)
            return
        if self._helper is None:
            self._helper = ThreadPoolExecutor(1, "rollick-lane")
        board, complete = np.zeros(self.board.shape, np.int64), False
        second = self._helper.submit(function, 1, board, *args)
        try:
            function(0, board, *args)
            complete = not board[_HALTED, 0]
        finally:
            # After the last phase the other lane finds no task left on this board, so nobody need wait for it.
            if not second.cancel() and not complete:
                second.result()
