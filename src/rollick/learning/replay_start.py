"""Filling a replay buffer with logged rows, before it may be known how many streams the model will play."""

import warnings

import numpy as np

from rollick.experience.log_table import spread
from rollick.experience.replay import ReplayBuffer
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED


class ReplayStart:
    """Holds the logged rows of a replay buffer until training begins, to share them out anew if the streams differ.

    A buffer has a ring for each stream, and `learn` may yet be given other environments, or other seats in a game.

    Args:
        history: How many steps the buffer's views look back.
    """

    def __init__(self, history: int) -> None:
        self._history = history
        self.let_go()

    def let_go(self) -> None:
        """Forget the logged rows. The buffer keeps its copy."""
        self._tables: list[Table] = []
        self._buffer: ReplayBuffer | None = None
        self._ring: object = None
        self._cursors: list[int] = []

    def add(self, buffer: ReplayBuffer, table: Table, n_streams: int) -> None:
        """Append the whole transitions of a table from `table_of`. An empty buffer gets `n_streams` streams."""
        is_only_logged = buffer.ring is None or (buffer is self._buffer and self._is_untouched())
        earlier = [] if buffer.ring is None else self._tables
        self._append(buffer, table, n_streams if buffer.ring is None else len(buffer.ring.cursors))
        self._tables = [*earlier, table] if is_only_logged else []
        n_rows = np.count_nonzero(table["_state"] == CLOSED)
        if len(buffer) < n_rows:
            message = f"The replay buffer has room for only {len(buffer):,} of the data's {n_rows:,} rows."
            warnings.warn(f"{message} For all, raise buffer_size.", stacklevel=5)

    def fit_streams(self, n_streams: int) -> None:
        """Give a buffer that holds nothing but logged rows this many streams."""
        buffer = self._buffer
        if buffer is None or len(self._cursors) == n_streams or not self._is_untouched():
            return
        buffer.reset()
        for table in self._tables:
            self._append(buffer, table, n_streams)

    def _append(self, buffer: ReplayBuffer, table: Table, n_streams: int) -> None:
        streams = spread(table, n_streams, self._history)
        buffer.add_rows(streams, np.arange(n_streams), player=None, extras=table.layout.extras)
        assert buffer.ring is not None
        self._buffer = buffer
        self._ring = buffer.ring
        self._cursors = buffer.ring.cursors.tolist()

    def _is_untouched(self) -> bool:
        """Whether the buffer holds the tables, and was neither added to, emptied nor restored since."""
        ring = None if self._buffer is None else self._buffer.ring
        return bool(self._tables) and ring is not None and ring is self._ring and ring.cursors.tolist() == self._cursors
