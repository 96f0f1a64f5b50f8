"""Made-up rows, on which a policy or a loss can be traced before there are real ones."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED
from rollick.spaces.tree import Array, Leaf


def made_up_rows(layout: Layout, count: int, masked: bool) -> tuple[Table, Array]:
    """A table of that many streams of two steps, with every option legal, and the first row of each."""
    table = Table.empty(Layout(replace(layout.spec, masked=masked), layout.extras), count, 2, 0)
    generator = np.random.default_rng(0)
    for name in ("obs", "action"):
        for leaf, column in zip(table.layout.columns[name].tree.leaves, table.leaves(name), strict=True):
            column[:] = _sample(leaf, len(column), generator)
    if masked:
        table["mask"][:] = True
    table["_state"][:] = CLOSED
    table["_final"][:] = -1
    table["_key"][:] = np.arange(2 * count) // 2
    table["t"][:] = table["_position"][:] = np.arange(2 * count) % 2
    return table, np.arange(0, 2 * count, 2)


def _sample(leaf: Leaf, count: int, generator: np.random.Generator) -> Array:
    shares = generator.random((count, *leaf.shape), np.float32)
    if isinstance(leaf.space, spaces.Box):
        low, high = leaf.space.low.astype(np.float64), leaf.space.high.astype(np.float64)
        near = np.clip(0, low, high)
        low, high = np.maximum(low, near - 2), np.minimum(high, near + 2)
        return low + shares * (high - low)  # type: ignore[no-any-return]
    starts, sizes = np.reshape(leaf.categories(), (*leaf.shape, 2)).transpose(-1, *range(len(leaf.shape)))
    return starts + np.floor(shares * sizes).astype(np.int64)  # type: ignore[no-any-return]
