"""The two gradient steps of pretraining: one clones the teacher's actions, and one fits the critic."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollick.learning.cloning import Labels, action_distribution, cloning_loss
from rollick.learning.critics import acts_by_values, row_values
from rollick.learning.dataset_source import DatasetBatch
from rollick.learning.learner import Learner
from rollick.learning.output_units import (
    OutputUnits,
    layer_of_reals,
    layer_of_values,
    restart_from_means,
    scale_deviations,
)
from rollick.learning.progress import Progress
from rollick.learning.settings import ModelSettings
from rollick.learning.steps import Phase
from rollick.networks.policy import Policy
from rollick.networks.renorm import batch_statistics
from rollick.spaces.tree import Array

GROUP = "pretraining"
"""The name of the one optimiser's group of parameters."""

_NOISE_SHARE = 0.1  # of the deviation of the teacher's actions
_LEAST_SPREAD = 0.1  # of an action's reach, for a teacher that hardly moves
_TEMPERATURE_SHARE = 0.02  # of the size of the returns
_VALUE_WEIGHT = 10.0  # beside the likelihood, where one network has both to learn


class Scales(NamedTuple):
    """The units of pretraining's losses, which make them independent of the units of actions and rewards.

    Attributes:
        spread: `[reals]`: the standard deviation of the teacher's real actions, but never near zero.
        size: `[reals]`: their root mean square, or `spread` if that is more.
        returns: The root mean square of the returns, or 1.
        temperature: That of `action_distribution`.
    """

    spread: Array
    size: Array
    returns: float
    temperature: float

    @classmethod
    def of(cls, policy: Policy, labels: Labels, returns: Array | None) -> "Scales":
        """The scales for a teacher with these actions and, if they are known, returns."""
        spec = policy.space_spec.action
        reach = (spec.high - spec.low) / 2
        reach = np.where(np.isfinite(reach) & (reach > 0) & (not policy.action_head.squashed), reach, 1)
        spread = np.maximum(labels.reals.std(axis=0, dtype=np.float64), _LEAST_SPREAD * np.minimum(reach, 1))
        action_size = np.maximum(spread, np.sqrt(np.square(labels.reals, dtype=np.float64).mean(axis=0)))

        size = 0.0 if returns is None or not len(returns) else float(np.sqrt(np.square(returns).mean()))
        temperature = _TEMPERATURE_SHARE * size or 1.0
        support = getattr(policy, "support", None)
        if isinstance(support, Tensor):  # values can be no further apart than the atoms
            temperature = min(temperature, _TEMPERATURE_SHARE * support.abs().max().item())
        return cls(spread, action_size, size or 1.0, temperature)


class PretrainingSteps:
    """The losses of pretraining, with a learner of their own, so that the algorithm's optimisers stay as they are.

    A batch has the columns "choices" and "reals" of the teacher's `Labels`, and for the critic "returns".

    Args:
        settings: A copy of the model's, whose `learning_rate` is pretraining's to set.

    Attributes:
        learner: The caller gives it an engine, with one optimiser under the name `GROUP`.
        cloning: The phase that maximises the likelihood of the teacher's actions.
        action_units, value_units: Steps of cloning, and steps of the critic, must run within their `divided`.
    """

    def __init__(self, policy: Policy, settings: ModelSettings, progress: Progress, scales: Scales) -> None:
        self.learner = Learner(self, "pretrain", settings, progress, policy)
        self.cloning = Phase(self.train_step, set_mode=policy.train)
        self._policy = policy
        self._temperature = scales.temperature
        self._value_unit = scales.returns
        self._spread = torch.from_numpy(scales.spread.astype(np.float32)).to(policy.device)
        self._least_std = _NOISE_SHARE * self._spread
        layer = layer_of_reals(policy)
        has_bias = layer is not None and layer.bias is not None
        self.action_units = OutputUnits(layer, scales.spread if has_bias else scales.size)
        self.value_units = OutputUnits(layer_of_values(policy), np.array([max(1, scales.returns)]))

    @torch.no_grad()
    def restart_reals(self, batch: DatasetBatch) -> None:
        """Give each real action that is far from the teacher's in these rows the teacher's mean and deviation."""
        layer = layer_of_reals(self._policy)
        if layer is not None:
            distribution = action_distribution(self._policy, batch, self._temperature)
            log_factors = self._spread.log() - distribution.log_std.mean(0)
            is_restarted = restart_from_means(layer, distribution.mean, batch.rows.column("reals"))
            scale_deviations(self._policy, log_factors * is_restarted)

    def action_terms(self, batch: DatasetBatch) -> dict[str, Tensor]:
        """For each row, `[B]`: the "loss" of cloning, and how the greedy action compares with the teacher's.

        "accuracy" is 1 where all choices are the teacher's, and "squared_error" is a mean over the real numbers.
        """
        policy = self._policy
        distribution = action_distribution(policy, batch, self._temperature)
        choices = batch.rows.column("choices").long()
        reals = batch.rows.column("reals")
        terms = {"loss": cloning_loss(distribution, choices, reals, self._least_std)}
        if torch.is_grad_enabled():
            return terms
        spec = policy.space_spec.action
        if spec.n_options:
            greedy = torch.cat([block.argmax(2) for block in distribution.log_p], dim=1)
            terms["accuracy"] = (greedy == choices).all(1).float()
        if spec.n_reals:
            errors = distribution.mean - reals
            if policy.action_head.squashed:
                reach = torch.from_numpy((spec.high - spec.low) / 2).float().to(errors)
                errors = reach * (distribution.mean.tanh() - reals.tanh())
            terms["squared_error"] = errors.square().mean(1)
        return terms

    def value_errors(self, batch: DatasetBatch) -> Tensor:
        """`[B]`: the mean over the critics of `(value - return)^2`."""
        return (row_values(self._policy, batch) - batch.rows.column("returns")).square().mean(0)

    def train_step(self, batch: DatasetBatch) -> None:
        """Take one step down the mean of `cloning_loss`."""
        step = self.learner.present_step("pretrain")
        with self.action_units.multiplied():
            loss = self.action_terms(batch)["loss"].mean()
        step.record("loss", loss.detach())
        step.minimize(loss, GROUP, clips=False)

    def acting_parameters(self, batch: DatasetBatch) -> list[str]:
        """The names of the parameters that cloning trains: those that its loss on `batch` has a gradient for."""
        named = {name: weight for name, weight in self._policy.named_parameters() if weight.requires_grad}
        with torch.enable_grad():
            loss = self.action_terms(batch)["loss"].mean()
        if not loss.requires_grad:
            return []
        gradients = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
        return [name for name, gradient in zip(named, gradients, strict=True) if gradient is not None]

    def value_phase(self, acting_parameters: Collection[str]) -> Phase:
        """The phase that fits the critic. It leaves the actions as they are, unless they follow from values."""
        policy = self._policy
        if acts_by_values(policy):
            return Phase(self._value_step, set_mode=policy.train)

        def critic_parameters() -> list[nn.Parameter]:
            return [weight for name, weight in policy.named_parameters() if name not in acting_parameters]

        return Phase(self._value_step, set_mode=policy.train, trained=critic_parameters)

    def _value_step(self, batch: DatasetBatch) -> None:
        step = self.learner.present_step("pretrain")
        with batch_statistics(self._policy), self.value_units.multiplied():
            error = self.value_errors(batch).mean()
        step.record("value_loss", error.detach())
        loss = _VALUE_WEIGHT * error / self._value_unit**2
        if acts_by_values(self._policy):
            cloning = self.action_terms(batch)["loss"].mean()
            step.record("loss", cloning.detach())
            loss = loss + cloning
        if loss.requires_grad:  # or else the user has frozen the critic
            step.minimize(loss, GROUP, clips=False)
