"""The operations of a program while it is being built, and the strided values that they work on.

Every value is float32: whole numbers are exact up to 2^24, and true is 1. A buffer that the program makes is never
changed once it is complete, so values may share it freely. Only memory from outside, such as a weight, is updated.
"""

import copy
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rollick.kernels.arranging import COPY_AXES
from rollick.kernels.elementwise import FORMULA_NUMBERS, SPECIAL_FUNCTIONS
from rollick.spaces.tree import Array

LARGEST_EXACT = 2**24
Shape = tuple[int, ...]

# Rough nanoseconds for an element, which only the sharing out among threads goes by.
_FORMULA_COSTS = dict.fromkeys(("exp", "tanh", "sigmoid", "log", "log1p", "expm1", "elu"), 0.4) | {
    "erf": 1,
    "box_muller": 1,
}


class UntraceableError(Exception):
    """A function can't be compiled. The message is a clause that says why."""


@dataclass(eq=False, slots=True)
class Buffer:
    """
    Attributes:
        size: Its floats.
        array: The memory, for one from outside the program or a constant.
        port: The name under which the program's caller reaches it.
        per_row: Whether a program that acts row by row has a copy for each row.
        version: How often it has been updated so far.
    """

    size: int
    array: Array | None = None
    is_constant: bool = False
    port: Hashable = None
    per_row: bool = False
    version: int = 0

    @property
    def is_outside(self) -> bool:
        return self.array is not None and not self.is_constant


class Operand(NamedTuple):
    """A span of floats. `step` is how far it moves for each unit of the axis that its operation can be split on."""

    buffer: Buffer
    offset: int
    span: int
    step: int = 0


@dataclass(eq=False, slots=True)
class Op:
    """
    Attributes:
        name: One of `kernels.instructions.OPERATIONS`.
        written: The indices of the operands that it writes.
        cost: Rough nanoseconds.
        axis: If it can be split into parts with the same bits, the index of the number that is then shared out.
        first: The index of a number that tells a part where on that axis it begins.
    """

    name: str
    operands: list[Operand]
    numbers: list[int]
    written: tuple[int, ...] = (0,)
    cost: float = 0.0
    axis: int | None = None
    first: int | None = None

    @property
    def has_effect(self) -> bool:
        return self.name in ("stop", "write", "prioritise") or any(
            self.operands[i].buffer.is_outside for i in self.written
        )


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, size = [], 1
    for length in reversed(shape):
        strides.append(size)
        size *= length
    return tuple(reversed(strides))


@dataclass(eq=False, slots=True)
class Value:
    """An array within a buffer. Methods that torch has too mean the same, and arithmetic adds operations to the graph.

    Attributes:
        dtype: The type of the tensor that it stands for, where it is an argument of a rule.
    """

    graph: "Graph"
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_uniform(self) -> bool:
        """Whether all its elements are one and the same float."""
        return all(n == 1 or not stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def number(self) -> float | None:
        """The constant that all its elements are, if there is one."""
        if self.buffer.array is None or not (self.buffer.is_constant and self.is_uniform and self.size):
            return None
        return float(self.buffer.array[self.offset])

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(contiguous_strides(self.shape))

    def operand(self, step: int = 0) -> Operand:
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Operand(self.buffer, self.offset, span if self.size else 0, step)

    def strided(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> "Value":
        return Value(self.graph, self.buffer, self.offset + shift, tuple(shape), tuple(strides))

    def permute(self, axes: Sequence[int]) -> "Value":
        return self.strided([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def unpermute(self, axes: Sequence[int]) -> "Value":
        """The inverse of `permute`."""
        return self.permute(sorted(range(len(axes)), key=axes.__getitem__))

    def movedim(self, source: int, target: int) -> "Value":
        axes = list(range(self.ndim))
        axes.insert(target % self.ndim, axes.pop(source))
        return self.permute(axes)

    @property
    def transposed(self) -> "Value":
        """With its last two axes swapped."""
        return self.movedim(-1, -2)

    def expand(self, shape: Sequence[int]) -> "Value":
        added = len(shape) - self.ndim
        kept = [stride if n != 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * added + kept)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Value":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.strided(shape, strides, start * self.strides[axis])

    def select(self, axis: int, index: int) -> "Value":
        kept = [i for i in range(self.ndim) if i != axis % self.ndim]
        return self.narrow(axis, index % self.shape[axis], 1).permute(kept)

    def unsqueeze(self, axis: int) -> "Value":
        axis %= self.ndim + 1
        return self.strided(
            (*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:])
        )

    def reshape(self, *shape: int) -> "Value":
        """A view if the strides allow one, and else a copy. One length may be -1."""
        if -1 in shape:
            shape = tuple(self.size // max(1, -math.prod(shape)) if n == -1 else n for n in shape)
        runs = merged_axes(self.shape, self.strides)
        strides, (left, stride) = [], runs.pop() if runs else (1, 0)
        for length in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if not length or left % length:
                return self.contiguous().strided(shape, contiguous_strides(shape))
            strides.append(stride)
            left //= length
            stride *= length
        return self.strided(shape, reversed(strides))

    def contiguous(self) -> "Value":
        return self.laid_out(contiguous_strides(self.shape))

    def laid_out(self, strides: Shape) -> "Value":
        """This value or a copy, with these strides. They leave no gaps."""
        if self.has_strides(strides):
            return self.strided(self.shape, strides)
        return self.graph.copy(self, strides)

    def memory_order(self) -> list[int] | None:
        """The order of axes in which it is contiguous, if there is one."""
        if self.is_contiguous:
            return list(range(self.ndim))
        axes = sorted(range(self.ndim), key=lambda axis: -self.strides[axis])
        return axes if self.permute(axes).is_contiguous else None

    def apply(self, name: str, *others: "Value | float") -> "Value":
        """An element-wise function of this value and others."""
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
        """`yes` where this is true, and else `no`."""
        return self.apply("where", yes, no)

    __radd__ = __add__
    __rmul__ = __mul__


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Any]:
    """(length, *strides) of each axis longer than 1, with neighbours joined where all strides allow."""
    axes: list[tuple[int, ...]] = []
    for length, *own in zip(shape, *strides, strict=True):
        if length == 1:
            continue
        if axes and all(outer == length * inner for outer, inner in zip(axes[-1][1:], own, strict=True)):
            length *= axes.pop()[0]
        axes.append((length, *own))
    return axes


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(0 if 0 in lengths else max(lengths) for lengths in columns)[::-1]


class Graph:
    """Operations in the order in which they would run alone. Work that repeats earlier work adds none.

    Attributes:
        by_row: Whether it is traced for one row, to be run for each row of a batch.
        convolution_work: The multiply-adds of its convolutions, without their gradients.
    """

    def __init__(self, by_row: bool = False) -> None:
        self.by_row = by_row
        self.convolution_work = 0
        self.ops: list[Op] = []
        self._results: dict[Hashable, Any] = {}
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

    def constant(self, values: Any) -> Value:
        array = np.array(values, np.float32)
        if array.size > 1 and (array.view(np.int32) == array.view(np.int32).flat[0]).all():
            return self.constant(array.flat[0]).expand(array.shape)
        key = "constant", array.tobytes()
        if key not in self._results:
            self._results[key] = Buffer(array.size, array.ravel(), is_constant=True)
        return self._whole(self._results[key], array.shape)

    def lift(self, value: "Value | float") -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def outside(self, array: Array) -> Value:
        """A contiguous array of any type, which the program reads and writes in place, as a vector of floats."""
        key = array.ctypes.data, array.nbytes
        if key not in self._outside:
            size = -(-array.nbytes // 4)
            self._outside[key] = self._whole(Buffer(size, array), (size,))
        return self._outside[key]

    def port(self, name: Hashable, size: int, per_row: bool = False) -> Value:
        """Floats that the program's caller reaches by name."""
        if name not in self._ports:
            self._ports[name] = self._whole(Buffer(size, port=name, per_row=per_row), (size,))
        return self._ports[name]

    def emit(self, op: Op) -> None:
        """Add an operation whose outputs exist already."""
        for index in op.written:
            op.operands[index].buffer.version += 1
        self.ops.append(op)

    def compute(
        self,
        name: str,
        shape: Sequence[int],
        inputs: list[Operand],
        numbers: list[int],
        cost: float,
        axis: int | None = None,
        first: int | None = None,
    ) -> Value:
        """The contiguous result of an operation without effects, whose first operand is its output."""
        size = math.prod(shape)
        key = name, size, *numbers, *((own.buffer, own.buffer.version, own.offset) for own in inputs)
        if key not in self._results:
            out = self._results[key] = Buffer(size)
            if size:
                step = 0 if axis is None else size // numbers[axis]
                self.emit(Op(name, [Operand(out, 0, size, step), *inputs], numbers, (0,), cost, axis, first))
        return self._whole(self._results[key], shape)

    def apply(self, name: str, *arguments: Value | float) -> Value:
        """One of the kernels' element-wise functions, with broadcasting."""
        values = [self.lift(argument) for argument in arguments]
        shape = broadcast_shape([value.shape for value in values])
        values = [value.expand(shape) for value in values]
        if (name in ("mul", "div") and values[1].number == 1) or (name in ("add", "sub") and values[1].number == 0):
            return values[0]
        if (name == "mul" and values[0].number == 1) or (name == "add" and values[0].number == 0):
            return values[1]
        # What is the same all along an axis is worked out once.
        core = tuple(n if n == 0 or any(value.strides[i] for value in values) else 1 for i, n in enumerate(shape))
        values = [value.strided(core, value.strides) for value in values]
        axes = next(filter(None, (value.memory_order() for value in values)), list(range(len(core))))
        steps = [0 if value.is_uniform else 1 for value in values]
        inputs = [
            (value.permute(axes).contiguous() if step else value).operand(step)
            for value, step in zip(values, steps, strict=True)
        ]
        size, unused = math.prod(core), 3 - len(inputs)
        if name in FORMULA_NUMBERS:
            kernel, number, cost = "formula", FORMULA_NUMBERS[name], _FORMULA_COSTS.get(name, 0.08)
        else:
            kernel, number, cost = "special", SPECIAL_FUNCTIONS.index(name), 15.0
        inputs += [self.constant(0).operand()] * unused
        numbers = [number, size, 0, *steps, *[0] * unused]
        result = self.compute(kernel, [core[axis] for axis in axes], inputs, numbers, cost * size, axis=1)
        return result.unpermute(axes).expand(shape)

    def copy(self, value: Value, strides: Shape) -> Value:
        """A copy of `value` in a buffer of its own, with these strides."""
        key = "copy", value.buffer, value.buffer.version, value.offset, value.shape, value.strides, strides
        if key not in self._results:
            self._results[key] = self.blank((value.size,)).strided(value.shape, strides)
            self.write(self._results[key], value)
        return self._results[key]  # type: ignore[no-any-return]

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
        target, source = target.permute(order), source.permute(order)
        axes = merged_axes(target.shape, target.strides, source.strides)
        if len(axes) > COPY_AXES:
            shortest = min(
                range(1, target.ndim), key=lambda axis: target.shape[axis] if target.shape[axis] > 1 else 1e9
            )
            for index in range(target.shape[shortest]):
                self.write(target.select(shortest, index), source.select(shortest, index), adds)
            return
        axes = [(1, 0, 0)] * (COPY_AXES - len(axes)) + axes
        outermost = next((i for i, axis in enumerate(axes) if axis[0] > 1), COPY_AXES - 1)
        places = _loop_order(axes)
        lengths, target_strides, source_strides = zip(*(axes[place] for place in places), strict=True)
        operands = [target.operand(axes[outermost][1]), source.operand(axes[outermost][2])]
        is_vector = target_strides[-1] == 1 and lengths[-1] >= 8
        cost = target.size * (0.15 if is_vector else 0.6)
        numbers = [*lengths, *target_strides, *source_strides, int(adds)]
        overlaps = adds and target.memory_order() is None  # then parts would add in another order
        splits = not overlaps or axes[outermost][1] >= operands[0].span - (axes[outermost][0] - 1) * axes[outermost][1]
        self.emit(Op("copy", operands, numbers, (0,), cost, places.index(outermost) if splits else None))


def _loop_order(axes: list[Any]) -> list[int]:
    """The order in which a copy's loops run through its (length, target stride, source stride), outermost first."""
    places = list(range(len(axes)))
    last = places[-1]
    if axes[last][0] < 8:  # too short for vectors, so the longest axis makes the fewest loops
        places.append(places.pop(max(places, key=lambda place: axes[place][0])))
    elif axes[last][2] > 1:  # a transposition, if the source is contiguous along another axis
        across = [place for place in places if axes[place][2] == 1]
        if across:
            places.insert(-1, places.pop(across[0]))
    return places
