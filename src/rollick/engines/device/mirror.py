"""A table's records in a device's memory, as the bytes that they are."""

import math
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.kernels import replay
from rollick.learning.minibatches import ListedMinibatches, Minibatches, ReplayedMinibatches
from rollick.networks.batches import ROWS
from rollick.networks.devices import Accelerator, torch_type
from rollick.spaces.tree import Array

SHARE_OF_FREE_MEMORY = 0.5
"""The most of a device's free memory that a table may take. The rest is for the gradient steps."""

_WORD = 8  # bytes. A record is a whole number of these
_MOST_PINNED_BYTES = 1 << 28
_LEAST_FINALS = 64
_RECORDS_PER_FINAL = 16  # a first guess, which is right for episodes of at least this length


class Mirror:
    """The device's copy of the table that minibatches are read from. The host's table stays the original.

    It holds the table's records and then its `finals`, as `Reader.record_numbers` counts them. A rollout's advantages
    and the like are appended to the records of their rows.

    Attributes:
        generation: It rises whenever the copy gets other memory.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.generation = 0
        self._accelerator = accelerator
        self._records: Tensor | None = None  # uint8 `[records and finals, bytes]`
        self._n_records = 0  # without the finals
        self._columns: dict[str, tuple[int, tuple[int, ...]]] = {}  # the offset and shape of each appended one
        self._refused: tuple[int, int] | None = None  # the records and their width, of a table that didn't fit
        self._has_warned = False
        # What the copy is of. It must not keep a rollout's memory or a replay buffer's alive.
        self._original: weakref.ref[Array] | None = None
        self._layout: Layout | None = None
        self._cursors = np.zeros(0, np.int64)
        self._moved = 0

    def follow(self, minibatches: Minibatches) -> bool:
        """Upload what the copy lacks of the minibatches' table. Returns False if they are to be read on the host."""
        if isinstance(minibatches, ReplayedMinibatches):
            return self._follow_replay(minibatches)
        return self._follow_listed(minibatches)

    def has_column(self, name: str) -> bool:
        """Whether one of the minibatches' own columns is on the device."""
        return name in self._columns

    def column(self, name: str, rows: Tensor) -> Tensor:
        """One of the minibatches' own columns, at the rows with these numbers."""
        offset, shape = self._columns[name]
        return self.gather(offset, np.dtype(np.float32), shape, rows)

    def gather(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], numbers: Tensor) -> Tensor:
        """The leaf at the byte `offset` of the records with these `numbers`, as `[*numbers.shape, *shape]`."""
        assert self._records is not None
        wanted = self._accelerator.type_for(dtype)
        is_widened = wanted.itemsize > dtype.itemsize
        stored = np.dtype(f"i{dtype.itemsize}") if is_widened else wanted
        first = offset // stored.itemsize
        leaf = self._records.view(torch_type(stored))[:, first : first + math.prod(shape)]
        values = leaf[numbers].reshape(*numbers.shape, *shape)
        if is_widened:  # it is unsigned, and was read as signed
            return values.long() & int(np.iinfo(dtype).max)
        return values

    def _follow_listed(self, minibatches: ListedMinibatches) -> bool:
        if minibatches.fixed_columns is None:
            return False
        table = minibatches.table
        rows = minibatches.columns[ROWS]
        if self._is_of(rows, table.layout):
            return True
        columns = {name: minibatches.columns[name] for name in minibatches.fixed_columns}
        if not self._make_room(table, columns, "The rows to train on"):
            return False
        appended = np.zeros((self._n_records, self._width - table.layout.width), np.uint8)
        for name, column in columns.items():
            start = self._columns[name][0] - table.layout.width
            as_bytes = np.ascontiguousarray(column, np.float32).reshape(len(rows), column[0].size).view(np.uint8)
            appended[rows, start : start + as_bytes.shape[1]] = as_bytes
        self._upload(table, np.arange(self._n_records + table.finals.shape[1]), appended)
        self._original = weakref.ref(rows)
        self._layout = table.layout
        return True

    def _follow_replay(self, minibatches: ReplayedMinibatches) -> bool:
        table = minibatches.table
        ring = minibatches.ring
        n_finals = table.finals.shape[1]
        # Unlike its records, a ring's cursors are new whenever the buffer is emptied or restored.
        goes_on = self._is_of(ring.cursors, table.layout) and self._has_room_for(n_finals)
        if not goes_on and not self._make_room(table, {}, "The replay buffer"):
            return False

        first_rows = np.arange(len(ring.cursors)) * table.capacity
        if goes_on and minibatches.most_moved - self._moved < table.capacity:
            # Each stream has written from its old cursor to its new one, and no cursor has gone all the way round.
            distances = (ring.cursors - self._cursors) % table.capacity
            streams, steps = np.nonzero(np.arange(distances.max() + 1) <= distances[:, None])
            rows = first_rows[streams] + (self._cursors[streams] + steps) % table.capacity
        else:
            rows = (first_rows[:, None] + np.arange(ring.counts[replay.FILLED])).ravel()
        finals = table["_final"][rows]
        finals = np.unique(finals[(finals >= 0) & (finals < n_finals)])  # an empty slot may name any
        self._upload(table, np.concatenate([rows, self._n_records + finals.astype(np.int64)]), appended=None)
        self._original = weakref.ref(ring.cursors)
        self._layout = table.layout
        self._cursors = ring.cursors.copy()
        self._moved = minibatches.most_moved
        return True

    def _is_of(self, original: Array, layout: Layout) -> bool:
        return self._original is not None and self._original() is original and self._layout is layout

    @property
    def _width(self) -> int:
        assert self._records is not None
        return self._records.shape[1]

    def _has_room_for(self, n_finals: int) -> bool:
        return self._records is not None and self._n_records + n_finals <= len(self._records)

    def _make_room(self, table: Table, columns: Mapping[str, Array], what: str) -> bool:
        """Give up the present contents, and get memory for this table. Returns False if it doesn't fit."""
        self._original = None
        self._columns = {}
        width = table.layout.width
        for name, column in columns.items():
            self._columns[name] = width, column.shape[1:]
            width += np.dtype(np.float32).itemsize * column[0].size
        width += -width % _WORD
        n_records = len(table.records) * table.capacity
        n_finals = table.finals.shape[1]
        if self._has_room_for(n_finals) and (self._n_records, self._width) == (n_records, width):
            return True
        if self._refused == (n_records, width):
            return False

        self._records = None  # first, so that its memory counts as free
        self.generation += 1
        length = n_records + max(2 * n_finals, n_records // _RECORDS_PER_FINAL, _LEAST_FINALS)
        free = self._accelerator.free_memory()
        if length * width > SHARE_OF_FREE_MEMORY * free:
            self._refused = n_records, width
            self._warn_of_size(what, length * width, free)
            return False
        self._records = torch.empty(length, width, dtype=torch.uint8, device=self._accelerator.device)
        self._n_records = n_records
        return True

    def _warn_of_size(self, what: str, nbytes: int, free: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{what} would take {nbytes / 1e6:,.1f} MB on {self._accelerator.device}, which is more than "
                f"{SHARE_OF_FREE_MEMORY:.0%} of the {free / 1e6:,.1f} MB that are free there. So each minibatch is "
                "gathered on the host and uploaded, which gives the same results more slowly. To avoid that, lower "
                "buffer_size or n_steps.",
                stacklevel=1,
            )

    def _upload(self, table: Table, numbers: Array, appended: Array | None) -> None:
        """Upload the records with these numbers, of which those of finals come last, with their `appended` bytes."""
        assert self._records is not None
        accelerator = self._accelerator
        layout = table.layout
        records = table.records.reshape(-1, layout.width)
        at_once = max(1, _MOST_PINNED_BYTES // (self._width + _WORD))  # torch rounds pinned memory up to 2^n
        for first in range(0, len(numbers), at_once):
            if first:
                accelerator.wait()  # or all of a large table would be in pinned memory at once
            block = numbers[first : first + at_once]
            rows = block[block < self._n_records]
            # Each line is a record, followed by its number.
            staged = accelerator.staging((len(block), self._width + _WORD))
            lines = staged.numpy()
            lines[: len(rows), : layout.width] = records[rows]
            lines[len(rows) :, : layout.width] = table.finals[0, block[len(rows) :] - self._n_records]
            if appended is not None:
                lines[: len(rows), layout.width : self._width] = appended[rows]
            lines.view(np.int64)[:, -1] = block
            if not accelerator.has_float64:
                _narrow_floats(lines, layout)
            words = accelerator.send(staged).view(torch.int64)
            self._records.view(torch.int64)[words[:, -1]] = words[:, :-1]


def _narrow_floats(records: Array, layout: Layout) -> None:
    """Write each float64 leaf of `[n, bytes]` records as float32, into the first half of its own bytes."""
    for name, column in layout.columns.items():
        for leaf, offset in zip(column.tree.leaves, layout.offsets[name], strict=True):
            if leaf.dtype == np.float64:
                with np.errstate(all="ignore"):  # unused records may hold anything
                    narrow = records[:, offset : offset + leaf.nbytes].view(np.float64).astype(np.float32)
                records[:, offset : offset + leaf.nbytes // 2] = narrow.view(np.uint8)
