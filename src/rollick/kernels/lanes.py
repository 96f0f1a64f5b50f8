"""The interpreter of programs, on one thread or several.

A program's instructions are shared out among *lanes*, each of which is one thread's worth of work, and each lane's are
cut into *segments*. A segment may start when the segments that it waits for are done. Any thread may run any lane's
next segment: each prefers its own lane, and takes another's only when that isn't being served. So results don't depend
on which thread does what, and a thread that gets no core holds nobody up.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rollick.kernels.atomics import atomic_load, atomic_store, compare_and_swap, yield_core
from rollick.kernels.instructions import DONE, REPEATS, WORDS, perform
from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import Address, address_of
from rollick.machine import usable_cores
from rollick.spaces.tree import Array

# `segments` is int64 `[lanes, most segments + 1, WAITS + lanes]`, with a row for each segment. Its columns:
FIRST = 0  # the segment's first instruction
END = 1  # the instruction after its last
WAITS = 2  # from here on, for each lane: how many of that lane's segments of this step must be done first
# A lane's last row is no segment. `segments[lane, SUMMARY, N_SEGMENTS]` is how many it has.
SUMMARY = -1
N_SEGMENTS = 0

# Threads share a `board` of counters, int64 `[lanes + 1, _COUNTERS, _COUNTER_WORDS]`. Each counter is the first of its
# words, so that it has cache lines of its own.
_COUNTERS = 2
_COUNTER_WORDS = 16
# A lane's counters: how many of its segments a thread has claimed, and how many are finished, over all steps.
_CLAIMED, _FINISHED = range(_COUNTERS)
# The counters after the last lane's: 0, or one more than the status that ended the program early; and in which step.
_STOP_STATUS, _STOP_STEP = range(_COUNTERS)

_SPINS_BEFORE_HELPING = 512
_SPINS_BEFORE_YIELDING = 4096


@kernel
def interpret(code: Array, first: int, end: int, n_rows: int, step: int) -> int:
    """Run the instructions `code[first:end]`, up to one that doesn't return DONE. Returns that status, or DONE.

    `code` is the int64 `[instructions, WORDS]` of a linked program. An instruction that repeats runs `n_rows` times.
    """
    for index in range(first, end):
        repeats = n_rows if code[index, REPEATS] else 1
        for row in range(repeats):
            status: int = perform(address_of(code) + 8 * WORDS * index, row, n_rows, step)
            if status != DONE:
                return status
    return DONE


@per_row
def _counter(board: Array, lane: int, counter: int) -> Address:
    """The address of one of the board's counters."""
    address: Address = address_of(board) + 8 * _COUNTER_WORDS * (_COUNTERS * lane + counter)
    return address


@per_row
def _serve(lane: int, board: Array, code: Array, segments: Array, n_steps: int) -> bool:
    """Run a lane's next segment if it is ready and no other thread has claimed it. Returns whether it ran."""
    n_lanes = len(segments)
    finished = atomic_load(_counter(board, lane, _FINISHED))
    step, segment = divmod(finished, segments[lane, SUMMARY, N_SEGMENTS])
    if step >= n_steps:
        return False
    for other in range(n_lanes):
        needed = segments[lane, segment, WAITS + other]
        if needed or segment == 0:  # a lane's first segment waits for the step before to end everywhere
            other_finished = atomic_load(_counter(board, other, _FINISHED))
            if other_finished < step * segments[other, SUMMARY, N_SEGMENTS] + needed:
                return False
    if not compare_and_swap(_counter(board, lane, _CLAIMED), finished, finished + 1):
        return False
    status = interpret(code, segments[lane, segment, FIRST], segments[lane, segment, END], n_rows=1, step=step)
    if status == DONE:
        atomic_store(_counter(board, lane, _FINISHED), finished + 1)
    elif compare_and_swap(_counter(board, n_lanes, _STOP_STATUS), 0, status + 1):
        atomic_store(_counter(board, n_lanes, _STOP_STEP), step)
    return True


@kernel
def work(own: int, board: Array, code: Array, segments: Array, n_steps: int) -> None:
    """Do one thread's part in running a program `n_steps` times. The thread prefers the lane `own`."""
    n_lanes = len(segments)
    spins = 0
    while not atomic_load(_counter(board, n_lanes, _STOP_STATUS)):
        if _serve(own, board, code, segments, n_steps):
            spins = 0
            continue
        spins += 1
        if spins % _SPINS_BEFORE_HELPING:
            continue
        unfinished_lanes = 0
        for lane in range(n_lanes):
            finished = atomic_load(_counter(board, lane, _FINISHED))
            if finished < n_steps * segments[lane, SUMMARY, N_SEGMENTS]:
                unfinished_lanes += 1
            if _serve(lane, board, code, segments, n_steps):
                spins = _SPINS_BEFORE_HELPING - 1  # so that it helps again at once
        if not unfinished_lanes:
            return
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()


@kernel
def work_alone(code: Array, n_steps: int) -> tuple[int, int]:
    """Run a program of one lane `n_steps` times. Returns the status, and the steps that were completed."""
    for step in range(n_steps):
        status = interpret(code, first=0, end=len(code), n_rows=1, step=step)
        if status != DONE:
            return status, step
    return DONE, n_steps


def most_lanes() -> int:
    """How many threads an update may use. People who run several trainings at once limit it with OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if not limit.isdigit():
        return usable_cores()
    return max(1, min(usable_cores(), int(limit)))


class Threads:
    """The threads that help the calling thread to run programs. They start when first needed."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._pool_pid = 0  # the process that has the pool's threads: a forked one has none of them

    def run(self, code: Array, segments: Array, n_steps: int) -> tuple[int, int]:
        """Run a linked program's `code` `n_steps` times. Returns the status, and the steps that were completed."""
        n_lanes = len(segments)
        if n_lanes == 1:
            return work_alone(code, n_steps)
        if self._pool is None or self._pool_pid != os.getpid():
            self._pool = ThreadPoolExecutor(max(1, most_lanes() - 1), thread_name_prefix="rollick-lane")
            self._pool_pid = os.getpid()
        board = np.zeros((n_lanes + 1, _COUNTERS, _COUNTER_WORDS), np.int64)
        futures = [self._pool.submit(work, lane, board, code, segments, n_steps) for lane in range(1, n_lanes)]
        complete = False
        try:
            work(0, board, code, segments, n_steps)
            complete = not board[n_lanes, _STOP_STATUS, 0]
        finally:
            # After the last step a thread finds nothing left on this board, so nobody need wait for it.
            for future in futures:
                if not future.cancel() and not complete:
                    future.result()
        if complete:
            return DONE, n_steps
        return int(board[n_lanes, _STOP_STATUS, 0]) - 1, int(board[n_lanes, _STOP_STEP, 0])
