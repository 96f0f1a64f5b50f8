"""One program for a whole range of minibatch sizes, for rollouts whose length varies.

A step is traced at the two ends of the range and in its middle. Where the three graphs differ only in numbers that lie
on a line, and in constants such as n or 1/n, the program for any size in between follows without a further trace.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollick.engines.fused.assembly import plain_program
from rollick.engines.fused.graph import Graph
from rollick.engines.fused.ops import FLOAT_BYTES, Buffer, Op, Operand
from rollick.engines.fused.schedule import needed
from rollick.kernels.instructions import FIRST_NUMBER, FIRST_OPERAND, WORDS
from rollick.kernels.program import LinkedProgram
from rollick.spaces.tree import Array

_SMALLEST = 8  # below this, sizes differ in the kernels that suit them


class RigidError(Exception):
    """A step depends on its size in some other way, so each size needs a trace of its own."""


def sizes_around(size: int) -> tuple[int, int, int] | None:
    """The first, the middle and the last of the range that this size lies in. A small size lies in none."""
    if size < _SMALLEST:
        return None
    first = 2 ** (size.bit_length() - 1)
    return first, 3 * first // 2, 2 * first - 1


def _words(op: Op) -> list[int]:
    """What may stretch in an instruction: its operands' offsets in bytes, and its numbers."""
    words = [0] * WORDS
    for index, operand in enumerate(op.operands):
        words[FIRST_OPERAND + 2 * index] = FLOAT_BYTES * operand.offset
    words[FIRST_NUMBER : FIRST_NUMBER + len(op.numbers)] = op.numbers
    return words


def _code(ops: Sequence[Op]) -> Array:
    """The `_words` of each operation, as `[operations, WORDS]`."""
    return np.array([_words(op) for op in ops], np.int64).reshape(-1, WORDS)


def _outline(ops: Sequence[Op]) -> list[object]:
    """All of the operations but their numbers and constants. Buffers are numbered as they come."""
    numbers: dict[Buffer, int] = {}

    def number_of(buffer: Buffer) -> int | None:
        return None if buffer.is_constant else numbers.setdefault(buffer, len(numbers))

    return [(op.name, [number_of(operand.buffer) for operand in op.operands]) for op in ops]


def _constant_floats(operand: Operand) -> Array:
    assert operand.buffer.array is not None
    return operand.buffer.array[operand.offset : operand.offset + operand.span]


class _SizeConstant(NamedTuple):
    """A constant that depends on the size, by its values at the two ends of the range.

    It is linear in the size, or with `is_inverted` its reciprocal is.
    """

    first: float
    last: float
    is_inverted: bool

    def at(self, share: float) -> float:
        """The constant's value at this share of the way from the first size to the last."""
        if self.is_inverted:
            return 1 / (1 / self.first + share * (1 / self.last - 1 / self.first))
        return self.first + share * (self.last - self.first)


class Stretchy:
    """A linked program of one lane that `fit` adapts to any size in a range. It has the memory for the largest.

    Args:
        graphs: The step's graph at each of `sizes`.
        sizes: The first, the middle and the last of the range.

    Attributes:
        linked: The program, for the size that `fit` was last given.

    Raises:
        RigidError: The graphs don't lie on a line.
    """

    def __init__(self, graphs: Sequence[Graph], sizes: tuple[int, int, int]) -> None:
        self._first_size, self._middle_size, self._last_size = sizes
        first, middle, last = (needed(graph.fork().ops) for graph in graphs)
        if not _outline(first) == _outline(middle) == _outline(last):
            raise RigidError
        self._slopes = self._find_slopes(_code(first), _code(middle), _code(last))
        self._constants: list[_SizeConstant] = []
        self._constant_memory = np.zeros(sum(len(op.operands) for op in last) + 1, np.float32)
        for first_op, middle_op, last_op in zip(first, middle, last, strict=True):
            triples = zip(first_op.operands, middle_op.operands, last_op.operands, strict=True)
            last_op.operands = [self._stretched(graphs[-1], *triple) for triple in triples]
        self.linked = LinkedProgram(plain_program(last))
        self._last_code = self.linked.code.copy()
        self._size = 0

    def _find_slopes(self, first: Array, middle: Array, last: Array) -> Array:
        """How much each word of the code grows with each further row, from the code at the three sizes."""
        slopes: Array = (last - first) // (self._last_size - self._first_size)
        if (slopes < 0).any():
            raise RigidError
        for code, size in ((first, self._first_size), (middle, self._middle_size)):
            if not np.array_equal(code, last + (size - self._last_size) * slopes):
                raise RigidError
        return slopes

    def _stretched(self, graph: Graph, first: Operand, middle: Operand, last: Operand) -> Operand:
        """The operand for all sizes, from those for the three."""
        if not last.buffer.is_constant:
            if not first.buffer.size <= middle.buffer.size <= last.buffer.size:
                raise RigidError
            return last
        first_floats, middle_floats, last_floats = map(_constant_floats, (first, middle, last))
        if all(last_floats.tobytes().startswith(floats.tobytes()) for floats in (first_floats, middle_floats)):
            return last
        if last.span != 1 or first.offset or middle.offset or last.offset:
            raise RigidError
        self._constants.append(self._size_constant(first_floats.item(), middle_floats.item(), last_floats.item()))
        return graph.outside(self._constant_memory).narrow(0, len(self._constants) - 1, 1).operand()

    def _size_constant(self, first: float, middle: float, last: float) -> _SizeConstant:
        """The constant that has these values at the three sizes."""
        if first and last:
            for is_inverted in (False, True):
                constant = _SizeConstant(first, last, is_inverted)
                if np.isclose(constant.at(self._share(self._middle_size)), middle, rtol=5e-7, atol=0):
                    return constant
        raise RigidError

    def _share(self, size: int) -> float:
        return (size - self._first_size) / (self._last_size - self._first_size)

    def fit(self, size: int) -> None:
        """Make `linked` the program for minibatches of this size."""
        if size != self._size:
            self._size = size
            self.linked.code[:] = self._last_code + (size - self._last_size) * self._slopes
            share = self._share(size)
            self._constant_memory[: len(self._constants)] = [constant.at(share) for constant in self._constants]
