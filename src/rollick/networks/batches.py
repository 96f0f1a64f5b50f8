"""Rows of a table as tensors. Every tensor comes with its origin, from which a compiler can read it for itself."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import optree
import torch
from torch import Tensor

from rollick.errors import ConfigError, suggest
from rollick.experience.table import Table
from rollick.experience.views import Reader, View
from rollick.kernels.noise import fill_noise, mix
from rollick.networks.devices import to_tensor
from rollick.spaces.tree import Array

ROWS = "rows"
"""The column of a minibatch that holds the numbers of its rows in the table."""

LAST_ROWS = "last_rows"
"""The column of a replayed minibatch that holds the number of the last row of each n-step window."""


class ViewOrigin(NamedTuple):
    """The origin of a tensor that holds one leaf of a view.

    Attributes:
        reader: The view.
        leaf: The leaf's index in the view's column.
        numbers: The column of the minibatch that holds the rows to read at: `ROWS` or `LAST_ROWS`.
        ahead: With 1, the view is read as it will be one step later.
        is_validity: Whether the tensor holds, in place of the values, which entries are real and not padding.
    """

    reader: Reader
    leaf: int
    numbers: str
    ahead: int
    is_validity: bool = False


class ColumnOrigin(NamedTuple):
    """The origin of a tensor that comes with a minibatch and isn't in the table, such as its advantages."""

    name: str


class StreamNoise(NamedTuple):
    """The origin of normal numbers for acting, which depend on each row's stream and step.

    Attributes:
        salt: A number that tells this noise from the others of the same row.
        period: The steps for which a stream's numbers stay the same.
        by_version: Whether every update of the policy brings new numbers too.
    """

    salt: int
    period: int = 1
    by_version: bool = False


class StepNoise(NamedTuple):
    """The origin of normal numbers for a loss, which depend on the gradient step and on each row's place in the batch.

    Attributes:
        purpose: A number that tells this draw from the others of the same gradient step.
    """

    purpose: int


TensorOrigin = ViewOrigin | ColumnOrigin | StreamNoise | StepNoise


class DeviceFeed(Protocol):
    """Makes the tensors of some rows on a device, without an upload for each. `Rows` describes what they hold."""

    def leaves(self, reader: Reader, numbers: str, ahead: int) -> dict[int, Tensor]: ...

    def validity(self, reader: Reader, numbers: str, ahead: int) -> Tensor: ...

    def column(self, name: str) -> Tensor: ...

    def stream_noise(self, n: int, noise: StreamNoise, numbers: str) -> Tensor: ...

    def from_host(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor: ...


@dataclass
class Rows:
    """Some rows of a table, from which the tensors of a batch are made.

    Attributes:
        table: The table that holds the rows.
        columns: The minibatch's own arrays, each with an entry for each row: the rows' numbers, advantages and so on.
        device: Where the tensors are put.
        numbers: The name of the one of `columns` that holds the rows' numbers.
        ahead: With 1, views are read as they will be one step later.
        version: The version of the policy, on which some noise depends.
        step_key: In an update, the key of this gradient step's random numbers.
        observer: A function that is called with every tensor that is made, and its origin. A tracer sets it.
        purposes: A counter that gives each `StepNoise` of this gradient step its purpose.
        feed: On a device, what makes the tensors. Without one, each is made on the host and uploaded.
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
    feed: DeviceFeed | None = None

    def __len__(self) -> int:
        return len(self.columns[self.numbers])

    def _tensor(self, array: Array, origin: TensorOrigin) -> Tensor:
        """Make a tensor, and tell the observer of it."""
        tensor = to_tensor(array, self.device)
        if self.observer is not None:
            self.observer(tensor, origin)
        return tensor

    def leaves(self, reader: Reader) -> dict[int, Tensor]:
        """A view's leaves at these rows, by their index in its column."""
        if self.feed is not None:
            return self.feed.leaves(reader, self.numbers, self.ahead)
        arrays, _ = reader.read_leaves(self.table, self.columns[self.numbers], self.ahead)
        return {i: self._tensor(array, ViewOrigin(reader, i, self.numbers, self.ahead)) for i, array in arrays.items()}

    def view(self, reader: Reader) -> Any:
        """A view at these rows: a tensor, or dicts and tuples of tensors that are nested like its column."""
        return reader.column.tree.nest(self.leaves(reader), reader.below)

    def validity(self, reader: Reader) -> Tensor:
        """False where an entry of a view is padding: `[B, shifts]`, or `[B]` for a view without a time axis."""
        if self.feed is not None:
            return self.feed.validity(reader, self.numbers, self.ahead)
        _, valid = reader.read_leaves(self.table, self.columns[self.numbers], self.ahead)
        return self._tensor(valid, ViewOrigin(reader, reader.indices[0], self.numbers, self.ahead, is_validity=True))

    def stored(self, name: str) -> list[Tensor]:
        """The leaves of one of the table's columns at these rows, in the types that they are stored in."""
        reader = Reader(View(name), self.table.layout)
        return list(self.leaves(reader).values())

    def column(self, name: str) -> Tensor:
        """One of the minibatch's own `columns`, as float32."""
        if self.feed is not None:
            return self.feed.column(name)
        return self._tensor(self.columns[name].astype(np.float32), ColumnOrigin(name))

    def column_on_host(self, name: str) -> Tensor:
        """Like `column`, but on the CPU. Python can read such a tensor without waiting for a device."""
        if self.device.type == "cpu":
            return self.column(name)
        return torch.from_numpy(self.columns[name].astype(np.float32))

    def from_host(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor:
        """A small tensor of the CPU's, on the rows' device. Calls with one `key` must have the same `read`.

        A feed keeps that function, and calls it again for each later step.
        """
        if self.feed is not None:
            return self.feed.from_host(key, read)
        if self.device.type == "cpu":
            return read()
        return to_tensor(read().numpy(), self.device)

    def keys(self, noise: StreamNoise | StepNoise) -> tuple[Array, Array]:
        """The keys and the counters that decide a noise, each `[B]`, as `kernels.noise.fill_noise` takes them."""
        if isinstance(noise, StepNoise):
            keys = np.full(len(self), mix(self.step_key, noise.purpose))
            return keys, np.arange(len(self))
        rows = self.columns[self.numbers]
        salt = noise.salt
        if noise.by_version:
            salt ^= mix(self.version, 0)
        keys = self.table["_key"][rows] ^ salt
        counters = self.table["_position"][rows] // noise.period
        return keys, counters

    def normal(self, n: int, noise: StreamNoise | StepNoise) -> Tensor:
        """Standard normal numbers, `[B, n]`.

        A device draws a `StepNoise` from its own generator, which the engine has seeded. Otherwise the same `noise`
        gives the same numbers again.
        """
        if isinstance(noise, StepNoise):
            if self.device.type != "cpu":
                return torch.randn(len(self), n, device=self.device)
        elif self.feed is not None:
            return self.feed.stream_noise(n, noise, self.numbers)
        return self._tensor(self.normal_numbers(n, noise), noise)

    def normal_numbers(self, n: int, noise: StreamNoise | StepNoise) -> Array:
        """The float32 numbers that the `keys` of a noise decide, `[B, n]`."""
        numbers = np.empty((len(self), n))
        keys, counters = self.keys(noise)
        gaussian = True
        fill_noise(keys, counters, gaussian, numbers)
        return numbers.astype(np.float32)


class _Kept(NamedTuple):
    """A result, with the batch's tensors when it was worked out, and how often each had been changed in place."""

    result: Any
    tensors: list[Tensor]
    edit_counts: list[int]


def _edit_counts(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]  # noqa: SLF001 - torch has no public count of in-place changes


class Unroll(NamedTuple):
    """What a policy's memory runs over, to reach the rows of a batch from replay.

    Attributes:
        steps: Runs of consecutive states, laid end to end, with `opens`. They outnumber the batch's rows.
        places: int64 `[B]`: where each row of the batch is among the `steps`.
    """

    steps: "PolicyBatch"
    places: Tensor


class PolicyBatch(dict[str, Any]):
    """What a policy is given: `"obs"`, `"mask"` where there is one, and each view, in the types they are stored in.

    Attributes:
        rows: The rows that the tensors were read from.
        device: The device that the tensors are on.
        unroll: For a policy with memory that trains from replay, the steps that lead to these rows. Else None.
    """

    unroll: Unroll | None = None

    def __init__(self, rows: Rows, readers: Mapping[str, Reader]) -> None:
        super().__init__((name, rows.view(reader)) for name, reader in readers.items())
        self.rows = rows
        self.device = rows.device
        self._readers = readers
        self._kept: dict[Hashable, _Kept] = {}

    def __missing__(self, name: str) -> Any:
        """Read `"obs"` on demand, where a stack of frames has taken its place in the batch."""
        if name != "obs":
            raise KeyError(f"The batch has no {name!r}. It has {list(self)}.")
        return self.rows.view(Reader(View("obs"), self.rows.table.layout))

    def valid(self, name: str) -> Tensor:
        """False where an entry of the view `name` is padding."""
        return self.rows.validity(self._readers[name])

    @functools.cached_property
    def opens(self) -> Tensor | None:
        """For rows that are runs of consecutive steps laid end to end, `[B]`: 1 at each run's first row, and else 0.

        It is None in any other batch. It stays on the CPU, since the shapes of the padded runs follow from it.
        """
        return self.rows.column_on_host("opens") if "opens" in self.rows.columns else None

    def replace(self, **values: Any) -> Self:
        """A batch like this one, with other values for `obs` or for views. It suits data augmentation."""
        if self.unroll is not None:
            raise ConfigError(
                "The policy's memory reads the steps that lead to this batch, which replace would leave as they are. "
                "Change its input in a features extractor."
            )
        for name in values:
            if name not in self:
                raise ConfigError(f"The networks read no {name!r} from this batch. {suggest(name, self)}")
        if "obs" in values:
            for name, reader in self._readers.items():
                holds_observation = reader.view.column == "obs" and 0 in reader.view.shifts
                if holds_observation and name not in values:
                    raise ConfigError(f"The networks read the observation from the view {name!r}. Replace that.")
        changed = copy.copy(self)
        changed.update(values)
        return changed

    def keep(self, key: Hashable, result: Any) -> None:
        """Keep a result that was worked out from this batch, so that `recall` can save working it out again."""
        if torch.is_inference_mode_enabled():  # torch then counts no edits, so a stale result would go unseen
            return
        tensors = self._tensors()
        self._kept[key] = _Kept(result, tensors, _edit_counts(tensors))

    def recall(self, key: Hashable) -> Any:
        """The result that was kept under `key`. It is None if none was, or if the batch has been changed since."""
        kept = self._kept.get(key)
        if kept is None:
            return None
        tensors = self._tensors()
        are_same_tensors = list(map(id, tensors)) == list(map(id, kept.tensors))
        if are_same_tensors and _edit_counts(tensors) == kept.edit_counts:
            return kept.result
        return None

    def forget(self) -> None:
        """Drop all kept results. Call it when the weights have changed."""
        self._kept.clear()
        if self.unroll is not None:
            self.unroll.steps.forget()

    def _tensors(self) -> list[Tensor]:
        """Every tensor in the batch, however it is nested."""
        values: Any = list(self.values())
        return optree.tree_leaves(values)


class BatchReader(Protocol):
    """A function that reads the rows of one table as a policy's batch for acting."""

    def __call__(self, rows: Array, ahead: int = 0) -> PolicyBatch:
        """The batch of these row numbers, or with `ahead=1` that of the states that follow them."""
