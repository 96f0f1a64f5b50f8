"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.continuous import Continuous, ContinuousSettings
from rollick.learning.batches import ReplayBatch
from rollick.networks.continuous import DeterministicPolicy
from rollick.settings import setting


@dataclasses.dataclass(kw_only=True)
class TD3Settings(ContinuousSettings):
    learning_rate: Any = ContinuousSettings.with_default("learning_rate", 1e-3)
    policy_delay: int = setting(2, checks.whole(), "Steps of the critics for each of the actor.", live=True)
    target_policy_noise: float = setting(0.2, checks.real(), "The deviation of noise on the next action.", live=True)
    target_noise_clip: float = setting(0.5, checks.real(), "The limit of that noise.", live=True)


class TD3(Continuous):
    """TD3, with SB3's settings and defaults. As there, it explores only through the action noise that you give."""

    algorithm_name = "TD3"
    settings_class: ClassVar[type[ContinuousSettings]] = TD3Settings
    policy_base = DeterministicPolicy

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """The squared errors from `reward + discount * min Q_target(next, a)`, where a is the target's, with noise."""
        with torch.no_grad():
            action = self._smoothed(self.policy.action(batch.next, target=True), batch)
            value = self.policy.q_values(batch.next, action, target=True).amin(0)
        return self._squared_errors(batch, value)

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """The mean of `-Q(state, actor(state))`, by the first critic."""
        policy = self.policy
        return -policy.critic(policy.encoded_inputs(batch), policy.action(batch), count=1).mean()  # type: ignore[no-any-return]

    def train_step(self, batch: ReplayBatch) -> None:
        """A step of the critics. Every `policy_delay` steps, one of the actor too, and the targets follow."""
        policy = self.policy
        self._step_group("critic", self.critic_loss(batch))
        if self._moves_actor():
            self._step_group("actor", self.actor_loss(batch))
            policy.actor_target.follow(policy.actor, self.now("tau"))
            policy.critic_target.follow(policy.critic, self.now("tau"))

    def _smoothed(self, action: Tensor, batch: ReplayBatch) -> Tensor:
        noise, limit = self.now("target_policy_noise") * batch.normal(action.shape[1]), self.now("target_noise_clip")
        return (action + noise.clamp(-limit, limit)).clamp(-1, 1)

    def _moves_actor(self) -> bool:
        return self.every(self.policy_delay)
