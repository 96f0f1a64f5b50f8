"""Trajectories and rollouts: what a sampler hands out."""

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


class Episode(NamedTuple):
    """One agent's finished episode."""

    env: int
    agent: Hashable
    reward: float
    length: int
    success: bool | None = None
    """The last step's `info["is_success"]`, where there is one."""


class Ending(NamedTuple):
    """An `Episode`, with what only the library needs."""

    tick: int  # the step of the bound that ended it
    env: int
    agent: Hashable
    reward: float
    length: int
    success: bool | None
    player: int
    moves: int | None  # the environment's steps, if its episode is over for all agents with this one

    @property
    def episode(self) -> Episode:
        return Episode(*self[1:6])


class Player(NamedTuple):
    """An actor, and the streams that it may have rows in."""

    actor: Any
    group: int
    streams: Array


class Trajectory:
    """A contiguous piece of one stream. Index it with the name of a column or of a view.

    A stored column is a writable window on the rollout. Views and `next_obs` are computed, so read-only.
    """

    def __init__(self, rollout: "Rollout", env: int, agent: int) -> None:
        self.env = env
        self.agent = rollout.agent_groups.agents[agent]
        group, self._stream = rollout.agent_groups.stream(env, agent)
        self._rollout, self._table = rollout, rollout.tables[group]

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
        layout, rollout = self._table.layout, self._rollout
        stored = [name for name in readable(layout) if name not in layout.extras or name in rollout.extra_columns]
        views = [name for name, view in rollout.views.items() if view.use != "acting" and view.root in stored]
        return list(dict.fromkeys(stored + views))

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, name: str) -> Any:
        view = self._view(name)
        if view is None:
            windows = [leaf[self._span] for leaf in self._table.leaves(name)]
            return self._table.layout.columns[name].tree.nest(windows)
        return optree.tree_map(_read_only, self._read(view)[0])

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
        return np.ones(len(self), bool) if view is None else self._read(view)[1]

    def chunk_lengths(self, max_length: int) -> list[int]:
        """The lengths of the runs of at most `max_length` rows that start anew with every episode."""
        max_length = checks.whole()("max_length", max_length)
        return chunk_lengths(self._rows(), self._table["t"], max_length).tolist()  # type: ignore[no-any-return]

    @property
    def _span(self) -> slice:
        first = self._stream * self._table.capacity + self._table.history
        return slice(first, first + len(self))

    def _rows(self, every: int = 1) -> Array:
        return np.arange(self._span.start, self._span.stop, every)

    def _view(self, name: str) -> View | None:
        if name not in self:
            limited = name in self._rollout.views
            hint = "That view is limited to acting." if limited else suggest(name, self.keys())
            raise KeyError(f"The trajectory has no column or view {name!r}. {hint}")
        return View(name) if name in DERIVED else self._rollout.views.get(name)

    def _read(self, view: View) -> tuple[Any, Array]:
        return Reader(view, self._table.layout).read(self._table, self._rows(view.every))


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def breaks(rows: Array, t: Array) -> Array:
    """True for each of `rows` that the next one in the list doesn't continue."""
    ends = np.ones(len(rows), bool)
    steps = t[rows]
    ends[:-1] = (rows[1:] != rows[:-1] + 1) | (steps[1:] != steps[:-1] + 1)
    return ends


def chunk_lengths(rows: Array, t: Array, max_length: int) -> Array:
    """Split `rows` into runs of consecutive steps, and those into chunks of at most `max_length`."""
    runs = np.diff(np.flatnonzero(breaks(rows, t)), prepend=-1)
    counts = -(-runs // max_length)
    lengths = np.full(counts.sum(), max_length)
    lengths[np.cumsum(counts) - 1] = runs - (counts - 1) * max_length
    return lengths


class Rollout(Sequence[Trajectory]):
    """One trajectory per stream, ordered by environment and then by agent.

    Attributes:
        episodes: The episodes that ended in it, one for each agent.
        steps: The steps that its environments took, added up. In a turn-based game, each move is a step.
    """

    def __init__(
        self,
        agent_groups: AgentGroups,
        tables: list[Table],
        views: Mapping[str, View],
        extras: Collection[str],
        players: Sequence[Player] = (),
    ) -> None:
        self.agent_groups, self.tables, self.views, self.extra_columns, self.players = (
            agent_groups,
            tables,
            views,
            extras,
            players,
        )
        self.endings: list[Ending] = []
        self.seen: list[Array] | None = None  # in an asynchronous run, the cursors up to which rows are drawn again
        self.steps = 0

    @property
    def episodes(self) -> list[Episode]:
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
        return Trajectory(self, *divmod(range(len(self))[index], len(self.agent_groups.agents)))
