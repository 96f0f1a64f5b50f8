"""Soft actor-critic (Haarnoja et al., 2018)."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from rollick import checks
from rollick.algorithms.continuous import Continuous, ContinuousSettings
from rollick.algorithms.off_policy import Transitions
from rollick.kernels import acting
from rollick.kernels import continuous as fused
from rollick.networks.continuous import SquashedPolicy
from rollick.settings import setting
from rollick.training.optimisers import Recipe


def _ent_coef(name: str, value: Any) -> float | str:
    if not isinstance(value, str):
        return checks.real()(name, value)  # type: ignore[no-any-return]
    try:
        if value == "auto" or (value.startswith("auto_") and 0 < float(value[5:]) < math.inf):
            return value
    except ValueError:
        pass  # refused below
    raise checks.refuse(name, value, "a number, 'auto', or 'auto_0.1' to learn it from 0.1")


def _target_entropy(name: str, value: Any) -> float | str:
    return (checks.one_of("auto") if isinstance(value, str) else checks.real(-math.inf))(name, value)  # type: ignore[no-any-return]


@dataclasses.dataclass(kw_only=True)
class SACSettings(ContinuousSettings):
    ent_coef: Any = setting("auto", _ent_coef, "The entropy's weight. 'auto' learns it from 1, 'auto_0.1' from 0.1.")
    target_entropy: Any = setting("auto", _target_entropy, "What a learnt weight aims at. 'auto' is -1 for each real.")
    target_update_interval: int = setting(1, checks.whole(), "Gradient steps between target updates.", live=True)
    use_sde: bool = setting(False, checks.flag, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: int = setting(-1, checks.period, "Steps between draws of that noise; -1 for once a rollout.")
    use_sde_at_warmup: bool = setting(False, checks.flag, "Use that noise before learning starts, not random actions.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_sde:
            self.require_defaults(["sde_sample_freq", "use_sde_at_warmup"], "use_sde=True")
        if not isinstance(self.ent_coef, str):
            self.require_defaults(["target_entropy"], "ent_coef='auto'")

    def sde_period(self) -> int:
        """Every update brings new noise too, but in the warm-up no update marks the end of a rollout."""
        by_rollout = self.sde_sample_freq == -1 and self.use_sde_at_warmup and isinstance(self.train_freq, int)
        return int(self.train_freq if by_rollout else self.sde_sample_freq)


class SAC(Continuous):
    """Soft actor-critic, with SB3's settings and defaults."""

    _algorithm = "SAC"
    _settings_class = SACSettings
    _policy_class = SquashedPolicy

    def _set_up(self) -> None:
        super()._set_up()
        if isinstance(self._settings.ent_coef, str):
            self.policy.log_ent_coef.data.fill_(math.log(float(self._settings.ent_coef[5:] or 1)))
            self._add_optimiser("ent_coef", [self.policy.log_ent_coef], Recipe(torch.optim.Adam, {}))

    def _set_exploration(self) -> None:
        self.policy._conduct.knobs[acting.EPSILON] = self._warming_up and not self._settings.use_sde_at_warmup

    def _fused_recipe(self) -> fused.Recipe:
        s, learns = self._settings, isinstance(self._settings.ent_coef, str)
        aim = -float(self.policy._spec.action.n_reals) if s.target_entropy == "auto" else s.target_entropy
        return fused.Recipe(
            True, s.tau, 1, s.target_update_interval, 0.0, 0.0, learns, aim, 0.0 if learns else s.ent_coef
        )

    def _torch_step(self, drawn: Transitions, key: int) -> tuple[Tensor, dict[str, float]]:
        """`kernels.continuous.update` is the fused form."""
        policy, how, rate, count = self.policy, self._fused_recipe(), self._now("learning_rate"), self.num_updates
        ent_coef = policy.log_ent_coef.exp().item() if how.learns_temperature else how.ent_coef
        state, following = policy.inputs(drawn.batch), policy.inputs(drawn.following)

        with torch.no_grad():
            action, log_prob = policy._sample(following, self._normal(key, fused.NEXT_ACTION, drawn.reals))
            value = policy.critic_target.net(following, action).min(0).values - ent_coef * log_prob
        errors = policy.critic(state, self._unit_actions(drawn)) - (drawn.reward + drawn.discount * value)
        critic_loss = 0.5 * (drawn.weight * errors.square()).mean(1).sum()
        self._optimisers["critic"].step(critic_loss, rate, count)

        action, log_prob = policy._sample(state, self._normal(key, fused.FRESH_ACTION, drawn.reals))
        actor_loss = (ent_coef * log_prob - policy.critic(state, action).min(0).values).mean()
        self._optimisers["actor"].step(actor_loss, rate, count)

        metrics = {"critic_loss": critic_loss.item(), "actor_loss": actor_loss.item(), "ent_coef": ent_coef}
        if how.learns_temperature:
            ent_coef_loss = -(policy.log_ent_coef * (log_prob.detach() + how.target_entropy)).mean()
            self._optimisers["ent_coef"].step(ent_coef_loss, rate, count)
            metrics["ent_coef_loss"] = ent_coef_loss.item()
        if (count + 1) % how.targets_every == 0:
            policy.critic_target.follow(policy.critic, how.tau)
        return errors.abs().mean(0), metrics
