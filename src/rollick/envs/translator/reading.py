"""Copying values out of the memory of compiled code, into the Python objects that they came from or into new ones."""

import collections
import ctypes
from typing import Any

import numpy as np

from rollick.envs.translator import memory
from rollick.envs.translator.kinds import UNSET, ArrayKind, Entries, Instance, Items, Record, word_to_number
from rollick.envs.translator.library.keywords import Keywords
from rollick.envs.translator.library.primitives import Text
from rollick.envs.translator.loading import Image, Origin, address_of
from rollick.envs.translator.objects import is_library_class, own_attribute
from rollick.envs.translator.program import Program
from rollick.envs.translator.values import Inner, build_record
from rollick.spaces.tree import Array

_FEW = 8


class LeftOut(float):
    """In a container: a value that compiled code doesn't compute. It counts as NaN."""

    def __repr__(self) -> str:
        return "<left out of the compiled environment>"


LEFT_OUT = LeftOut("nan")


def bytes_of(base: Array) -> Array:
    """The memory of an array without gaps, as a view."""
    return np.asarray(base).reshape(-1, order="A").view(np.uint8)


def _words_at(address: int, n: int) -> list[int]:
    return memoryview(ctypes.string_at(address, n * memory.WORD)).cast("q").tolist()


def _block_at(address: int) -> list[int]:
    return _words_at(address, (_words_at(address, 1)[0] & memory.SIZE_MASK) // memory.WORD)


def empty_container(cls: type, extra: Any) -> Any:
    """A list, deque, dict or set with nothing in it. `extra` is a deque's `maxlen`, or a defaultdict's factory."""
    if cls is collections.deque:
        return collections.deque(maxlen=extra)
    return cls(extra) if cls is collections.defaultdict else cls()


def refill(container: Any, contents: list[Any]) -> None:
    """Give a list, deque or set other items, or a dict other pairs of keys and values."""
    container.clear()
    if isinstance(container, dict):
        for key, value in contents:
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def set_own_attribute(thing: Any, name: Any, value: Any) -> None:
    """Assign an attribute that an object itself holds, or delete it for `UNSET`."""
    if value is not UNSET:
        object.__setattr__(thing, name, value)
    elif own_attribute(thing, name) is not UNSET:
        object.__delattr__(thing, name)


class Reader:
    """Reads values. An object that is reached twice is read once.

    Args:
        in_place: Whether an object that was loaded is brought up to date. Otherwise one that can change is copied.
    """

    def __init__(self, program: Program, image: Image, in_place: bool = True) -> None:
        self._program = program
        self._origins = image.origins
        self._in_place = in_place
        self._objects: dict[int, Any] = {}
        self._exported: dict[int, Any] = {}
        self._memory: dict[int, tuple[Array, int]] = {}

    def value(self, tag: int, word: int, for_library: bool = False) -> Any:
        """The value of a pair. Only `for_library` does a stand-in remain one."""
        if not tag & memory.IS_ADDRESS:
            return self._plain(tag, word)
        header, number = _words_at(word, 2)
        origin = self._origins[number] if number else None
        if origin is not None and header & memory.IS_FIXED:
            if for_library:
                return origin.stand_in
            is_part_of_stand_in = is_library_class(type(origin.thing)) and hasattr(type(origin.thing), "restore")
            return origin.thing.restore(None) if is_part_of_stand_in else origin.thing
        if not self._in_place and origin is not None and not isinstance(origin.kind, Instance):
            origin = None
        if word not in self._objects:
            self._objects[word] = self._object(self._program.family(tag), word, origin, for_library)
        thing = self._objects[word]
        was_replaced = origin is not None and origin.thing is not origin.stand_in
        is_replacement = is_library_class(type(thing)) and hasattr(type(thing), "restore")
        if is_replacement and (was_replaced or not for_library) and word not in self._exported:
            self._exported[word] = thing.restore(origin.thing if origin and was_replaced else None)
        return self._exported[word] if is_replacement and not for_library else thing

    def chain(self, address: int) -> list[list[Any]]:
        """The items of some tuples, of which each has the next as its first item."""
        found = []
        while address:
            _, _, _, address, *rest = _block_at(address)
            found.append(self._pairs(rest, for_library=False))
        return found

    def _plain(self, tag: int, word: int) -> Any:
        if tag == memory.CONSTANT_TAG:
            return self._program.constants.things[word].value
        if tag == memory.UNKNOWN_TAG:
            return self._origins[word].thing if word else LEFT_OUT
        if tag in (memory.NONE_TAG, memory.UNSET_TAG):
            return None if tag == memory.NONE_TAG else UNSET
        return word_to_number(self._program.family(tag), word)

    def _pairs(self, words: list[int], for_library: bool) -> list[Any]:
        tags = words[::2]
        if len(tags) > _FEW and len(set(tags)) == 1 and self._program.family(tags[0]) in (float, np.float64):
            reals = np.array(words[1::2], np.int64).view(np.float64)
            return reals.tolist() if self._program.family(tags[0]) is float else list(reals)
        pairs = list(zip(tags, words[1::2], strict=True))
        values = {pair: self.value(*pair, for_library) for pair in dict.fromkeys(pairs)}  # histories repeat themselves
        return [values[pair] for pair in pairs]

    def _object(self, family: Any, address: int, origin: Origin | None, for_library: bool) -> Any:
        if family is tuple:
            return tuple(self._pairs(_block_at(address)[2:], for_library))
        sort, cls = family[:2]
        if sort is Record:
            return self._record(cls, address)
        if sort is ArrayKind:
            return self._array(cls, family[2], address, origin)
        if sort is Instance:
            return self._instance(cls, address, origin)
        return self._container(cls, sort is Entries, address, origin)

    def _record(self, cls: Any, address: int) -> Any:
        parts = self._pairs(_block_at(address)[2:], is_library_class(cls) and cls is not Text)
        if isinstance(cls, Inner) or cls is super:
            return LEFT_OUT
        return dict(zip(cls.names, parts, strict=True)) if issubclass(cls, Keywords) else build_record(cls, parts)

    def _instance(self, cls: Any, address: int, origin: Origin | None) -> Any:
        thing = self._objects[address] = cls.__new__(cls) if origin is None else origin.stand_in
        words = _block_at(address)
        slots = origin.kind.cell.slots if origin is not None and isinstance(origin.kind, Instance) else None
        for i, name in enumerate(self._program.attributes_of(cls).things):
            value = self.value(words[2 + 2 * i], words[3 + 2 * i], is_library_class(cls))
            if slots is None or (name in slots and slots[name].is_assigned and value is not LEFT_OUT):
                set_own_attribute(thing, name, value)
        return thing

    def _container(self, cls: type, has_keys: bool, address: int, origin: Origin | None) -> Any:
        _, _, _, n, _, items, extra_tag, extra, *_ = _block_at(address)
        words = _words_at(items + memory.HEADER, n * (4 if has_keys else 2)) if n else []
        if cls is frozenset:
            return frozenset(self._pairs(words, for_library=False)[::2])
        thing = self._objects[address] = (
            empty_container(cls, self.value(extra_tag, extra)) if origin is None else origin.thing
        )
        contents = self._pairs(words, for_library=False)
        if has_keys:
            contents = list(zip(contents[::2], contents[1::2], strict=True)) if issubclass(cls, dict) else contents[::2]
        if origin is None or (isinstance(origin.kind, Items | Entries) and "changed" in origin.kind.cell.uses):
            refill(thing, contents)
        return thing

    def _array(self, dtype: np.dtype[Any], rank: int, address: int, origin: Origin | None) -> Array:
        _, _, owner, data, _, *sizes = _words_at(address, memory.ARRAY_SHAPE // memory.WORD + 2 * rank)
        shape = tuple(sizes[:rank])
        strides = tuple(sizes[rank:])
        if owner not in self._memory:
            self._memory[owner] = self._memory_of(owner)
        if origin is not None:
            return origin.thing  # type: ignore[no-any-return]
        buffer, start = self._memory[owner]
        if 0 in shape:
            return np.zeros(shape, dtype)
        if not buffer.flags.forc:  # an array with gaps, which compiled code only reads
            description = {"data": (data, True), "shape": shape, "strides": strides, "typestr": dtype.str, "version": 3}
            return np.array(type("Memory", (), {"__array_interface__": description})())
        return np.ndarray(shape, dtype, bytes_of(buffer), data - start, strides)

    def _memory_of(self, owner: int) -> tuple[Array, int]:
        """The Python array that has a block's memory, brought up to date, and the address of that memory."""
        header, number = _words_at(owner, 2)
        base = self._origins[number].thing if number else None
        if base is not None and header & memory.IS_FIXED:
            return base, address_of(base)
        start = owner + memory.HEADER
        n_bytes = (header & memory.SIZE_MASK) - memory.HEADER
        if header & memory.IS_ARRAY:
            start = _words_at(owner + memory.ARRAY_DATA, 1)[0]
            n_bytes -= start - owner - memory.HEADER
        if base is None or not self._in_place:
            base = np.empty(n_bytes, np.uint8)
        ctypes.memmove(address_of(base), start, base.nbytes)
        return base, start
