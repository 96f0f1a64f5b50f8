"""Hindsight replay: copying the surroundings of drawn rows out of the ring, with other goals.

Each drawn row gets an *excerpt*: a short stream of its own, with all the records that its views and its n-step window
read. The excerpts form a table like any other, so whatever reads them sees the new goal.
"""

from typing import NamedTuple

import numpy as np

from rollick.kernels.attaching import Packed, unpack
from rollick.kernels.jit import kernel, per_row
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import Address, load, move, store
from rollick.kernels.records import CLOSED, EMPTY, FINAL, STATE, neighbour, record
from rollick.kernels.replay import Ring, closed_row, draw, window
from rollick.kernels.views import CONSTANT, NO_ROW, OBSERVED, locate, source
from rollick.spaces.tree import Array

# A new goal is what was achieved by: the drawn row or a later one; the episode's last row; or any of its rows.
FUTURE, FINAL_STATE, EPISODE = range(3)

# The columns of `Excerpts.goal_spans`.
_DESIRED_OFFSET, _ACHIEVED_OFFSET, _SPAN_BYTES = range(3)

# What a draw's key is mixed with. Its rows have the numbers from 0.
_WHICH_ROWS = -1
_WHICH_GOALS = -2


class Excerpts(NamedTuple):
    """The excerpts of some minibatches, and how to make them.

    Attributes:
        records: uint8 `[excerpts, slots, record bytes]`. A slot for which the episode has no row is EMPTY.
        finals: uint8 `[1, excerpts, record bytes]`: each excerpt's final observation, if it has one.
        origins: int64 `[excerpts]`: the drawn row's number in the ring.
        has_new_goal: bool `[excerpts]`.
        weight: float32 `[excerpts]`: the drawn row's importance weight.
        goal_spans: int64 `[leaves, 3]`: for each leaf of a goal, the offsets in a record of the desired and of the
            achieved one, and its bytes.
        history: The slot of the drawn row.
        strategy: FUTURE, FINAL_STATE or EPISODE.
        n_new_goals: How many rows of each minibatch get a new goal.
    """

    records: Array
    finals: Array
    origins: Array
    has_new_goal: Array
    weight: Array
    goal_spans: Array
    history: int
    strategy: int
    n_new_goals: int


@per_row
def _to_cursor(ring: Ring, row: int, direction: int) -> int:
    """The slots from `row` to its stream's cursor, going forwards, or with a `direction` of -1 backwards.

    No shift may go further: beyond the cursor, rows of another run can have just the numbers that would come next.
    """
    capacity = ring.records.shape[1]
    stream, index = divmod(row, capacity)
    distance: int = direction * (ring.cursors[stream] - index) % capacity
    return distance


@kernel
def _extent(ring: Ring, row: int, direction: int) -> int:
    """How many rows of the same episode can be drawn after `row`, or with a `direction` of -1 before it."""
    records = ring.records
    limit = _to_cursor(ring, row, direction)
    found = 0
    missing = 1
    while missing < limit and closed_row(records, row, direction * missing) != NO_ROW:
        found = missing
        missing = min(2 * missing, limit)
    while missing - found > 1:
        middle = (found + missing) // 2
        if closed_row(records, row, direction * middle) != NO_ROW:
            found = middle
        else:
            missing = middle
    return found


@per_row
def _goal_record(ring: Ring, row: int, strategy: int, share: float) -> Address:
    """The record whose achieved goal is the new goal of `row`. `share`, in (0, 1), chooses among the candidates."""
    latest = _extent(ring, row, 1)
    if strategy == FUTURE:
        earliest = 0
    elif strategy == EPISODE:
        earliest = -_extent(ring, row, -1)
    else:
        earliest = latest
    shift = earliest + int(share * (latest - earliest + 1))
    at: Address
    at, _ = source(ring.records, ring.finals, neighbour(ring.records, row, shift), 0, 1, OBSERVED, CONSTANT)
    return at


@per_row
def _copy_excerpt(ring: Ring, row: int, out: Excerpts, excerpt: int) -> None:
    """Copy the records around `row`, as far as they are of its episode."""
    records = ring.records
    _, n_slots, width = out.records.shape
    last_slot = out.history + _to_cursor(ring, row, 1)
    for slot in range(n_slots):
        target = record(out.records, excerpt * n_slots + slot)
        other = locate(records, row, slot - out.history) if slot <= last_slot else NO_ROW
        if other == NO_ROW:
            store(target + STATE, np.uint8, EMPTY)
            continue
        move(target, record(records, other), width)
        final = load(target + FINAL, np.int32)
        if final >= 0:
            move(record(out.finals, excerpt), record(ring.finals, final), width)
            store(target + FINAL, np.int32, excerpt)


@per_row
def _set_goal(out: Excerpts, excerpt: int, achiever: Address) -> None:
    """Make what the record at `achiever` has achieved the desired goal of all of an excerpt."""
    n_slots = out.records.shape[1]
    for leaf in range(len(out.goal_spans)):
        offset = out.goal_spans[leaf, _DESIRED_OFFSET]
        goal_at = achiever + out.goal_spans[leaf, _ACHIEVED_OFFSET]
        nbytes = out.goal_spans[leaf, _SPAN_BYTES]
        move(record(out.finals, excerpt) + offset, goal_at, nbytes)
        for slot in range(n_slots):
            move(record(out.records, excerpt * n_slots + slot) + offset, goal_at, nbytes)


@kernel
def draw_excerpts(packed: Packed, key: int, first: int) -> None:
    """Draw a minibatch as `replay.draw` does, and write its excerpts from the number `first` on.

    The kernel is attached to the `Ring`, its `terms`, a `ReplayDraw` to work in, and the `Excerpts`.
    """
    ring, terms, drawn, out = unpack(packed)
    draw(ring, key, terms, drawn)
    size = len(drawn.rows)
    # With priorities, a row's place in the minibatch goes with its place in the ring. So no place may be special.
    turn = int(uniform(mix(key, _WHICH_ROWS), 0) * size)
    for i in range(size):
        excerpt = first + i
        row = drawn.rows[i]
        out.origins[excerpt] = row
        out.weight[excerpt] = drawn.weight[i]
        out.has_new_goal[excerpt] = (i + turn) % size < out.n_new_goals
        _copy_excerpt(ring, row, out, excerpt)
        if out.has_new_goal[excerpt]:
            share = uniform(mix(key, _WHICH_GOALS), i)
            _set_goal(out, excerpt, _goal_record(ring, row, out.strategy, share))


@kernel
def closed_slots(records: Array, n_excerpts: int, first: int, end: int, out: Array) -> int:
    """List in `out` the rows that have a reward, among the slots from `first` to before `end`. Returns their count."""
    count = 0
    for excerpt in range(n_excerpts):
        for slot in range(first, end):
            row = excerpt * records.shape[1] + slot
            if load(record(records, row) + STATE, np.uint8) >= CLOSED:
                out[count] = row
                count += 1
    return count


@kernel
def windows(records: Array, rows: Array, terms: Array, last: Array, reward: Array, discount: Array) -> None:
    """Write the n-step window of each of `rows`, as a `ReplayDraw` has it, but with float32 for its numbers."""
    for i in range(len(rows)):
        last[i], reward[i], discount[i] = window(records, rows[i], terms)
