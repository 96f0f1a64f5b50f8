"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.continuous import Continuous, ContinuousSettings
from rollick.algorithms.off_policy import Transitions
from rollick.kernels import continuous as fused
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

    _algorithm = "TD3"
    _settings_class: ClassVar[type[ContinuousSettings]] = TD3Settings
    _policy_class = DeterministicPolicy

    def _fused_recipe(self) -> fused.Recipe:
        s = self._settings
        smoothing = (s.target_policy_noise, s.target_noise_clip)
        return fused.Recipe(False, s.tau, s.policy_delay, s.policy_delay, *smoothing, False, 0.0, 0.0)

    def _torch_step(self, drawn: Transitions, key: int) -> tuple[Tensor, dict[str, float]]:
        """`kernels.continuous.update` is the fused form."""
        policy, how, rate, count = self.policy, self._fused_recipe(), self._now("learning_rate"), self.num_updates
        state, following = policy.inputs(drawn.batch), policy.inputs(drawn.following)

        with torch.no_grad():
            noise = how.target_noise * self._normal(key, fused.NEXT_ACTION, drawn.reals)
            action = policy.actor_target.net(following)[0].tanh() + noise.clamp(-how.noise_clip, how.noise_clip)
            value = policy.critic_target.net(following, action.clamp(-1, 1)).min(0).values
        errors = policy.critic(state, self._unit_actions(drawn)) - (drawn.reward + drawn.discount * value)
        critic_loss = (drawn.weight * errors.square()).mean(1).sum()
        self._optimisers["critic"].step(critic_loss, rate, count)

        metrics = {"critic_loss": critic_loss.item()}
        if (count + 1) % how.actor_every == 0:
            actor_loss = -policy.critic(state, policy.actor(state)[0].tanh(), count=1).mean()
            self._optimisers["actor"].step(actor_loss, rate, count)
            policy.actor_target.follow(policy.actor, how.tau)
            policy.critic_target.follow(policy.critic, how.tau)
            metrics["actor_loss"] = actor_loss.item()
        return errors.abs().mean(0), metrics
