"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.on_policy import OnPolicyAlgorithm
from rollick.engines.optimisers import OptimiserSpec
from rollick.learning import losses
from rollick.learning.batches import RolloutBatch
from rollick.learning.critic_settings import CriticInputSettings
from rollick.learning.fine_tuning import FineTuningSource, reference_penalty
from rollick.learning.learner import Learner
from rollick.learning.rollout_source import Passes, RolloutSource
from rollick.learning.schedules import Schedule
from rollick.learning.settings import PolicyGradientSettings
from rollick.learning.steps import single
from rollick.networks.actor_critic import ActorCritic
from rollick.settings import setting
from rollick.training.attributes import absent


@dataclasses.dataclass(kw_only=True)
class A2CSettings(PolicyGradientSettings, CriticInputSettings):
    """The settings of `A2C`."""

    learning_rate: Schedule = PolicyGradientSettings.with_default("learning_rate", 7e-4)
    n_steps: int = PolicyGradientSettings.with_default("n_steps", 5)
    gae_lambda: float = PolicyGradientSettings.with_default("gae_lambda", 1.0)
    normalize_advantage: bool = PolicyGradientSettings.with_default("normalize_advantage", False)
    use_rms_prop: bool = setting(True, checks.flag, "Use RMSprop, or else Adam.")
    rms_prop_eps: float = setting(1e-5, checks.positive, "RMSprop's epsilon.")


class A2C(OnPolicyAlgorithm, A2CSettings):
    """Advantage actor-critic, with SB3's settings and defaults: one gradient step on each whole rollout."""

    name_in_files = "A2C"
    default_log_interval = 100
    if TYPE_CHECKING:
        batch_size: int = absent()
        n_epochs: int = absent()

    def make_source(self, learner: Learner[ActorCritic]) -> RolloutSource:
        return FineTuningSource(learner, passes=lambda n_rows: Passes(n_epochs=1, batch_size=n_rows))

    def loss(self, batch: RolloutBatch) -> Tensor:
        """The mean of `-advantage * log_prob`, with the weighted value loss and entropy bonus."""
        distribution, value = self.outputs(batch)
        log_prob = distribution.log_prob(batch.actions)
        policy_loss = -(self.normalized(batch.advantages) * log_prob).mean()
        self.record("policy_loss", policy_loss)

        value_loss = losses.squared_error(value, batch.returns)
        entropy_loss = losses.negative_entropy(distribution.entropy(), log_prob)
        self.record("value_loss", value_loss)
        self.record("entropy_loss", entropy_loss)
        return policy_loss + self.now("ent_coef") * entropy_loss + self.now("vf_coef") * value_loss

    def train_step(self, batch: RolloutBatch) -> None:
        """Take one step down `loss`."""
        loss = single("The result of loss", self.loss(batch))
        if self._settings.reference_kl_coef:  # in fine-tuning
            loss = loss + reference_penalty(self.parts.learner, batch, self.outputs(batch)[0])
        self.record("loss", loss)
        self.minimize(loss)

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        if asked is torch.optim.RMSprop or (self._settings.use_rms_prop and asked is not torch.optim.Adam):
            return OptimiserSpec(torch.optim.RMSprop, {"alpha": 0.99, "eps": self._settings.rms_prop_eps})
        return super().default_optimiser(asked)

    def check_settings_for(self, has_memory: bool) -> None:
        super().check_settings_for(has_memory)
        if self.optimiser_for().kind is not torch.optim.RMSprop:
            self.parts.settings.require_defaults(["rms_prop_eps"], "RMSprop")
