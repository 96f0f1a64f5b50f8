"""A driver steps a worker's environments and writes their streams. This is what all kinds share."""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick.envs.journal import EnvSnapshot, Journal
from rollick.envs.player_map import PlayerMap
from rollick.envs.recorder import InfoKeys, Recorder
from rollick.envs.states import Generators, OwnState, same
from rollick.errors import BadValueError, ConfigError, EnvError, RollickError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Ending
from rollick.experience.table import Table
from rollick.kernels.records import EMPTY
from rollick.seeding import env_seed
from rollick.spaces.groups import AgentGroups
from rollick.spaces.tree import Array

Act = Callable[[int, int, Array], None]
"""Has a player (second argument) write its actions into waiting rows of a group's (first) table."""

IDLE = -1
_REDONE_AT_ONCE = 64


@dataclass(frozen=True)
class Options:
    seed: int
    info_keys: InfoKeys
    fallback_action: Any
    action_log_limit: int


def fallback_by_agent(given: Any, agents: Sequence[Hashable]) -> bool:
    """Whether `fallback_action` is a dict by agent, as opposed to a Dict action."""
    return isinstance(given, Mapping) and any(name in agents for name in given)


def failure(env: int | str, when: str, error: Exception) -> RollickError:
    """The public error for something that went wrong in an environment."""
    if isinstance(error, ConfigError):
        return error
    if isinstance(error, BadValueError):
        return EnvError(f"Environment {env}, {when}: {error}.".replace("....", "..."))
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    own = "".join(traceback.format_exception(type(error), error, frames))
    return EnvError(f"Environment {env} raised {type(error).__name__} {when}:\n\n{own.rstrip()}")


class Driver(ABC):
    """Subclasses reset their environments when they are made, since only then are the masks known.

    Attributes:
        pulse: The index of the environment being called (or IDLE), and a count that rises between two calls
            to the same one. A parent process reads them to tell which environment hung or crashed.
    """

    agent_groups: AgentGroups

    def __init__(self, envs: Sequence[Any], first: int, options: Options, pulse: memoryview, n_agents: int = 1) -> None:
        self.envs, self.first, self.options, self.pulse = envs, first, options, pulse
        self.generators = [Generators(env.unwrapped) for env in envs]
        self.own_states = [OwnState(env) for env in envs]
        limits = [0 if own.is_offered else options.action_log_limit for own in self.own_states]
        self.journals = [Journal(n_agents, limit) for limit in limits]
        self.recorders: list[Recorder] = []
        self.player_map = PlayerMap()
        self.endings: list[Ending] = []
        self.steps = 0
        self.cancelled = False
        self.quota: list[float] = []  # the episode ends that each environment still owes
        self.tick = 0

    def attach(self, tables: Sequence[Table], info_keys: InfoKeys | None = None) -> None:
        given, agents = self.options.fallback_action, self.agent_groups.agents
        actions = [given.get(agent) if fallback_by_agent(given, agents) else given for agent in agents]
        keys = self.options.info_keys if info_keys is None else info_keys
        self.recorders = [
            Recorder(table, keys, [actions[agent] for agent in members])
            for table, members in zip(tables, self.agent_groups.members, strict=True)
        ]

    def calling(self, env: int) -> None:
        self.pulse[1] += 1
        self.pulse[0] = self.first + env

    def run(self, act: Act, steps: float, quota: Sequence[float] | None) -> None:
        """Step each environment `steps` times, or until it has met its `quota` of episode ends."""
        self.quota = [math.inf] * self.agent_groups.n_envs if quota is None else list(quota)
        self.tick = 0
        while self.tick < steps and (quota is None or max(self.quota) > 0) and not self.cancelled:
            ahead = steps - self.tick
            for recorder in self.recorders:
                while not (room := recorder.table.room()):
                    recorder.table.resize(2 * recorder.table.capacity + 14)
                ahead = room if room < ahead else ahead
            self.play(act, int(ahead))

    def log(self, recorder: Recorder, row: int, env: int, info: Any, monitored: bool) -> None:
        """Finish the episode of a lone agent, whose last observation is in `row`."""
        recorder.keep_final(row)
        if outcome := recorder.outcome(row, info, monitored):
            self.endings.append(Ending(self.tick, self.first + env, None, *outcome, 0, outcome[1]))

    def remember(self) -> list[EnvSnapshot]:
        snapshots = []
        for i, (journal, own) in enumerate(zip(self.journals, self.own_states, strict=True)):
            self.calling(i)
            try:
                snapshots.append(journal.tell(self.generators[i].get(), own.get() if own.is_offered else None))
            except Exception as error:
                raise failure(self.first + i, "in get_state()", error) from None
        return snapshots

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        """Bring the environments to where the tables have them. One that can't be starts afresh, and is named."""
        problems, real = [], self.recorders
        scratch = [Table.empty(Layout(r.spec), len(r.table.records), _REDONE_AT_ONCE + 1, 0) for r in real]
        for i, snapshot in enumerate(snapshots):
            if snapshot.own_state is not None:
                problem = self._set_state(i, snapshot)
            else:
                self.attach(scratch, info_keys={})
                problem = self._redo(i, snapshot, [recorder.table for recorder in real])
                self.recorders = real
            if problem is not None:
                problems.append(f"environment {self.first + i}: {problem}")
                positions = sum(int(recorder.table["_position"][row]) for recorder, row in self.cursor_rows(i))
                self.restart(i, env_seed(self.options.seed, self.first + i, positions))
        self.endings, self.steps = [], 0
        return problems

    def cursor_rows(self, env: int) -> list[tuple[Recorder, int]]:
        """The row that comes next in each of an environment's streams."""
        places = [self.agent_groups.stream(env, agent) for agent in range(len(self.agent_groups.agents))]
        return [(r := self.recorders[g], s * r.table.capacity + int(r.table.cursors[s])) for g, s in places]

    def _set_state(self, i: int, snapshot: EnvSnapshot) -> str | None:
        if not self.own_states[i].is_offered:
            return "it no longer has get_state and set_state"
        self.calling(i)
        self.journals[i].open(None, snapshot.moves)
        try:
            kept = self.own_states[i].set(snapshot.own_state)
            self.generators[i].set(snapshot.random_state)
        except Exception as error:
            raise failure(self.first + i, "in set_state()", error) from None
        return None if kept else "after set_state, its get_state gives another state"

    def _redo(self, i: int, snapshot: EnvSnapshot, real: list[Table]) -> str | None:
        """Play the episode again into scratch tables, and see whether it arrives where the `real` ones are."""
        if snapshot.start is None:
            return f"its episode is longer than action_log_limit={self.options.action_log_limit}"
        logs, used = [np.frombuffer(bytes(log), np.uint8) for log in snapshot.actions], [0] * len(snapshot.actions)
        tables = [recorder.table for recorder in self.recorders]

        def act(group: int, player: int, rows: Array) -> None:
            table, members = tables[group], self.agent_groups.members[group]
            for row in rows.tolist():
                stream, index = divmod(row, table.capacity)
                agent, place = members[stream % len(members)], table.records[stream, index, table.layout.action_bytes]
                if used[agent] + len(place) > len(logs[agent]):
                    raise EnvError("an agent has more turns than it had")
                place[:] = logs[agent][used[agent] : used[agent] + len(place)]
                used[agent] += len(place)

        try:
            self.restart(i, snapshot.start)
            for done in range(0, snapshot.moves, _REDONE_AT_ONCE):
                for table in tables:
                    table.rewind()
                self.run(
                    act,
                    min(snapshot.moves - done, _REDONE_AT_ONCE),
                    [env == i for env in range(self.agent_groups.n_envs)],
                )
                if not self.quota[i]:
                    return "repeating its actions ended the episode early"
        except EnvError as error:
            return f"repeating its actions failed ({str(error).splitlines()[-1]})"
        for agent, (recorder, row) in enumerate(self.cursor_rows(i)):
            group, stream = self.agent_groups.stream(i, agent)
            if name := _difference(recorder.table, row, real[group], int(real[group].waiting_rows()[stream])):
                return f"repeating its actions led to another {name}"
        return None if same(self.generators[i].get(), snapshot.random_state) else "its random state came out different"

    def reset(self) -> None:
        """Give up the running episodes, and start fresh ones."""
        for i in range(len(self.envs)):
            self.restart(i, None)

    @abstractmethod
    def begin(self) -> None:
        """Write the observations of the first reset."""

    @abstractmethod
    def restart(self, i: int, start: int | Mapping[str, Any] | None) -> None:
        """Give up one environment's episode. The next starts from a seed, from a random state, or as it comes."""

    @abstractmethod
    def play(self, act: Act, steps: int) -> None:
        """Take up to `steps` steps, for which the tables have room. Keep `tick`, `steps` and cursors true."""


def _difference(table: Table, row: int, other: Table, other_row: int) -> str | None:
    names = {"t": "step", "_state": "turn", "_return": "return"}
    if table["_state"][row] != EMPTY:
        names |= {"obs": "observation", "reward": "reward"} | ({"mask": "mask"} if table.layout.spec.masked else {})
    for column, name in names.items():
        pairs = zip(table.leaves(column), other.leaves(column), strict=True)
        if not all(np.array_equal(mine[row], theirs[other_row]) for mine, theirs in pairs):
            return name
    return None
