"""Teams: the agents of a game that have the same player and the same spaces, and the names that results give them."""

import re
from collections.abc import Collection, Hashable, Sequence

from rollick.envs.player_map import PlayerMap
from rollick.spaces.groups import AgentGroups

_NUMBER_AT_END = re.compile(r"(?<=.)_\d+$")


def _stem(agent: Hashable) -> str:
    """An agent's name without its number: "adversary" for "adversary_2"."""
    return _NUMBER_AT_END.sub("", str(agent))


def agents_called(name: object, agents: Sequence[Hashable]) -> list[Hashable]:
    """The agents that an agent's name or a `team_name` stands for. It is empty if the game has no such name."""
    exact = [agent for agent in agents if name in (agent, str(agent))]
    if found := exact or [agent for agent in agents if _stem(agent) == name]:
        return found
    parts = set(str(name).split("+"))
    listed = [agent for agent in agents if str(agent) in parts]
    return listed if len(listed) == len(parts) else []


def team_name(members: Collection[Hashable], agents: Sequence[Hashable]) -> str:
    """The name of some of a game's `agents`: "adversary" if they are all "adversary_N", and else theirs, with "+"."""
    in_order = [agent for agent in agents if agent in members]
    stem = _stem(in_order[0])
    if agents_called(stem, agents) == in_order:
        return stem
    return "+".join(map(str, in_order))


def teams_in(agent_groups: AgentGroups, player_map: PlayerMap) -> dict[str, list[Hashable]]:
    """The agents of each team, by its name."""
    agents = agent_groups.agents
    members: dict[tuple[int, int], list[Hashable]] = {}
    for agent, player, (group, _) in zip(agents, player_map.usual(len(agents)), agent_groups.places, strict=True):
        members.setdefault((player, group), []).append(agent)
    return {team_name(team, agents): team for team in members.values()}
