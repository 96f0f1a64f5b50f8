"""Views: columns read at shifts in time, without being stored again."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np
import optree

from rollick import checks
from rollick.errors import BadValueError, ConfigError, suggest
from rollick.experience.layout import DERIVED, RESERVED, Layout
from rollick.experience.table import Table
from rollick.kernels import noise, views
from rollick.machine import SURELY_FITS, require_memory
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array, Path

_KNOWN_BEFORE_ACTING = ("obs", "mask", "t", "episode", CENTRAL_STATE)
_RANGE = re.compile(r"\s*([+-]?\d+)\s*:\s*([+-]?\d+)\s*(?::\s*([+-]?\d+)\s*)?")
_LARGEST_SHIFT = 1_000_000


@dataclass(frozen=True)
class View:
    """A column as seen from each row, at one or several shifts in time. It never crosses an episode.

    Args:
        column: A column's name. `"obs/position"` or `("obs", "position")` is a part of a nested one.
        shift: An int (no time axis), a list (kept in its order), or `"a:b"` or `"a:b:step"` (ends included).
        pad: What stands in outside the episode: a number, or `"repeat"` for the nearest entry. By default
            observations repeat, declared columns have their initial value, and all else is zero.
        every: Read from a trajectory, the view yields rows 0, `every`, 2 `every` and so on.
        use: Limits the view to `"acting"` or to `"training"`. By default it serves both, or training alone
            if it reads something that isn't known before the action.

    Attributes:
        shifts: `shift` as a tuple of ints.
        has_time_axis: Whether the view's value has an axis for its shifts.
    """

    column: str | Path
    shift: int | str | Sequence[int] = field(default=0, compare=False)
    pad: float | Literal["repeat"] | None = None
    every: int = 1
    use: Literal["acting", "training"] | None = None
    shifts: tuple[int, ...] = field(init=False, repr=False)
    has_time_axis: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not (self.column and isinstance(self.column, str | tuple) and isinstance(self.column[0], str)):
            raise checks.refuse("column", self.column, "a column's name, or a tuple of a name and keys")
        object.__setattr__(self, "shifts", _parse_shift(self.shift))
        object.__setattr__(self, "has_time_axis", not isinstance(self.shift, numbers.Integral))
        object.__setattr__(self, "every", checks.whole()("every", self.every))
        checks.optional(checks.one_of("acting", "training"))("use", self.use)
        pad_is_rule = isinstance(self.pad, str | None) and self.pad in (None, "repeat")
        pad_is_number = isinstance(self.pad, numbers.Real) and math.isfinite(self.pad)
        if not (pad_is_rule or pad_is_number):
            raise checks.refuse("pad", self.pad, "a finite number or 'repeat'")
        if self.use == "acting" and not self.known_before_acting:
            raise ConfigError(f"{self} can't serve acting: {self.why_not_acting}")

    @property
    def root(self) -> str:
        """The name of the column, without the keys of any part."""
        if isinstance(self.column, str):
            return self.column.split("/")[0]
        return str(self.column[0])

    @property
    def known_before_acting(self) -> bool:
        """Whether every entry of the view is known before its row's action is chosen."""
        latest = 0 if self.root in _KNOWN_BEFORE_ACTING else -1
        return max(self.shifts) <= latest

    @property
    def why_not_acting(self) -> str:
        """For a view that isn't `known_before_acting`: the reason and the remedy, for an error message."""
        latest = 0 if self.root in _KNOWN_BEFORE_ACTING else -1
        return f"{self.root!r} at shift {max(self.shifts)} isn't known before the action. Use shifts up to {latest}."

    @property
    def for_acting(self) -> bool:
        """Whether actors are given the view."""
        return self.use != "training" and self.known_before_acting


def _is_shift(value: object) -> bool:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        return False
    return abs(int(value)) <= _LARGEST_SHIFT


def _parse_shift(shift: Any) -> tuple[int, ...]:
    """A view's `shift`, in any of its forms, as a tuple of ints."""
    if _is_shift(shift):
        return (int(shift),)
    match = _RANGE.fullmatch(shift) if isinstance(shift, str) else None
    if match:
        first, last, step = map(int, match.groups(default="1"))
        if not (_is_shift(first) and _is_shift(last)):
            raise ConfigError(
                f"shift={shift!r} is not valid: a view or a frame_stack reaches at most {_LARGEST_SHIFT:,} steps."
            )
        if first > last or step < 1:
            raise checks.refuse("shift", shift, "a range that runs upwards, with a step of 1 or more")
        return tuple(range(first, last + 1, step))
    listed = shift.tolist() if isinstance(shift, np.ndarray) else shift
    if isinstance(listed, list | tuple | range) and listed and all(map(_is_shift, listed)):
        return tuple(map(int, listed))
    raise checks.refuse("shift", shift, "an int, a list of ints, or a range such as '-3:0' or '-8:0:2'")


def named_views(name: str, value: object) -> dict[str, View]:
    """Check the setting `name`, which must map names to views, and return it as a dict."""
    given = checks.mapping(name, value)
    for key, view in given.items():
        if not isinstance(view, View):
            raise checks.refuse(f"{name}[{key!r}]", view, "a rollick.View")
        is_the_built_in = key in DERIVED and view == View(DERIVED[key], shift=1)
        if key in RESERVED and not is_the_built_in:
            raise ConfigError(f"The view {key!r} has the name of a built-in column. Give it another.")
    return given


def history_for(all_views: Iterable[View]) -> int:
    """The number of rows before a cut that these views can reach."""
    return max([0, *(-min(view.shifts) for view in all_views)])


class Reader:
    """Reads one view from tables of one layout. It may be limited to `only` one leaf of the view's column.

    Attributes:
        stored: The name of the stored column that is read, such as "obs" for a view of "next_obs".
        column: That column.
        below: The path to the part of the column that the view reads. Empty for all of it.
        indices: The indices of the column's leaves that are read.
        offsets: The byte offset of each of the column's leaves in a record.
        shifts: The shifts, relative to the stored column.
        timing: When the column's value is known, as a code of `kernels.views`.
        padding: What stands in outside the episode, as a code of `kernels.views`.
        constants: The padding value of each leaf that is read, by its index.
        row_bytes: The bytes of the view's value for one row.
        is_unshifted: Whether the view is each row's own value, without a time axis.
    """

    def __init__(self, view: View, layout: Layout, only: int | None = None) -> None:
        self.view = view
        root = view.root
        self.stored = DERIVED.get(root, root)
        if self.stored not in layout.columns or self.stored.startswith("_"):
            raise ConfigError(
                f"{view} reads the unknown column {root!r}. {suggest(root, readable(layout))} A column "
                "that the actor writes is declared with columns={name: initial value}, and one from info with "
                "info_keys={name: initial value}."
            )
        self.column = layout.columns[self.stored]
        self.offsets = layout.offsets[self.stored]

        self.below, part = self._resolve_path()
        self.indices: list[int] = sorted(optree.tree_leaves(part)) if only is None else [only]

        self.shifts = np.array(view.shifts, np.int64)
        if root in DERIVED:  # `next_obs` is `obs`, one step on
            self.shifts += 1
        self.timing = views.OBSERVED if self.stored in _KNOWN_BEFORE_ACTING else views.RESULT
        self.padding = self._choose_padding()
        self.constants = {i: self._constant(i) for i in self.indices}
        self.row_bytes = len(view.shifts) * sum(constant.nbytes for constant in self.constants.values())
        if self.row_bytes > SURELY_FITS:
            self._require_room(n_rows=1)
        self.is_unshifted = view.shifts == (0,) and not view.has_time_axis and root not in DERIVED

    def read(self, table: Table, rows: Array, ahead: int = 0) -> tuple[Any, Array]:
        """The view's nested value for `rows`, or one step `ahead` of them, and which entries are real."""
        arrays, valid = self.read_leaves(table, rows, ahead)
        return self.column.tree.nest(arrays, self.below), valid

    def read_leaves(self, table: Table, rows: Array, ahead: int = 0) -> tuple[dict[int, Array], Array]:
        """The view's leaves for `rows`, or one step `ahead` of them, by index, and which entries are real.

        A leaf is `[rows, shifts, *shape]`, and the flags are `[rows, shifts]`. Without a time axis, neither has shifts.
        """
        if len(rows) * self.row_bytes > SURELY_FITS:
            self._require_room(len(rows))
        if self.is_unshifted and not ahead:
            stored = table.leaves(self.stored)
            return {i: stored[i][rows] for i in self.indices}, np.ones(len(rows), bool)
        valid = np.empty((len(rows), len(self.shifts)), bool)
        leading_shape = valid.shape if self.view.has_time_axis else valid.shape[:1]
        arrays = {}
        for i, constant in self.constants.items():
            out = arrays[i] = np.empty(leading_shape + constant.shape, constant.dtype)
            constant_bytes = constant.reshape(-1).view(np.uint8)
            out_bytes = out.reshape(-1).view(np.uint8)
            views.gather(
                table.records,
                table.finals,
                rows,
                self.shifts,
                ahead,
                self.timing,
                self.padding,
                self.offsets[i],
                constant_bytes,
                out_bytes,
                valid,
            )
        return arrays, valid.reshape(leading_shape)

    def record_numbers(self, table: Table, rows: Array, ahead: int = 0) -> tuple[Array, Array]:
        """The record that `read_leaves` takes each entry from, and which entries are real. Both are like its flags.

        The table's `finals` are counted after its other records, and -1 stands for the view's constant.
        """
        if self.is_unshifted and not ahead:
            return rows, np.ones(len(rows), bool)
        numbers = np.empty((len(rows), len(self.shifts)), np.int64)
        valid = np.empty(numbers.shape, bool)
        views.find_records(
            table.records, table.finals, rows, self.shifts, ahead, self.timing, self.padding, numbers, valid
        )
        if self.view.has_time_axis:
            return numbers, valid
        return numbers[:, 0], valid[:, 0]

    def _require_room(self, n_rows: int) -> None:
        view = self.view
        require_memory(
            n_rows * self.row_bytes,
            f"Reading {view.column!r} at {len(view.shifts):,} shifts for {n_rows:,} rows",
            "Shorten frame_stack or the view, or read fewer rows at a time",
        )

    def _resolve_path(self) -> tuple[Path, Any]:
        """The keys that the view names after its column, and the part of the column's template that they lead to.

        The keys are as the column has them: "0" may stand for the index 0.
        """
        column = self.view.column
        wanted = column.split("/")[1:] if isinstance(column, str) else column[1:]
        node = self.column.tree.template
        path = []
        for key in wanted:
            path.append(self._key_in(node, key))
            node = node[path[-1]]
        return tuple(path), node

    def _key_in(self, node: object, key: str | int) -> str | int:
        """The key of a template's node that has the same text as `key`."""
        text = str(key)
        # With a view for each key, listing all keys for each view would be quadratic.
        if isinstance(node, dict) and text in node:
            return text
        if isinstance(node, tuple) and text.isdecimal() and int(text) < len(node):
            return int(text)
        known = _keys_by_text(node)
        if text not in known:
            hint = suggest(key, known) if known else "It isn't nested there."
            raise ConfigError(f"{self.view} reads the unknown part {key!r}. {hint}")
        return known[text]

    def _choose_padding(self) -> int:
        pad = self.view.pad
        repeats = pad == "repeat" or (pad is None and self.stored == "obs")
        if not repeats:
            return views.CONSTANT
        if self.timing != views.OBSERVED and self.view.known_before_acting:
            return views.REPEAT_EARLIER
        return views.REPEAT

    def _constant(self, index: int) -> Array:
        """What stands in for a leaf outside the episode, where nothing is repeated."""
        leaf = self.column.tree.leaves[index]
        value: Any = self.view.pad
        if value in (None, "repeat"):
            initial = self.column.initial
            value = 0 if initial is None else initial[index]
        try:
            checked = leaf.coerce(np.broadcast_to(value, leaf.shape), "the padding")
        except BadValueError as error:
            raise ConfigError(f"In {self.view}, {error}. Choose another pad.") from None
        return np.array(checked, leaf.dtype, order="C")


def _keys_by_text(node: object) -> dict[str, str | int]:
    """The keys of a node of a tree's template, each under its text. A leaf has none."""
    if isinstance(node, dict):
        return {str(key): key for key in node}
    if isinstance(node, tuple):
        return {str(index): index for index in range(len(node))}
    return {}


def readable(layout: Layout) -> list[str]:
    """The names of a layout's public columns, derived ones included."""
    stored = [name for name in layout.columns if not name.startswith("_")]
    return stored + [name for name, base in DERIVED.items() if base in stored]


class ActingBatch(dict[str, Any]):
    """What an actor is given: `"obs"`, `"mask"` where there is one, and each view, with a row per stream."""

    def __init__(self, table: Table, rows: Array, readers: Mapping[str, Reader], ahead: int = 0) -> None:
        self._valid: dict[str, Array] = {}
        self._table = table
        self._rows = rows
        self._draws = 0
        for name, reader in readers.items():
            self[name], self._valid[name] = reader.read(table, rows, ahead)

    def valid(self, name: str) -> Array:
        """False where an entry of the view `name` is padding."""
        return self._valid[name]

    def uniform(self, n: int) -> Array:
        """`[rows, n]` numbers in (0, 1), new at every call. They depend on the seed, the stream and the step alone."""
        return self._draw(n, gaussian=False)

    def normal(self, n: int) -> Array:
        """`[rows, n]` standard normal numbers, drawn like those of `uniform`."""
        return self._draw(n, gaussian=True)

    def _draw(self, n: int, gaussian: bool) -> Array:
        salt = self._draws << 32  # so that each call on this batch has keys of its own
        self._draws += 1
        out = np.empty((len(self._rows), n))
        keys = self._table["_key"][self._rows]
        counters = self._table["_position"][self._rows]
        noise.fill_noise(keys ^ salt, counters, gaussian, out)
        return out

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"The batch has no {name!r}. It has {list(self)}: a view of what follows the action is left out."
        )


def acting_readers(layout: Layout, all_views: Mapping[str, View]) -> dict[str, Reader]:
    """The readers of an `ActingBatch`: for the observation, the mask if there is one, and the views for acting."""
    plain = {name: View(name) for name in ("obs", "mask") if name in layout.columns}
    acting = {name: view for name, view in all_views.items() if view.for_acting}
    return {name: Reader(view, layout) for name, view in (plain | acting).items()}
