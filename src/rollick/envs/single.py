"""The driver of plain Gymnasium environments. Its inner loop is the hottest Python code in the library."""

import copy
import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.driver import IDLE, PULSE_COUNT, PULSE_ENV, Act, Driver, DriverOptions, cause_of, env_error
from rollick.envs.intake import Take, attach_intake
from rollick.envs.journal import EnvSnapshot, EpisodeStart
from rollick.envs.recorder import MaskMethod, Recorder, flags, scalar, unpack_reset
from rollick.envs.source import descends_from
from rollick.errors import BadValueError
from rollick.kernels.intake import GOES_ON, UNSOUND, UNUSUAL, WRITTEN
from rollick.seeding import env_seed
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array

_ResetResult = tuple[Any, dict[str, Any]]

_MOST_PENDING = 256  # steps whose actions may wait to be written to the journals
_INFO = 4  # its place in what `step` returns
_STEP_CONTRACT = "step() must return (observation, reward, terminated, truncated, info)"


def is_monitored(env: object) -> bool:
    """Whether a wrapper reports the episodes' statistics in `info["episode"]`."""
    while not descends_from(env, "RecordEpisodeStatistics", "Monitor"):
        if not isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            return False
        env = env.env
    return getattr(env, "_stats_key", "episode") == "episode"


def _mask_method(env: gymnasium.Env[Any, Any]) -> MaskMethod:
    if not env.has_wrapper_attr("action_masks"):
        return None
    method: MaskMethod = env.get_wrapper_attr("action_masks")
    return method


class SingleDriver(Driver):
    """Steps plain Gymnasium environments one after another. Environment i writes stream i of the one table.

    A kernel takes the usual result of `step` or `reset` into its record. The `Recorder` writes any other.
    """

    def __init__(self, envs: Sequence[Any], first: int, options: DriverOptions, pulse: memoryview) -> None:
        super().__init__(envs, first, options, pulse)
        self._mask_methods = [_mask_method(env) for env in envs]
        self._monitored = [is_monitored(env) for env in envs]

        # What `play` calls `step` of: each environment itself, unless it needs its own global random state in place.
        self._stepped = list(envs)
        for i, own in enumerate(self.global_random):
            if own.is_active:
                self._stepped[i] = SimpleNamespace(step=functools.partial(self._step_with_own_random, i))
                if (method := self._mask_methods[i]) is not None:
                    self._mask_methods[i] = functools.partial(own.call, method)

        # Each environment's waiting row, which the kernel moves on. The memoryview is quicker to index.
        self._rows = np.zeros(len(envs), np.int64)
        self._row_of: Any = self._rows.data
        self._records: Array | None = None  # the storage that the kernels are attached to

        # The kernel gathers the actions in `_pending`, and they go to the journals many at a time.
        self._n_pending = np.zeros(len(envs), np.int64)
        self._pending_room = _MOST_PENDING  # the steps that may be taken before that

        self._first_resets: list[_ResetResult] = []  # kept until there is a table for them
        for i in range(len(envs)):
            try:
                agent_groups = self._reset_first(i)
            except Exception as error:
                raise env_error(first + i, "in its first reset", error) from cause_of(error)
            if i == 0:
                self.agent_groups = agent_groups
            self.agent_groups.require(agent_groups, f"Environment {first + i}")

    def _reset_first(self, i: int) -> AgentGroups:
        """Reset an environment from its seed, and keep the result for `begin`. Returns the spaces that it shows."""
        env = self.envs[i]
        obs, info = unpack_reset(self._reset_env(i, env_seed(self.options.seed, self.first + i)))
        masked = has_mask(env.observation_space) or MASK_KEY in info or self._mask_methods[i] is not None
        spec = Spec(env.observation_space, env.action_space, masked)
        kept_info = {MASK_KEY: info[MASK_KEY]} if MASK_KEY in info else {}
        self._first_resets.append(copy.deepcopy((obs, kept_info)))
        return AgentGroups(len(self.envs), {None: spec})

    def begin(self) -> None:
        recorder = self.recorders[0]
        span = recorder.table.layout.action_bytes
        self._pending = np.zeros((len(self.envs), _MOST_PENDING, span.stop - span.start), np.uint8)
        for i, result in enumerate(self._first_resets):
            self.start_episode(i, recorder.abandon(i), result=result)
        self._first_resets = []

    def take_snapshots(self) -> list[EnvSnapshot]:
        self._write_journals()
        return super().take_snapshots()

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        self._n_pending[:] = 0
        return super().restore(snapshots)

    def moves_of(self, i: int) -> int:
        return self.journals[i].moves + int(self._n_pending[i])

    def restart(self, i: int, start: EpisodeStart) -> None:
        self.start_episode(i, self.recorders[0].abandon(i), start)

    def play(self, act: Act, steps: int) -> None:
        """Step the environments that owe episodes, until one has met its quota or at most `steps` times."""
        # The loops below use locals, which are quicker to read than attributes.
        envs = self._stepped
        first = self.first
        pulse = self.pulse
        waiting = self._row_of
        recorder = self.recorders[0]
        table = recorder.table

        if not self._pending_room:
            self._write_journals()
        if steps > self._pending_room:
            steps = self._pending_room

        active: dict[int, int] = {}  # the environments to step, each with its place in the batch
        for i, cursor in enumerate(table.cursors.tolist()):
            waiting[i] = i * table.capacity + cursor
            if self.quota[i] > 0:
                active[i] = len(active)
        subset = None if len(active) == len(envs) else np.array(list(active))

        first_tick = self.tick
        quota_met = False
        for _ in range(steps):
            pulse[PULSE_ENV] = IDLE
            rows = self._rows if subset is None else self._rows[subset]
            act(0, 0, rows)  # the only group and player
            if self._records is not table.records:
                self._attach_kernels(recorder)
            take = self._take_step

            # Environment i's action is `actions[place[i]]`: in the table's own column, or else in a batch.
            actions = self._discrete_actions
            place = waiting
            if actions is None:
                actions = self._read_actions(rows)
                place = active

            pulse[PULSE_COUNT] += 1
            for i in active:
                pulse[PULSE_ENV] = first + i
                try:
                    result = envs[i].step(actions[place[i]])
                    outcome = take(i, result)
                    if not outcome:  # GOES_ON
                        continue
                    if outcome == UNUSUAL:
                        outcome = self._take_unusual(recorder, i, result)
                        if not outcome:
                            continue
                    row = waiting[i]
                    if outcome == UNSOUND:
                        raise recorder.fault(row + 1, closed=row)
                    self.finish_episode(recorder, row, i, result[_INFO], self._monitored[i])
                except Exception as error:
                    # A wrapper may have unpacked a result in the old Gym's form.
                    fault = BadValueError(_STEP_CONTRACT) if "expected 5, got 4" in str(error) else error
                    raise env_error(first + i, f"at step {table['_position'][waiting[i]]}", fault) from cause_of(error)
                self.start_episode(i, row, take=self._take_reset)
                self.quota[i] -= 1
                if self.quota[i] <= 0:
                    quota_met = True
            self.tick += 1
            if quota_met or self.cancelled:
                break

        taken = self.tick - first_tick
        self.steps += taken * len(active)
        self._pending_room -= taken

    def _take_unusual(self, recorder: Recorder, i: int, result: object) -> int:
        """Write a result of `step` that the kernel left alone, and have the kernel close its row."""
        # `dict` comes before `Mapping`, which is slow to test for.
        if not isinstance(result, (tuple, list)) or len(result) != 5 or not isinstance(result[_INFO], (dict, Mapping)):
            raise BadValueError(f"{_STEP_CONTRACT}, but returned {result!r:.80}")
        obs, reward, terminated, truncated, info = result
        terminated, truncated = flags(terminated, truncated)
        over = terminated or truncated
        row = self._row_of[i]
        recorder.table["reward"][row] = scalar(reward, "the reward")
        if over:
            recorder.end(row, terminated, truncated)
        mask_method = None if terminated else self._mask_methods[i]
        recorder.observe(row + 1, obs, info, mask_method, live=not over)
        if recorder.info_keys:
            recorder.write_info(row, info)
            if self._records is not recorder.table.records:
                self._attach_kernels(recorder)
        return self._take_step(i, WRITTEN)

    def _step_with_own_random(self, i: int, action: object) -> object:
        """Step an environment with its own global random state. One that needs none is stepped directly next."""
        env = self.envs[i]
        result = self.global_random[i].step(env.step, action)
        if not self.global_random[i].is_active:
            self._stepped[i] = env
            self._mask_methods[i] = _mask_method(env)
        return result

    def _reset_env(self, i: int, start: EpisodeStart) -> object:
        """Call an environment's `reset`, and open its journal. Returns the unchecked result."""
        self.calling(i)
        self._n_pending[i] = 0
        arguments = self.open_episode(i, start)
        if arguments or self.global_random[i].is_active:
            return self.global_random[i].call(self.envs[i].reset, **arguments)
        return self.envs[i].reset()

    def start_episode(
        self, i: int, row: int, start: EpisodeStart = None, result: object = None, take: Take | None = None
    ) -> None:
        """Reset an environment, unless the `result` of that is given, and make `row` its episode's first.

        The kernel `take` is offered the result before the recorder is.
        """
        recorder = self.recorders[0]
        try:
            if result is None:
                result = self._reset_env(i, start)
            if take is None or take(i, result) != GOES_ON:
                obs, info = unpack_reset(result)
                recorder.observe(row, obs, info, self._mask_methods[i])
                recorder.begin(row)
        except Exception as error:
            step = recorder.table["_position"][row]
            raise env_error(self.first + i, f"in the reset before step {step}", error) from cause_of(error)

    def _attach_kernels(self, recorder: Recorder) -> None:
        """Prepare the kernels and the readers of actions for the table's present storage."""
        table = recorder.table
        spec = recorder.spec
        self._take_step, self._take_reset = attach_intake(
            recorder, self._rows, self._pending, self._n_pending, self._mask_methods
        )
        self._read_actions = recorder.action_reader()
        # A lone choice is handed over straight from its column.
        is_discrete = isinstance(spec.action_space, gymnasium.spaces.Discrete)
        self._discrete_actions = table["action"] if is_discrete else None
        self._records = table.records

    def _write_journals(self) -> None:
        """Move the pending actions to the journals."""
        for journal, actions, n in zip(self.journals, self._pending, self._n_pending.tolist(), strict=True):
            journal.write(agent=0, actions=actions[:n], moves=n)
        self._n_pending[:] = 0
        self._pending_room = _MOST_PENDING
