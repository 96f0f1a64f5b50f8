"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.on_policy import Experience, Minibatch, standardised
from rollick.algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings
from rollick.kernels.policy_gradient import Objective
from rollick.networks.distributions import Distribution
from rollick.settings import setting
from rollick.training.callbacks import Stepwise
from rollick.training.optimisers import Recipe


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

    _algorithm = "A2C"
    _settings_class = A2CSettings
    _default_log_interval = 100

    def _check_settings(self, has_memory: bool) -> None:
        super()._check_settings(has_memory)
        if self._chosen_recipe().kind is not torch.optim.RMSprop:
            self._settings.require_defaults(["rms_prop_eps"], "RMSprop")

    def _recipe(self) -> Recipe:
        asked = self._policy_settings.optimizer_class
        if asked is torch.optim.RMSprop or (self._settings.use_rms_prop and asked is not torch.optim.Adam):
            return Recipe(torch.optim.RMSprop, {"alpha": 0.99, "eps": self._settings.rms_prop_eps})
        return Recipe(torch.optim.Adam, {"eps": 1e-5})

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        s = self._settings
        goal = Objective(False, math.inf, math.inf, s.ent_coef, s.vf_coef, s.normalize_advantage, math.inf)
        metrics = yield from self._descend(data, goal, n_epochs=1, batch_size=len(data.rows))
        return {name: value for name, value in metrics.items() if name not in ("approx_kl", "clip_fraction")}

    def _objective(
        self, minibatch: Minibatch, distribution: Distribution, value: Tensor, goal: Objective
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`kernels.policy_gradient.epoch` is the fused form."""
        log_prob, entropy = distribution.log_prob(minibatch.choices, minibatch.draws), distribution.entropy()
        advantage = standardised(minibatch.advantage) if goal.normalize_advantage else minibatch.advantage

        policy_loss = -(advantage * log_prob).mean()
        value_loss = (value - minibatch.returns).square().mean()
        entropy_loss = log_prob.mean() if entropy is None else -entropy.mean()

        loss = policy_loss + goal.ent_coef * entropy_loss + goal.vf_coef * value_loss
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy_loss": entropy_loss}
