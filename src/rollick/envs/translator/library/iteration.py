"""`zip`, `enumerate`, `sum`, `max` and the other functions that go through items, `itertools` included."""

import functools
import itertools
import math
import operator
import sys
from typing import Any, NamedTuple

from rollick.envs.translator.library.maths import rounded_off
from rollick.envs.translator.library.primitives import any_order, is_static, iterable
from rollick.envs.translator.library.registry import replaces
from rollick.envs.translator.refusals import LimitError

_COMPENSATED = (int, float) if sys.version_info >= (3, 14) else (float,)  # by `sum`


class _Zip(NamedTuple):
    parts: Any

    def __len__(self) -> Any:
        n = len(self.parts[0])
        for part in self.parts[1:]:
            n = len(part) if len(part) < n else n
        return n

    def __getitem__(self, i: Any) -> Any:
        return tuple(part[i] for part in self.parts)


class _Enumeration(NamedTuple):
    items: Any
    first: Any

    def __len__(self) -> Any:
        return len(self.items)

    def __getitem__(self, i: Any) -> Any:
        return self.first + i, self.items[i]


class _Reversal(NamedTuple):
    items: Any
    n: int

    def __len__(self) -> Any:
        return self.n

    def __getitem__(self, i: Any) -> Any:
        return self.items[self.n - 1 - i]


class _Mapped(NamedTuple):
    function: Any
    arguments: Any

    def __len__(self) -> Any:
        return len(self.arguments)

    def __getitem__(self, i: Any) -> Any:
        return self.function(*self.arguments[i])


class Rows(NamedTuple):
    """The arguments of `zip(*rows)`, where their number isn't a constant."""

    rows: Any


def _columns(rows: Any, strict: bool) -> Any:
    lengths = [len(row) for row in rows]
    if strict and any(length != lengths[0] for length in lengths):
        raise ValueError("zip() has arguments of different lengths")
    return [tuple([row[i] for row in rows]) for i in range(min(lengths, default=0))]


@replaces(zip)
def _zip(*given: Any, strict: bool = False) -> Any:
    if not given:
        return ()
    if isinstance(given[0], Rows):
        return _columns([iterable(row) for row in given[0].rows], strict)
    parts = tuple(iterable(part) for part in given)
    if strict and any(len(part) != len(parts[0]) for part in parts):
        raise ValueError("zip() has arguments of different lengths")
    together = _Zip(parts)
    if all(is_static(part) for part in parts):
        return tuple(together[i] for i in range(len(together)))
    return together


@replaces(enumerate)
def _enumerate(items: Any, start: Any = 0) -> Any:
    numbered = _Enumeration(iterable(items), operator.index(start))
    return tuple(numbered[i] for i in range(len(numbered))) if is_static(numbered.items) else numbered


@replaces(reversed)
def _reversed(items: Any) -> Any:
    inner = iterable(items)
    if isinstance(inner, range):
        return range(inner.start + (len(inner) - 1) * inner.step, inner.start - inner.step, -inner.step)
    return inner[::-1] if is_static(inner) else _Reversal(inner, len(inner))


@replaces(map)
def _map(function: Any, *given: Any) -> Any:
    return _Mapped(function, zip(*given, strict=False))


def first_of(items: Any, *default: Any) -> Any:
    """`next(iter(items), *default)`."""
    inner = iterable(items)
    if len(inner) > 0:
        return inner[0]
    if default:
        return default[0]
    raise StopIteration


@replaces(filter)
def _filter(function: Any, items: Any) -> Any:
    return [each for each in items if (each if function is None else function(each))]


def _plain_sum(items: Any, start: Any = 0) -> Any:
    for each in any_order(items):
        start = start + each
    return start


def _compensated_sum(items: Any, start: Any = 0) -> Any:
    """Python's `sum` since 3.12. Until it meets a number that isn't its own, it makes up for what floats round off."""
    total = start
    lost = 0.0
    is_pythons = type(start) is int or type(start) is float
    for each in any_order(items):
        if is_pythons and not (type(each) is float or isinstance(each, int)):
            is_pythons = False
            total = _made_up(total, lost)
            lost = 0.0
        if is_pythons and isinstance(total, float) and isinstance(each, _COMPENSATED):
            lost += rounded_off(total, each)
        total = total + each
    return _made_up(total, lost)


def _made_up(total: Any, lost: float) -> Any:
    if isinstance(total, float) and lost != 0 and math.isfinite(lost):
        return total + lost
    return total


replaces(sum)(_compensated_sum if sys.version_info >= (3, 12) else _plain_sum)


@replaces(any)
def _any(items: Any) -> Any:
    return any(each for each in any_order(items))


@replaces(all)
def _all(items: Any) -> Any:
    return all(each for each in any_order(items))


def _extreme(given: Any, key: Any, others: Any, beats: Any) -> Any:
    items = given[0] if len(given) == 1 else given
    inner = any_order(items) if key is None else iterable(items)
    if len(inner) == 0:
        if "default" in others:
            return others["default"]
        raise ValueError("min() or max() of an empty sequence")
    best = inner[0]
    best_key = None if key is None else key(best)
    for i in tuple(range(1, len(inner))) if is_static(inner) else range(1, len(inner)):
        each = inner[i]
        if key is None:
            if beats(each, best):
                best = each
        else:
            each_key = key(each)
            if beats(each_key, best_key):
                best = each
                best_key = each_key
    return best


replaces(max)(lambda *given, key=None, **others: _extreme(given, key, others, operator.gt))
replaces(min)(lambda *given, key=None, **others: _extreme(given, key, others, operator.lt))


@replaces(functools.reduce)
def _reduce(function: Any, items: Any, *initial: Any) -> Any:
    values = [*initial, *items]
    result = values[0]
    for each in values[1:]:
        result = function(result, each)
    return result


class _Chain(NamedTuple):
    parts: Any
    items: Any

    def __len__(self) -> Any:
        if sum(len(part) for part in self.parts) != len(self.items):
            raise LimitError("a list changes its length while a loop goes through an itertools.chain of it")
        return len(self.items)

    def __getitem__(self, i: Any) -> Any:
        return self.items[i]


@replaces(itertools.chain)
def _chain(*parts: Any) -> Any:
    return _Chain(parts, [each for part in parts for each in part])


replaces(itertools.chain.from_iterable)(lambda parts: [each for part in parts for each in part])
replaces(itertools.islice)(lambda items, *bounds: list(items)[slice(*bounds)])
replaces(itertools.repeat)(lambda value, times: [value] * times)
replaces(itertools.pairwise)(lambda items: zip(items, list(items)[1:], strict=False))


@replaces(itertools.accumulate)
def _accumulate(items: Any, func: Any = operator.add) -> Any:
    totals: list[Any] = []
    for each in items:
        totals.append(func(totals[-1], each) if totals else each)
    return totals


@replaces(itertools.product)
def _product(*given: Any, repeat: int = 1) -> Any:
    parts = given * repeat
    if len(parts) == 1:
        return [(each,) for each in parts[0]]
    return [(*front, last) for front in _product(*parts[:-1]) for last in parts[-1]]


def _positions(n: int, r: int, are_rising: bool) -> Any:
    if r == 1:
        return [(i,) for i in range(n)]
    shorter = _positions(n, r - 1, are_rising)
    return [(*front, i) for front in shorter for i in range(front[-1] + 1 if are_rising else 0, n) if i not in front]


def _selections(items: Any, r: int, are_rising: bool) -> Any:
    values = list(items)
    return [tuple(values[i] for i in chosen) for chosen in _positions(len(values), r, are_rising)]


replaces(itertools.combinations)(lambda items, r: _selections(items, r, are_rising=True))
replaces(itertools.permutations)(lambda items, r: _selections(items, r, are_rising=False))
