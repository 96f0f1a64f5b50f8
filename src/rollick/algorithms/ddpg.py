"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import dataclasses
from typing import Any

from torch import Tensor

from rollick.algorithms.continuous import ContinuousSettings
from rollick.algorithms.td3 import TD3
from rollick.learning.batches import ReplayBatch
from rollick.networks.continuous import OneCriticPolicy


@dataclasses.dataclass(kw_only=True)
class DDPGSettings(ContinuousSettings):
    learning_rate: Any = ContinuousSettings.with_default("learning_rate", 1e-3)


class DDPG(TD3):
    """DDPG, with SB3's settings and defaults: `TD3` with one critic, no delay and no noise on the next action."""

    algorithm_name = "DDPG"
    settings_class = DDPGSettings
    policy_base = OneCriticPolicy

    def _smoothed(self, action: Tensor, batch: ReplayBatch) -> Tensor:
        return action

    def _moves_actor(self) -> bool:
        return True
