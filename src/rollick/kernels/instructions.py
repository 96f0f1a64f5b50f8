"""The format of a program's instructions, and how the kernel of an operation reads its own.

An instruction is WORDS int64: the address of its operation's kernel, how it repeats, its operands, and its numbers. An
operand is an address, and the bytes from one row's copy to the next in a program that acts row by row. The numbers are
sizes, strides (in floats) and choices.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from rollick.kernels.jit import called_by_address
from rollick.kernels.pointers import intrinsic

KERNEL, REPEATS, FIRST_OPERAND, FIRST_NUMBER, WORDS = 0, 1, 2, 18, 32
MOST_OPERANDS = (FIRST_NUMBER - FIRST_OPERAND) // 2

# What an operation returns. FAILED is what Numba returns for a kernel that raised, as under bounds checking.
FAILED, DONE, STOPPED, NOT_FINITE, BAD_INDEX, INVALID = range(6)

Operation = Callable[[int, int, int, int], int]
"""Takes the instruction's address, the row to work on, how many rows there are, and the gradient step of this call."""

OPERATIONS: dict[str, Any] = {}

_WORD = ir.IntType(64)


def operation(function: Operation) -> Operation:
    """Make a function the kernel of the operation that has its name."""
    compiled = OPERATIONS[function.__name__] = called_by_address(function)
    return compiled


def _word(builder: Any, at: Any, index: int) -> Any:
    return builder.load(builder.gep(builder.inttoptr(at, _WORD.as_pointer()), [_WORD(index)]))


@intrinsic
def operands(typing: Any, at: Any, row: Any, count: Any) -> Any:
    """The addresses of an instruction's first `count` operands, for that row."""
    kind = types.UniTuple(types.int64, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = []
        for word in range(FIRST_OPERAND, FIRST_OPERAND + 2 * kind.count, 2):
            shift = builder.mul(args[1], _word(builder, args[0], word + 1))
            addresses.append(builder.add(_word(builder, args[0], word), shift))
        return context.make_tuple(builder, kind, addresses)

    return kind(types.int64, types.int64, count), generate


@intrinsic
def numbers(typing: Any, at: Any, count: Any) -> Any:
    """An instruction's first `count` numbers."""
    kind = types.UniTuple(types.int64, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, kind, [_word(builder, args[0], FIRST_NUMBER + i) for i in range(kind.count)])

    return kind(types.int64, count), generate


@intrinsic
def perform(typing: Any, at: Any, row: Any, n_rows: Any, step: Any) -> Any:
    """Call the kernel of the instruction at `at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * 4).as_pointer()
        return builder.call(builder.inttoptr(_word(builder, args[0], KERNEL), kind), args)

    return types.int64(*[types.int64] * 4), generate
