"""The driver of an environment that is already batched, and so can't step one member alone."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollick.envs.driver import IDLE, Act, Driver, Options, failure
from rollick.envs.journal import EnvSnapshot
from rollick.envs.vectors import Infos, adapt
from rollick.errors import BadValueError
from rollick.experience.table import Table
from rollick.kernels.records import EMPTY, SOUND, close_rows
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array, numeric


class BatchedDriver(Driver):
    def __init__(self, env: Any, options: Options, pulse: memoryview) -> None:
        super().__init__([env], 0, options, pulse)
        self._member: int | None = None  # whose data is being written, for error messages
        try:
            self.vector = vector = adapt(env)
            obs, infos = vector.reset(options.seed)
            self._opening = copy.deepcopy((obs, [infos(i) for i in range(vector.size)]))
            masked = has_mask(vector.observation_space) or MASK_KEY in infos(0) or vector.has_mask_method
            self.spec = Spec(vector.observation_space, vector.action_space, masked)
        except Exception as error:
            raise failure("batch", "in its first reset", error) from None
        self.agent_groups = AgentGroups(vector.size, {None: self.spec})
        # In next-step mode, the members whose next call only resets them.
        self._resetting = np.zeros(vector.size, bool)
        self._actions = [np.zeros((vector.size, *leaf.shape), leaf.dtype) for leaf in self.spec.action.tree.leaves]
        self._masks: Any = None

    def begin(self) -> None:
        self._restart(lambda: (self._opening[0], self._opening[1].__getitem__))

    def restart(self, i: int, start: int | Mapping[str, Any] | None) -> None:
        self.calling(0)
        self._restart(lambda: self.vector.reset(start if isinstance(start, int) else None))

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        problems, table = super().restore(snapshots), self.recorders[0].table
        self._resetting = table["_state"][table.waiting_rows()] == EMPTY
        return problems

    def _redo(self, i: int, snapshot: EnvSnapshot, real: list[Table]) -> str | None:
        return "it is batched, so its members can't repeat their episodes one by one"

    def _restart(self, reset: Any) -> None:
        everyone = range(self.vector.size)
        for i in everyone:
            self.recorders[0].abandon(i)
        try:
            obs, infos = reset()
            self._start_episodes(everyone, self._receive(obs), infos)
        except Exception as error:
            raise self._failure("in a reset", error) from None
        self._resetting[:] = False

    def _failure(self, when: str, error: Exception) -> Exception:
        if self._member is None:
            return failure("batch", when, error)
        table = self.recorders[0].table
        return failure(self._member, f"at step {table['_position'][table.waiting_rows()[self._member]]}", error)

    def _receive(self, obs: Any) -> list[Array]:
        """Check a batch of observations. It also outdates the masks that the members were asked for."""
        self._member, self._masks = None, None
        return self.spec.obs.split(obs, "obs", (self.vector.size,))

    def _mask_of(self, i: int) -> Any:
        if self._masks is None:
            self._masks = self.vector.masks()
        return self._masks[i]

    def _observe(self, i: int, row: int, leaves: list[Array], info: Any, live: bool = True) -> None:
        self._member = i
        method = functools.partial(self._mask_of, i) if self.vector.has_mask_method else None
        self.recorders[0].observe(row, self.spec.obs.nest([leaf[i] for leaf in leaves]), info, method, live)

    def _start_episodes(self, members: Iterable[int], leaves: list[Array], infos: Infos) -> None:
        rows = self.recorders[0].table.waiting_rows()
        for i in members:
            self._observe(i, int(rows[i]), leaves, infos(i))
            self.recorders[0].begin(int(rows[i]))

    def play(self, act: Act, steps: int) -> None:
        table = self.recorders[0].table
        for _ in range(steps):
            members = np.flatnonzero(~self._resetting)
            rows = table.waiting_rows()[members]
            self.pulse[0] = IDLE
            if len(rows):
                act(0, 0, rows)
            self.pulse[1] += 1
            self.pulse[0], self._member = 0, None
            try:
                self._step(members, rows)
            except Exception as error:
                raise self._failure(f"after {table['_position'][table.waiting_rows()].max()} steps", error) from None
            self.tick += 1
            self.steps += len(rows)
            if max(self.quota) <= 0 or self.cancelled:
                return

    def _step(self, members: Array, rows: Array) -> None:
        recorder, vector, table = self.recorders[0], self.vector, self.recorders[0].table
        # A member that is about to reset ignores its action, and is given its last one again.
        for action, column in zip(self._actions, table.leaves("action"), strict=True):
            action[members] = column[rows]
        obs, *outcome, infos = vector.step(self.spec.action, [action.copy() for action in self._actions])
        leaves = self._receive(obs)
        for name, values in zip(("reward", "terminated", "truncated"), outcome, strict=True):
            array = numeric(values, name)
            if array.shape != (vector.size,):
                raise BadValueError(f"{name} has shape {array.shape}, but {(vector.size,)} was expected")
            if name != "reward" and array.dtype != bool and not np.isin(array, (0, 1)).all():
                raise BadValueError(f"{name} is {array}, and not True or False")
            table[name][rows] = array[members]
        for column, leaf in zip(table.leaves("obs"), leaves, strict=True):
            column[rows + 1] = leaf[members]
        ended = table["terminated"][rows] | table["truncated"][rows]

        endings, openings = [], {}
        detailed = np.ones_like(ended) if self.spec.masked or recorder.info_keys else ended
        for i, row, done in zip(*(array[detailed].tolist() for array in (members, rows, ended)), strict=True):
            self._member, info = i, infos(i)
            if done and vector.mode == AutoresetMode.SAME_STEP:
                final, info, openings[i] = vector.ending(i, info)
                recorder.observe(row + 1, final, info, None, live=False)
            else:
                self._observe(i, row + 1, leaves, info, live=not done)
            recorder.write_info(row, info)
            if done:
                endings.append((i, row + 1, info))
        unsound = close_rows(table.records, rows.copy(), table.layout.checks)
        if unsound != SOUND:
            self._member = int(members[unsound])
            raise recorder.fault(int(rows[unsound]) + 1, int(rows[unsound]))
        table.cursors[members] += 1
        for i, row, info in endings:
            self.log(recorder, row, i, info, vector.monitored)
            self.quota[i] -= 1

        finished = np.zeros(vector.size, bool)
        finished[members[ended]] = True
        if vector.mode == AutoresetMode.NEXT_STEP:
            self._start_episodes(np.flatnonzero(self._resetting).tolist(), leaves, infos)
            table["_state"][rows[ended] + 1] = EMPTY
            self._resetting = finished
        elif vector.mode == AutoresetMode.SAME_STEP:
            self._start_episodes(openings, leaves, openings.__getitem__)
        elif endings:
            obs, infos = vector.reset(None, only=finished)
            self._start_episodes(np.flatnonzero(finished).tolist(), self._receive(obs), infos)
