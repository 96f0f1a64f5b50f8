"""The record that stores one row of a stream, and the steps of its life.

`records` is always a contiguous `[streams, capacity, record bytes]` uint8 array. A row's number counts
through all streams: `stream * capacity + index`. Every record starts with the header below.
"""

import numpy as np

from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import F16, F32, F64, address_of, load, load_number, move, store
from rollick.spaces.tree import Array

HEADER = {
    "reward": ("f8", REWARD := 0),
    "_return": ("f8", RETURN := 8),  # the episode's reward before this row
    "episode": ("i8", EPISODE := 16),
    "t": ("i8", T := 24),
    "_position": ("i8", POSITION := 32),  # rows of this stream before this one
    "_key": ("i8", KEY := 40),  # with the position, decides the policy's noise
    "policy_version": ("i8", VERSION := 48),
    "_final": ("i4", FINAL := 56),  # where an episode's last row finds its next observation, or -1
    "terminated": ("?", TERMINATED := 60),
    "truncated": ("?", TRUNCATED := 61),
    "_state": ("u1", STATE := 62),
    "_player": ("u1", PLAYER := 63),
}
HEADER_BYTES = 64

# A row is WAITING once it has an observation, OPEN with an action, and CLOSED with the next observation.
# A KEPT row is closed, but serves only as the past of others.
EMPTY, WAITING, OPEN, CLOSED, KEPT = range(5)

# A check is a row of (kind, byte offset, type code, count, lowest value, number of values).
FINITE, IN_RANGE, ANY_LEGAL = range(3)
SOUND = -1


@kernel
def record(records: Array, row: int) -> int:
    """The address of a row."""
    address: int = address_of(records) + row * records.shape[2]
    return address


@kernel
def neighbour(records: Array, row: int, shift: int) -> int:
    """The row `shift` places on in the same stream's storage, which may be a ring."""
    capacity: int = records.shape[1]
    index = row % capacity
    return row + shift if 0 <= index + shift < capacity else row - index + (index + shift) % capacity


@per_row
def failed_check(at: int, checks: Array, live: bool) -> int:
    """The first check that the record at `at` fails, or SOUND. Only a `live` state needs a legal action."""
    for index in range(len(checks)):
        kind, first, code, count = checks[index, 0], at + checks[index, 1], checks[index, 2], checks[index, 3]
        hits = 0
        if kind == ANY_LEGAL:
            for i in range(count):
                hits |= load(first + i, np.uint8)
            hits = int(live and hits == 0)
        elif kind == IN_RANGE:
            for i in range(count):
                hits += not 0 <= load_number(first, code, i) - checks[index, 4] < checks[index, 5]
        elif code == F32:
            for i in range(count):
                hits += not abs(load(first + 4 * i, np.float32)) < np.inf
        elif code == F64:
            for i in range(count):
                hits += not abs(load(first + 8 * i, np.float64)) < np.inf
        elif code == F16:
            for i in range(count):
                hits += load(first + 2 * i, np.uint16) & 0x7C00 == 0x7C00
        if hits:
            return index
    return SOUND


@kernel
def first_unsound(records: Array, rows: Array, checks: Array) -> int:
    """The index in `rows` of the first that fails a check, or SOUND."""
    for i in range(len(rows)):
        if failed_check(record(records, rows[i]), checks, True) != SOUND:
            return i
    return SOUND


@kernel
def _wait(at: int, t: int, episode: int, gathered: float) -> None:
    store(at + REWARD, np.float64, 0.0)
    store(at + RETURN, np.float64, gathered)
    store(at + EPISODE, np.int64, episode)
    store(at + T, np.int64, t)
    store(at + FINAL, np.int32, -1)
    store(at + TERMINATED, np.uint8, 0)
    store(at + TRUNCATED, np.uint8, 0)
    store(at + STATE, np.uint8, WAITING)


@per_row
def close_row(records: Array, row: int, checks: Array) -> bool:
    """Close a row whose reward and flags are written, as is the observation of the row after it.

    False if the reward or that observation is unsound.
    """
    at = record(records, row)
    after = at + records.shape[2]
    reward = load(at + REWARD, np.float64)
    store(at + STATE, np.uint8, CLOSED)
    move(after, at, HEADER_BYTES)
    store(after + POSITION, np.int64, load(at + POSITION, np.int64) + 1)
    _wait(after, load(at + T, np.int64) + 1, load(at + EPISODE, np.int64), load(at + RETURN, np.float64) + reward)
    live = not (load(at + TERMINATED, np.uint8) or load(at + TRUNCATED, np.uint8))
    return bool(abs(reward) < np.inf and failed_check(after, checks, live) == SOUND)


@kernel
def close_rows(records: Array, rows: Array, checks: Array) -> int:
    """`close_row` for each, moving `rows` on by one. The index of the first unsound one, or SOUND."""
    unsound = SOUND
    for i in range(len(rows)):
        if not close_row(records, rows[i], checks) and unsound == SOUND:
            unsound = i
        rows[i] += 1
    return unsound


@kernel
def begin_episode(records: Array, row: int, checks: Array) -> bool:
    """Make a row whose observation is written the first of an episode. False if it is unsound."""
    at = record(records, row)
    # An episode that was given up before it had a row leaves its number to the next.
    _wait(at, 0, load(at + EPISODE, np.int64) + (load(at + T, np.int64) > 0), 0.0)
    return failed_check(at, checks, True) == SOUND


@kernel
def carry_over(source: Array, cursors: Array, target: Array, history: int, cursors_there: Array) -> None:
    """Copy each stream's waiting row, and the `history` before it, to the head of `target`."""
    for stream in range(len(cursors)):
        tail = record(source, stream * source.shape[1] + cursors[stream] - history)
        move(record(target, stream * target.shape[1]), tail, (history + 1) * source.shape[2])
        cursors_there[stream] = history
