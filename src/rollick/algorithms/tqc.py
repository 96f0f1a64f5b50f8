"""Truncated quantile critics (Kuznetsov et al., 2020)."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.sac import SAC, SACSettings
from rollick.errors import ConfigError
from rollick.learning.batches import ReplayBatch
from rollick.learning.losses import quantile_huber
from rollick.networks.continuous import QuantileCriticPolicy, QuantileCriticSettings
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class TQCSettings(SACSettings):
    """The settings of `TQC`."""

    top_quantiles_to_drop_per_net: int = setting(
        2,
        checks.whole(0),
        "Targets pool all critics' quantiles, and drop the highest: this many times the number of critics.",
    )


class TQC(SAC, TQCSettings):
    """`SAC` with critics that learn quantiles of the return, with sb3-contrib's settings and defaults."""

    name_in_files = "TQC"
    policy_base = QuantileCriticPolicy
    if TYPE_CHECKING:

        @property  # type: ignore[misc]
        def policy(self) -> QuantileCriticPolicy: ...  # type: ignore[override]

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """The quantile Huber loss from `reward + discount * (z - weight * log_prob(a))`.

        The z are the quantiles of all target critics for the next state and a fresh action a, without the highest.
        """
        policy = self.policy
        with torch.no_grad():
            action, log_prob = policy.sample(batch.next)
            next_quantiles = policy.quantiles(batch.next, action, target=True)
            _, n_critics, n_quantiles = next_quantiles.shape
            n_kept = n_critics * (n_quantiles - self._settings.top_quantiles_to_drop_per_net)
            kept = next_quantiles.flatten(1).sort().values[:, :n_kept]
            next_values = kept - self.entropy_weight() * log_prob[:, None]
            targets = batch.rewards[:, None] + batch.discounts[:, None] * next_values
        assert isinstance(batch.actions, Tensor)
        losses = quantile_huber(policy.quantiles(batch, batch.actions), targets).mean((1, 2))
        batch.set_errors(losses)
        return (batch.weights * losses).mean()

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """The mean of `weight * log_prob(a) - Q(state, a)` for a fresh action a. Q is the mean of all quantiles."""
        action, log_prob = self.fresh_action(batch)
        return (self.entropy_weight() * log_prob - self.policy.quantiles(batch, action).mean((1, 2))).mean()

    def check_settings_for(self, has_memory: bool) -> None:
        super().check_settings_for(has_memory)
        networks = self._policy_settings()
        assert isinstance(networks, QuantileCriticSettings)
        n_dropped = self._settings.top_quantiles_to_drop_per_net
        if n_dropped >= networks.n_quantiles:
            raise ConfigError(
                f"top_quantiles_to_drop_per_net={n_dropped} leaves none of n_quantiles={networks.n_quantiles} for the "
                "targets. Drop fewer, or raise n_quantiles in policy_kwargs."
            )
