"""Reward normalisation: rewards are divided by the deviation of the discounted return, as in SB3's `VecNormalize`."""

import math

import numpy as np

from rollick.experience.features import CLIP, first_moments, merge_moments
from rollick.experience.table import Table
from rollick.kernels.returns import running_returns
from rollick.spaces.tree import Array


class RewardScale:
    """
    Attributes:
        limit: What a scaled reward is clipped to.
        moments: The count, mean and variance of the discounted returns.
    """

    _carried: Array

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.limit = CLIP if enabled else math.inf
        self.restore({"moments": first_moments(1), "carried": np.zeros(0)})

    def absorb(self, table: Table, rows: Array, gamma: float) -> None:
        if not (self.enabled and len(rows)):
            return
        if len(self._carried) != len(table.records):
            self._carried = np.zeros(len(table.records))
        returns = np.empty(len(rows))
        running_returns(table["reward"][rows], table["t"][rows], rows // table.capacity, gamma, self._carried, returns)
        merge_moments(self.moments, returns[:, None])

    def apply(self, reward: Array) -> Array:
        return np.clip(reward * self.factor, -self.limit, self.limit) if self.enabled else reward

    def state(self) -> dict[str, Array]:
        return {"moments": self.moments.copy(), "carried": self._carried.copy()}

    def restore(self, state: dict[str, Array]) -> None:
        self.moments = np.array(state["moments"], np.float64).reshape(3, 1)
        self._carried = np.array(state["carried"], np.float64).reshape(-1)

    @property
    def factor(self) -> float:
        """What a reward is multiplied by."""
        return 1 / math.sqrt(self.moments.item(2, 0) + 1e-8) if self.enabled else 1.0
