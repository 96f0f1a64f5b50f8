"""Where each column lies within a record."""

import weakref
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollick.errors import BadValueError, ConfigError
from rollick.kernels import records
from rollick.kernels.pointers import TYPE_CODES
from rollick.spaces.spec import Spec
from rollick.spaces.tree import Array, Leaf, Tree, path_name

DERIVED = {"next_obs": "obs", "next_mask": "mask"}
RESERVED = frozenset({*records.HEADER, *DERIVED, "obs", "action", "mask"})


@dataclass(frozen=True)
class Column:
    tree: Tree
    initial: tuple[Array, ...] | None = field(default=None, compare=False)
    """What each leaf holds before the first row. None stands for zeros."""
    is_policys: bool = field(default=False, compare=False)
    """Kernels write a policy's float32 as bytes, so that type wins over any other with the same name."""

    @classmethod
    def flat(cls, dtype: Any, shape: tuple[int, ...] = ()) -> "Column":
        return cls(Tree([Leaf((), shape, np.dtype(dtype))], 0))

    @classmethod
    def declared(cls, name: str, initial: Any) -> "Column":
        """The column with the structure, shapes and types of its initial value."""
        try:
            tree = Tree.of_value(initial, name)
            return cls(tree, tuple(array.copy() for array in tree.split(initial, name)))
        except BadValueError as error:
            raise ConfigError(f"The initial value of a column must be numeric, but {error}.") from None

    def widened(self, other: "Column", name: str) -> "Column":
        """This column, with types that hold `other`'s values too. An int column that meets 0.5 turns float."""
        mine, theirs = self.tree.leaves, {leaf.path: leaf for leaf in other.tree.leaves}
        shapes = [{path_name(name, a.path): a.shape for a in c.tree.leaves} for c in (self, other)]
        if shapes[0] != shapes[1]:
            raise BadValueError(f"rows of {name!r} have the shapes {shapes[1]}, but {shapes[0]} was expected")
        leaves = []
        for leaf in mine:
            new = theirs[leaf.path].dtype
            if other.is_policys and new == np.float32:
                leaves.append(replace(leaf, dtype=new))
            elif leaf.dtype.kind == "f" or np.can_cast(new, leaf.dtype):
                leaves.append(leaf)
            else:
                leaves.append(replace(leaf, dtype=np.promote_types(leaf.dtype, new)))
        return Column(Tree(leaves, self.tree.template), self.initial or other.initial, other.is_policys)


class Layout:
    """The header, the environment's columns, and then any `extras`. It never changes once made."""

    def __init__(self, spec: Spec, extras: Mapping[str, Column] | None = None) -> None:
        self.spec = spec
        self.extras = dict(extras or {})
        self.columns = {name: Column.flat(dtype) for name, (dtype, _) in records.HEADER.items()}
        self.offsets = {name: [offset] for name, (_, offset) in records.HEADER.items()}
        body = {"obs": Column(spec.obs), "action": Column(spec.action.tree)}
        if spec.masked:
            body["mask"] = Column.flat(bool, (spec.action.n_options,))
        end = records.HEADER_BYTES
        for name, column in (body | self.extras).items():
            self.columns[name], self.offsets[name] = column, []
            for leaf in column.tree.leaves:
                if leaf.dtype not in TYPE_CODES:
                    raise ConfigError(f"{path_name(name, leaf.path)} has the type {leaf.dtype}. Use float64.")
                end += -end % leaf.dtype.itemsize
                self.offsets[name].append(end)
                end += leaf.nbytes
        self.width = end + -end % 8
        self.action_bytes = slice(
            self.offsets["action"][0], self.offsets["action"][-1] + spec.action.tree.leaves[-1].nbytes
        )
        self.checks, self._subjects = self._plan_checks("obs")
        self.action_checks, self._action_subjects = self._plan_checks("action")
        self.plans: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()
        """What each policy's parts have worked out for these records."""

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
        return self if extras == self.extras else Layout(self.spec, extras)

    def fault(self, table_records: Array, row: int, column: str = "obs") -> str | None:
        """What is wrong with a row's observation and mask, or with its action."""
        checks, subjects = (
            (self.checks, self._subjects) if column == "obs" else (self.action_checks, self._action_subjects)
        )
        index = records.failed_check(records.record(table_records, row), checks, True)
        if index == records.SOUND:
            return None
        leaf, (kind, offset, _, count, _, _) = subjects[index], checks[index]
        if kind == records.ANY_LEGAL:
            return "its mask leaves no legal action. Mend the mask, or name a default with fallback_action=..."
        values = table_records.reshape(-1, self.width)[row, offset:][: count * leaf.dtype.itemsize].view(leaf.dtype)
        name = path_name(column, leaf.path)
        if kind == records.FINITE:
            return f"{name} holds {values[~np.isfinite(values)][0]}"
        return f"{name} holds {values[0]}, which is outside {leaf.space}"

    def _plan_checks(self, name: str) -> tuple[Array, list[Leaf]]:
        plan: list[tuple[Leaf, tuple[int, ...]]] = []
        for leaf, offset in zip(self.columns[name].tree.leaves, self.offsets[name], strict=True):
            code = TYPE_CODES[leaf.dtype]
            if leaf.dtype.kind == "f":
                plan.append((leaf, (records.FINITE, offset, code, leaf.size, 0, 0)))
            for i, (start, n) in enumerate(leaf.categories()):
                plan.append((leaf, (records.IN_RANGE, offset + i * leaf.dtype.itemsize, code, 1, start, n)))
        if name == "obs" and self.spec.masked:
            leaf, first = self.columns["mask"].tree.leaves[0], self.offsets["mask"][0]
            for _, n in self.spec.action.choices:
                plan.append((leaf, (records.ANY_LEGAL, first, 0, n, 0, 0)))
                first += n
        return np.array([check for _, check in plan], np.int64).reshape(-1, 6), [leaf for leaf, _ in plan]
