"""Whole numbers in a range, made from random bits in NumPy's two ways.

A `Generator` multiplies (Lemire, 2019). A `RandomState`, and every shuffle, masks the bits and draws until they fit.
"""

from typing import Any

import numpy as np

from rollick.envs.translator.library.array_conversion import SEQUENCES
from rollick.envs.translator.library.array_primitives import element, set_element
from rollick.envs.translator.library.random_bits import Bits, high_product
from rollick.envs.translator.library.random_shapes import are_numbers, drawn_shape
from rollick.envs.translator.library.registry import has_effects

_LARGEST_32 = np.uint64(0xFFFFFFFF)
_LARGEST_64 = np.uint64(0xFFFFFFFFFFFFFFFF)


class _Pieces:
    """Hands out each 32 random bits in pieces of `width` bits, as NumPy does within one call for a narrow dtype."""

    def __init__(self, bits: Bits, width: int) -> None:
        self._bits = bits
        self.width = np.uint64(width)
        self._word = np.uint64(0)
        self._n_left = 0

    @has_effects
    def next_uint32(self) -> np.uint64:
        if self._n_left == 0:
            self._word = self._bits.next_uint32()
            self._n_left = 32 // int(self.width)
        piece = self._word & ((1 << self.width) - 1)
        self._word = self._word >> self.width
        self._n_left -= 1
        return piece


def _mask_for(largest: np.uint64) -> np.uint64:
    for shift in (1, 2, 4, 8, 16, 32):
        largest = largest | (largest >> shift)
    return largest


@has_effects
def _masked(source: Any, largest: np.uint64) -> np.uint64:
    mask = _mask_for(largest)
    while True:
        number: np.uint64 = source.next_uint32() & mask
        if number <= largest:
            return number


@has_effects
def _masked_64(bits: Bits, largest: np.uint64) -> np.uint64:
    mask = _mask_for(largest)
    while True:
        number = bits.next_uint64() & mask
        if number <= largest:
            return number


@has_effects
def _multiplied(source: Any, largest: np.uint64, width: np.uint64) -> np.uint64:
    ones = (1 << width) - 1
    count = largest + 1
    while True:
        product: np.uint64 = source.next_uint32() * count
        fraction = product & ones
        if fraction >= count or fraction >= (ones - largest) % count:  # the first test nearly always saves the division
            return product >> width


@has_effects
def _multiplied_64(bits: Bits, largest: np.uint64) -> np.uint64:
    if largest == _LARGEST_64:
        return bits.next_uint64()
    count = largest + 1
    while True:
        word = bits.next_uint64()
        if word * count >= (_LARGEST_64 - largest) % count:
            return high_product(word, count)


@has_effects
def _up_to(source: Any, largest: np.uint64, masks: bool) -> np.uint64:
    """A number from 0 to `largest`, both included."""
    if largest == 0:
        return largest
    if isinstance(source, _Pieces):
        return _masked(source, largest) if masks else _multiplied(source, largest, source.width)
    if largest > _LARGEST_32:
        return _masked_64(source, largest) if masks else _multiplied_64(source, largest)
    return _masked(source, largest) if masks else _multiplied(source, largest, np.uint64(32))


@has_effects
def index_below(bits: Bits, count: int, masks: bool) -> int:
    """One of `range(count)`, which isn't empty."""
    return int(_up_to(bits, np.uint64(count - 1), masks))


@has_effects
def _between(source: Any, low: Any, high: Any, dtype: np.dtype[Any], endpoint: bool, masks: bool) -> Any:
    first = int(low)
    last = int(high) if endpoint else int(high) - 1
    if first < (0 if dtype.kind != "i" else np.iinfo(dtype).min):
        raise ValueError("low is out of bounds for the dtype")
    if dtype.itemsize < 8 and last > (1 if dtype.kind == "b" else np.iinfo(dtype).max):
        raise ValueError("high is out of bounds for the dtype")
    if first > last:
        raise ValueError("low >= high")
    start = np.uint64(np.int64(first))
    return dtype.type(start + _up_to(source, np.uint64(np.int64(last)) - start, masks))


def _source_for(bits: Bits, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "b":
        return _Pieces(bits, 1)
    if dtype.itemsize < 4:
        return _Pieces(bits, 8 * dtype.itemsize)
    return bits


@has_effects
def integers(bits: Bits, low: Any, high: Any, size: Any, dtype: Any, endpoint: bool, masks: bool) -> Any:
    """What `Generator.integers` returns, or with `masks`, what `RandomState.randint` does."""
    if high is None:
        return integers(bits, 0, low, size, dtype, endpoint, masks)
    if isinstance(low, SEQUENCES) or isinstance(high, SEQUENCES):
        return integers(bits, np.asarray(low), np.asarray(high), size, dtype, endpoint, masks)
    kind = np.dtype(dtype)
    if kind.kind not in "biu":
        raise TypeError("random integers need an integer dtype")
    source = _source_for(bits, kind)
    if are_numbers((low, high)):
        if size is None:
            number = _between(source, low, high, kind, endpoint, masks)
            return dtype(number) if dtype is int or dtype is bool else number
        numbers = np.empty(size, kind)
        for i in range(numbers.size):
            set_element(numbers, i, _between(source, low, high, kind, endpoint, masks))
        return numbers
    lows = np.asarray(low)
    highs = np.asarray(high)
    numbers = np.empty(drawn_shape(size, (lows, highs)), kind)
    lows = np.broadcast_to(lows, numbers.shape)
    highs = np.broadcast_to(highs, numbers.shape)
    for i in range(numbers.size):
        set_element(numbers, i, _between(source, element(lows, i), element(highs, i), kind, endpoint, masks))
    return numbers
