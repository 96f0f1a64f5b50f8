"""One program for a whole range of minibatch sizes, for rollouts whose length varies.

A step is traced at the two ends of the range and in its middle. Where the three graphs differ only in numbers that lie
on a line, and in constants such as n or 1/n, the program for any size in between follows without a further trace.
"""

from collections.abc import Sequence

import numpy as np

from rollick.engines.fused.assembly import plain_program
from rollick.engines.fused.graph import Buffer, Graph, Op, Operand
from rollick.engines.fused.schedule import needed
from rollick.kernels.instructions import FIRST_NUMBER, FIRST_OPERAND, WORDS
from rollick.kernels.program import Linked
from rollick.spaces.tree import Array

_SMALLEST = 8  # below this, sizes differ in the kernels that suit them


class RigidError(Exception):
    """A step depends on its size in some other way, so each size needs a trace of its own."""


def sizes_around(size: int) -> tuple[int, int, int] | None:
    """The first, the middle and the last of the range that this size lies in. A small size lies in none."""
    first = 1 << size.bit_length() - 1
    return (first, 3 * first // 2, 2 * first - 1) if first >= _SMALLEST else None


def _words(op: Op) -> list[int]:
    """What may stretch in an instruction: its operands' offsets in bytes, and its numbers."""
    words = [0] * WORDS
    words[FIRST_OPERAND : FIRST_OPERAND + 2 * len(op.operands) : 2] = [4 * own.offset for own in op.operands]
    words[FIRST_NUMBER : FIRST_NUMBER + len(op.numbers)] = op.numbers
    return words


def _outline(ops: Sequence[Op]) -> list[object]:
    """All of the operations but their numbers and constants. Buffers are numbered as they come."""
    numbers: dict[Buffer, int] = {}
    return [
        (
            op.name,
            [None if own.buffer.is_constant else numbers.setdefault(own.buffer, len(numbers)) for own in op.operands],
        )
        for op in ops
    ]


def _values(operand: Operand) -> Array:
    assert operand.buffer.array is not None
    return operand.buffer.array[operand.offset : operand.offset + operand.span]


class Stretchy:
    """A linked program of one lane, with the memory that the largest size needs.

    Args:
        graphs: The step's, at each of `sizes`.

    Raises:
        RigidError: They don't lie on a line.
    """

    def __init__(self, graphs: Sequence[Graph], sizes: tuple[int, int, int]) -> None:
        self._sizes = sizes
        traces = [needed(graph.fork().ops) for graph in graphs]
        if not _outline(traces[0]) == _outline(traces[1]) == _outline(traces[2]):
            raise RigidError
        first, middle, last = (np.array(list(map(_words, ops)), np.int64).reshape(-1, WORDS) for ops in traces)
        self._slopes = (last - first) // (sizes[2] - sizes[0])
        for words, size in ((first, sizes[0]), (middle, sizes[1])):
            if (self._slopes < 0).any() or not np.array_equal(words, last + (size - sizes[2]) * self._slopes):
                raise RigidError
        self._numbers = np.zeros(sum(len(op.operands) for op in traces[2]) + 1, np.float32)
        self._ends: list[tuple[float, float, bool]] = []  # a constant's first and last, and whether it is inverted
        for ops in zip(*traces, strict=True):
            ops[2].operands = [
                self._stretched(graphs[2], own) for own in zip(*(op.operands for op in ops), strict=True)
            ]
        self.linked = Linked(plain_program(traces[2]))
        self._largest, self._size = self.linked.code.copy(), 0

    def _stretched(self, graph: Graph, operands: tuple[Operand, ...]) -> Operand:
        """The operand for all sizes, from those for the three."""
        last = operands[2]
        if not last.buffer.is_constant:
            if not operands[0].buffer.size <= operands[1].buffer.size <= last.buffer.size:
                raise RigidError
            return last
        values = list(map(_values, operands))
        if all(own.tobytes() == values[2][: len(own)].tobytes() for own in values):
            return last
        if last.span != 1 or any(own.offset for own in operands):
            raise RigidError
        for is_inverted in (False, True):
            ends = values[0].item(), values[2].item(), is_inverted
            if all(ends[:2]) and np.isclose(self._between(*ends, self._sizes[1]), values[1].item(), rtol=5e-7, atol=0):
                self._ends.append(ends)
                return graph.outside(self._numbers).narrow(0, len(self._ends) - 1, 1).operand()
        raise RigidError

    def _between(self, first: float, last: float, is_inverted: bool, size: int) -> float:
        share = (size - self._sizes[0]) / (self._sizes[2] - self._sizes[0])
        return 1 / (1 / first + share * (1 / last - 1 / first)) if is_inverted else first + share * (last - first)

    def fit(self, size: int) -> None:
        """Make the program that of this size."""
        if size != self._size:
            self._size = size
            self.linked.code[:] = self._largest + (size - self._sizes[2]) * self._slopes
            self._numbers[: len(self._ends)] = [self._between(*ends, size) for ends in self._ends]
