"""What it takes to bring an environment back without pickle: how its episode began, and the actions since."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollick.spaces.tree import Array


class EnvSnapshot(NamedTuple):
    """An environment at the end of a bound. It holds only what a file can."""

    start: int | Mapping[str, Any] | None  # the seed of the reset, or the random state before it; None if not logged
    moves: int
    actions: list[bytearray]  # each agent's, as they are stored
    known: list[int]  # how many bytes before these the reader has from earlier memories
    random_state: Mapping[str, Any]
    own_state: Any  # from an environment that has `get_state`

    def after(self, earlier: "EnvSnapshot | None") -> "EnvSnapshot":
        """The whole memory, given the one that was reported last. That one is used up."""
        if earlier is None or not any(self.known):
            return self
        for log, known, news in zip(earlier.actions, self.known, self.actions, strict=True):
            log[known:] = news
        return self._replace(actions=earlier.actions, known=[0] * len(self.known))


class Journal:
    """The log of one environment's running episode. It is given up once that has over `limit` moves."""

    def __init__(self, n_agents: int, limit: int) -> None:
        self._n_agents, self._limit = n_agents, limit
        self.open(None)

    def open(self, start: int | Mapping[str, Any] | None, moves: int = 0) -> None:
        self._start, self.moves = start if self._limit else None, moves
        self._actions = [bytearray()] if self._n_agents == 1 else [bytearray() for _ in range(self._n_agents)]
        self._told = [0] * self._n_agents

    def write(self, agent: int, actions: Array, moves: int = 0) -> None:
        """Log some stored actions, and count the environment's `moves` that they complete."""
        self.moves += moves
        if self._start is not None:
            self._actions[agent] += actions.tobytes()
            if self.moves > self._limit:
                self.open(None, self.moves)

    def tell(self, random_state: Mapping[str, Any], own_state: Any) -> EnvSnapshot:
        """What is new since the last call, so that a long episode isn't sent again at every bound."""
        known, self._told = self._told, [len(log) for log in self._actions]
        news = [log[first:] for log, first in zip(self._actions, known, strict=True)]
        return EnvSnapshot(self._start, self.moves, news, known, random_state, own_state)
