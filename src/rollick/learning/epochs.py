"""Cutting a rollout's rows into epochs of minibatches."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rollick.experience.rollout import chunk_lengths
from rollick.experience.table import Table
from rollick.learning.batches import RolloutBatch
from rollick.learning.learner import Learner
from rollick.learning.minibatches import ListedMinibatches
from rollick.learning.settings import RolloutSettings
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import ROWS, Rows
from rollick.networks.online_q import OnlineQPolicy
from rollick.sampling.bounds import Steps
from rollick.seeding import Purpose, derive, generator
from rollick.spaces.tree import Array

ValuingPolicy = ActorCritic | OnlineQPolicy
"""A policy that has `state_values`."""

Shuffler = np.random.Generator | None
"""What orders the rows of an epoch. With None, they stay in their order."""


class Experience(NamedTuple):
    """The rows that an update trains on, stream by stream, with their targets.

    Attributes:
        rows: Their numbers in `table`. The other arrays have a float32 entry for each.
        further: Other such arrays, which a loss may read as columns.
    """

    table: Table
    rows: Array
    advantage: Array
    returns: Array
    value: Array
    further: Mapping[str, Array] = {}


class Epochs:
    """Lists the minibatches of passes over an `Experience`."""

    def __init__(self, learner: Learner[ValuingPolicy]) -> None:
        self._learner = learner
        self._settings = learner.settings_as(RolloutSettings)

    def shuffler(self) -> np.random.Generator:
        """The generator that orders the present update's rows."""
        return generator(self._learner.seed, Purpose.MINIBATCHES, self._learner.policy.version)

    def several(self, data: Experience, n_epochs: int, size: int, shuffler: Shuffler) -> Iterator[ListedMinibatches]:
        """The minibatches of `n_epochs` passes, of `size` rows each, in as few lists as their sizes allow.

        Ranks that train in step all take as many minibatches as the one with most rows, by going round again.
        """
        n_rows = len(data.rows)
        own_count = math.ceil(n_rows / size)
        count = int(self._learner.ranks.gather(own_count).max())
        have_one_size = n_rows % size == 0 or n_rows < size
        if count == own_count and have_one_size and not self._learner.policy.has_recurrent_state:
            orders = [_order_of_rows(n_rows, shuffler) for _ in range(n_epochs)]
            yield self._listed(data, np.concatenate(orders), min(size, n_rows), opens=None)
            return
        for _ in range(n_epochs):
            yield from self._one_of_length(count, data, size, shuffler)

    def one(self, data: Experience, size: int, shuffler: Shuffler) -> Iterator[ListedMinibatches]:
        """One pass: the list of its full minibatches, and then any smaller one."""
        opens = None
        if self._learner.policy.has_recurrent_state:
            order, opens = self._order_of_chunks(data, size, shuffler)
        else:
            order = _order_of_rows(len(data.rows), shuffler)
        n_full = len(order) - len(order) % size
        for part in (order[:n_full], order[n_full:]):
            if len(part):
                yield self._listed(data, part, min(size, len(part)), opens)

    def batches(self, data: Experience, size: int, shuffler: Shuffler) -> Iterator[RolloutBatch]:
        """One pass as tensors, for use outside any gradient step."""
        policy = self._learner.policy
        for minibatches in self.one(data, size, shuffler):
            for index in range(minibatches.n_steps):
                rows = Rows(data.table, minibatches.minibatch(index, step_key=0), policy.device)
                yield RolloutBatch(rows, policy)

    def _one_of_length(
        self, count: int, data: Experience, size: int, shuffler: Shuffler
    ) -> Iterator[ListedMinibatches]:
        """One pass that is repeated or cut short, so that it has exactly `count` minibatches."""
        while count:
            for minibatches in self.one(data, size, shuffler):
                minibatches.order = minibatches.order[: count * minibatches.size]
                count -= minibatches.n_steps
                if minibatches.n_steps:
                    yield minibatches

    def _order_of_chunks(self, data: Experience, size: int, shuffler: Shuffler) -> tuple[Array, Array]:
        """An order in which chunks of consecutive steps stay together, and for each row whether it opens a chunk.

        A chunk is cut where a minibatch is full.
        """
        n_rows = len(data.rows)
        lengths = chunk_lengths(data.rows, data.table["t"], self._settings.max_seq_len)
        starts = np.cumsum(lengths) - lengths
        chunks = _order_of_rows(len(lengths), shuffler)
        starts = starts[chunks]
        lengths = lengths[chunks]
        place_in_chunk = np.arange(n_rows) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        order = np.repeat(starts, lengths) + place_in_chunk
        opens = np.empty(n_rows, np.float32)
        opens[order] = (place_in_chunk == 0) | (np.arange(n_rows) % size == 0)
        return order, opens

    def _listed(self, data: Experience, order: Array, size: int, opens: Array | None) -> ListedMinibatches:
        columns = {ROWS: data.rows, "advantage": data.advantage, "returns": data.returns, "value": data.value}
        columns |= data.further
        fixed_columns = tuple(name for name in columns if name != ROWS)
        if opens is not None:
            columns["opens"] = opens
        bound = self._settings.rollout_bound()
        is_regular = isinstance(bound, Steps) and len(data.rows) % bound.n == 0
        size_varies = not is_regular and size != getattr(self._settings, "batch_size", None)
        key = _noise_key(self._learner.seed) ^ self._learner.ranks.rank
        return ListedMinibatches(data.table, columns, order, size, key, RolloutBatch, size_varies, fixed_columns)


def _order_of_rows(count: int, shuffler: Shuffler) -> Array:
    if shuffler is None:
        return np.arange(count)
    return shuffler.permutation(count)


@functools.lru_cache(16)
def _noise_key(seed: int) -> int:
    """What decides the random numbers within gradient steps. Deriving it takes as long as one of A2C's steps."""
    return derive(seed, Purpose.MODULES)
