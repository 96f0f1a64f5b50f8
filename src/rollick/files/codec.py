"""Nested Python values as JSON plus a list of arrays. Decoding builds only the types that are listed here."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollick.spaces.tree import Array


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands for code that a file can't hold: a function, or a class of the user's."""

    description: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.description} was not stored")


_SPACE_ARGUMENTS: dict[Any, Any] = {
    spaces.Box: lambda s: {"low": s.low, "high": s.high, "dtype": s.dtype.name},
    spaces.Discrete: lambda s: (
        {"n": int(s.n), "start": int(s.start)} | ({} if s.dtype == "i8" else {"dtype": s.dtype.name})
    ),
    spaces.MultiDiscrete: lambda s: {"nvec": s.nvec, "start": s.start, "dtype": s.dtype.name},
    spaces.MultiBinary: lambda s: {"n": s.n},
    spaces.Dict: lambda s: {"spaces": list(s.spaces.items())},
    spaces.Tuple: lambda s: {"spaces": s.spaces},
}


def describe(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


class Codec:
    """
    Args:
        records: Dataclasses that are stored field by field.
        constants: Objects, such as classes, that are stored by the name given here.
    """

    def __init__(self, records: tuple[type, ...] = (), constants: Mapping[str, Any] | None = None) -> None:
        self._records = (Missing, *records)
        self._makers: dict[str, Any] = {kind.__name__: kind for kind in (*self._records, *_SPACE_ARGUMENTS)}
        self._constants = dict(constants or {})
        self._names = {id(constant): name for name, constant in self._constants.items()}

    def encode(self, value: Any, arrays: list[Array], lenient: bool = False) -> Any:
        """What can't be stored is a `TypeError`. If `lenient`, it is stored as `Missing`."""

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
            if id(item) in self._names:
                return {"$constant": self._names[id(item)]}
            if lenient:
                return walk(Missing(describe(item)))
            raise TypeError(f"{item!r:.80} is no number, text or array, nor a list, tuple or dict of those")

        return walk(value)

    def fingerprint(self, value: Any, lenient: bool = False) -> tuple[Any, list[bytes]]:
        """Equal for two values just when they would be stored alike."""
        arrays: list[Array] = []
        return self.encode(value, arrays, lenient), [array.tobytes() for array in arrays]

    def decode(self, value: Any, arrays: list[Array]) -> Any:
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
                    return self._makers[kind](**walk(arguments))
                case {"$constant": name}:
                    return self._constants[name]
            return {key: walk(inner) for key, inner in item.items()}

        return walk(value)
