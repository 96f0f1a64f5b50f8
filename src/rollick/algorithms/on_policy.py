"""The base of algorithms that learn from each rollout and then drop it."""

import dataclasses

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.algorithm import Algorithm
from rollick.engines.optimisers import OptimiserSpec
from rollick.learning.batches import RolloutBatch
from rollick.learning.critic_settings import CriticInputSettings
from rollick.learning.learner import Learner
from rollick.learning.losses import standardised
from rollick.learning.rollout_source import Passes, RolloutSource
from rollick.learning.settings import OnPolicySettings
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.distributions import Distribution
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class EpochSettings(OnPolicySettings, CriticInputSettings):
    """The settings that a user's own on-policy algorithm starts with."""

    batch_size: int = setting(64, checks.whole(), "The rows in a minibatch.", live=True)
    n_epochs: int = setting(10, checks.whole(), "The passes over each rollout.", live=True)
    max_grad_norm: float = setting(0.5, checks.limit, "The gradient is clipped to this norm.", live=True)


class OnPolicyAlgorithm(Algorithm[ActorCritic], EpochSettings):
    """The base of an algorithm that learns from each rollout and then drops it. Define `loss(self, batch)`.

    The policy is an `ActorCritic`, and a batch is a `RolloutBatch`. Each rollout is passed through `n_epochs` times, in
    minibatches of `batch_size` rows, with Adam and `max_grad_norm`.
    """

    policy_base = ActorCritic

    def outputs(self, batch: RolloutBatch) -> tuple[Distribution, Tensor]:
        """`self.policy(batch)`, or its last result if that was worked out with the present weights."""
        outputs: tuple[Distribution, Tensor] = batch.recall(self.policy) or self.policy(batch)
        return outputs

    def normalized(self, advantages: Tensor) -> Tensor:
        """The advantages with mean 0 and deviation 1 if `normalize_advantage` is on, and else as they are."""
        return standardised(advantages) if self._settings.normalize_advantage else advantages

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        return OptimiserSpec(torch.optim.Adam, {"eps": 1e-5})

    def make_source(self, learner: Learner[ActorCritic]) -> RolloutSource:
        settings = learner.settings_as(EpochSettings)
        return RolloutSource(learner, passes=lambda n_rows: Passes(settings.n_epochs, settings.batch_size))
