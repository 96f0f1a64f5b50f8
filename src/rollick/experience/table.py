"""The storage behind a rollout or a replay buffer: a block of records for each stream."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollick.experience.layout import Column, Layout
from rollick.kernels.records import CLOSED, carry_over
from rollick.spaces.tree import Array


def columns_of(records: Array, layout: Layout, name: str) -> list[Array]:
    """Writable `[streams * capacity, *shape]` views of a column's leaves."""
    n = records.shape[0] * records.shape[1]
    views = []
    for leaf, offset in zip(layout.columns[name].tree.leaves, layout.offsets[name], strict=True):
        block = records.reshape(n, layout.width)[:, offset : offset + leaf.nbytes]
        views.append(block.view(leaf.dtype).reshape(n, *leaf.shape))
    return views


def convert(source: Array, old: Layout, target: Array, new: Layout) -> None:
    """Copy records into a block with as many streams, at least their capacity, and at least their columns."""
    streams, capacity = source.shape[:2]
    if list(old.extras.items()) == list(new.extras.items()):
        target[:, :capacity] = source
        return
    source = np.ascontiguousarray(source)
    for name in old.columns:
        by_path = dict(zip((a.path for a in old.columns[name].tree.leaves), columns_of(source, old, name), strict=True))
        for leaf, array in zip(new.columns[name].tree.leaves, columns_of(target, new, name), strict=True):
            shaped = array.reshape(streams, target.shape[1], *leaf.shape)
            shaped[:, :capacity] = by_path[leaf.path].reshape(streams, capacity, *leaf.shape)


class Table:
    """Each stream holds `history` earlier rows, its own rows, and at its cursor the row that comes next.

    So a row's next observation is that of the row after it. Only an episode's last row differs: it points
    into `finals`. All that a stream needs to go on is in the records from its history to its cursor.
    """

    def __init__(self, layout: Layout, records: Array, history: int, cursors: Array | None = None) -> None:
        self.layout = layout
        self.records, self.capacity = records, int(records.shape[1])
        self.history = history
        self.cursors = np.full(len(records), history, np.int64) if cursors is None else cursors
        self.finals = np.zeros((1, 0, layout.width), np.uint8)
        self.n_finals = 0
        self._views: dict[str, list[Array]] = {}

    @classmethod
    def empty(cls, layout: Layout, streams: int, capacity: int, history: int) -> "Table":
        return cls(layout, np.zeros((streams, capacity, layout.width), np.uint8), history)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_views": {}}

    def leaves(self, name: str) -> list[Array]:
        """A column's leaves, indexed by row number. They stay valid for as long as `records` is the same."""
        views = self._views.get(name)
        if views is None:
            views = self._views[name] = columns_of(self.records, self.layout, name)
        return views

    def __getitem__(self, name: str) -> Array:
        """A column that isn't nested."""
        return (self._views.get(name) or self.leaves(name))[0]

    def waiting_rows(self) -> Array:
        return np.arange(len(self.records)) * self.capacity + self.cursors

    def rows(self, player: int | None = None) -> Array:
        """The numbers of the table's own rows, or of those that one player produced, stream by stream."""
        index = np.arange(self.capacity)
        own = ((index >= self.history) & (index < self.cursors[:, None])).ravel()
        if player is not None:
            own &= (self["_player"] == player) & (self["_state"] == CLOSED)
        return np.flatnonzero(own)

    def room(self) -> int:
        """The rows that every stream can still take."""
        return self.capacity - 1 - max(self.cursors.tolist())

    def keep_final(self, row: int, final: bytes) -> None:
        """Make the record `final` the successor of `row`."""
        if self.n_finals == self.finals.shape[1]:
            spare = np.zeros((1, max(4, self.n_finals), self.layout.width), np.uint8)
            self.finals = np.concatenate([self.finals, spare], axis=1)
        self.finals[0, self.n_finals, : len(final)] = np.frombuffer(final, np.uint8, min(len(final), self.layout.width))
        self["_final"][row] = self.n_finals
        self.n_finals += 1

    def move_to(self, records: Array, layout: Layout) -> None:
        """Take over zeroed storage that has room for all rows so far, and at least the present columns."""
        used = min(int(self.cursors.max()) + 1, self.capacity)
        convert(self.records[:, :used], self.layout, records, layout)
        self.adopt(records, layout)

    def adopt(self, records: Array, layout: Layout) -> None:
        """Take over storage that already holds the rows."""
        if layout is not self.layout:
            finals = np.zeros((*self.finals.shape[:2], layout.width), np.uint8)
            convert(self.finals, self.layout, finals, layout)
            self.finals = finals
        self.records, self.capacity, self.layout, self._views = records, records.shape[1], layout, {}

    def resize(self, capacity: int) -> None:
        self.move_to(np.zeros((len(self.records), capacity, self.layout.width), np.uint8), self.layout)

    def include(self, columns: Mapping[str, Column]) -> None:
        """Make room for `columns`, if there isn't any. Row numbers stay as they are."""
        layout = self.layout.including(columns)
        if layout is not self.layout:
            # All records are copied, since a driver writes ahead of the cursors.
            records = np.zeros((*self.records.shape[:2], layout.width), np.uint8)
            convert(self.records, self.layout, records, layout)
            self.adopt(records, layout)

    def append(self, piece: "Table", first: int = 0) -> None:
        """Add the rows of a table whose streams go on from ours, from number `first`. Streams without rows of their
        own take its history too."""
        self.include(piece.layout.extras)
        records = piece.records
        if list(piece.layout.extras.items()) != list(self.layout.extras.items()):
            records = np.zeros((*records.shape[:2], self.layout.width), np.uint8)
            convert(piece.records, piece.layout, records, self.layout)
        starts, added = self.cursors[first : first + len(records)].copy(), piece.cursors - piece.history
        if (needed := int((starts + added).max()) + 1) > self.capacity:
            self.resize(max(needed, 2 * self.capacity))
        for stream, (start, count) in enumerate(zip(starts.tolist(), added.tolist(), strict=True)):
            back, row = piece.history if start == self.history else 0, (first + stream) * self.capacity + start
            goes_on = self["t"][row] == piece["t"][stream * piece.capacity + piece.history]
            if start > self.history and not goes_on and self["_final"][row - 1] < 0:  # a cut lies between the two
                self.keep_final(row - 1, self.records[first + stream, start].tobytes())
            self.records[first + stream, start - back : start + count + 1] = records[
                stream, piece.history - back : piece.history + count + 1
            ]
        self.cursors[first : first + len(records)] += added
        if piece.n_finals:
            finals = np.zeros((1, piece.n_finals, self.layout.width), np.uint8)
            convert(piece.finals[:, : piece.n_finals], piece.layout, finals, self.layout)
            rows = piece.rows()
            for row in rows[piece["_final"][rows] >= 0].tolist():
                stream, index = divmod(row, piece.capacity)
                here = (first + stream) * self.capacity + starts[stream] + index - piece.history
                self.keep_final(here, finals[0, piece["_final"][row]].tobytes())

    def copy(self) -> "Table":
        twin = Table(
            self.layout, self.records[:, : self.capacity - self.room()].copy(), self.history, self.cursors.copy()
        )
        twin.finals, twin.n_finals = self.finals[:, : self.n_finals].copy(), self.n_finals
        return twin

    def rewind(self) -> None:
        """Forget all rows but the history, to go on in the same storage."""
        carry_over(self.records, self.cursors, self.records, self.history, self.cursors)
        self.n_finals = 0

    def tail(self, history: int | None = None) -> "Table":
        """A new table with no rows of its own that goes on from this one. It may keep a longer history."""
        history = self.history if history is None else history
        kept = Table.empty(self.layout, len(self.records), self.history + 1, self.history)
        carry_over(self.records, self.cursors, kept.records, self.history, kept.cursors)
        if history == self.history:
            return kept
        longer = Table.empty(self.layout, len(self.records), history + 1, history)
        longer.records[:, history - self.history :] = kept.records
        return longer
