"""Every random choice in a run is derived from its seed, a purpose, and counters.

No generator outlives its use, so there is no random state to save, share or disturb.
"""

import enum
import secrets

import numpy as np


class Purpose(enum.IntEnum):
    """What a random choice is for. Saved runs depend on these numbers, so none may change."""

    ENVIRONMENT = 0
    STREAM = 1
    WEIGHTS = 2
    MINIBATCHES = 3
    MODULES = 4
    PREDICT = 5
    REPLAY = 6
    SEATS = 7
    SAMPLER = 8
    POOL = 9
    PRETRAINING = 20


def fresh_seed() -> int:
    """A 32-bit seed from the operating system, for a run that was given none."""
    return secrets.randbits(32)


def derive(seed: int, purpose: Purpose, *counters: int) -> int:
    """A 63-bit number that is unrelated to that of any other seed, purpose or counters."""
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, *counters))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def env_seed(seed: int, index: int, *later: int) -> int:
    """The seed of an environment's first reset, or of a `later` one. It has 31 bits, which every simulator accepts."""
    return derive(seed, Purpose.ENVIRONMENT, index, *later) >> 32


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.Generator:
    """A NumPy generator whose stream depends only on the seed, the purpose and the counters."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *counters)))
