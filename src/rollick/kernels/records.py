"""The record that stores one row of a stream, and the changes of its state.

`records` is always a contiguous `[streams, capacity, record bytes]` uint8 array. A row's number counts through all
streams: `stream * capacity + index`. Every record starts with the header below, and `experience.layout` places the
other columns after it.
"""

import numpy as np

from rollick.kernels.jit import kernel, per_row
from rollick.kernels.pointers import F16, F32, F64, Address, address_of, load, load_number, move, store
from rollick.spaces.tree import Array

# The byte offsets of the header's fields.
REWARD = 0
RETURN = 8  # the episode's reward before this row
EPISODE = 16  # the episode's number
T = 24  # rows of this episode before this one
POSITION = 32  # rows of this stream before this one
KEY = 40  # with the position, decides the policy's noise
VERSION = 48  # of the policy that acted
FINAL = 56  # for an episode's last row, the row of `finals` that holds its next observation; else NO_FINAL
TERMINATED = 60
TRUNCATED = 61
STATE = 62  # one of the states below
PLAYER = 63
HEADER_BYTES = 64

HEADER = {
    "reward": ("f8", REWARD),
    "_return": ("f8", RETURN),
    "episode": ("i8", EPISODE),
    "t": ("i8", T),
    "_position": ("i8", POSITION),
    "_key": ("i8", KEY),
    "policy_version": ("i8", VERSION),
    "_final": ("i4", FINAL),
    "terminated": ("?", TERMINATED),
    "truncated": ("?", TRUNCATED),
    "_state": ("u1", STATE),
    "_player": ("u1", PLAYER),
}
"""The type and the byte offset of each column in the header."""

NO_FINAL = -1

# The states of a row, in the order that it goes through them.
EMPTY = 0
WAITING = 1  # it has an observation
OPEN = 2  # it has an action too
CLOSED = 3  # it has a reward and a next observation too
KEPT = 4  # it is closed, but serves only as the past of other rows

# The columns of `checks`, which is int64 `[checks, CHECK_SIZE]`. Each check looks at consecutive elements of a record.
CHECK_KIND = 0
CHECK_OFFSET = 1  # of the first element, in bytes
CHECK_TYPE = 2  # the elements' type code
CHECK_COUNT = 3  # how many elements
CHECK_LOWEST = 4  # for IN_RANGE: the lowest value that is allowed
CHECK_N_VALUES = 5  # for IN_RANGE: how many values are allowed
CHECK_SIZE = 6

# The kinds of check: every element is finite; every element is in range; a mask has a legal option.
FINITE, IN_RANGE, ANY_LEGAL = range(3)

SOUND = -1
"""In place of the index of what failed a check: nothing did."""

_F16_EXPONENT = 0x7C00  # all these bits are set in a float16 that isn't finite


@kernel
def record(records: Array, row: int) -> Address:
    """The address of a row's record."""
    address: Address = address_of(records) + row * records.shape[2]
    return address


@kernel
def neighbour(records: Array, row: int, shift: int) -> int:
    """The number of the row `shift` places on from `row` in the same stream's storage, which wraps round as a ring."""
    capacity: int = records.shape[1]
    index = row % capacity
    if 0 <= index + shift < capacity:
        return row + shift
    return row - index + (index + shift) % capacity


@per_row
def failed_check(at: Address, checks: Array, live: bool) -> int:
    """The index of the first of the `checks` that the record at `at` fails, or SOUND.

    Only a `live` state, whose episode goes on, needs a legal action.
    """
    for index in range(len(checks)):
        kind = checks[index, CHECK_KIND]
        first = at + checks[index, CHECK_OFFSET]
        type_code = checks[index, CHECK_TYPE]
        count = checks[index, CHECK_COUNT]
        faults = 0  # they are counted, since a loop that can end early doesn't vectorise
        if kind == ANY_LEGAL:
            any_legal = 0
            for i in range(count):
                any_legal |= load(first + i, np.uint8)
            faults = int(live and any_legal == 0)
        elif kind == IN_RANGE:
            for i in range(count):
                option = load_number(first, type_code, i) - checks[index, CHECK_LOWEST]
                faults += int(not 0 <= option < checks[index, CHECK_N_VALUES])
        elif type_code == F32:
            for i in range(count):
                faults += int(not abs(load(first + 4 * i, np.float32)) < np.inf)
        elif type_code == F64:
            for i in range(count):
                faults += int(not abs(load(first + 8 * i, np.float64)) < np.inf)
        elif type_code == F16:
            for i in range(count):
                faults += int((load(first + 2 * i, np.uint16) & _F16_EXPONENT) == _F16_EXPONENT)
        if faults:
            return index
    return SOUND


@kernel
def first_unsound(records: Array, rows: Array, checks: Array) -> int:
    """The index in `rows` of the first row that fails one of the `checks`, or SOUND."""
    for i in range(len(rows)):
        if failed_check(record(records, rows[i]), checks, live=True) != SOUND:
            return i
    return SOUND


@kernel
def _make_waiting(at: Address, t: int, episode: int, episode_return: float) -> None:
    """Write the header of a row that waits for its action."""
    store(at + REWARD, np.float64, 0.0)
    store(at + RETURN, np.float64, episode_return)
    store(at + EPISODE, np.int64, episode)
    store(at + T, np.int64, t)
    store(at + FINAL, np.int32, NO_FINAL)
    store(at + TERMINATED, np.uint8, 0)
    store(at + TRUNCATED, np.uint8, 0)
    store(at + STATE, np.uint8, WAITING)


@per_row
def close_row(records: Array, row: int, checks: Array) -> bool:
    """Close a row, and make the row after it wait. Returns False if the reward or the next observation is unsound.

    The row's reward and flags must be written, as must the observation of the row after it.
    """
    at = record(records, row)
    next_at = at + records.shape[2]
    reward = load(at + REWARD, np.float64)
    store(at + STATE, np.uint8, CLOSED)
    # Field by field, since a load of the whole header would have to wait for the narrow stores just made to it.
    store(next_at + KEY, np.int64, load(at + KEY, np.int64))
    store(next_at + VERSION, np.int64, load(at + VERSION, np.int64))
    store(next_at + PLAYER, np.uint8, load(at + PLAYER, np.uint8))
    store(next_at + POSITION, np.int64, load(at + POSITION, np.int64) + 1)
    _make_waiting(
        next_at,
        t=load(at + T, np.int64) + 1,
        episode=load(at + EPISODE, np.int64),
        episode_return=load(at + RETURN, np.float64) + reward,
    )
    live = not (load(at + TERMINATED, np.uint8) or load(at + TRUNCATED, np.uint8))
    return bool(abs(reward) < np.inf and failed_check(next_at, checks, live) == SOUND)


@kernel
def close_rows(records: Array, rows: Array, checks: Array) -> int:
    """Call `close_row` on each of `rows`, and add one to each. Returns the index of the first unsound one, or SOUND."""
    unsound = SOUND
    for i in range(len(rows)):
        if not close_row(records, rows[i], checks) and unsound == SOUND:
            unsound = i
        rows[i] += 1
    return unsound


@kernel
def begin_episode(records: Array, row: int, checks: Array) -> bool:
    """Make a row whose observation is written the first of an episode. Returns False if it fails a check."""
    at = record(records, row)
    episode = load(at + EPISODE, np.int64)
    if load(at + T, np.int64) > 0:  # an episode that was given up before it had a row leaves its number to the next
        episode += 1
    _make_waiting(at, t=0, episode=episode, episode_return=0.0)
    return failed_check(at, checks, live=True) == SOUND


@kernel
def carry_over(source: Array, cursors: Array, target: Array, history: int, cursors_there: Array) -> None:
    """Copy each stream's waiting row, and the `history` rows before it, to the start of that stream in `target`.

    `source` and `target` are records of the same width. `cursors` `[streams]` holds the indices of the waiting rows in
    `source`, and `cursors_there` gets those in `target`.
    """
    for stream in range(len(cursors)):
        source_at = record(source, stream * source.shape[1] + cursors[stream] - history)
        target_at = record(target, stream * target.shape[1])
        move(target_at, source_at, (history + 1) * source.shape[2])
        cursors_there[stream] = history
