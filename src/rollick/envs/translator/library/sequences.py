"""Tuples, lists, deques, ranges and slices."""

import datetime
import operator
from collections import deque
from typing import Any

from rollick.envs.translator.library.numbers import NUMBERS, fail_at
from rollick.envs.translator.library.primitives import (
    extra,
    fields,
    frozen,
    is_constant,
    is_static,
    item,
    iterable,
    length,
    new,
    push,
    record,
    remove_at,
    set_item,
    set_length,
)
from rollick.envs.translator.library.registry import has_effects, methods_of, replaces
from rollick.envs.translator.library.sorting import sorted_list
from rollick.envs.translator.refusals import LimitError

_MOST_ITEMS = 1 << 26


def are_equal(a: Any, b: Any) -> Any:
    """How containers compare their items: an object is taken to equal itself."""
    if isinstance(a, (NUMBERS, tuple, str, datetime.date, datetime.timedelta)):
        return bool(a == b)
    return a is b or bool(a == b)


def has_member(items: Any, member: Any) -> bool:
    """`member in items`, by going through them."""
    for each in items:  # noqa: SIM110 - a loop gives less code
        if are_equal(each, member):
            return True
    return False


def _position(items: Any, index: Any) -> Any:
    given = operator.index(index)
    position = given + length(items) if given < 0 else given
    if not 0 <= position < length(items):
        fail_at(given, length(items))
    return position


@replaces(list)
def to_list(items: Any = ()) -> Any:
    made = new(list)
    for each in items:
        push(made, each)
    return made


@replaces(tuple)
def to_tuple(items: Any = ()) -> Any:
    inner = iterable(items)
    if type(inner) is tuple:
        return inner
    if type(inner) is not list and is_constant(len(inner)) and len(inner) <= 32:
        return tuple(inner[i] for i in range(len(inner)))  # this form has a known length
    return frozen(inner if type(inner) is list else to_list(inner))


@has_effects
def extend(items: Any, more: Any) -> None:
    """Append all of something, which may be the list itself."""
    if isinstance(more, (list, deque)):
        for i in range(length(more)):
            push(items, item(more, i))
    else:
        for each in more:
            push(items, each)


def split_around_star(items: Any, n_before: int, n_after: int) -> Any:
    """The values for a target such as `a, *rest, z`."""
    inner = iterable(items)
    n = len(inner)
    if n < n_before + n_after:
        raise ValueError("not enough values to unpack")
    before = tuple(inner[i] for i in range(n_before))
    after = tuple(inner[n - n_after + i] for i in range(n_after))
    return *before, [inner[i] for i in range(n_before, n - n_after)], *after


def _sliced(items: Any, index: Any) -> Any:
    made = new(list)
    for i in range(*index.indices(length(items))):
        push(made, item(items, i))
    return made


def _repeated(items: Any, count: Any) -> Any:
    if length(items) * operator.index(count) > _MOST_ITEMS:
        raise LimitError("a list needs more than 2 GiB")
    made = new(list)
    for _ in range(count):
        extend(made, items)
    return made


def _plain(items: Any) -> Any:
    """A named tuple as a plain one."""
    return fields(items) if isinstance(items, tuple) and type(items) is not tuple else items


def _is_same_sort(a: Any, b: Any) -> Any:
    return isinstance(b, tuple) if isinstance(a, tuple) else type(a) is type(b)


def _compare(a: Any, b: Any, relation: Any) -> Any:
    if not _is_same_sort(a, b):
        return NotImplemented
    for x, y in zip(_plain(a), _plain(b), strict=False):
        if not are_equal(x, y):
            return relation(x, y)
    return relation(length(a), length(b))


@methods_of(tuple, list, deque)
class _SequenceMethods:
    def __len__(self: Any) -> Any:
        return length(self)

    def __getitem__(self: Any, index: Any) -> Any:
        if type(self) is not tuple and isinstance(self, tuple):
            return fields(self)[index]
        if not isinstance(index, slice):
            return item(self, _position(self, index))
        if isinstance(self, deque):
            raise TypeError("sequence index must be integer, not 'slice'")
        return frozen(_sliced(self, index)) if isinstance(self, tuple) else _sliced(self, index)

    def __eq__(self: Any, other: Any) -> Any:
        if not _is_same_sort(self, other):
            return NotImplemented
        if length(self) != length(other):
            return False
        for a, b in zip(_plain(self), _plain(other), strict=False):  # noqa: SIM110
            if not are_equal(a, b):
                return False
        return True

    def __lt__(self: Any, other: Any) -> Any:
        return _compare(self, other, operator.lt)

    def __le__(self: Any, other: Any) -> Any:
        return _compare(self, other, operator.le)

    def __gt__(self: Any, other: Any) -> Any:
        return _compare(self, other, operator.gt)

    def __ge__(self: Any, other: Any) -> Any:
        return _compare(self, other, operator.ge)

    def __add__(self: Any, other: Any) -> Any:
        if not _is_same_sort(self, other):
            return NotImplemented
        if isinstance(self, deque):
            return deque([*self, *other], self.maxlen)
        return (*self, *other) if isinstance(self, tuple) else [*self, *other]

    def __mul__(self: Any, count: Any) -> Any:
        if isinstance(self, deque) or not isinstance(count, NUMBERS):
            return NotImplemented
        if is_static(self) and is_constant(count) and length(self) * count <= 32:
            return tuple(each for _ in range(count) for each in self)
        return frozen(_repeated(self, count)) if isinstance(self, tuple) else _repeated(self, count)

    def __rmul__(self: Any, count: Any) -> Any:
        return self.__mul__(count)

    def count(self: Any, member: Any) -> Any:
        n = 0
        for each in self:
            n += are_equal(each, member)
        return n

    def index(self: Any, member: Any, start: Any = None, stop: Any = None) -> Any:
        first, end, _ = slice(start, stop).indices(length(self))
        for i, each in enumerate(self):
            if (start is None and stop is None or first <= i < end) and are_equal(each, member):  # noqa: RUF021
                return i
        raise ValueError("the value is not in the sequence")


@methods_of(list, deque)
class _MutableMethods:
    @has_effects
    def __setitem__(self: Any, index: Any, value: Any) -> None:
        if not isinstance(index, slice):
            set_item(self, _position(self, index), value)
            return
        values = to_list(value)
        start, stop, step = index.indices(length(self))
        if step != 1:
            for i, each in zip(range(start, stop, step), values, strict=True):
                set_item(self, i, each)
            return
        extend(values, self[max(start, stop) :])
        set_length(self, start)
        extend(self, values)

    @has_effects
    def __delitem__(self: Any, index: Any) -> None:
        if not isinstance(index, slice):
            remove_at(self, _position(self, index))
            return
        positions = range(*index.indices(length(self)))
        for i in reversed(positions) if positions.step > 0 else positions:
            remove_at(self, i)

    @has_effects
    def __iadd__(self: Any, more: Any) -> Any:
        self.extend(more)
        return self

    @has_effects
    def __imul__(self: Any, count: Any) -> Any:
        self[:] = self * count
        return self

    @has_effects
    def append(self: Any, value: Any) -> None:
        push(self, value)
        if isinstance(self, deque) and extra(self) is not None and length(self) > extra(self):
            remove_at(self, 0)

    @has_effects
    def extend(self: Any, more: Any) -> None:
        extend(self, more)
        while isinstance(self, deque) and extra(self) is not None and length(self) > extra(self):
            remove_at(self, 0)

    @has_effects
    def insert(self: Any, index: Any, value: Any) -> None:
        if isinstance(self, deque) and length(self) == extra(self):
            raise IndexError("deque already at its maximum size")
        _insert(self, slice(index, None).indices(length(self))[0], value)

    @has_effects
    def pop(self: Any, index: Any = -1) -> Any:
        position = _position(self, index)
        value = item(self, position)
        remove_at(self, position)
        return value

    @has_effects
    def remove(self: Any, value: Any) -> None:
        remove_at(self, self.index(value))

    @has_effects
    def clear(self: Any) -> None:
        set_length(self, 0)

    @has_effects
    def reverse(self: Any) -> None:
        for i in range(length(self) // 2):
            self[i], self[-1 - i] = self[-1 - i], self[i]

    def copy(self: Any) -> Any:
        return deque(self, self.maxlen) if isinstance(self, deque) else to_list(self)


def _insert(items: Any, position: int, value: Any) -> None:
    push(items, value)
    for i in range(length(items) - 1, position, -1):
        set_item(items, i, item(items, i - 1))
    set_item(items, position, value)


@methods_of(list)
class _ListMethods:
    @has_effects
    def sort(self: Any, *, key: Any = None, reverse: Any = False) -> None:
        for i, each in enumerate(sorted_list(self, key, reverse)):
            set_item(self, i, each)


@replaces(deque)
def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    made = new(deque, None if maxlen is None else operator.index(maxlen))
    made.extend(iterable)
    return made


@methods_of(deque)
class _DequeMethods:
    @property
    def maxlen(self: Any) -> Any:
        return extra(self)

    @has_effects
    def popleft(self: Any) -> Any:
        return self.pop(0)

    @has_effects
    def appendleft(self: Any, value: Any) -> None:
        _insert(self, 0, value)
        if extra(self) is not None and length(self) > extra(self):
            self.pop()

    @has_effects
    def extendleft(self: Any, more: Any) -> None:
        for each in to_list(more):
            self.appendleft(each)

    @has_effects
    def rotate(self: Any, n: Any = 1) -> None:
        for i, each in enumerate(to_list(self)):
            set_item(self, (i + n) % length(self), each)


@replaces(range)
def _range(first: Any, stop: Any = None, step: Any = 1) -> Any:
    if stop is None:
        return record(range, 0, operator.index(first), 1)
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    return record(range, operator.index(first), operator.index(stop), operator.index(step))


@replaces(slice)
def _slice(*bounds: Any) -> Any:
    return record(slice, None, *bounds, None) if len(bounds) == 1 else record(slice, *(*bounds, None)[:3])


@methods_of(range, slice)
class _Bounds:
    @property
    def start(self) -> Any:
        return fields(self)[0]

    @property
    def stop(self) -> Any:
        return fields(self)[1]

    @property
    def step(self) -> Any:
        return fields(self)[2]


@methods_of(range)
class _RangeMethods:
    def __len__(self: Any) -> Any:
        start, stop, step = fields(self)
        n = stop - start if step == 1 else -((start - stop) // step)
        return n if n > 0 else 0

    def __getitem__(self: Any, index: Any) -> Any:
        start, _, step = fields(self)
        if isinstance(index, slice):
            first, end, stride = index.indices(len(self))
            return range(start + first * step, start + end * step, stride * step)
        given = operator.index(index)
        if not -len(self) <= given < len(self):
            fail_at(given, len(self))
        return start + (given + len(self) if given < 0 else given) * step

    def __contains__(self: Any, x: Any) -> Any:
        if not isinstance(x, NUMBERS):
            return has_member(self, x)
        start, stop, step = fields(self)
        return (start <= x < stop if step > 0 else stop < x <= start) and (float(x) - start) % step == 0

    def __eq__(self: Any, other: Any) -> Any:
        return to_list(self) == to_list(other) if isinstance(other, range) else NotImplemented


def _clamped(bound: Any, n: Any, lowest: Any, highest: Any) -> Any:
    position = operator.index(bound)
    if position < 0:
        position += n
    return lowest if position < lowest else highest if position > highest else position


@methods_of(slice)
class _SliceMethods:
    def indices(self: Any, n: Any) -> Any:
        start, stop, given_step = fields(self)
        step = 1 if given_step is None else operator.index(given_step)
        if step == 0:
            raise ValueError("slice step cannot be zero")
        lowest, highest = (0, n) if step > 0 else (-1, n - 1)
        first = (lowest if step > 0 else highest) if start is None else _clamped(start, n, lowest, highest)
        end = (highest if step > 0 else lowest) if stop is None else _clamped(stop, n, lowest, highest)
        return first, end, step
