"""The base of all drivers. A driver steps a worker's environments, and writes their streams."""

import copy
import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick.envs.journal import EnvSnapshot, EpisodeStart, Journal
from rollick.envs.player_map import PlayerMap
from rollick.envs.recorder import InfoKeys, Recorder
from rollick.envs.requests import EnvRequest, carry_out
from rollick.envs.states import Generators, OwnState, stored_alike
from rollick.errors import BadValueError, ConfigError, EnvError, RollickError
from rollick.experience.layout import Layout
from rollick.experience.rollout import Ending
from rollick.experience.table import Table
from rollick.kernels.records import EMPTY
from rollick.seeding import env_seed
from rollick.spaces.groups import AgentGroups
from rollick.spaces.tree import Array

Act = Callable[[int, int, Array], None]
"""`act(group, player, rows)` has a player write its actions into waiting rows of a group's table."""

# The entries of `Driver.pulse`.
PULSE_ENV = 0
PULSE_COUNT = 1
IDLE = -1
"""In place of an environment's index in `Driver.pulse`: none is being called."""

_REPEATED_AT_ONCE = 64  # steps, when an episode is played again


@dataclass(frozen=True)
class DriverOptions:
    """The settings of a sampler that its drivers need.

    Attributes:
        seed: The run's seed, from which each environment's is derived.
        info_keys: The `info` keys to store as columns.
        fallback_action: The action that becomes legal where a mask leaves none, a dict of those by agent, or None.
        action_log_limit: The most steps of an episode whose actions are logged, so that it can be played again.
    """

    seed: int
    info_keys: InfoKeys
    fallback_action: Any
    action_log_limit: int


def fallback_by_agent(given: object, agents: Sequence[Hashable]) -> bool:
    """Whether the `fallback_action` that was `given` is a dict by agent, as opposed to a Dict action."""
    return isinstance(given, Mapping) and any(name in agents for name in given)


def env_error(env: int | str, when: str, error: Exception) -> RollickError:
    """The public error for something that went wrong in an environment. `when` is a phrase such as "at step 3"."""
    if isinstance(error, ConfigError):
        return error
    if isinstance(error, BadValueError):
        # A message that ends in an ellipsis needs no full stop.
        return EnvError(f"Environment {env}, {when}: {error}.".replace("....", "..."))
    frames = error.__traceback__.tb_next if error.__traceback__ else None  # the first frame is the caller's
    trace = "".join(traceback.format_exception(type(error), error, frames))
    return EnvError(f"Environment {env} raised {type(error).__name__} {when}:\n\n{trace.rstrip()}")


def with_info(ending: Ending, info_keys: InfoKeys, info: Mapping[str, Any]) -> Ending:
    """An ending with copies of the `info_keys` of its last step's `info`, or their defaults."""
    values = {}
    for key, declared in info_keys.items():
        if key in info:
            values[key] = copy.deepcopy(info[key])
        elif declared is not None and declared.initial is not None:
            values[key] = declared.tree.nest([leaf.copy() if leaf.ndim else leaf.item() for leaf in declared.initial])
    return ending._replace(info=values)


class Driver(ABC):
    """Steps a worker's environments, and writes their streams into tables.

    Subclasses reset their environments when they are made, since only then are the masks known. The worker then calls
    `attach` and `begin`, and `run` for each collection. Methods count environments from 0 within the worker.

    Attributes:
        envs: The worker's environments. A batched environment is one entry.
        first: The index of the first of them among all the sampler's environments.
        pulse: The index of the environment being called (or IDLE), and a count that rises between two calls
            to the same one. A parent process reads them to tell which environment hung or crashed.
        agent_groups: The environments' agents and spaces.
        recorders: One for each group's table.
        player_map: Which player acts for which agent.
        endings: The episodes that have ended. The worker empties it for each collection.
        steps: The steps of all environments, added up. The worker zeroes it for each collection.
        tick: How many times the environments have been stepped in this collection.
        quota: The episode ends that each environment still owes.
        cancelled: Set from another thread to end `run` after the present step.
    """

    agent_groups: AgentGroups

    def __init__(
        self, envs: Sequence[Any], first: int, options: DriverOptions, pulse: memoryview, n_agents: int = 1
    ) -> None:
        self.envs = envs
        self.first = first
        self.options = options
        self.pulse = pulse

        # What snapshots are made from. An environment that offers its state needs no log of its actions.
        self.generators = [Generators(env.unwrapped) for env in envs]
        self.own_states = [OwnState(env) for env in envs]
        limits = [0 if own.is_offered else options.action_log_limit for own in self.own_states]
        self.journals = [Journal(n_agents, limit) for limit in limits]

        self.next_resets: dict[int, dict[str, Any]] = {}  # the arguments that were asked for, by environment
        self.recorders: list[Recorder] = []
        self.player_map = PlayerMap()
        self.endings: list[Ending] = []
        self.steps = 0
        self.tick = 0
        self.quota: list[float] = []
        self.cancelled = False

    @abstractmethod
    def begin(self) -> None:
        """Write the observations of the first reset into the attached tables."""

    @abstractmethod
    def restart(self, i: int, start: EpisodeStart) -> None:
        """Give up one environment's episode. The next starts from a seed, from a random state, or as it comes."""

    @abstractmethod
    def play(self, act: Act, steps: int) -> None:
        """Take up to `steps` steps, for which the tables have room, and advance `tick`, `steps` and the cursors."""

    def attach(self, tables: Sequence[Table], info_keys: InfoKeys | None = None) -> None:
        """Write into `tables` from here on, one for each group. `info_keys` overrides those of the options."""
        if info_keys is None:
            info_keys = self.options.info_keys
        given = self.options.fallback_action
        agents = self.agent_groups.agents
        if fallback_by_agent(given, agents):
            fallbacks = [given.get(agent) for agent in agents]
        else:
            fallbacks = [given] * len(agents)
        self.recorders = [
            Recorder(table, info_keys, [fallbacks[agent] for agent in members])
            for table, members in zip(tables, self.agent_groups.members, strict=True)
        ]

    def run(self, act: Act, steps: float, quota: Sequence[float] | None) -> None:
        """Step each environment `steps` times, or until it has met its `quota` of episode ends. Full tables grow."""
        self.quota = [math.inf] * self.agent_groups.n_envs if quota is None else list(quota)
        self.tick = 0
        while self.tick < steps and (quota is None or max(self.quota) > 0) and not self.cancelled:
            ahead = steps - self.tick
            for recorder in self.recorders:
                table = recorder.table
                room = table.room()
                while not room:
                    table.resize(2 * table.capacity + 14)
                    room = table.room()
                if room < ahead:
                    ahead = room
            self.play(act, int(ahead))

    def reset(self) -> None:
        """Give up the running episodes, and start fresh ones."""
        for i in range(len(self.envs)):
            self.restart(i, None)

    def answer(self, env: int, request: EnvRequest) -> Any:
        """Carry out a request for one of the worker's environments, between two steps. A failure is an `EnvError`."""
        if request.kind == "seed":
            self.next_resets.setdefault(env, {})["seed"] = request.args[0]
            return None
        if request.kind == "set_options":
            self.next_resets.setdefault(env, {})["options"] = request.args[0]
            return None
        self.calling(env)
        try:
            return carry_out(self.envs[env], request)
        except Exception as error:
            raise env_error(self.first + env, f"in {request.kind}({request.name!r})", error) from error
        finally:
            self.pulse[PULSE_ENV] = IDLE

    def calling(self, env: int) -> None:
        """Note in the `pulse` that an environment is about to be called."""
        self.pulse[PULSE_COUNT] += 1
        self.pulse[PULSE_ENV] = self.first + env

    def finish_episode(self, recorder: Recorder, row: int, env: int, info: Mapping[str, Any], monitored: bool) -> None:
        """Keep the last observation, in `row`, of a lone agent's episode, and add the episode to `endings`."""
        recorder.keep_final(row)
        outcome = recorder.outcome(row, info, monitored)
        if outcome is not None:
            reward, length, success = outcome
            agent = None
            player = 0
            moves = length
            # Keywords would make this slower, and it runs at every episode's end.
            ending = Ending(self.tick, self.first + env, agent, reward, length, success, player, moves)
            self.endings.append(with_info(ending, recorder.info_keys, info) if recorder.info_keys else ending)

    def cursor_rows(self, env: int) -> list[tuple[Recorder, int]]:
        """For each agent of an environment: the recorder of its table, and the row that comes next in its stream."""
        rows = []
        for agent in range(len(self.agent_groups.agents)):
            group, stream = self.agent_groups.stream(env, agent)
            recorder = self.recorders[group]
            table = recorder.table
            rows.append((recorder, stream * table.capacity + int(table.cursors[stream])))
        return rows

    def take_snapshots(self) -> list[EnvSnapshot]:
        """A snapshot of each environment. It has only the actions since the last one: see `EnvSnapshot.after`."""
        snapshots = []
        for i, (journal, own) in enumerate(zip(self.journals, self.own_states, strict=True)):
            self.calling(i)
            try:
                random_state = self.generators[i].get()
                own_state = own.get() if own.is_offered else None
                snapshots.append(journal.snapshot(random_state, own_state))
            except Exception as error:
                raise env_error(self.first + i, "in get_state()", error) from None
        return snapshots

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        """Bring the environments back from their snapshots, to where the tables have them.

        Returns:
            The reason for each environment that couldn't be brought back. It starts a fresh episode.
        """
        recorders = self.recorders
        tables = [recorder.table for recorder in recorders]
        scratch = [
            Table.empty(Layout(table.layout.spec), len(table.records), capacity=_REPEATED_AT_ONCE + 1, history=0)
            for table in tables
        ]
        problems = []
        for i, snapshot in enumerate(snapshots):
            if snapshot.own_state is not None:
                problem = self._set_state(i, snapshot)
            else:
                self.attach(scratch, info_keys={})
                problem = self.repeat_episode(i, snapshot, tables)
                self.recorders = recorders
            if problem is not None:
                problems.append(f"environment {self.first + i}: {problem}")
                rows_so_far = sum(int(recorder.table["_position"][row]) for recorder, row in self.cursor_rows(i))
                self.restart(i, env_seed(self.options.seed, self.first + i, rows_so_far))
        self.endings = []
        self.steps = 0
        return problems

    def _set_state(self, i: int, snapshot: EnvSnapshot) -> str | None:
        """Bring an environment back through its `set_state`. Returns why that didn't work, or None."""
        if not self.own_states[i].is_offered:
            return "it no longer has get_state and set_state"
        self.calling(i)
        self.journals[i].open(None, snapshot.moves)
        try:
            is_exact = self.own_states[i].set(snapshot.own_state)
            self.generators[i].set(snapshot.random_state)
        except Exception as error:
            raise env_error(self.first + i, "in set_state()", error) from None
        if not is_exact:
            return "after set_state, its get_state gives another state"
        return None

    def repeat_episode(self, i: int, snapshot: EnvSnapshot, expected: list[Table]) -> str | None:
        """Bring an environment back by playing its episode again, into the scratch tables that are attached.

        Returns:
            Why it didn't arrive where the `expected` tables have it, or None if it did.
        """
        if snapshot.start is None:
            return f"its episode is longer than action_log_limit={self.options.action_log_limit}"
        scratch = [recorder.table for recorder in self.recorders]
        act = _act_from_logs(snapshot.actions, scratch, self.agent_groups)
        quota = [0] * self.agent_groups.n_envs  # only this environment steps, and no further than its episode's end
        quota[i] = 1
        try:
            self.restart(i, snapshot.start)
            for done in range(0, snapshot.moves, _REPEATED_AT_ONCE):
                for table in scratch:
                    table.rewind()
                self.run(act, min(snapshot.moves - done, _REPEATED_AT_ONCE), quota)
                if not self.quota[i]:
                    return "repeating its actions ended the episode early"
        except EnvError as error:
            return f"repeating its actions failed ({str(error).splitlines()[-1]})"

        for agent, (recorder, row) in enumerate(self.cursor_rows(i)):
            group, stream = self.agent_groups.stream(i, agent)
            expected_row = int(expected[group].waiting_rows()[stream])
            difference = _difference(recorder.table, row, expected[group], expected_row)
            if difference is not None:
                return f"repeating its actions led to another {difference}"
        if not stored_alike(self.generators[i].get(), snapshot.random_state):
            return "its random state came out different"
        return None


def _act_from_logs(actions: Sequence[bytearray], tables: Sequence[Table], agent_groups: AgentGroups) -> Act:
    """An `Act` that writes each agent's logged `actions` into `tables`, one after another."""
    logs = [np.frombuffer(bytes(log), np.uint8) for log in actions]
    used = [0] * len(logs)  # bytes

    def act(group: int, player: int, rows: Array) -> None:
        table = tables[group]
        members = agent_groups.members[group]
        for row in rows.tolist():
            stream, index = divmod(row, table.capacity)
            agent = members[stream % len(members)]
            action = table.records[stream, index, table.layout.action_bytes]
            end = used[agent] + len(action)
            if end > len(logs[agent]):
                raise EnvError("an agent has more turns than it had")
            action[:] = logs[agent][used[agent] : end]
            used[agent] = end

    return act


def _difference(table: Table, row: int, other: Table, other_row: int) -> str | None:
    """The user's word for the first thing in which two cursor rows differ, or None if they agree."""
    words = {"t": "step", "_state": "turn", "_return": "return"}
    if table["_state"][row] != EMPTY:
        words["obs"] = "observation"
        words["reward"] = "reward"
        if table.layout.spec.masked:
            words["mask"] = "mask"
    for column, word in words.items():
        pairs = zip(table.leaves(column), other.leaves(column), strict=True)
        if not all(np.array_equal(mine[row], theirs[other_row]) for mine, theirs in pairs):
            return word
    return None
