"""Counter-based random numbers: each is a hash of a key and a counter, so none has state."""

import math

import numpy as np

from rollick.kernels.jit import kernel
from rollick.spaces.tree import Array

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@kernel
def mix(key: int, counter: int) -> int:
    """Hash two int64 into one, which can serve as a further key.

    It is output `counter` of the SplitMix64 generator seeded with `key` (Steele, Lea and Flood, 2014).
    """
    z = np.uint64(key) + _GOLDEN_GAMMA * np.uint64(counter + 1)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z ^ (z >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def uniform(key: int, slot: int) -> float:
    """Number `slot` of a key's random numbers that are uniform on the open interval (0, 1)."""
    low_bits = mix(key, slot) & (2**52 - 1)
    return (low_bits + 0.5) / 2**52


@kernel
def normal(key: int, slot: int) -> float:
    """Number `slot` of a key's standard normal random numbers, by the Box-Muller transform."""
    pair_key = mix(key, slot)
    radius = math.sqrt(-2.0 * math.log(uniform(pair_key, 0)))
    return radius * math.cos(2.0 * math.pi * uniform(pair_key, 1))


@kernel
def fill_noise(keys: Array, counters: Array, gaussian: bool, out: Array) -> None:
    """Fill row i of `out` `[B, n]` with the random numbers of `keys[i]` at `counters[i]`: normal or uniform ones."""
    for i in range(len(keys)):
        key = mix(keys[i], counters[i])
        for j in range(out.shape[1]):
            out[i, j] = normal(key, j) if gaussian else uniform(key, j)
