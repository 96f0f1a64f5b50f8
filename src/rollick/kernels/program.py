"""A program as plain arrays, which need no torch and can be sent to a worker, and its linking to memory."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rollick.kernels import (  # noqa: F401 - importing a module registers its operations
    arranging,
    batches,
    bookkeeping,
    elementwise,
    optimisers,
    product,
    recurrent,
    reducing,
)
from rollick.kernels.instructions import FIRST_NUMBER, FIRST_OPERAND, KERNEL, OPERATIONS, WORDS_PER_OPERAND
from rollick.kernels.jit import entry_point
from rollick.kernels.pointers import Address, aligned
from rollick.spaces.tree import Array

# An operand's base is what its offset counts from.
SHARED = 0  # the program's memory that all rows share
ROWS = 1  # the program's memory that has a copy for each row
FIRST_ARRAY = 2  # from here on: `Program.arrays[base - FIRST_ARRAY]`

_OPERAND_ADDRESSES = slice(FIRST_OPERAND, FIRST_NUMBER, WORDS_PER_OPERAND)
"""The words of an instruction that hold its operands' addresses, or before linking their offsets."""


@functools.cache
def kernel_address(name: str) -> Address:
    """The address at which this process has the kernel of an operation. The first call compiles or loads it."""
    return entry_point(OPERATIONS[name], 0, 0, 0, 0)  # an operation takes four integers


class Port(NamedTuple):
    """A place in a program's memory that its caller writes or reads.

    Attributes:
        base: SHARED or ROWS.
        start: The floats before it in that memory. In ROWS, those of one row.
        size: Its floats. In ROWS, those of one row.
    """

    base: int
    start: int
    size: int


@dataclass
class Program:
    """A list of instructions that holds no address yet. `LinkedProgram` makes it runnable.

    Attributes:
        operations: The names of the operations that it uses.
        code: The instructions, int64 `[instructions, WORDS]`. In place of its kernel's address, each has an index into
            `operations`. In place of an operand's address, it has a byte offset from that operand's base.
        bases: int64 `[instructions, MOST_OPERANDS]`: each operand's base.
        starts: int64 `[instructions, MOST_OPERANDS]`: for an operand in ROWS, the bytes that one row has before its
            buffer. The rows' copies of a buffer lie side by side, so linking multiplies that by the number of rows.
        segments: Which instructions each lane runs, as in `kernels.lanes`.
        sizes: The floats of SHARED, and those of ROWS for one row.
        arrays: The memory from outside: weights, optimiser state and constants.
        ports: The ports, by name. A name is any hashable value.
    """

    operations: list[str]
    code: Array
    bases: Array
    starts: Array
    segments: Array
    sizes: tuple[int, int]
    arrays: list[Array]
    ports: dict[Any, Port]

    def moved(self, arrays: Mapping[Address, Array]) -> "Program":
        """A copy of this program that uses other arrays in place of some of its outside memory.

        Each of `arrays` replaces as many bytes as it has, from the address that is its key.
        """
        code = self.code.copy()
        bases = self.bases.copy()
        offsets = code[:, _OPERAND_ADDRESSES]
        base_addresses = np.array([0] * FIRST_ARRAY + [array.ctypes.data for array in self.arrays])
        addresses = base_addresses[bases] + offsets
        is_outside = self.bases >= FIRST_ARRAY

        all_arrays = list(self.arrays)
        for old_address, array in arrays.items():
            replaced = is_outside & (addresses >= old_address) & (addresses < old_address + array.nbytes)
            bases[replaced] = FIRST_ARRAY + len(all_arrays)
            offsets[replaced] = addresses[replaced] - old_address
            all_arrays.append(array)

        # Drop the arrays that no operand uses any more, and number the others anew.
        used_bases = np.union1d(bases, [SHARED, ROWS])
        used_arrays = [all_arrays[base - FIRST_ARRAY] for base in used_bases[FIRST_ARRAY:]]
        return replace(self, code=code, bases=np.searchsorted(used_bases, bases), arrays=used_arrays)

    @property
    def can_fail(self) -> bool:
        """Whether data can end a call of this program early, with a status other than DONE."""
        return "index" in self.operations or "stop" in self.operations


class LinkedProgram:
    """A program with memory of its own, ready for `kernels.lanes` to run.

    Attributes:
        program: The program.
        capacity: The most rows that it can be run for at a time.
        code: The instructions, with the addresses of this process.
    """

    def __init__(self, program: Program, capacity: int = 1) -> None:
        self.program = program
        self.capacity = capacity
        self._memory = (aligned(program.sizes[SHARED]), aligned(capacity * program.sizes[ROWS]))  # by base
        base_addresses = np.array([array.ctypes.data for array in (*self._memory, *program.arrays)])
        kernel_addresses = np.array([kernel_address(name) for name in program.operations], np.int64)
        self.code = program.code.copy()
        self.code[:, _OPERAND_ADDRESSES] += base_addresses[program.bases] + capacity * program.starts
        self.code[:, KERNEL] = kernel_addresses[program.code[:, KERNEL]]

    def port(self, name: Hashable, dtype: DTypeLike = np.float32) -> Array:
        """A view of a port's memory, as `[capacity, n]`, or as `[1, n]` if all rows share it.

        A port that the program has no use for is `[1, 0]`.
        """
        base, start, size = self.program.ports.get(name, Port(base=SHARED, start=0, size=0))
        rows = self.capacity if base == ROWS else 1
        memory = self._memory[base][rows * start : rows * (start + size)]
        window: Array = memory.reshape(rows, size).view(dtype)
        return window


def call(name: str, operands: list[Array], numbers: list[int]) -> None:
    """Run one operation outside any program. Its kernel's docstring lists the operands and the numbers."""
    instruction = np.zeros(FIRST_NUMBER + len(numbers), np.int64)
    instruction[_OPERAND_ADDRESSES][: len(operands)] = [array.ctypes.data for array in operands]
    instruction[FIRST_NUMBER:] = numbers
    OPERATIONS[name](instruction.ctypes.data, 0, 1, 0)  # row 0 of 1, in step 0
