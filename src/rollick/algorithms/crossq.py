"""CrossQ (Bhatt et al., 2024)."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.sac import SAC, EntropySettings
from rollick.engines.optimisers import OptimiserSpec
from rollick.learning.batches import ReplayBatch
from rollick.learning.ranks import SINGLE_RANK
from rollick.learning.schedules import Schedule
from rollick.networks.continuous import RenormalisedPolicy
from rollick.networks.renorm import batch_statistics, running_statistics
from rollick.settings import setting
from rollick.training.attributes import absent


@dataclasses.dataclass(kw_only=True)
class CrossQSettings(EntropySettings):
    """The settings of `CrossQ`."""

    learning_rate: Schedule = EntropySettings.with_default("learning_rate", 1e-3)
    policy_delay: int = EntropySettings.with_default("policy_delay", 3)
    tau: float = setting(1.0, checks.share, "It must stay 1, since there is no target network.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_defaults(["tau"], "target networks, and CrossQ has none")
        if self.batch_size < 2:
            raise checks.refuse("batch_size", self.batch_size, "2 or more, for CrossQ to take a batch's variance")


class CrossQ(SAC, CrossQSettings):
    """`SAC` with batch renormalisation in place of target networks, with sb3-contrib's settings and defaults."""

    name_in_files = "CrossQ"
    policy_base = RenormalisedPolicy
    if TYPE_CHECKING:
        target_update_interval: int = absent()

        @property  # type: ignore[misc]
        def policy(self) -> RenormalisedPolicy: ...  # type: ignore[override]

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """Half the squared errors from `reward + discount * (min Q(next, a) - weight * log_prob(a))`.

        The critics take the rows and their next states as one batch, so both are normalised by the same statistics.
        """
        policy = self.policy
        with torch.no_grad():
            next_action, log_prob = policy.sample(batch.next)
        assert isinstance(batch.actions, Tensor)
        values, next_values = policy.joint_q_values(batch, batch.actions, batch.next, next_action)
        next_value = next_values.detach().amin(0) - self.entropy_weight() * log_prob
        return 0.5 * self.critics_squared_error(batch, next_value, values)

    def fresh_action(self, batch: ReplayBatch) -> tuple[Tensor, Tensor]:
        with batch_statistics(self.policy.actor):
            return super().fresh_action(batch)

    def train_step(self, batch: ReplayBatch) -> None:
        """SAC's step, without targets. Ranks that train in step then all take the mean of their running statistics."""
        super().train_step(batch)
        ranks = self.parts.learner.ranks
        if ranks is not SINGLE_RANK:
            for statistic in running_statistics(self.policy):
                statistic.copy_(ranks.mean(statistic))

    def _move_targets(self) -> None:
        return

    def default_optimiser(self, asked: type[torch.optim.Optimizer] | None) -> OptimiserSpec:
        kind = torch.optim.AdamW if asked is torch.optim.AdamW else torch.optim.Adam
        return OptimiserSpec(kind, {"betas": (0.5, 0.999)})
