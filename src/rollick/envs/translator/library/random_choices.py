"""NumPy's `choice`, `shuffle` and `permutation`."""

import bisect
import math
from typing import Any

import numpy as np

from rollick.envs.translator.library.array_primitives import element, set_element
from rollick.envs.translator.library.random_bits import Bits
from rollick.envs.translator.library.random_formulas import Source
from rollick.envs.translator.library.random_integers import index_below
from rollick.envs.translator.library.registry import has_effects, unsupported
from rollick.spaces.tree import Array

# A `Generator` shuffles a population that is larger than this, if the sample is more than a small share of it.
_LARGE_POPULATION = 10_000


@has_effects
def shuffle(bits: Bits, items: Any) -> None:
    """Shuffle a list, or an array along its first axis."""
    for i in range(len(items) - 1, 0, -1):
        j = index_below(bits, i + 1, masks=True)
        held = items[j]
        if isinstance(items, np.ndarray) and items.ndim > 1:
            held = held.copy()
        items[j] = items[i]
        items[i] = held


@has_effects
def permutation(bits: Bits, items: Any) -> Any:
    """A shuffled copy of `items` as an array, or a shuffled range if it is a number."""
    if isinstance(items, (int, np.integer)):
        order = np.arange(items)
        shuffle(bits, order)
        return order
    array = np.asarray(items)
    return array[permutation(bits, len(array))]


def _checked_weights(p: Any, count: int) -> Array:
    """A copy of the probabilities as float64."""
    tolerance = math.sqrt(np.finfo(np.float64).eps)
    if isinstance(p, np.ndarray) and p.dtype.kind == "f":
        tolerance = float(np.sqrt(np.finfo(p.dtype).eps))
    weights = np.array(p, np.float64)
    if weights.ndim != 1:
        raise ValueError("p must be 1-dimensional")
    if weights.size != count:
        raise ValueError("a and p must have same size")
    total = 0.0
    for i in range(count):
        weight = float(element(weights, i))
        if math.isnan(weight):
            raise ValueError("Probabilities contain NaN")
        if weight < 0:
            raise ValueError("Probabilities are not non-negative")
        total += weight
    if abs(total - 1.0) > tolerance:
        raise ValueError("Probabilities do not sum to 1")
    return weights


def _accumulate(weights: Array) -> Array:
    """Turn weights into their cumulative distribution, in place."""
    for i in range(1, weights.size):
        set_element(weights, i, element(weights, i - 1) + element(weights, i))
    for i in range(weights.size):
        set_element(weights, i, element(weights, i) / element(weights, weights.size - 1))
    return weights


@has_effects
def _weighted_without_replacement(bits: Bits, weights: Array, chosen: Array) -> None:
    if np.count_nonzero(weights) < chosen.size:
        raise ValueError("Fewer non-zero entries in p than size")
    n_found = 0
    while n_found < chosen.size:
        cumulative = _accumulate(weights.copy())
        for _ in range(chosen.size - n_found):
            index = bisect.bisect_right(cumulative, bits.next_double())
            if weights[index] > 0:
                weights[index] = 0.0
                set_element(chosen, n_found, index)
                n_found += 1


@has_effects
def _shuffle_tail(bits: Bits, indices: Array, first: int) -> None:
    """Give the places from `first` on their entries of a shuffle."""
    for i in range(indices.size - 1, max(first, 1) - 1, -1):
        j = index_below(bits, i + 1, masks=False)
        held = element(indices, j)
        set_element(indices, j, element(indices, i))
        set_element(indices, i, held)


@has_effects
def _without_replacement(source: Source, count: int, chosen: Array, shuffles: bool) -> None:
    n_left_out = count - chosen.size
    if source.is_legacy:
        order = permutation(source.bits, count)
        for i in range(chosen.size):
            set_element(chosen, i, element(order, i))
    elif count > _LARGE_POPULATION and chosen.size > count // (50 if shuffles else 20):
        order = np.arange(count)
        _shuffle_tail(source.bits, order, n_left_out)
        for i in range(chosen.size):
            set_element(chosen, i, element(order, n_left_out + i))
    else:
        _floyd(source.bits, n_left_out, chosen)
        if shuffles:
            _shuffle_tail(source.bits, chosen, 1)


@has_effects
def _floyd(bits: Bits, n_left_out: int, chosen: Array) -> None:
    """Sample without replacement as Bentley and Floyd (1987) do."""
    taken = set()
    for i in range(chosen.size):
        index = index_below(bits, n_left_out + i + 1, masks=False)
        if index in taken:
            index = n_left_out + i
        taken.add(index)
        set_element(chosen, i, index)


@has_effects
def _indices(source: Source, count: int, size: Any, replace: bool, p: Any, shuffles: bool) -> Array:
    chosen = np.empty(size, np.int64)
    if count <= 0 and chosen.size > 0:
        raise ValueError("a cannot be empty unless no samples are taken")
    if not replace and chosen.size > count:
        raise ValueError("Cannot take a larger sample than population when replace is False")
    if p is None:
        if replace:
            for i in range(chosen.size):
                set_element(chosen, i, index_below(source.bits, count, source.is_legacy))
        else:
            _without_replacement(source, count, chosen, shuffles)
    elif replace:
        cumulative = _accumulate(_checked_weights(p, count))
        for i in range(chosen.size):
            set_element(chosen, i, bisect.bisect_right(cumulative, source.bits.next_double()))
    else:
        _weighted_without_replacement(source.bits, _checked_weights(p, count), chosen)
    return chosen


@has_effects
def _index(source: Source, count: int, replace: bool, p: Any, shuffles: bool) -> int:
    if p is None and replace and count > 0:
        return index_below(source.bits, count, source.is_legacy)
    return int(_indices(source, count, 1, replace, p, shuffles)[0])


def _is_numeric(item: Any) -> bool:
    return isinstance(item, (int, float, np.number, np.bool_, tuple, list, np.ndarray))


def _as_array_element(item: Any) -> Any:
    """A string or another object as it comes out of an array."""
    if type(item) is str or type(item) is np.str_:
        return np.str_(item)
    if isinstance(item, (str, bytes)) or _is_numeric(item):
        unsupported(
            "NumPy's choice among values that it would convert to text or keep as mixed objects",
            "Draw an index, as in `items[rng.choice(len(items))]`.",
        )
    return item


@has_effects
def choice(source: Source, a: Any, size: Any, replace: bool, p: Any, shuffles: bool) -> Any:
    """What `choice` of a `Generator` or a `RandomState` returns."""
    if isinstance(a, (int, np.integer)):
        if size is None:
            return _index(source, int(a), replace, p, shuffles)
        return _indices(source, int(a), size, replace, p, shuffles)
    if isinstance(a, (float, np.floating, str, dict, set)):
        raise ValueError("a must be a sequence or an integer")
    if size is None and isinstance(a, range):
        return np.int64(a[_index(source, len(a), replace, p, shuffles)])
    if size is None and isinstance(a, (list, tuple)):
        if len(a) == 0:
            raise ValueError("a cannot be empty unless no samples are taken")
        if not _is_numeric(a[0]):
            return _as_array_element(a[_index(source, len(a), replace, p, shuffles)])
    population = np.asarray(a)
    if source.is_legacy and population.ndim != 1:
        raise ValueError("a must be 1-dimensional")
    if size is not None:
        return population[_indices(source, len(population), size, replace, p, shuffles)]
    item = population[_index(source, len(population), replace, p, shuffles)]
    return item.copy() if population.ndim > 1 else item
