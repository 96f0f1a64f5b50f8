"""The operations that bring a program its batch: rows, views of them, draws from replay, and random numbers."""

import numpy as np

from rollick.kernels import replay
from rollick.kernels.binding import unpacker
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import kernel
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import F32, F64, U8, array_at, floats, load, load_number, store, store_number
from rollick.kernels.records import KEY, POSITION
from rollick.kernels.views import source
from rollick.spaces.tree import Array

# A table is int64: the address of its records, their shape, and the address and number of its finals.
RECORDS, STREAMS, CAPACITY, WIDTH, FINALS, N_FINALS = range(6)
TABLE_SIZE = 6
# A plan says how to read one leaf of a view from a table's records. It is int64: these, and then the shifts.
OFFSET, CODE, TIMING, PADDING, SHIFTS = range(5)
ABSENT = -1  # in place of an offset: every entry is the constant
# A plan for writing has an offset, a type code, and the bytes of an element.
ITEMSIZE, WRITE_PLAN_SIZE = 2, 3
# The clock is int64: the run's key, the gradient steps before this call, and the policy's version.
SEED, STEPS_BEFORE, VERSION = range(3)
CLOCK_SIZE = 3

DRAW = 0  # what a step's key is mixed with for its draw from replay
unpack_replay = unpacker((replay.blank_ring(), replay.blank_draw(0), np.zeros(0)))


@kernel
def _record(table: int, rows: int, i: int) -> int:
    width = load(table + 8 * WIDTH, np.int64)
    return load(table + 8 * RECORDS, np.int64) + load(rows + 8 * i, np.int64) * width  # type: ignore[no-any-return]


@operation
def read(at: int, row: int, n_rows: int, step: int) -> int:
    """Write one leaf of a view as `[count, shifts, size]` floats, or with `size` 0 whether its entries are real."""
    out, rows, table_at, plan_at, constant = operands(at, row, 5)
    count, n_shifts, size, ahead = numbers(at, 4)
    table, plan = array_at(table_at, np.int64, (TABLE_SIZE,)), array_at(plan_at, np.int64, (SHIFTS + n_shifts,))
    records = array_at(table[RECORDS], np.uint8, (table[STREAMS], table[CAPACITY], table[WIDTH]))
    finals = array_at(table[FINALS], np.uint8, (1, table[N_FINALS], table[WIDTH]))
    for i in range(count):
        for k in range(n_shifts):
            found, real = _record(table_at, rows, i), True
            if ahead or plan[SHIFTS + k]:
                own = load(rows + 8 * i, np.int64)
                found, real = source(records, finals, own, plan[SHIFTS + k], ahead, plan[TIMING], plan[PADDING])
            entry = i * n_shifts + k
            if not size:
                store(out + 4 * entry, np.float32, real)
                continue
            values, code = (found + plan[OFFSET], plan[CODE]) if found and plan[OFFSET] != ABSENT else (constant, F32)
            target = floats(out + 4 * entry * size, size)
            if code == F32:
                for j in range(size):
                    target[j] = load(values + 4 * j, np.float32)
            elif code == F64:
                for j in range(size):
                    target[j] = load(values + 8 * j, np.float64)
            elif code == U8:
                for j in range(size):
                    target[j] = load(values + j, np.uint8)
            else:
                for j in range(size):
                    target[j] = load_number(values, code, j)
    return DONE


@operation
def write(at: int, row: int, n_rows: int, step: int) -> int:
    """Store `size` floats in a row's record, at the plan's offset and in its type."""
    plan, values, rows, table = operands(at, row, 4)
    size, itemsize = numbers(at, 1)[0], load(plan + 8 * ITEMSIZE, np.int64)
    target, code = _record(table, rows, 0) + load(plan + 8 * OFFSET, np.int64), load(plan + 8 * CODE, np.int64)
    own = floats(values, size)
    if code == F32:
        for j in range(size):
            store(target + 4 * j, np.float32, own[j])
    else:
        for j in range(size):
            store_number(target + itemsize * j, code, np.float64(own[j]))
    return DONE


@operation
def feed(at: int, row: int, n_rows: int, step: int) -> int:
    """Copy this step's entries of an array, each `size` times four bytes, in the order that another array lists.

    The operands hold the addresses of the two. A step has `batch_size` entries, and this takes `count` from `first`.
    """
    out, array_slot, order_slot = operands(at, row, 3)
    count, first, batch_size, size = numbers(at, 4)
    array, order = load(array_slot, np.int64), load(order_slot, np.int64) + 8 * (step * batch_size + first)
    for i in range(count):
        entry, j = array + 4 * size * load(order + 8 * i, np.int64), 0
        while j < size:
            store(out + 4 * (i * size + j), np.int32, load(entry + 4 * j, np.int32))
            j += 1
    return DONE


@kernel
def _step_key(clock: int, step: int) -> int:
    return mix(load(clock + 8 * SEED, np.int64), load(clock + 8 * STEPS_BEFORE, np.int64) + step)


@operation
def draw(at: int, row: int, n_rows: int, step: int) -> int:
    """Draw this step's minibatch from replay. The further operands are the arrays that it goes to."""
    packed, clock = operands(at, row, 2)
    ring, drawn, terms = unpack_replay(packed)
    replay.draw(ring, mix(_step_key(clock, step), DRAW), terms, drawn)
    return DONE


@operation
def prioritise(at: int, row: int, n_rows: int, step: int) -> int:
    """Set the priorities of the drawn rows from their errors, unless the int64 `overridden` is set."""
    packed, errors, overridden = operands(at, row, 3)
    ring, drawn, terms = unpack_replay(packed)
    for i in range(0 if load(overridden, np.int64) else len(drawn.rows)):
        replay.prioritise_row(ring, drawn.rows[i], np.float64(load(errors + 4 * i, np.float32)), terms[replay.ALPHA])
    return DONE


@operation
def step_keys(at: int, row: int, n_rows: int, step: int) -> int:
    """The int64 keys of `count` rows of this step's minibatch, from row `first`, for one purpose."""
    out, clock = operands(at, row, 2)
    count, first, purpose = numbers(at, 3)
    key = mix(_step_key(clock, step), purpose)
    for i in range(count):
        store(out + 8 * i, np.int64, mix(key, first + i))
    return DONE


@operation
def stream_keys(at: int, row: int, n_rows: int, step: int) -> int:
    """A row's int64 key for acting. It changes every `period` steps of its stream, and if asked with the version."""
    out, rows, table, clock = operands(at, row, 4)
    salt, period, by_version = numbers(at, 3)
    own = _record(table, rows, 0)
    if by_version:
        salt ^= mix(load(clock + 8 * VERSION, np.int64), 0)
    store(out, np.int64, mix(load(own + KEY, np.int64) ^ salt, load(own + POSITION, np.int64) // period))
    return DONE


@kernel
def fill_uniforms(keys: Array, coarse: bool, first: Array, second: Array) -> None:
    """Fill two `[keys, n]` float32 with the uniform numbers behind each key's `noise.normal`.

    `coarse` ones are others, with 23 bits and never 1, that take a third of the time.
    """
    for i in range(len(keys)):
        key = keys[i]
        if coarse:
            for j in range(first.shape[1]):
                bits = mix(key, j)
                first[i, j] = (np.float32(np.int32(bits & 2**23 - 1)) + np.float32(0.5)) * np.float32(2.0**-23)
                second[i, j] = (np.float32(np.int32(bits >> 32 & 2**23 - 1)) + np.float32(0.5)) * np.float32(2.0**-23)
        else:
            for j in range(first.shape[1]):
                pair = mix(key, j)
                first[i, j] = uniform(pair, 0)
                second[i, j] = uniform(pair, 1)


@operation
def uniforms(at: int, row: int, n_rows: int, step: int) -> int:
    """`fill_uniforms`, for `count` keys with `size` numbers each."""
    first, second, keys = operands(at, row, 3)
    count, size, coarse = numbers(at, 3)
    shape = (count, size)
    own = array_at(keys, np.int64, (count,))
    fill_uniforms(own, coarse != 0, array_at(first, np.float32, shape), array_at(second, np.float32, shape))
    return DONE
