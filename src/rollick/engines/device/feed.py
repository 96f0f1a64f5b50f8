"""How a batch is made on a device: the host works out a few small arrays, and sends them in one piece.

Those are mostly the numbers of records. The kernels that define views and replay choose them, and the device gathers.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.engines.device.mirror import Mirror
from rollick.experience.layout import Layout
from rollick.experience.views import Reader
from rollick.networks.batches import ROWS, Rows, StreamNoise
from rollick.networks.devices import Accelerator, torch_type
from rollick.spaces.tree import Array

Request = Callable[[Rows], Sequence[Array]]
"""Works out some arrays for the rows of one step, on the host. Their shapes and types are the same in every step."""

_ALIGNMENT = 16  # bytes


class _Place(NamedTuple):
    """Where an array lies in a step's bytes."""

    span: slice
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Requests:
    """All that one kind of step has asked of the host so far. Its next step gets that before it asks.

    Attributes:
        nbytes: The size of all the answers for one step.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.nbytes = 0
        self.places: dict[Hashable, list[_Place]] = {}
        self._requests: dict[Hashable, Request] = {}

    def add(self, key: Hashable, request: Request, example: Sequence[Array]) -> None:
        """Answer `request` from now on. `example` is one of its results."""
        self._requests[key] = request
        self.places[key] = []
        for array in example:
            dtype = self.accelerator.type_for(array.dtype)
            end = self.nbytes + array.size * dtype.itemsize
            self.places[key].append(_Place(slice(self.nbytes, end), dtype, array.shape))
            self.nbytes = end + -end % _ALIGNMENT

    def answer(self, rows: Rows, target: Tensor | None = None) -> Tensor:
        """Upload all answers for these rows as bytes, into `target` or else a new tensor."""
        if not self.nbytes:
            return torch.empty(0, dtype=torch.uint8, device=self.accelerator.device)
        staged = self.accelerator.staging((self.nbytes,))
        memory = staged.numpy()
        for key, request in self._requests.items():
            for (span, dtype, shape), array in zip(self.places[key], request(rows), strict=True):
                memory[span].view(dtype).reshape(shape)[...] = array
        return self.accelerator.send(staged, target)


class Feed:
    """Makes the tensors of one step's batch. It is the `DeviceFeed` of the step's rows.

    Args:
        requests: Those of this kind of step. Any further one is answered by an upload of its own, and is added.
        answers: What `requests.answer` gave for these rows.
        mirror: The device's copy of the rows' table. Without one, views are gathered on the host.
    """

    def __init__(self, rows: Rows, requests: Requests, answers: Tensor, mirror: Mirror | None) -> None:
        self._rows = rows
        self._requests = requests
        self._answers = answers
        self._mirror = mirror
        self._fetched: dict[Hashable, list[Tensor]] = {}

    def rows(self) -> Rows:
        """The rows to make the batch of."""
        return replace(self._rows, feed=self)

    def leaves(self, reader: Reader, numbers: str, ahead: int) -> dict[int, Tensor]:
        """A view's leaves, at the rows that the column `numbers` names."""
        if self._mirror is None:

            def read(rows: Rows) -> list[Array]:
                arrays, _ = reader.read_leaves(rows.table, rows.columns[numbers], ahead)
                return [arrays[index] for index in reader.indices]

            tensors = self._fetch(("leaves", reader.view, tuple(reader.indices), numbers, ahead), read)
            return {index: tensor.clone() for index, tensor in zip(reader.indices, tensors, strict=True)}

        has_padding = bool(ahead) or not reader.is_unshifted
        records = self._record_numbers(reader, numbers, ahead) if has_padding else self._row_numbers(numbers)
        leaves = {}
        for index in reader.indices:
            leaf = reader.column.tree.leaves[index]
            values = self._mirror.gather(reader.offsets[index], leaf.dtype, leaf.shape, records)
            if has_padding:
                is_constant = (records < 0).reshape(*records.shape, *[1] * len(leaf.shape))
                values = torch.where(is_constant, self._padding(reader, index), values)
            leaves[index] = values
        return leaves

    def validity(self, reader: Reader, numbers: str, ahead: int) -> Tensor:
        """Which of a view's entries are real."""

        def read(rows: Rows) -> Array:
            _, valid = reader.record_numbers(rows.table, rows.columns[numbers], ahead)
            return valid

        return self._fetch_one(("validity", reader.view, numbers, ahead), read).clone()

    def column(self, name: str) -> Tensor:
        """One of the minibatch's own columns, as float32."""
        if self._mirror is not None and self._mirror.has_column(name):
            return self._mirror.column(name, self._row_numbers(ROWS))
        return self._fetch_one(("column", name), lambda rows: rows.columns[name].astype(np.float32)).clone()

    def stream_noise(self, n: int, noise: StreamNoise, numbers: str) -> Tensor:
        """Acting's noise. It follows from each row's stream and step, as the action's own does, so the host has it."""
        key = "noise", n, noise, numbers
        return self._fetch_one(key, lambda rows: replace(rows, numbers=numbers).normal_numbers(n, noise)).clone()

    def from_host(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor:
        """A copy of the host's tensor that `read` gives at the time of this step."""
        return self._fetch_one(("from the host", key), lambda _: read().numpy()).clone()

    def _row_numbers(self, numbers: str) -> Tensor:
        return self._fetch_one(("rows", numbers), lambda rows: rows.columns[numbers])

    def _record_numbers(self, reader: Reader, numbers: str, ahead: int) -> Tensor:
        def read(rows: Rows) -> Array:
            records, _ = reader.record_numbers(rows.table, rows.columns[numbers], ahead)
            return records

        return self._fetch_one(("records", reader.view, numbers, ahead), read)

    def _padding(self, reader: Reader, index: int) -> Tensor:
        """What stands in for a leaf where no record does. If that is one number throughout, only one is sent."""

        def read(rows: Rows) -> Array:
            return constant

        constant = reader.constants[index]
        if constant.size and (constant == constant.flat[0]).all():
            constant = constant.reshape(-1)[:1].reshape(())
        return self._fetch_one(("padding", reader.view, index), read)

    def _fetch_one(self, key: Hashable, read: Callable[[Rows], Array]) -> Tensor:
        return self._fetch(key, lambda rows: [read(rows)])[0]

    def _fetch(self, key: Hashable, request: Request) -> list[Tensor]:
        """The answer to a request, which `key` stands for. A loss may edit its batch, and so is given only copies."""
        if key in self._fetched:
            return self._fetched[key]
        places = self._requests.places.get(key)
        if places is None:
            arrays = request(self._rows)
            self._requests.add(key, request, arrays)
            tensors = list(map(self._requests.accelerator.upload, arrays))
        else:
            tensors = [self._answers[span].view(torch_type(dtype)).view(shape) for span, dtype, shape in places]
        self._fetched[key] = tensors
        return tensors


def form_of(layout: Layout) -> Hashable:
    """A value that is equal for layouts that can share their `Requests`."""
    form: Hashable = layout.plans.get(form_of)
    if form is None:
        form = layout.plans[form_of] = repr(
            [
                (name, leaf.path, leaf.shape, leaf.dtype)
                for name, column in layout.columns.items()
                for leaf in column.tree.leaves
            ]
        )
    return form
