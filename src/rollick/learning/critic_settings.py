"""The settings that let a critic see more than the actor network does."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rollick import checks
from rollick.learning.settings import ModelSettings
from rollick.settings import setting


def _keys(name: str, value: Any) -> tuple[str, ...]:
    keys = [value] if isinstance(value, str) else value
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) and key for key in keys):
        raise checks.refuse(name, value, "a list of the observation's keys, such as ['velocity', 'robot/mass']")
    return tuple(keys)


@dataclasses.dataclass(kw_only=True)
class CriticInputSettings(ModelSettings):
    """A further base for the settings of an algorithm that has a critic beside its actor network."""

    central_critic: bool = setting(
        False, checks.flag, "In a game, the critic also sees env.state(), or else all agents' observations."
    )
    critic_only_keys: Sequence[str] = setting(
        (), _keys, "Keys of the observation that only the critic sees. 'robot/mass' is a nested one."
    )

    def for_sampler(self) -> dict[str, Any]:
        arguments = super().for_sampler()
        if self.central_critic:
            arguments["central_state"] = True
        return arguments
