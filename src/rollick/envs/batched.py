"""The driver of an environment that is already batched, and so can't step one member alone."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollick.envs.driver import IDLE, PULSE_COUNT, PULSE_ENV, Act, Driver, DriverOptions, cause_of, env_error
from rollick.envs.journal import EnvSnapshot, EpisodeStart
from rollick.envs.source import descends_from
from rollick.envs.supersuit_vectors import SuperSuitSb3Vector, SuperSuitVector
from rollick.envs.vectors import AleVector, GymnasiumVector, Info, Infos, Sb3Vector, Vector, supersuit_adapter_in
from rollick.errors import BadValueError
from rollick.experience.table import Table
from rollick.kernels.records import EMPTY, SOUND, close_rows
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array, numeric


class BatchedDriver(Driver):
    """Steps one batched environment. Member i writes stream i of the one table.

    Attributes:
        vector: The environment, behind the interface that all batched kinds share.
        spec: The spaces of one member.
    """

    def __init__(self, env: object, options: DriverOptions, pulse: memoryview) -> None:
        super().__init__([env], first=0, options=options, pulse=pulse)
        self._member: int | None = None  # whose data is being written, for error messages
        try:
            vector = self.vector = _adapt(env)
            obs, infos = self.global_random[0].call(vector.reset, options.seed)
            self._first_reset = copy.deepcopy((obs, [infos(i) for i in range(vector.size)]))
            masked = has_mask(vector.observation_space) or MASK_KEY in infos(0) or vector.has_mask_method
            self.spec = Spec(vector.observation_space, vector.action_space, masked)
        except Exception as error:
            raise env_error("batch", "in its first reset", error) from cause_of(error)
        self.agent_groups = AgentGroups(vector.size, {None: self.spec})
        # In next-step mode, the members whose next call only resets them.
        self._resetting = np.zeros(vector.size, bool)
        # Each member's latest action, by leaf.
        self._actions = [np.zeros((vector.size, *leaf.shape), leaf.dtype) for leaf in self.spec.action.tree.leaves]
        # The members' masks for the latest observations, once they have been asked for.
        self._masks: Sequence[Any] | None = None
        self._monitored = vector.monitored  # until its statistics prove wrong
        self._warned_of_reset = False

    def begin(self) -> None:
        obs, infos = self._first_reset
        self._restart_all(lambda: (obs, infos.__getitem__))

    def restart(self, i: int, start: EpisodeStart) -> None:
        """Give up the episodes of all members. The next start from a seed, or as they come."""
        seed = start if isinstance(start, int) else None
        if seed is not None:
            self.global_random[0].seed(seed)
        self.calling(0)
        self._restart_all(lambda: self.vector.reset(seed))

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        problems = super().restore(snapshots)
        table = self.recorders[0].table
        self._resetting = table["_state"][table.waiting_rows()] == EMPTY
        return problems

    def repeat_episode(self, i: int, snapshot: EnvSnapshot, expected: list[Table]) -> str | None:
        """Play nothing, and return the reason why a batched environment can't."""
        return "it is batched, so its members can't repeat their episodes one by one"

    def play(self, act: Act, steps: int) -> None:
        table = self.recorders[0].table
        for _ in range(steps):
            members = np.flatnonzero(~self._resetting)
            rows = table.waiting_rows()[members]
            self.pulse[PULSE_ENV] = IDLE
            if len(rows):
                act(0, 0, rows)  # the only group and player
            self.pulse[PULSE_COUNT] += 1
            self.pulse[PULSE_ENV] = 0
            self._member = None
            try:
                self.global_random[0].step(self._step, members, rows)
            except Exception as error:
                when = f"after {table['_position'][table.waiting_rows()].max()} steps"
                raise self._failure(when, error) from cause_of(error)
            self.tick += 1
            self.steps += len(rows)
            if max(self.quota) <= 0 or self.cancelled:
                return

    def _step(self, members: Array, rows: Array) -> None:
        """Step the batch once, and close the `rows` of the `members` that acted. All others are only being reset."""
        vector = self.vector
        recorder = self.recorders[0]
        table = recorder.table

        # A member that is about to reset ignores its action, and is given its last one again.
        for action, column in zip(self._actions, table.leaves("action"), strict=True):
            action[members] = column[rows]
        actions = [action.copy() for action in self._actions]
        obs, reward, terminated, truncated, infos = vector.step(self.spec.action, actions)

        # Write what comes as arrays.
        leaves = self._receive(obs)
        reward = self._store("reward", reward, members, rows)
        terminated = self._store("terminated", terminated, members, rows)
        truncated = self._store("truncated", truncated, members, rows)
        for column, leaf in zip(table.leaves("obs"), leaves, strict=True):
            column[rows + 1] = leaf[members]
        ended = table["terminated"][rows] | table["truncated"][rows]

        # Write what needs a member's info: masks, info keys and the ends of episodes.
        needs_info = np.ones_like(ended) if self.spec.masked or recorder.info_keys else ended
        visits = zip(members[needs_info].tolist(), rows[needs_info].tolist(), ended[needs_info].tolist(), strict=True)
        endings = []
        first_infos: dict[int, Info] = {}  # of the episodes that have begun in this very step
        for i, row, done in visits:
            info = infos(i)
            self._member = i
            if done and vector.mode == AutoresetMode.SAME_STEP:
                final_obs, info, first_infos[i] = vector.ending(i, info)
                recorder.observe(row + 1, final_obs, info, method=None, live=False)
            else:
                if done and vector.mode == AutoresetMode.NEXT_STEP:
                    vector.require_not_reset(info)
                self._observe(i, row + 1, leaves, info, live=not done)
            recorder.write_info(row, info)
            if done:
                endings.append((i, row + 1, info))

        # Close the rows, and finish the episodes that ended.
        unsound = close_rows(table.records, rows.copy(), table.layout.checks)
        if unsound != SOUND:
            self._member = int(members[unsound])
            row = int(rows[unsound])
            raise recorder.fault(row + 1, closed=row)
        table.cursors[members] += 1
        for i, final_row, info in endings:
            self._member = i
            self._check_statistics(i, final_row, info)
            self.finish_episode(recorder, final_row, i, info, self._monitored)
            self.quota[i] -= 1

        # Begin the episodes that follow.
        finished = np.zeros(vector.size, bool)
        finished[members[ended]] = True
        if vector.mode == AutoresetMode.NEXT_STEP:
            first_infos = {i: infos(i) for i in np.flatnonzero(self._resetting).tolist()}
            for i, info in first_infos.items():
                self._member = i
                vector.require_reset(i, reward[i], bool(terminated[i] or truncated[i]), info)
            self._start_episodes(first_infos, leaves, first_infos.__getitem__)
            table["_state"][rows[ended] + 1] = EMPTY
            self._resetting = finished
        elif vector.mode == AutoresetMode.SAME_STEP:
            self._start_episodes(first_infos, leaves, first_infos.__getitem__)
        elif endings:  # autoreset is disabled
            self._member = None
            obs, infos = vector.reset(None, only=finished)
            leaves = self._receive(obs)
            self._check_untouched(~finished, leaves)
            self._start_episodes(np.flatnonzero(finished).tolist(), leaves, infos)

    def _store(self, name: str, values: object, members: Array, rows: Array) -> Array:
        """Check a batch of rewards or flags, and write those of the `members` into their `rows`. Returns the batch."""
        array = numeric(values, name)
        if array.shape != (self.vector.size,):
            raise BadValueError(f"{name} has shape {array.shape}, but {(self.vector.size,)} was expected")
        if name != "reward" and array.dtype != bool and not np.isin(array, (0, 1)).all():
            raise BadValueError(f"{name} is {array}, and not True or False")
        self.recorders[0].table[name][rows] = array[members]
        return array

    def _check_statistics(self, i: int, final_row: int, info: Info) -> None:
        """Stop believing a statistics wrapper that has missed steps. One that sees frames or lives counts more."""
        if not self._monitored or "episode" not in info:
            return
        reported = int(info["episode"]["l"])
        played = self.recorders[0].table["t"].item(final_row)
        if reported < played:
            self._monitored = False
            warnings.warn(
                f"The batched environment's statistics wrapper reports {reported} steps for an episode of {played} "
                f"in member {i}, so it doesn't follow the resets. Returns are now the sums of the rewards that Rollick "
                "is given. Wrap each member in gymnasium.wrappers.RecordEpisodeStatistics instead.",
                stacklevel=2,
            )

    def _check_untouched(self, members: Array, leaves: list[Array]) -> None:
        """Warn, once, if a reset of the others has changed the observations of the flagged `members`."""
        if self._warned_of_reset:
            return
        table = self.recorders[0].table
        rows = table.waiting_rows()[members]
        for column, leaf in zip(table.leaves("obs"), leaves, strict=True):
            if not np.array_equal(column[rows], leaf[members].astype(column.dtype, copy=False)):
                self._warned_of_reset = True
                warnings.warn(
                    "The batched environment's reset(options={'reset_mask': ...}) changed the observations of members "
                    "outside the mask. If it resets those too, their rows are wrong: mend it, or turn autoreset on.",
                    stacklevel=2,
                )
                return

    def _restart_all(self, reset: Callable[[], tuple[Any, Infos]]) -> None:
        """Give up every member's episode, and begin the next with the observations and infos that `reset` gives."""
        everyone = range(self.vector.size)
        for i in everyone:
            self.recorders[0].abandon(i)
        self._member = None
        try:
            obs, infos = self.global_random[0].call(reset)
            self.global_random[0].call(self._start_episodes, everyone, self._receive(obs), infos)
        except Exception as error:
            raise self._failure("in a reset", error) from cause_of(error)
        self._resetting[:] = False

    def _start_episodes(self, members: Iterable[int], leaves: list[Array], infos: Infos) -> None:
        """Make each of these members' waiting rows the first of an episode, with its part of the batch `leaves`."""
        recorder = self.recorders[0]
        rows = recorder.table.waiting_rows()
        for i in members:
            row = int(rows[i])
            self._observe(i, row, leaves, infos(i))
            recorder.begin(row)

    def _receive(self, obs: object) -> list[Array]:
        """The checked leaves of a new batch of observations. The masks of the batch before it are forgotten."""
        self._member = None
        self._masks = None
        return self.spec.obs.split(obs, "obs", (self.vector.size,))

    def _observe(self, i: int, row: int, leaves: list[Array], info: Info, live: bool = True) -> None:
        """Write member `i`'s part of the batch `leaves`, and its mask, into `row`."""
        self._member = i
        method = functools.partial(self._mask_of, i) if self.vector.has_mask_method else None
        obs = self.spec.obs.nest([leaf[i] for leaf in leaves])
        self.recorders[0].observe(row, obs, info, method, live)

    def _mask_of(self, i: int) -> object:
        """What member `i`'s `action_masks()` returns. All members are asked at once, and only once a batch."""
        if self._masks is None:
            self._masks = self.vector.masks()
            if len(self._masks) != self.vector.size:
                raise BadValueError(f"action_masks() gave {len(self._masks)} masks for {self.vector.size} members")
        return self._masks[i]

    def _failure(self, when: str, error: Exception) -> Exception:
        """The public error, which names the member and its step if one was being written, and otherwise says `when`."""
        if self._member is None:
            return env_error("batch", when, error)
        table = self.recorders[0].table
        row = table.waiting_rows()[self._member]
        return env_error(self._member, f"at step {table['_position'][row]}", error)


def _adapt(env: Any) -> Vector:
    """The `Vector` over a batched environment of any kind."""
    if descends_from(env, "VecEnv"):
        return Sb3Vector(env) if supersuit_adapter_in(env) is None else SuperSuitSb3Vector(env)
    if descends_from(env.unwrapped, "MarkovVectorEnv", "ConcatVecEnv", "ProcConcatVec"):
        return SuperSuitVector(env)
    if descends_from(env.unwrapped, "AtariVectorEnv"):
        return AleVector(env)
    return GymnasiumVector(env)
