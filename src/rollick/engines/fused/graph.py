"""The graph of a program while it is being built, and the strided values that add operations to it.

Every value is float32: whole numbers are exact up to 2^24, and true is 1. A buffer that the program makes is never
changed once it is complete, so values may share it freely. Only memory from outside, such as a weight, is updated.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from rollick.engines.fused.ops import FLOAT_BYTES, Buffer, ElementwiseNumbers, Op, Operand
from rollick.engines.fused.strides import (
    VECTOR_LENGTH,
    CopyLoop,
    Shape,
    broadcast_shape,
    contiguous_strides,
    loop_order,
    merged_axes,
    reshaped_strides,
)
from rollick.kernels.arranging import COPY_AXES
from rollick.kernels.elementwise import FORMULA_NUMBERS, SPECIAL_FUNCTIONS
from rollick.spaces.tree import Array

LARGEST_EXACT = 2**24
"""Float32 holds every whole number up to this."""

_ELEMENTWISE_INPUTS = 3

# Rough nanoseconds for an element, which only the sharing out among threads goes by.
_SLOW_FORMULA_COSTS = dict.fromkeys(("exp", "tanh", "sigmoid", "log", "log1p", "expm1", "elu"), 0.4)
_SLOW_FORMULA_COSTS |= {"erf": 1, "box_muller": 1}
_FORMULA_COST = 0.08
_SPECIAL_COST = 15.0
_VECTOR_COPY_COST = 0.15
_SCALAR_COPY_COST = 0.6


class UntraceableError(Exception):
    """A function can't be compiled. The message is a clause that says why."""


@dataclass(eq=False, slots=True)
class Value:
    """An array within a buffer. Methods that torch has too mean the same, and arithmetic adds operations to the graph.

    Attributes:
        offset: Where its first element lies in the buffer. Like the strides, this counts floats.
        dtype: The type of the tensor that it stands for, where it is an argument of a rule.
    """

    graph: "Graph"
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype | None = None

    @property
    def size(self) -> int:
        """How many elements the value has."""
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        """How many axes the value has."""
        return len(self.shape)

    @property
    def is_uniform(self) -> bool:
        """Whether all elements are one and the same float in memory."""
        return all(n == 1 or not stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def number(self) -> float | None:
        """The constant that all elements equal, or None if there is none."""
        if self.buffer.array is None or not (self.buffer.is_constant and self.is_uniform and self.size):
            return None
        return float(self.buffer.array[self.offset])

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Whether the value has these strides, along all axes but those of length 1."""
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order, without gaps."""
        return self.has_strides(contiguous_strides(self.shape))

    def operand(self, step: int = 0) -> Operand:
        """The floats from the value's first element to its last, for an `Op`. `step` is as in `Operand`."""
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Operand(self.buffer, self.offset, span if self.size else 0, step)

    def strided(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> "Value":
        """A view of the same buffer with another shape and strides, which starts `shift` floats further on."""
        return Value(self.graph, self.buffer, self.offset + shift, tuple(shape), tuple(strides))

    def permute(self, axes: Sequence[int]) -> "Value":
        """A view with these axes, in this order. Axes of length 1 may be left out."""
        return self.strided([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def unpermute(self, axes: Sequence[int]) -> "Value":
        """The inverse of `permute`."""
        return self.permute(sorted(range(len(axes)), key=axes.__getitem__))

    def movedim(self, source: int, target: int) -> "Value":
        """A view in which the axis `source` has moved to the place `target`."""
        axes = list(range(self.ndim))
        axes.insert(target % self.ndim, axes.pop(source))
        return self.permute(axes)

    @property
    def transposed(self) -> "Value":
        """A view with the last two axes swapped."""
        return self.movedim(-1, -2)

    def expand(self, shape: Sequence[int]) -> "Value":
        """A view that is broadcast to `shape`."""
        added = len(shape) - self.ndim
        kept = [stride if n != 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * added + kept)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Value":
        """A view of `length` indices along an axis, from `start` and `step` apart."""
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> "Value":
        """A view of one index along an axis, without that axis."""
        kept = [i for i in range(self.ndim) if i != axis % self.ndim]
        return self.narrow(axis, index % self.shape[axis], 1).permute(kept)

    def unsqueeze(self, axis: int) -> "Value":
        """A view with a further axis of length 1."""
        axis %= self.ndim + 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        strides = (*self.strides[:axis], 0, *self.strides[axis:])
        return self.strided(shape, strides)

    def reshape(self, *shape: int) -> "Value":
        """The elements in another shape: a view if the strides allow one, and else a copy. One length may be -1."""
        if -1 in shape:
            shape = tuple(self.size // max(1, -math.prod(shape)) if n == -1 else n for n in shape)
        strides = reshaped_strides(self.shape, self.strides, shape)
        if strides is None:
            return self.contiguous().strided(shape, contiguous_strides(shape))
        return self.strided(shape, strides)

    def contiguous(self) -> "Value":
        """This value or a copy, in row-major order without gaps."""
        return self.laid_out(contiguous_strides(self.shape))

    def laid_out(self, strides: Shape) -> "Value":
        """This value or a copy, with these strides, which must leave no gaps."""
        if self.has_strides(strides):
            return self.strided(self.shape, strides)
        return self.graph.copy(self, strides)

    def memory_order(self) -> list[int] | None:
        """The order of axes in which the value is contiguous, or None if there is none."""
        if self.is_contiguous:
            return list(range(self.ndim))
        axes = sorted(range(self.ndim), key=lambda axis: -self.strides[axis])
        return axes if self.permute(axes).is_contiguous else None

    def apply(self, name: str, *others: "Value | float") -> "Value":
        """The element-wise function `name` of this value and others, as in `Graph.apply`."""
        return self.graph.apply(name, self, *others)

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.graph.apply("div", other, self)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def __lt__(self, other: "Value | float") -> "Value":
        return self.apply("lt", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self.apply("le", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.graph.apply("lt", other, self)

    def __ge__(self, other: "Value | float") -> "Value":
        return self.graph.apply("le", other, self)

    def choose(self, yes: "Value | float", no: "Value | float") -> "Value":
        """`yes` where this value is true, and else `no`, like `torch.where`."""
        return self.apply("where", yes, no)

    __radd__ = __add__
    __rmul__ = __mul__


class Graph:
    """Operations in the order in which they would run alone. Work that repeats earlier work adds none.

    Attributes:
        ops: The operations so far.
        by_row: Whether it is traced for one row, to be run for each row of a batch.
        convolution_work: The multiply-adds of its convolutions, without their gradients.
    """

    def __init__(self, by_row: bool = False) -> None:
        self.by_row = by_row
        self.convolution_work = 0
        self.ops: list[Op] = []
        self._constants: dict[bytes, Buffer] = {}
        self._results: dict[Hashable, Buffer] = {}
        self._copies: dict[Hashable, Value] = {}
        self._groups: dict[Hashable, list[Value]] = {}
        self._ports: dict[Hashable, Value] = {}
        self._outside: dict[tuple[int, int], Value] = {}

    def fork(self) -> "Graph":
        """A graph that starts with the same operations, and can be added to without changing this one."""
        twin = copy.copy(self)
        twin.ops = [replace(op, numbers=op.numbers.copy()) for op in self.ops]
        return twin

    def _whole(self, buffer: Buffer, shape: Sequence[int]) -> Value:
        return Value(self, buffer, 0, tuple(shape), contiguous_strides(shape))

    def blank(self, shape: Sequence[int]) -> Value:
        """A new buffer, which the caller fills."""
        return self._whole(Buffer(math.prod(shape)), shape)

    def constant(self, values: ArrayLike) -> Value:
        """A value that holds these numbers as float32, and never changes."""
        array = np.array(values, np.float32)
        bits = array.view(np.int32)
        if array.size > 1 and (bits == bits.flat[0]).all():
            return self.constant(array.flat[0]).expand(array.shape)
        key = array.tobytes()
        if key not in self._constants:
            self._constants[key] = Buffer(array.size, array.ravel(), is_constant=True)
        return self._whole(self._constants[key], array.shape)

    def lift(self, value: "Value | float") -> Value:
        """A value as it is, or a number as a constant."""
        return value if isinstance(value, Value) else self.constant(value)

    def outside(self, array: Array) -> Value:
        """A contiguous array of any type, which the program reads and writes in place, as a vector of floats."""
        key = array.ctypes.data, array.nbytes
        if key not in self._outside:
            size = math.ceil(array.nbytes / FLOAT_BYTES)
            self._outside[key] = self._whole(Buffer(size, array), (size,))
        return self._outside[key]

    def port(self, name: Hashable, size: int, per_row: bool = False) -> Value:
        """A vector of floats that the program's caller reaches by name. The first call for a name makes it."""
        if name not in self._ports:
            self._ports[name] = self._whole(Buffer(size, port=name, per_row=per_row), (size,))
        return self._ports[name]

    def emit(self, op: Op) -> None:
        """Add an operation whose outputs exist already."""
        for buffer in op.written_buffers:
            buffer.version += 1
        self.ops.append(op)

    def compute(
        self,
        name: str,
        shape: Sequence[int],
        inputs: list[Operand],
        numbers: list[int],
        *,
        cost: float,
        axis: int | None = None,
        first: int | None = None,
    ) -> Value:
        """Add an operation without effects, unless the graph has it already, and return its contiguous result.

        The kernel's operands are the result, of this `shape`, and then the `inputs`. The rest is as in `Op`.
        """
        size = math.prod(shape)
        key = name, size, *numbers, *((operand.buffer, operand.buffer.version, operand.offset) for operand in inputs)
        if key not in self._results:
            self._results[key] = Buffer(size)
            if size:
                step = 0 if axis is None else size // numbers[axis]
                out = Operand(self._results[key], offset=0, span=size, step=step)
                self.emit(Op(name, [out, *inputs], numbers, cost=cost, axis=axis, first=first))
        return self._whole(self._results[key], shape)

    def once(self, name: str, inputs: Sequence[Value], add: Callable[[], list[Value]]) -> list[Value]:
        """The results of the work that `add` adds, unless the graph has work of that name on these inputs already."""
        key = name, *((x.buffer, x.buffer.version, x.offset, x.shape, x.strides) for x in inputs)
        if key not in self._groups:
            self._groups[key] = add()
        return self._groups[key]

    def apply(self, name: str, *arguments: Value | float) -> Value:
        """One of the kernels' FORMULAS or SPECIAL_FUNCTIONS of each element, with broadcasting."""
        values = [self.lift(argument) for argument in arguments]
        shape = broadcast_shape([value.shape for value in values])
        values = [value.expand(shape) for value in values]
        unchanged = _unchanged_input(name, values)
        if unchanged is not None:
            return unchanged
        # What is the same all along an axis is worked out once.
        varying_shape = list(shape)
        for axis, length in enumerate(shape):
            if length and not any(value.strides[axis] for value in values):
                varying_shape[axis] = 1
        values = [value.strided(varying_shape, value.strides) for value in values]
        # The kernel goes through the elements in the order in which the first input without gaps has them.
        orders = (value.memory_order() for value in values)
        order = next(filter(None, orders), list(range(len(shape))))
        result = self._elementwise(name, [value.permute(order) for value in values])
        return result.unpermute(order).expand(shape)

    def _elementwise(self, name: str, values: list[Value]) -> Value:
        """The contiguous result of a function of values that all have one shape."""
        inputs = [value.operand() if value.is_uniform else value.contiguous().operand(step=1) for value in values]
        inputs += [self.constant(0).operand()] * (_ELEMENTWISE_INPUTS - len(inputs))
        if name in FORMULA_NUMBERS:
            kernel = "formula"
            function = FORMULA_NUMBERS[name]
            element_cost = _SLOW_FORMULA_COSTS.get(name, _FORMULA_COST)
        else:
            kernel = "special"
            function = SPECIAL_FUNCTIONS.index(name)
            element_cost = _SPECIAL_COST
        size = values[0].size
        a, b, c = inputs
        numbers = ElementwiseNumbers(function, size, size_per_row=0, a_step=a.step, b_step=b.step, c_step=c.step)
        axis = ElementwiseNumbers._fields.index("size")
        return self.compute(kernel, values[0].shape, inputs, list(numbers), cost=element_cost * size, axis=axis)

    def copy(self, value: Value, strides: Shape) -> Value:
        """A copy of `value` in a buffer of its own, with these strides."""
        key = value.buffer, value.buffer.version, value.offset, value.shape, value.strides, strides
        if key not in self._copies:
            self._copies[key] = self.blank((value.size,)).strided(value.shape, strides)
            self.write(self._copies[key], value)
        return self._copies[key]

    def filled(self, shape: Sequence[int], value: Value | float) -> Value:
        """A new contiguous buffer that starts with `value`, and that the caller goes on to change."""
        result = self.blank(shape)
        self.write(result, value)
        return result

    def write(self, target: Value, source: Value | float, adds: bool = False) -> None:
        """Copy into `target`, or add to it. Its elements may overlap only for adding."""
        if not target.size:
            return
        source = self.lift(source).expand(target.shape)
        if source.buffer is target.buffer:
            source = self.filled(source.shape, source)
        order = sorted(range(target.ndim), key=lambda axis: -target.strides[axis])
        target = target.permute(order)
        source = source.permute(order)
        loops = [CopyLoop(*axis) for axis in merged_axes(target.shape, target.strides, source.strides)]
        if len(loops) <= COPY_AXES:
            self.emit(_copy_op(target, source, loops, adds))
            return
        # The kernel has too few loops, so each index of the shortest inner axis gets a copy of its own.
        inner_axes = [axis for axis in range(1, target.ndim) if target.shape[axis] > 1]
        shortest = min(inner_axes, key=lambda axis: target.shape[axis])
        for index in range(target.shape[shortest]):
            self.write(target.select(shortest, index), source.select(shortest, index), adds)


def _unchanged_input(name: str, values: list[Value]) -> Value | None:
    """The input that an element-wise function would only repeat, as in `x * 1` or `0 + x`, if there is one."""
    if name not in ("add", "sub", "mul", "div"):
        return None
    left, right = values
    neutral = 0 if name in ("add", "sub") else 1
    if right.number == neutral:
        return left
    if left.number == neutral and name in ("add", "mul"):
        return right
    return None


def _copy_op(target: Value, source: Value, loops: list[CopyLoop], adds: bool) -> Op:
    """The operation that copies or adds with these loops, which come by falling target stride."""
    outermost = COPY_AXES - max(len(loops), 1)
    loops = [CopyLoop(length=1, target_stride=0, source_stride=0)] * (COPY_AXES - len(loops)) + loops
    order = loop_order(loops)
    lengths, target_strides, source_strides = zip(*(loops[index] for index in order), strict=True)
    numbers = [*lengths, *target_strides, *source_strides, int(adds)]
    is_vector = target_strides[-1] == 1 and lengths[-1] >= VECTOR_LENGTH
    cost = target.size * (_VECTOR_COPY_COST if is_vector else _SCALAR_COPY_COST)

    # It is split along the outermost loop, unless parts would then add to the same floats, in another order.
    split = loops[outermost]
    out = target.operand(split.target_stride)
    inner_span = out.span - (split.length - 1) * split.target_stride
    parts_overlap = adds and target.memory_order() is None and split.target_stride < inner_span
    axis = None if parts_overlap else order.index(outermost)
    return Op("copy", [out, source.operand(split.source_stride)], numbers, cost=cost, axis=axis)
