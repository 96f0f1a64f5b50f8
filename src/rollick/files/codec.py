"""Nested Python values as JSON plus a list of arrays. Decoding builds only the types that are listed here."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from rollick.spaces.tree import Array


@dataclasses.dataclass(frozen=True)
class Missing:
    """A placeholder for code that a file can't hold: a function, or a class of the user's. Calling it raises."""

    description: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self.description} was not stored")


def _discrete_arguments(space: Any) -> dict[str, object]:
    arguments: dict[str, object] = {"n": int(space.n), "start": int(space.start)}
    if space.dtype != np.int64:
        arguments["dtype"] = space.dtype.name
    return arguments


_SPACE_ARGUMENTS: dict[type, Callable[[Any], dict[str, object]]] = {
    spaces.Box: lambda space: {"low": space.low, "high": space.high, "dtype": space.dtype.name},
    spaces.Discrete: _discrete_arguments,
    spaces.MultiDiscrete: lambda space: {"nvec": space.nvec, "start": space.start, "dtype": space.dtype.name},
    spaces.MultiBinary: lambda space: {"n": space.n},
    spaces.Dict: lambda space: {"spaces": list(space.spaces.items())},
    spaces.Tuple: lambda space: {"spaces": space.spaces},
}
"""For each class of space that can be stored, a function from a space to the arguments that make it again."""


def describe(value: object) -> str:
    """The qualified name of a function or class, or of the class of any other object."""
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def arrays_in(encoded: object) -> set[int]:
    """The indices of the arrays that some of a `Codec`'s JSON refers to."""
    found = set()
    waiting = [encoded]
    while waiting:
        match waiting.pop():
            case {"$array": index}:
                found.add(index)
            case dict(entries):
                waiting.extend(entries.values())
            case list(items):
                waiting.extend(items)
    return found


class Codec:
    """Turns nested Python values into JSON plus arrays, and back. What JSON lacks is a dict with one "$" key.

    Args:
        records: Dataclasses that are stored field by field.
        constants: Objects, such as classes, that are stored by the name given here.
    """

    def __init__(self, records: tuple[type, ...] = (), constants: Mapping[str, object] | None = None) -> None:
        self._records = (Missing, *records)
        self._classes: dict[str, type] = {kind.__name__: kind for kind in (*self._records, *_SPACE_ARGUMENTS)}
        self._constants = dict(constants or {})
        self._constant_names = {id(constant): name for name, constant in self._constants.items()}

    def encode(self, value: object, arrays: list[Array], lenient: bool = False) -> Any:
        """`value` as JSON. Its arrays are appended to `arrays`, uncopied, and the JSON refers to them by index.

        A part that can't be stored is a `TypeError`, or if `lenient` is stored as `Missing`.
        """

        def walk(item: Any) -> Any:
            if isinstance(item, np.generic) and item.dtype.kind in "biuf":  # its type decides how sums round
                return {"$scalar": [item.dtype.name, walk(item.item())]}
            if isinstance(item, bytes | bytearray):
                return {"$bytes": walk(np.frombuffer(bytes(item), np.uint8))}
            if isinstance(item, float) and not math.isfinite(item):
                return {"$float": repr(item)}
            if item is None or isinstance(item, bool | int | float | str):
                return item
            if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
                arrays.append(item)
                return {"$array": len(arrays) - 1}
            if isinstance(item, list | range):
                return [walk(inner) for inner in item]
            if isinstance(item, tuple):
                return {"$tuple": [walk(inner) for inner in item]}
            for kind, arguments in _SPACE_ARGUMENTS.items():
                if isinstance(item, kind):
                    return {"$object": [kind.__name__, walk(arguments(item))]}
            if isinstance(item, Mapping):
                if all(isinstance(key, str) and not key.startswith("$") for key in item):
                    return {key: walk(inner) for key, inner in item.items()}
                return {"$items": [[walk(key), walk(inner)] for key, inner in item.items()]}
            if type(item) in self._records:
                fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item) if field.init}
                return {"$object": [type(item).__name__, walk(fields)]}
            if id(item) in self._constant_names:
                return {"$constant": self._constant_names[id(item)]}
            if lenient:
                return walk(Missing(describe(item)))
            raise TypeError(f"{item!r:.80} is no number, text or array, nor a list, tuple or dict of those")

        return walk(value)

    def fingerprint(self, value: object, lenient: bool = False) -> tuple[Any, list[bytes]]:
        """A result that is equal for two values just when they would be stored alike."""
        arrays: list[Array] = []
        encoded = self.encode(value, arrays, lenient)
        return encoded, [array.tobytes() for array in arrays]

    def decode(self, value: Any, arrays: list[Array]) -> Any:
        """The value that `encode` turned into the JSON `value` and the `arrays`."""

        def walk(item: Any) -> Any:
            if isinstance(item, list):
                return [walk(inner) for inner in item]
            if not isinstance(item, dict):
                return item
            match item:
                case {"$float": text}:
                    return float(text)
                case {"$array": index}:
                    return arrays[index]
                case {"$scalar": [dtype, number]}:
                    return np.dtype(dtype).type(walk(number))
                case {"$bytes": array}:
                    return walk(array).tobytes()
                case {"$tuple": items}:
                    return tuple(walk(items))
                case {"$items": items}:
                    return dict(walk(items))
                case {"$object": [kind, arguments]}:
                    return self._classes[kind](**walk(arguments))
                case {"$constant": name}:
                    return self._constants[name]
            return {key: walk(inner) for key, inner in item.items()}

        return walk(value)
