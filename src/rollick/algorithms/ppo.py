"""Proximal policy optimisation (Schulman et al., 2017).

Each round collects `n_steps` (2,048) steps of every environment. A row's advantage is the sum over the later steps of
its episode of `(gamma * gae_lambda)^k * (reward + gamma * next value - value)`, with 0.99 and 0.95, and its return is
that plus its value. Then `train_step` is called for each minibatch of `n_epochs` shuffled passes over the rows. The
optimiser is Adam with an epsilon of 1e-5, and gradients are clipped to `max_grad_norm` (0.5). `vf_coef` is 0.5, and
`ent_coef` 0.

This file has PPO's own settings and its gradient step. Four others have the details:

- `learning/rollout_source.py`: one update, from a rollout to its minibatches.
- `learning/losses.py`: the terms of the loss.
- `networks/actor_critic.py`: the networks.
- `algorithms/algorithm.py`: `now`, `record`, `stop_if` and `minimize`, through which a step reaches its engine.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.on_policy import OnPolicyAlgorithm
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

_width = checks.scheduled(checks.positive)


@dataclasses.dataclass(kw_only=True)
class PPOSettings(PolicyGradientSettings, CriticInputSettings):
    """The settings of `PPO`."""

    batch_size: int = setting(64, checks.whole(), "The rows in a minibatch. For a policy with memory, 128.", live=True)
    n_epochs: int = setting(10, checks.whole(), "The passes over each rollout.", live=True)
    clip_range: Schedule = setting(
        0.2, _width, "The probability ratio is clipped to 1 plus or minus this. It may be a schedule.", live=True
    )
    clip_range_vf: Schedule | None = setting(
        None, checks.optional(_width), "How far a value may move in an update. It may be a schedule.", live=True
    )
    target_kl: float | None = setting(
        None,
        checks.optional(checks.positive),
        "An update ends early once the approximate KL exceeds 1.5 times this.",
        live=True,
    )

    @classmethod
    def implied_by_memory(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults of sb3-contrib's `RecurrentPPO`."""
        if given.get("bound") is None:
            return {"batch_size": 128, "n_steps": 128}
        return {"batch_size": 128}


class PPO(OnPolicyAlgorithm, PPOSettings):
    """Proximal policy optimisation, with SB3's settings and defaults.

    Args:
        policy: A name such as "MlpPolicy", or a policy class. With an LSTM or GRU, `n_steps` and `batch_size` are 128
            by default, as in sb3-contrib.
        env: An id, a factory, an instance, a list of these, or an environment that is already batched. It may be
            left out here and given to `learn`.
    """

    name_in_files = "PPO"

    def make_source(self, learner: Learner[ActorCritic]) -> RolloutSource:
        """`n_epochs` shuffled passes over each rollout, in minibatches of `batch_size` rows.

        Unless a setting of fine-tuning is given, this source is a plain `RolloutSource`.
        """
        settings = learner.settings_as(PPOSettings)
        return FineTuningSource(
            learner,
            passes=lambda n_rows: Passes(settings.n_epochs, settings.batch_size),
            logged_settings=("clip_range", "clip_range_vf"),
        )

    def loss(self, batch: RolloutBatch) -> Tensor:
        """The clipped surrogate, plus `vf_coef` times the values' squared error, less `ent_coef` times the entropy."""
        distribution, value = self.outputs(batch)  # `self.policy(batch)`, worked out once for a step
        log_prob = distribution.log_prob(batch.actions)
        advantage = self.normalized(batch.advantages)  # standardised, if `normalize_advantage` is on

        ratio = (log_prob - batch.old_log_prob).exp()
        policy_loss, clip_fraction = losses.clipped_surrogate(ratio, advantage, self.now("clip_range"))
        self.record("policy_gradient_loss", policy_loss)
        self.record("clip_fraction", clip_fraction)

        if self.setting_is_given("clip_range_vf"):
            reach = self.now("clip_range_vf")
            value = batch.old_values + (value - batch.old_values).clamp(-reach, reach)
        value_loss = losses.squared_error(value, batch.returns)
        entropy_loss = losses.negative_entropy(distribution.entropy(), log_prob)
        self.record("value_loss", value_loss)
        self.record("entropy_loss", entropy_loss)

        return policy_loss + self.now("ent_coef") * entropy_loss + self.now("vf_coef") * value_loss

    def train_step(self, batch: RolloutBatch) -> None:
        """Take one step down `loss`, unless the policy has already moved beyond `target_kl`."""
        loss = single("The result of loss", self.loss(batch))
        distribution, _ = self.outputs(batch)
        if self._settings.reference_kl_coef:  # in fine-tuning
            loss = loss + reference_penalty(self.parts.learner, batch, distribution)
        self.record("loss", loss)

        with torch.no_grad():
            kl = losses.approximate_kl(distribution.log_prob(batch.actions) - batch.old_log_prob)
        if self.setting_is_given("target_kl"):
            kl = self.parts.learner.ranks.mean(kl)  # all ranks must stop together
            self.record("approx_kl", kl)
            self.stop_if((kl > 1.5 * self.now("target_kl")) & (kl < math.inf))  # an infinite one is an error
        else:
            self.record("approx_kl", kl)
        self.minimize(loss)
