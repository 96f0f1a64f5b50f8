"""The format of a program's instructions, and how the kernel of an operation reads its own.

An instruction is WORDS int64:

| Word | Holds |
| --- | --- |
| KERNEL | the address of its operation's kernel |
| REPEATS | 1 if it runs once for each row, in a program that acts row by row; else 0 |
| from FIRST_OPERAND | two words for each operand: an address, and the bytes from one row's copy to the next |
| from FIRST_NUMBER | the numbers: sizes, strides (in floats) and choices |

To add an operation, write a function with the arguments of `Operation` under `@operation`, in a module that
`kernels.program` imports. It reads its instruction with `operands` and `numbers`, lists both in its docstring, and
returns DONE. A rule in `engines.fused.rules` then emits it by name. An element-wise function needs no operation of its
own: see `kernels.formulas`.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from rollick.kernels.intrinsics import (
    INT64,
    Builder,
    Definition,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    intrinsic,
)
from rollick.kernels.jit import called_by_address
from rollick.kernels.pointers import Address

KERNEL = 0
REPEATS = 1
FIRST_OPERAND = 2
FIRST_NUMBER = 18
WORDS = 32
WORDS_PER_OPERAND = 2
MOST_OPERANDS = (FIRST_NUMBER - FIRST_OPERAND) // WORDS_PER_OPERAND

# The status that an operation returns. Any but DONE ends the program's call.
FAILED = 0  # what Numba returns for a kernel that raised, as under bounds checking
DONE = 1
STOPPED = 2  # the algorithm ended its update early
NOT_FINITE = 3  # a loss or its gradient was NaN or infinite
BAD_INDEX = 4  # an index was out of range
INVALID = 5  # a distribution was given an invalid argument

Operation = Callable[[Address, int, int, int], int]
"""The kernel of an operation, which returns a status. Its arguments are:

- `instruction`: the address of the instruction.
- `row`: which row to work on, if the instruction repeats; else 0.
- `n_rows`: how many rows a program that acts row by row is run for; else 1.
- `step`: the number of the gradient step within this call of the program, from 0.
"""

OPERATIONS: dict[str, Operation] = {}
"""The kernel of every operation, by name."""


def operation(function: Operation) -> Operation:
    """Compile a function, and register it as the kernel of the operation that has its name."""
    compiled = called_by_address(function)
    OPERATIONS[function.__name__] = compiled
    return compiled


def _load_word(builder: Builder, instruction: ir.Value, index: int) -> ir.Value:
    words = builder.inttoptr(instruction, INT64.as_pointer())
    return builder.load(builder.gep(words, [INT64(index)]))


@intrinsic
def operands(typing: TypingContext, instruction: types.Type, row: types.Type, count: types.Literal) -> Definition:
    """A tuple of the addresses of an instruction's first `count` operands, for that row. `count` is a constant."""
    result_type = types.UniTuple(types.int64, count.literal_value)

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        instruction, row, _ = args
        addresses = []
        for index in range(result_type.count):
            word = FIRST_OPERAND + WORDS_PER_OPERAND * index
            row_offset = builder.mul(row, _load_word(builder, instruction, word + 1))
            addresses.append(builder.add(_load_word(builder, instruction, word), row_offset))
        return context.make_tuple(builder, result_type, addresses)

    return result_type(types.int64, types.int64, count), generate


@intrinsic
def numbers(typing: TypingContext, instruction: types.Type, count: types.Literal) -> Definition:
    """A tuple of an instruction's first `count` numbers. `count` is a constant."""
    result_type = types.UniTuple(types.int64, count.literal_value)

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        instruction, _ = args
        words = [_load_word(builder, instruction, FIRST_NUMBER + index) for index in range(result_type.count)]
        return context.make_tuple(builder, result_type, words)

    return result_type(types.int64, count), generate


@intrinsic
def perform(
    typing: TypingContext, instruction: types.Type, row: types.Type, n_rows: types.Type, step: types.Type
) -> Definition:
    """Call the kernel of the instruction at an address, and return its status."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        instruction, *_ = args
        function_type = ir.FunctionType(INT64, [INT64] * len(args))
        function = builder.inttoptr(_load_word(builder, instruction, KERNEL), function_type.as_pointer())
        return builder.call(function, args)

    return types.int64(types.int64, types.int64, types.int64, types.int64), generate
