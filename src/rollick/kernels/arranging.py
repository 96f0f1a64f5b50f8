"""The operations that move elements about: strided copies, conversions, and indexing."""

import numpy as np

from rollick.kernels import simd
from rollick.kernels.instructions import BAD_INDEX, DONE, numbers, operands, operation
from rollick.kernels.jit import inlined
from rollick.kernels.pointers import floats, load, load_number, store
from rollick.kernels.product import transpose
from rollick.kernels.simd import SHORT

COPY_AXES = 4


@inlined
def _run(target: int, target_step: int, source: int, source_step: int, size: int, adds: int) -> None:
    """Copy `size` floats, or add them to those that are there."""
    i = 0
    if target_step == 1 and size >= SHORT and source_step <= 1:
        if adds:
            while source_step and i + SHORT <= size:
                simd.add_vectors(target + 4 * i, target + 4 * i, source + 4 * i)
                i += SHORT
        else:
            while i < size:
                i = min(i, size - SHORT)  # the last vector overlaps the one before
                if source_step:
                    simd.copy_vector(target + 4 * i, source + 4 * i)
                else:
                    simd.fill_vector(target + 4 * i, source)
                i += SHORT
    target, source = target + 4 * i * target_step, source + 4 * i * source_step
    while i < size:
        value = load(source, np.float32)
        store(target, np.float32, load(target, np.float32) + value if adds else value)
        target, source, i = target + 4 * target_step, source + 4 * source_step, i + 1


@operation
def copy(at: int, row: int, n_rows: int, step: int) -> int:
    """Copy an array of COPY_AXES axes between any strides, or add it to what is there."""
    out, source = operands(at, row, 2)
    n0, n1, n2, n3, out0, out1, out2, out3, source0, source1, source2, source3, adds = numbers(at, 13)
    transposes = out3 == 1 and source2 == 1 and source3 > 1 and min(n2, n3) >= 8 and not adds
    for i in range(n0):
        for j in range(n1):
            target, here = out + 4 * (i * out0 + j * out1), source + 4 * (i * source0 + j * source1)
            if transposes:
                transpose(here, source3, target, out2, n3, n2)
                continue
            for k in range(n2):
                _run(target + 4 * k * out2, out3, here + 4 * k * source2, source3, n3, adds)
    return DONE


@operation
def convert(at: int, row: int, n_rows: int, step: int) -> int:
    """Make floats of a contiguous array of the type that `code` names."""
    out, source = operands(at, row, 2)
    size, code = numbers(at, 2)
    results = floats(out, size)
    for i in range(size):
        results[i] = load_number(source, code, i)
    return DONE


TAKE, PUT, PUT_ADDING = range(3)


@operation
def index(at: int, row: int, n_rows: int, step: int) -> int:
    """For each of `groups` groups, move `count` runs of `size` floats between a list and their places in an array.

    A place is the float at which a run begins within its group's `extent` floats. It is NaN for a bad index.
    """
    array, runs, places = operands(at, row, 3)
    mode, groups, count, size, extent = numbers(at, 5)
    all_places = floats(places, groups * count)
    for group in range(groups):
        for i in range(group * count, (group + 1) * count):
            if not 0 <= all_places[i] <= extent - size:
                return BAD_INDEX
            place, run = array + 4 * (group * extent + int(all_places[i])), runs + 4 * i * size
            target, source = (run, place) if mode == TAKE else (place, run)
            _run(target, 1, source, 1, size, mode == PUT_ADDING)
    return DONE
