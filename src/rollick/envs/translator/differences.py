"""Comparing Python's state with that of compiled code: whole numbers exactly, floats within rounding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rollick.envs.translator.states import State

_DOUBLE = 1e-9
_SINGLE = 1e-4


class Difference(NamedTuple):
    """A place at which the two disagree, and what each has there."""

    place: str
    in_python: Any
    compiled: Any


def first_difference(in_python: State, compiled: State, uses_float32: bool) -> Difference | None:
    """The first place at which two states disagree.

    Args:
        uses_float32: Whether a float64 may have been computed from a float32, and so has only its precision.
    """
    comparison = _Comparison(_SINGLE if uses_float32 else _DOUBLE)
    found = (each for name in in_python for each in comparison.of_nodes(name, in_python[name], compiled[name]))
    return next(found, None)


def _shown(node: Any) -> Any:
    """A node as it should appear in a message."""
    match node:
        case ["number", dtype, number]:
            return np.dtype(dtype).type(number)
        case ["array", contents, _]:
            return contents
        case ["tuple", _, parts]:
            return tuple(map(_shown, parts))
        case ["container", _, _, _, items] | ["contents", items]:
            return [_shown(item) for item in items]
    return node


def _is_same_leaf(ours: Any, theirs: Any) -> bool:
    """A quick test for the items of long lists."""
    is_leaf = ours[0] in ("number", "member") if isinstance(ours, list) else not isinstance(ours, tuple)
    return is_leaf and type(ours) is type(theirs) and ours == theirs


class _Comparison:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance

    def of_nodes(self, place: str, ours: Any, theirs: Any) -> Iterator[Difference]:
        match ours, theirs:
            case _, ["left out"]:
                pass
            case (["attributes", names], ["attributes", others]) | (
                ["instance", _, _, names],
                ["instance", _, _, others],
            ):
                for name in sorted(names.keys() | others.keys()):
                    inner = f"{place}.{name}" if place else name
                    yield from self.of_nodes(inner, names.get(name, ["unset"]), others.get(name, ["unset"]))
            case (["stand-in", inner], ["stand-in", other]) | (["foreign", _, inner], ["foreign", _, other]):
                yield from self.of_nodes(place, inner, other)
            case ["array", contents, _], ["array", other, _]:
                yield from self._of_arrays(place, contents, other)
            case ["number", dtype, number], ["number", other_dtype, other] if dtype == other_dtype:
                yield from self._of_arrays(place, np.array(number, dtype), np.array(other, dtype))
            case float(), float():
                yield from self._of_arrays(place, np.array(ours), np.array(theirs))
            case (
                ["tuple" | "container" | "contents" as sort, *_, items],
                ["tuple" | "container" | "contents" as other_sort, *_, others],
            ) if sort == other_sort and len(items) == len(others):
                for i, (item, other) in enumerate(zip(items, others, strict=True)):
                    if not _is_same_leaf(item, other):
                        yield from self._of_items(place, i, item, other)
            case ["again", _], ["again", _]:
                pass
            case _ if type(ours) is not type(theirs) or repr(ours) != repr(theirs):
                yield Difference(place, _shown(ours), _shown(theirs))

    def _of_items(self, place: str, i: int, ours: Any, theirs: Any) -> Iterator[Difference]:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):  # an entry of a dict
            yield from self.of_nodes(f"key {i} of {place}", ours[0], theirs[0])
            yield from self.of_nodes(f"{place}[{_shown(ours[0])!r}]", ours[1], theirs[1])
        else:
            yield from self.of_nodes(f"{place}[{i}]", ours, theirs)

    def _of_arrays(self, place: str, ours: Any, theirs: Any) -> Iterator[Difference]:
        if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
            yield Difference(place, ours, theirs)
            return
        if ours.tobytes() == theirs.tobytes():
            return
        if ours.dtype.kind == "f":
            tolerance = _SINGLE if ours.dtype == np.float32 else self._tolerance
            agrees = np.isclose(theirs, ours, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        else:
            agrees = ours == theirs
        for index in np.argwhere(~np.atleast_1d(agrees))[:1].tolist():
            inner = f"{place}{index}" if ours.ndim else place
            yield Difference(inner, np.atleast_1d(ours)[tuple(index)], np.atleast_1d(theirs)[tuple(index)])
