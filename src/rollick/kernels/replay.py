"""The replay ring: appending rows, drawing them, their n-step windows, and the sum tree of their priorities.

Each stream's ring holds the same records as a rollout. The slot at its cursor holds the observation that follows
the newest row. Only CLOSED rows are drawn; the oldest `history` are KEPT, as the past that views of others read.
"""

import math
from typing import NamedTuple

import numpy as np

from rollick.kernels.attaching import Packed, unpack
from rollick.kernels.jit import kernel, per_row
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import CACHE_LINE, Address, load, move, prefetch, store
from rollick.kernels.records import (
    CLOSED,
    EMPTY,
    FINAL,
    HEADER_BYTES,
    KEPT,
    KEY,
    NO_FINAL,
    PLAYER,
    POSITION,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
    WAITING,
    T,
    record,
)
from rollick.kernels.views import NO_ROW, locate
from rollick.spaces.tree import Array

# The slots of `Ring.counts`.
SIZE = 0  # the rows that can be drawn
FILLED = 1  # the slots that were ever used, in the fullest stream's ring
N_FREE = 2  # the free slots of `finals`

# The slots of `terms`, the float64 array that says how to draw.
N_STEPS = 0  # the most rows in a window
GAMMA = 1
REWARD_FACTOR = 2  # each reward is multiplied by this,
REWARD_LIMIT = 3  # and then clipped to plus or minus this
ALPHA = 4  # the power that makes a priority of an error
BETA = 5  # the power of the importance weights

# The columns of `spans`, int64 `[n, 3]`. A span says which bytes of a table's record go where in the ring's.
_RING_OFFSET, _TABLE_OFFSET, _SPAN_BYTES = range(3)

# Two nodes of `Ring.tree`.
_LARGEST = 0  # the largest priority so far, which a new row gets
_ROOT = 1  # the sum of all priorities

SMALLEST_ERROR = 1e-6
"""Added to every error, so that no row's priority is zero."""
PRIORITY_RANGE = 1e100
"""Priorities stay between this and its inverse whatever the power is, so that sums and weights are finite."""
_MOST_PREFETCHED = 768  # bytes of a drawn row and its successor


class Ring(NamedTuple):
    """The arrays of a replay buffer, as its kernels take them.

    Attributes:
        records: uint8 `[streams, capacity, record bytes]`: a ring of rows for each stream.
        finals: uint8 `[1, slots, record bytes]`: the observations after episodes' last rows.
        cursors: int64 `[streams]`: the index of the slot that each stream writes next.
        counts: int64 `[3]`: SIZE, FILLED and N_FREE.
        free: int64: a stack of the free slots of `finals`. Its height is `counts[N_FREE]`.
        tree: float64 `[2 * leaves]`, or empty without priorities. Node `leaves + row` is a row's priority, node k is
            the sum of nodes 2k and 2k + 1, and node 0 is the largest priority so far.
        history: How many earlier rows a view may read.
    """

    records: Array
    finals: Array
    cursors: Array
    counts: Array
    free: Array
    tree: Array
    history: int


class Chunks(NamedTuple):
    """The S states that a memory runs over for a minibatch of B rows. `kernels.chunks` describes them.

    Attributes:
        steps: int64 `[S]`: the row that each state is read from.
        is_after: float64 `[S]`: 1 for the state that follows that row, and 0 for the row's own.
        opens: float64 `[S]`: 1 where the memory starts from the stored state, and else 0.
        place: float64 `[B]`: the index of each row's state.
        next_place: float64 `[B]`: that of the state after its n-step window.
        length: The rows of a chunk. With 0, rows are drawn one by one, and the arrays are empty.
        burn_in: The most states before a chunk's first row.
    """

    steps: Array
    is_after: Array
    opens: Array
    place: Array
    next_place: Array
    length: int
    burn_in: int


class ReplayDraw(NamedTuple):
    """A minibatch from replay: an n-step window for each of B rows.

    Attributes:
        rows: int64 `[B]`: each window's first row.
        last: int64 `[B]`: its last row, whose next state is bootstrapped from.
        reward: float64 `[B]`: the discounted sum of its rewards.
        discount: float64 `[B]`: the factor of the bootstrapped value, which is 0 after a termination.
        weight: float64 `[B]`: the importance weight. The largest in the minibatch is 1.
        chunks: For a policy with memory, the states that lead to the rows.
    """

    rows: Array
    last: Array
    reward: Array
    discount: Array
    weight: Array
    chunks: Chunks


def blank_ring() -> Ring:
    """A ring with no room, which serves as an example of the types of any other."""
    records = np.zeros((1, 1, 1), np.uint8)
    integers = np.zeros(1, np.int64)
    return Ring(records, finals=records, cursors=integers, counts=integers, free=integers, tree=np.zeros(0), history=0)


def blank_draw(size: int, chunk_length: int = 0, burn_in: int = 0, n_steps: int = 1) -> ReplayDraw:
    """New arrays for a minibatch of `size` rows. With a `chunk_length`, they are for chunks of so many rows."""
    n_places = 0
    n_states = 0
    if chunk_length:
        n_places = size
        n_states = size + math.ceil(size / chunk_length) * (burn_in + n_steps)
    chunks = Chunks(
        steps=np.zeros(n_states, np.int64),
        is_after=np.zeros(n_states),
        opens=np.zeros(n_states),
        place=np.zeros(n_places),
        next_place=np.zeros(n_places),
        length=chunk_length,
        burn_in=burn_in,
    )
    return ReplayDraw(
        rows=np.zeros(size, np.int64),
        last=np.zeros(size, np.int64),
        reward=np.zeros(size),
        discount=np.zeros(size),
        weight=np.zeros(size),
        chunks=chunks,
    )


@kernel
def _set_priority(tree: Array, row: int, priority: float) -> None:
    """Set a row's leaf of the tree, and the sums above it. An empty tree stays as it is."""
    if not len(tree):
        return
    node = len(tree) // 2 + row
    largest = max(tree[_LARGEST], priority)
    tree[node] = priority
    tree[_LARGEST] = largest
    while node > _ROOT:  # sums are made anew, so no rounding error builds up
        node //= 2
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@per_row
def prioritise_row(ring: Ring, row: int, error: float, alpha: float) -> None:
    """Give a row the priority `(|error| + SMALLEST_ERROR) ** alpha` (Schaul et al., 2016), if it can be drawn."""
    if len(ring.tree) and load(record(ring.records, row) + STATE, np.uint8) == CLOSED:
        priority = (abs(error) + SMALLEST_ERROR) ** alpha
        _set_priority(ring.tree, row, min(max(priority, 1 / PRIORITY_RANGE), PRIORITY_RANGE))


@kernel
def prioritise(ring: Ring, rows: Array, errors: Array, alpha: float) -> None:
    """Set the priorities of `rows` `[B]` from their float64 `errors` `[B]`, each as `prioritise_row` does."""
    for i in range(len(rows)):
        prioritise_row(ring, rows[i], errors[i], alpha)


@kernel
def _advance(ring: Ring, stream: int) -> int:
    """Move a stream's cursor on, empty the slot that it reaches, and return that row's number."""
    capacity = ring.records.shape[1]
    cursor = (ring.cursors[stream] + 1) % capacity
    ring.cursors[stream] = cursor
    ring.counts[FILLED] = max(ring.counts[FILLED], cursor + 1)

    # The row whose past is about to be overwritten can't be drawn any more.
    oldest = stream * capacity + (cursor + ring.history) % capacity
    if load(record(ring.records, oldest) + STATE, np.uint8) == CLOSED:
        store(record(ring.records, oldest) + STATE, np.uint8, KEPT)
        ring.counts[SIZE] -= 1
        _set_priority(ring.tree, oldest, 0.0)

    row: int = stream * capacity + cursor
    at = record(ring.records, row)
    if load(at + STATE, np.uint8) != EMPTY and load(at + FINAL, np.int32) >= 0:  # its final observation goes with it
        ring.free[ring.counts[N_FREE]] = load(at + FINAL, np.int32)
        ring.counts[N_FREE] += 1
    store(at + STATE, np.uint8, EMPTY)
    return row


@kernel
def _copy_record(target: Address, source: Address, spans: Array, state: int) -> None:
    """Copy a table's record into one of the ring's, which gets that state and no final observation."""
    for i in range(len(spans)):
        move(target + spans[i, _RING_OFFSET], source + spans[i, _TABLE_OFFSET], spans[i, _SPAN_BYTES])
    store(target + STATE, np.uint8, state)
    store(target + FINAL, np.int32, NO_FINAL)


@kernel
def _is_awaited(slot: Address, at: Address, obs_bytes: int) -> bool:
    """Whether the record at `at` is the very row that the ring's record at `slot` waits for."""
    differences = 0
    for offset in (KEY, POSITION, T):
        differences |= load(slot + offset, np.int64) ^ load(at + offset, np.int64)
    for i in range(HEADER_BYTES, HEADER_BYTES + obs_bytes):
        differences |= load(slot + i, np.uint8) ^ load(at + i, np.uint8)
    return bool(load(slot + STATE, np.uint8) == WAITING and differences == 0)


@kernel
def append(
    packed: Packed, streams: Array, player: int, records: Array, finals: Array, cursors: Array, history: int
) -> None:
    """Add a table's closed rows to the ring, which must have a free slot for each of the table's final observations.

    Args:
        packed: The kernel is attached to the `Ring`, the `spans`, and the bytes of an observation.
        streams: int64: for each of the ring's streams, the table's stream that it takes rows from.
        player: Whose rows to take, or -1 for everybody's.
        records: The table's records.
        finals: The records of the table's final observations.
        cursors: int64: for each of the table's streams, the index after its last row to take.
        history: The index of each stream's first row to take. Those before it are only its past.
    """
    ring, spans, obs_bytes = unpack(packed)
    record_bytes = records.shape[2]
    for stream in range(len(streams)):
        row = stream * ring.records.shape[1] + ring.cursors[stream]
        for index in range(history, cursors[streams[stream]]):
            at = record(records, streams[stream] * records.shape[1] + index)
            if load(at + STATE, np.uint8) != CLOSED:
                continue
            if player >= 0 and load(at + PLAYER, np.uint8) != player:
                continue

            # A row that doesn't continue the ring's newest brings its own past along.
            if not _is_awaited(record(ring.records, row), at, obs_bytes):
                if load(record(ring.records, row) + STATE, np.uint8) == WAITING:
                    row = _advance(ring, stream)  # a gap: the row before it keeps its next observation
                n_past = min(ring.history, index, load(at + T, np.int64))
                for back in range(n_past, 0, -1):
                    _copy_record(record(ring.records, row), at - back * record_bytes, spans, KEPT)
                    row = _advance(ring, stream)

            slot = record(ring.records, row)
            final = load(at + FINAL, np.int32)
            _copy_record(slot, at, spans, CLOSED)
            ring.counts[SIZE] += 1
            priority = ring.tree[_LARGEST] if len(ring.tree) else 0.0
            _set_priority(ring.tree, row, priority)
            row = _advance(ring, stream)

            # Its next observation waits in the next slot, or after an episode's end goes among the finals.
            if final < 0:
                _copy_record(record(ring.records, row), at + record_bytes, spans, WAITING)
            else:
                ring.counts[N_FREE] -= 1
                ring_final = ring.free[ring.counts[N_FREE]]
                _copy_record(record(ring.finals, ring_final), record(finals, final), spans, WAITING)
                store(slot + FINAL, np.int32, ring_final)


@per_row
def closed_row(records: Array, row: int, shift: int) -> int:
    """The row `shift` steps on from `row` in the same episode, if it can be drawn, and else NO_ROW."""
    other = locate(records, row, shift)
    if other == NO_ROW or load(record(records, other) + STATE, np.uint8) != CLOSED:
        return NO_ROW
    return other


@per_row
def continuation(records: Array, row: int) -> int:
    """The row whose state is the one that follows `row`, if it can be drawn, and else NO_ROW."""
    at = record(records, row)
    if load(at + FINAL, np.int32) >= 0 or load(at + TERMINATED, np.uint8) or load(at + TRUNCATED, np.uint8):
        return NO_ROW
    return closed_row(records, row, 1)


@per_row
def window(records: Array, row: int, terms: Array) -> tuple[int, float, float]:
    """The last row of the n-step window from `row`, its discounted reward, and the discount of what follows."""
    total = 0.0
    discount = 1.0
    steps_left = terms[N_STEPS]
    while True:
        at = record(records, row)
        reward = load(at + REWARD, np.float64) * terms[REWARD_FACTOR]
        total += discount * min(max(reward, -terms[REWARD_LIMIT]), terms[REWARD_LIMIT])
        discount *= terms[GAMMA]
        steps_left -= 1
        if load(at + TERMINATED, np.uint8):
            return row, total, 0.0
        following = continuation(records, row) if steps_left != 0 else NO_ROW
        if following == NO_ROW:
            return row, total, discount
        row = following


@per_row
def _uniform_row(ring: Ring, key: int, attempt: int) -> int:
    """A row that is drawn uniformly from the slots that were ever used. It may not be CLOSED."""
    n_streams, capacity, _ = ring.records.shape
    slot = int(uniform(key, attempt) * n_streams * ring.counts[FILLED])
    stream, index = divmod(slot, ring.counts[FILLED])
    row: int = min(stream, n_streams - 1) * capacity + index
    return row


@kernel
def draw(ring: Ring, key: int, terms: Array, out: ReplayDraw) -> None:
    """Fill `out` with rows that are drawn with replacement from a ring that isn't empty, and with their windows.

    A ring without priorities is drawn from uniformly. One with priorities gives one row from each of B equal strata of
    their sum.
    """
    records = ring.records
    tree = ring.tree
    size = len(out.rows)
    largest_weight = 0.0
    for i in range(size):
        if len(tree):
            n_leaves = len(tree) // 2
            node = _ROOT
            mass = (i + uniform(mix(key, i), 0)) / size * tree[_ROOT]
            while node < n_leaves:
                node *= 2
                if mass >= tree[node] and tree[node + 1] > 0:  # rounding must not lead to an empty branch
                    mass -= tree[node]
                    node += 1
            weight = tree[node] ** -terms[BETA]
            out.rows[i] = node - n_leaves
            out.weight[i] = weight
        else:
            out.rows[i] = _uniform_row(ring, mix(key, i), attempt=0)
            out.weight[i] = 1.0
        largest_weight = max(largest_weight, out.weight[i])
        # Rows are read only once all have been asked for, so that the waits for memory overlap.
        prefetched = min(2 * records.shape[2] + (CACHE_LINE - 1), _MOST_PREFETCHED)
        for offset in range(0, prefetched, CACHE_LINE):
            prefetch(record(records, out.rows[i]) + offset)
    for i in range(size):
        attempt = 0
        while not len(tree) and load(record(records, out.rows[i]) + STATE, np.uint8) != CLOSED:
            attempt += 1
            out.rows[i] = _uniform_row(ring, mix(key, i), attempt)
        out.last[i], out.reward[i], out.discount[i] = window(records, out.rows[i], terms)
        out.weight[i] /= largest_weight
