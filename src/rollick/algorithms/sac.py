"""Soft actor-critic (Haarnoja et al., 2018)."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.continuous import ContinuousAlgorithm, ContinuousSettings, ContinuousSource
from rollick.engines.optimisers import OptimiserSpec
from rollick.learning.batches import ReplayBatch
from rollick.learning.learner import Learner
from rollick.learning.replay_source import ReplaySource
from rollick.networks.continuous import SquashedPolicy
from rollick.settings import setting
from rollick.spaces.spec import Spec


def _first_weight(ent_coef: str) -> float:
    """The weight of the entropy that "auto" or "auto_0.1" starts from. NaN for any other text."""
    if ent_coef == "auto":
        return 1.0
    try:
        return float(ent_coef.removeprefix("auto_")) if ent_coef.startswith("auto_") else math.nan
    except ValueError:
        return math.nan


def _ent_coef(name: str, value: object) -> float | str:
    if not isinstance(value, str):
        return checks.real()(name, value)
    if not 0 < _first_weight(value) < math.inf:
        raise checks.refuse(name, value, "a number, 'auto', or 'auto_0.1' to learn it from 0.1")
    return value


def _target_entropy(name: str, value: object) -> float | str:
    if isinstance(value, str):
        return checks.one_of("auto")(name, value)
    return checks.real(-math.inf)(name, value)


@dataclasses.dataclass(kw_only=True)
class EntropySettings(ContinuousSettings):
    """The settings that SAC, TQC and CrossQ share."""

    ent_coef: float | str = setting(
        "auto", _ent_coef, "The entropy's weight. 'auto' learns it, starting at 1, and 'auto_0.1' starts at 0.1."
    )
    target_entropy: float | str = setting(
        "auto",
        _target_entropy,
        "The entropy that a learnt ent_coef aims at. 'auto' is minus the action's dimension.",
    )
    policy_delay: int = setting(
        1, checks.whole(), "How many gradient steps the critics take for each one of the actor network.", live=True
    )
    use_sde: bool = setting(False, checks.flag, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: int = setting(
        -1, checks.period, "The steps between draws of gSDE's noise. With -1, it is drawn once for each rollout."
    )
    use_sde_at_warmup: bool = setting(
        False, checks.flag, "Before learning starts, explore with gSDE and not with random actions."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_sde:
            self.require_defaults(["sde_sample_freq", "use_sde_at_warmup"], "use_sde=True")
        if not isinstance(self.ent_coef, str):
            self.require_defaults(["target_entropy"], "ent_coef='auto'")

    def sde_period(self) -> int:
        """The steps between draws of gSDE's noise, or -1 if only an update brings new noise."""
        if self.sde_sample_freq == -1 and self.use_sde_at_warmup and isinstance(self.train_freq, int):
            return self.train_freq  # in the warm-up, no update marks the end of a rollout
        return self.sde_sample_freq


@dataclasses.dataclass(kw_only=True)
class SACSettings(EntropySettings):
    """The settings of `SAC`."""

    target_update_interval: int = setting(1, checks.whole(), "The gradient steps between target updates.", live=True)


class SAC(ContinuousAlgorithm[SquashedPolicy], SACSettings):
    """Soft actor-critic, with SB3's settings and defaults."""

    name_in_files = "SAC"
    policy_base = SquashedPolicy

    def entropy_weight(self) -> Tensor:
        """The present weight of the entropy, learnt or given, as a tensor of one number without a gradient."""
        if self._learns_weight:
            return self.policy.log_ent_coef.detach().exp()[0]
        return self.now("ent_coef")

    def fresh_action(self, batch: ReplayBatch) -> tuple[Tensor, Tensor]:
        """The action that `actor_loss` is about, and its log-probability. It is drawn once for a batch."""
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
            lowest_value = self.policy.q_values(batch.next, action, target=True).amin(0)
            next_value = lowest_value - self.entropy_weight() * log_prob
        return 0.5 * self.critics_squared_error(batch, next_value)

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """The mean of `weight * log_prob(a) - min Q(state, a)`, for a fresh action a."""
        action, log_prob = self.fresh_action(batch)
        return (self.entropy_weight() * log_prob - self.policy.q_values(batch, action).amin(0)).mean()

    def train_step(self, batch: ReplayBatch) -> None:
        """Step the critics, and every `policy_delay` steps the actor network and the entropy's weight too.

        Last, the targets follow.
        """
        self.record("ent_coef", self.entropy_weight())
        self.record_and_minimize("critic", self.critic_loss(batch))
        if self.every(self._settings.policy_delay):
            self._step_actor_and_weight(batch)
        self._move_targets()

    def _step_actor_and_weight(self, batch: ReplayBatch) -> None:
        policy = self.policy
        _, log_prob = self.fresh_action(batch)
        self.record_and_minimize("actor", self.actor_loss(batch))
        if self._learns_weight:
            target = self._settings.target_entropy
            if isinstance(target, str):
                target = -policy.space_spec.action.n_reals
            self.record_and_minimize("ent_coef", -(policy.log_ent_coef * (log_prob.detach() + target)).mean())

    def _move_targets(self) -> None:
        if self.every(self._settings.target_update_interval):
            self.policy.critic_target.follow(self.policy.critic, self.now("tau"))

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        groups = dict(super().parameter_groups())
        if self._learns_weight:
            groups["ent_coef"] = [self.policy.log_ent_coef]
        return groups

    def optimiser_for(self, group: str | None = None) -> OptimiserSpec:
        if group == "ent_coef":
            return OptimiserSpec(torch.optim.Adam, {})
        return super().optimiser_for(group)

    def build_for(self, spec: Spec) -> None:
        super().build_for(spec)
        ent_coef = self._settings.ent_coef
        if isinstance(ent_coef, str):
            self.policy.log_ent_coef.data.fill_(math.log(_first_weight(ent_coef)))

    def make_source(self, learner: Learner[SquashedPolicy]) -> ReplaySource:
        return ContinuousSource(learner, warms_up_at_random=not self._settings.use_sde_at_warmup)

    @property
    def _learns_weight(self) -> bool:
        return isinstance(self._settings.ent_coef, str)
