"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.on_policy import Experience
from rollick.algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings
from rollick.learning.batches import RolloutBatch
from rollick.networks.names import resolve_policy
from rollick.settings import setting
from rollick.training.callbacks import Stepwise

_width = checks.scheduled(checks.positive)


@dataclasses.dataclass(kw_only=True)
class PPOSettings(PolicyGradientSettings):
    batch_size: int = setting(64, checks.whole(), "The rows in a minibatch. With memory: 128.", live=True)
    n_epochs: int = setting(10, checks.whole(), "The passes over each rollout.", live=True)
    clip_range: Any = setting(0.2, _width, "How far the probability ratio may leave 1; or a schedule.", live=True)
    clip_range_vf: Any = setting(None, checks.optional(_width), "How far a value may move; or a schedule.", live=True)
    target_kl: float | None = setting(
        None, checks.optional(checks.positive), "An update ends when the KL passes 1.5 times this.", live=True
    )


class PPO(PolicyGradient):
    """Proximal policy optimisation, with SB3's settings and defaults. With an LSTM or GRU, `n_steps` and `batch_size`
    are 128 by default, as in sb3-contrib."""

    algorithm_name = "PPO"
    settings_class = PPOSettings

    def __init__(self, policy: str | type[nn.Module] = "MlpPolicy", env: Any = None, **settings: Any) -> None:
        if resolve_policy(policy, self.policy_base)[2] is not None:  # the defaults of sb3-contrib's RecurrentPPO
            settings = {"batch_size": 128} | ({"n_steps": 128} if settings.get("bound") is None else {}) | settings
        super().__init__(policy, env, **settings)

    def loss(self, batch: RolloutBatch) -> Tensor:
        """The clipped surrogate, with the value loss and the entropy bonus.

        With the ratio r of an action's probability to its old one, and the advantage A, the surrogate is the mean of
        `-min(r A, clip(r, 1 - clip_range, 1 + clip_range) A)`.
        """
        distribution, value = self.outputs(batch)
        log_prob = distribution.log_prob(batch.actions)
        advantage = self.normalized(batch.advantages)

        ratio = (log_prob - batch.old_log_prob).exp()
        clip_range = self.now("clip_range")
        held = ratio.clamp(1 - clip_range, 1 + clip_range)
        policy_loss = -torch.min(advantage * ratio, advantage * held).mean()
        self.record("policy_gradient_loss", policy_loss)
        self.record("clip_fraction", (held != ratio).float().mean())

        if self._is_set("clip_range_vf"):
            reach = self.now("clip_range_vf")
            value = batch.old_values + (value - batch.old_values).clamp(-reach, reach)
        value_loss = (value - batch.returns).square().mean()
        return self._with_other_terms(policy_loss, value_loss, distribution, log_prob)

    @torch.no_grad()
    def _before_minimizing(self, batch: RolloutBatch) -> None:
        log_ratio = self.outputs(batch)[0].log_prob(batch.actions) - batch.old_log_prob
        kl = (log_ratio.exp() - 1 - log_ratio).mean()
        if not self._is_set("target_kl"):
            self.record("approx_kl", kl)
            return
        kl = self._team.mean(kl)
        self.record("approx_kl", kl)
        self.stop_if((kl > 1.5 * self.now("target_kl")) & (kl < math.inf))  # an infinite one is an error

    def _train(self, data: Experience) -> Stepwise[dict[str, float]]:
        metrics = yield from super()._train(data)
        ranges = [name for name in ("clip_range", "clip_range_vf") if self._is_set(name)]
        return metrics | {name: self._now(name) for name in ranges}
