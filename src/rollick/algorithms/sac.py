"""Soft actor-critic (Haarnoja et al., 2018)."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.continuous import Continuous, ContinuousSettings
from rollick.engines.optimisers import OptimiserSpec
from rollick.kernels import acting
from rollick.learning.batches import ReplayBatch
from rollick.networks.continuous import SquashedPolicy
from rollick.settings import setting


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

    algorithm_name = "SAC"
    settings_class = SACSettings
    policy_base = SquashedPolicy

    def entropy_weight(self) -> Tensor:
        """The present weight of the entropy, learnt or given, as a tensor of one number without a gradient."""
        return self.policy.log_ent_coef.detach().exp()[0] if self._learns_weight else self.now("ent_coef")

    def fresh_action(self, batch: ReplayBatch) -> tuple[Tensor, Tensor]:
        """The action that the actor's loss is about, and its log-probability. It is drawn once for a batch."""
        drawn: tuple[Tensor, Tensor] | None = batch.recall("fresh_action")
        if drawn is None:
            with torch.enable_grad():
                drawn = self.policy.sample(batch)
            batch.keep("fresh_action", drawn)
        return drawn

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """Half the squared errors from `reward + discount * (min Q_target(next, a) - weight * log_prob(a))`."""
        with torch.no_grad():
            action, log_prob = self.policy.sample(batch.next)
            value = self.policy.q_values(batch.next, action, target=True).amin(0) - self.entropy_weight() * log_prob
        return 0.5 * self._squared_errors(batch, value)

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """The mean of `weight * log_prob(a) - min Q(state, a)`, for a fresh action a."""
        action, log_prob = self.fresh_action(batch)
        return (self.entropy_weight() * log_prob - self.policy.q_values(batch, action).amin(0)).mean()  # type: ignore[no-any-return]

    def train_step(self, batch: ReplayBatch) -> None:
        """A step of the critics, then of the actor, then of the entropy's weight. Last, the targets follow."""
        policy = self.policy
        self.record("ent_coef", self.entropy_weight())
        self._step_group("critic", self.critic_loss(batch))
        _, log_prob = self.fresh_action(batch)
        self._step_group("actor", self.actor_loss(batch))
        if self._learns_weight:
            aim = -policy.space_spec.action.n_reals if self.target_entropy == "auto" else self.target_entropy
            self._step_group("ent_coef", -(policy.log_ent_coef * (log_prob.detach() + aim)).mean())
        if self.every(self.target_update_interval):
            policy.critic_target.follow(policy.critic, self.now("tau"))

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {
            **super().parameter_groups(),
            **({"ent_coef": [self.policy.log_ent_coef]} if self._learns_weight else {}),
        }

    @property
    def _learns_weight(self) -> bool:
        return isinstance(self._settings.ent_coef, str)

    def _group_recipe(self, group: str) -> OptimiserSpec:
        return OptimiserSpec(torch.optim.Adam, {}) if group == "ent_coef" else super()._group_recipe(group)

    def _set_up(self) -> None:
        super()._set_up()
        if self._learns_weight:
            self.policy.log_ent_coef.data.fill_(math.log(float(self._settings.ent_coef[5:] or 1)))

    def _set_exploration(self) -> None:
        self.policy.action_head.acting_state[acting.EPSILON] = self._warming_up and not self._settings.use_sde_at_warmup
