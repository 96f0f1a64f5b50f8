"""Where each column lies within a record."""

import weakref
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rollick.errors import BadValueError, ConfigError
from rollick.kernels import records
from rollick.kernels.pointers import TYPE_CODES
from rollick.spaces.spec import CENTRAL_STATE, Spec
from rollick.spaces.tree import Array, Leaf, Tree, path_name

DERIVED = {"next_obs": "obs", "next_mask": "mask"}
"""The columns that aren't stored, each with the column that it reads one step on."""
RESERVED = frozenset({*records.HEADER, *DERIVED, "obs", "action", "mask"})
"""The names of the built-in columns."""

_RECORD_ALIGNMENT = 8  # bytes


@dataclass(frozen=True)
class Column:
    """The structure, shapes and types of what one row holds under one name."""

    tree: Tree
    initial: tuple[Array, ...] | None = field(default=None, compare=False)
    """What each leaf holds before the first row. None stands for zeros."""
    written_by_policy: bool = field(default=False, compare=False)
    """Whether a policy writes the column. Kernels write its float32 as bytes, so that type wins over any other."""

    @classmethod
    def flat(cls, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> "Column":
        """A column that holds one bare array a row."""
        leaf = Leaf(path=(), shape=shape, dtype=np.dtype(dtype))
        return cls(Tree([leaf], template=0))

    @classmethod
    def declared(cls, name: str, initial: object) -> "Column":
        """The column with the structure, shapes and types of its initial value."""
        try:
            tree = Tree.of_value(initial, name)
            return cls(tree, tuple(array.copy() for array in tree.split(initial, name)))
        except BadValueError as error:
            raise ConfigError(f"The initial value of a column must be numeric, but {error}.") from None

    def widened(self, other: "Column", name: str) -> "Column":
        """This column, with types that hold `other`'s values too. An int column that meets 0.5 turns float."""
        expected = _shapes_by_name(self, name)
        found = _shapes_by_name(other, name)
        if expected != found:
            raise BadValueError(f"rows of {name!r} have the shapes {found}, but {expected} was expected")
        other_dtypes = {leaf.path: leaf.dtype for leaf in other.tree.leaves}
        leaves = []
        for leaf in self.tree.leaves:
            other_dtype = other_dtypes[leaf.path]
            if other.written_by_policy and other_dtype == np.float32:
                leaves.append(replace(leaf, dtype=other_dtype))
            elif leaf.dtype.kind == "f" or np.can_cast(other_dtype, leaf.dtype):
                leaves.append(leaf)
            else:
                leaves.append(replace(leaf, dtype=np.promote_types(leaf.dtype, other_dtype)))
        tree = Tree(leaves, self.tree.template)
        return Column(tree, initial=self.initial or other.initial, written_by_policy=other.written_by_policy)


def _shapes_by_name(column: Column, name: str) -> dict[str, tuple[int, ...]]:
    return {path_name(name, leaf.path): leaf.shape for leaf in column.tree.leaves}


class _CheckRow(NamedTuple):
    """One row of the `checks` that `kernels.records.failed_check` takes."""

    kind: int
    offset: int  # in bytes, within the record
    code: int  # the elements' type, from `TYPE_CODES`
    n_elements: int
    lowest: int = 0
    n_values: int = 0


class Layout:
    """Where each column lies in a record: the header, the environment's columns, then `extras`. It never changes.

    Attributes:
        spec: The spaces of the agents whose rows these are.
        extras: The columns beyond the built-in ones.
        columns: All stored columns. Those whose names start with an underscore are hidden from users.
        offsets: For each column, the byte offset of each of its leaves.
        width: The bytes of one record.
        action_bytes: The bytes of a record that hold the action.
        checks: The checks of a row's observation, mask and central state, as `kernels.records.failed_check` takes them.
        action_checks: The checks of a row's action.
        plans: A cache of what others, such as the parts of policies, have worked out for these records, each under
            itself as the key. It keeps no key alive, and is not pickled.
    """

    def __init__(self, spec: Spec, extras: Mapping[str, Column] | None = None) -> None:
        self.spec = spec
        self.extras = dict(extras or {})
        self.columns = {name: Column.flat(dtype) for name, (dtype, _) in records.HEADER.items()}
        self.offsets = {name: [offset] for name, (_, offset) in records.HEADER.items()}

        body = {"obs": Column(spec.obs), "action": Column(spec.action.tree)}
        if spec.masked:
            body["mask"] = Column.flat(bool, (spec.action.n_options,))
        if spec.state is not None:
            if CENTRAL_STATE in self.extras:
                raise ConfigError(f"The column {CENTRAL_STATE!r} holds what a central critic sees. Rename yours.")
            body[CENTRAL_STATE] = Column(spec.state)
        end = records.HEADER_BYTES
        for name, column in (body | self.extras).items():
            end = self._place(name, column, end)
        self.width = _round_up(end, _RECORD_ALIGNMENT)

        action_offsets = self.offsets["action"]
        self.action_bytes = slice(action_offsets[0], action_offsets[-1] + spec.action.tree.leaves[-1].nbytes)

        self._planned_checks = {name: self._plan_checks(name) for name in ("obs", "action")}
        if spec.state is not None:
            self._planned_checks["obs"] += self._plan_checks(CENTRAL_STATE)
        self.checks = _as_array(self._planned_checks["obs"])
        self.action_checks = _as_array(self._planned_checks["action"])
        self.plans: MutableMapping[object, Any] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "plans"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, plans=weakref.WeakKeyDictionary())

    def including(self, columns: Mapping[str, Column]) -> "Layout":
        """A layout that can store `columns` too: this very one, if it can."""
        extras = dict(self.extras)
        for name, column in columns.items():
            if name in RESERVED:
                raise BadValueError(f"{name!r} is the name of a built-in column")
            extras[name] = extras[name].widened(column, name) if name in extras else column
        if extras == self.extras:
            return self
        return Layout(self.spec, extras)

    def fault(self, table_records: Array, row: int, column: str = "obs") -> str | None:
        """What is wrong with a row's observation and mask, or with its "action", in words. None if nothing is."""
        checks = self.checks if column == "obs" else self.action_checks
        index = records.failed_check(records.record(table_records, row), checks, True)
        if index == records.SOUND:
            return None
        root, leaf, check = self._planned_checks[column][index]
        if check.kind == records.ANY_LEGAL:
            return "its mask leaves no legal action. Mend the mask, or name a default with fallback_action=..."
        record = table_records.reshape(-1, self.width)[row]
        values = record[check.offset : check.offset + check.n_elements * leaf.dtype.itemsize].view(leaf.dtype)
        name = path_name(root, leaf.path)
        if check.kind == records.FINITE:
            return f"{name} holds {values[~np.isfinite(values)][0]}"
        return f"{name} holds {values[0]}, which is outside {leaf.space}"

    def _place(self, name: str, column: Column, end: int) -> int:
        """Put a column's leaves after the byte `end`, each aligned to its type. Returns the new end."""
        self.columns[name] = column
        self.offsets[name] = []
        for leaf in column.tree.leaves:
            if leaf.dtype not in TYPE_CODES:
                raise ConfigError(f"{path_name(name, leaf.path)} has the type {leaf.dtype}. Use float64.")
            offset = _round_up(end, leaf.dtype.itemsize)
            self.offsets[name].append(offset)
            end = offset + leaf.nbytes
        return end

    def _plan_checks(self, name: str) -> list[tuple[str, Leaf, _CheckRow]]:
        """The checks of a column, each with the column and the leaf that it looks at. "obs" covers the mask too."""
        planned = []
        for leaf, offset in zip(self.columns[name].tree.leaves, self.offsets[name], strict=True):
            code = TYPE_CODES[leaf.dtype]
            if leaf.dtype.kind == "f":
                planned.append((name, leaf, _CheckRow(records.FINITE, offset, code, n_elements=leaf.size)))
            for i, (start, n) in enumerate(leaf.categories()):
                element = offset + i * leaf.dtype.itemsize
                check = _CheckRow(records.IN_RANGE, element, code, n_elements=1, lowest=start, n_values=n)
                planned.append((name, leaf, check))
        if name == "obs" and self.spec.masked:
            leaf = self.columns["mask"].tree.leaves[0]
            offset = self.offsets["mask"][0]
            for _, n in self.spec.action.choices:
                planned.append(("mask", leaf, _CheckRow(records.ANY_LEGAL, offset, code=0, n_elements=n)))
                offset += n
        return planned


def _as_array(planned: list[tuple[str, Leaf, _CheckRow]]) -> Array:
    rows = [check for _, _, check in planned]
    return np.array(rows, np.int64).reshape(-1, len(_CheckRow._fields))


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
