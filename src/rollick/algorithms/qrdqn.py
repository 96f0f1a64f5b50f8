"""Quantile regression DQN (Dabney et al., 2018)."""

import dataclasses
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.dqn import DQN, QLearningSettings
from rollick.engines.optimisers import OptimiserSpec
from rollick.learning.batches import ReplayBatch
from rollick.learning.losses import quantile_huber
from rollick.learning.schedules import Schedule
from rollick.networks.q_policy import QuantileQPolicy
from rollick.settings import setting
from rollick.training.attributes import absent


def _limit_or_none(name: str, value: object) -> float:
    return math.inf if value is None else checks.limit(name, value)


@dataclasses.dataclass(kw_only=True)
class QRDQNSettings(QLearningSettings):
    """The settings of `QRDQN`."""

    learning_rate: Schedule = QLearningSettings.with_default("learning_rate", 5e-5)
    exploration_fraction: float = QLearningSettings.with_default("exploration_fraction", 0.005)
    exploration_final_eps: float = QLearningSettings.with_default("exploration_final_eps", 0.01)
    max_grad_norm: float | None = setting(  # type: ignore[assignment]
        math.inf, _limit_or_none, "The gradient is clipped to this norm. None stands for infinity.", live=True
    )


class QRDQN(DQN, QRDQNSettings):
    """`DQN` that learns quantiles of each option's return, with sb3-contrib's settings and defaults."""

    name_in_files = "QRDQN"
    policy_base = QuantileQPolicy
    if TYPE_CHECKING:
        n_atoms: int = absent()
        v_min: float | None = absent()
        v_max: float | None = absent()

    def loss(self, batch: ReplayBatch) -> Tensor:
        """The quantile Huber loss from `reward + discount * z`, summed over each row's quantiles.

        The z are the target network's quantiles for the next state's legal option with the highest mean.
        """
        quantiles, next_quantiles = self._taken_and_best_next(batch)
        targets = batch.rewards[:, None] + batch.discounts[:, None] * next_quantiles
        losses = quantile_huber(quantiles[:, None], targets).sum((1, 2))
        batch.set_errors(losses)
        return (batch.weights * losses).mean()

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        options = {"eps": 0.01 / self._settings.batch_size} if asked is None else {}
        return OptimiserSpec(torch.optim.Adam, options)
