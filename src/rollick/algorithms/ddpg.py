"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import dataclasses
from typing import Any

from torch import Tensor

from rollick.algorithms.batches import ReplayBatch
from rollick.algorithms.continuous import ContinuousSettings
from rollick.algorithms.td3 import TD3
from rollick.networks.continuous import OneCriticPolicy


@dataclasses.dataclass(kw_only=True)
class DDPGSettings(ContinuousSettings):
    learning_rate: Any = ContinuousSettings.with_default("learning_rate", 1e-3)


class DDPG(TD3):
    """DDPG, with SB3's settings and defaults: `TD3` with one critic, no delay and no noise on the next action."""

    _algorithm = "DDPG"
    _settings_class = DDPGSettings
    _policy_class = OneCriticPolicy

    def _smoothed(self, action: Tensor, batch: ReplayBatch) -> Tensor:
        return action

    def _moves_actor(self) -> bool:
        return True
