"""The agents of a set of environments, and the stream that each one writes."""

from collections.abc import Hashable, Mapping

from rollick.errors import ConfigError
from rollick.spaces.spec import Spec


class AgentGroups:
    """Agents with equal spaces form a group, and a group's streams share a table.

    A Gymnasium environment has the single agent None.
    """

    def __init__(self, n_envs: int, specs: Mapping[Hashable, Spec]) -> None:
        self.n_envs = n_envs
        self.specs = dict(specs)
        self.agents = list(specs)
        self.is_game = self.agents != [None]
        self.groups: list[Spec] = []
        self.members: list[list[int]] = []
        self.places: list[tuple[int, int]] = []  # each agent's group, and its place in that
        for agent, spec in enumerate(specs.values()):
            alike = [g for g, other in enumerate(self.groups) if other.difference(spec) is None]
            if not alike:
                self.groups.append(spec)
                self.members.append([])
            group = alike[0] if alike else len(self.groups) - 1
            self.places.append((group, len(self.members[group])))
            self.members[group].append(agent)

    def stream(self, env: int, agent: int) -> tuple[int, int]:
        """The group of an agent, and its stream in that group's table."""
        group, place = self.places[agent]
        return group, env * len(self.members[group]) + place

    def require(self, other: "AgentGroups", who: str) -> None:
        if other.agents != self.agents:
            raise ConfigError(f"{who} has the agents {other.agents} instead of {self.agents}.")
        for agent, spec in self.specs.items():
            whose = who if agent is None else f"{who}, for agent {agent!r},"
            spec.require(other.specs[agent], whose, "Environments may differ, but their spaces may not.")
