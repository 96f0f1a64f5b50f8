"""How far the mean of a few episodes may be from that of all."""

import math

import numpy as np

from rollick.spaces.tree import Array

_CONFIDENCE = 0.95
_GRID_POINTS = 10_001


def margin_of_mean(values: Array) -> float:
    """Half the width of the mean's 95% interval, by Student's t: t s / sqrt(n). For one value it is infinite."""
    n = len(values)
    if n < 2:
        return math.inf
    return _student_quantile(n - 1) * float(values.std(ddof=1)) / math.sqrt(n)


def _student_quantile(degrees: int) -> float:
    """The t that |T| stays below in 95% of cases, to seven digits.

    With T = sqrt(degrees) tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).
    """
    widest = min(math.pi / 2, 8 / math.sqrt(degrees))  # beyond it, the density is below 1e-13
    angles = np.linspace(0, widest, _GRID_POINTS)
    middles = (angles[:-1] + angles[1:]) / 2
    mass = np.append(0, np.cumsum(np.cos(middles) ** (degrees - 1)))
    angle = np.interp(_CONFIDENCE * mass[-1], mass, angles)
    return math.sqrt(degrees) * math.tan(angle)
