"""Noticing changes to an environment's Python objects and to global variables that compiled code didn't make."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator.kinds import UNSET, ArrayKind, Entries, Instance, Items
from rollick.envs.translator.loading import Image, Path
from rollick.envs.translator.objects import Globals, is_library_class
from rollick.envs.translator.reading import refill, set_own_attribute
from rollick.envs.translator.states import name_of

_MOST_ITEMS = 256  # of a small container
_MOST_SMALL_CONTAINERS = 64
_MOST_BYTES = 4096  # of a small array
_STEADY_PACKAGES = ("rollick", "numpy", "numba", "math", "gymnasium", "random")


class _Place(NamedTuple):
    """An attribute or a global variable, the path of its owner, and whether compiled code assigns it."""

    owner: Any
    name: str
    path: Path | None
    is_assigned: bool


def _getter(owner: Any, name: str) -> Callable[[], Any]:
    """A quick function that gives what a place holds, or `UNSET`."""
    if isinstance(owner, dict):
        return functools.partial(owner.get, name, UNSET)
    if isinstance(owner, types.FunctionType) and name in owner.__code__.co_freevars and owner.__closure__:
        return _getter(owner.__closure__[owner.__code__.co_freevars.index(name)], "cell_contents")
    is_slot = isinstance(getattr(type(owner), name, None), types.MemberDescriptorType | types.GetSetDescriptorType)
    if is_slot or isinstance(owner, type) or not hasattr(owner, "__dict__"):
        return functools.partial(getattr, owner, name, UNSET)
    return _getter(vars(owner), name)


def _contents(holder: Any) -> Any:
    """An array's bytes, or the objects in a container."""
    if isinstance(holder, np.ndarray):
        return holder.tobytes()
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _has_changed(holder: Any, seen: Any) -> bool:
    now = _contents(holder)
    return (
        bool(now != seen) if isinstance(now, bytes) else len(now) != len(seen) or any(map(operator.is_not, now, seen))
    )


class Watch:
    """What the Python objects of an image held when they last agreed with compiled code.

    It covers every attribute, global variable, container and changing array that the code uses. A quick look passes
    over the large containers and arrays.
    """

    def __init__(self, image: Image) -> None:
        self._places: list[_Place] = []
        self._getters: list[Callable[[], Any]] = []
        small: list[Any] = []
        large: list[Any] = []
        inside_library: set[int] = set()
        for origin in image.origins:
            thing = origin.thing
            if origin.path and (id(origin.path[0]) in inside_library or is_library_class(type(origin.stand_in))):
                inside_library.add(id(origin.path))
            elif isinstance(origin.kind, Instance) and not is_library_class(origin.kind.cls):
                for name, slot in origin.kind.cell.slots.items():
                    self._watch(thing, name, origin.path, slot.is_assigned)
            elif isinstance(origin.kind, Items | Entries) and not isinstance(thing, tuple | frozenset):
                is_small = origin.path and len(thing) <= _MOST_ITEMS and len(small) < _MOST_SMALL_CONTAINERS
                if not origin.kind.cell.is_left_out:
                    (small if is_small else large).append(thing)
            elif isinstance(origin.kind, ArrayKind) and origin.can_change:
                (small if thing.nbytes <= _MOST_BYTES else large).append(thing)
        self._holders = small + large
        self._n_small = len(small)
        self.renew()

    def _watch(self, owner: Any, name: Any, path: Path | None, is_assigned: bool) -> None:
        if isinstance(owner, Globals):
            owner, name = name.owner, name.name
            module = owner.get("__name__") if isinstance(owner, dict) else getattr(owner, "__name__", None)
            if str(module).partition(".")[0] in _STEADY_PACKAGES:
                return
        getter = _getter(owner, name)
        if getter() is getter():  # a bound method, for one, is made anew each time
            self._places.append(_Place(owner, name, path, is_assigned))
            self._getters.append(getter)

    def renew(self) -> None:
        """Take the objects as they are now."""
        self._seen = list(map(operator.call, self._getters))
        self._seen_contents = [_contents(holder) for holder in self._holders]

    def has_edits(self, is_quick: bool = False) -> bool:
        """Whether anything has been changed since `renew`."""
        if any(map(operator.is_not, map(operator.call, self._getters), self._seen)):
            return True
        holders = self._holders[: self._n_small] if is_quick else self._holders
        return any(map(_has_changed, holders, self._seen_contents))

    def _edited_places(self) -> list[tuple[_Place, Any]]:
        values = map(operator.call, self._getters)
        return [
            (place, now) for place, now, seen in zip(self._places, values, self._seen, strict=True) if now is not seen
        ]

    def edited_constant(self) -> str | None:
        """The name of an attribute that has been assigned, though compiled code never does that."""
        for place, _ in self._edited_places():
            if not place.is_assigned:
                return f"{name_of(place.path)}.{place.name}".lstrip(".")
        return None

    def keep_edits(self) -> Callable[[], None]:
        """A function that makes the edits again, after compiled code's state has been copied over them."""
        assigned = [(place, value) for place, value in self._edited_places() if place.is_assigned]
        pairs = zip(self._holders, self._seen_contents, strict=True)
        copies = [(holder, holder.copy()) for holder, seen in pairs if _has_changed(holder, seen)]

        def make_again() -> None:
            for place, value in assigned:
                set_own_attribute(place.owner, place.name, value)
            for holder, copy in copies:
                if isinstance(holder, np.ndarray):
                    holder[...] = copy
                else:
                    refill(holder, list(copy.items() if isinstance(copy, dict) else copy))

        return make_again
