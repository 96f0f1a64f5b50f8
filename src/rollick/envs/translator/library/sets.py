"""Sets. They keep their members in the order of insertion, so what depends on Python's order is refused."""

from typing import Any

from rollick.envs.translator.library.mappings import Keys, put
from rollick.envs.translator.library.primitives import (
    any_order,
    length,
    locate,
    new,
    relies_on_order,
    remove_at,
    set_length,
)
from rollick.envs.translator.library.registry import has_effects, methods_of, replaces

_SETS = (set, frozenset)


def _add_all(members: Any, more: Any) -> Any:
    for member in any_order(more):
        put(members, member, None)
    return members


replaces(set)(lambda items=(): _add_all(new(set), items))
replaces(frozenset)(lambda items=(): _add_all(new(frozenset), items))


def _those_in(members: Any, other: Any, are_in: bool) -> Any:
    among = other if isinstance(other, _SETS) else set(other)
    return _add_all(new(type(members)), [member for member in Keys(members) if (member in among) == are_in])


@methods_of(set, frozenset)
class _SetMethods:
    def __len__(self: Any) -> Any:
        return length(self)

    def __iter__(self: Any) -> Any:
        relies_on_order(self)
        return Keys(self)

    def __contains__(self: Any, member: Any) -> Any:
        return locate(self, member) >= 0

    def copy(self: Any) -> Any:
        return _add_all(new(type(self)), self)

    def union(self: Any, *others: Any) -> Any:
        made = self.copy()
        for other in others:
            _add_all(made, other)
        return made

    def intersection(self: Any, other: Any) -> Any:
        return _those_in(self, other, are_in=True)

    def difference(self: Any, other: Any) -> Any:
        return _those_in(self, other, are_in=False)

    def symmetric_difference(self: Any, other: Any) -> Any:
        return self.union(other).difference(self.intersection(other))

    def issubset(self: Any, other: Any) -> Any:
        return not self.difference(other)

    def issuperset(self: Any, other: Any) -> Any:
        return all(member in self for member in any_order(other))

    def isdisjoint(self: Any, other: Any) -> Any:
        return not any(member in self for member in any_order(other))

    def __or__(self: Any, other: Any) -> Any:
        return self.union(other) if isinstance(other, _SETS) else NotImplemented

    def __and__(self: Any, other: Any) -> Any:
        return self.intersection(other) if isinstance(other, _SETS) else NotImplemented

    def __sub__(self: Any, other: Any) -> Any:
        return self.difference(other) if isinstance(other, _SETS) else NotImplemented

    def __xor__(self: Any, other: Any) -> Any:
        return self.symmetric_difference(other) if isinstance(other, _SETS) else NotImplemented

    def __eq__(self: Any, other: Any) -> Any:
        if not isinstance(other, (_SETS, Keys)):
            return NotImplemented
        return len(self) == len(other) and self.issuperset(other)

    def __le__(self: Any, other: Any) -> Any:
        return other.issuperset(self) if isinstance(other, _SETS) else NotImplemented

    def __lt__(self: Any, other: Any) -> Any:
        return len(self) < len(other) and other.issuperset(self) if isinstance(other, _SETS) else NotImplemented


@methods_of(set)
class _MutableSetMethods:
    @has_effects
    def add(self: Any, member: Any) -> None:
        put(self, member, None)

    @has_effects
    def discard(self: Any, member: Any) -> None:
        i = locate(self, member)
        if i >= 0:
            remove_at(self, i)

    @has_effects
    def remove(self: Any, member: Any) -> None:
        if member not in self:
            raise KeyError(member)
        self.discard(member)

    @has_effects
    def clear(self: Any) -> None:
        set_length(self, 0)

    @has_effects
    def update(self: Any, *others: Any) -> None:
        for other in others:
            _add_all(self, other)

    @has_effects
    def difference_update(self: Any, other: Any) -> None:
        for member in list(any_order(other)):
            self.discard(member)

    @has_effects
    def intersection_update(self: Any, other: Any) -> None:
        self.difference_update(self.difference(other))

    @has_effects
    def __ior__(self: Any, other: Any) -> Any:
        return _add_all(self, other)

    @has_effects
    def __isub__(self: Any, other: Any) -> Any:
        self.difference_update(other)
        return self

    @has_effects
    def __iand__(self: Any, other: Any) -> Any:
        self.intersection_update(other)
        return self

    @has_effects
    def __ixor__(self: Any, other: Any) -> Any:
        both = self.intersection(other)
        self.update(other)
        self.difference_update(both)
        return self
