"""Return estimators, as pure functions."""

import numpy as np
from numpy.typing import ArrayLike

from rollick import checks
from rollick.errors import BadValueError, ConfigError
from rollick.kernels import returns
from rollick.spaces.tree import Array, numeric


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    *,
    t: ArrayLike | None = None,
) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016).

        delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * gae_lambda * advantage[t + 1] * (row t + 1 continues row t)

    All arrays are `[T]`, or `[T, N]` for N streams.

    Args:
        reward: What followed each row's action.
        value: The value of each row's observation.
        next_value: The value of each row's true next observation. It isn't read on a terminated row.
        terminated: The episode ended, and nothing follows. It wins over `truncated`.
        truncated: The episode was stopped. The row bootstraps, and the trace ends.
        gamma: The discount.
        gae_lambda: The decay of the trace.
        t: The rows' `t` column. Give it if a `Reset` may have left a gap, where the trace must end too.

    Returns:
        The advantages: float32 if `reward` and both values are, and float64 otherwise.
    """
    gamma = checks.share("gamma", gamma)
    gae_lambda = checks.share("gae_lambda", gae_lambda)
    given = {
        "reward": reward,
        "value": value,
        "next_value": next_value,
        "terminated": terminated,
        "truncated": truncated,
    }
    if t is not None:
        given["t"] = t
    arrays = _checked_arrays(given)

    ends = arrays["truncated"].astype(bool)
    if t is not None:
        ends[:-1] |= arrays["t"][1:] != arrays["t"][:-1] + 1
    out = advantages(
        arrays["reward"], arrays["value"], arrays["next_value"], arrays["terminated"], ends, gamma, gae_lambda
    )

    if not np.isfinite(out).all():
        row = int(np.argwhere(~np.isfinite(out))[-1][0])  # the last, since a bad number spreads backwards in time
        raise ConfigError(f"gae: a reward or value in row {row} is NaN or infinite.")
    if all(arrays[name].dtype == np.float32 for name in ("reward", "value", "next_value")):
        return out.astype(np.float32)
    return out


def _checked_arrays(given: dict[str, ArrayLike]) -> dict[str, Array]:
    """The arguments of `gae` as arrays. They must be numeric and of one shape, and the flags must be 0 or 1."""
    try:
        arrays = {name: numeric(array, name) for name, array in given.items()}
    except BadValueError as error:
        raise ConfigError(f"gae: {error}.") from None
    shapes = {name: array.shape for name, array in arrays.items()}
    shape = shapes["reward"]
    if len(shape) not in (1, 2) or set(shapes.values()) != {shape}:
        raise ConfigError(f"gae needs arrays of one shape, [T] or [T, N], but got {shapes}.")
    for name in ("terminated", "truncated"):
        if arrays[name].dtype != bool and not np.isin(arrays[name], (0, 1)).all():
            raise ConfigError(f"gae: {name} must hold only 0 and 1, or booleans.")
    return arrays


def advantages(
    reward: Array, value: Array, next_value: Array, terminated: Array, ends: Array, gamma: float, gae_lambda: float
) -> Array:
    """`gae` in float64, for `[T]` or `[T, N]` arrays that are known to be sound.

    `ends` is true for each row that the next one doesn't continue. A terminated row ends its trace in any case.
    """
    streams = reward.shape[1] if reward.ndim == 2 else 1
    shape = (len(reward), streams)
    out = np.empty(shape)
    # One type and layout for every caller, so that the kernel is compiled once.
    returns.advantages(
        np.array(reward, np.float64, order="C").reshape(shape),
        np.array(value, np.float64, order="C").reshape(shape),
        np.array(next_value, np.float64, order="C").reshape(shape),
        np.array(terminated, bool, order="C").reshape(shape),
        np.array(ends, bool, order="C").reshape(shape),
        gamma,
        gae_lambda,
        out,
    )
    return out.reshape(reward.shape)
