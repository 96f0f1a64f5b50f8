"""What it takes to bring an environment back without pickle: how its episode began, and the actions since."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rollick.spaces.tree import Array

RandomState: TypeAlias = Mapping[str, Any]
"""The states of an environment's random generators, by the names of their attributes, or of the global ones."""
EpisodeStart: TypeAlias = int | RandomState | None
"""What decides how an episode starts: the seed of its reset, the random state before that, or None for neither."""


class EnvSnapshot(NamedTuple):
    """An environment at the end of a collection. Checkpoints store these fields by name, so they hold plain data only.

    Older checkpoints lack the fields that have defaults.

    Attributes:
        start: How the running episode began. None if the episode isn't logged.
        moves: The environment's steps in that episode.
        actions: Each agent's actions in that episode, as they are stored in records, less the `known` ones.
        known: For each agent, how many bytes of actions the reader already has from earlier snapshots.
        random_state: The present state of the environment's random generators.
        own_state: What `OwnState.get` gave, for an environment that has `get_state`. None for any other.
        changes: The requests that have changed it, each as `Change.pack` gives it. None if the reader has them.
        wrappers: What `LastingState.get` gives now.
        wrappers_at_start: What that gave before the running episode's reset.
        arguments: What `Describer.arguments` gives.
        attributes: What `Describer.attributes` gives, unless there is an `own_state`.
        compiled: The whole state of a compiled environment, which has no log of actions. None for any other.
    """

    start: EpisodeStart
    moves: int
    actions: list[bytearray]
    known: list[int]
    random_state: RandomState
    own_state: Any
    changes: Sequence[Mapping[str, Any]] | None = ()
    wrappers: Sequence[Any] = ()
    wrappers_at_start: Sequence[Any] = ()
    arguments: Mapping[str, str] | None = None
    attributes: Mapping[str, str] | None = None
    compiled: Any = None

    def after(self, earlier: "EnvSnapshot | None") -> "EnvSnapshot":
        """This snapshot with all its episode's actions, given the complete one before it, whose logs it takes over."""
        if earlier is None:
            return self
        complete = self if self.changes is not None else self._replace(changes=earlier.changes)
        if not any(self.known):
            return complete
        for log, known, added in zip(earlier.actions, self.known, self.actions, strict=True):
            log[known:] = added
        return complete._replace(actions=earlier.actions, known=[0] * len(self.known))


class Journal:
    """The log of one environment's running episode. It is given up once that has over `limit` moves.

    Attributes:
        moves: The environment's steps in the running episode, counted even when nothing is logged.
    """

    def __init__(self, n_agents: int, limit: int) -> None:
        self._n_agents = n_agents
        self._limit = limit
        self.open(None)

    def open(self, start: EpisodeStart, moves: int = 0) -> None:
        """Begin the log of an episode that is `moves` steps old. With no `start`, its actions aren't logged."""
        self._start = start if self._limit else None
        self.moves = moves
        if self._n_agents == 1:  # this runs at every reset, and a literal is quicker
            self._actions = [bytearray()]
        else:
            self._actions = [bytearray() for _ in range(self._n_agents)]
        self._reported = [0] * self._n_agents  # bytes of each agent's log

    def write(self, agent: int, actions: Array, moves: int = 0) -> None:
        """Log some of an agent's stored actions, and count the environment's `moves` that they complete."""
        self.moves += moves
        if self._start is not None:
            self._actions[agent] += actions.tobytes()
            if self.moves > self._limit:
                self.open(None, self.moves)

    def snapshot(self, random_state: RandomState, own_state: object) -> EnvSnapshot:
        """A snapshot with only the actions since the last one, so that a long episode isn't sent again and again."""
        known = self._reported
        self._reported = [len(log) for log in self._actions]
        added = [log[first:] for log, first in zip(self._actions, known, strict=True)]
        return EnvSnapshot(self._start, self.moves, added, known, random_state, own_state)
