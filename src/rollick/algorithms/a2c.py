"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings
from rollick.engines.optimisers import OptimiserSpec
from rollick.learning.batches import RolloutBatch
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class A2CSettings(PolicyGradientSettings):
    learning_rate: Any = PolicyGradientSettings.with_default("learning_rate", 7e-4)
    n_steps: int = PolicyGradientSettings.with_default("n_steps", 5)
    gae_lambda: float = PolicyGradientSettings.with_default("gae_lambda", 1.0)
    normalize_advantage: bool = PolicyGradientSettings.with_default("normalize_advantage", False)
    use_rms_prop: bool = setting(True, checks.flag, "Use RMSprop, or else Adam.")
    rms_prop_eps: float = setting(1e-5, checks.positive, "RMSprop's epsilon.")


class A2C(PolicyGradient):
    """Advantage actor-critic, with SB3's settings and defaults: one gradient step on each whole rollout."""

    algorithm_name = "A2C"
    settings_class = A2CSettings
    default_log_interval = 100

    def _check_settings(self, has_memory: bool) -> None:
        super()._check_settings(has_memory)
        if self._chosen_recipe().kind is not torch.optim.RMSprop:
            self._settings.require_defaults(["rms_prop_eps"], "RMSprop")

    def _recipe(self) -> OptimiserSpec:
        asked = self._policy_settings.optimizer_class
        if asked is torch.optim.RMSprop or (self._settings.use_rms_prop and asked is not torch.optim.Adam):
            return OptimiserSpec(torch.optim.RMSprop, {"alpha": 0.99, "eps": self._settings.rms_prop_eps})
        return OptimiserSpec(torch.optim.Adam, {"eps": 1e-5})

    def _passes(self, n_rows: int) -> tuple[int, int]:
        return 1, n_rows

    def loss(self, batch: RolloutBatch) -> Tensor:
        """The mean of `-advantage * log_prob`, with the value loss and the entropy bonus."""
        distribution, value = self.outputs(batch)
        log_prob = distribution.log_prob(batch.actions)
        policy_loss = -(self.normalized(batch.advantages) * log_prob).mean()
        self.record("policy_loss", policy_loss)
        value_loss = (value - batch.returns).square().mean()
        return self._with_other_terms(policy_loss, value_loss, distribution, log_prob)
