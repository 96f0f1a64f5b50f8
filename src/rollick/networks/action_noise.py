"""Noise that is added to real actions, in units where their bounds are -1 and 1. These are settings, with no state."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollick import checks
from rollick.envs.source import descends_from
from rollick.errors import ConfigError
from rollick.spaces.tree import Array


@dataclass(frozen=True, eq=False)
class NormalActionNoise:
    """Gaussian noise. Each argument is a number, or an array with one for each element of the action."""

    mean: Any
    sigma: Any


@dataclass(frozen=True, eq=False)
class OrnsteinUhlenbeckActionNoise:
    """Noise that is pulled toward `mean` at the rate `theta`. Each episode starts it at `initial_noise`, or at 0."""

    mean: Any
    sigma: Any
    theta: float = 0.15
    dt: float = 1e-2
    initial_noise: Any = None


ActionNoise = NormalActionNoise | OrnsteinUhlenbeckActionNoise


def check_noise(name: str, value: Any) -> ActionNoise | None:
    """SB3's classes of the same names pass too."""
    if value is None or isinstance(value, ActionNoise):
        return value
    if type(value).__module__.startswith("stable_baselines3."):
        if descends_from(value, "NormalActionNoise"):
            return NormalActionNoise(value._mu, value._sigma)
        if descends_from(value, "OrnsteinUhlenbeckActionNoise"):
            return OrnsteinUhlenbeckActionNoise(value._mu, value._sigma, value._theta, value._dt, value.initial_noise)
    raise checks.refuse(name, value, "a NormalActionNoise or an OrnsteinUhlenbeckActionNoise")


def noise_table(noise: ActionNoise, n_reals: int) -> Array:
    """The `action_noise` of a `HeadLayout`."""
    table = np.zeros((5, n_reals))
    for row, (name, value) in zip(table, _ordered(noise), strict=False):
        try:
            given = np.asarray(0.0 if value is None and name == "initial_noise" else value, np.float64).ravel()
        except (TypeError, ValueError):
            given = np.empty(0)
        signed = name in ("mean", "initial_noise")
        if given.size not in (1, n_reals) or not np.isfinite(given).all() or not (signed or (given >= 0).all()):
            raise ConfigError(
                f"The action noise's {name} is {value!r:.80}, but it must be one number or {n_reals}, finite"
                f"{'' if signed else ' and not negative'}."
            )
        row[:] = given
    return table


def _ordered(noise: ActionNoise) -> list[tuple[str, Any]]:
    names = ("mean", "sigma", "initial_noise", "theta", "dt")
    return [(name, getattr(noise, name)) for name in names if hasattr(noise, name)]
