"""The storage behind a rollout or a replay buffer: a block of records for each stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollick.experience.layout import Column, Layout
from rollick.kernels.records import CLOSED, carry_over
from rollick.machine import SURELY_FITS, require_memory
from rollick.spaces.tree import Array


def require_room(streams: int, capacity: int, width: int) -> None:
    """Raise a `ConfigError` if records of this shape exceed the memory.

    The system would grant many such sizes, and end the process only when the rows arrive.
    """
    nbytes = streams * capacity * width
    if nbytes > SURELY_FITS:
        require_memory(
            nbytes,
            f"Storing {capacity:,} steps of {width:,} bytes for each of {streams:,} streams",
            "Collect fewer steps at a time (n_steps), use fewer environments, or shorten frame_stack and the views",
        )


def _zeroed_records(streams: int, capacity: int, width: int) -> Array:
    require_room(streams, capacity, width)
    return np.zeros((streams, capacity, width), np.uint8)


def columns_of(records: Array, layout: Layout, name: str) -> list[Array]:
    """A column's leaves as writable `[streams * capacity, *shape]` arrays that share the storage of `records`."""
    n_rows = records.shape[0] * records.shape[1]
    arrays = []
    for leaf, offset in zip(layout.columns[name].tree.leaves, layout.offsets[name], strict=True):
        block = records.reshape(n_rows, layout.width)[:, offset : offset + leaf.nbytes]
        arrays.append(block.view(leaf.dtype).reshape(n_rows, *leaf.shape))
    return arrays


def convert(source: Array, old: Layout, target: Array, new: Layout) -> None:
    """Copy records into a block with as many streams, at least their capacity, and at least their columns."""
    streams, capacity = source.shape[:2]
    if list(old.extras.items()) == list(new.extras.items()):
        target[:, :capacity] = source
        return
    source = np.ascontiguousarray(source)
    for name, column in old.columns.items():
        paths = [leaf.path for leaf in column.tree.leaves]
        by_path = dict(zip(paths, columns_of(source, old, name), strict=True))
        for leaf, array in zip(new.columns[name].tree.leaves, columns_of(target, new, name), strict=True):
            by_stream = array.reshape(streams, target.shape[1], *leaf.shape)
            by_stream[:, :capacity] = by_path[leaf.path].reshape(streams, capacity, *leaf.shape)


class Table:
    """The records of some streams. Each holds `history` earlier rows, its own rows, and at its cursor the next row.

    So a row's next observation is that of the row after it. Only an episode's last row differs: it points
    into `finals`. All that a stream needs to go on is in the records from its history to its cursor.

    A row's number counts through all streams: `stream * capacity + index`.

    Attributes:
        layout: Where each column lies within a record.
        records: `[streams, capacity, layout.width]` bytes.
        capacity: The records that each stream has room for.
        history: The index of each stream's first own row.
        cursors: `[streams]`: the index of each stream's waiting row, which is the one that comes next.
        finals: `[1, slots, layout.width]` bytes: records that hold the last observations of episodes.
        n_finals: How many slots of `finals` are in use.
    """

    def __init__(self, layout: Layout, records: Array, history: int, cursors: Array | None = None) -> None:
        self.layout = layout
        self.records = records
        self.capacity = int(records.shape[1])
        self.history = history
        self.cursors = np.full(len(records), history, np.int64) if cursors is None else cursors
        self.finals = np.zeros((1, 0, layout.width), np.uint8)
        self.n_finals = 0
        self._leaves: dict[str, list[Array]] = {}  # a cache of `columns_of`

    @classmethod
    def empty(cls, layout: Layout, streams: int, capacity: int, history: int) -> "Table":
        """A table of zeroed records, with no rows of its own. The `capacity` includes history and waiting row."""
        return cls(layout, _zeroed_records(streams, capacity, layout.width), history)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_leaves": {}}

    def leaves(self, name: str) -> list[Array]:
        """A column's leaves, indexed by row number. They stay valid for as long as `records` is the same."""
        arrays = self._leaves.get(name)
        if arrays is None:
            arrays = self._leaves[name] = columns_of(self.records, self.layout, name)
        return arrays

    def __getitem__(self, name: str) -> Array:
        """A column that isn't nested, indexed by row number."""
        return (self._leaves.get(name) or self.leaves(name))[0]

    def waiting_rows(self) -> Array:
        """`[streams]`: the number of the row at each stream's cursor."""
        return np.arange(len(self.records)) * self.capacity + self.cursors

    def rows(self, player: int | None = None) -> Array:
        """The numbers of the table's own rows, or of those that one player produced, stream by stream."""
        index = np.arange(self.capacity)
        own = ((index >= self.history) & (index < self.cursors[:, None])).ravel()
        if player is not None:
            own &= (self["_player"] == player) & (self["_state"] == CLOSED)
        return np.flatnonzero(own)

    def room(self) -> int:
        """The number of rows that every stream can still take."""
        return self.capacity - 1 - max(self.cursors.tolist())

    def keep_final(self, row: int, final: bytes) -> None:
        """Make the record `final` the successor of `row`."""
        if self.n_finals == self.finals.shape[1]:
            spare = np.zeros((1, max(4, self.n_finals), self.layout.width), np.uint8)
            self.finals = np.concatenate([self.finals, spare], axis=1)
        nbytes = min(len(final), self.layout.width)  # `final` may be a record of another width
        self.finals[0, self.n_finals, :nbytes] = np.frombuffer(final, np.uint8, nbytes)
        self["_final"][row] = self.n_finals
        self.n_finals += 1

    def keep_finals(self, finals: Sequence[tuple[int, int, bytes]], first_stream: int) -> None:
        """`keep_final` for many rows. Each is given by its stream, counted from `first_stream`, and its index there.

        Those within the history are passed over: they are an earlier rollout's.
        """
        streams, indices, records = zip(*finals, strict=True)
        is_own = np.array(indices) >= self.history
        rows = ((first_stream + np.array(streams)) * self.capacity + indices)[is_own]
        width = self.layout.width
        block = np.array(records, f"S{width}").view(np.uint8).reshape(-1, width)  # which cuts or pads each record
        end = self.n_finals + len(rows)
        if end > self.finals.shape[1]:
            spare = np.zeros((1, max(end - self.finals.shape[1], self.n_finals), width), np.uint8)
            self.finals = np.concatenate([self.finals, spare], axis=1)
        self.finals[0, self.n_finals : end] = block[is_own]
        self["_final"][rows] = np.arange(self.n_finals, end)
        self.n_finals = end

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
        self.records = records
        self.capacity = records.shape[1]
        self.layout = layout
        self._leaves = {}

    def resize(self, capacity: int) -> None:
        """Move to new storage with another `capacity`, which must hold all rows so far. Row numbers change."""
        self.move_to(_zeroed_records(len(self.records), capacity, self.layout.width), self.layout)

    def include(self, columns: Mapping[str, Column]) -> None:
        """Make room for `columns`, if there isn't any. Row numbers stay as they are."""
        layout = self.layout.including(columns)
        if layout is not self.layout:
            # All records are copied, since a driver writes ahead of the cursors.
            records = _zeroed_records(len(self.records), self.capacity, layout.width)
            convert(self.records, self.layout, records, layout)
            self.adopt(records, layout)

    def append(self, piece: "Table", first: int = 0) -> None:
        """Add the rows of `piece`, whose streams continue this table's streams from number `first` on.

        A stream that has no rows of its own yet takes the piece's history too.
        """
        self.include(piece.layout.extras)
        records = piece.records
        if list(piece.layout.extras.items()) != list(self.layout.extras.items()):
            records = np.zeros((*records.shape[:2], self.layout.width), np.uint8)
            convert(piece.records, piece.layout, records, self.layout)

        streams = slice(first, first + len(records))
        starts = self.cursors[streams].copy()
        added = piece.cursors - piece.history
        needed = int((starts + added).max()) + 1
        if needed > self.capacity:
            self.resize(max(needed, 2 * self.capacity))

        for source, (start, count) in enumerate(zip(starts.tolist(), added.tolist(), strict=True)):
            target = first + source
            row = target * self.capacity + start
            goes_on = self["t"][row] == piece["t"][source * piece.capacity + piece.history]
            if start > self.history and not goes_on and self["_final"][row - 1] < 0:
                # A cut lies between the two, and the piece is about to overwrite the last observation before it.
                self.keep_final(row - 1, self.records[target, start].tobytes())
            back = piece.history if start == self.history else 0
            copied = records[source, piece.history - back : piece.history + count + 1]
            self.records[target, start - back : start + count + 1] = copied
        self.cursors[streams] += added

        if piece.n_finals:
            finals = np.zeros((1, piece.n_finals, self.layout.width), np.uint8)
            convert(piece.finals[:, : piece.n_finals], piece.layout, finals, self.layout)
            rows = piece.rows()
            slots = piece["_final"]
            for piece_row in rows[slots[rows] >= 0].tolist():
                source, index = divmod(piece_row, piece.capacity)
                row = (first + source) * self.capacity + starts[source] + index - piece.history
                self.keep_final(row, finals[0, slots[piece_row]].tobytes())

    def copy(self) -> "Table":
        """A table with the same rows in storage of its own, with no more capacity than they need."""
        used = self.capacity - self.room()
        copied = Table(self.layout, self.records[:, :used].copy(), self.history, self.cursors.copy())
        copied.finals = self.finals[:, : self.n_finals].copy()
        copied.n_finals = self.n_finals
        return copied

    def rewind(self) -> None:
        """Forget all rows but the history, to go on in the same storage."""
        carry_over(self.records, self.cursors, self.records, self.history, self.cursors)
        self.n_finals = 0

    def tail(self, history: int | None = None) -> "Table":
        """A new table with no rows of its own that goes on from this one. It may keep a longer `history`."""
        if history is None:
            history = self.history
        streams = len(self.records)
        kept = Table.empty(self.layout, streams, capacity=self.history + 1, history=self.history)
        carry_over(self.records, self.cursors, kept.records, self.history, kept.cursors)
        if history == self.history:
            return kept
        longer = Table.empty(self.layout, streams, capacity=history + 1, history=history)
        longer.records[:, history - self.history :] = kept.records
        return longer
