"""Writing what an environment returns into a table, and refusing what doesn't fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollick.errors import BadValueError, ConfigError
from rollick.experience.layout import Column
from rollick.experience.table import Table
from rollick.kernels import records
from rollick.kernels.actions import clip_rows
from rollick.kernels.binding import bind
from rollick.spaces.spec import MASK_KEY, has_mask
from rollick.spaces.tree import Array, Tree, numeric

SCALARS = frozenset({float, int, np.float64, np.float32, np.int64, np.bool_})
MaskMethod = Callable[[], Any] | None
InfoKeys = Mapping[str, Column | None]
"""The `info` keys to store. With a column, its initial value stands in where a step lacks the key."""
Final = tuple[int, int, bytes]
"""A stream, the index of an episode's last row in it, and the record that follows that row."""


class Recorder:
    """Writes one table. Faults are raised as `BadValueError`, for the driver to say where they arose."""

    def __init__(self, table: Table, info_keys: InfoKeys, fallback_actions: Sequence[Any]) -> None:
        """The streams take `fallback_actions` in turn: there is one for each of an environment's agents."""
        self.table = table
        self.spec = spec = table.layout.spec
        self.info_keys = info_keys
        self.finals: list[Final] = []
        """Those of the episodes since the last report."""
        self._leaves, self._mask_shape = spec.obs.leaves, (spec.action.n_options,) if spec.action.n_options else None
        self._mask_in_obs = has_mask(spec.observation_space)
        self._fallbacks = [self._mask_of(action) for action in fallback_actions]
        if all(mask is None for mask in self._fallbacks):
            self._fallbacks = []
        self._reader: tuple[Any, Any] = None, None
        self._bounds = np.array([spec.action.low, spec.action.high])

    def action_reader(self) -> Callable[[Array], Any]:
        """A function from rows to their actions as environments take them, while the table's records stay."""
        if self._reader[0] is not self.table.records:
            self._reader = self.table.records, self._make_action_reader()
        return self._reader[1]  # type: ignore[no-any-return]

    def _make_action_reader(self) -> Callable[[Array], Any]:
        action, storage, columns = self.spec.action, self.table.records, self.table.leaves("action")
        if action.tree.is_flat and not action.n_reals:
            return columns[0].__getitem__
        if not action.tree.is_flat or action.space.dtype != np.float32:
            return lambda rows: action.for_envs([column[rows] for column in columns])
        shape, source = columns[0].shape[1:], (storage, self.table.layout.offsets["action"][0], self._bounds)
        clip = bind(clip_rows, source, self.table.cursors, np.empty((1, 1), np.float32))

        def read(rows: Array) -> Array:
            out = np.empty((len(rows), action.n_reals), np.float32)
            clip(rows, out)
            return out if len(shape) == 1 else out.reshape(len(rows), *shape)

        return read

    def _mask_of(self, action: Any) -> Array | None:
        try:
            return self.spec.action.mask_of(action) if action is not None and self.spec.masked else None
        except BadValueError as error:
            raise ConfigError(f"fallback_action={action!r} is no action: {error}.") from None

    def observe(self, row: int, obs: Any, info: Any, method: MaskMethod, live: bool = True) -> None:
        """Write an observation and its mask. A state that isn't `live` is the last of its episode."""
        columns = self.table.leaves("obs")
        try:  # arrays of just the declared shapes and types are the rule, and need no more checks than these
            for column, leaf in zip(columns, self._leaves):  # noqa: B905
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
            self.write_mask(row, obs[MASK_KEY] if self._mask_in_obs else None, info, method, live)

    def _flat_mask(self, mask: Any, name: str, live: bool) -> Array:
        if mask is None and live:
            raise BadValueError(f"{name} is None")
        plain = type(mask) is np.ndarray and mask.shape == self._mask_shape and mask.dtype.char in "?bB"
        if plain and not mask.tobytes().strip(b"\0\1"):
            return mask.view(bool)  # type: ignore[no-any-return]
        return self.spec.action.flat_mask(mask, name)

    def write_mask(self, row: int, in_obs: Any, info: Any, method: MaskMethod, live: bool) -> None:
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
        fallback = self._fallbacks[row // self.table.capacity % len(self._fallbacks)] if self._fallbacks else None
        if fallback is not None and live:
            mask = self.spec.action.opened(mask, fallback)
        self.table["mask"][row] = mask

    def write_info(self, row: int, info: Mapping[str, Any]) -> None:
        """Store the chosen keys. This may move the table to wider records."""
        for key, declared in self.info_keys.items():
            if key in info:
                value = info[key]
            elif declared is not None and declared.initial is not None:
                value = declared.tree.nest(declared.initial)
            else:
                raise BadValueError(
                    f"info has no {key!r}. For a key that comes and goes, give a default: info_keys={{{key!r}: 0.0}}"
                )
            write_column(self.table, key, row, value, ())

    def end(self, row: int, terminated: bool, truncated: bool) -> None:
        """Write the flags of an episode's last row."""
        self.table["terminated"][row], self.table["truncated"][row] = terminated, truncated

    def begin(self, row: int) -> None:
        """Make a row whose observation is written the first of an episode."""
        if not records.begin_episode(self.table.records, row, self.table.layout.checks):
            raise self.fault(row)

    def close(self, row: int) -> None:
        if not records.close_row(self.table.records, row, self.table.layout.checks):
            raise self.fault(row + 1, row)

    def fault(self, row: int, closed: int | None = None) -> BadValueError:
        """The error for an unsound observation in `row`, or an unsound reward in the row `closed`."""
        if closed is not None and not np.isfinite(reward := self.table["reward"][closed]):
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

        A statistics wrapper knows better than the rows: it sees rewards before scaling, and whole games.
        """
        success = bool(np.asarray(info["is_success"]).item()) if "is_success" in info else None
        if not (monitored and "episode" in info):
            if monitored and "lives" in info and self.table["terminated"][row - 1]:
                return None  # only a life of an Atari game has ended
            return self.table["_return"].item(row), self.table["t"].item(row), success
        return float(info["episode"]["r"]), int(info["episode"]["l"]), success


def write_column(table: Table, name: str, rows: Any, value: Any, batch: tuple[int, ...]) -> None:
    """Write a column that its first value defines. This may move the table to wider records."""
    column = table.layout.extras.get(name)
    if column is not None and column.tree.is_flat and isinstance(value, np.ndarray | np.generic | float | int):
        leaf, array = column.tree.leaves[0], np.asarray(value)
        if array.dtype == leaf.dtype and array.shape == batch + leaf.shape:
            table[name][rows] = array
            return
    table.include({name: Column(Tree.of_value(value, name, len(batch)))})
    arrays = table.layout.columns[name].tree.split(value, name, batch)
    for stored, array in zip(table.leaves(name), arrays, strict=True):
        stored[rows] = array


def scalar(value: Any, name: str) -> Any:
    """A reward or flag as one number. An array of one element passes, as it does in SB3."""
    if type(value) in SCALARS:
        return value
    array = numeric(value, name)
    if array.size != 1:
        raise BadValueError(f"{name} has shape {array.shape}, but one number was expected")
    return array.item()


def flags(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    """The two as bools. Their own truth won't do: `[False]` has it, and `None` lacks it."""
    if type(terminated) is bool and type(truncated) is bool:
        return terminated, truncated
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if scalar(flag, name) not in (0, 1):
            raise BadValueError(f"{name} is {flag!r}, and not True or False")
    return bool(scalar(terminated, "terminated")), bool(scalar(truncated, "truncated"))
