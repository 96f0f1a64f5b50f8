"""The operations that apply a function to each element: `formula` on SIMD vectors, and `special` one at a time.

`kernels.formulas` says how to add a function.
"""

import inspect
import math

import numpy as np
from numba import types
from numba.core import cgutils

from rollick.kernels import simd
from rollick.kernels.formulas import FORMULAS
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.intrinsics import (
    INT64,
    Builder,
    Intrinsic,
    Signature,
    TargetContext,
    Values,
    intrinsic,
)
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import Address, floats, load, store
from rollick.kernels.simd import VECTOR_FLOATS, VectorWriter
from rollick.kernels.tiles import FULL_WIDTH_ROWS, NARROW
from rollick.kernels.vectors import Vector

FORMULA_NUMBERS = {name: number for number, name in enumerate(FORMULAS)}
"""The number by which an instruction of `formula` names each of the FORMULAS."""

SPECIAL_FUNCTIONS = ("pow", "fmod", "atan2", "sin", "cos", "tan", "asin", "acos", "lgamma", "digamma", "trigamma")
"""The functions of `special`, which an instruction names by index. Each has a constant below, and a branch there."""
_POW, _FMOD, _ATAN2, _SIN, _COS, _TAN, _ASIN, _ACOS, _LGAMMA, _DIGAMMA, _TRIGAMMA = range(len(SPECIAL_FUNCTIONS))

_SCRATCH_BYTES = 4 * max(VECTOR_FLOATS, NARROW)  # of one vector of either width
_SCRATCH_FLOATS = _SCRATCH_BYTES  # four such: one for each of three inputs, and one for the output
_FULL_WIDTH_SIZE = 256  # an update's arrays repay whole registers of AVX-512 from this size


def _formulas_on_vectors(width: int) -> Intrinsic:
    """An intrinsic `(number, size, out, inputs, steps)` that applies a formula to `size` floats, `width` at a time.

    `size` is a multiple of `width`. `inputs` are three addresses, and `steps` their strides. An input whose step is 0
    is one vector, used every time. The code is a switch, with one loop for each formula.
    """

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        number, size, out, input_tuple, step_tuple = args
        inputs = cgutils.unpack_tuple(builder, input_tuple)
        steps = cgutils.unpack_tuple(builder, step_tuple)
        writer = VectorWriter(builder, width)
        after = builder.append_basic_block()
        switch = builder.switch(number, after)
        for name, function in FORMULAS.items():
            case = builder.append_basic_block()
            switch.add_case(INT64(FORMULA_NUMBERS[name]), case)
            builder.position_at_end(case)
            n_inputs = len(inspect.signature(function).parameters)
            with cgutils.for_range_slice(builder, INT64(0), size, INT64(width)) as (first, _):
                vectors = [Vector(writer, writer.read(inputs[i], (first, steps[i]))) for i in range(n_inputs)]
                writer.write(function(*vectors).value, out, (first, 1))
            builder.branch(after)
        builder.position_at_end(after)

    triple = types.UniTuple(types.int64, 3)
    signature = types.void(types.int64, types.int64, types.int64, triple, triple)
    return intrinsic(lambda typing, number, size, out, inputs, steps: (signature, generate))


_apply_to_vectors = _formulas_on_vectors(VECTOR_FLOATS)
_apply_to_registers = _formulas_on_vectors(NARROW)


@operation
def formula(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Apply one of the FORMULAS to each element of up to three inputs.

    Operands: `out`, and the inputs `a`, `b` and `c`. An input that the formula doesn't use must still be readable.
    Numbers: the formula's number; `size` and `size_per_row`, for `size + n_rows * size_per_row` elements; and each
    input's step, which is 1 for a contiguous array and 0 for a single number.
    """
    out, a, b, c = operands(instruction, row, 4)
    number, size, size_per_row, a_step, b_step, c_step = numbers(instruction, 6)
    is_large = size >= _FULL_WIDTH_SIZE or n_rows >= FULL_WIDTH_ROWS
    size += n_rows * size_per_row

    # A single number is read from a vector on the stack that is filled with it.
    a_scratch = simd.stack_floats(_SCRATCH_FLOATS)
    b_scratch = a_scratch + _SCRATCH_BYTES
    c_scratch = a_scratch + 2 * _SCRATCH_BYTES
    out_scratch = a_scratch + 3 * _SCRATCH_BYTES
    for offset in range(0, _SCRATCH_BYTES, 4 * VECTOR_FLOATS):
        simd.fill_vector(a_scratch + offset, a)
        simd.fill_vector(b_scratch + offset, b)
        simd.fill_vector(c_scratch + offset, c)
    a = a if a_step else a_scratch
    b = b if b_step else b_scratch
    c = c if c_step else c_scratch

    if NARROW > VECTOR_FLOATS and is_large:
        count = size - size % NARROW
        _apply_to_registers(number, count, out, (a, b, c), (a_step, b_step, c_step))
        if count == size:
            return DONE
        size -= count
        out += 4 * count
        a += 4 * count * a_step
        b += 4 * count * b_step
        c += 4 * count * c_step

    count = size - size % VECTOR_FLOATS
    tail_size = size - count
    tail_offset = 4 * count
    target = out
    inputs = (a, b, c)
    # The first pass takes the whole vectors. A second takes the tail that fills no vector, by way of the stack. They
    # are a loop so that both go through the same code, which every call of the intrinsic would write out again.
    while True:
        _apply_to_vectors(number, count, target, inputs, (a_step, b_step, c_step))
        if target == out_scratch or not tail_size:
            break
        simd.copy_part(a_scratch, a + tail_offset * a_step, tail_size * a_step)
        simd.copy_part(b_scratch, b + tail_offset * b_step, tail_size * b_step)
        simd.copy_part(c_scratch, c + tail_offset * c_step, tail_size * c_step)
        count = VECTOR_FLOATS
        target = out_scratch
        inputs = (a_scratch, b_scratch, c_scratch)
    for i in range(VECTOR_FLOATS - 1):
        if i < tail_size:
            store(out + tail_offset + 4 * i, np.float32, load(out_scratch + 4 * i, np.float32))
    return DONE


@kernel
def _polygamma(x: float, order: int) -> float:
    """The digamma function for order 0, and the trigamma function for order 1."""
    if x <= 0 and x == np.floor(x):  # a pole
        if order:
            return np.inf
        return np.nan if x else -np.inf
    total = 0.0
    sign = 1.0
    if x < 0:  # the reflection formula
        if order:
            total = (math.pi / math.sin(math.pi * x)) ** 2
            sign = -1.0
        else:
            total = -math.pi / math.tan(math.pi * x)
        x = 1 - x
    while x < 10:  # the recurrence, up to where the asymptotic series is accurate
        total += sign / (x * x) if order else -1 / x
        x += 1
    r = 1 / (x * x)
    if order:
        return total + sign * (1 + 0.5 / x + r * (1 / 6 - r * (1 / 30 - r / 42))) / x
    return total + math.log(x) - 0.5 / x - r * (1 / 12 - r * (1 / 120 - r / 252))


@operation
def special(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Apply one of the SPECIAL_FUNCTIONS to up to two inputs, an element at a time and in float64.

    Operands: `out`, and the inputs `a` and `b`. An input that the function doesn't use must still be readable.
    Numbers: the function's index; `size` and `size_per_row`, for `size + n_rows * size_per_row` elements; and each
    input's step, which is 1 for a contiguous array and 0 for a single number.
    """
    out, a, b = operands(instruction, row, 3)
    number, size, size_per_row, a_step, b_step = numbers(instruction, 5)
    results = floats(out, size + n_rows * size_per_row)
    for i in range(len(results)):
        x = np.float64(load(a + 4 * i * a_step, np.float32))
        y = np.float64(load(b + 4 * i * b_step, np.float32))
        if number == _POW:
            results[i] = math.pow(x, y)
        elif number == _FMOD:
            results[i] = np.fmod(x, y)
        elif number == _ATAN2:
            results[i] = math.atan2(x, y)
        elif number == _SIN:
            results[i] = math.sin(x)
        elif number == _COS:
            results[i] = math.cos(x)
        elif number == _TAN:
            results[i] = math.tan(x)
        elif number == _ASIN:
            results[i] = math.asin(x)
        elif number == _ACOS:
            results[i] = math.acos(x)
        elif number == _LGAMMA:
            results[i] = math.lgamma(x)
        else:  # _DIGAMMA or _TRIGAMMA
            results[i] = _polygamma(x, order=number - _DIGAMMA)
    return DONE
