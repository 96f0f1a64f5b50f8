"""Where the minibatches of a run of gradient steps come from: a list of a rollout's rows, or draws from replay."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rollick.experience.table import Table
from rollick.kernels import replay
from rollick.kernels.batches import DRAW
from rollick.kernels.noise import mix
from rollick.networks.batches import LAST_ROWS, ROWS, PolicyBatch, Rows
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array

MakeBatch = Callable[[Rows, Policy], PolicyBatch]
"""Takes the rows and the policy, and returns what a loss is given."""


@dataclass(slots=True)
class ListedMinibatches:
    """Minibatches of `size` entries each, in a given order.

    Attributes:
        table: The table that the rows are in.
        columns: Contiguous arrays with an entry for each row: int64 row numbers under ROWS, and else float32.
        order: The entries of all minibatches, end to end.
        key: With the number of a gradient step, it decides that step's random numbers.
        make_batch: Turns a minibatch's rows into what a loss is given.
        size_varies: Whether later updates are likely to have other sizes in the place of this one.
        fixed_columns: If given, the table stays as it is for all lists that have this very array under ROWS, and a
            device may keep a copy of it. So do the columns that are named here, whose entries go by the row alone.
    """

    table: Table
    columns: Mapping[str, Array]
    order: Array
    size: int
    key: int
    make_batch: MakeBatch
    size_varies: bool = False
    fixed_columns: tuple[str, ...] | None = None

    @property
    def n_steps(self) -> int:
        """The number of minibatches."""
        return len(self.order) // self.size

    def minibatch(self, index: int, step_key: int) -> dict[str, Array]:
        """The columns of the minibatch with this index."""
        entries = self.order[index * self.size : (index + 1) * self.size]
        return {name: column[entries] for name, column in self.columns.items()}


@dataclass(slots=True)
class ReplayedMinibatches:
    """`n_steps` draws from a replay ring, into `drawn`.

    `most_moved` is that of the ring's `ReplayBuffer`. The other fields are like those of `ListedMinibatches`.
    """

    table: Table
    ring: replay.Ring
    terms: Array
    drawn: replay.ReplayDraw
    n_steps: int
    key: int
    make_batch: MakeBatch
    most_moved: int = 0
    size_varies: ClassVar[bool] = False

    @property
    def size(self) -> int:
        """The number of rows in a minibatch."""
        return len(self.drawn.rows)

    @property
    def columns(self) -> dict[str, Array]:
        """The arrays that each draw fills, by the names that a batch reads them under."""
        drawn = self.drawn
        return {
            ROWS: drawn.rows,
            LAST_ROWS: drawn.last,
            "reward": drawn.reward,
            "discount": drawn.discount,
            "weight": drawn.weight,
        }

    def minibatch(self, index: int, step_key: int) -> dict[str, Array]:
        """Draw the minibatch that `step_key` decides, and return its columns."""
        replay.draw(self.ring, mix(step_key, DRAW), self.terms, self.drawn)
        return self.columns

    def prioritise(self, errors: Array) -> None:
        """Set the priorities of the latest draw's rows from their errors."""
        replay.prioritise(self.ring, self.drawn.rows, errors.astype(np.float64), self.terms[replay.ALPHA])


Minibatches = ListedMinibatches | ReplayedMinibatches
