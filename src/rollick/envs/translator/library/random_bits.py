"""The sources of random bits behind NumPy's and Python's generators, and how a seed starts them."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from rollick.envs.translator.library.array_primitives import element, set_element
from rollick.envs.translator.library.registry import has_effects, replaces, stands_in_for, unsupported
from rollick.spaces.tree import Array

C = TypeVar("C", bound=type)

_LOW_HALF = np.uint64(0xFFFFFFFF)
_DOUBLE_STEP = 2.0**-53

_PCG_MULTIPLIER_HIGH = np.uint64(0x2360ED051FC65DA4)
_PCG_MULTIPLIER_LOW = np.uint64(0x4385DF649FCCF645)

_MT_WORDS = 624
_MT_OFFSET = 397

_POOL_WORDS = 4


def methods_have_effects(cls: C) -> C:
    """Mark every method that the class defines as one that draws a number."""
    for member in vars(cls).values():
        if inspect.isfunction(member):
            has_effects(member)
    return cls


def refuse_subclass(generator: Any, cls: type) -> None:
    """Refuse a generator whose class may draw in another way than `cls`."""
    if type(generator) is not cls:
        unsupported(f"the generator {type(generator).__name__}", f"Use a plain {cls.__name__}.")


def refuse_entropy() -> NoReturn:
    """Refuse a generator that is started without a seed, since no two runs of that agree."""
    unsupported(
        "seeding with None, which takes new entropy from the system",
        "Put `if seed is not None:` before it, so that later resets go on drawing from the same generator.",
    )


def seed_words(seed: Any) -> list[np.uint32]:
    """A whole number as 32-bit words, the lowest first. For a sequence, the words of all its numbers."""
    if seed is None:
        refuse_entropy()
    if isinstance(seed, (list, tuple, range, np.ndarray)):
        return [word for number in seed for word in seed_words(number)]
    if not isinstance(seed, (int, np.integer)):
        raise TypeError("a seed must be an integer, or a sequence of integers")
    if seed < 0:
        raise ValueError("expected non-negative integer")
    bits = np.uint64(seed)
    words = [np.uint32(bits & _LOW_HALF)]
    if bits > _LOW_HALF:
        words.append(np.uint32(bits >> 32))
    return words


class _Hash:
    """The hash of `np.random.SeedSequence`, whose key changes with every word."""

    def __init__(self, key: int, multiplier: int) -> None:
        self._key = np.uint32(key)
        self._multiplier = np.uint32(multiplier)

    @has_effects
    def of(self, word: np.uint32) -> np.uint32:
        word = word ^ self._key
        self._key = self._key * self._multiplier
        word = word * self._key
        return word ^ (word >> 16)


def _mix(x: np.uint32, y: np.uint32) -> np.uint32:
    word = np.uint32(0xCA01F9DD) * x - np.uint32(0x4973F715) * y
    return word ^ (word >> 16)


def _spread(seed: Any, count: int) -> list[np.uint32]:
    """The words of `np.random.SeedSequence(seed).generate_state(count)`."""
    words = seed_words(seed)
    while len(words) < _POOL_WORDS:
        words.append(np.uint32(0))
    inward = _Hash(0x43B0D7E5, 0x931E8875)
    pool = [inward.of(words[i]) for i in range(_POOL_WORDS)]
    for source in range(len(words)):
        for target in range(_POOL_WORDS):
            if source != target:
                word = pool[source] if source < _POOL_WORDS else words[source]
                pool[target] = _mix(pool[target], inward.of(word))
    outward = _Hash(0x8B51F9DD, 0x58F38DED)
    return [outward.of(pool[i % _POOL_WORDS]) for i in range(count)]


def high_product(a: np.uint64, b: np.uint64) -> np.uint64:
    """The upper 64 of the 128 bits of `a * b`."""
    a_low = a & _LOW_HALF
    b_low = b & _LOW_HALF
    first_cross = (a >> 32) * b_low + ((a_low * b_low) >> 32)
    second_cross = a_low * (b >> 32) + (first_cross & _LOW_HALF)
    return (a >> 32) * (b >> 32) + (first_cross >> 32) + (second_cross >> 32)


class Bits:
    """A source of random bits. Numba's distributions draw from it as from a NumPy bit generator, through `ctypes`."""

    state = None

    @property
    def ctypes(self) -> Self:
        return self

    def next_uint32(self, state: None = None) -> np.uint64:
        """32 random bits."""
        raise NotImplementedError

    def next_uint64(self, state: None = None) -> np.uint64:
        """64 random bits."""
        raise NotImplementedError

    def next_double(self, state: None = None) -> float:
        """A number in [0, 1) with 53 random bits."""
        raise NotImplementedError

    def numpy_state(self) -> dict[str, Any]:
        """The `state` of the NumPy bit generator that would draw the same bits."""
        raise NotImplementedError

    @classmethod
    def of(cls, original: Any) -> "Bits":
        return bits_with(original.state)

    def restore(self, original: Any | None) -> Any:
        state = self.numpy_state()
        if original is None:
            original = getattr(np.random, state["bit_generator"])(0)
        original.state = state
        return original


@stands_in_for("numpy.PCG64")
class Pcg64(Bits):
    """PCG XSL RR 128/64 (O'Neill, 2014). Its two numbers of 128 bits are each kept as two halves."""

    def __init__(self, high: np.uint64, low: np.uint64, increment_high: np.uint64, increment_low: np.uint64) -> None:
        self.high = high
        self.low = low
        self.increment_high = increment_high
        self.increment_low = increment_low
        self.has_spare_half = False
        self.spare_half = np.uint64(0)

    @has_effects
    def add(self, high: np.uint64, low: np.uint64) -> None:
        """Add a number of 128 bits to the state."""
        self.low = self.low + low
        self.high = self.high + high + np.uint64(self.low < low)

    @has_effects
    def next_uint64(self, state: None = None) -> np.uint64:
        crossed = self.high * _PCG_MULTIPLIER_LOW + self.low * _PCG_MULTIPLIER_HIGH
        self.high = crossed + high_product(self.low, _PCG_MULTIPLIER_LOW)
        self.low = self.low * _PCG_MULTIPLIER_LOW
        self.add(self.increment_high, self.increment_low)
        folded = self.high ^ self.low
        rotation = self.high >> 58
        return (folded >> rotation) | (folded << ((64 - rotation) & 63))

    @has_effects
    def next_uint32(self, state: None = None) -> np.uint64:
        if self.has_spare_half:
            self.has_spare_half = False
            return self.spare_half
        word = self.next_uint64()
        self.has_spare_half = True
        self.spare_half = word >> 32
        return word & _LOW_HALF

    @has_effects
    def next_double(self, state: None = None) -> float:
        return float(np.int64(self.next_uint64() >> 11)) * _DOUBLE_STEP

    def numpy_state(self) -> dict[str, Any]:
        return {
            "bit_generator": "PCG64",
            "state": {
                "state": int(self.high) << 64 | int(self.low),
                "inc": int(self.increment_high) << 64 | int(self.increment_low),
            },
            "has_uint32": int(self.has_spare_half),
            "uinteger": int(self.spare_half),
        }


@stands_in_for("numpy.MT19937")
class MersenneTwister(Bits):
    """MT19937 (Matsumoto and Nishimura, 1998). `position` counts the words of `key` that have been drawn."""

    def __init__(self, key: Array, position: int) -> None:
        self.key = key
        self.position = position

    @has_effects
    def start_from_word(self, seed: np.uint32) -> None:
        """Start anew, as the authors' `init_genrand` does."""
        for i in range(_MT_WORDS):
            set_element(self.key, i, seed)
            seed = np.uint32(1812433253) * (seed ^ (seed >> 30)) + np.uint32(i + 1)
        self.position = _MT_WORDS

    @has_effects
    def start_from_words(self, words: list[np.uint32]) -> None:
        """Start anew, as the authors' `init_by_array` does."""
        self.start_from_word(np.uint32(19650218))
        key = self.key
        n_taking = max(_MT_WORDS, len(words))
        previous = key[0]
        for turn in range(n_taking + _MT_WORDS - 1):
            i = 1 + turn % (_MT_WORDS - 1)
            folded = previous ^ (previous >> 30)
            if turn < n_taking:
                j = turn % len(words)
                previous = (key[i] ^ (folded * np.uint32(1664525))) + words[j] + np.uint32(j)
            else:
                previous = (key[i] ^ (folded * np.uint32(1566083941))) - np.uint32(i)
            key[i] = previous
        key[0] = 0x80000000

    @has_effects
    def _twist(self) -> None:
        key = self.key
        for i in range(_MT_WORDS):
            following = i + 1 if i + 1 < _MT_WORDS else 0
            distant = i + _MT_OFFSET if i + _MT_OFFSET < _MT_WORDS else i + _MT_OFFSET - _MT_WORDS
            joined = (element(key, i) & 0x80000000) | (element(key, following) & 0x7FFFFFFF)
            set_element(key, i, element(key, distant) ^ (joined >> 1) ^ ((joined & 1) * 0x9908B0DF))
        self.position = 0

    @has_effects
    def next_uint32(self, state: None = None) -> np.uint64:
        if self.position >= _MT_WORDS:
            self._twist()
        word = self.key[self.position]
        self.position += 1
        word = word ^ (word >> 11)
        word = word ^ ((word << 7) & 0x9D2C5680)
        word = word ^ ((word << 15) & 0xEFC60000)
        return np.uint64(word ^ (word >> 18))

    @has_effects
    def next_uint64(self, state: None = None) -> np.uint64:
        high = self.next_uint32()
        return (high << 32) | self.next_uint32()

    @has_effects
    def next_double(self, state: None = None) -> float:
        high = self.next_uint32() >> 5
        low = self.next_uint32() >> 6
        return float(np.int64((high << 26) | low)) * _DOUBLE_STEP

    def numpy_state(self) -> dict[str, Any]:
        return {"bit_generator": "MT19937", "state": {"key": self.key.copy(), "pos": self.position}}


def blank_twister() -> MersenneTwister:
    """A Mersenne twister that has yet to be started."""
    return MersenneTwister(np.zeros(_MT_WORDS, np.uint32), _MT_WORDS)


def bits_with(state: Mapping[str, Any]) -> Bits:
    """The source that has the `state` of a NumPy bit generator."""
    name = state["bit_generator"]
    numbers = state["state"]
    if name == "MT19937":
        return MersenneTwister(np.array(numbers["key"], np.uint32), int(numbers["pos"]))
    if name != "PCG64":
        unsupported(f"the bit generator {name}", "Use np.random.default_rng, or self.np_random.")
    halves = (*divmod(numbers["state"], 2**64), *divmod(numbers["inc"], 2**64))
    bits = Pcg64(*map(np.uint64, halves))
    bits.has_spare_half = bool(state["has_uint32"])
    bits.spare_half = np.uint64(state["uinteger"])
    return bits


@replaces(np.random.PCG64)
def seeded_pcg64(seed: Any = None) -> Pcg64:
    words = _spread(seed, 8)
    halves = [np.uint64(words[2 * i]) | (np.uint64(words[2 * i + 1]) << 32) for i in range(4)]
    increment_high = (halves[2] << 1) | (halves[3] >> 63)
    increment_low = (halves[3] << 1) | 1
    bits = Pcg64(increment_high, increment_low, increment_high, increment_low)
    bits.add(halves[0], halves[1])
    bits.next_uint64()
    return bits


@replaces(np.random.MT19937)
def seeded_twister(seed: Any = None) -> MersenneTwister:
    key = np.array(_spread(seed, _MT_WORDS), np.uint32)
    key[0] = 0x80000000
    return MersenneTwister(key, _MT_WORDS - 1)
