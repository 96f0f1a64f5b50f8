"""Holding a program's results to those of eager torch."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rollick.engines.fused.graph import Value
from rollick.engines.fused.ops import FLOAT_BYTES
from rollick.errors import RollickError
from rollick.kernels.program import LinkedProgram
from rollick.spaces.tree import Array

Results = Mapping[str, Array]

_RELATIVE_TOLERANCE = 5e-4  # of a result's largest entry
_ABSOLUTE_TOLERANCE = 1e-6
_LARGEST_SCALE = 1e29  # an illegal option's logit is beyond this, and sets no scale
_JITTERED_RUNS = 24
_JITTER_MARGIN = 4  # how many times as far as a jittered run a program may be from torch


def keep(value: Value) -> Value:
    """Have a program keep `value` to its end, and return the value to give to `read`."""
    if value.buffer.is_outside:
        value = value.graph.filled(value.shape, value)
    if value.buffer.array is None and value.buffer.port is None:
        value.buffer.port = "kept", id(value.buffer)
    return value


def read(linked: LinkedProgram, value: Value) -> Array:
    """A copy of a value that was kept, after a run."""
    if not value.size:
        return np.zeros(value.shape, np.float32)
    memory = linked.port(value.buffer.port)[0] if value.buffer.array is None else value.buffer.array
    strides = [FLOAT_BYTES * stride for stride in value.strides]
    return as_strided(memory[value.offset :], value.shape, strides).copy()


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
    found_shapes = {name: np.shape(array) for name, array in found.items()}
    expected_shapes = {name: np.shape(array) for name, array in expected.items()}
    if found_shapes != expected_shapes:
        name, _ = min(found_shapes.items() ^ expected_shapes.items())
        return f"only one of them has {name}, or its shapes differ"
    gaps = {}
    for name, array in expected.items():
        scale = np.abs(array[np.abs(array) < _LARGEST_SCALE]).max(initial=0)
        gap = _gap(found[name], array)
        if gap > _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * scale:
            gaps[name] = gap
    for seed in range(_JITTERED_RUNS):
        if not gaps:
            break
        moved = jittered(np.random.default_rng(seed))
        gaps = {name: gap for name, gap in gaps.items() if gap > _JITTER_MARGIN * _gap(moved[name], expected[name])}
    if not gaps:
        return None
    name, gap = next(iter(gaps.items()))
    return f"{name} differs by {gap:.3g}, where its largest entry is {np.abs(expected[name]).max():.3g}"


def mismatch_error(what: str, difference: str) -> RollickError:
    """The error for a compiled "policy" or "update" that failed its check. `difference` is from `mismatch`."""
    return RollickError(
        f"The compiled {what} doesn't agree with torch: {difference}. Either it reads something in Python that has "
        "changed unseen, such as the time, or this is a fault in Rollick. Use engine='torch'."
    )
