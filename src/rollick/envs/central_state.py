"""What a central critic sees of a game: the result of `env.state()`, or else the observations of all agents."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollick.errors import ConfigError
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array, Leaf, Space, Tree

_OWN_STATE = "state()"


class CentralState:
    """Reads the central state of one PettingZoo game.

    A game that has a `state_space` gives its `state()`. For any other, the state is a dict: "observations" is a tuple
    in the order of `possible_agents`, and "present" says which of them are real. An absent agent's is blank.

    Attributes:
        space: The space of the state.
        is_games_own: Whether the state is the result of the game's `state()`.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        own_space = getattr(env, "state_space", None)
        self.is_games_own = own_space is not None
        self._trees: dict[Hashable, Tree] = {}
        self.space: Space
        if own_space is not None:
            self.space = own_space
            self._tree = _tree_of_state(own_space)
            return
        _warn_of_unused_state(env)
        by_agent = {name: env.observation_space(name) for name in env.possible_agents}
        self._trees = {name: Tree.of_space(space, "obs") for name, space in by_agent.items()}
        self.space = spaces.Dict(
            observations=spaces.Tuple(list(by_agent.values())), present=spaces.MultiBinary(len(by_agent))
        )

    def from_game(self) -> list[Array]:
        """Copies of the leaves of what the game's `state()` returns now."""
        return [leaf.copy() for leaf in self._tree.split(self._env.state(), _OWN_STATE)]

    def from_observations(self, observations: Mapping[Hashable, Any]) -> list[Array]:
        """The state's leaves, given the observations of the agents that are present. They are copied."""
        leaves: list[Array] = []
        for name, tree in self._trees.items():
            if name in observations:
                leaves += [leaf.copy() for leaf in tree.split(observations[name], f"the observation of {name!r}: obs")]
            else:
                leaves += map(Leaf.blank, tree.leaves)
        leaves.append(np.array([name in observations for name in self._trees]))
        return leaves


def _tree_of_state(space: Space) -> Tree:
    try:
        return Tree.of_space(space, CENTRAL_STATE)
    except ConfigError:
        raise ConfigError(
            f"A central critic reads the game's state(), but its state_space is {space!r:.120}. Use Gymnasium's Box, "
            "Discrete, MultiDiscrete and MultiBinary, nested in Dict and Tuple."
        ) from None


def _warn_of_unused_state(env: Any) -> None:
    """Warn of a game that defines `state()`, and doesn't say what that returns."""
    method = getattr(type(env.unwrapped), "state", None)
    if callable(method) and not method.__module__.startswith("pettingzoo.utils."):
        warnings.warn(
            "The game has a state() but no state_space, so the central critic sees all agents' observations instead. "
            "To have it see state(), set self.state_space in the game's constructor.",
            stacklevel=1,
        )
