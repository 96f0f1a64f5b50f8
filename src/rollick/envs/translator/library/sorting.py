"""Sorting, heaps and bisection."""

import bisect
import heapq
from typing import Any

from rollick.envs.translator.library.primitives import any_order, item, length, new, push, set_item
from rollick.envs.translator.library.registry import has_effects, replaces


def sorted_list(items: Any, key: Any, reverse: Any) -> Any:
    """A new list in order, by a merge sort. Equal items keep their order."""
    values = list(any_order(items) if key is None else items)
    keys = values if key is None else [key(value) for value in values]
    n = length(values)
    order = list(range(n))
    merged = list(range(n))
    width = 1
    while width < n:
        for start in range(0, n, 2 * width):
            _merge(keys, order, merged, start, min(start + width, n), min(start + 2 * width, n), reverse)
        order, merged = merged, order
        width *= 2
    made = new(list)
    for i in order:
        push(made, item(values, i))
    return made


def _merge(keys: Any, order: Any, merged: Any, start: int, middle: int, end: int, reverse: Any) -> None:
    left = start
    right = middle
    for place in range(start, end):
        takes_right = left == middle
        if not takes_right and right < end:
            earlier = item(keys, item(order, left))
            later = item(keys, item(order, right))
            takes_right = bool(earlier < later if reverse else later < earlier)
        set_item(merged, place, item(order, right if takes_right else left))
        right += takes_right
        left += not takes_right


@replaces(sorted)
def _sorted(items: Any, *, key: Any = None, reverse: Any = False) -> Any:
    return sorted_list(items, key, reverse)


def _bisect(a: Any, x: Any, lo: Any, hi: Any, key: Any, to_right: bool) -> Any:
    low = int(lo)
    high = len(a) if hi is None else int(hi)
    if low < 0:
        raise ValueError("lo must be non-negative")
    while low < high:
        middle = (low + high) // 2
        probe = a[middle] if key is None else key(a[middle])
        if (not x < probe) if to_right else probe < x:
            low = middle + 1
        else:
            high = middle
    return low


@replaces(bisect.bisect_right)
def _bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _bisect(a, x, lo, hi, key, to_right=True)


@replaces(bisect.bisect_left)
def _bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _bisect(a, x, lo, hi, key, to_right=False)


@replaces(bisect.insort_right)
@has_effects
def _insort_right(a: Any, x: Any, *, key: Any = None) -> None:
    a.insert(_bisect_right(a, x if key is None else key(x), key=key), x)


@replaces(bisect.insort_left)
@has_effects
def _insort_left(a: Any, x: Any, *, key: Any = None) -> None:
    a.insert(_bisect_left(a, x if key is None else key(x), key=key), x)


# A heap's list is visible, so these make the same moves as `heapq`: down to a leaf first, and then up.


def _rise(heap: Any, top: int, position: int) -> None:
    while position > top and heap[position] < heap[(position - 1) // 2]:
        parent = (position - 1) // 2
        heap[position], heap[parent] = heap[parent], heap[position]
        position = parent


def _sink(heap: Any, top: int) -> None:
    position = top
    while (child := 2 * position + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[position], heap[child] = heap[child], heap[position]
        position = child
    _rise(heap, top, position)


@replaces(heapq.heappush)
@has_effects
def _heappush(heap: Any, value: Any) -> None:
    heap.append(value)
    _rise(heap, 0, len(heap) - 1)


@replaces(heapq.heappop)
@has_effects
def _heappop(heap: Any) -> Any:
    last = heap.pop()
    if not heap:
        return last
    least = heap[0]
    heap[0] = last
    _sink(heap, 0)
    return least


@replaces(heapq.heapify)
@has_effects
def _heapify(heap: Any) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top)


@replaces(heapq.nsmallest)
def _nsmallest(n: Any, items: Any, key: Any = None) -> Any:
    return sorted_list(items, key, reverse=False)[: max(n, 0)]


@replaces(heapq.nlargest)
def _nlargest(n: Any, items: Any, key: Any = None) -> Any:
    return sorted_list(items, key, reverse=True)[: max(n, 0)]
