"""A stand-in for arrays of strings or other constants, such as the map of a grid world. It can only be read."""

from enum import Enum
from typing import Any, Self

import numpy as np

from rollick.envs.translator.library.registry import stands_in_for, unsupported
from rollick.spaces.tree import Array


@stands_in_for("numpy.ndarray")
class SymbolArray:
    """An array that has the distinct values in `symbols`, and the position in it of each element in `codes`."""

    def __init__(self, symbols: tuple[Any, ...], codes: Array, kind: str) -> None:
        self.symbols = symbols
        self.codes = codes
        self.kind = kind

    @classmethod
    def of(cls, original: Array) -> Self:
        if original.dtype.kind not in "SUO":
            unsupported(f"an array of dtype {original.dtype}", "Use an array of integers or floats.")
        items = original.ravel().tolist()
        if not all(item is None or isinstance(item, (str, bytes, Enum)) for item in items):
            unsupported("an array of objects", "Keep the objects in a list, or give the array a dtype of numbers.")
        codes = {item: code for code, item in enumerate(dict.fromkeys(items))}
        coded = np.array([codes[item] for item in items], np.int64).reshape(original.shape)
        return cls(tuple(codes), coded, "c" if original.dtype.char == "c" else original.dtype.str)

    def restore(self, original: Array | None) -> Array:
        if original is not None:
            return original
        return np.array([self.symbols[code] for code in self.codes.flat], self.kind).reshape(self.codes.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, key: Any) -> Any:
        return self._decoded(self.codes[key])

    def _decoded(self, codes: Any) -> Any:
        if isinstance(codes, np.ndarray):
            return SymbolArray(self.symbols, codes, self.kind)
        return self.symbols[codes]

    def __setitem__(self, key: Any, value: Any) -> None:
        unsupported("an assignment to an array of strings", "Use an array of integers, or a list of lists.")

    def __eq__(self, other: Any) -> Any:
        if not (other is None or isinstance(other, (str, bytes, Enum))):
            unsupported("comparing an array of strings with this", "Compare it with one string at a time.")
        return np.array([symbol == other for symbol in self.symbols], np.bool_)[self.codes]

    def __ne__(self, other: Any) -> Any:
        return ~self.__eq__(other)

    def __contains__(self, value: Any) -> bool:
        return bool(self.__eq__(value).any())

    def flatten(self) -> Any:
        return self._decoded(self.codes.flatten())

    ravel = flatten

    def copy(self) -> Any:
        return self._decoded(self.codes)

    def tolist(self) -> list[Any]:
        if self.codes.ndim == 1:
            return [self.symbols[code] for code in self.codes]
        return [self._decoded(codes).tolist() for codes in self.codes]
