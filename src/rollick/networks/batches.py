"""Rows of a table as tensors. Every tensor comes with its origin, from which a compiler can read it for itself."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import optree
import torch
from torch import Tensor

from rollick.errors import ConfigError, suggest
from rollick.experience.table import Table
from rollick.experience.views import Reader, View
from rollick.kernels.noise import fill_noise, mix
from rollick.spaces.tree import Array

ROWS, LAST_ROWS = "rows", "last_rows"
"""The columns of a minibatch that number its rows, and in replay the last rows of their n-step windows."""


class ViewOrigin(NamedTuple):
    """One leaf of a view, or with `is_validity` whether its entries are real. It is read at the rows in `numbers`."""

    reader: Reader
    leaf: int
    numbers: str
    ahead: int
    is_validity: bool = False


class ColumnOrigin(NamedTuple):
    """An array that comes with a minibatch and isn't in the table, such as its advantages."""

    name: str


class StreamNoise(NamedTuple):
    """Normal numbers from each row's stream and step. They stay for `period` steps, and if asked for one version."""

    salt: int
    period: int = 1
    by_version: bool = False


class StepNoise(NamedTuple):
    """Normal numbers from the gradient step, and each row's place in the minibatch."""

    purpose: int


TensorOrigin = ViewOrigin | ColumnOrigin | StreamNoise | StepNoise


def to_tensor(array: Array, device: torch.device) -> Tensor:
    if array.dtype.kind == "u" and array.dtype.itemsize > 1:  # torch has few operations for these
        array = array.astype(np.int64)
    return torch.from_numpy(array).to(device)


@dataclass
class Rows:
    """Some rows of a table, and what else a batch of them is made from.

    Attributes:
        columns: Arrays with an entry for each row.
        numbers: The name of the column that numbers the rows.
        ahead: With 1, views are read as they will be one step later.
        version: The policy's.
        step_key: In an update, what decides this gradient step's random numbers.
        observer: It is told of every tensor that is made.
    """

    table: Table
    columns: Mapping[str, Array]
    device: torch.device
    numbers: str = ROWS
    ahead: int = 0
    version: int = 0
    step_key: int = 0
    observer: Callable[[Tensor, TensorOrigin], None] | None = None
    purposes: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def __len__(self) -> int:
        return len(self.columns[self.numbers])

    def _tensor(self, array: Array, origin: TensorOrigin) -> Tensor:
        tensor = to_tensor(array, self.device)
        if self.observer is not None:
            self.observer(tensor, origin)
        return tensor

    def leaves(self, reader: Reader) -> dict[int, Tensor]:
        """A view's leaves, by their index in its column."""
        arrays, _ = reader.read_leaves(self.table, self.columns[self.numbers], self.ahead)
        return {i: self._tensor(array, ViewOrigin(reader, i, self.numbers, self.ahead)) for i, array in arrays.items()}

    def view(self, reader: Reader) -> Any:
        """A view's nested value."""
        return reader.column.tree.nest(self.leaves(reader), reader.below)

    def validity(self, reader: Reader) -> Tensor:
        _, valid = reader.read_leaves(self.table, self.columns[self.numbers], self.ahead)
        return self._tensor(valid, ViewOrigin(reader, reader.indices[0], self.numbers, self.ahead, is_validity=True))

    def stored(self, name: str) -> list[Tensor]:
        """The leaves of one of the table's columns."""
        return list(self.leaves(Reader(View(name), self.table.layout)).values())

    def column(self, name: str) -> Tensor:
        """One of `columns`, as float32."""
        return self._tensor(self.columns[name].astype(np.float32), ColumnOrigin(name))

    def keys(self, noise: StreamNoise | StepNoise) -> tuple[Array, Array]:
        """For each row, the key and the counter that decide this noise."""
        if isinstance(noise, StepNoise):
            return np.full(len(self), mix(self.step_key, noise.purpose)), np.arange(len(self))
        rows, salt = self.columns[self.numbers], noise.salt ^ (mix(self.version, 0) if noise.by_version else 0)
        return self.table["_key"][rows] ^ salt, self.table["_position"][rows] // noise.period

    def normal(self, n: int, noise: StreamNoise | StepNoise) -> Tensor:
        """`[rows, n]` standard normal numbers."""
        out = np.empty((len(self), n))
        fill_noise(*self.keys(noise), True, out)
        return self._tensor(out.astype(np.float32), noise)


class PolicyBatch(dict[str, Any]):
    """What a policy is given: `"obs"`, `"mask"` where there is one, and each view, in the types they are stored in.

    Attributes:
        rows: Where they come from.
    """

    def __init__(self, rows: Rows, readers: Mapping[str, Reader]) -> None:
        super().__init__((name, rows.view(reader)) for name, reader in readers.items())
        self.rows = rows
        self.device = rows.device
        self._readers = readers
        self._results: dict[Hashable, tuple[list[Tensor], list[int], Any]] = {}

    def replace(self, **values: Any) -> Self:
        """A batch like this one, with other values for `obs` or for views. It suits data augmentation."""
        if unknown := [name for name in values if name not in self]:
            raise ConfigError(f"The networks read no {unknown[0]!r} from this batch. {suggest(unknown[0], self)}")
        for name, reader in self._readers.items() if "obs" in values else ():
            if name not in values and reader.view.column == "obs" and 0 in reader.view.shifts:
                raise ConfigError(f"The networks read the observation from the view {name!r}. Replace that.")
        twin = copy.copy(self)
        twin.update(values)
        return twin

    def _leaves(self) -> list[Tensor]:
        values: Any = list(self.values())
        return optree.tree_leaves(values)

    def keep(self, key: Hashable, result: Any) -> None:
        """Keep what was worked out from this batch, for `recall`."""
        leaves = self._leaves()
        self._results[key] = leaves, [leaf._version for leaf in leaves], result

    def recall(self, key: Hashable) -> Any:
        """What was kept under this key. It is None if nothing was, or if the batch has been changed since."""
        then, versions, result = self._results.get(key, ([], [], None))
        leaves = self._leaves()
        is_same = list(map(id, then)) == list(map(id, leaves)) and versions == [leaf._version for leaf in leaves]
        return result if is_same else None

    def forget(self) -> None:
        """Drop all that was kept, since the weights have changed."""
        self._results.clear()

    def __missing__(self, name: str) -> Any:
        if name != "obs":  # a stack of frames may have taken its place
            raise KeyError(f"The batch has no {name!r}. It has {list(self)}.")
        return self.rows.view(Reader(View("obs"), self.rows.table.layout))

    def valid(self, name: str) -> Tensor:
        """False where an entry of the view `name` is padding."""
        return self.rows.validity(self._readers[name])

    @functools.cached_property
    def opens(self) -> Tensor | None:
        """Where the rows are runs of consecutive steps laid end to end, 1 at each run's first row and else 0."""
        return self.rows.column("opens") if "opens" in self.rows.columns else None
