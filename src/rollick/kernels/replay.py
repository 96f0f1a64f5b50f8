"""The replay ring: appending rows, drawing them, their n-step windows, and the sum tree of their priorities.

Each stream's ring holds the same records as a rollout. The slot at its cursor holds the observation that follows
the newest row. Only CLOSED rows are drawn; the oldest `history` are KEPT, as the past that views of others read.
"""

from typing import Any, NamedTuple

import numpy as np

from rollick.kernels.binding import unpack
from rollick.kernels.jit import kernel, per_row
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import load, move, prefetch, store
from rollick.kernels.records import (
    CLOSED,
    EMPTY,
    FINAL,
    HEADER_BYTES,
    KEPT,
    KEY,
    PLAYER,
    POSITION,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
    WAITING,
    T,
    record,
)  # fmt: skip
from rollick.kernels.views import locate
from rollick.spaces.tree import Array

SIZE, FILLED, N_FREE = range(3)
# `terms` is a float64 array of these.
N_STEPS, GAMMA, REWARD_FACTOR, REWARD_LIMIT, ALPHA, BETA = range(6)
SMALLEST_ERROR = 1e-6
"""Added to every error, so that no row's priority is zero."""
PRIORITY_RANGE = 1e100
"""Priorities stay between this and its inverse whatever the power is, so that sums and weights are finite."""
_PREFETCHED = 768  # bytes of a drawn row and its successor


class Ring(NamedTuple):
    records: Array
    finals: Array
    cursors: Array
    counts: Array  # rows that can be drawn, slots of the fullest ring that were ever used, free finals
    free: Array  # a stack of the free slots of `finals`
    tree: Array  # [2 * leaves] or empty. Node k is the sum of 2k and 2k + 1; node 0 is the largest priority so far
    history: int


class Drawn(NamedTuple):
    """A minibatch. Each array is `[B]`."""

    rows: Array
    last: Array  # the window's last row, whose next state is bootstrapped from
    reward: Array
    discount: Array
    weight: Array


def blank_ring() -> Ring:
    """A ring with no room, that has the types of any other."""
    records, numbers = np.zeros((1, 1, 1), np.uint8), np.zeros(1, np.int64)
    return Ring(records, records, numbers, numbers, numbers, np.zeros(0), 0)


def blank_draw(size: int) -> Drawn:
    """Room for a minibatch of that many rows."""
    return Drawn(np.zeros(size, np.int64), np.zeros(size, np.int64), *(np.zeros(size) for _ in range(3)))


@kernel
def _set_priority(tree: Array, row: int, priority: float) -> None:
    node = len(tree) // 2 + row
    if len(tree):
        tree[node], tree[0] = priority, max(tree[0], priority)
    while len(tree) and node > 1:  # sums are made anew, so no rounding error builds up
        node //= 2
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@per_row
def prioritise_row(ring: Ring, row: int, error: float, alpha: float) -> None:
    """Give a row the priority `(|error| + SMALLEST_ERROR) ** alpha` (Schaul et al., 2016)."""
    if len(ring.tree) and load(record(ring.records, row) + STATE, np.uint8) == CLOSED:
        priority = (abs(error) + SMALLEST_ERROR) ** alpha
        _set_priority(ring.tree, row, min(max(priority, 1 / PRIORITY_RANGE), PRIORITY_RANGE))


@kernel
def prioritise(ring: Ring, rows: Array, errors: Array, alpha: float) -> None:
    """`prioritise_row` for each of `rows`."""
    for i in range(len(rows)):
        prioritise_row(ring, rows[i], errors[i], alpha)


@kernel
def _advance(ring: Ring, stream: int) -> int:
    """Move a cursor on, clear its slot, and return that row."""
    capacity = ring.records.shape[1]
    cursor = ring.cursors[stream] = (ring.cursors[stream] + 1) % capacity
    ring.counts[FILLED] = max(ring.counts[FILLED], cursor + 1)
    oldest = stream * capacity + (cursor + ring.history) % capacity
    if load(record(ring.records, oldest) + STATE, np.uint8) == CLOSED:
        store(record(ring.records, oldest) + STATE, np.uint8, KEPT)
        ring.counts[SIZE] -= 1
        _set_priority(ring.tree, oldest, 0.0)
    row: int = stream * capacity + cursor
    at = record(ring.records, row)
    if load(at + STATE, np.uint8) != EMPTY and load(at + FINAL, np.int32) >= 0:
        ring.free[ring.counts[N_FREE]] = load(at + FINAL, np.int32)
        ring.counts[N_FREE] += 1
    store(at + STATE, np.uint8, EMPTY)
    return row


@kernel
def _put(target: int, source: int, spans: Array, state: int) -> None:
    for i in range(len(spans)):
        move(target + spans[i, 0], source + spans[i, 1], spans[i, 2])
    store(target + STATE, np.uint8, state)
    store(target + FINAL, np.int32, -1)


@kernel
def _is_awaited(slot: int, at: int, obs_bytes: int) -> bool:
    """Whether the record at `at` is the very row that the ring's `slot` waits for."""
    differences = 0
    for offset in (KEY, POSITION, T):
        differences |= load(slot + offset, np.int64) ^ load(at + offset, np.int64)
    for i in range(HEADER_BYTES, HEADER_BYTES + obs_bytes):
        differences |= load(slot + i, np.uint8) ^ load(at + i, np.uint8)
    return bool(load(slot + STATE, np.uint8) == WAITING and differences == 0)


@kernel
def append(
    packed: Any, streams: Array, player: int, records: Array, finals: Array, cursors: Array, history: int
) -> None:
    """Add the closed rows of a table's `streams`: all, or if `player` isn't -1, that one's.

    It is bound to the ring, to `spans` `[n, 3]`, and to the bytes of an observation. A span says what to copy: the
    offset here, the offset there, and the bytes. There must be a free slot for each of `finals`.
    """
    ring, spans, obs_bytes = unpack(packed)
    width = records.shape[2]
    for stream in range(len(streams)):
        row = stream * ring.records.shape[1] + ring.cursors[stream]
        for index in range(history, cursors[streams[stream]]):
            at = record(records, streams[stream] * records.shape[1] + index)
            if load(at + STATE, np.uint8) != CLOSED or (player >= 0 and load(at + PLAYER, np.uint8) != player):
                continue
            if not _is_awaited(record(ring.records, row), at, obs_bytes):
                if load(record(ring.records, row) + STATE, np.uint8) == WAITING:
                    row = _advance(ring, stream)  # a gap: the row before it keeps its next observation
                for back in range(min(ring.history, index, load(at + T, np.int64)), 0, -1):
                    _put(record(ring.records, row), at - back * width, spans, KEPT)
                    row = _advance(ring, stream)
            slot, final = record(ring.records, row), load(at + FINAL, np.int32)
            _put(slot, at, spans, CLOSED)
            ring.counts[SIZE] += 1
            _set_priority(ring.tree, row, ring.tree[0] if len(ring.tree) else 0.0)
            row = _advance(ring, stream)
            if final < 0:
                _put(record(ring.records, row), at + width, spans, WAITING)
            else:
                ring.counts[N_FREE] -= 1
                _put(record(ring.finals, ring.free[ring.counts[N_FREE]]), record(finals, final), spans, WAITING)
                store(slot + FINAL, np.int32, ring.free[ring.counts[N_FREE]])


@per_row
def _window(records: Array, row: int, terms: Array) -> tuple[int, float, float]:
    """The last row of the n-step window from `row`, its discounted reward, and the discount of what follows."""
    total, discount, left = 0.0, 1.0, terms[N_STEPS]
    while True:
        at = record(records, row)
        reward = load(at + REWARD, np.float64) * terms[REWARD_FACTOR]
        total += discount * min(max(reward, -terms[REWARD_LIMIT]), terms[REWARD_LIMIT])
        discount, left = discount * terms[GAMMA], left - 1
        if load(at + TERMINATED, np.uint8):
            return row, total, 0.0
        goes_on = left and load(at + FINAL, np.int32) < 0 and not load(at + TRUNCATED, np.uint8)
        following = locate(records, row, 1) if goes_on else -1
        if following < 0 or load(record(records, following) + STATE, np.uint8) != CLOSED:
            return row, total, discount
        row = following


@per_row
def _candidate(ring: Ring, key: int, attempt: int) -> int:
    streams, capacity, _ = ring.records.shape
    stream, index = divmod(int(uniform(key, attempt) * streams * ring.counts[FILLED]), ring.counts[FILLED])
    return min(stream, streams - 1) * capacity + index  # type: ignore[no-any-return]


@kernel
def draw(ring: Ring, key: int, terms: Array, out: Drawn) -> None:
    """Draw with replacement from a ring that isn't empty: uniformly, or one row from each stratum of priority."""
    records, tree, size = ring.records, ring.tree, len(out.rows)
    heaviest = 0.0
    for i in range(size):
        if len(tree):
            node, mass = 1, (i + uniform(mix(key, i), 0)) / size * tree[1]
            while node < len(tree) // 2:
                node *= 2
                if mass >= tree[node] and tree[node + 1] > 0:  # rounding must not lead to an empty branch
                    mass, node = mass - tree[node], node + 1
            out.rows[i], out.weight[i] = node - len(tree) // 2, tree[node] ** -terms[BETA]
        else:
            out.rows[i], out.weight[i] = _candidate(ring, mix(key, i), 0), 1.0
        heaviest = max(heaviest, out.weight[i])
        # Rows are read only once all have been asked for, so that the waits for memory overlap.
        for line in range(0, min(2 * records.shape[2] + 63, _PREFETCHED), 64):
            prefetch(record(records, out.rows[i]) + line)
    for i in range(size):
        attempt = 0
        while not len(tree) and load(record(records, out.rows[i]) + STATE, np.uint8) != CLOSED:
            attempt += 1
            out.rows[i] = _candidate(ring, mix(key, i), attempt)
        out.last[i], out.reward[i], out.discount[i] = _window(records, out.rows[i], terms)
        out.weight[i] /= heaviest
