"""The stand-in of `random.Random`, whose methods are the functions of `random`."""

import bisect
import itertools
import math
import random
import sys
from collections import deque
from typing import Any, Self

import numpy as np

from rollick.envs.translator.library.random_bits import (
    MersenneTwister,
    blank_twister,
    methods_have_effects,
    refuse_entropy,
    refuse_subclass,
    seed_words,
)
from rollick.envs.translator.library.registry import replaces, stands_in_for, unsupported

_ORIGINAL = random.Random
_TAKES_FLOATS = sys.version_info < (3, 12)


def _whole(number: Any) -> int:
    """An argument of `randrange`. Before Python 3.12, it may be a float without a fraction."""
    if not isinstance(number, (int, np.integer)):
        if not _TAKES_FLOATS:
            raise TypeError("randrange() and randint() take only integers")
        if int(number) != number:
            raise ValueError("non-integer argument for randrange()")
    return int(number)


@stands_in_for("random.Random")
@methods_have_effects
class Random:
    """The stand-in of `random.Random`. It borrows that class's own methods, where those keep to one type."""

    def __init__(self, bits: MersenneTwister) -> None:
        self.bits = bits
        self.gauss_next: float | None = None

    @classmethod
    def of(cls, original: Any) -> Self:
        refuse_subclass(original, _ORIGINAL)
        _, words, gauss_next = original.getstate()
        stand_in = cls(MersenneTwister(np.array(words[:-1], np.uint32), words[-1]))
        stand_in.gauss_next = gauss_next
        return stand_in

    @staticmethod
    def original_has(name: str) -> bool:
        return hasattr(_ORIGINAL, name)

    def restore(self, original: Any | None) -> Any:
        if original is None:
            original = _ORIGINAL(0)
        original.setstate((_ORIGINAL.VERSION, (*self.bits.key.tolist(), self.bits.position), self.gauss_next))
        return original

    def seed(self, a: Any = None) -> None:
        if a is None:
            refuse_entropy()
        if isinstance(a, (float, str, bytes)):
            unsupported("a seed for `random` that is no integer", "Seed it with an integer.")
        if not isinstance(a, int):
            raise TypeError("The only supported seed types are: None, int, float, str, bytes, and bytearray.")
        self.bits.start_from_words(seed_words(abs(a)))
        self.gauss_next = None

    def random(self) -> float:
        return self.bits.next_double()

    def getrandbits(self, k: int) -> int:
        if k < 0:
            raise ValueError("number of bits must be non-negative")
        if k > 63:
            raise OverflowError("an int of a compiled environment holds at most 63 random bits")
        number = 0
        for start in range(0, k, 32):
            number |= (int(self.bits.next_uint32()) >> max(start + 32 - int(k), 0)) << start
        return number

    def _randbelow(self, count: int) -> int:
        width = count.bit_length()
        while True:
            number = self.getrandbits(width)
            if number < count:
                return number

    def randrange(self, start: Any, stop: Any = None, step: Any = 1) -> int:
        if stop is None:
            if step != 1:
                raise TypeError("Missing a non-None stop argument")
            return self.randrange(0, start)
        numbers = range(_whole(start), _whole(stop), _whole(step))
        if len(numbers) == 0:
            raise ValueError("empty range for randrange()")
        return numbers[self._randbelow(len(numbers))]

    def randint(self, a: Any, b: Any) -> int:
        return self.randrange(a, b + 1)

    def sample(self, population: Any, k: int) -> list[Any]:
        if not isinstance(population, (list, tuple, range, str, deque)):
            raise TypeError("Population must be a sequence.  For dicts or sets, use sorted(d).")
        count = len(population)
        if not 0 <= k <= count:
            raise ValueError("Sample larger than population or is negative")
        # Python takes whichever needs less memory: a list of those that are left, or a set of those that are taken.
        set_size = 21 if k <= 5 else 21 + (1 << 2 * math.ceil(math.log(3 * k, 4)))
        indices: list[int] = []
        if count <= set_size:
            left = list(range(count))
            for _ in range(k):
                place = self._randbelow(len(left))
                indices.append(left[place])
                left[place] = left[-1]
                left.pop()
        else:
            taken = set()
            while len(indices) < k:
                index = self._randbelow(count)
                if index not in taken:
                    taken.add(index)
                    indices.append(index)
        return [population[index] for index in indices]

    def choices(self, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1) -> list[Any]:
        count = len(population)
        if weights is not None:
            if cum_weights is not None:
                raise TypeError("Cannot specify both weights and cumulative weights")
            return self.choices(population, cum_weights=list(itertools.accumulate(weights)), k=k)
        if cum_weights is None:
            return [population[int(self.random() * count)] for _ in range(k)]
        if len(cum_weights) != count:
            raise ValueError("The number of weights does not match the population")
        total = cum_weights[-1] + 0.0
        if not 0.0 < total < math.inf:
            raise ValueError("Total of weights must be finite, and greater than zero")
        return [population[bisect.bisect_right(cum_weights, self.random() * total, 0, count - 1)] for _ in range(k)]

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        spare = self.gauss_next
        if spare is not None:
            self.gauss_next = None
            return mu + spare * sigma
        # Box and Muller (1958)
        angle = self.random() * math.tau
        radius = math.sqrt(-2.0 * math.log(1.0 - self.random()))
        self.gauss_next = math.sin(angle) * radius
        return mu + math.cos(angle) * radius * sigma

    choice = _ORIGINAL.choice
    shuffle = _ORIGINAL.shuffle
    uniform = _ORIGINAL.uniform
    triangular = _ORIGINAL.triangular
    normalvariate = _ORIGINAL.normalvariate
    lognormvariate = _ORIGINAL.lognormvariate
    expovariate = _ORIGINAL.expovariate
    vonmisesvariate = _ORIGINAL.vonmisesvariate
    gammavariate = _ORIGINAL.gammavariate
    betavariate = _ORIGINAL.betavariate
    paretovariate = _ORIGINAL.paretovariate
    weibullvariate = _ORIGINAL.weibullvariate


@replaces(random.Random)
def seeded_random(x: Any = None) -> Random:
    generator = Random(blank_twister())
    generator.seed(x)
    return generator
