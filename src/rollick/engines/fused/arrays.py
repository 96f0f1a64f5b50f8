"""Products, reductions and indexing of a graph's values. Each picks the kernel that suits the shapes and strides.

No choice here depends on the number of threads, so neither does any order of summation.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from rollick.engines.fused.graph import LARGEST_EXACT, UntraceableError, Value
from rollick.engines.fused.ops import DotsNumbers, MultiplyNumbers, Op
from rollick.engines.fused.strides import Shape, broadcast_shape, contiguous_strides
from rollick.kernels.arranging import PUT, PUT_ADDING, TAKE
from rollick.kernels.product import FROM_ZERO
from rollick.kernels.reducing import REDUCTIONS, SCANS
from rollick.kernels.simd import VECTOR_FLOATS
from rollick.spaces.tree import Array

Axes = int | Iterable[int] | None
"""One axis or several. None or an empty list stands for all."""

MULTIPLY_ADD = 0.025
"""Rough nanoseconds for one multiply-add within a matrix product."""

_NARROW = 6  # a result with no more columns than this would leave too much of each register idle
_REGISTER = 16  # floats, at the most
_COPY_IN_MULTIPLY_ADDS = 32  # what transposing one float costs


def _is_contiguous_along(value: Value, axis: int) -> bool:
    return value.strides[axis] == 1 or value.shape[axis] == 1


def _is_better_transposed(m: int, n: int, k: int) -> bool:
    """Whether a result `[m, n]` fills the registers so much better as `[n, m]` that this repays a later copy."""
    if n <= _NARROW:
        return m > _NARROW
    as_it_is = m * math.ceil(n / _REGISTER) * _REGISTER
    transposed = n * math.ceil(m / _REGISTER) * _REGISTER
    return (as_it_is - transposed) * k > _COPY_IN_MULTIPLY_ADDS * m * n


def matmul(a: Value, b: Value, bias: Value | None = None) -> Value:
    """`a @ b + bias`, for `[m, k]`, `[k, n]` and `[n]`; or without a bias, for stacks of those."""
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if not k:
        start = a.graph.constant(0) if bias is None else bias
        return start.expand((*a.shape[:-1], n))
    if a.ndim == 3 and a.shape[0] == 1:
        return matmul(a.select(0, 0), b.select(0, 0)).unsqueeze(0)
    if a.ndim == 2 and _is_contiguous_along(a, 1):
        is_acting = a.graph.by_row and m == 1 and _is_contiguous_along(b, 0) and k > 1
        if is_acting or (n <= _NARROW and k >= VECTOR_FLOATS):
            return _dots(a, b.transposed.contiguous(), bias)
    if _is_better_transposed(m, n, k) and _is_contiguous_along(a, -2) and bias is None:
        return matmul(b.transposed, a.transposed).transposed
    if not (_is_contiguous_along(b, -1) or _is_contiguous_along(b, -2)):
        b = b.contiguous()
    return _multiply(a, b, bias)


def _multiply(a: Value, b: Value, bias: Value | None) -> Value:
    """`matmul` with the general kernel. `b` is contiguous along its rows or its columns."""
    m, k = a.shape[-2:]
    n = b.shape[-1]
    is_stack = a.ndim == 3
    has_contiguous_rows = _is_contiguous_along(b, -1)
    numbers = MultiplyNumbers(
        n_products=a.shape[0] if is_stack else 1,
        m=m,
        n=n,
        k=k,
        out_next=m * n,
        out_row=n,
        a_next=a.strides[0] if is_stack else 0,
        a_row=a.strides[-2],
        a_column=a.strides[-1],
        b_next=b.strides[0] if is_stack else 0,
        b_row=b.strides[-2] if has_contiguous_rows else 1,
        b_column=1 if has_contiguous_rows else b.strides[-1],
        start_row=FROM_ZERO if bias is None else 0,
    )
    start = a.graph.constant(0) if bias is None else bias.expand((n,)).contiguous()
    inputs = [a.operand(a.strides[0]), b.operand(numbers.b_next), start.operand()]
    cost = numbers.n_products * (m + 4) * max(n, VECTOR_FLOATS) * (k + 4) * MULTIPLY_ADD
    axis = MultiplyNumbers._fields.index("n_products" if is_stack else "m")
    return a.graph.compute("multiply", (*a.shape[:-1], n), inputs, list(numbers), cost=cost, axis=axis)


def _dots(a: Value, b: Value, bias: Value | None) -> Value:
    """`a @ b.T + bias`, where both have contiguous rows."""
    m, k = a.shape
    n = b.shape[0]
    bias = a.graph.constant(0) if bias is None else bias.expand((n,))
    bias_step = 0
    if not bias.is_uniform:
        bias = bias.contiguous()
        bias_step = 1
    inputs = [a.operand(a.strides[0]), b.operand(), bias.operand()]
    numbers = DotsNumbers(m, n, k, out_row=n, a_row=a.strides[0], b_row=b.strides[0], bias_step=bias_step)
    cost = m * n * (k + 40) * 2 * MULTIPLY_ADD
    return a.graph.compute("dots", (m, n), inputs, list(numbers), cost=cost, axis=DotsNumbers._fields.index("m"))


def axes_of(value: Value, axes: Axes) -> list[int]:
    """The axes of `value` that `axes` stands for, sorted and not negative."""
    if not value.ndim:
        return []
    listed = [axes] if isinstance(axes, int) else list(axes or range(value.ndim))
    return sorted({axis % value.ndim for axis in listed})


def reduce(kind: str, value: Value, axes: Axes = None, keep: bool = False) -> Value:
    """The "sum", "prod", "max" or "argmax" along these axes. With `keep`, they stay with a length of 1."""
    reduced = axes_of(value, axes)
    kept = [axis for axis in range(value.ndim) if axis not in reduced]
    size = math.prod(value.shape[axis] for axis in reduced)
    shape = tuple(1 if axis in reduced else n for axis, n in enumerate(value.shape))
    if not size:
        result = value.graph.constant(1 if kind == "prod" else 0).expand(shape)
    elif size == 1:
        result = value.graph.constant(0).expand(shape) if kind == "argmax" else value
    else:
        order = _reading_order(value, kept, reduced, keeps_order=kind == "argmax")
        n_outer = next(place for place, axis in enumerate(order) if axis in reduced)
        outer = math.prod(shape[axis] for axis in order[:n_outer])
        inner = math.prod(shape[axis] for axis in order[n_outer:])
        order += [axis for axis in range(value.ndim) if axis not in order]
        block = value.permute(order).contiguous().reshape(outer, size, inner)
        result = _reduce_middle(kind, block).reshape(*(shape[axis] for axis in order)).unpermute(order)
    return result if keep else result.permute(kept)


def _reading_order(value: Value, kept: list[int], reduced: list[int], keeps_order: bool) -> list[int]:
    """The axes whose length isn't 1, ordered so that the reduced ones are neighbours.

    That is their order in memory if possible, which saves a copy. With `keeps_order`, no reduced axis passes another.
    """
    reduced_last = [axis for axis in kept + reduced if value.shape[axis] != 1]
    in_memory = [axis for axis in value.memory_order() or reduced_last if value.shape[axis] != 1]
    places = [place for place, axis in enumerate(in_memory) if axis in reduced]
    are_neighbours = places[-1] - places[0] < len(places)
    reduced_in_memory = [in_memory[place] for place in places]
    if not are_neighbours or (keeps_order and reduced_in_memory != sorted(reduced_in_memory)):
        return reduced_last
    return in_memory


def _reduce_middle(kind: str, block: Value) -> Value:
    """Reduce the middle axis of a contiguous `[outer, size, inner]`."""
    graph = block.graph
    outer, size, inner = block.shape
    if kind in ("sum", "max") and size <= 3 and outer * inner >= 32:  # whole vectors at a time
        formula = "add" if kind == "sum" else "maximum"
        parts = (block.select(1, index) for index in range(size))
        return functools.reduce(lambda a, b: a.apply(formula, b), parts).contiguous()
    if kind == "sum" and inner == 1 and size >= VECTOR_FLOATS:
        return _dots(block.select(2, 0), graph.constant(1).expand((1, size)).contiguous(), bias=None)
    if kind == "sum" and inner >= 4:
        return matmul(graph.constant(1).expand((outer, 1, size)), block)
    numbers = [REDUCTIONS.index(kind), outer, size, inner]
    inputs = [block.operand(size * inner)]
    return graph.compute("reduce", (outer, inner), inputs, numbers, cost=1.5 * block.size, axis=1)


def total(value: Value, axes: Axes = None, keep: bool = False) -> Value:
    """The sum along these axes. With `keep`, they stay with a length of 1."""
    return reduce("sum", value, axes, keep)


def mean(value: Value, axes: Axes = None, keep: bool = False) -> Value:
    """The mean along these axes. With `keep`, they stay with a length of 1."""
    return total(value, axes, keep) / math.prod(value.shape[axis] for axis in axes_of(value, axes))


def sum_to(value: Value, shape: Shape) -> Value:
    """The sum over the axes along which `shape` would be broadcast."""
    full_shape = (1,) * (value.ndim - len(shape)) + shape
    axes = [axis for axis, n in enumerate(full_shape) if n == 1]
    return (total(value, axes) if axes else value).reshape(*shape)


def squared_norm(value: Value) -> Value:
    """The sum of the squares of all elements."""
    flat = value.permute(value.memory_order() or range(value.ndim)).contiguous()
    return value.graph.compute("squares", (), [flat.operand()], [value.size], cost=0.05 * value.size)


def scan(kind: str, value: Value, axis: int) -> Value:
    """The "cumsum", "cumprod" or "argsort" along an axis."""
    rows = value.movedim(axis, -1).contiguous()
    size = rows.shape[-1]
    numbers = [SCANS.index(kind), rows.size // max(size, 1), size]
    cost = rows.size * (size / 2 if kind == "argsort" else 2)
    result = value.graph.compute("scan", rows.shape, [rows.operand(size)], numbers, cost=cost, axis=1)
    return result.movedim(-1, axis)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    """The values one after another along an axis, like `torch.cat`."""
    if len(values) == 1:
        return values[0]
    shape = list(values[0].shape)
    shape[axis] = sum(value.shape[axis] for value in values)
    result = values[0].graph.blank(shape)
    start = 0
    for value in values:
        result.graph.write(result.narrow(axis, start, value.shape[axis]), value)
        start += value.shape[axis]
    return result


def padded(value: Value, before: Sequence[int], after: Sequence[int], filling: float) -> Value:
    """`value` with that many elements added before and after along each axis. A negative number takes some away."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        value = value.narrow(axis, max(-first, 0), value.shape[axis] + min(first, 0) + min(last, 0))
    if max(*before, *after) <= 0:
        return value
    shape = [max(first, 0) + n + max(last, 0) for first, n, last in zip(before, value.shape, after, strict=True)]
    result = value.graph.filled(shape, filling)
    inside = result
    for axis, first in enumerate(before):
        inside = inside.narrow(axis, max(first, 0), value.shape[axis])
    value.graph.write(inside, value)
    return result


class Places:
    """Where some elements lie in a contiguous array of `shape`.

    `indices` has a value for each of the leading axes, and these are broadcast together. None stands for counting
    along the same axis of that common shape. The remaining axes are taken whole, as a run of floats. An index that is
    out of range ends the program's call, and so does a negative one without `may_be_negative`.

    Attributes:
        shape: The shape of what `take` returns, and `put` takes.
    """

    def __init__(self, shape: Shape, indices: Sequence[Value | None], may_be_negative: bool = False) -> None:
        given = [index for index in indices if index is not None]
        index_shape = broadcast_shape([index.shape for index in given])
        strides = contiguous_strides(shape)
        self.shape = (*index_shape, *shape[len(indices) :])
        self._array_shape = shape
        # Where the first axis is only counted along, each of its indices is a group, and groups can be shared out.
        self._groups = shape[0] if indices[0] is None and index_shape[0] == shape[0] else 1
        self._group_floats = math.prod(shape) // max(self._groups, 1)
        self._runs_per_group = math.prod(index_shape) // max(self._groups, 1)
        self._run_floats = strides[len(indices) - 1]
        if self._group_floats > LARGEST_EXACT:
            raise UntraceableError(f"it indexes more than {LARGEST_EXACT:,} elements")
        offsets = given[0].graph.constant(self._counted_offsets(indices, index_shape, strides))
        for axis, index in enumerate(indices):
            if index is not None:
                lowest = -shape[axis] if may_be_negative else 0
                offsets = index.apply("position", shape[axis], lowest) * strides[axis] + offsets
        self._offsets = offsets.expand(index_shape).contiguous()

    def _counted_offsets(self, indices: Sequence[Value | None], index_shape: Shape, strides: Shape) -> Array:
        """What the axes without an index add to each run's offset within its group."""
        rank = len(index_shape)
        offsets: Array = np.zeros([1] * rank)
        for axis, index in enumerate(indices):
            numbers_groups = axis == 0 and self._groups != 1
            if index is None and not numbers_groups:
                counts = np.arange(index_shape[axis]).reshape(-1, *[1] * (rank - axis - 1))
                offsets = offsets + strides[axis] * counts
        return offsets

    def _op(self, mode: int, array: Value, runs: Value) -> Op:
        """The operation that moves floats between these places of `array` and the contiguous list `runs`."""
        operands = [
            array.operand(self._group_floats),
            runs.operand(self._runs_per_group * self._run_floats),
            self._offsets.operand(self._runs_per_group),
        ]
        numbers = [mode, self._groups, self._runs_per_group, self._run_floats, self._group_floats]
        written = (1,) if mode == TAKE else (0,)
        cost = self._offsets.size * (3 + 0.1 * self._run_floats)
        return Op("index", operands, numbers, written=written, cost=cost, axis=1)

    def take(self, array: Value) -> Value:
        """The elements of `array` at these places."""
        runs = array.graph.blank(self.shape)
        if runs.size:
            array.graph.emit(self._op(TAKE, array.contiguous(), runs))
        return runs

    def put(self, array: Value | float, values: Value | float, adds: bool = False) -> Value:
        """A copy of `array` with `values` at these places, or added to them."""
        graph = self._offsets.graph
        runs = graph.lift(values).expand(self.shape).contiguous()
        result = graph.filled(self._array_shape, array)
        if runs.size:
            graph.emit(self._op(PUT_ADDING if adds else PUT, result, runs))
        return result


def along(shape: Shape, axis: int, index: Value) -> Places:
    """The places that `torch.gather` and `scatter` mean."""
    return Places(shape, [index if i == axis % len(shape) else None for i in range(len(shape))])
