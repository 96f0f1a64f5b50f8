"""One agent's observation space and action space."""

from dataclasses import dataclass
from functools import cached_property

from gymnasium import spaces

from rollick.errors import ConfigError
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Space, Tree

MASK_KEY = "action_mask"
CENTRAL_STATE = "central_state"
"""The column that holds what a central critic sees of a game."""


def has_mask(observation_space: Space) -> bool:
    """Whether observations carry the action mask, as the `"action_mask"` entry of a Dict."""
    return isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces


@dataclass(frozen=True)
class Spec:
    """One agent's spaces.

    Attributes:
        masked: Whether observations come with an action mask.
        state_space: If they come with a game's central state, the space of that.
    """

    observation_space: Space
    action_space: Space
    masked: bool = False
    state_space: Space | None = None

    def __post_init__(self) -> None:
        _ = self.obs, self.action  # an unsupported space is refused here

    @cached_property
    def obs(self) -> Tree:
        """The leaves of an observation."""
        return Tree.of_space(self.observation_space, "obs")

    @cached_property
    def state(self) -> Tree | None:
        """The leaves of the central state, if there is one."""
        return None if self.state_space is None else Tree.of_space(self.state_space, CENTRAL_STATE)

    @cached_property
    def action(self) -> ActionSpec:
        """The leaves of an action, with its choices and real numbers."""
        return ActionSpec(self.action_space)

    def difference(self, other: "Spec") -> str | None:
        """How `other` differs from this spec, in words that follow "has". None if the two are alike.

        A central state that only `other` has is no difference, since whoever has this spec doesn't read it.
        """
        # Dict spaces compare equal in any order, but the order decides what a weight or a mask entry means.
        if other.observation_space != self.observation_space or other.obs != self.obs:
            return f"the observation space {other.observation_space} instead of {self.observation_space}"
        if other.action_space != self.action_space or other.action.tree != self.action.tree:
            return f"the action space {other.action_space} instead of {self.action_space}"
        if other.masked != self.masked:
            return "an action mask where none is expected" if other.masked else "no action mask"
        if self.state_space is not None and other.state_space is None:
            return "no central state, which a Sampler records only with central_state=True"
        if self.state_space is not None and (other.state_space != self.state_space or other.state != self.state):
            return f"the central state {other.state_space} instead of {self.state_space}"
        return None

    def require(self, other: "Spec", who: str, remedy: str) -> None:
        """Raise a `ConfigError` if `other` differs from this spec. `who` names the owner of `other`."""
        difference = self.difference(other)
        if difference is not None:
            raise ConfigError(f"{who} has {difference}. {remedy}")
