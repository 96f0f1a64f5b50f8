"""The agents of a set of environments, and the stream that each one writes."""

from collections.abc import Hashable, Mapping

from rollick.errors import ConfigError
from rollick.spaces.spec import Spec


class AgentGroups:
    """An environment's agents, grouped by their spaces. The streams of a group share a table.

    A Gymnasium environment has the single agent None. An agent's number is its index in `agents`.

    Attributes:
        n_envs: The number of environments, which all have these agents.
        specs: Each agent's spaces, by its name.
        agents: The agents' names.
        is_game: Whether the agents are those of a PettingZoo game.
        groups: Each group's spaces.
        members: The numbers of each group's agents.
        places: Each agent's group, and its index among that group's `members`.
    """

    def __init__(self, n_envs: int, specs: Mapping[Hashable, Spec]) -> None:
        self.n_envs = n_envs
        self.specs = dict(specs)
        self.agents = list(specs)
        self.is_game = self.agents != [None]
        self.groups: list[Spec] = []
        self.members: list[list[int]] = []
        self.places: list[tuple[int, int]] = []
        for agent, spec in enumerate(specs.values()):
            group = self._find_or_add_group(spec)
            self.places.append((group, len(self.members[group])))
            self.members[group].append(agent)

    def _find_or_add_group(self, spec: Spec) -> int:
        for group, known in enumerate(self.groups):
            if known.difference(spec) is None:
                return group
        self.groups.append(spec)
        self.members.append([])
        return len(self.groups) - 1

    def stream(self, env: int, agent: int) -> tuple[int, int]:
        """The group of an agent of environment `env`, and the agent's stream in that group's table."""
        group, place = self.places[agent]
        return group, env * len(self.members[group]) + place

    def require(self, other: "AgentGroups", who: str) -> None:
        """Raise a `ConfigError` if `other` has other agents or spaces. `who` names the owner of `other`."""
        if other.agents != self.agents:
            raise ConfigError(f"{who} has the agents {other.agents} instead of {self.agents}.")
        for agent, spec in self.specs.items():
            whose = who if agent is None else f"{who}, for agent {agent!r},"
            spec.require(other.specs[agent], whose, "Environments may differ, but their spaces may not.")
