"""The driver of plain Gymnasium environments. Its inner loop is the hottest Python code in the library."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.driver import IDLE, Act, Driver, Options, failure
from rollick.envs.journal import EnvSnapshot
from rollick.envs.recorder import MaskMethod, Recorder, flags, scalar
from rollick.envs.source import descends_from
from rollick.errors import BadValueError
from rollick.kernels.binding import OBJECT, bind
from rollick.kernels.intake import GOES_ON, IDS, UNSOUND, UNUSUAL, WRITTEN, Intake, take_reset, take_step
from rollick.seeding import env_seed
from rollick.spaces.groups import AgentGroups
from rollick.spaces.spec import MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array

Take = Callable[[int, Any], int]
"""A bound kernel of `kernels.intake`."""

_UNJOURNALLED = 256  # steps whose actions may wait for the journals
_FIVE = "step() must return (observation, reward, terminated, truncated, info)"


def is_monitored(env: Any) -> bool:
    """Whether a wrapper reports the episodes' statistics in `info["episode"]`."""
    while not descends_from(env, "RecordEpisodeStatistics", "Monitor"):
        if not isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            return False
        env = env.env
    return getattr(env, "_stats_key", "episode") == "episode"


def unpack_reset(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BadValueError(f"reset() must return (observation, info), but returned {result!r:.80}")
    return result


class SingleDriver(Driver):
    def __init__(self, envs: Sequence[Any], first: int, options: Options, pulse: memoryview) -> None:
        super().__init__(envs, first, options, pulse)
        self._methods: list[MaskMethod] = [
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None for env in envs
        ]
        self._monitored = [is_monitored(env) for env in envs]
        self._rows = np.zeros(len(envs), np.int64)  # the waiting one of each environment
        self._row_of: Any = self._rows.data  # quicker to index
        self._n_actions, self._room = np.zeros(len(envs), np.int64), _UNJOURNALLED
        self._records: Array | None = None  # that the kernels are bound to
        self._openings = []
        for i, env in enumerate(envs):
            try:
                obs, info = unpack_reset(self._reset_env(i, env_seed(options.seed, first + i)))
                masked = has_mask(env.observation_space) or MASK_KEY in info or self._methods[i] is not None
                agent_groups = AgentGroups(len(envs), {None: Spec(env.observation_space, env.action_space, masked)})
                self._openings.append(copy.deepcopy((obs, {MASK_KEY: info[MASK_KEY]} if MASK_KEY in info else {})))
            except Exception as error:
                raise failure(first + i, "in its first reset", error) from None
            if i == 0:
                self.agent_groups = agent_groups
            self.agent_groups.require(agent_groups, f"Environment {first + i}")

    def begin(self) -> None:
        span = self.recorders[0].table.layout.action_bytes
        self._actions = np.zeros((len(self.envs), _UNJOURNALLED, span.stop - span.start), np.uint8)
        for i, opening in enumerate(self._openings):
            self._start_episode(i, self.recorders[0].abandon(i), opening=opening)
        self._openings = []

    def remember(self) -> list[EnvSnapshot]:
        self._write_journals()
        return super().remember()

    def restore(self, snapshots: Sequence[EnvSnapshot]) -> list[str]:
        self._n_actions[:] = 0
        return super().restore(snapshots)

    def restart(self, i: int, start: int | Mapping[str, Any] | None) -> None:
        self._start_episode(i, self.recorders[0].abandon(i), start)

    def _reset_env(self, i: int, start: int | Mapping[str, Any] | None) -> Any:
        self.calling(i)
        self._n_actions[i] = 0
        if isinstance(start, int):
            self.journals[i].open(start)
            return self.envs[i].reset(seed=start)
        if start is not None:
            self.generators[i].set(start)
        self.journals[i].open(self.generators[i].get())
        return self.envs[i].reset()

    def _start_episode(
        self, i: int, row: int, start: Any = None, opening: tuple[Any, Any] | None = None, take: Take | None = None
    ) -> None:
        recorder = self.recorders[0]
        try:
            result = opening or self._reset_env(i, start)
            if take is None or take(i, result) != GOES_ON:
                recorder.observe(row, *unpack_reset(result), self._methods[i])
                recorder.begin(row)
        except Exception as error:
            step = recorder.table["_position"][row]
            raise failure(self.first + i, f"in the reset before step {step}", error) from None

    def _bind(self, recorder: Recorder) -> None:
        """Get ready for the records that the table has now."""
        table, spec, leaf = recorder.table, recorder.spec, recorder.spec.obs.leaves[0]
        usual = spec.obs.is_flat and not (spec.masked or recorder.info_keys)
        intake = Intake(
            table.records, table.cursors, self._rows, table.layout.checks, IDS, id(leaf.dtype.type) * usual,
            np.array(leaf.shape, np.int64), table.layout.offsets["obs"][0], leaf.nbytes, self._actions, self._n_actions,
            table.layout.action_bytes.start,
        )  # fmt: skip
        self._take_step: Take = bind(take_step, intake, 0, OBJECT)
        self._take_reset: Take = bind(take_reset, intake, 0, OBJECT)
        self._read_actions, self._records = recorder.action_reader(), table.records
        # A lone choice is handed over straight from its column.
        self._choices = table["action"] if isinstance(spec.action_space, gymnasium.spaces.Discrete) else None

    def play(self, act: Act, steps: int) -> None:
        """Step the environments that owe episodes, until one has met its quota or `steps` times."""
        recorder, pulse, first, envs, waiting = self.recorders[0], self.pulse, self.first, self.envs, self._row_of
        table, before, met = recorder.table, self.tick, False
        if not self._room:
            self._write_journals()
        active: dict[int, int] = {}  # each with its place in the batch
        for i, cursor in enumerate(table.cursors.tolist()):
            waiting[i] = i * table.capacity + cursor
            if self.quota[i] > 0:
                active[i] = len(active)
        chosen = None if len(active) == len(envs) else np.array(list(active))
        for _ in range(steps if steps < self._room else self._room):
            pulse[0] = IDLE
            rows = self._rows if chosen is None else self._rows[chosen]
            act(0, 0, rows)
            if self._records is not table.records:
                self._bind(recorder)
            take, actions, place = self._take_step, self._choices, waiting
            if actions is None:
                actions, place = self._read_actions(rows), active
            pulse[1] += 1
            for i in active:
                pulse[0] = first + i
                try:
                    result = envs[i].step(actions[place[i]])
                    if not (outcome := take(i, result)):
                        continue
                    if outcome == UNUSUAL and not (outcome := self._take_unusual(recorder, i, result)):
                        continue
                    row = waiting[i]
                    if outcome == UNSOUND:
                        raise recorder.fault(row + 1, row)
                    self.log(recorder, row, i, result[4], self._monitored[i])
                except Exception as error:
                    if "expected 5, got 4" in str(error):
                        error = BadValueError(_FIVE)
                    raise failure(first + i, f"at step {table['_position'][waiting[i]]}", error) from None
                self._start_episode(i, row, take=self._take_reset)
                self.quota[i] -= 1
                met = met or self.quota[i] <= 0
            self.tick += 1
            if met or self.cancelled:
                break
        self.steps += (self.tick - before) * len(active)
        self._room -= self.tick - before

    def _write_journals(self) -> None:
        for journal, actions, n in zip(self.journals, self._actions, self._n_actions.tolist(), strict=True):
            journal.write(0, actions[:n], n)
        self._n_actions[:], self._room = 0, _UNJOURNALLED

    def _take_unusual(self, recorder: Recorder, i: int, result: Any) -> int:
        if not isinstance(result, (tuple, list)) or len(result) != 5 or not isinstance(result[4], (dict, Mapping)):
            raise BadValueError(f"{_FIVE}, but returned {result!r:.80}")
        obs, reward, terminated, truncated, info = result
        terminated, truncated = flags(terminated, truncated)
        row, over = self._row_of[i], terminated or truncated
        recorder.table["reward"][row] = scalar(reward, "the reward")
        if over:
            recorder.end(row, terminated, truncated)
        recorder.observe(row + 1, obs, info, None if terminated else self._methods[i], not over)
        if recorder.info_keys:
            recorder.write_info(row, info)
            if self._records is not recorder.table.records:
                self._bind(recorder)
        return self._take_step(i, WRITTEN)
