"""The interpreter of programs, on one thread or several.

A program's instructions are shared out among lanes, and each lane's are cut into segments. A segment may start when
the segments that it waits for are done. Any thread may run any lane's next segment: each prefers its own lane, and
takes another's only when that isn't being served. So results don't depend on which thread does what, and a thread that
gets no core holds nobody up.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rollick.kernels.instructions import DONE, REPEATS, WORDS, perform
from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import address_of, intrinsic
from rollick.machine import usable_cores
from rollick.spaces.tree import Array

# `segments` is int64 `[lanes, most segments + 1, WAITS + lanes]`. A segment's row holds its first instruction, the one
# after its last, and for each lane how many segments of this step must be done. A lane's last row starts with their
# number.
FIRST, END, WAITS = range(3)
# The board is int64 `[lanes + 1, 2, 16]`, so that each counter has cache lines of its own. A lane's two count the
# segments that were claimed and done, over all steps. The last two hold the status of a stop, and its step.
_CLAIMED, _DONE = range(2)
_SPINS_BEFORE_HELPING, _SPINS_BEFORE_YIELDING = 512, 4096


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@intrinsic
def _replace(typing: Any, address: Any, expected: Any, value: Any) -> Any:
    """Write `value` if the counter holds `expected`, and tell whether it did."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_counter(builder, args[0]), args[1], args[2], "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def _publish(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], _counter(builder, args[0]), "release", 8)

    return types.void(types.int64, types.int64), generate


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
def interpret(code: Array, first: int, end: int, n_rows: int, step: int) -> int:
    """Run a span of instructions, up to one that doesn't return DONE. Returns that status, or DONE."""
    for index in range(first, end):
        for row in range(n_rows if code[index, REPEATS] else 1):
            status: int = perform(address_of(code) + 8 * WORDS * index, row, n_rows, step)
            if status != DONE:
                return status
    return DONE


@per_row
def _place(board: Array, lane: int, counter: int) -> int:
    return address_of(board) + 128 * (2 * lane + counter)  # type: ignore[no-any-return]


@per_row
def _serve(lane: int, board: Array, code: Array, segments: Array, n_steps: int) -> bool:
    """Run the lane's next segment if it is ready and free, and tell whether it was."""
    n_lanes, done = len(segments), _read(_place(board, lane, _DONE))
    step, index = divmod(done, segments[lane, -1, 0])
    if step >= n_steps:
        return False
    for other in range(n_lanes):
        needed = segments[lane, index, WAITS + other]
        # A lane's first segment waits for the step before to end everywhere.
        if (needed or not index) and _read(_place(board, other, _DONE)) < step * segments[other, -1, 0] + needed:
            return False
    if not _replace(_place(board, lane, _CLAIMED), done, done + 1):
        return False
    status = interpret(code, segments[lane, index, FIRST], segments[lane, index, END], 1, step)
    if status == DONE:
        _publish(_place(board, lane, _DONE), done + 1)
    elif _replace(_place(board, n_lanes, 0), 0, status + 1):
        _publish(_place(board, n_lanes, 1), step)
    return True


@kernel
def work(own: int, board: Array, code: Array, segments: Array, n_steps: int) -> None:
    """One thread's part in running a program `n_steps` times."""
    n_lanes, spins = len(segments), 0
    while not _read(_place(board, n_lanes, 0)):
        if _serve(own, board, code, segments, n_steps):
            spins = 0
            continue
        spins += 1
        if spins % _SPINS_BEFORE_HELPING:
            continue
        unfinished = 0
        for lane in range(n_lanes):
            unfinished += _read(_place(board, lane, _DONE)) < n_steps * segments[lane, -1, 0]
            if _serve(lane, board, code, segments, n_steps):
                spins = _SPINS_BEFORE_HELPING - 1
        if not unfinished:
            return
        if spins > _SPINS_BEFORE_YIELDING:
            _give_way()


@kernel
def work_alone(code: Array, n_steps: int) -> tuple[int, int]:
    """Run a program of one lane `n_steps` times. Returns the status, and the steps that were completed."""
    for step in range(n_steps):
        status = interpret(code, 0, len(code), 1, step)
        if status != DONE:
            return status, step
    return DONE, n_steps


def most_lanes() -> int:
    """The threads that an update may use. People who run several trainings at once say so with OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable_cores(), int(limit))) if limit.isdigit() else usable_cores()


class Threads:
    """The threads that help the caller's to run programs. They start when first needed."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._home = 0  # the process that has those threads

    def run(self, code: Array, segments: Array, n_steps: int) -> tuple[int, int]:
        """Run a program `n_steps` times. Returns the status, and the steps that were completed."""
        if len(segments) == 1:
            return work_alone(code, n_steps)
        if self._pool is None or self._home != os.getpid():
            self._pool, self._home = ThreadPoolExecutor(max(1, most_lanes() - 1), "rollick-lane"), os.getpid()
        board = np.zeros((len(segments) + 1, 2, 16), np.int64)
        helpers = [self._pool.submit(work, lane, board, code, segments, n_steps) for lane in range(1, len(segments))]
        complete = False
        try:
            work(0, board, code, segments, n_steps)
            complete = not board[-1, 0, 0]
        finally:
            # After the last step a helper finds nothing left on this board, so nobody need wait for it.
            for helper in helpers:
                if not helper.cancel() and not complete:
                    helper.result()
        return (DONE, n_steps) if complete else (int(board[-1, 0, 0]) - 1, int(board[-1, 1, 0]))
