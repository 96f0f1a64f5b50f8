"""Reward normalisation: rewards are divided by the deviation of the discounted return, as in SB3's `VecNormalize`."""

import math
from collections.abc import Mapping

import numpy as np

from rollick.experience.features import CLIP, initial_moments, merge_moments
from rollick.experience.table import Table
from rollick.kernels.returns import VARIANCE, running_returns
from rollick.spaces.tree import Array


class RewardScale:
    """The running statistics that rewards are scaled by. Unless it is `enabled`, rewards stay as they are.

    Attributes:
        limit: What a scaled reward is clipped to.
        moments: The count, mean and variance of the discounted returns, `[3, 1]`.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.limit = CLIP if enabled else math.inf
        self.moments = initial_moments(1)
        self._carried: Array = np.zeros(0)  # each stream's discounted return so far

    @property
    def factor(self) -> float:
        """What a reward is multiplied by."""
        if not self.enabled:
            return 1.0
        return 1 / math.sqrt(self.moments.item(VARIANCE, 0) + 1e-8)

    def absorb(self, table: Table, rows: Array, gamma: float) -> None:
        """Merge the discounted returns of these rows, which are in stream order, into the statistics."""
        if not (self.enabled and len(rows)):
            return
        if len(self._carried) != len(table.records):
            self._carried = np.zeros(len(table.records))
        returns = np.empty(len(rows))
        streams = rows // table.capacity
        running_returns(table["reward"][rows], table["t"][rows], streams, gamma, self._carried, returns)
        merge_moments(self.moments, returns[:, None])

    def absorb_logged(self, table: Table, rows: Array, gamma: float) -> None:
        """Like `absorb`, for rows from outside the streams in training, whose returns so far stay as they are."""
        carried = self._carried
        self._carried = np.zeros(0)
        self.absorb(table, rows, gamma)
        self._carried = carried

    def apply(self, reward: Array) -> Array:
        """The rewards, scaled and clipped."""
        if not self.enabled:
            return reward
        return np.clip(reward * self.factor, -self.limit, self.limit)

    def state_dict(self) -> dict[str, Array]:
        """A copy of the statistics."""
        return {"moments": self.moments.copy(), "carried": self._carried.copy()}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Take back what `state_dict` gave."""
        self.moments = np.array(state["moments"], np.float64).reshape(3, 1)
        self._carried = np.array(state["carried"], np.float64).reshape(-1)
