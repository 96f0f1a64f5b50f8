"""Rainbow (Hessel et al., 2018)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rollick.algorithms.dqn import DQN, DQNSettings


@dataclasses.dataclass(kw_only=True)
class RainbowSettings(DQNSettings):
    """The settings of `Rainbow`: those of DQN, with other defaults."""

    double_q: bool = DQNSettings.with_default("double_q", True)
    dueling: bool = DQNSettings.with_default("dueling", True)
    prioritized_replay: bool = DQNSettings.with_default("prioritized_replay", True)
    n_steps: int = DQNSettings.with_default("n_steps", 3)
    noisy: bool = DQNSettings.with_default("noisy", True)
    n_atoms: int = DQNSettings.with_default("n_atoms", 51)
    exploration_initial_eps: float = DQNSettings.with_default("exploration_initial_eps", 0.0)
    exploration_final_eps: float = DQNSettings.with_default("exploration_final_eps", 0.0)

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("noisy", True):
            return {}
        return {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05}  # something else has to explore


class Rainbow(DQN, RainbowSettings):
    """`DQN` with all of its options on: double Q, dueling, priorities, 3-step returns, noisy layers and C51."""

    name_in_files = "Rainbow"
