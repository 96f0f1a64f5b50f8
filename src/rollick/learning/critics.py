"""The critic of each kind of policy, as pretraining fits it to a teacher's returns. B is the number of rows."""

import math

import numpy as np
import torch
from torch import Tensor

from rollick.experience.returns import advantages
from rollick.experience.rollout import breaks
from rollick.experience.table import Table
from rollick.kernels.acting import VALUES_OF_OPTIONS
from rollick.learning.batches import Minibatch
from rollick.learning.cloning import action_distribution
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import PolicyBatch
from rollick.networks.continuous import ContinuousPolicy
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array

_ROWS_AT_ONCE = 1024


def has_critic(policy: Policy, uses_replay: bool) -> bool:
    """Whether the library knows the policy's critic. A user's off-policy algorithm on an `ActorCritic` has its own."""
    if isinstance(policy, ActorCritic):
        return not uses_replay
    return isinstance(policy, ContinuousPolicy) or acts_by_values(policy)


def acts_by_values(policy: Policy) -> bool:
    """Whether the policy takes the option with the highest value, so that one network is both actor and critic."""
    return policy.head_kind == VALUES_OF_OPTIONS and hasattr(policy, "q_values")


def row_values(policy: Policy, batch: Minibatch) -> Tensor:
    """Each critic's estimate of the return from each row, `[critics, B]`. A Q function's is for the row's action."""
    if isinstance(policy, ActorCritic):
        return policy.state_values(batch)[None]
    assert isinstance(batch.actions, Tensor)
    if isinstance(policy, ContinuousPolicy):
        return policy.q_values(batch, batch.actions)
    return policy.acting_outputs(batch, greedy=True).outputs.gather(1, batch.actions).T


def discounted_returns(table: Table, rows: Array, reward: Array, gamma: float, policy: Policy | None) -> Array:
    """The return from each of some closed rows, which are in their order and have these rewards.

    Where the rows break off without a termination, the policy's critic gives the rest. Without a policy, that is 0.
    """
    terminated = table["terminated"][rows]
    ends = breaks(rows, table["_position"])
    next_value = np.zeros(len(rows))
    if policy is not None:
        read_batch = policy.eval().batch_reader(table)
        open_ends = np.flatnonzero(ends & ~terminated)
        for first in range(0, len(open_ends), _ROWS_AT_ONCE):
            block = open_ends[first : first + _ROWS_AT_ONCE]
            next_value[block] = _greedy_values(policy, read_batch(rows[block], ahead=1)).float().cpu().numpy()
    # With values of zero within a run and no decay of the trace, an advantage is the return.
    return advantages(reward, np.zeros(len(rows)), next_value, terminated, ends, gamma, gae_lambda=1.0)


@torch.no_grad()
def _greedy_values(policy: Policy, batch: PolicyBatch) -> Tensor:
    """The value of each row's state, `[B]`. A Q function's is for the policy's greedy action."""
    if isinstance(policy, ActorCritic):
        return policy.state_values(batch)
    if isinstance(policy, ContinuousPolicy):
        action = action_distribution(policy, batch, temperature=1.0).mean.tanh()
        return policy.q_values(batch, action).mean(0)
    values = policy.acting_outputs(batch, greedy=True).outputs
    if "mask" in batch:
        values = values.masked_fill(~batch["mask"], -math.inf)
    return values.amax(1)
