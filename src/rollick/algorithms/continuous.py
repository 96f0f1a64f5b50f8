"""What SAC, TD3 and their kin share: real actions within limits, action noise, and the critics' errors."""

import copy
import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.off_policy import OffPolicyAlgorithm
from rollick.algorithms.spaces import has_only_floats, unfit_actions
from rollick.errors import ConfigError
from rollick.kernels.acting import EPSILON
from rollick.learning.batches import ReplayBatch
from rollick.learning.critic_settings import CriticInputSettings
from rollick.learning.learner import Learner
from rollick.learning.replay_source import ReplaySource
from rollick.learning.settings import OffPolicySettings
from rollick.learning.steps import single
from rollick.learning.updates import NewRows, Stepwise, Update
from rollick.networks.action_noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise, check_noise
from rollick.networks.continuous import ContinuousPolicy
from rollick.settings import setting
from rollick.spaces.spec import Spec

PolicyT = TypeVar("PolicyT", bound=ContinuousPolicy, covariant=True)

_NOISES: dict[str, type[ActionNoise]] = {
    "normal": NormalActionNoise,
    "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise,
}


@dataclasses.dataclass(kw_only=True)
class ContinuousSettings(OffPolicySettings, CriticInputSettings):
    """The settings that SAC, TD3 and their kin share."""

    action_noise: Any = setting(
        None, check_noise, "A NormalActionNoise or an OrnsteinUhlenbeckActionNoise, to explore with."
    )
    noise_type: str | None = setting(
        None, checks.optional(checks.one_of(*_NOISES)), "In place of action_noise: 'normal' or 'ornstein-uhlenbeck'."
    )
    noise_std: float | None = setting(
        None, checks.optional(checks.real()), "The standard deviation of the noise that noise_type names."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.noise_type is None) != (self.noise_std is None) or (self.noise_type and self.action_noise):
            raise ConfigError("Give either action_noise, or both noise_type and noise_std.")

    def noise(self) -> ActionNoise | None:
        """The noise on the actions, whichever way it was given."""
        if self.noise_type is not None and self.noise_std is not None:
            return _NOISES[self.noise_type](0.0, self.noise_std)
        given: ActionNoise | None = self.action_noise
        return given


class ContinuousSource(ReplaySource):
    """Replay for real actions. Before `learning_starts`, actions are uniform if `warms_up_at_random`."""

    def __init__(self, learner: Learner, warms_up_at_random: bool = True) -> None:
        super().__init__(learner)
        self._warms_up_at_random = warms_up_at_random

    def set_exploration(self) -> None:
        is_random = self._warms_up_at_random and self.is_warming_up
        self.learner.policy.action_head.acting_state[EPSILON] = 1.0 if is_random else 0.0

    def update(self, new: NewRows) -> Stepwise[Update]:
        columns = self.learner.policy.action_head.columns
        if "noise" in columns and "noise" not in new.table.layout.extras:  # another actor's rows had no such noise
            new = dataclasses.replace(new, table=copy.copy(new.table))
            new.table.include({"noise": columns["noise"]})
        return super().update(new)


class ContinuousAlgorithm(OffPolicyAlgorithm[PolicyT], ContinuousSettings):
    """The base of algorithms with an actor network for real actions, and critics of state and action."""

    called_hooks = ("critic_loss", "actor_loss", "train_step")

    @abstractmethod
    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """What the critics' step makes smaller: a tensor of one number."""

    @abstractmethod
    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """What the actor network's step makes smaller: a tensor of one number."""

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {"critic": self.policy.critic_parameters(), "actor": self.policy.actor_parameters()}

    def make_source(self, learner: Learner[PolicyT]) -> ReplaySource:
        return ContinuousSource(learner)

    def check_spaces(self, spec: Spec) -> None:
        if not has_only_floats(spec):
            raise unfit_actions(self.name_in_files, "a Box action space of floats", spec)
        if not spec.action.has_finite_limits:
            raise unfit_actions(self.name_in_files, "finite bounds on its actions", spec)

    def record_and_minimize(self, group: str, loss: Tensor) -> None:
        """Log a group's loss as "train/<group>_loss", and take a step of that group's optimiser down it."""
        loss = single(f"The result of {group}_loss", loss)
        self.record(f"{group}_loss", loss)
        self.minimize(loss, group)

    def critics_squared_error(self, batch: ReplayBatch, next_value: Tensor, values: Tensor | None = None) -> Tensor:
        """The sum over the critics of their mean squared errors, for the values `[B]` of the next states.

        `values` are the critics' values of the rows, `[critics, B]`, if the caller has them already.
        """
        if values is None:
            assert isinstance(batch.actions, Tensor)
            values = self.policy.q_values(batch, batch.actions)
        errors = values - (batch.rewards + batch.discounts * next_value)
        batch.set_errors(errors.detach().abs().mean(0))
        return (batch.weights * errors.square()).mean(1).sum()
