"""How a program gets its batch: for the origin of each tensor, the operations that make it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused.graph import LARGEST_EXACT, Graph, Op, UntraceableError, Value
from rollick.engines.fused.tracer import CHECKING, Tracer
from rollick.experience.linking import CLOCK, ROW_NUMBERS, TABLE, ReadPlan
from rollick.experience.views import View
from rollick.kernels import batches
from rollick.kernels.noise import mix
from rollick.kernels.pointers import F64
from rollick.learning.minibatches import ListedMinibatches, Minibatches, ReplayedMinibatches
from rollick.networks.batches import ColumnOrigin, Rows, StepNoise, StreamNoise, TensorOrigin, ViewOrigin

REPLAY, ORDER = "replay", "order"
"""The ports of the packed replay ring, and of the address of a listed source's order."""
PACKED_FLOATS = 1024

_FIRST_RANDOM_PURPOSE = 1 << 20  # those below are for a batch's own noise


class ColumnAddress(NamedTuple):
    """The port of the address of one of a listed source's columns."""

    name: str


class StepInputs:
    """Makes the random numbers of one run of a function, and tells a tracer where those and the batch come from.

    Args:
        source: Where an update's minibatches come from. Without one, the program acts row by row.
    """

    def __init__(self, rows: Rows, source: Minibatches | None) -> None:
        self.tracer: Tracer | None = None
        self._rows, self._source = rows, source
        self._draws = 0
        self._has_drawn_rows = False
        rows.observer = self._bind

    @property
    def _graph(self) -> Graph:
        assert self.tracer is not None
        return self.tracer.graph

    def _bind(self, tensor: Tensor, origin: TensorOrigin) -> None:
        if self.tracer is None or not tensor.numel():
            return
        if isinstance(origin, ViewOrigin):
            value = self._view(origin)
        elif isinstance(origin, ColumnOrigin):
            value = self._column(origin.name)
        else:
            first, second = self._uniforms(origin, len(tensor), tensor.shape[1], coarse=False)
            value = first.apply("box_muller", second)
        self.tracer.bind(tensor, value.reshape(*tensor.shape))

    def random(self, shape: Sequence[int], gaussian: bool) -> Tensor:
        """New numbers at every call: standard normal, or else uniform on (0, 1)."""
        self._draws += 1
        purpose, size, count = _FIRST_RANDOM_PURPOSE + self._draws, math.prod(shape), len(self._rows)
        noise = StreamNoise(mix(0, purpose)) if self._source is None else StepNoise(purpose)
        count = 1 if size % count else count
        keys = [mix(key, counter) for key, counter in zip(*self._rows.keys(noise), strict=True)]
        first, second = np.empty((2, count, size // count), np.float32)
        batches.fill_uniforms(np.array(keys[:count]), True, first, second)
        numbers = np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second) if gaussian else first.copy()
        tensor = torch.from_numpy(numbers.reshape(tuple(shape)))
        if self.tracer is not None and size:
            values = self._uniforms(noise, count, size // count, coarse=True)
            self.tracer.bind(
                tensor, (values[0].apply("box_muller", values[1]) if gaussian else values[0]).reshape(*shape)
            )
        return tensor

    def prioritise(self, errors: Value) -> None:
        """Add the setting of the drawn rows' priorities to the graph."""
        graph = self._graph
        packed, checking = graph.port(REPLAY, PACKED_FLOATS), graph.port(CHECKING, 2)
        operands = [packed.operand(), errors.contiguous().operand(), checking.operand()]
        graph.emit(Op("prioritise", operands, [], (0,), 60.0 * errors.size))

    def _clock(self) -> Value:
        return self._graph.port(CLOCK, 2 * batches.CLOCK_SIZE)

    def _table(self) -> Value:
        return self._graph.port(TABLE, 2 * batches.TABLE_SIZE)

    def _uniforms(self, noise: StreamNoise | StepNoise, count: int, size: int, coarse: bool) -> tuple[Value, Value]:
        graph, clock = self._graph, self._clock().operand()
        if isinstance(noise, StepNoise):
            keys = graph.compute("step_keys", (count, 2), [clock], [count, 0, noise.purpose], 2.0 * count, 0, first=1)
        elif self._source is None:
            inputs = [self._entries(ROW_NUMBERS).operand(), self._table().operand(), clock]
            keys = graph.compute("stream_keys", (1, 2), inputs, [noise.salt, noise.period, int(noise.by_version)], 5.0)
        else:
            raise UntraceableError("its loss draws the noise that is meant for acting")
        first, second = graph.blank((count, size)), graph.blank((count, size))
        operands = [first.operand(size), second.operand(size), keys.operand(2)]
        graph.emit(Op("uniforms", operands, [count, size, int(coarse)], (0, 1), first.size * (1.5 if coarse else 4), 0))
        return first, second

    def _entries(self, name: str) -> Value:
        """A column of the minibatch as it is stored, `[rows, floats]`. An int64 or a float64 takes two floats."""
        graph, source = self._graph, self._source
        if source is None:
            return graph.port(ROW_NUMBERS, 2, per_row=True).reshape(1, 2)
        column = source.columns[name]
        size = column.nbytes // len(column) // 4
        if isinstance(source, ListedMinibatches):
            inputs = [graph.port(ColumnAddress(name), 2).operand(), graph.port(ORDER, 2).operand()]
            numbers = [source.size, 0, source.size, size]
            return graph.compute("feed", (source.size, size), inputs, numbers, 2.0 * source.size * size, 0, first=1)
        if not self._has_drawn_rows:
            self._has_drawn_rows = True
            arrays = [graph.outside(array).operand() for array in source.drawn]
            operands = [graph.port(REPLAY, PACKED_FLOATS).operand(), self._clock().operand(), *arrays]
            graph.emit(Op("draw", operands, [], tuple(range(2, len(operands))), 40.0 * source.size))
        return graph.outside(column).reshape(source.size, size)

    def _column(self, name: str) -> Value:
        entries = self._entries(name)
        if not isinstance(self._source, ReplayedMinibatches):
            return entries
        count = self._source.size
        return self._graph.compute("convert", (count,), [entries.operand(2)], [count, F64], count, axis=0)

    def _view(self, origin: ViewOrigin) -> Value:
        graph, reader, rows = self._graph, origin.reader, self._entries(origin.numbers)
        leaf, n_shifts = reader.column.tree.leaves[origin.leaf], len(reader.shifts)
        if any(max(-start, start + n) > LARGEST_EXACT for start, n in leaf.categories()):
            raise UntraceableError(f"a space has whole numbers beyond {LARGEST_EXACT:,}, which float32 can't hold")
        # A table without masks reads as one in which every option is legal.
        constant = np.ones(leaf.shape) if reader.view == View("mask") else reader.constants[origin.leaf]
        plan = graph.port(ReadPlan(reader.view, origin.leaf), 2 * (batches.SHIFTS + n_shifts))
        others = [self._table(), plan, graph.constant(constant).contiguous()]
        count, size = rows.shape[0], 0 if origin.is_validity else leaf.size
        inputs, numbers = (
            [rows.operand(2), *(value.operand() for value in others)],
            [count, n_shifts, size, origin.ahead],
        )
        return graph.compute(
            "read", (count, n_shifts, size or 1), inputs, numbers, count * n_shifts * (8 + size / 4), 0
        )
