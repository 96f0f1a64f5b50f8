"""Holding a program's results to those of eager torch."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rollick.engines.fused.graph import Value
from rollick.errors import RollickError
from rollick.kernels.program import Linked
from rollick.spaces.tree import Array

Results = Mapping[str, Array]

_SHARE, _FLOOR = 5e-4, 1e-6
_JITTERED_RUNS, _MARGIN = 24, 4


def keep(value: Value) -> Value:
    """Have a program keep `value` to its end, for `read`."""
    if value.buffer.is_outside:
        value = value.graph.filled(value.shape, value)
    if value.buffer.array is None and value.buffer.port is None:
        value.buffer.port = "kept", id(value.buffer)
    return value


def read(linked: Linked, value: Value) -> Array:
    """A copy of a value that was kept, after a run."""
    if not value.size:
        return np.zeros(value.shape, np.float32)
    memory = linked.port(value.buffer.port)[0] if value.buffer.array is None else value.buffer.array
    return as_strided(memory[value.offset :], value.shape, [4 * stride for stride in value.strides]).copy()


def _gap(a: Array, b: Array) -> float:
    """The largest difference. Equal infinities have none, and a NaN on one side is infinitely far."""
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max(initial=0))


def mismatch(found: Results, expected: Results, jittered: Callable[[np.random.Generator], Results]) -> str | None:
    """How a program's results differ from torch's, in words, or None if rounding explains it.

    Rounding may move a result far, as at a kink, or where terms cancel. So a difference passes if torch's own results
    move about as far when `jittered` runs it with other last bits.
    """
    shapes = [{name: np.shape(array) for name, array in results.items()} for results in (found, expected)]
    if shapes[0] != shapes[1]:
        odd = sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()})
        return f"only one of them has {odd[0]}, or its shapes differ"
    gaps = {}
    for name, array in expected.items():
        sizes = np.abs(array[np.abs(array) < 1e29])  # an illegal option's logit sets no scale
        if (gap := _gap(found[name], array)) > _FLOOR + _SHARE * sizes.max(initial=0):
            gaps[name] = gap
    for seed in range(_JITTERED_RUNS):
        if not gaps:
            return None
        moved = jittered(np.random.default_rng(seed))
        gaps = {name: gap for name, gap in gaps.items() if gap > _MARGIN * _gap(moved[name], expected[name])}
    for name, gap in gaps.items():
        return f"{name} differs by {gap:.3g}, where its largest entry is {np.abs(expected[name]).max():.3g}"
    return None


def mismatch_error(what: str, difference: str) -> RollickError:
    return RollickError(
        f"The compiled {what} doesn't agree with torch: {difference}. Either it reads something in Python that has "
        "changed unseen, such as the time, or this is a fault in Rollick. Use engine='torch'."
    )
