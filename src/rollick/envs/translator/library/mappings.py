"""Dicts, with `OrderedDict`, `defaultdict` and `Counter`."""

from collections import Counter, OrderedDict, defaultdict
from typing import Any, NamedTuple

from rollick.envs.translator.library.primitives import (
    add_entry,
    extra,
    item,
    length,
    locate,
    new,
    remove_at,
    set_length,
    set_value,
    value_at,
)
from rollick.envs.translator.library.registry import has_effects, methods_of, replaces
from rollick.envs.translator.library.sequences import are_equal


class Keys(NamedTuple):
    """`d.keys()`, or the members of a set."""

    entries: Any

    def __len__(self) -> Any:
        return length(self.entries)

    def __getitem__(self, i: Any) -> Any:
        return item(self.entries, i)

    def __contains__(self, key: Any) -> Any:
        return locate(self.entries, key) >= 0

    def __eq__(self, other: Any) -> Any:
        return set(self) == (set(other) if isinstance(other, Keys) else other)


class Values(NamedTuple):
    """`d.values()`."""

    entries: Any

    def __len__(self) -> Any:
        return length(self.entries)

    def __getitem__(self, i: Any) -> Any:
        return value_at(self.entries, i, item(self.entries, i))


class Pairs(NamedTuple):
    """`d.items()`."""

    entries: Any

    def __len__(self) -> Any:
        return length(self.entries)

    def __getitem__(self, i: Any) -> Any:
        key = item(self.entries, i)
        return key, value_at(self.entries, i, key)


def locate_by_equality(entries: Any, key: Any) -> int:
    """`locate` for keys such as dataclasses, which have a method for their equality."""
    for i in range(length(entries)):
        if are_equal(item(entries, i), key):
            return i
    return -1


@has_effects
def put(entries: Any, key: Any, value: Any) -> None:
    """`entries[key] = value`, for a set too."""
    i = locate(entries, key)
    if i < 0:
        add_entry(entries, key, value)
    else:
        set_value(entries, i, key, value)


@has_effects
def put_all(entries: Any, more: Any) -> None:
    """Put in all of a mapping, or of some pairs."""
    if isinstance(more, dict) or not hasattr(more, "keys"):
        for key, value in more.items() if isinstance(more, dict) else more:
            put(entries, key, value)
    else:
        for key in more.keys():  # noqa: SIM118 - a loop over a Series would give its values
            put(entries, key, more[key])


def _filled(made: Any, more: Any, named: Any) -> Any:
    put_all(made, more)
    put_all(made, named)
    return made


replaces(dict)(lambda more=(), /, **named: _filled(new(dict), more, named))
replaces(OrderedDict)(lambda more=(), /, **named: _filled(new(OrderedDict), more, named))
replaces(defaultdict)(lambda factory=None, more=(), /, **named: _filled(new(defaultdict, factory), more, named))


@replaces(dict.fromkeys)
def _fromkeys(keys: Any, value: Any = None) -> Any:
    made = new(dict)
    for key in keys:
        put(made, key, value)
    return made


@replaces(Counter)
def _counter(items: Any = ()) -> Any:
    made = new(Counter)
    made.update(items)
    return made


@methods_of(dict)
class _DictMethods:
    def __len__(self: Any) -> Any:
        return length(self)

    def __iter__(self: Any) -> Any:
        return Keys(self)

    def __contains__(self: Any, key: Any) -> Any:
        return locate(self, key) >= 0

    def __getitem__(self: Any, key: Any) -> Any:
        i = locate(self, key)
        if i >= 0:
            return value_at(self, i, key)
        if isinstance(self, Counter):
            return 0
        if not isinstance(self, defaultdict) or extra(self) is None:
            raise KeyError(key)
        value = extra(self)()
        add_entry(self, key, value)
        return value

    @has_effects
    def __setitem__(self: Any, key: Any, value: Any) -> None:
        put(self, key, value)

    @has_effects
    def __delitem__(self: Any, key: Any) -> None:
        self.pop(key)

    def __eq__(self: Any, other: Any) -> Any:
        if not isinstance(other, dict):
            return NotImplemented
        if isinstance(self, OrderedDict) and isinstance(other, OrderedDict) and list(self) != list(other):
            return False
        return len(self) == len(other) and all(key in other and are_equal(self[key], other[key]) for key in self)

    def __or__(self: Any, other: Any) -> Any:
        return _filled(self.copy(), other, ()) if isinstance(other, dict) else NotImplemented

    @has_effects
    def __ior__(self: Any, other: Any) -> Any:
        return _filled(self, other, ())

    def keys(self: Any) -> Any:
        return Keys(self)

    def values(self: Any) -> Any:
        return Values(self)

    def items(self: Any) -> Any:
        return Pairs(self)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        i = locate(self, key)
        return default if i < 0 else value_at(self, i, key)

    @has_effects
    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        if locate(self, key) < 0:
            add_entry(self, key, default)
        return self[key]

    @has_effects
    def pop(self: Any, key: Any, *default: Any) -> Any:
        i = locate(self, key)
        if i < 0:
            if default:
                return default[0]
            raise KeyError(key)
        value = value_at(self, i, key)
        remove_at(self, i)
        return value

    @has_effects
    def popitem(self: Any, last: Any = True) -> Any:
        if not length(self):
            raise KeyError("popitem(): dictionary is empty")
        key = item(self, length(self) - 1 if last else 0)
        return key, self.pop(key)

    @has_effects
    def update(self: Any, more: Any = (), /, **named: Any) -> None:
        _filled(self, more, named)

    @has_effects
    def clear(self: Any) -> None:
        set_length(self, 0)

    def copy(self: Any) -> Any:
        return _filled(new(type(self), extra(self)), self, ())


@methods_of(OrderedDict)
class _OrderedDictMethods:
    @has_effects
    def move_to_end(self: Any, key: Any) -> None:
        put(self, key, self.pop(key))


@methods_of(Counter)
class _CounterMethods:
    @has_effects
    def update(self: Any, items: Any = ()) -> None:
        for key in items:
            put(self, key, self[key] + (items[key] if isinstance(items, dict) else 1))

    def most_common(self: Any, n: Any = None) -> Any:
        return sorted(self.items(), key=lambda pair: pair[1], reverse=True)[:n]

    def copy(self: Any) -> Any:
        return _filled(new(Counter), self, ())
