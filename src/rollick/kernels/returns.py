"""Recursions over time, and running moments."""

from rollick.kernels.jit import kernel
from rollick.spaces.tree import Array


@kernel
def advantages(
    reward: Array, value: Array, next_value: Array, terminated: Array, ends: Array,
    gamma: float, gae_lambda: float, out: Array,
) -> None:  # fmt: skip
    """`rollick.gae` over `[T, N]`. A trace stops where `terminated` or `ends` is set."""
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
    reward: Array, value: Array, next_value: Array, terminated: Array, ends: Array, weight: Array,
    gamma: float, gae_lambda: float, advantage: Array, value_target: Array,
) -> None:  # fmt: skip
    """`experience.pieces.traces` over `[N]`, where `weight` is the truncated importance ratio."""
    correction = 0.0  # the following row's value target, less its value
    for i in range(len(reward) - 1, -1, -1):
        total = reward[i] - value[i]
        if not terminated[i]:
            total += gamma * next_value[i]
            if not ends[i]:
                total += gamma * gae_lambda * correction
        correction = weight[i] * total
        advantage[i], value_target[i] = total, value[i] + correction


@kernel
def running_returns(reward: Array, t: Array, streams: Array, gamma: float, carried: Array, out: Array) -> None:
    """Each row's discounted sum of its episode's rewards so far. `carried` holds it for each stream."""
    for i in range(len(reward)):
        out[i] = carried[streams[i]] = reward[i] + (gamma * carried[streams[i]] if t[i] else 0.0)


@kernel
def merge_moments(moments: Array, first: int, values: Array) -> None:
    """`experience.features.merge_moments`, by the formulas of Chan et al. (1979)."""
    added = len(values)
    for j in range(values.shape[1]):
        count, mean, variance = moments[0, first + j], moments[1, first + j], moments[2, first + j]
        own_mean = squares = 0.0
        for i in range(added):
            own_mean += values[i, j]
        own_mean /= added
        for i in range(added):
            squares += (values[i, j] - own_mean) ** 2
        total, shift = count + added, own_mean - mean
        moments[0, first + j] = total
        moments[1, first + j] = mean + shift * added / total
        moments[2, first + j] = (count * variance + squares + shift**2 * count * added / total) / total
