"""Stored actions, as environments take them. `ActionSpec.clip` is the NumPy definition."""

from typing import Any

import numpy as np

from rollick.kernels.binding import unpack
from rollick.kernels.jit import kernel
from rollick.kernels.pointers import address_of, load, store
from rollick.kernels.records import record
from rollick.spaces.tree import Array


@kernel
def clip_rows(packed: Any, rows: Array, out: Array) -> None:
    """Fill `out` `[B, reals]` with the float32 actions of `rows`. It is bound to the records, the actions' offset in
    them, and their bounds `[2, reals]`."""
    records, offset, bounds = unpack(packed)
    n_reals = bounds.shape[1]
    for i in range(len(rows)):
        at, target = record(records, rows[i]) + offset, address_of(out) + 4 * i * n_reals
        for j in range(n_reals):
            store(target + 4 * j, np.float32, min(max(load(at + 4 * j, np.float32), bounds[0, j]), bounds[1, j]))
