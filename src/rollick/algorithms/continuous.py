"""What SAC, TD3 and DDPG share: real actions within bounds, action noise, and the critics' errors."""

import copy
import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from rollick import checks
from rollick.algorithms.algorithm import single
from rollick.algorithms.off_policy import OffPolicyAlgorithm, OffPolicySettings
from rollick.errors import ConfigError
from rollick.experience.table import Table
from rollick.kernels import acting
from rollick.learning.batches import ReplayBatch
from rollick.networks.action_noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise, check_noise
from rollick.settings import setting
from rollick.spaces.spec import Spec
from rollick.training.callbacks import Stepwise, Update
from rollick.training.model import NewRows, unfit_actions

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


@dataclasses.dataclass(kw_only=True)
class ContinuousSettings(OffPolicySettings):
    action_noise: Any = setting(None, check_noise, "A NormalActionNoise or an OrnsteinUhlenbeckActionNoise.")
    noise_type: str | None = setting(None, checks.optional(checks.one_of(*_NOISES)), "The same, by name.")
    noise_std: float | None = setting(None, checks.optional(checks.real()), "The deviation of that noise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.noise_type is None) != (self.noise_std is None) or (self.noise_type and self.action_noise):
            raise ConfigError("Give either action_noise, or both noise_type and noise_std.")

    def noise(self) -> ActionNoise | None:
        return self.action_noise if self.noise_type is None else _NOISES[self.noise_type](0.0, self.noise_std)  # type: ignore[no-any-return]


class Continuous(OffPolicyAlgorithm):
    _called_hooks = ("critic_loss", "actor_loss", "train_step")

    @abstractmethod
    def critic_loss(self, batch: ReplayBatch) -> Tensor: ...

    @abstractmethod
    def actor_loss(self, batch: ReplayBatch) -> Tensor: ...

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {"critic": self.policy.critic_parameters(), "actor": self.policy.actor_parameters()}

    def _step_group(self, group: str, loss: Tensor) -> None:
        loss = single(f"The result of {group}_loss", loss)
        self.record(f"{group}_loss", loss)
        self.minimize(loss, group)

    def _squared_errors(self, batch: ReplayBatch, next_value: Tensor) -> Tensor:
        """The sum over the critics of their mean squared errors, for these values of the next states."""
        errors = self.policy.q_values(batch, batch.actions) - (batch.rewards + batch.discounts * next_value)
        batch.set_errors(errors.detach().abs().mean(0))
        return (batch.weights * errors.square()).mean(1).sum()  # type: ignore[no-any-return]

    def _check_spec(self, spec: Spec) -> None:
        if spec.action.n_options or any(leaf.dtype.kind != "f" for leaf in spec.action.tree.leaves):
            raise unfit_actions(self.algorithm_name, "a Box action space of floats", spec)
        if not spec.action.bounded:
            raise unfit_actions(self.algorithm_name, "finite bounds on its actions", spec)

    def _set_exploration(self) -> None:
        self.policy.action_head.acting_state[acting.EPSILON] = self._warming_up

    def _update(self, table: Table, share: NewRows) -> Stepwise[Update]:
        columns = self.policy.action_head.columns
        if "noise" in columns and "noise" not in table.layout.extras:  # another actor's rows, which had no such noise
            table = copy.copy(table)
            table.include({"noise": columns["noise"]})
        return super()._update(table, share)
