"""A program as plain arrays, which need no torch and can be sent to a worker, and its linking to memory."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rollick.kernels import arranging, batches, elementwise, optimisers, product, recurrent, reducing  # noqa: F401
from rollick.kernels.instructions import FIRST_NUMBER, FIRST_OPERAND, KERNEL, OPERATIONS
from rollick.kernels.jit import entry_point
from rollick.kernels.pointers import aligned
from rollick.spaces.tree import Array

# What an operand's address counts from: memory that all rows share, memory with a copy for each row, or an array.
SHARED, ROWS, FIRST_ARRAY = range(3)


@functools.cache
def kernel_address(name: str) -> int:
    """Where this process has the kernel of an operation."""
    return entry_point(OPERATIONS[name], 0, 0, 0, 0)


class Port(NamedTuple):
    """A place in a program's memory that its caller writes or reads. It counts floats."""

    base: int  # SHARED or ROWS
    start: int
    size: int


@dataclass
class Program:
    """
    Attributes:
        operations: The names of the operations that it uses.
        code: The instructions. They number their operation, and their operands' addresses count from a base.
        bases: `[instructions, operands]`: each operand's base.
        starts: Likewise, in ROWS: the bytes that one row has before that operand's buffer.
        segments: As in `kernels.lanes`.
        sizes: The floats of SHARED, and those of ROWS for one row.
        arrays: The memory from outside: weights, optimiser state and constants.
        ports: By name.
    """

    operations: list[str]
    code: Array
    bases: Array
    starts: Array
    segments: Array
    sizes: tuple[int, int]
    arrays: list[Array]
    ports: dict[Any, Port]

    def moved(self, arrays: Mapping[int, Array]) -> "Program":
        """A copy that finds in each of these arrays what this one finds at its key, which is an address."""
        code, bases, known = self.code.copy(), self.bases.copy(), [*self.arrays, *arrays.values()]
        offsets = code[:, FIRST_OPERAND:FIRST_NUMBER:2]
        addresses = np.array([0, 0, *(array.ctypes.data for array in self.arrays)])[bases] + offsets
        for base, (address, array) in enumerate(arrays.items(), FIRST_ARRAY + len(self.arrays)):
            inside = (self.bases >= FIRST_ARRAY) & (addresses >= address) & (addresses < address + array.nbytes)
            bases[inside], offsets[inside] = base, addresses[inside] - address
        kept = np.union1d(bases, range(FIRST_ARRAY))
        arrays_kept = [known[base - FIRST_ARRAY] for base in kept[FIRST_ARRAY:]]
        return replace(self, code=code, bases=np.searchsorted(kept, bases), arrays=arrays_kept)

    @property
    def can_fail(self) -> bool:
        """Whether data can end a call early."""
        return "index" in self.operations or "stop" in self.operations


class Linked:
    """A program with memory of its own, for up to `capacity` rows at a time.

    Attributes:
        code: The instructions, with the addresses of this process.
    """

    def __init__(self, program: Program, capacity: int = 1) -> None:
        self.program = program
        self.capacity = capacity
        self._memory = aligned(program.sizes[SHARED]), aligned(capacity * program.sizes[ROWS])
        addresses = np.array([array.ctypes.data for array in (*self._memory, *program.arrays)])
        self.code = program.code.copy()
        self.code[:, FIRST_OPERAND:FIRST_NUMBER:2] += addresses[program.bases] + capacity * program.starts
        self.code[:, KERNEL] = np.array(list(map(kernel_address, program.operations)), np.int64)[self.code[:, KERNEL]]

    def port(self, name: Any, dtype: Any = np.float32) -> Array:
        """A port as `[rows, n]`, with one row if all share it. A port that the program has no use for is empty."""
        base, start, size = self.program.ports.get(name, Port(SHARED, 0, 0))
        rows = self.capacity if base == ROWS else 1
        window: Array = self._memory[base][rows * start : rows * (start + size)].reshape(rows, size).view(dtype)
        return window


def call(name: str, operands: list[Array], numbers: list[int]) -> None:
    """Run one operation on contiguous arrays, outside any program."""
    instruction = np.zeros(FIRST_NUMBER + len(numbers), np.int64)
    instruction[FIRST_OPERAND : FIRST_OPERAND + 2 * len(operands) : 2] = [array.ctypes.data for array in operands]
    instruction[FIRST_NUMBER:] = numbers
    OPERATIONS[name](instruction.ctypes.data, 0, 1, 0)
