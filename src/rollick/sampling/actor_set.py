"""Which actor acts for which agent, and what that asks of the tables."""

import operator
import os
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.driver import LinkedActors, env_error
from rollick.envs.player_map import NOBODY, ONE_PLAYER, PlayerMap
from rollick.errors import BadValueError, ConfigError, RollickError, suggest
from rollick.experience.layout import Column, Layout
from rollick.experience.rollout import PlayerStreams
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels.attaching import blank_room, pack
from rollick.kernels.records import OPEN, SOUND, WAITING
from rollick.sampling.actors import NOT_FINITE, Acting, Actor, BadActionError
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array


class ActorSet(NamedTuple):
    """The actors of one collection.

    Attributes:
        actors: One for each player.
        views: For each player, the views that its actor is given.
        player_map: Which player acts for which agent.
    """

    actors: Sequence[Actor]
    views: Sequence[Mapping[str, View]]
    player_map: PlayerMap = ONE_PLAYER


NO_ACTORS = ActorSet([], [])


def require_agents(agent_groups: AgentGroups, named: Sequence[Hashable], what: str) -> None:
    """Raise a `ConfigError` if one of the `named` agents doesn't exist. `what` is the argument that names them."""
    for name in named:
        if name in agent_groups.agents:
            continue
        if agent_groups.is_game:
            hint = suggest(name, map(str, agent_groups.agents))
        else:
            hint = "Only a PettingZoo game has agents."
        raise ConfigError(f"{what} names the agent {name!r}, which the environment doesn't have. {hint}")


def map_players(agent_groups: AgentGroups, mapping: Mapping[Hashable, Any]) -> tuple[list[Any], PlayerMap]:
    """Check a user's mapping from agents to players, and return its distinct players and their `PlayerMap`.

    Equal strings are one player. Anything else is told apart by identity.
    """
    require_agents(agent_groups, list(mapping), "The mapping of players")
    if missing := [name for name in agent_groups.agents if name not in mapping]:
        raise ConfigError(
            f"The mapping of players misses the agent {missing[0]!r}. It needs all of {agent_groups.agents}."
        )
    for name, player in mapping.items():
        if not _is_player(player):
            raise ConfigError(
                f"The agent {name!r} is given {player!r:.80}, which is no model, policy, function or path."
            )
    by_agent = [mapping[name] for name in agent_groups.agents]
    keys = [player if isinstance(player, str) else id(player) for player in by_agent]
    distinct = dict(zip(keys, by_agent, strict=True))
    order = list(distinct)
    return list(distinct.values()), PlayerMap(tuple(order.index(key) for key in keys))


def _is_player(value: object) -> bool:
    if isinstance(value, type):
        return False
    return callable(value) or isinstance(value, str | os.PathLike | Actor) or hasattr(value, "as_actor")


def shared_spec(agent_groups: AgentGroups, agents: Sequence[int]) -> Spec:
    """The spaces of agents that one policy is to control. Raises a `ConfigError` if they differ."""
    first, *others = (agent_groups.agents[agent] for agent in agents)
    for name in others:
        agent_groups.specs[first].require(
            agent_groups.specs[name],
            f"The agent {name!r}, which shares a policy with {first!r},",
            "Give each a player of its own. In Python: make the models without an environment, and call "
            "learn(env=..., players={agent: model}). On the command line: --players AGENT=learn.",
        )
    return agent_groups.specs[first]


def require_fit(made_for: Spec, agent_groups: AgentGroups, agents: Sequence[int]) -> None:
    """Raise a `ConfigError` unless the agents have the spaces that a policy was `made_for`.

    Masks may differ, since a policy that was trained without them obeys them all the same. Acting needs no central
    state.
    """
    found = shared_spec(agent_groups, agents)
    who = f"The agent {agent_groups.agents[agents[0]]!r}" if agent_groups.is_game else "The environment"
    wanted = replace(made_for, masked=found.masked, state_space=None)
    wanted.require(found, who, "Use one like that which the policy was made for.")


def assign_streams(
    agent_groups: AgentGroups, actor_set: ActorSet, declared: Mapping[str, Column]
) -> tuple[list[PlayerStreams], list[dict[str, Column]]]:
    """Check that the actors fit their agents. Return each player's streams, and the columns of each group's table.

    `declared` are the columns that every table has, whoever acts.
    """
    if len(actor_set.actors) > NOBODY:
        raise ConfigError(f"There are {len(actor_set.actors)} players, past versions included. The most is {NOBODY}.")
    players = []
    layouts = [Layout(spec, declared) for spec in agent_groups.groups]
    for index, actor in enumerate(actor_set.actors):
        agents = actor_set.player_map.agents_of(len(agent_groups.agents), index)
        group, _ = agent_groups.places[agents[0]]
        if actor.spec is not None:
            require_fit(actor.spec, agent_groups, agents)
            if actor.spec.masked and not agent_groups.groups[group].masked:
                warnings.warn("The policy was trained with action masks, and this environment has none.", stacklevel=5)
        layouts[group] = _with_columns(layouts[group], actor.columns)
        streams = [agent_groups.stream(env, agent)[1] for env in range(agent_groups.n_envs) for agent in agents]
        players.append(PlayerStreams(actor, group, np.array(streams, np.int64)))
    return players, [layout.extras for layout in layouts]


def _with_columns(layout: Layout, columns: Mapping[str, Column]) -> Layout:
    """The layout with an actor's columns too. Raises a `ConfigError` if they clash with those that it has."""
    try:
        layout = layout.including(columns)
    except BadValueError as error:
        raise ConfigError(f"The players' columns don't go together: {error}. Rename one.") from None
    for name, column in columns.items():
        pairs = zip(column.initial or (), layout.columns[name].initial or (), strict=False)
        if not all(np.array_equal(*pair) for pair in pairs):
            raise ConfigError(f"The column {name!r} is declared twice, with other initial values. Rename one.")
    return layout


def reassign_rows(agent_groups: AgentGroups, tables: Sequence[Table], old: ActorSet, new: ActorSet) -> None:
    """Hand a game's waiting rows to the `new` players.

    An open row stays with the actor that acted in it, so that nobody else trains on it.
    """
    index_by_actor = {id(actor): index for index, actor in enumerate(new.actors)}
    new_index = {index: index_by_actor.get(id(actor), NOBODY) for index, actor in enumerate(old.actors)}
    for table, members in zip(tables, agent_groups.members, strict=True):
        for stream, row in enumerate(table.waiting_rows().tolist()):
            env, member = divmod(stream, len(members))
            if table["_state"][row] == OPEN:
                table["_player"][row] = new_index.get(int(table["_player"][row]), NOBODY)
            else:
                players = new.player_map.in_game(len(agent_groups.agents), env, int(table["episode"][row]))
                table["_player"][row] = players[members[member]]


class ActorDispatcher:
    """Has each actor of a set write actions into its rows of some tables.

    Attributes:
        tables: One for each group of agents. They start at the sampler's environment number `first`.
        written: For each player, the columns that it turned out to write.
        seconds: The time spent acting.
    """

    def __init__(self, actor_set: ActorSet, agent_groups: AgentGroups, first: int = 0) -> None:
        self.actor_set = actor_set
        self.agent_groups = agent_groups
        self.tables: Sequence[Table] = ()
        self.written: list[set[str]] = [set() for _ in actor_set.actors]
        self.seconds = 0.0
        self._first = first
        # By group and player: the records that the actor was prepared for, and its function for them.
        self._prepared: list[list[tuple[Array | None, Acting]]] = [
            [(None, _unprepared)] * len(actor_set.actors) for _ in agent_groups.groups
        ]
        self._linked: list[LinkedActors] | None = None
        self._linked_for: Sequence[object] = []  # the actors that did the work then, and the tables' records

    def act(self, group: int, player: int, rows: Array) -> None:
        """Have a player write its actions into waiting rows of a group's table. This runs at every step."""
        started = perf_counter()
        table = self.tables[group]
        records, acting = self._prepared[group][player]
        if records is not table.records:
            acting = self.actor_set.actors[player].attach(table, self.actor_set.views[player], self.written[player])
            self._prepared[group][player] = table.records, acting
        try:
            unsound = acting(rows)
            if unsound != SOUND and unsound is not None:
                raise BadActionError(int(rows[unsound]), NOT_FINITE)
        except BadActionError as error:
            raise self._located(error, group) from None
        self.seconds += perf_counter() - started

    def linked(self, n_threads: int, late_columns: Collection[str]) -> list[LinkedActors] | None:
        """The actors' programs for each thread of a kernel, as `envs.driver.Actors` says."""
        now = [actor.current for actor in self.actor_set.actors] + [table.records for table in self.tables]
        if not self._linked_for or any(map(operator.is_not, now, self._linked_for)):
            self._linked_for = now
            read = {view.root for actor in self.actor_set.actors for view in actor.views.values()}
            by_thread = [None if read & set(late_columns) else self._link_all() for _ in range(n_threads)]
            self._linked = [linked for linked in by_thread if linked is not None] or None
        return self._linked

    def _link_all(self) -> LinkedActors | None:
        agent_groups = self.agent_groups
        addresses = np.zeros((len(self.tables), NOBODY + 1), np.int64)
        kept_alive = []
        for player, actor in enumerate(self.actor_set.actors):
            agents = self.actor_set.player_map.agents_of(len(agent_groups.agents), player)
            for group in {agent_groups.places[agent][0] for agent in agents}:
                linked = actor.current.link(self.tables[group])
                if linked is None:
                    return None
                room = blank_room()
                pack(linked[0], room)
                addresses[group, player] = room.ctypes.data
                kept_alive.append((linked, room))
        return LinkedActors(addresses, kept_alive)

    def _located(self, error: BadActionError, group: int) -> RollickError:
        """The public error for a bad action, which names its environment, step and agent."""
        table = self.tables[group]
        members = self.agent_groups.members[group]
        env, member = divmod(error.row // table.capacity, len(members))
        when = f"at step {table['_position'][error.row]}"
        if self.agent_groups.is_game:
            when += f", for agent {self.agent_groups.agents[members[member]]!r}"
        return env_error(self._first + env, when, error)

    def serve(self, tables: Sequence[Table]) -> None:
        """Act for every row of the tables that waits, in one batch for each player."""
        self.tables = tables
        for group, table in enumerate(tables):
            rows = table.waiting_rows()
            rows = rows[table["_state"][rows] == WAITING]
            players = table["_player"][rows]
            for player in np.unique(players).tolist():
                self.act(group, player, rows[players == player])


def _unprepared(rows: Array) -> None:
    raise AssertionError("An actor is prepared for a table before it acts on it.")
