"""Settings that change in the course of training."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rollick import checks

Schedule = float | Callable[[float], float]
"""A constant, or a function of the share of training that remains, which falls from 1 to 0."""


@dataclass(frozen=True)
class LinearSchedule:
    """From `start` to `end` over the first `end_fraction` of training. Unlike a function, it is saved with an agent."""

    start: float
    end: float = 0.0
    end_fraction: float = 1.0

    def __post_init__(self) -> None:
        checks.real(-math.inf)("start", self.start)
        checks.real(-math.inf)("end", self.end)
        checks.real(0, 1, above=True)("end_fraction", self.end_fraction)

    def __call__(self, progress_remaining: float) -> float:
        done = (1 - progress_remaining) / self.end_fraction
        if done >= 1:
            return self.end
        return self.start + done * (self.end - self.start)
