"""Views: columns read at shifts in time, without being stored again."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rollick import checks
from rollick.errors import BadValueError, ConfigError, suggest
from rollick.experience.layout import DERIVED, RESERVED, Layout
from rollick.experience.table import Table
from rollick.kernels import noise, views
from rollick.spaces.tree import Array, Path

_KNOWN_BEFORE_ACTING = ("obs", "mask", "t", "episode")
_RANGE = re.compile(r"\s*([+-]?\d+)\s*:\s*([+-]?\d+)\s*(?::\s*([+-]?\d+)\s*)?")
_FARTHEST = 1_000_000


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
        named = isinstance(self.pad, str | None) and self.pad in (None, "repeat")
        if not (named or (isinstance(self.pad, numbers.Real) and math.isfinite(self.pad))):
            raise checks.refuse("pad", self.pad, "a finite number or 'repeat'")
        if self.use == "acting" and not self.known_before_acting:
            raise ConfigError(f"{self} can't serve acting: {self.why_not_acting}")

    @property
    def root(self) -> str:
        return self.column.split("/")[0] if isinstance(self.column, str) else str(self.column[0])

    @property
    def known_before_acting(self) -> bool:
        return max(self.shifts) <= (0 if self.root in _KNOWN_BEFORE_ACTING else -1)

    @property
    def why_not_acting(self) -> str:
        latest = 0 if self.root in _KNOWN_BEFORE_ACTING else -1
        return f"{self.root!r} at shift {max(self.shifts)} isn't known before the action. Use shifts up to {latest}."

    @property
    def for_acting(self) -> bool:
        return self.use != "training" and self.known_before_acting


def _parse_shift(shift: Any) -> tuple[int, ...]:
    def is_int(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool) and abs(int(value)) <= _FARTHEST

    if is_int(shift):
        return (int(shift),)
    if isinstance(shift, str) and (match := _RANGE.fullmatch(shift)):
        first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
        if first > last or step < 1 or not (is_int(first) and is_int(last)):
            raise checks.refuse("shift", shift, "a range that runs upwards, with a step of 1 or more")
        return tuple(range(first, last + 1, step))
    listed = shift.tolist() if isinstance(shift, np.ndarray) else shift
    if isinstance(listed, list | tuple | range) and listed and all(map(is_int, listed)):
        return tuple(map(int, listed))
    raise checks.refuse("shift", shift, "an int, a list of ints, or a range such as '-3:0' or '-8:0:2'")


def named_views(name: str, value: Any) -> dict[str, View]:
    """The check of a `views` setting."""
    given = checks.mapping(name, value)
    for key, view in given.items():
        if not isinstance(view, View):
            raise checks.refuse(f"{name}[{key!r}]", view, "a rollick.View")
        if key in RESERVED and not (key in DERIVED and view == View(DERIVED[key], 1)):
            raise ConfigError(f"The view {key!r} has the name of a built-in column. Give it another.")
    return given


def history_for(all_views: Iterable[View]) -> int:
    """The rows before a cut that these views can reach."""
    return max([0, *(-min(view.shifts) for view in all_views)])


class Reader:
    """A view, resolved against a layout. It may be limited to `only` one leaf of its column."""

    def __init__(self, view: View, layout: Layout, only: int | None = None) -> None:
        self.view = view
        self.stored = DERIVED.get(view.root, view.root)
        if self.stored not in layout.columns or self.stored.startswith("_"):
            raise ConfigError(
                f"{view} reads the unknown column {view.root!r}. {suggest(view.root, readable(layout))} A column "
                "that the actor writes is declared with columns={name: initial value}, and one from info with "
                "info_keys={name: initial value}."
            )
        self.column = column = layout.columns[self.stored]
        self.below = self._resolve_path()
        depth = len(self.below)
        self.indices = [i for i, leaf in enumerate(column.tree.leaves) if leaf.path[:depth] == self.below]
        self.indices = self.indices if only is None else [only]
        self.offsets = layout.offsets[self.stored]
        self.shifts = np.array(view.shifts, np.int64) + (view.root in DERIVED)  # `next_obs` is `obs`, one step on
        self.timing = views.OBSERVED if self.stored in _KNOWN_BEFORE_ACTING else views.RESULT
        repeats = view.pad == "repeat" or (view.pad is None and self.stored == "obs")
        earlier_only = view.known_before_acting and self.timing != views.OBSERVED
        self.padding = views.CONSTANT if not repeats else views.REPEAT_EARLIER if earlier_only else views.REPEAT
        self.constants = {i: self._constant(i) for i in self.indices}
        self._direct = view.shifts == (0,) and not view.has_time_axis and view.root not in DERIVED

    def read(self, table: Table, rows: Array, ahead: int = 0) -> tuple[Any, Array]:
        """The view's nested value for `rows`, or one step `ahead` of them, and which entries are real."""
        arrays, valid = self.read_leaves(table, rows, ahead)
        return self.column.tree.nest(arrays, self.below), valid

    def read_leaves(self, table: Table, rows: Array, ahead: int = 0) -> tuple[dict[int, Array], Array]:
        if self._direct and not ahead:
            stored = table.leaves(self.stored)
            return {i: stored[i][rows] for i in self.indices}, np.ones(len(rows), bool)
        valid = np.empty((len(rows), len(self.shifts)), bool)
        lead = valid.shape if self.view.has_time_axis else valid.shape[:1]
        arrays = {}
        for i, constant in self.constants.items():
            arrays[i] = out = np.empty(lead + constant.shape, constant.dtype)
            views.gather(
                table.records, table.finals, rows, self.shifts, ahead, self.timing, self.padding,
                self.offsets[i], constant.reshape(-1).view(np.uint8), out.reshape(-1).view(np.uint8), valid,
            )  # fmt: skip
        return arrays, valid.reshape(lead)

    def _resolve_path(self) -> Path:
        column = self.view.column
        node, path = self.column.tree.template, []
        for key in column.split("/")[1:] if isinstance(column, str) else column[1:]:
            keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, tuple) else []
            named = {str(known): known for known in keys}
            if str(key) not in named:
                hint = suggest(key, named) if named else "It isn't nested there."
                raise ConfigError(f"{self.view} reads the unknown part {key!r}. {hint}")
            path.append(named[str(key)])
            node = node[path[-1]]
        return tuple(path)

    def _constant(self, index: int) -> Array:
        leaf, initial, pad = self.column.tree.leaves[index], self.column.initial, self.view.pad
        value = pad if pad not in (None, "repeat") else 0 if initial is None else initial[index]
        try:
            return np.array(leaf.coerce(np.broadcast_to(value, leaf.shape), "the padding"), leaf.dtype, order="C")
        except BadValueError as error:
            raise ConfigError(f"In {self.view}, {error}. Choose another pad.") from None


def readable(layout: Layout) -> list[str]:
    """The names of a layout's public columns, derived ones included."""
    stored = [name for name in layout.columns if not name.startswith("_")]
    return stored + [name for name, base in DERIVED.items() if base in stored]


class ActingBatch(dict[str, Any]):
    """What an actor is given: `"obs"`, `"mask"` where there is one, and each view, with a row per stream."""

    def __init__(self, table: Table, rows: Array, readers: Mapping[str, Reader], ahead: int = 0) -> None:
        self._valid: dict[str, Array] = {}
        self._table, self._rows, self._draws = table, rows, 0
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
        self._draws += 1
        out = np.empty((len(self._rows), n))
        keys, counters = self._table["_key"][self._rows], self._table["_position"][self._rows]
        noise.fill_noise(keys ^ (self._draws - 1) << 32, counters, gaussian, out)
        return out

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"The batch has no {name!r}. It has {list(self)}: a view of what follows the action is left out."
        )


def acting_readers(layout: Layout, all_views: Mapping[str, View]) -> dict[str, Reader]:
    plain = {name: View(name) for name in ("obs", "mask") if name in layout.columns}
    acting = {name: view for name, view in all_views.items() if view.for_acting}
    return {name: Reader(view, layout) for name, view in (plain | acting).items()}
