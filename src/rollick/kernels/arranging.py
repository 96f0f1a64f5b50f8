"""The operations that move elements about: strided copies, conversions, and indexing."""

import numpy as np

from rollick.kernels import simd
from rollick.kernels.instructions import BAD_INDEX, DONE, numbers, operands, operation
from rollick.kernels.jit import inlined
from rollick.kernels.pointers import Address, floats, load, load_number, store
from rollick.kernels.product import transpose
from rollick.kernels.simd import VECTOR_FLOATS

COPY_AXES = 4
"""How many axes `copy` has."""

# The modes of `index`: from the array to the runs, from the runs to the array, and adding them to the array.
TAKE, PUT, PUT_ADDING = range(3)


@inlined
def _copy_run(target: Address, target_step: int, source: Address, source_step: int, size: int, adds: int) -> None:
    """Copy `size` floats between two strides, or with `adds` add them to those that are there."""
    i = 0
    if target_step == 1 and size >= VECTOR_FLOATS and source_step <= 1:
        if adds:
            while source_step and i + VECTOR_FLOATS <= size:
                simd.add_vectors(target + 4 * i, target + 4 * i, source + 4 * i)
                i += VECTOR_FLOATS
        else:
            while i < size:
                i = min(i, size - VECTOR_FLOATS)  # the last vector overlaps the one before
                if source_step:
                    simd.copy_vector(target + 4 * i, source + 4 * i)
                else:
                    simd.fill_vector(target + 4 * i, source)
                i += VECTOR_FLOATS
    # What the vectors left over goes one float at a time.
    target = target + 4 * i * target_step
    source = source + 4 * i * source_step
    while i < size:
        value = load(source, np.float32)
        if adds:
            value = load(target, np.float32) + value
        store(target, np.float32, value)
        target = target + 4 * target_step
        source = source + 4 * source_step
        i += 1


@operation
def copy(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Copy an array of COPY_AXES axes between any strides, or add it to what is there.

    Operands: `out` and `source`, both `[n0, n1, n2, n3]`.
    Numbers: that shape, the strides of `out`, the strides of `source`, and whether to add.
    """
    out, source = operands(instruction, row, 2)
    (
        n0, n1, n2, n3,
        out0, out1, out2, out3,
        source0, source1, source2, source3,
        adds,
    ) = numbers(instruction, 13)  # fmt: skip
    transposes = out3 == 1 and source2 == 1 and source3 > 1 and min(n2, n3) >= 8 and not adds
    for i in range(n0):
        for j in range(n1):
            out_matrix = out + 4 * (i * out0 + j * out1)
            source_matrix = source + 4 * (i * source0 + j * source1)
            if transposes:
                transpose(source=source_matrix, source_row=source3, target=out_matrix, target_row=out2, m=n3, n=n2)
                continue
            for k in range(n2):
                out_run = out_matrix + 4 * k * out2
                source_run = source_matrix + 4 * k * source2
                _copy_run(target=out_run, target_step=out3, source=source_run, source_step=source3, size=n3, adds=adds)
    return DONE


@operation
def convert(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Convert a contiguous array of another type to float32.

    Operands: `out` and `source`, both `[size]`.
    Numbers: `size`, and the type code of `source`.
    """
    out, source = operands(instruction, row, 2)
    size, type_code = numbers(instruction, 2)
    results = floats(out, size)
    for i in range(size):
        results[i] = load_number(source, type_code, i)
    return DONE


@operation
def index(instruction: Address, row: int, n_rows: int, step: int) -> int:
    """Gather runs of floats from an array, or scatter them into it. Returns BAD_INDEX for a run that isn't inside.

    Operands: `array` `[groups, extent]`, `runs` `[groups, count, size]` and `places` `[groups, count]`. A place is the
    float at which a run begins within its group's part of the array. It is NaN for a bad index.
    Numbers: the mode, which is TAKE, PUT or PUT_ADDING, and those sizes.
    """
    array, runs, places_at = operands(instruction, row, 3)
    mode, groups, count, size, extent = numbers(instruction, 5)
    places = floats(places_at, groups * count)
    for group in range(groups):
        for i in range(group * count, (group + 1) * count):
            if not 0 <= places[i] <= extent - size:
                return BAD_INDEX
            in_array = array + 4 * (group * extent + int(places[i]))
            in_runs = runs + 4 * i * size
            target = in_runs if mode == TAKE else in_array
            source = in_array if mode == TAKE else in_runs
            _copy_run(target=target, target_step=1, source=source, source_step=1, size=size, adds=mode == PUT_ADDING)
    return DONE
