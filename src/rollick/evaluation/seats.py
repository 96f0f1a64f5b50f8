"""Who plays which agents in a match."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rollick import checks
from rollick.envs.player_map import PlayerMap
from rollick.errors import ConfigError
from rollick.sampling.actor_set import map_players, require_agents
from rollick.sampling.actors import Actor, as_actor
from rollick.selfplay.opponents import opened
from rollick.selfplay.teams import agents_called, team_name
from rollick.spaces.groups import AgentGroups


class Seat(NamedTuple):
    """The agents that the first player acts for in some games of a match.

    Attributes:
        name: What the result calls the seat: the agent's name, or the team's.
        is_team: Whether the agents face all others as a team, and not each of them alone.
    """

    name: Hashable
    agents: list[Hashable]
    is_team: bool


class Side:
    """One of the two players of a match. It may be given as a dict, with a player for each agent of a team.

    Attributes:
        players: The models, policies, functions and "random" that it consists of.
        actors: The actor of each of those.
        agents: If it was given as a dict, the keys. Otherwise None.
    """

    def __init__(self, given: Any, deterministic: bool) -> None:
        given = opened(given)
        self.agents = list(given) if isinstance(given, Mapping) else None
        self.players = list(given.values()) if isinstance(given, Mapping) else [given]
        self.actors = [as_actor(player, deterministic) for player in self.players]

    def actor_for(self, agent: Hashable) -> Actor:
        """The actor that plays an agent for this side."""
        if self.agents is None:
            return self.actors[0]
        if agent not in self.agents:
            raise ConfigError(f"A side of the match is to play {agent!r}, but its dict has only {self.agents}.")
        return self.actors[self.agents.index(agent)]

    def own_agents(self, agent_groups: AgentGroups) -> list[Hashable] | None:
        """The only agents that this side can play: its dict's, or those with its spaces. None if it can play any."""
        if self.agents is not None:
            require_agents(agent_groups, self.agents, "A side of the match")
            return self.agents
        spec = self.actors[0].spec
        if spec is None:
            return None
        fitting = [
            agent
            for agent, found in agent_groups.specs.items()
            if replace(spec, masked=found.masked, state_space=None).difference(found) is None
        ]
        # If none fits, the sampler says in what the spaces differ.
        return fitting if 0 < len(fitting) < len(agent_groups.agents) else None


def choose_seats(
    agent_groups: AgentGroups, first: Side, second: Side, given: Sequence[Any] | None, n_games: int
) -> list[Seat]:
    """The seats that `first` takes in turn. Arguments that can't make a match are refused."""
    agents = agent_groups.agents
    if len(agents) < 2:
        raise ConfigError("A match needs a PettingZoo game of two agents or more. For one, use evaluate.")
    if given is None:
        given = _default_seats(agent_groups, first, second)
    if not (isinstance(given, list | tuple) and given):
        raise checks.refuse("seats", given, "a list of different agents or teams")
    seats = [_seat(agent_groups, entry) for entry in given]
    if len({frozenset(seat.agents) for seat in seats}) < len(seats):
        raise checks.refuse("seats", given, "a list of different agents or teams")
    if n_games < len(seats):
        raise ConfigError(f"n_games={n_games} leaves some of the {len(seats)} seats without a game. Play more.")
    return seats


def seated(agent_groups: AgentGroups, first: Side, second: Side, seat: Seat) -> tuple[list[Actor], PlayerMap]:
    """The actors of the games in which `first` has this seat, and which agents each has."""
    by_agent = {agent: (first if agent in seat.agents else second).actor_for(agent) for agent in agent_groups.agents}
    return map_players(agent_groups, by_agent)


def _default_seats(agent_groups: AgentGroups, first: Side, second: Side) -> Sequence[Any]:
    """The team that a side's dict or spaces leave to `first`, or else every agent in turn."""
    of_first = first.own_agents(agent_groups)
    if of_first is not None:
        return [of_first]
    of_second = second.own_agents(agent_groups)
    if of_second is not None:
        return [[agent for agent in agent_groups.agents if agent not in of_second]]
    return agent_groups.agents


def _seat(agent_groups: AgentGroups, entry: Any) -> Seat:
    """The seat for one entry of `seats`: an agent, a list of agents, or the name that a team's agents share."""
    agents = agent_groups.agents
    if entry in agents:
        return Seat(entry, [entry], is_team=False)
    members = list(entry) if isinstance(entry, list | tuple) else agents_called(entry, agents) or [entry]
    require_agents(agent_groups, members, "seats")
    if not 0 < len(set(members)) < len(agents):
        raise ConfigError(f"The first player is to play {members}, but each side needs some of the agents {agents}.")
    return Seat(team_name(members, agents), members, is_team=True)
