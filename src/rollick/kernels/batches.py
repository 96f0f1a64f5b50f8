"""The operations that bring a program its batch: rows, views of them, draws from replay, and random numbers."""

import numpy as np

from rollick.kernels import chunks, replay
from rollick.kernels.attaching import unpacker
from rollick.kernels.instructions import DONE, numbers, operands, operation
from rollick.kernels.jit import kernel
from rollick.kernels.noise import mix, uniform
from rollick.kernels.pointers import (
    F32,
    F64,
    U8,
    Address,
    array_at,
    floats,
    load,
    load_number,
    move,
    prefetch,
    store,
    store_number,
)
from rollick.kernels.records import KEY, POSITION
from rollick.kernels.views import NO_RECORD, source
from rollick.spaces.tree import Array

# A program sees a table as int64 `[TABLE_SIZE]`.
RECORDS = 0  # the address of its records
STREAMS = 1  # this and the next two are their shape
CAPACITY = 2
WIDTH = 3
FINALS = 4  # the address of the records of its final observations
N_FINALS = 5
TABLE_SIZE = 6

# A read plan says how to read one leaf of a view from a table's records. It is int64 `[SHIFTS + shifts]`.
OFFSET = 0  # the leaf's byte offset in a record, or ABSENT
CODE = 1  # its type code
TIMING = 2  # this and the next are those of `kernels.views`
PADDING = 3
SHIFTS = 4  # the first of the view's shifts
ABSENT = -1
"""In place of a read plan's offset: every entry is the constant."""

# A write plan says where to write one leaf of a column. It is int64 `[WRITE_PLAN_SIZE]`: OFFSET, CODE, and this.
ITEMSIZE = 2  # the bytes of an element
WRITE_PLAN_SIZE = 3

# The clock, which a program's random numbers depend on, is int64 `[CLOCK_SIZE]`.
SEED = 0  # the run's key
STEPS_BEFORE = 1  # the gradient steps before this call of the program
VERSION = 2  # the policy's
CLOCK_SIZE = 3

DRAW = 0
"""What a gradient step's key is mixed with for its draw from replay."""

_unpack_replay = unpacker((replay.blank_ring(), replay.blank_draw(0), np.zeros(0)))
"""Gives the `Ring`, the `ReplayDraw` and the `terms` that are packed at an address."""

_COARSE_MASK = 2**23 - 1
_COARSE_SCALE = np.float32(2.0**-23)
_HALF = np.float32(0.5)


@kernel
def _listed_record(table_at: Address, rows_at: Address, i: int) -> Address:
    """The address of a table's record of row `rows[i]`, where `rows` is int64."""
    width = load(table_at + 8 * WIDTH, np.int64)
    at: Address = load(table_at + 8 * RECORDS, np.int64) + load(rows_at + 8 * i, np.int64) * width
    return at


@operation
def read(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Read one leaf of a view from a table, as floats.

    Operands: `out` `[count, shifts, size]`; the rows' numbers, int64 `[count]`; the table; the read plan; and the
    constant `[size]` that stands in where no record does.
    Numbers: those sizes, and the `ahead` of `views.source`. With `size` 0, `out` is `[count, shifts]`, and gets whether
    each entry is real.
    """
    out, rows_at, table_at, plan_at, constant_at = operands(instruction, row, 5)
    count, n_shifts, size, ahead = numbers(instruction, 4)
    table = array_at(table_at, np.int64, (TABLE_SIZE,))
    plan = array_at(plan_at, np.int64, (SHIFTS + n_shifts,))
    records = array_at(table[RECORDS], np.uint8, (table[STREAMS], table[CAPACITY], table[WIDTH]))
    finals = array_at(table[FINALS], np.uint8, (1, table[N_FINALS], table[WIDTH]))
    # A minibatch's rows are scattered, so their memory is asked for all at once, and not row after row.
    for i in range(count):
        prefetch(_listed_record(table_at, rows_at, i) + plan[OFFSET])
    if size and n_shifts == 1 and not (ahead or plan[SHIFTS]) and plan[OFFSET] != ABSENT and plan[CODE] == F32:
        offset = plan[OFFSET]
        for i in range(count):
            move(out + 4 * i * size, _listed_record(table_at, rows_at, i) + offset, 4 * size)
        return DONE
    for i in range(count):
        for k in range(n_shifts):
            at = _listed_record(table_at, rows_at, i)
            is_real = True
            if ahead or plan[SHIFTS + k]:
                table_row = load(rows_at + 8 * i, np.int64)
                at, is_real = source(records, finals, table_row, plan[SHIFTS + k], ahead, plan[TIMING], plan[PADDING])
            entry = i * n_shifts + k
            if not size:
                store(out + 4 * entry, np.float32, is_real)
                continue
            if at != NO_RECORD and plan[OFFSET] != ABSENT:
                values_at = at + plan[OFFSET]
                type_code = plan[CODE]
            else:
                values_at = constant_at
                type_code = F32
            target = floats(out + 4 * entry * size, size)
            # The commonest types have loops of their own, which vectorise.
            if type_code == F32:
                for j in range(size):
                    target[j] = load(values_at + 4 * j, np.float32)
            elif type_code == F64:
                for j in range(size):
                    target[j] = load(values_at + 8 * j, np.float64)
            elif type_code == U8:
                for j in range(size):
                    target[j] = load(values_at + j, np.uint8)
            else:
                for j in range(size):
                    target[j] = load_number(values_at, type_code, j)
    return DONE


@operation
def write(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Store floats in one leaf of a column of one row's record, in that leaf's type.

    Operands: the write plan; the values `[size]`; the row's number, one int64; and the table.
    Numbers: `size`.
    """
    plan_at, values_at, row_at, table_at = operands(instruction, row, 4)
    (size,) = numbers(instruction, 1)
    itemsize = load(plan_at + 8 * ITEMSIZE, np.int64)
    target = _listed_record(table_at, row_at, 0) + load(plan_at + 8 * OFFSET, np.int64)
    type_code = load(plan_at + 8 * CODE, np.int64)
    values = floats(values_at, size)
    if type_code == F32:
        for j in range(size):
            store(target + 4 * j, np.float32, values[j])
    else:
        for j in range(size):
            store_number(target + itemsize * j, type_code, np.float64(values[j]))
    return DONE


@operation
def feed(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Copy part of this gradient step's minibatch from an array: `out[i] = array[order[step, first + i]]`.

    Operands: `out` `[count, size]`; one int64 that holds the address of `array` `[n, size]`; and one that holds the
    address of `order`, int64 `[steps, batch_size]`. The bits are copied, and `size` counts units of four bytes.
    Numbers: `count`, `first`, `batch_size` and `size`.
    """
    out, array_slot, order_slot = operands(instruction, row, 3)
    count, first, batch_size, size = numbers(instruction, 4)
    entries_at = load(array_slot, np.int64)
    order_at = load(order_slot, np.int64) + 8 * (step * batch_size + first)
    for i in range(count):
        entry_at = entries_at + 4 * size * load(order_at + 8 * i, np.int64)
        j = 0
        while j < size:
            store(out + 4 * (i * size + j), np.int32, load(entry_at + 4 * j, np.int32))
            j += 1
    return DONE


@kernel
def _step_key(clock_at: Address, step: int) -> int:
    """The key of the random numbers of this call's gradient step number `step`."""
    return mix(load(clock_at + 8 * SEED, np.int64), load(clock_at + 8 * STEPS_BEFORE, np.int64) + step)


@operation
def draw(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Draw this gradient step's minibatch from replay.

    Operands: the packed `Ring`, `ReplayDraw` and `terms`; and the clock. The arrays of the `ReplayDraw` follow as
    further operands, which only tell the compiler what is written.
    """
    packed_at, clock_at = operands(instruction, row, 2)
    ring, drawn, terms = _unpack_replay(packed_at)
    key = mix(_step_key(clock_at, step), DRAW)
    if drawn.chunks.length:
        chunks.draw_chunks(ring, key, terms, drawn)
    else:
        replay.draw(ring, key, terms, drawn)
    return DONE


@operation
def prioritise(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Set the priorities of the rows that were drawn from replay, from their errors.

    Operands: the packed `Ring`, `ReplayDraw` and `terms`; the errors `[B]`; and `overridden`, one int64 that turns this
    operation off unless it is zero.
    """
    packed_at, errors_at, overridden = operands(instruction, row, 3)
    ring, drawn, terms = _unpack_replay(packed_at)
    if load(overridden, np.int64):
        return DONE
    for i in range(len(drawn.rows)):
        error = np.float64(load(errors_at + 4 * i, np.float32))
        replay.prioritise_row(ring, drawn.rows[i], error, terms[replay.ALPHA])
    return DONE


@operation
def step_keys(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Make the keys of the random numbers for `count` rows of this gradient step's minibatch, from row `first`.

    Operands: `out`, int64 `[count]`; and the clock.
    Numbers: `count`, `first`, and the purpose, which tells the uses of random numbers within a step apart.
    """
    out, clock_at = operands(instruction, row, 2)
    count, first, purpose = numbers(instruction, 3)
    key = mix(_step_key(clock_at, step), purpose)
    for i in range(count):
        store(out + 8 * i, np.int64, mix(key, first + i))
    return DONE


@operation
def stream_keys(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Make the key of one row's random numbers for acting. It stays the same for `period` steps of the row's stream.

    Operands: `out`, one int64; the row's number, one int64; the table; and the clock.
    Numbers: a salt, `period`, and whether the key also changes with the policy's version.
    """
    out, row_at, table_at, clock_at = operands(instruction, row, 4)
    salt, period, by_version = numbers(instruction, 3)
    at = _listed_record(table_at, row_at, 0)
    if by_version:
        salt ^= mix(load(clock_at + 8 * VERSION, np.int64), 0)
    key = mix(load(at + KEY, np.int64) ^ salt, load(at + POSITION, np.int64) // period)
    store(out, np.int64, key)
    return DONE


@kernel
def fill_uniforms(keys: Array, coarse: bool, first: Array, second: Array) -> None:
    """Fill `first` and `second`, float32 `[keys, n]`, with the two uniform numbers behind each `noise.normal(key, j)`.

    With `coarse` they get other numbers, which have 23 bits, are never 1, and take a third of the time.
    """
    for i in range(len(keys)):
        key = keys[i]
        if coarse:
            for j in range(first.shape[1]):
                bits = mix(key, j)
                first[i, j] = (np.float32(np.int32(bits & _COARSE_MASK)) + _HALF) * _COARSE_SCALE
                second[i, j] = (np.float32(np.int32((bits >> 32) & _COARSE_MASK)) + _HALF) * _COARSE_SCALE
        else:
            for j in range(first.shape[1]):
                pair_key = mix(key, j)
                first[i, j] = uniform(pair_key, 0)
                second[i, j] = uniform(pair_key, 1)


@operation
def uniforms(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Make two arrays of uniform random numbers, with `fill_uniforms`.

    Operands: `first` and `second`, both `[count, size]`; and the keys, int64 `[count]`.
    Numbers: those sizes, and whether the numbers are coarse.
    """
    first_at, second_at, keys_at = operands(instruction, row, 3)
    count, size, coarse = numbers(instruction, 3)
    keys = array_at(keys_at, np.int64, (count,))
    first = array_at(first_at, np.float32, (count, size))
    second = array_at(second_at, np.float32, (count, size))
    fill_uniforms(keys, coarse != 0, first, second)
    return DONE
