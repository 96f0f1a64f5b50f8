"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

import dataclasses

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.continuous import ContinuousAlgorithm, ContinuousSettings
from rollick.learning.batches import ReplayBatch
from rollick.learning.schedules import Schedule
from rollick.networks.continuous import DeterministicPolicy
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class TD3Settings(ContinuousSettings):
    """The settings of `TD3`."""

    learning_rate: Schedule = ContinuousSettings.with_default("learning_rate", 1e-3)
    policy_delay: int = setting(
        2, checks.whole(), "How many gradient steps the critics take for each one of the actor network.", live=True
    )
    target_policy_noise: float = setting(
        0.2, checks.real(), "The standard deviation of the noise on a target's action.", live=True
    )
    target_noise_clip: float = setting(
        0.5, checks.real(), "The noise on a target's action is clipped to plus or minus this.", live=True
    )


class TD3(ContinuousAlgorithm[DeterministicPolicy], TD3Settings):
    """TD3, with SB3's settings and defaults. As there, it explores only through the action noise that you give."""

    name_in_files = "TD3"
    policy_base = DeterministicPolicy

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """The squared errors from `reward + discount * min Q_target(next, a)`, where a is the target's, with noise."""
        with torch.no_grad():
            action = self.smoothed_action(self.policy.action(batch.next, target=True), batch)
            next_value = self.policy.q_values(batch.next, action, target=True).amin(0)
        return self.critics_squared_error(batch, next_value)

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """The mean of `-Q(state, actor(state))`, by the first critic."""
        policy = self.policy
        values = policy.q_values(batch, policy.action(batch), count=1)
        return -values.mean()

    def train_step(self, batch: ReplayBatch) -> None:
        """Step the critics. Every `policy_delay` steps, step the actor network too, and have the targets follow."""
        policy = self.policy
        self.record_and_minimize("critic", self.critic_loss(batch))
        if self.is_actor_due():
            self.record_and_minimize("actor", self.actor_loss(batch))
            policy.actor_target.follow(policy.actor, self.now("tau"))
            policy.critic_target.follow(policy.critic, self.now("tau"))

    def smoothed_action(self, action: Tensor, batch: ReplayBatch) -> Tensor:
        """A target's action `[B, reals]` with clipped normal noise, within [-1, 1]."""
        noise = self.now("target_policy_noise") * batch.normal(action.shape[1])
        limit = self.now("target_noise_clip")
        return (action + noise.clamp(-limit, limit)).clamp(-1, 1)

    def is_actor_due(self) -> bool:
        """Whether the present gradient step trains the actor network."""
        return self.every(self._settings.policy_delay)
