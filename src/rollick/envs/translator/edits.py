"""Noticing changes to an environment's Python objects and to global variables that compiled code didn't make."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from rollick.envs.translator.kinds import ArrayKind, Entries, Instance, Items
from rollick.envs.translator.loading import Image
from rollick.envs.translator.objects import Globals, is_library_class
from rollick.envs.translator.reading import refill
from rollick.envs.translator.states import name_of

_MOST_ITEMS = 256  # of one container
_MOST_CONTAINERS = 64
_MOST_BYTES = 4096  # of one array


def _contents(thing: Any) -> Any:
    return (
        thing.tobytes() if isinstance(thing, np.ndarray) else list(thing.items() if isinstance(thing, dict) else thing)
    )


def _parts(thing: Any) -> list[Any]:
    return [*thing, *thing.values()] if isinstance(thing, dict) else list(thing)


class Watch:
    """What the Python objects of an image held when they last agreed with compiled code.

    It covers every attribute and global variable that the code uses, and small containers. An edit inside a large table
    shows only as a difference in a check.
    """

    def __init__(self, image: Image) -> None:
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._labels: list[tuple[Any, bool]] = []  # for each of those: its object's path, and whether code assigns it
        self._containers: list[Any] = []
        self._arrays: list[Any] = []
        inside_library: set[int] = set()
        for origin in image.origins:
            if origin.path is not None and (
                id(origin.path[0]) in inside_library or is_library_class(type(origin.stand_in))
            ):
                inside_library.add(id(origin.path))
            elif isinstance(origin.kind, Instance) and not is_library_class(origin.kind.cls):
                for name, slot in origin.kind.cell.slots.items():
                    self._watch_attribute(origin.thing, name, (origin.path, slot.is_assigned))
            elif isinstance(origin.kind, Items | Entries) and not origin.kind.cell.is_left_out:
                is_small = len(origin.thing) <= _MOST_ITEMS and len(self._containers) < _MOST_CONTAINERS
                if origin.path is not None and is_small and not isinstance(origin.thing, tuple | frozenset):
                    self._containers.append(origin.thing)
            elif isinstance(origin.kind, ArrayKind) and origin.can_change and origin.thing.nbytes <= _MOST_BYTES:
                self._arrays.append(origin.thing)
        self.renew()

    def _watch_attribute(self, thing: Any, name: Any, label: tuple[Any, bool]) -> None:
        if isinstance(thing, Globals):
            module = getattr(name.owner, "__name__", None) or (
                isinstance(name.owner, dict) and name.owner.get("__name__")
            )
            if str(module).partition(".")[0] in ("rollick", "numpy", "numba", "math", "gymnasium", "random"):
                return
            thing, name = name.owner, name.name
        namespace = thing if isinstance(thing, dict) else getattr(thing, "__dict__", None)
        if namespace is not None and name in namespace:
            self._namespaces.append(namespace)
            self._names.append(name)
            self._labels.append(label)

    def _values(self) -> Iterable[Any]:
        return map(operator.getitem, self._namespaces, self._names)

    def renew(self) -> None:
        """Take the objects as they are now."""
        present = [name in namespace for namespace, name in zip(self._namespaces, self._names, strict=True)]
        if not all(present):
            self._namespaces = list(itertools.compress(self._namespaces, present))
            self._names = list(itertools.compress(self._names, present))
            self._labels = list(itertools.compress(self._labels, present))
        self._seen = list(self._values())
        self._seen_parts = [_parts(container) for container in self._containers]
        self._seen_bytes = [array.tobytes() for array in self._arrays]

    def has_edits(self) -> bool:
        """Whether anything has been assigned since `renew`."""
        if not all(map(operator.is_, self._values(), self._seen)):
            return True
        return bool((self._containers and self._edited_containers()) or (self._arrays and self._edited_arrays()))

    def _edited_containers(self) -> list[Any]:
        edited = []
        for container, seen in zip(self._containers, self._seen_parts, strict=True):
            parts = _parts(container)
            if len(parts) != len(seen) or not all(map(operator.is_, parts, seen)):
                edited.append(container)
        return edited

    def _edited_arrays(self) -> list[Any]:
        return [array for array, seen in zip(self._arrays, self._seen_bytes, strict=True) if array.tobytes() != seen]

    def _edited_attributes(self) -> list[int]:
        return [i for i, (now, seen) in enumerate(zip(self._values(), self._seen, strict=True)) if now is not seen]

    def edited_constant(self) -> str | None:
        """The name of an attribute that has been assigned, though compiled code never does that."""
        for i in self._edited_attributes():
            path, is_assigned = self._labels[i]
            if not is_assigned:
                return f"{name_of(path)}.{self._names[i]}".lstrip(".")
        return None

    def keep_edits(self) -> Any:
        """A function that makes the edits again, after compiled code's state has been copied over them."""
        attributes = [(self._namespaces[i], self._names[i]) for i in self._edited_attributes()]
        values = [namespace[name] for namespace, name in attributes]
        containers = [(container, _contents(container)) for container in self._edited_containers()]
        arrays = [(array, array.copy()) for array in self._edited_arrays()]

        def make_again() -> None:
            for (namespace, name), value in zip(attributes, values, strict=True):
                if namespace[name] is not value:
                    namespace[name] = value
            for container, contents in containers:
                refill(container, contents)
            for array, contents in arrays:
                array[...] = contents

        return make_again
