"""Who acts for which agent, and what that asks of the tables."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.driver import failure
from rollick.envs.player_map import NOBODY, ONE_PLAYER, PlayerMap
from rollick.errors import BadValueError, ConfigError, suggest
from rollick.experience.layout import Column, Layout
from rollick.experience.rollout import Player
from rollick.experience.table import Table
from rollick.experience.views import View
from rollick.kernels.records import OPEN, SOUND, WAITING
from rollick.sampling.actors import NOT_FINITE, Actor, BadActionError
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array


class ActorSet(NamedTuple):
    """Each player has an actor, and the views that it is given."""

    actors: Sequence[Actor]
    views: Sequence[Mapping[str, View]]
    player_map: PlayerMap = ONE_PLAYER


def require_agents(agent_groups: AgentGroups, named: Sequence[Hashable], what: str) -> None:
    for name in named:
        if name not in agent_groups.agents:
            hint = (
                suggest(name, map(str, agent_groups.agents))
                if agent_groups.is_game
                else "Only a PettingZoo game has agents."
            )
            raise ConfigError(f"{what} names the agent {name!r}, which the environment doesn't have. {hint}")


def seat(agent_groups: AgentGroups, mapping: Mapping[Hashable, Any]) -> tuple[list[Any], PlayerMap]:
    """The distinct players of a mapping from agents to players, and where they sit."""
    require_agents(agent_groups, list(mapping), "The mapping of players")
    if missing := [name for name in agent_groups.agents if name not in mapping]:
        raise ConfigError(
            f"The mapping of players misses the agent {missing[0]!r}. It needs all of {agent_groups.agents}."
        )
    for name, player in mapping.items():
        if isinstance(player, type) or not (
            callable(player) or isinstance(player, str | os.PathLike | Actor) or hasattr(player, "as_actor")
        ):
            raise ConfigError(
                f"The agent {name!r} is given {player!r:.80}, which is no model, policy, function or path."
            )
    keys = [p if isinstance(p := mapping[name], str) else id(p) for name in agent_groups.agents]
    players = dict(zip(keys, (mapping[name] for name in agent_groups.agents), strict=True))
    return list(players.values()), PlayerMap(tuple(map(list(players).index, keys)))


def one_spec(agent_groups: AgentGroups, agents: Sequence[int]) -> Spec:
    """The spaces of agents that one policy is to control."""
    first, *others = (agent_groups.agents[agent] for agent in agents)
    for name in others:
        agent_groups.specs[first].require(
            agent_groups.specs[name],
            f"The agent {name!r}, which shares a policy with {first!r},",
            "Give each a player of its own. In Python: make the models without an environment, and call "
            "learn(env=..., players={agent: model}).",
        )
    return agent_groups.specs[first]


def require_fit(made_for: Spec, agent_groups: AgentGroups, agents: Sequence[int]) -> None:
    """A policy that was trained without masks obeys them all the same."""
    found = one_spec(agent_groups, agents)
    who = f"The agent {agent_groups.agents[agents[0]]!r}" if agent_groups.is_game else "The environment"
    replace(made_for, masked=found.masked).require(found, who, "Use one like that which the policy was made for.")


def place(
    agent_groups: AgentGroups, actor_set: ActorSet, declared: Mapping[str, Column]
) -> tuple[list[Player], list[dict[str, Column]]]:
    """Each player's streams, and the columns that each group's table needs."""
    if len(actor_set.actors) > NOBODY:
        raise ConfigError(f"There are {len(actor_set.actors)} players, past versions included. The most is {NOBODY}.")
    players, layouts = [], [Layout(spec, declared) for spec in agent_groups.groups]
    for index, actor in enumerate(actor_set.actors):
        agents = actor_set.player_map.agents_of(len(agent_groups.agents), index)
        group = agent_groups.places[agents[0]][0]
        if actor.spec is not None:
            require_fit(actor.spec, agent_groups, agents)
            if actor.spec.masked and not agent_groups.groups[group].masked:
                warnings.warn("The policy was trained with action masks, and this environment has none.", stacklevel=5)
        try:
            layouts[group] = layouts[group].including(actor.columns)
        except BadValueError as error:
            raise ConfigError(f"The players' columns don't go together: {error}. Rename one.") from None
        for name, column in actor.columns.items():
            pairs = zip(column.initial or (), layouts[group].columns[name].initial or (), strict=False)
            if not all(np.array_equal(*pair) for pair in pairs):
                raise ConfigError(f"The column {name!r} is declared twice, with other initial values. Rename one.")
        streams = [agent_groups.stream(env, agent)[1] for env in range(agent_groups.n_envs) for agent in agents]
        players.append(Player(actor, group, np.array(streams, np.int64)))
    return players, [layout.extras for layout in layouts]


def reseat(agent_groups: AgentGroups, tables: Sequence[Table], old: ActorSet, new: ActorSet) -> None:
    """Hand the waiting rows to the new players. An open row stays its own actor's, so nobody else trains on it."""
    now = {id(actor): index for index, actor in enumerate(new.actors)}
    heirs = {index: now.get(id(actor), NOBODY) for index, actor in enumerate(old.actors)}
    for table, members in zip(tables, agent_groups.members, strict=True):
        for stream, row in enumerate(table.waiting_rows().tolist()):
            env, member = divmod(stream, len(members))
            if table["_state"][row] == OPEN:
                table["_player"][row] = heirs.get(int(table["_player"][row]), NOBODY)
            else:
                seats = new.player_map.in_game(len(agent_groups.agents), env, int(table["episode"][row]))
                table["_player"][row] = seats[members[member]]


class ActorDispatcher:
    """A lineup at work on the tables of the environments from number `first`.

    Attributes:
        written: For each player, the columns that it turned out to write.
        seconds: The time spent acting.
    """

    def __init__(self, actor_set: ActorSet, agent_groups: AgentGroups, first: int = 0) -> None:
        self.actor_set, self.agent_groups, self._first = actor_set, agent_groups, first
        self.tables: Sequence[Table] = ()
        self.written: list[set[str]] = [set() for _ in actor_set.actors]
        self.seconds = 0.0
        self._bound: list[list[Any]] = [[(None, None)] * len(actor_set.actors) for _ in agent_groups.groups]

    def act(self, group: int, player: int, rows: Array) -> None:
        started, table = perf_counter(), self.tables[group]
        records, acting = self._bound[group][player]
        if records is not table.records:
            acting = self.actor_set.actors[player].bind(table, self.actor_set.views[player], self.written[player])
            self._bound[group][player] = table.records, acting
        try:
            unsound = acting(rows)
            if unsound != SOUND and unsound is not None:
                raise BadActionError(int(rows[unsound]), NOT_FINITE)
        except BadActionError as error:
            members = self.agent_groups.members[group]
            env, member = divmod(error.row // table.capacity, len(members))
            whose = f", for agent {self.agent_groups.agents[members[member]]!r}" if self.agent_groups.is_game else ""
            raise failure(self._first + env, f"at step {table['_position'][error.row]}{whose}", error) from None
        self.seconds += perf_counter() - started

    def serve(self, tables: Sequence[Table]) -> None:
        """Act for every row that waits, in one batch for each player."""
        self.tables = tables
        for group, table in enumerate(tables):
            rows = table.waiting_rows()
            rows = rows[table["_state"][rows] == WAITING]
            players = table["_player"][rows]
            for player in np.unique(players).tolist():
                self.act(group, player, rows[players == player])
