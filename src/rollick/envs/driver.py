"""The base of all drivers. A driver steps a worker's environments, and writes their streams."""

import copy
import math
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from rollick import checks
from rollick.envs.changes import BEFORE, OPENING, Change, ChangeLog, may_change
from rollick.envs.description import Describer, differences
from rollick.envs.global_random import GlobalRandom
from rollick.envs.journal import EnvSnapshot, EpisodeStart, Journal
from rollick.envs.player_map import PlayerMap
from rollick.envs.recorder import InfoKeys, Recorder
from rollick.envs.requests import EnvRequest, carry_out
from rollick.envs.source import is_batched
from rollick.envs.states import Generators, LastingState, OwnState, stored_alike
from rollick.envs.survey import survey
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
_MOST_DIFFERENCES = 4  # that a message lists


class Doubt(str):
    """A reason to think that a restored environment isn't as it was, though its episode goes on."""


class LinkedActors(NamedTuple):
    """The programs of all players, for one thread's kernel to run.

    Attributes:
        addresses: int64 `[groups, players]`: where each `ActingProgram` is packed, or 0 if there is none.
        kept_alive: The owners of that memory.
    """

    addresses: Array
    kept_alive: object


class Actors(Protocol):
    """What the driver of compiled environments knows of the actors, besides `Act`."""

    seconds: float
    """The time spent acting."""

    def linked(self, n_threads: int, late_columns: Collection[str]) -> Sequence[LinkedActors] | None:
        """The programs for each thread, as the same object while they stay valid.

        None if some actor is no program, or reads one of the `late_columns`, which kernels don't write.
        """


class Compilation(NamedTuple):
    """What came of compiling a worker's environments.

    Attributes:
        refusal: Why they run in Python, or None if they are compiled.
        left_out: The names of what compiled code doesn't compute, since nothing reads it.
    """

    refusal: str | None = None
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class DriverOptions:
    """The settings of a sampler that its drivers need.

    Attributes:
        seed: The run's seed, from which each environment's is derived.
        info_keys: The `info` keys to store as columns.
        fallback_action: The action that becomes legal where a mask leaves none, a dict of those by agent, or None.
        action_log_limit: The most steps of an episode whose actions are logged, so that it can be played again.
        central_state: Whether a game's rows hold what a central critic sees.
        compile_env: Whether to compile the environments. With "auto", a refusal is no error.
    """

    seed: int
    info_keys: InfoKeys
    fallback_action: Any
    action_log_limit: int
    central_state: bool = False
    compile_env: bool | Literal["auto"] = False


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


def cause_of(error: Exception) -> Exception | None:
    """The `__cause__` for `env_error`'s result: the environment's own exception, and none of Rollick's making."""
    return None if isinstance(error, ConfigError | BadValueError) else error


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
        global_random: Each environment's own states of `np.random` and `random`. Calls to it go through that.
        agent_groups: The environments' agents and spaces.
        recorders: One for each group's table.
        player_map: Which player acts for which agent.
        endings: The episodes that have ended. The worker empties it for each collection.
        steps: The steps of all environments, added up. The worker zeroes it for each collection.
        tick: How many times the environments have been stepped in this collection.
        quota: The episode ends that each environment still owes.
        cancelled: Whether `run` is to end after the present step.
        is_watched: Whether the script's code may have run since the last collection.
        actors: Those that `run`'s `act` calls.
    """

    agent_groups: AgentGroups
    actors: Actors

    def __init__(
        self, envs: Sequence[Any], first: int, options: DriverOptions, pulse: memoryview, n_agents: int = 1
    ) -> None:
        self.envs = envs
        self.first = first
        self.options = options
        self.pulse = pulse

        surveys = [survey(env) for env in envs]
        self.global_random = [
            GlobalRandom(found.generators, on_trial=found.has_own_code, seed=env_seed(options.seed, first + i))
            for i, found in enumerate(surveys)
        ]

        # What snapshots are made from. An environment that offers its state needs no log of its actions.
        self.generators = [Generators(env.unwrapped, own) for env, own in zip(envs, self.global_random, strict=True)]
        self.own_states = [OwnState(env) for env in envs]
        limits = [0 if own.is_offered else options.action_log_limit for own in self.own_states]
        self.journals = [Journal(n_agents, limit) for limit in limits]
        self._changes = [ChangeLog() for _ in envs]
        self._lasting = [LastingState(env) for env in envs]
        self._lasting_at_start: list[Sequence[Any]] = [()] * len(envs)
        self._describers = [Describer(env, found) for env, found in zip(envs, surveys, strict=True)]

        # While an environment is restored: the changes that it has yet to repeat, and what speaks against it so far.
        self._due: deque[Change] = deque()
        self._doubts: list[str] = []

        self.recorders: list[Recorder] = []
        self.player_map = PlayerMap()
        self.endings: list[Ending] = []
        self.steps = 0
        self.tick = 0
        self.quota: list[float] = []
        self.cancelled = False
        self.is_watched = True

    @abstractmethod
    def begin(self) -> None:
        """Write the observations of the first reset into the attached tables."""

    @abstractmethod
    def restart(self, i: int, start: EpisodeStart) -> None:
        """Give up one environment's episode. The next starts from a seed, from a random state, or as it comes."""

    @abstractmethod
    def play(self, act: Act, steps: int) -> None:
        """Take up to `steps` steps, for which the tables have room, and advance `tick`, `steps` and the cursors."""

    def fetch(self, env: int) -> None:  # noqa: B027 (only compiled environments have anything to do)
        """Bring an environment's Python object up to date, for code that may read or change it."""

    def show(self, env: int) -> None:  # noqa: B027
        """Bring an environment's Python object up to date, for code that only reads it."""

    def close(self) -> None:  # noqa: B027
        """Stop any threads of the driver's own."""

    def cancel(self) -> None:
        """From another thread, end `run` after the present step."""
        self.cancelled = True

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
        if is_batched(self.envs[0]):
            raise ConfigError(f"{request} can't reach one member of a batched environment. Call that object's methods.")
        if request.kind == "seed":
            request = request._replace(args=(checks.optional(checks.whole(0))("seed", request.args[0]),))
        change = Change.of(request, self.moves_of(env)) if may_change(request) else None
        global_random = self.global_random[env]
        states_before = global_random.get()
        result = None
        try:
            if request.kind not in ("seed", "set_options"):  # those wait in the log for the next reset
                self.calling(env)
                result = global_random.call(carry_out, self.envs[env], request)
        except Exception as error:
            raise env_error(self.first + env, f"in {request}", error) from cause_of(error)
        finally:
            self.pulse[PULSE_ENV] = IDLE
        if change is None:
            global_random.set(states_before)  # what isn't repeated must not move them on
        else:
            self._changes[env].add(change)
        return result

    def moves_of(self, i: int) -> int:
        """An environment's steps in its running episode."""
        return self.journals[i].moves

    def awaits_arguments(self, i: int) -> bool:
        """Whether a request has asked for a seed or options at an environment's next reset."""
        recent = self._changes[i].recent
        return any(change.moves != OPENING and change.request.kind in ("seed", "set_options") for change in recent)

    def open_episode(self, i: int, start: EpisodeStart) -> dict[str, Any]:
        """Get an environment ready for its reset, and open its journal. Returns the arguments for `reset`."""
        arguments = {}
        if self._changes[i].recent:
            arguments = self._changes[i].begin_episode()
            start = arguments.get("seed", start)
        if self._lasting[i].wrappers:
            self._lasting_at_start[i] = self._lasting[i].get()
        if isinstance(start, int):
            arguments["seed"] = start
            self.global_random[i].seed(start)
        else:
            if start is not None:
                self.generators[i].set(start)
            start = self.generators[i].get()
        self.journals[i].open(start)
        return arguments

    def note_call(self, env: int) -> None:
        """Note in the `pulse` that an environment is about to be called."""
        self.pulse[PULSE_COUNT] += 1
        self.pulse[PULSE_ENV] = self.first + env

    calling = note_call
    """Get ready to call an environment from Python. A compiled one is also fetched."""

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
                own_state = self.global_random[i].call(own.get) if own.is_offered else None
                snapshot = journal.snapshot(random_state, own_state)._replace(
                    changes=self._changes[i].news(),
                    wrappers=self._lasting[i].get(),
                    wrappers_at_start=self._lasting_at_start[i],
                    arguments=self._describers[i].arguments(),
                    attributes=None if own.is_offered else self._describers[i].attributes(),
                )
            except Exception as error:
                when = "in get_state()" if own.is_offered else "while its state was read"
                raise env_error(self.first + i, when, error) from cause_of(error)
            snapshots.append(snapshot)
        return snapshots

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        """Bring the environments back from their snapshots, to where the tables have them.

        Returns:
            The reason for each environment that couldn't be brought back, which starts a fresh episode. After those, a
            `Doubt` for each that goes on with its episode, but differs in something else.
        """
        scratch = [
            Table.empty(Layout(recorder.spec), len(recorder.table.records), capacity=_REPEATED_AT_ONCE + 1, history=0)
            for recorder in self.recorders
        ]
        problems: list[str] = []
        for i, snapshot in enumerate(snapshots):
            changes = self._plan_changes(i, snapshot)
            self.global_random[i].keep(snapshot.random_state)
            problem = self.bring_back(i, snapshot, scratch)
            self._changes[i] = changes
            self._lasting[i].set(snapshot.wrappers)

            doubts = self._doubts + self._differences(i, snapshot, is_back=problem is None)
            reasons = "; ".join([problem, *doubts] if problem else doubts)
            if problem is not None:
                problems.append(f"environment {self.first + i}: {reasons}")
                rows_so_far = sum(int(recorder.table["_position"][row]) for recorder, row in self.cursor_rows(i))
                self.restart(i, env_seed(self.options.seed, self.first + i, rows_so_far))
            elif doubts:
                problems.append(Doubt(f"environment {self.first + i}: {reasons}"))
        self.endings = []
        self.steps = 0
        return sorted(problems, key=lambda problem: isinstance(problem, Doubt))

    def bring_back(self, i: int, snapshot: EnvSnapshot, scratch: Sequence[Table]) -> str | None:
        """Give an environment its snapshot's changes and state. Returns why that didn't work, or None."""
        if snapshot.own_state is not None:
            self.repeat_changes(i)
            return self._set_state(i, snapshot)
        recorders = self.recorders
        self.attach(scratch, info_keys={})
        problem = self.repeat_episode(i, snapshot, [recorder.table for recorder in recorders])
        self.recorders = recorders
        self.repeat_changes(i)  # those that a failure has left over
        return problem

    def _plan_changes(self, i: int, snapshot: EnvSnapshot) -> ChangeLog:
        """Line up the snapshot's changes for `repeat_changes`, and return the environment's log after them."""
        assert snapshot.changes is not None
        stored = ChangeLog(map(Change.unpack, snapshot.changes))
        self._due = self._changes[i].still_to_make(stored)
        lost = dict.fromkeys(str(change.request) for change in stored if change.is_lost)
        self._doubts = [f"{request} can't be repeated, since its arguments couldn't be stored" for request in lost]
        for request in self._changes[i].overruled_by(stored):
            self._doubts.append(f"{request} gave it a new value, and the checkpoint's takes its place")
        stored.keep_for_lost(self._changes[i])
        self._changes[i] = ChangeLog()
        return stored

    def repeat_changes(self, i: int, moves: float = math.inf) -> None:
        """Have an environment repeat the changes that are due, up to those that came after so many moves."""
        while self._due and self._due[0].moves <= moves:
            change = self._due.popleft()
            try:
                for _ in range(change.times):
                    self.calling(i)
                    self.global_random[i].call(carry_out, self.envs[i], change.as_call())
            except Exception as error:
                self._doubts.append(f"repeating {change.request} failed ({type(error).__name__}: {error})")

    def _differences(self, i: int, snapshot: EnvSnapshot, is_back: bool) -> list[str]:
        """In what an environment differs from the snapshot's. Its attributes count only if its episode `is_back`."""
        found = differences(snapshot.arguments or {}, self._describers[i].arguments())
        if is_back and snapshot.attributes:
            found += differences(snapshot.attributes, self._describers[i].attributes())
        return list(dict.fromkeys(found))[:_MOST_DIFFERENCES]

    def _set_state(self, i: int, snapshot: EnvSnapshot) -> str | None:
        """Bring an environment back through its `set_state`. Returns why that didn't work, or None."""
        if not self.own_states[i].is_offered:
            return "it no longer has get_state and set_state"
        self.calling(i)
        self.journals[i].open(None, snapshot.moves)
        try:
            is_exact = self.global_random[i].call(self.own_states[i].set, snapshot.own_state)
            self.generators[i].set(snapshot.random_state)
        except Exception as error:
            raise env_error(self.first + i, "in set_state()", error) from cause_of(error)
        if not is_exact:
            return "after set_state, its get_state gives another state"
        return None

    def repeat_episode(self, i: int, snapshot: EnvSnapshot, expected: list[Table]) -> str | None:
        """Bring an environment back by playing its episode again, into the scratch tables that are attached.

        Returns:
            Why it didn't arrive where the `expected` tables have it, or None if it did.
        """
        if snapshot.compiled is not None:
            return "it was compiled, and now runs in Python. Resume with compile_env=True"
        if snapshot.start is None:
            return f"its episode is longer than action_log_limit={self.options.action_log_limit}"
        scratch = [recorder.table for recorder in self.recorders]
        act = _act_from_logs(snapshot.actions, scratch, self.agent_groups)
        quota = [0] * self.agent_groups.n_envs  # only this environment steps, and no further than its episode's end
        quota[i] = 1
        self.repeat_changes(i, BEFORE)
        if self._due and self._due[0].moves == OPENING:  # the options wait for the reset, as they did at first
            self._changes[i].add(Change.of(self._due.popleft().request, moves=0))
        self._lasting[i].set(snapshot.wrappers_at_start)
        try:
            self.restart(i, snapshot.start)
            done = 0
            self.repeat_changes(i, done)
            while done < snapshot.moves:
                next_change = self._due[0].moves if self._due else snapshot.moves
                stop = min(done + _REPEATED_AT_ONCE, next_change, snapshot.moves)
                for table in scratch:
                    table.rewind()
                self.run(act, stop - done, quota)
                if not self.quota[i]:
                    return "repeating its actions ended the episode early"
                done = stop
                self.repeat_changes(i, done)
        except EnvError as error:
            return f"repeating its actions failed ({str(error).splitlines()[-1]})"

        for agent, (recorder, row) in enumerate(self.cursor_rows(i)):
            group, stream = self.agent_groups.stream(i, agent)
            expected_row = int(expected[group].waiting_rows()[stream])
            difference = _difference(recorder.table, row, expected[group], expected_row)
            if difference is not None:
                return f"repeating its actions led to another {difference}"
        random_state = self.generators[i].get()
        # An older checkpoint has no global states.
        if not stored_alike({name: random_state.get(name) for name in snapshot.random_state}, snapshot.random_state):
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
