"""Writing what an environment returns into a table, and refusing what doesn't fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column
from rollick.experience.table import Table
from rollick.kernels import records
from rollick.kernels.actions import clip_rows
from rollick.kernels.attaching import attach
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.spaces.tree import Array, Tree, numeric

_PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64, np.bool_})

MaskMethod = Callable[[], Any] | None
"""An environment's `action_masks`, if it has one."""
ActionReader = Callable[[Array], Any]
"""A function from row numbers to a sequence of those rows' actions, as environments take them."""
InfoKeys = Mapping[str, Column | None]
"""The `info` keys to store. With a column, its initial value stands in where a step lacks the key."""
Final = tuple[int, int, bytes]
"""A stream, the index of an episode's last row in it, and the record that follows that row.

One is made and sent for every episode, so it is a plain tuple.
"""


class Recorder:
    """Writes one table. Faults are raised as `BadValueError`, for the driver to say where they arose.

    Args:
        fallback_actions: For each of an environment's agents in this table, the action that becomes legal where a
            mask leaves none, or None. The streams take them in turn.

    Attributes:
        finals: The last observations of the episodes that have ended since the worker's last report.
        fallback_masks: The mask of each of the `fallback_actions`, or None. It is empty if all would be None.
    """

    def __init__(self, table: Table, info_keys: InfoKeys, fallback_actions: Sequence[object]) -> None:
        spec = table.layout.spec
        self.table = table
        self.spec = spec
        self.info_keys = info_keys
        self.finals: list[Final] = []

        self._obs_leaves = spec.obs.leaves
        self._mask_shape = (spec.action.n_options,) if spec.action.n_options else None
        self._mask_in_obs = has_mask(spec.observation_space)
        self.fallback_masks = [self._fallback_mask(action) for action in fallback_actions]
        if all(mask is None for mask in self.fallback_masks):
            self.fallback_masks = []

        self._action_limits = np.array([spec.action.low, spec.action.high])
        self._action_reader: ActionReader
        self._reader_records: Array | None = None  # the storage that `_action_reader` was made for

    def action_reader(self) -> ActionReader:
        """A function from rows to their actions as environments take them. It is valid until the table moves."""
        if self._reader_records is not self.table.records:
            self._action_reader = self._make_action_reader()
            self._reader_records = self.table.records
        return self._action_reader

    def _make_action_reader(self) -> ActionReader:
        action = self.spec.action
        columns = self.table.leaves("action")
        if action.tree.is_flat and not action.n_reals:  # discrete actions need no clipping
            return columns[0].__getitem__
        if not action.tree.is_flat or action.space.dtype != np.float32:
            return lambda rows: action.for_envs([column[rows] for column in columns])

        # A float32 Box is the common case, so a kernel reads and clips it.
        shape = columns[0].shape[1:]
        offset = self.table.layout.offsets["action"][0]
        example_rows = self.table.cursors
        example_out = np.empty((1, 1), np.float32)
        clip = attach(clip_rows, (self.table.records, offset, self._action_limits), example_rows, example_out)

        def read(rows: Array) -> Array:
            out = np.empty((len(rows), action.n_reals), np.float32)
            clip(rows, out)
            return out if len(shape) == 1 else out.reshape(len(rows), *shape)

        return read

    def _fallback_mask(self, action: object) -> Array | None:
        """The mask that allows only a fallback action. None if there is no such action, or no masks."""
        if action is None or not self.spec.masked:
            return None
        try:
            return self.spec.action.mask_of(action)
        except BadValueError as error:
            raise ConfigError(f"fallback_action={action!r} is no action: {error}.") from None

    def observe(self, row: int, obs: Any, info: Mapping[str, Any], method: MaskMethod, live: bool = True) -> None:
        """Write an observation and its mask. A state that isn't `live` is the last of its episode."""
        columns = self.table.leaves("obs")
        try:  # arrays of just the declared shapes and types are the rule, and need no more checks than these
            for column, leaf in zip(columns, self._obs_leaves):  # noqa: B905 (`strict` is slower)
                part = obs
                for key in leaf.path:
                    part = part[key]
                if part.shape != leaf.shape or part.dtype != leaf.dtype:
                    raise TypeError
                column[row] = part
        except (AttributeError, LookupError, TypeError):
            for column, array in zip(columns, self.spec.obs.split(obs, "obs"), strict=True):
                column[row] = array
        if self.spec.masked or MASK_KEY in info:
            in_obs = obs[MASK_KEY] if self._mask_in_obs else None
            self.write_mask(row, in_obs, info, method, live)

    def _flat_mask(self, mask: object, name: str, live: bool) -> Array:
        """A mask as flat booleans. `name` says where it came from."""
        if mask is None and live:
            raise BadValueError(f"{name} is None")
        # The usual mask is flat already, with one byte an entry, each 0 or 1. That needs no conversion.
        if (
            type(mask) is np.ndarray
            and mask.shape == self._mask_shape
            and mask.dtype.char in "?bB"
            and not mask.tobytes().strip(b"\0\1")
        ):
            return mask.view(bool)
        return self.spec.action.flat_mask(mask, name)

    def write_mask(self, row: int, in_obs: object, info: Mapping[str, Any], method: MaskMethod, live: bool) -> None:
        """Write the mask from the observation, or else from `info`, or else from the environment's method."""
        if not self.spec.masked:
            raise BadValueError(f"info has an {MASK_KEY!r}, but the first reset gave none. Give it there too")
        if in_obs is not None:
            mask = self._flat_mask(in_obs, "obs['action_mask']", live)
        elif MASK_KEY in info:
            mask = self._flat_mask(info[MASK_KEY], "info['action_mask']", live)
        elif method is not None:
            mask = self._flat_mask(method(), "action_masks()", live)
        elif live:
            raise BadValueError(f"info[{MASK_KEY!r}] is missing, though the first reset gave one")
        else:
            mask = np.ones(self.spec.action.n_options, bool)
        if self.fallback_masks and live:
            stream = row // self.table.capacity
            fallback = self.fallback_masks[stream % len(self.fallback_masks)]
            if fallback is not None:
                mask = self.spec.action.with_fallback(mask, fallback)
        self.table["mask"][row] = mask

    def write_info(self, row: int, info: Mapping[str, Any]) -> None:
        """Store the chosen keys of `info` in a row. This may move the table to wider records."""
        for key, declared in self.info_keys.items():
            if key in info:
                value = info[key]
            elif declared is not None and declared.initial is not None:
                value = declared.tree.nest(declared.initial)
            else:
                raise BadValueError(
                    f"info has no {key!r}. For a key that comes and goes, give a default: info_keys={{{key!r}: 0.0}}"
                )
            write_column(self.table, key, row, value, batch=())

    def end(self, row: int, terminated: bool, truncated: bool) -> None:
        """Write the flags of an episode's last row."""
        self.table["terminated"][row] = terminated
        self.table["truncated"][row] = truncated

    def begin(self, row: int) -> None:
        """Make a row whose observation is written the first of an episode."""
        if not records.begin_episode(self.table.records, row, self.table.layout.checks):
            raise self.fault(row)

    def close(self, row: int) -> None:
        """Close a row whose reward, flags and next observation are written, and make the row after it wait."""
        if not records.close_row(self.table.records, row, self.table.layout.checks):
            raise self.fault(row + 1, closed=row)

    def fault(self, row: int, closed: int | None = None) -> BadValueError:
        """The error for an unsound observation in `row`, or an unsound reward in the row `closed`."""
        if closed is not None:
            reward = self.table["reward"][closed]
            if not np.isfinite(reward):
                return BadValueError(f"the reward is {reward}")
        return BadValueError(self.table.layout.fault(self.table.records, row))

    def keep_final(self, row: int) -> None:
        """Set aside the observation in `row` as its episode's last, before a reset overwrites it."""
        stream, index = divmod(row, self.table.capacity)
        self.finals.append((stream, index - 1, self.table.records[stream, index].tobytes()))

    def abandon(self, stream: int) -> int:
        """Prepare a stream for a forced reset, and return its waiting row."""
        table = self.table
        row = stream * table.capacity + int(table.cursors[stream])
        if table["t"][row] > 0 and table["_state"][row] != records.EMPTY:
            self.keep_final(row)
        return row

    def outcome(self, row: int, info: Mapping[str, Any], monitored: bool) -> tuple[float, int, bool | None] | None:
        """The return, the length and the success of the episode whose last observation is in `row`.

        If the environment is `monitored`, its statistics wrapper knows better than the rows: it sees rewards before
        scaling, and whole games. So the result is None where only one life of an Atari game has ended.
        """
        success = bool(np.asarray(info["is_success"]).item()) if "is_success" in info else None
        if monitored and "episode" in info:
            return float(info["episode"]["r"]), int(info["episode"]["l"]), success
        if monitored and "lives" in info and self.table["terminated"][row - 1]:
            return None
        return self.table["_return"].item(row), self.table["t"].item(row), success


def write_column(table: Table, name: str, rows: int | Array, value: object, batch: tuple[int, ...]) -> None:
    """Write `rows` of a column that its first value defines. This may move the table to wider records.

    `batch` is the shape of `rows`, which each array of `value` begins with.
    """
    column = table.layout.extras.get(name)
    if column is not None and column.tree.is_flat and isinstance(value, np.ndarray | np.generic | float | int):
        leaf = column.tree.leaves[0]
        array = np.asarray(value)
        if array.dtype == leaf.dtype and array.shape == batch + leaf.shape:
            table[name][rows] = array
            return
    table.include({name: Column(Tree.of_value(value, name, batch_axes=len(batch)))})
    arrays = table.layout.columns[name].tree.split(value, name, batch)
    for stored, array in zip(table.leaves(name), arrays, strict=True):
        stored[rows] = array


def unpack_reset(result: object) -> tuple[Any, dict[Any, Any]]:
    """What `reset` returned, which must be an observation and an info."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BadValueError(f"reset() must return (observation, info), but returned {result!r:.80}")
    return result


def scalar(value: object, name: str) -> Any:
    """A reward or flag as one number. An array of one element passes, as it does in SB3."""
    if type(value) in _PLAIN_NUMBERS:
        return value
    array = numeric(value, name)
    if array.size != 1:
        raise BadValueError(f"{name} has shape {array.shape}, but one number was expected")
    return array.item()


def flags(terminated: object, truncated: object) -> tuple[bool, bool]:
    """A step's two flags, checked, as bools. `bool` alone won't do: to it `[False]` is true, and `None` is false."""
    if type(terminated) is bool and type(truncated) is bool:
        return terminated, truncated
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if scalar(flag, name) not in (0, 1):
            raise BadValueError(f"{name} is {flag!r}, and not True or False")
    return bool(scalar(terminated, "terminated")), bool(scalar(truncated, "truncated"))
