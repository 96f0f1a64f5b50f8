"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import dataclasses
from typing import TYPE_CHECKING

from torch import Tensor

from rollick.algorithms.continuous import ContinuousSettings
from rollick.algorithms.td3 import TD3
from rollick.learning.batches import ReplayBatch
from rollick.learning.schedules import Schedule
from rollick.networks.continuous import OneCriticPolicy
from rollick.training.attributes import absent


@dataclasses.dataclass(kw_only=True)
class DDPGSettings(ContinuousSettings):
    """The settings of `DDPG`."""

    learning_rate: Schedule = ContinuousSettings.with_default("learning_rate", 1e-3)


class DDPG(TD3, DDPGSettings):
    """DDPG, with SB3's settings and defaults: `TD3` with one critic, no delay and no noise on the next action."""

    name_in_files = "DDPG"
    policy_base = OneCriticPolicy
    if TYPE_CHECKING:
        policy_delay: int = absent()
        target_policy_noise: float = absent()
        target_noise_clip: float = absent()

    def smoothed_action(self, action: Tensor, batch: ReplayBatch) -> Tensor:
        return action

    def is_actor_due(self) -> bool:
        return True
