"""What a graph is made of: buffers of floats, and the calls of kernels that read and write spans of them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from rollick.spaces.tree import Array

FLOAT_BYTES = 4
INT64_FLOATS = 2
"""The floats that one int64 takes up. Sizes and offsets count floats, whatever the memory holds."""

_EFFECTS = ("stop", "write", "prioritise")  # they matter even if no later operation reads what they write


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of floats. Unless it has an `array`, it gets its memory when the program is assembled.

    Attributes:
        size: How many floats it holds.
        array: The memory, for a constant or a buffer from outside the program.
        is_constant: Whether `array` never changes.
        port: The name under which the program's caller reaches it, if it has one.
        per_row: Whether a program that acts row by row has a copy for each row.
        version: How often it has been written so far.
    """

    size: int
    array: Array | None = None
    is_constant: bool = False
    port: Hashable = None
    per_row: bool = False
    version: int = 0

    @property
    def is_outside(self) -> bool:
        """Whether the buffer is memory that outlives a run of the program and may change, such as a weight."""
        return self.array is not None and not self.is_constant


class Operand(NamedTuple):
    """The floats of a buffer that an operation may touch.

    Attributes:
        offset: The first of them.
        span: How many there are, from the first to the last.
        step: How far `offset` moves for each unit of the axis that the operation can be split on.
    """

    buffer: Buffer
    offset: int
    span: int
    step: int = 0


@dataclass(eq=False, slots=True)
class Op:
    """One call of a kernel.

    Attributes:
        name: One of `kernels.instructions.OPERATIONS`.
        operands: Its memory, in the order in which the kernel takes it.
        numbers: Its sizes, strides and choices, likewise.
        written: The indices of the operands that it writes.
        cost: Rough nanoseconds.
        axis: If it can be split into parts with the same bits, the index of the number that is then shared out.
        first: The index of a number that tells a part where on that axis it begins.
        n_passed: If the kernel takes only the first operands, how many. The others tell the scheduler what it touches.
        last_row: If it works on only some rows of the minibatch, the last of those.
    """

    name: str
    operands: list[Operand]
    numbers: list[int]
    written: tuple[int, ...] = (0,)
    cost: float = 0.0
    axis: int | None = None
    first: int | None = None
    n_passed: int | None = None
    last_row: int | None = None

    @property
    def written_buffers(self) -> list[Buffer]:
        """The buffer of each operand that the operation writes."""
        return [self.operands[index].buffer for index in self.written]

    @property
    def has_effect(self) -> bool:
        """Whether the operation can end a call, or changes something outside the program."""
        return self.name in _EFFECTS or any(buffer.is_outside for buffer in self.written_buffers)


class MultiplyNumbers(NamedTuple):
    """The numbers of the operation "multiply", which is `out = start + a @ b` for stacks of `[m, k]` and `[k, n]`.

    Those from `out_next` on are strides: to the next matrix of a stack, to the next row, and to the next column.
    """

    n_products: int
    m: int
    n: int
    k: int
    out_next: int
    out_row: int
    a_next: int
    a_row: int
    a_column: int
    b_next: int
    b_row: int
    b_column: int
    start_row: int


class DotsNumbers(NamedTuple):
    """The numbers of the operation "dots", which is `out = a @ b.T + bias` for `[m, k]` and `[n, k]`.

    An `m` of 0 stands for the rows of the batch that is acted on. Those from `out_row` on are strides.
    """

    m: int
    n: int
    k: int
    out_row: int
    a_row: int
    b_row: int
    bias_step: int


class ElementwiseNumbers(NamedTuple):
    """The numbers of the operations "formula" and "special", which apply a function to up to three inputs.

    They work on `size` elements, and `size_per_row` more for each row of the batch that is acted on. An input's step
    is 1 if it is contiguous, and 0 if it is a single float.
    """

    function: int
    size: int
    size_per_row: int
    a_step: int
    b_step: int = 0
    c_step: int = 0
