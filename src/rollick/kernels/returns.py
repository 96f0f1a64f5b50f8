"""Recursions over time, and running moments. All numbers are float64."""

from rollick.kernels.jit import kernel
from rollick.spaces.tree import Array

# The rows of `moments`, which is `[3, features]`.
COUNT, MEAN, VARIANCE = range(3)


@kernel
def advantages(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    ends: Array,
    gamma: float,
    gae_lambda: float,
    out: Array,
) -> None:
    """Fill `out` with generalised advantage estimates, for `rollick.gae`. Every array is `[T, N]`.

    A trace stops where `terminated` or `ends` is set. A row bootstraps from `next_value` unless it is terminated.
    """
    steps, streams = reward.shape
    for t in range(steps - 1, -1, -1):
        for i in range(streams):
            advantage = reward[t, i] - value[t, i]
            if not terminated[t, i]:
                advantage += gamma * next_value[t, i]
                if t + 1 < steps and not ends[t, i]:
                    advantage += gamma * gae_lambda * out[t + 1, i]
            out[t, i] = advantage


@kernel
def traces(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    ends: Array,
    weight: Array,
    gamma: float,
    gae_lambda: float,
    advantage: Array,
    value_target: Array,
) -> None:
    """Fill `advantage` and `value_target` by V-trace (Espeholt et al., 2018). Every array is `[N]`, in stream order.

    `weight` is each row's truncated importance ratio, and `ends` is set where the next row doesn't continue a row.
    """
    correction = 0.0  # the following row's value target, less its value
    for i in range(len(reward) - 1, -1, -1):
        total = reward[i] - value[i]
        if not terminated[i]:
            total += gamma * next_value[i]
            if not ends[i]:
                total += gamma * gae_lambda * correction
        correction = weight[i] * total
        target = value[i] + correction
        advantage[i] = total
        value_target[i] = target


@kernel
def running_returns(reward: Array, t: Array, streams: Array, gamma: float, carried: Array, out: Array) -> None:
    """Fill `out` with each row's discounted sum of its episode's rewards so far, which reward scaling goes by.

    `reward`, `t`, `streams` and `out` are `[N]`. `carried` `[streams]` holds each stream's latest sum, and is updated.
    """
    for i in range(len(reward)):
        earlier = gamma * carried[streams[i]] if t[i] else 0.0
        total = reward[i] + earlier
        out[i] = total
        carried[streams[i]] = total


@kernel
def merge_moments(moments: Array, first: int, values: Array) -> None:
    """Take `values` `[B, n]` into the running count, mean and variance in n columns of `moments`, from column `first`.

    The formulas are those of Chan et al. (1979).
    """
    added = len(values)
    for j in range(values.shape[1]):
        column = first + j
        count = moments[COUNT, column]
        mean = moments[MEAN, column]
        variance = moments[VARIANCE, column]
        added_mean = 0.0
        for i in range(added):
            added_mean += values[i, j]
        added_mean /= added
        added_squares = 0.0
        for i in range(added):
            added_squares += (values[i, j] - added_mean) ** 2
        total = count + added
        shift = added_mean - mean
        moments[COUNT, column] = total
        moments[MEAN, column] = mean + shift * added / total
        moments[VARIANCE, column] = (count * variance + added_squares + shift**2 * count * added / total) / total
