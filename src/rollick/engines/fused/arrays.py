"""Products, reductions and indexing of a graph's values. Each picks the kernel that suits the shapes and strides.

No choice here depends on the number of threads, so neither does any order of summation.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollick.engines.fused.graph import (
    LARGEST_EXACT,
    Op,
    Shape,
    UntraceableError,
    Value,
    broadcast_shape,
    contiguous_strides,
)
from rollick.kernels.arranging import PUT, PUT_ADDING, TAKE
from rollick.kernels.product import FROM_ZERO
from rollick.kernels.reducing import REDUCTIONS, SCANS
from rollick.kernels.simd import SHORT

MULTIPLY_ADD = 0.025
"""Rough nanoseconds, within a matrix product."""

_NARROW = 6  # a result with no more columns than this would leave too much of each register idle


def _runs_along(value: Value, axis: int) -> bool:
    return value.strides[axis] == 1 or value.shape[axis] == 1


def matmul(a: Value, b: Value, bias: Value | None = None) -> Value:
    """`a @ b + bias`, for `[m, k]`, `[k, n]` and `[n]`; or without a bias, for stacks of those."""
    graph, (m, k), n = a.graph, a.shape[-2:], b.shape[-1]
    if not k:
        return (graph.lift(0) if bias is None else bias).expand((*a.shape[:-1], n))
    if a.ndim == 3 and a.shape[0] == 1:
        return matmul(a.select(0, 0), b.select(0, 0)).unsqueeze(0)
    if a.ndim == 2 and _runs_along(a, 1):
        acts = graph.by_row and m == 1 and _runs_along(b, 0) and k > 1
        if acts or (n <= _NARROW and k >= SHORT):
            return _dots(a, b.transposed.contiguous(), bias)
    if n <= _NARROW < m and _runs_along(a, -2) and bias is None:
        return matmul(b.transposed, a.transposed).transposed
    if not (_runs_along(b, -1) or _runs_along(b, -2)):
        b = b.contiguous()
    b_row, b_column = (b.strides[-2], 1) if _runs_along(b, -1) else (1, b.strides[-1])
    count, a_next, b_next = (a.shape[0], a.strides[0], b.strides[0]) if a.ndim == 3 else (1, 0, 0)
    start = graph.constant(0) if bias is None else bias.expand((n,)).contiguous()
    inputs = [a.operand(a.strides[0]), b.operand(b_next), start.operand()]
    numbers = [count, m, n, k, m * n, n, a_next, *a.strides[-2:], b_next, b_row, b_column]
    numbers.append(FROM_ZERO if bias is None else 0)
    cost = count * (m + 4) * max(n, SHORT) * (k + 4) * MULTIPLY_ADD
    return graph.compute("multiply", (*a.shape[:-1], n), inputs, numbers, cost, axis=0 if a.ndim == 3 else 1)


def _dots(a: Value, b: Value, bias: Value | None) -> Value:
    """`a @ b.T + bias`, where both have contiguous rows."""
    (m, k), n = a.shape, b.shape[0]
    offsets = a.graph.constant(0) if bias is None else bias.expand((n,))
    bias_step = 0 if offsets.is_uniform else 1
    inputs = [a.operand(a.strides[0]), b.operand(), (offsets.contiguous() if bias_step else offsets).operand()]
    numbers = [m, n, k, n, a.strides[0], b.strides[0], bias_step]
    return a.graph.compute("dots", (m, n), inputs, numbers, m * n * (k + 40) * 2 * MULTIPLY_ADD, axis=0)


def axes_of(value: Value, axes: int | Iterable[int] | None) -> list[int]:
    """Sorted and not negative. None or an empty list stands for all."""
    listed = [axes] if isinstance(axes, int) else list(axes or range(value.ndim))
    return sorted({axis % value.ndim for axis in listed}) if value.ndim else []


def reduce(kind: str, value: Value, axes: int | Iterable[int] | None = None, keep: bool = False) -> Value:
    """One of the REDUCTIONS along these axes. With `keep`, they stay with a length of 1."""
    graph, reduced = value.graph, axes_of(value, axes)
    kept = [axis for axis in range(value.ndim) if axis not in reduced]
    size = math.prod(value.shape[axis] for axis in reduced)
    shape = tuple(1 if axis in reduced else n for axis, n in enumerate(value.shape))
    if not size:
        result = graph.constant(kind == "prod").expand(shape)
    elif size == 1:
        result = graph.constant(0).expand(shape) if kind == "argmax" else value
    else:
        # The value is read where it lies, if the reduced axes are neighbours there.
        order = [axis for axis in value.memory_order() or kept + reduced if value.shape[axis] != 1]
        places = [place for place, axis in enumerate(order) if axis in reduced]
        in_order = [order[place] for place in places] == [axis for axis in reduced if axis in order]
        if places[-1] - places[0] >= len(places) or (kind == "argmax" and not in_order):
            order = [axis for axis in kept + reduced if value.shape[axis] != 1]
            places = [place for place, axis in enumerate(order) if axis in reduced]
        outer = math.prod(value.shape[axis] for axis in order[: places[0]])
        inner = math.prod(value.shape[axis] for axis in order[places[-1] + 1 :])
        order += [axis for axis in range(value.ndim) if axis not in order]
        block = value.permute(order).contiguous().reshape(outer, size, inner)
        result = _reduce_middle(kind, block).reshape(*(shape[axis] for axis in order)).unpermute(order)
    return result if keep else result.permute(kept)


def _reduce_middle(kind: str, block: Value) -> Value:
    graph, (outer, size, inner) = block.graph, block.shape
    if kind in ("sum", "max") and size <= 3 and outer * inner >= 32:  # whole vectors at a time
        parts = (block.select(1, index) for index in range(size))
        return functools.reduce(lambda a, b: a.apply("add" if kind == "sum" else "maximum", b), parts).contiguous()
    if kind == "sum" and inner == 1 and size >= SHORT:
        return _dots(block.select(2, 0), graph.constant(1).expand((1, size)).contiguous(), None)
    if kind == "sum" and inner >= 4:
        return matmul(graph.constant(1).expand((outer, 1, size)), block)
    numbers = [REDUCTIONS.index(kind), outer, size, inner]
    return graph.compute("reduce", (outer, inner), [block.operand(size * inner)], numbers, 1.5 * block.size, axis=1)


def total(value: Value, axes: int | Iterable[int] | None = None, keep: bool = False) -> Value:
    return reduce("sum", value, axes, keep)


def mean(value: Value, axes: int | Iterable[int] | None = None, keep: bool = False) -> Value:
    return total(value, axes, keep) / math.prod(value.shape[axis] for axis in axes_of(value, axes))


def sum_to(value: Value, shape: Shape) -> Value:
    """The sum over the axes along which `shape` would be broadcast."""
    padded = (1,) * (value.ndim - len(shape)) + shape
    axes = [axis for axis, n in enumerate(padded) if n == 1]
    return (total(value, axes) if axes else value).reshape(*shape)


def squared_norm(value: Value) -> Value:
    flat = value.permute(value.memory_order() or range(value.ndim)).contiguous()
    return value.graph.compute("squares", (), [flat.operand()], [value.size], 0.05 * value.size)


def scan(kind: str, value: Value, axis: int) -> Value:
    """One of the SCANS along an axis."""
    rows = value.movedim(axis, -1).contiguous()
    size = rows.shape[-1]
    numbers = [SCANS.index(kind), rows.size // max(size, 1), size]
    cost = rows.size * (size / 2 if kind == "argsort" else 2)
    return value.graph.compute("scan", rows.shape, [rows.operand(size)], numbers, cost, axis=1).movedim(-1, axis)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    if len(values) == 1:
        return values[0]
    shape = list(values[0].shape)
    shape[axis] = sum(value.shape[axis] for value in values)
    result, start = values[0].graph.blank(shape), 0
    for value in values:
        result.graph.write(result.narrow(axis, start, value.shape[axis]), value)
        start += value.shape[axis]
    return result


def padded(value: Value, before: Sequence[int], after: Sequence[int], filling: float) -> Value:
    """With that many elements added before and after along each axis. A negative number takes some away."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        value = value.narrow(axis, max(-first, 0), value.shape[axis] + min(first, 0) + min(last, 0))
    if max(*before, *after) <= 0:
        return value
    shape = [max(first, 0) + n + max(last, 0) for first, n, last in zip(before, value.shape, after, strict=True)]
    inside = result = value.graph.filled(shape, filling)
    for axis, first in enumerate(before):
        inside = inside.narrow(axis, max(first, 0), value.shape[axis])
    value.graph.write(inside, value)
    return result


class Places:
    """Where some elements lie in a contiguous array of `shape`.

    `indices` has a value for each of the leading axes, and these are broadcast together. None stands for counting
    along the same axis of that common shape. The remaining axes are taken whole.
    """

    def __init__(self, shape: Shape, indices: Sequence[Value | None], may_be_negative: bool = False) -> None:
        given = [index for index in indices if index is not None]
        graph, common = given[0].graph, broadcast_shape([index.shape for index in given])
        strides = contiguous_strides(shape)
        self.shape = (*common, *shape[len(indices) :])
        self._array_shape = shape
        self._groups = shape[0] if indices[0] is None and common[0] == shape[0] else 1
        self._run = strides[len(indices) - 1]
        self._extent = math.prod(shape) // max(self._groups, 1)
        if self._extent > LARGEST_EXACT:
            raise UntraceableError(f"it indexes more than {LARGEST_EXACT:,} elements")
        counted: Any = np.zeros([1] * len(common))
        for axis, index in enumerate(indices):
            if index is None and (axis or self._groups == 1):
                counted = counted + strides[axis] * np.arange(common[axis]).reshape(-1, *[1] * (len(common) - axis - 1))
        places = graph.constant(counted)
        for axis, index in enumerate(indices):
            if index is not None:
                lowest = -shape[axis] if may_be_negative else 0
                places = index.apply("position", shape[axis], lowest) * strides[axis] + places
        self._count = math.prod(common) // max(self._groups, 1)
        self._places = places.expand(common).contiguous()

    def _op(self, mode: int, array: Value, runs: Value) -> Op:
        operands = [
            array.operand(self._extent),
            runs.operand(self._count * self._run),
            self._places.operand(self._count),
        ]
        numbers = [mode, self._groups, self._count, self._run, self._extent]
        cost = self._places.size * (3 + 0.1 * self._run)
        return Op("index", operands, numbers, (1 if mode == TAKE else 0,), cost, axis=1)

    def take(self, array: Value) -> Value:
        runs = array.graph.blank(self.shape)
        if runs.size:
            array.graph.emit(self._op(TAKE, array.contiguous(), runs))
        return runs

    def put(self, array: Value | float, values: Value | float, adds: bool = False) -> Value:
        """A copy of `array` with `values` at these places, or added to them."""
        graph = self._places.graph
        runs, result = graph.lift(values).expand(self.shape).contiguous(), graph.filled(self._array_shape, array)
        if runs.size:
            graph.emit(self._op(PUT_ADDING if adds else PUT, result, runs))
        return result


def along(shape: Shape, axis: int, index: Value) -> Places:
    """The places that `torch.gather` and `scatter` mean."""
    return Places(shape, [index if i == axis % len(shape) else None for i in range(len(shape))])
