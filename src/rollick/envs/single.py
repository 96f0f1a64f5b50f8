"""The driver of plain Gymnasium environments. Its inner loop is the hottest Python code in the library."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollick.envs.driver import IDLE, Act, Driver, Options, failure
from rollick.envs.recorder import SCALARS, MaskMethod, scalar
from rollick.envs.source import descends_from
from rollick.errors import BadValueError
from rollick.kernels.records import SOUND, close_rows
from rollick.seeding import env_seed
from rollick.spaces.cast import Cast
from rollick.spaces.spec import MASK_KEY, Spec, has_mask
from rollick.spaces.tree import Array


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
        self._openings = []
        for i, env in enumerate(envs):
            try:
                obs, info = self._reset_env(i, env_seed(options.seed, first + i))
                masked = has_mask(env.observation_space) or MASK_KEY in info or self._methods[i] is not None
                cast = Cast(len(envs), {None: Spec(env.observation_space, env.action_space, masked)})
                self._openings.append(copy.deepcopy((obs, {MASK_KEY: info[MASK_KEY]} if MASK_KEY in info else {})))
            except Exception as error:
                raise failure(first + i, "in its first reset", error) from None
            if i == 0:
                self.cast = cast
            self.cast.require(cast, f"Environment {first + i}")

    def begin(self) -> None:
        for i, opening in enumerate(self._openings):
            self._start_episode(i, self.recorders[0].abandon(i), opening=opening)
        self._openings = []

    def restart(self, i: int, start: int | Mapping[str, Any] | None) -> None:
        self._start_episode(i, self.recorders[0].abandon(i), start)

    def _reset_env(self, i: int, start: int | Mapping[str, Any] | None) -> tuple[Any, Any]:
        self.calling(i)
        if isinstance(start, int):
            self.journals[i].open(start)
            return unpack_reset(self.envs[i].reset(seed=start))
        if start is not None:
            self.generators[i].set(start)
        self.journals[i].open(self.generators[i].get())
        return unpack_reset(self.envs[i].reset())

    def _start_episode(self, i: int, row: int, start: Any = None, opening: tuple[Any, Any] | None = None) -> None:
        recorder = self.recorders[0]
        try:
            recorder.observe(row, *(opening or self._reset_env(i, start)), self._methods[i])
            recorder.begin(row)
        except Exception as error:
            step = recorder.table["_position"][row]
            raise failure(self.first + i, f"in the reset before step {step}", error) from None

    def _play(self, act: Act, steps: int) -> None:
        table = self.recorders[0].table
        cursors, capacity, active, waiting = table.cursors, table.capacity, [], []
        for i, owed in enumerate(self.quota):
            if owed > 0:
                active.append(i)
                waiting.append(i * capacity + cursors.item(i))
        rows = np.array(waiting, np.int64)
        before = self.tick
        self._step_together(act, steps, active, rows)
        taken = self.tick - before
        self.steps += taken * len(active)
        t, span = table["t"], table.layout.action_bytes
        for i, row in zip(active, waiting):  # noqa: B905
            cursors[i] = cursor = row + taken - i * capacity
            own = min(taken, t.item(row + taken))  # the steps of the episode that is running
            self.journals[i].write(0, table.records[i, cursor - own : cursor, span], own)

    def _step_together(self, act: Act, steps: int, active: list[int], rows: Array) -> None:
        """Step the `active` environments until one has met its quota, or `steps` times."""
        recorder, pulse, first, envs = self.recorders[0], self.pulse, self.first, self.envs
        table, spec, info_keys = recorder.table, recorder.spec, recorder.info_keys
        leaf = spec.obs.leaves[0]
        # The commonest observation, an array of the declared shape and type, is copied without further ado.
        plain = np.ndarray if spec.obs.is_flat and not spec.masked else None
        shape, dtype = leaf.shape, leaf.dtype
        storage = None
        ended: list[tuple[int, int, Any]] = []
        for _ in range(steps):
            pulse[0] = IDLE
            act(0, 0, rows)
            if storage is not table.records:
                storage, observations, rewards = table.records, table["obs"], table["reward"]
                read_actions = recorder.action_reader()
            actions = read_actions(rows)
            pulse[1] += 1
            try:
                for i, row, action in zip(active, rows.tolist(), actions):  # noqa: B905
                    pulse[0] = first + i
                    obs, reward, terminated, truncated, info = envs[i].step(action)
                    rewards[row] = reward if type(reward) in SCALARS else scalar(reward, "the reward")
                    if terminated or truncated:
                        recorder.end(row, terminated, truncated)
                        recorder.observe(row + 1, obs, info, None if terminated else self._methods[i], live=False)
                        ended.append((i, row + 1, dict(info)))
                    elif type(obs) is plain and obs.shape == shape and obs.dtype is dtype and MASK_KEY not in info:
                        observations[row + 1] = obs
                    else:
                        recorder.observe(row + 1, obs, info, self._methods[i])
                    if info_keys:
                        recorder.write_info(row, info)
                        observations, rewards = table["obs"], table["reward"]
                unsound = close_rows(table.records, rows, table.layout.checks)
                if unsound != SOUND:
                    i, row = active[unsound], int(rows[unsound]) - 1
                    raise recorder.fault(row + 1, row)
                for i, after, info in ended:
                    row = after - 1
                    self.log(recorder, after, i, info, self._monitored[i])
            except Exception as error:
                if "expected 5, got 4" in str(error):
                    error = BadValueError("step() must return (observation, reward, terminated, truncated, info)")
                raise failure(first + i, f"at step {table['_position'][row]}", error) from None
            self.tick += 1
            if ended:
                owed = math.inf
                for i, row, _ in ended:
                    self._start_episode(i, row)
                    self.quota[i] -= 1
                    owed = min(owed, self.quota[i])
                if owed <= 0:
                    return
                ended = []
            if self.cancelled:
                return
