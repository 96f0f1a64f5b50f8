"""Stored actions, as environments take them. `ActionSpec.clip` is the NumPy definition."""

import numpy as np

from rollick.kernels.attaching import Packed, unpack
from rollick.kernels.heads import HIGH, LOW
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import address_of, load, store
from rollick.kernels.records import record
from rollick.spaces.tree import Array


@kernel
def clip_rows(packed: Packed, rows: Array, out: Array) -> None:
    """Fill the contiguous `out` `[B, reals]` with the float32 actions of `rows` `[B]`, clipped to their limits.

    The kernel is attached to the records, the actions' byte offset in a record, and the limits `[2, reals]`.
    """
    records, offset, limits = unpack(packed)
    n_reals = limits.shape[1]
    for i in range(len(rows)):
        action_at = record(records, rows[i]) + offset
        target = address_of(out) + 4 * i * n_reals
        for j in range(n_reals):
            action = load(action_at + 4 * j, np.float32)
            store(target + 4 * j, np.float32, min(max(action, limits[LOW, j]), limits[HIGH, j]))
