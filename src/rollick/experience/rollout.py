"""Trajectories and rollouts: what a sampler hands out."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import optree

from rollick import checks
from rollick.errors import BadValueError, ConfigError, suggest
from rollick.experience.layout import DERIVED
from rollick.experience.table import Table
from rollick.experience.views import Reader, View, readable
from rollick.spaces.groups import AgentGroups
from rollick.spaces.tree import Array


class _EpisodeFields(NamedTuple):
    env: int
    agent: Hashable
    reward: float
    length: int
    success: bool | None = None


class Episode(_EpisodeFields):
    """One agent's finished episode: the named tuple `(env, agent, reward, length, success)`, and its `info`.

    `reward` is the total, and `length` counts that agent's steps. `success` is the last step's `info["is_success"]`,
    where there is one.
    """

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        """The last step's value of each of the `info_keys`. It is no field of the tuple."""
        return {}


class Ending(NamedTuple):
    """The fields of an `Episode`, and those that only the library needs.

    Attributes:
        tick: The step, counted from the start of the collection, that ended the episode.
        player: The index of the player who acted for the agent.
        moves: The environment's steps, if its episode is over for all agents with this one. None otherwise.
        info: The last step's value of each of the sampler's `info_keys`. Never write to it: the default is shared.
    """

    tick: int
    env: int
    agent: Hashable
    reward: float
    length: int
    success: bool | None
    player: int
    moves: int | None
    info: dict[str, Any] = {}  # noqa: RUF012

    @property
    def episode(self) -> Episode:
        """The episode as users see it."""
        episode = Episode(self.env, self.agent, self.reward, self.length, self.success)
        if self.info:
            episode.info.update(self.info)
        return episode


class PlayerStreams(NamedTuple):
    """An actor, and the streams of one group's table that it may have rows in."""

    actor: Any
    group: int
    streams: Array


class Trajectory:
    """A contiguous piece of one stream. Index it with the name of a column or of a view.

    A stored column is a writable window on the rollout. Views and `next_obs` are computed, so read-only.

    Attributes:
        env: The index of the environment.
        agent: The agent's name in a game, and None otherwise.
    """

    def __init__(self, rollout: "Rollout", env: int, agent: int) -> None:
        self.env = env
        self.agent = rollout.agent_groups.agents[agent]
        group, self._stream = rollout.agent_groups.stream(env, agent)
        self._rollout = rollout
        self._table = rollout.tables[group]

    def __len__(self) -> int:
        return int(self._table.cursors[self._stream]) - self._table.history

    def __repr__(self) -> str:
        return f"Trajectory(env={self.env}, agent={self.agent!r}, start={self.start}, rows={len(self)})"

    @property
    def start(self) -> int:
        """The number of rows of this stream before the trajectory."""
        return int(self._table["_position"][self._span.start])

    def keys(self) -> list[str]:
        """The names of the columns and views."""
        layout = self._table.layout
        rollout = self._rollout
        stored = [name for name in readable(layout) if name not in layout.extras or name in rollout.extra_columns]
        roots = set(stored)
        views = [name for name, view in rollout.views.items() if view.use != "acting" and view.root in roots]
        return list(dict.fromkeys(stored + views))

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, name: str) -> Any:
        view = self._view(name)
        if view is None:
            windows = [leaf[self._span] for leaf in self._table.leaves(name)]
            return self._table.layout.columns[name].tree.nest(windows)
        value, _ = self._read(view)
        return optree.tree_map(_read_only, value)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self or self._view(name) is not None:
            raise ConfigError(
                f"{name!r} is not a stored column, so it can't be set. For a column of your own, have the "
                "actor return it."
            )
        try:
            arrays = self._table.layout.columns[name].tree.split(value, name, (len(self),))
        except BadValueError as error:
            raise ConfigError(f"The column can't be set: {error}.") from None
        for leaf, array in zip(self._table.leaves(name), arrays, strict=True):
            leaf[self._span] = array

    def valid(self, name: str) -> Array:
        """`[rows]` or `[rows, shifts]`: false where an entry is padding or not yet known."""
        view = self._view(name)
        if view is None:
            return np.ones(len(self), bool)
        _, valid = self._read(view)
        return valid

    def chunk_lengths(self, max_length: int) -> list[int]:
        """The lengths of the runs of at most `max_length` rows that start anew with every episode."""
        max_length = checks.whole()("max_length", max_length)
        lengths: list[int] = chunk_lengths(self._rows(), self._table["t"], max_length).tolist()
        return lengths

    @property
    def _span(self) -> slice:
        """The trajectory's row numbers in the table."""
        first = self._stream * self._table.capacity + self._table.history
        return slice(first, first + len(self))

    def _rows(self, every: int = 1) -> Array:
        return np.arange(self._span.start, self._span.stop, every)

    def _view(self, name: str) -> View | None:
        """The view that computes `name`, or None for a stored column. An unknown name is a `KeyError`."""
        if name not in self:
            limited = name in self._rollout.views
            hint = "That view is limited to acting." if limited else suggest(name, self.keys())
            raise KeyError(f"The trajectory has no column or view {name!r}. {hint}")
        if name in DERIVED:
            return View(name)
        return self._rollout.views.get(name)

    def _read(self, view: View) -> tuple[Any, Array]:
        """A view's value for the trajectory's rows, and which of its entries are real."""
        return Reader(view, self._table.layout).read(self._table, self._rows(view.every))


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def breaks(rows: Array, t: Array) -> Array:
    """True for each of `rows` that the next one in the list doesn't continue. `t` is the table's whole column."""
    ends = np.ones(len(rows), bool)
    steps = t[rows]
    ends[:-1] = (rows[1:] != rows[:-1] + 1) | (steps[1:] != steps[:-1] + 1)
    return ends


def chunk_lengths(rows: Array, t: Array, max_length: int) -> Array:
    """The lengths that split `rows` into runs of consecutive steps, and those into chunks of at most `max_length`."""
    run_lengths = np.diff(np.flatnonzero(breaks(rows, t)), prepend=-1)
    n_chunks = -(-run_lengths // max_length)  # of each run, rounded up
    lengths = np.full(n_chunks.sum(), max_length)
    last_chunks = np.cumsum(n_chunks) - 1
    lengths[last_chunks] = run_lengths - (n_chunks - 1) * max_length
    return lengths


class Rollout(Sequence[Trajectory]):
    """One trajectory per stream, ordered by environment and then by agent.

    Attributes:
        episodes: The episodes that ended in it, one for each agent.
        steps: The steps that its environments took, added up. In a turn-based game, each move is a step.
        agent_groups: The environments' agents, and the streams that they write.
        tables: The rows, in one table for each group of agents.
        views: The views that trajectories offer, by name.
        extra_columns: The names of the columns, beyond the built-in ones, that trajectories offer.
        players: Who acted, in the order of the indices in the `_player` column.
        endings: The `episodes`, with what only the library needs.
        seen: In an asynchronous run, each table's cursors up to which rows are drawn again. None otherwise.
    """

    def __init__(
        self,
        agent_groups: AgentGroups,
        tables: list[Table],
        views: Mapping[str, View],
        extras: Collection[str],
        players: Sequence[PlayerStreams] = (),
    ) -> None:
        self.agent_groups = agent_groups
        self.tables = tables
        self.views = views
        self.extra_columns = extras
        self.players = players
        self.endings: list[Ending] = []
        self.seen: list[Array] | None = None
        self.steps = 0

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in the rollout, one for each agent."""
        return [ending.episode for ending in self.endings]

    def __len__(self) -> int:
        return self.agent_groups.n_envs * len(self.agent_groups.agents)

    def __repr__(self) -> str:
        return f"Rollout(trajectories={len(self)}, steps={self.steps}, episodes={len(self.episodes)})"

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trajectory]: ...
    def __getitem__(self, index: int | slice) -> Trajectory | list[Trajectory]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        position = range(len(self))[index]  # this resolves a negative index, and refuses one that is out of range
        env, agent = divmod(position, len(self.agent_groups.agents))
        return Trajectory(self, env, agent)
