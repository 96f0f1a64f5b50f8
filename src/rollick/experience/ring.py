"""The storage of a replay buffer: making it, planning what is copied into it, and checking it.

`kernels.replay` describes the ring. A `Table` over the same arrays gives its columns by name.
"""

from typing import NamedTuple

import numpy as np

from rollick.errors import ConfigError
from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.kernels import replay
from rollick.kernels.records import CLOSED, EMPTY, HEADER_BYTES, WAITING
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array


def empty_ring(
    layout: Layout, streams: int, capacity: int, history: int, prioritized: bool
) -> tuple[Table, replay.Ring]:
    """A ring with room for `capacity` rows over all streams, besides their `history`, and the table over it."""
    slots = max(capacity // streams, 1) + history + 1
    table = Table.empty(layout, streams, capacity=slots, history=0)
    tree = np.zeros(0)
    if prioritized:
        n_leaves = 1 << (streams * slots - 1).bit_length()
        tree = np.zeros(2 * n_leaves)
        tree[0] = 1  # the largest priority so far, which new rows get
    ring = replay.Ring(
        records=table.records,
        finals=table.finals,
        cursors=table.cursors,
        counts=np.zeros(3, np.int64),
        free=np.zeros(0, np.int64),
        tree=tree,
        history=history,
    )
    return table, ring


class CopyPlan(NamedTuple):
    """How `kernels.replay.append` copies a rollout's record into a ring.

    Attributes:
        spans: `[n, 3]`: for each run of bytes, its offset in the ring's record, its offset in the rollout's, and
            its length.
        obs_bytes: The bytes after the header that the observation takes in the ring's record.
    """

    spans: Array
    obs_bytes: int


def plan_copy(source: Layout, target: Layout) -> CopyPlan:
    """The plan for copying records into the ring's layout, `target`. The `source` must have all its columns."""
    target.spec.require(source.spec, "The rollout", "A replay buffer holds one kind of row.")
    names = ["obs", "action"]
    if target.spec.masked:
        names.append("mask")
    if target.spec.state is not None:
        names.append(CENTRAL_STATE)
    names.extend(target.extras)

    spans = [[0, 0, HEADER_BYTES]]
    for name in names:
        column = target.columns[name]
        if source.columns.get(name) != column:
            raise ConfigError(
                f"The replay buffer keeps the column {name!r}, which the rollout lacks or has in another type."
            )
        for leaf, here, there in zip(column.tree.leaves, target.offsets[name], source.offsets[name], strict=True):
            spans.append([here, there, leaf.nbytes])

    # The header's span comes first, so this is that of the observation's last leaf.
    offset, _, nbytes = spans[len(target.spec.obs.leaves)]
    return CopyPlan(np.array(spans, np.int64), obs_bytes=offset + nbytes - HEADER_BYTES)


def require_past(ring_table: Table, table: Table, streams: Array) -> None:
    """Refuse `streams` of `table` that begin amid an episode whose earlier rows are in neither table."""
    first = streams * table.capacity + table.history
    awaited = ring_table.waiting_rows()
    joins = ring_table["_state"][awaited] == WAITING
    for name in ("_key", "_position", "t"):
        joins &= ring_table[name][awaited] == table[name][first]
    began_earlier = table["t"][first] > table.history
    has_rows = table["_state"][first] == CLOSED
    if (~joins & began_earlier & has_rows).any():
        raise ConfigError(
            "The rollout begins in the middle of an episode whose earlier steps the buffer's views need. Give the "
            "Sampler the same views, or add every rollout in order."
        )


def require_consistent(table: Table, ring: replay.Ring, filled: int) -> None:
    """Refuse a ring whose numbers don't match its `filled` restored slots. Kernels use them as indices, unchecked."""
    counts_match = ring.counts[replay.FILLED] == filled and _counts_match(table, ring)
    if not (counts_match and _finals_match(table, ring) and _priorities_match(table, ring)):
        raise ValueError("the replay buffer's counts don't match its rows")


def _filled_part(table: Table, ring: replay.Ring, name: str) -> Array:
    """A column as `[streams, slots]`, over the slots that were ever used."""
    return table[name].reshape(len(ring.records), -1)[:, : ring.counts[replay.FILLED]]


def _counts_match(table: Table, ring: replay.Ring) -> bool:
    """Whether the ring's size is the number of its closed rows, and its cursors lie within what is filled."""
    filled = ring.counts[replay.FILLED]
    n_closed = (_filled_part(table, ring, "_state") == CLOSED).sum()
    cursors_fit = ((ring.cursors >= 0) & (ring.cursors < max(filled, 1))).all()
    return bool(ring.counts[replay.SIZE] == n_closed and cursors_fit)


def _finals_match(table: Table, ring: replay.Ring) -> bool:
    """Whether every slot of `finals` is either free or one row's."""
    n_free = ring.counts[replay.N_FREE]
    n_finals = ring.finals.shape[1]
    state = _filled_part(table, ring, "_state")
    final = _filled_part(table, ring, "_final")
    taken = final[(state != EMPTY) & (final >= 0)]
    slots = np.concatenate([taken, ring.free[:n_free]])
    if n_free < 0 or ring.free.shape != (n_finals,):
        return False
    return np.array_equal(np.sort(slots), np.arange(n_finals))


def _priorities_match(table: Table, ring: replay.Ring) -> bool:
    """Whether the sum tree adds up, and gives its weight to closed rows only."""
    tree = ring.tree
    if not len(tree):
        return True
    leaves = tree[len(tree) // 2 :]
    only_closed = (table["_state"][np.flatnonzero(leaves)] == CLOSED).all()
    adds_up = np.array_equal(tree[1 : len(leaves)], tree[2::2] + tree[3::2])
    can_be_drawn_from = ring.counts[replay.SIZE] == 0 or tree[1] > 0
    return bool(only_closed and adds_up and (tree >= 0).all() and can_be_drawn_from)
