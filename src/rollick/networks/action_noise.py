"""Noise that is added to real actions, in units where their limits are -1 and 1. These are settings, with no state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollick import checks
from rollick.envs.source import descends_from
from rollick.errors import ConfigError
from rollick.spaces.tree import Array

_TABLE_ROWS = ("mean", "sigma", "initial_noise", "theta", "dt")
"""The parameters of a noise, in the order of the rows of `HeadLayout.action_noise`."""
_MAY_BE_NEGATIVE = ("mean", "initial_noise")


@dataclass(frozen=True, eq=False)
class NormalActionNoise:
    """Gaussian noise on the actions of SAC, TD3 or DDPG, in units where the actions' limits are -1 and 1.

    Attributes:
        mean: The noise's mean: a number, or an array with one for each element of the action.
        sigma: The noise's standard deviation: a number, or such an array.
    """

    mean: ArrayLike
    sigma: ArrayLike


@dataclass(frozen=True, eq=False)
class OrnsteinUhlenbeckActionNoise:
    """Noise that is correlated in time, in units where the actions' limits are -1 and 1.

    At each step it changes by `theta * (mean - noise) * dt + sigma * sqrt(dt) * N(0, 1)`.

    Attributes:
        mean: What the noise is pulled toward: a number, or an array with one for each element of the action.
        sigma: The scale of the random part: a number, or such an array.
        theta: The rate of the pull toward `mean`.
        dt: The time that one step stands for.
        initial_noise: The noise with which each episode starts. None stands for 0.
    """

    mean: ArrayLike
    sigma: ArrayLike
    theta: float = 0.15
    dt: float = 1e-2
    initial_noise: ArrayLike | None = None


ActionNoise = NormalActionNoise | OrnsteinUhlenbeckActionNoise


def check_noise(name: str, value: Any) -> ActionNoise | None:
    """Check the setting `action_noise`. SB3's classes of the same names pass too, and are converted."""
    if value is None or isinstance(value, ActionNoise):
        return value
    if type(value).__module__.startswith("stable_baselines3."):
        if descends_from(value, "NormalActionNoise"):
            return NormalActionNoise(mean=value._mu, sigma=value._sigma)  # noqa: SLF001 - SB3 has no public names
        if descends_from(value, "OrnsteinUhlenbeckActionNoise"):
            return OrnsteinUhlenbeckActionNoise(
                mean=value._mu,  # noqa: SLF001 - SB3 has no public name
                sigma=value._sigma,  # noqa: SLF001 - SB3 has no public name
                theta=value._theta,  # noqa: SLF001 - SB3 has no public name
                dt=value._dt,  # noqa: SLF001 - SB3 has no public name
                initial_noise=value.initial_noise,
            )
    raise checks.refuse(name, value, "a NormalActionNoise or an OrnsteinUhlenbeckActionNoise")


def noise_table(noise: ActionNoise, n_reals: int) -> Array:
    """A noise's parameters as the `action_noise` of a `HeadLayout`, `[5, n_reals]`. Those that it lacks are zero."""
    table = np.zeros((len(_TABLE_ROWS), n_reals))
    for row, name in enumerate(_TABLE_ROWS):
        value = getattr(noise, name, 0.0)
        if name == "initial_noise" and value is None:
            continue
        table[row] = _checked_parameter(name, value, n_reals)
    return table


def _checked_parameter(name: str, value: Any, n_reals: int) -> Array:
    """One parameter of a noise as a flat array, of one number or of `n_reals`."""
    try:
        numbers = np.asarray(value, np.float64).ravel()
    except (TypeError, ValueError):
        numbers = np.empty(0)  # which is refused below
    may_be_negative = name in _MAY_BE_NEGATIVE
    has_valid_signs = may_be_negative or (numbers >= 0).all()
    if numbers.size not in (1, n_reals) or not np.isfinite(numbers).all() or not has_valid_signs:
        signs = "" if may_be_negative else " and not negative"
        raise ConfigError(
            f"The action noise's {name} is {value!r:.80}, but it must be one number or {n_reals}, finite{signs}."
        )
    return numbers
