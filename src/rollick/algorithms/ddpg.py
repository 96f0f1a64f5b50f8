"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import dataclasses
from typing import Any

from rollick.algorithms.continuous import ContinuousSettings
from rollick.algorithms.td3 import TD3
from rollick.kernels import continuous as fused
from rollick.networks.continuous import OneCriticPolicy


@dataclasses.dataclass(kw_only=True)
class DDPGSettings(ContinuousSettings):
    learning_rate: Any = ContinuousSettings.with_default("learning_rate", 1e-3)


class DDPG(TD3):
    """DDPG, with SB3's settings and defaults: `TD3` with one critic, no delay and no noise on the next action."""

    _algorithm = "DDPG"
    _settings_class = DDPGSettings
    _policy_class = OneCriticPolicy

    def _fused_recipe(self) -> fused.Recipe:
        return fused.Recipe(False, self._settings.tau, 1, 1, 0.0, 0.0, False, 0.0, 0.0)
