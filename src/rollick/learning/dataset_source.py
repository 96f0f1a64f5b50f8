"""The source of pretraining: epochs over a table of logged rows, of which some are held out."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.experience.logged_rows import places_in_pieces
from rollick.experience.rollout import breaks, chunk_lengths
from rollick.experience.table import Table
from rollick.learning.batches import Minibatch
from rollick.learning.minibatches import ListedMinibatches
from rollick.networks.batches import ROWS, PolicyBatch, Rows, Unroll
from rollick.networks.policy import Policy
from rollick.networks.torch_actor import WRITTEN_BY_DECIDE
from rollick.spaces.tree import Array

_RUNS_TO_CHOOSE_FROM = 50
_ROWS_AT_ONCE = 1024
_LONGEST_UNROLL = 1000


def held_out_rows(is_last: Array, share: float, shuffler: np.random.Generator) -> Array:
    """For each row, whether it is among about a `share` of them that training leaves out. At least one is left in.

    Neighbouring rows are alike, so whole episodes are held out, or long runs where episodes are few.
    """
    n_rows = len(is_last)
    run_length = max(1, n_rows // _RUNS_TO_CHOOSE_FROM)
    run = np.cumsum(places_in_pieces(is_last) % run_length == 0) - 1
    order = shuffler.permutation(run[-1] + 1)
    rows_so_far = np.cumsum(np.bincount(run)[order])
    n_chosen = min(int(np.searchsorted(rows_so_far, share * n_rows)) + 1, len(order) - 1) if share else 0
    return np.isin(run, order[:n_chosen])


class DatasetBatch(Minibatch):
    """A minibatch of logged rows. With memory, they are runs of consecutive steps."""

    def __init__(self, rows: Rows, policy: Policy) -> None:
        super().__init__(rows, policy)
        if "opens" in rows.columns:  # an off-policy network looks for its runs here
            steps = PolicyBatch(rows, policy.view_readers(rows.table.layout, training=True))
            self.unroll = Unroll(steps, places=torch.arange(len(rows), device=rows.device))


class DatasetSource:
    """Lists minibatches of the rows of a table from `table_of`.

    Args:
        chunk_length: For a policy with an LSTM or GRU, the most steps that it is unrolled for. Otherwise None.
        key: Decides the random numbers within gradient steps.

    Attributes:
        columns: What a loss may read with `batch.rows.column`: float32 arrays with an entry for each row of the table.
    """

    def __init__(
        self, policy: Policy, table: Table, columns: Mapping[str, Array], chunk_length: int | None, key: int
    ) -> None:
        self.table = table
        self.columns = dict(columns)
        self._policy = policy
        self._chunk_length = chunk_length
        self._key = key

    def epochs(
        self, rows: Array, size: int, counts: list[int], shuffler: np.random.Generator
    ) -> Iterator[ListedMinibatches]:
        """For each of `counts`, that many minibatches of `size` rows, from shuffled passes over `rows`."""
        lengths = chunk_lengths(rows, self.table["_position"], self._chunk_length or 1)
        starts = np.cumsum(lengths) - lengths
        waiting = rows[:0]
        for count in counts:
            passes = [waiting]
            for _ in range(-((len(waiting) - count * size) // len(rows))):
                chunks = shuffler.permutation(len(lengths))
                shifts = starts[chunks] - (np.cumsum(lengths[chunks]) - lengths[chunks])
                passes.append(rows[np.arange(len(rows)) + np.repeat(shifts, lengths[chunks])])
            taken, waiting = np.split(np.concatenate(passes), [count * size])
            yield self._listed(taken, size)

    def batches(self, rows: Array) -> Iterator[DatasetBatch]:
        """These rows in their order as tensors, for use outside any gradient step."""
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            yield self.batch(rows[first : first + _ROWS_AT_ONCE])

    def batch(self, rows: Array) -> DatasetBatch:
        """These rows as one batch."""
        columns = self._listed(rows, len(rows)).columns
        return DatasetBatch(Rows(self.table, columns, self._policy.device), self._policy)

    def refresh_memory(self) -> None:
        """Run the policy along the episodes, and store in each row the columns that it would have written there.

        A very long episode is cut into parts that run side by side, each from the state that the last call stored.
        """
        policy = self._policy
        names = _remembered_columns(policy)
        if not names:
            return
        table = self.table
        rows = table.rows()
        steps = places_in_pieces(breaks(rows, table["_position"])) % _LONGEST_UNROLL
        stored = [leaf for name in names for leaf in table.leaves(name)]
        for block in np.split(np.argsort(steps, kind="stable"), np.cumsum(np.bincount(steps))[:-1]):
            for leaf, values in zip(stored, policy.runner.each_row(_remembered_leaves, table, block), strict=True):
                leaf[block] = values

    def _listed(self, rows: Array, size: int) -> ListedMinibatches:
        columns = {ROWS: rows} | {name: column[rows] for name, column in self.columns.items()}
        if self._chunk_length is not None:
            is_last = breaks(rows, self.table["_position"])
            is_last[size - 1 :: size] = True
            columns["opens"] = (places_in_pieces(is_last) % self._chunk_length == 0).astype(np.float32)
        order = np.arange(len(rows))
        return ListedMinibatches(self.table, columns, order, size, self._key, DatasetBatch, fixed_columns=())


def _remembered_columns(policy: Policy) -> list[str]:
    """The columns that the policy's networks write, and that it reads back through a view."""
    head = policy.action_head
    read = {view.root for view in head.views.values()}
    return [name for name in head.columns if name in read and name not in WRITTEN_BY_DECIDE]


def _remembered_leaves(policy: Policy, batch: PolicyBatch) -> list[Tensor]:
    columns: Mapping[str, Any] = policy.acting_outputs(batch, greedy=True).columns
    trees = {name: policy.action_head.columns[name].tree for name in _remembered_columns(policy)}
    return [leaf for name, tree in trees.items() for leaf in tree.pick(columns[name], name)]
