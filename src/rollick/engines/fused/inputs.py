"""How a program gets its batch: for the origin of each tensor, the operations that make it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused.graph import LARGEST_EXACT, Graph, UntraceableError, Value
from rollick.engines.fused.ops import FLOAT_BYTES, INT64_FLOATS, Op
from rollick.engines.fused.tracer import CHECKING, Tracer
from rollick.experience.linking import CLOCK, ROW_NUMBERS, TABLE, ReadPlan
from rollick.experience.views import View
from rollick.kernels import batches
from rollick.kernels.noise import mix
from rollick.kernels.pointers import F64
from rollick.learning.minibatches import ListedMinibatches, Minibatches, ReplayedMinibatches
from rollick.networks.batches import ColumnOrigin, Rows, StepNoise, StreamNoise, TensorOrigin, ViewOrigin

REPLAY = "replay"
"""The port of the packed replay ring."""
ORDER = "order"
"""The port of the address of a listed source's order."""

_PACKED_FLOATS = 1024  # the room in REPLAY
_FIRST_RANDOM_PURPOSE = 1 << 20  # those below are for a batch's own noise


class ColumnAddress(NamedTuple):
    """The port of the address of one of a listed source's columns."""

    name: str


class StepInputs:
    """Makes the random numbers of one run of a function, and tells a tracer where those and the batch come from.

    Args:
        rows: The rows of the batch. Every tensor that is made from them is reported here.
        source: Where an update's minibatches come from. Without one, the program acts row by row.

    Attributes:
        tracer: The caller sets it if the run is a trace. Without one, no graph is added to.
    """

    def __init__(self, rows: Rows, source: Minibatches | None) -> None:
        self.tracer: Tracer | None = None
        self._rows = rows
        self._source = source
        self._draws = 0
        self._has_drawn_rows = False
        rows.observer = self._set_value

    @property
    def _graph(self) -> Graph:
        assert self.tracer is not None
        return self.tracer.graph

    def _set_value(self, tensor: Tensor, origin: TensorOrigin) -> None:
        """Have a tensor of the batch stand for the operations that make it from its origin."""
        if self.tracer is None or not tensor.numel():
            return
        if isinstance(origin, ViewOrigin):
            value = self._view(origin)
        elif isinstance(origin, ColumnOrigin):
            value = self._column(origin.name)
        else:
            first, second = self._uniforms(origin, len(tensor), tensor.shape[1], coarse=False)
            value = first.apply("box_muller", second)
        self.tracer.set_value(tensor, value.reshape(*tensor.shape))

    def random(self, shape: Sequence[int], gaussian: bool) -> Tensor:
        """New numbers at every call: standard normal, or else uniform on (0, 1)."""
        self._draws += 1
        purpose = _FIRST_RANDOM_PURPOSE + self._draws
        noise = StreamNoise(mix(0, purpose)) if self._source is None else StepNoise(purpose)
        # Each row's key gives its share of the numbers. If they don't divide evenly, the first row's gives them all.
        size = math.prod(shape)
        n_keys = 1 if size % len(self._rows) else len(self._rows)
        keys = [mix(key, counter) for key, counter in zip(*self._rows.keys(noise), strict=True)]
        first, second = np.empty((2, n_keys, size // n_keys), np.float32)
        coarse = True
        batches.fill_uniforms(np.array(keys[:n_keys]), coarse, first, second)
        numbers = np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second) if gaussian else first.copy()
        tensor = torch.from_numpy(numbers.reshape(tuple(shape)))
        if self.tracer is not None and size:
            value, second_value = self._uniforms(noise, n_keys, size // n_keys, coarse)
            if gaussian:
                value = value.apply("box_muller", second_value)
            self.tracer.set_value(tensor, value.reshape(*shape))
        return tensor

    def prioritise(self, errors: Value) -> None:
        """Add the setting of the drawn rows' priorities to the graph."""
        checking = self._graph.port(CHECKING, INT64_FLOATS)
        operands = [self._replay().operand(), errors.contiguous().operand(), checking.operand()]
        self._graph.emit(Op("prioritise", operands, numbers=[], cost=60.0 * errors.size))

    def _clock(self) -> Value:
        return self._graph.port(CLOCK, INT64_FLOATS * batches.CLOCK_SIZE)

    def _table(self) -> Value:
        return self._graph.port(TABLE, INT64_FLOATS * batches.TABLE_SIZE)

    def _replay(self) -> Value:
        return self._graph.port(REPLAY, _PACKED_FLOATS)

    def _keys(self, noise: StreamNoise | StepNoise, count: int) -> Value:
        """The int64 key that each of the first `count` rows has for this noise."""
        graph = self._graph
        clock = self._clock().operand()
        if isinstance(noise, StepNoise):
            first_row = 0
            numbers = [count, first_row, noise.purpose]
            shape = (count, INT64_FLOATS)
            return graph.compute("step_keys", shape, [clock], numbers, cost=2.0 * count, axis=0, first=1)
        if self._source is not None:
            raise UntraceableError("its loss draws the noise that is meant for acting")
        inputs = [self._entries(ROW_NUMBERS).operand(), self._table().operand(), clock]
        numbers = [noise.salt, noise.period, int(noise.by_version)]
        return graph.compute("stream_keys", (1, INT64_FLOATS), inputs, numbers, cost=5.0)

    def _uniforms(self, noise: StreamNoise | StepNoise, count: int, size: int, coarse: bool) -> tuple[Value, Value]:
        """The two `[count, size]` arrays of uniform numbers that `batches.fill_uniforms` gives for the rows' keys."""
        keys = self._keys(noise, count)
        first = self._graph.blank((count, size))
        second = self._graph.blank((count, size))
        operands = [first.operand(size), second.operand(size), keys.operand(INT64_FLOATS)]
        cost = first.size * (1.5 if coarse else 4)
        self._graph.emit(Op("uniforms", operands, [count, size, int(coarse)], written=(0, 1), cost=cost, axis=0))
        return first, second

    def _entries(self, name: str) -> Value:
        """A column of the minibatch as it is stored, `[rows, floats]`. An int64 or a float64 takes two floats."""
        graph = self._graph
        source = self._source
        if source is None:
            return graph.port(ROW_NUMBERS, INT64_FLOATS, per_row=True).reshape(1, INT64_FLOATS)
        column = source.columns[name]
        width = column.nbytes // len(column) // FLOAT_BYTES
        if isinstance(source, ListedMinibatches):
            inputs = [graph.port(port, INT64_FLOATS).operand() for port in (ColumnAddress(name), ORDER)]
            first_row = 0
            numbers = [source.size, first_row, source.size, width]
            cost = 2.0 * source.size * width
            return graph.compute("feed", (source.size, width), inputs, numbers, cost=cost, axis=0, first=1)
        self._draw_rows_once(source)
        return graph.outside(column).reshape(len(column), width)

    def _draw_rows_once(self, source: ReplayedMinibatches) -> None:
        """Add the draw from replay that fills the source's columns, unless the graph has it already."""
        if self._has_drawn_rows:
            return
        self._has_drawn_rows = True
        operands = [self._replay().operand(), self._clock().operand()]
        filled = source.columns.values()
        written = tuple(range(len(operands), len(operands) + len(filled)))
        operands += [self._graph.outside(array).operand() for array in filled]
        self._graph.emit(Op("draw", operands, numbers=[], written=written, cost=40.0 * source.size, n_passed=2))

    def _column(self, name: str) -> Value:
        """A column of the minibatch as float32. Those of replay are stored as float64."""
        entries = self._entries(name)
        if not isinstance(self._source, ReplayedMinibatches):
            return entries
        count = entries.shape[0]
        inputs = [entries.operand(step=np.dtype(np.float64).itemsize // FLOAT_BYTES)]
        return self._graph.compute("convert", (count,), inputs, [count, F64], cost=count, axis=0)

    def _view(self, origin: ViewOrigin) -> Value:
        """One leaf of a view, read from the table as `[rows, shifts, floats]`."""
        graph = self._graph
        reader = origin.reader
        rows = self._entries(origin.numbers)
        leaf = reader.column.tree.leaves[origin.leaf]
        if any(max(-start, start + n) > LARGEST_EXACT for start, n in leaf.categories()):
            raise UntraceableError(f"a space has whole numbers beyond {LARGEST_EXACT:,}, which float32 can't hold")
        # A table without masks reads as one in which every option is legal.
        padding = np.ones(leaf.shape) if reader.view == View("mask") else reader.constants[origin.leaf]
        n_shifts = len(reader.shifts)
        plan = graph.port(ReadPlan(reader.view, origin.leaf), INT64_FLOATS * (batches.SHIFTS + n_shifts))
        inputs = [
            rows.operand(INT64_FLOATS),
            self._table().operand(),
            plan.operand(),
            graph.constant(padding).contiguous().operand(),
        ]
        count = rows.shape[0]
        size = 0 if origin.is_validity else leaf.size  # with 0, the kernel writes one flag for each entry
        numbers = [count, n_shifts, size, origin.ahead]
        cost = count * n_shifts * (8 + size / 4)
        return graph.compute("read", (count, n_shifts, size or 1), inputs, numbers, cost=cost, axis=0)
