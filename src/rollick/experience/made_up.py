"""Made-up rows, on which a policy or a loss can be traced before there are real ones."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rollick.experience.layout import Layout
from rollick.experience.table import Table
from rollick.kernels.records import CLOSED, NO_FINAL
from rollick.spaces.spec import CENTRAL_STATE
from rollick.spaces.tree import Array, Leaf

_STEPS = 2  # of each stream
_REACH = 2  # how far a made-up number may be from the point of its space that is nearest to zero


def made_up_rows(layout: Layout, count: int, masked: bool) -> tuple[Table, Array]:
    """A table of that many streams of two steps, with every option legal, and the first row of each."""
    layout = Layout(replace(layout.spec, masked=masked), layout.extras)
    table = Table.empty(layout, streams=count, capacity=_STEPS, history=0)
    generator = np.random.default_rng(0)
    names = ["obs", "action"]
    if layout.spec.state is not None:
        names.append(CENTRAL_STATE)
    for name in names:
        for leaf, column in zip(table.layout.columns[name].tree.leaves, table.leaves(name), strict=True):
            column[:] = _sample(leaf, len(column), generator)
    if masked:
        table["mask"][:] = True
    table["_state"][:] = CLOSED
    table["_final"][:] = NO_FINAL
    streams, steps = np.divmod(np.arange(count * _STEPS), _STEPS)
    table["_key"][:] = streams
    table["t"][:] = steps
    table["_position"][:] = steps
    return table, np.arange(0, count * _STEPS, _STEPS)


def _sample(leaf: Leaf, count: int, generator: np.random.Generator) -> Array:
    """That many random values within the limits of a leaf's space."""
    shares = generator.random((count, *leaf.shape), np.float32)
    if isinstance(leaf.space, spaces.Box):
        low = leaf.space.low.astype(np.float64)
        high = leaf.space.high.astype(np.float64)
        nearest = np.clip(0, low, high)
        low = np.maximum(low, nearest - _REACH)
        high = np.minimum(high, nearest + _REACH)
        return np.asarray(low + shares * (high - low))
    starts, sizes = np.moveaxis(np.reshape(leaf.categories(), (*leaf.shape, 2)), -1, 0)
    return np.asarray(starts + np.floor(shares * sizes).astype(np.int64))
