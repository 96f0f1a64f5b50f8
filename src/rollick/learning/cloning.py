"""The likelihood that cloning maximises, for every kind of policy. B is the number of rows in a minibatch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.kernels import acting
from rollick.networks.batches import PolicyBatch
from rollick.networks.distributions import Distribution
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array

_DETERMINISTIC_STD = 0.1
_NEAR_LIMIT = 0.99  # tanh reaches a limit only at infinity, where no gradient is left for later training


class Labels(NamedTuple):
    """A teacher's actions in a policy's own units, as float32.

    Attributes:
        choices: `[rows, choices]`: each choice's index from 0.
        reals: `[rows, reals]`: the real numbers, before any squashing.
    """

    choices: Array
    reals: Array


def labels_for(policy: Policy, leaves: Sequence[Array]) -> Labels:
    """The labels of a batch of actions, which are given as the leaves of the action space."""
    spec = policy.space_spec.action
    n_rows = len(leaves[0])
    choice_parts: list[Array] = [np.zeros((n_rows, 0))]
    real_parts: list[Array] = [np.zeros((n_rows, 0))]
    for leaf, values in zip(spec.tree.leaves, spec.clip(leaves), strict=True):
        values = values.reshape(n_rows, leaf.size)
        starts = [start for start, _ in leaf.categories()]
        if starts:
            choice_parts.append(values.astype(np.int64) - starts)
        else:
            real_parts.append(values)
    reals = np.concatenate(real_parts, axis=1)
    if policy.action_head.squashed:
        span = spec.high - spec.low
        units = np.divide(2 * reals - spec.low - spec.high, span, out=np.zeros_like(reals), where=span > 0)
        reals = np.arctanh(units.clip(-_NEAR_LIMIT, _NEAR_LIMIT))
    return Labels(np.concatenate(choice_parts, axis=1).astype(np.float32), reals.astype(np.float32))


def action_distribution(policy: Policy, batch: PolicyBatch, temperature: float) -> Distribution:
    """The distribution of each row's action, before any squashing. Its mode is the policy's greedy action.

    A policy without a distribution is given one: the softmax of its options' values over `temperature`, or a Gaussian
    of fixed width around its real numbers.
    """
    outputs, log_std, _, _ = policy.acting_outputs(batch, greedy=True)
    spec = policy.space_spec.action
    if policy.head_kind == acting.VALUES_OF_OPTIONS:
        outputs = outputs / temperature
    if policy.head_kind == acting.MEAN_AND_LOG_STD:
        outputs, log_std = outputs.chunk(2, dim=1)
        log_std = log_std.clamp(acting.LOG_STD_MIN, acting.LOG_STD_MAX)
    if log_std is None or not policy.has_distribution:
        log_std = torch.full((1, spec.n_reals), math.log(_DETERMINISTIC_STD), device=outputs.device)
    return Distribution(spec, outputs, log_std, batch.get("mask"), squashed=False)


def cloning_loss(distribution: Distribution, choices: Tensor, reals: Tensor, least_std: Tensor) -> Tensor:
    """Each row's negative log-likelihood of the teacher's action, `[B]`, as if its reals had Gaussian noise.

    That is `-log p(choices, reals) + sum(least_std^2 / (2 * std^2))`. Without the noise, a teacher that is
    deterministic would drive `std` to zero, and the policy would never explore again.

    Args:
        choices: int64 `[B, choices]`.
        reals: `[B, reals]`.
        least_std: `[reals]`: the noise's standard deviation, and so the smallest `std` that is best for any teacher.
    """
    loss = -distribution.log_prob((choices, reals))
    if not len(least_std):
        return loss
    return loss + 0.5 * (least_std * torch.exp(-distribution.log_std)).square().sum(1)
