"""The operations that apply a function to each element."""

import inspect
import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from rollick.kernels import simd
from rollick.kernels.formulas import FORMULAS, Vector
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import floats, intrinsic, load, store
from rollick.kernels.simd import SHORT

FORMULA_NUMBERS = {name: number for number, name in enumerate(FORMULAS)}
SPECIAL_FUNCTIONS = ("pow", "fmod", "atan2", "sin", "cos", "tan", "asin", "acos", "lgamma", "digamma", "trigamma")
_POW, _FMOD, _ATAN2, _SIN, _COS, _TAN, _ASIN, _ACOS, _LGAMMA, _DIGAMMA, _TRIGAMMA = range(len(SPECIAL_FUNCTIONS))

_ROOM = 4 * SHORT


@intrinsic
def _whole_vectors(typing: Any, formula: Any, size: Any, out: Any, inputs: Any, steps: Any) -> Any:
    """Apply a formula to `size` floats, in whole vectors. An input whose step is 0 is one vector, used every time."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        number, size, out = args[:3]
        inputs, steps = (cgutils.unpack_tuple(builder, values) for values in args[3:])
        code = simd.Code(builder, SHORT)
        after = builder.append_basic_block()
        cases = builder.switch(number, after)
        for index, function in enumerate(FORMULAS.values()):
            case = builder.append_basic_block()
            cases.add_case(simd.INT64(index), case)
            builder.position_at_end(case)
            used = range(len(inspect.signature(function).parameters))
            with cgutils.for_range_slice(builder, simd.INT64(0), size, simd.INT64(SHORT)) as (first, _):
                vectors = [Vector(code, code.read(None, inputs[i], (first, steps[i]))) for i in used]
                code.write(function(*vectors).value, None, out, (first, 1))
            builder.branch(after)
        builder.position_at_end(after)

    three = types.UniTuple(types.int64, 3)
    return types.void(types.int64, types.int64, types.int64, three, three), generate


@operation
def formula(at: int, row: int, n_rows: int, step: int) -> int:
    """One of the FORMULAS, of up to three inputs. Each is contiguous, or if its step is 0 a single number."""
    out, a, b, c = operands(at, row, 4)
    number, size, size_per_row, a_step, b_step, c_step = numbers(at, 6)
    size += n_rows * size_per_row
    room = simd.stack_room(_ROOM)
    a_room, b_room, c_room, out_room = room, room + 4 * SHORT, room + 8 * SHORT, room + 12 * SHORT
    simd.fill_vector(a_room, a)
    simd.fill_vector(b_room, b)
    simd.fill_vector(c_room, c)
    count = size - size % SHORT
    rest, done = size - count, 4 * count
    target, inputs = out, (a if a_step else a_room, b if b_step else b_room, c if c_step else c_room)
    while True:
        _whole_vectors(number, count, target, inputs, (a_step, b_step, c_step))
        if target == out_room or not rest:
            break
        # What fills no vector goes through the same code, by way of the stack.
        simd.copy_part(a_room, a + done * a_step, rest * a_step)
        simd.copy_part(b_room, b + done * b_step, rest * b_step)
        simd.copy_part(c_room, c + done * c_step, rest * c_step)
        count, target, inputs = SHORT, out_room, (a_room, b_room, c_room)
    for i in range(SHORT - 1):
        if i < rest:
            store(out + done + 4 * i, np.float32, load(out_room + 4 * i, np.float32))
    return DONE


@kernel
def _polygamma(x: float, order: int) -> float:
    """Digamma for order 0 and trigamma for 1, by the reflection, the recurrence and the asymptotic series."""
    if x <= 0 and x == np.floor(x):
        return np.inf if order else np.nan if x else -np.inf
    total, sign = 0.0, 1.0
    if x < 0:
        total = (math.pi / math.sin(math.pi * x)) ** 2 if order else -math.pi / math.tan(math.pi * x)
        x, sign = 1 - x, -1.0 if order else 1.0
    while x < 10:
        total += sign / (x * x) if order else -1 / x
        x += 1
    r = 1 / (x * x)
    if order:
        return total + sign * (1 + 0.5 / x + r * (1 / 6 - r * (1 / 30 - r / 42))) / x
    return total + math.log(x) - 0.5 / x - r * (1 / 12 - r * (1 / 120 - r / 252))


@operation
def special(at: int, row: int, n_rows: int, step: int) -> int:
    """One of the SPECIAL_FUNCTIONS, an element at a time. The inputs are like those of `formula`."""
    out, a, b = operands(at, row, 3)
    number, size, size_per_row, a_step, b_step = numbers(at, 5)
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
        else:
            results[i] = _polygamma(x, number - _DIGAMMA)
    return DONE
