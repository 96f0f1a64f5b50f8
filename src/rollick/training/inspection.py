"""`inspect`: what a policy's networks make of some observations."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused.eager import keeping_modes
from rollick.kernels.acting import LOG_STD_MAX, LOG_STD_MIN
from rollick.networks.actor_critic import ActorCritic
from rollick.networks.batches import PolicyBatch
from rollick.networks.continuous import ContinuousPolicy, SquashedPolicy
from rollick.networks.devices import deterministic
from rollick.networks.distributions import ILLEGAL, Distribution
from rollick.networks.online_q import OnlineQPolicy
from rollick.networks.policy import Policy
from rollick.networks.q_policy import QPolicy
from rollick.networks.search_policy import SearchPolicy
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array
from rollick.training.predict import ActedRows

_QUANTITIES = ("value", "probs", "q_values", "mean", "std", "log_prob")
_NEARLY_ONE = 1 - 1e-7  # an action at a limit would be an infinite draw


@dataclasses.dataclass(frozen=True, eq=False)
class Inspection(Mapping[str, Array]):
    """What `model.inspect` found. For a batch, each array has a first axis more.

    A quantity that the algorithm lacks is None. As a mapping, this holds only those that it has. What a critic
    gives is None too if that is a central one, or if the observation lacks the `critic_only_keys`.

    Attributes:
        action: The action that `log_prob` and the critics' `q_values` are about.
        state: The state that follows that action, for the next call of `inspect` or `predict`.
        value: The critic's value of the observation. For DQN and PQN, that of its best legal option.
        probs: The probability of each option, in the order of a mask. An illegal one has 0.
        q_values: For DQN and PQN, each option's value, or -inf if it is illegal. Else each critic's value of `action`.
        mean, std: The Gaussian of each real number of an action, before any squashing or clipping.
        log_prob: The log-probability of `action`. For squashed actions, it is their density within [-1, 1].
    """

    action: Any
    state: Array | None
    value: Array | None = None
    probs: Array | None = None
    q_values: Array | None = None
    mean: Array | None = None
    std: Array | None = None
    log_prob: Array | None = None

    def __getitem__(self, name: str) -> Array:
        values: Array | None = getattr(self, name) if name in _QUANTITIES else None
        if values is None:
            raise KeyError(f"This model has no {name!r}. It has {list(self)}.")
        return values

    def __iter__(self) -> Iterator[str]:
        return (name for name in _QUANTITIES if getattr(self, name) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def inspect_rows(policy: Policy, acted: ActedRows, has_trained_critic: bool) -> Inspection:
    """Run the policy's networks with torch on rows that hold observations and actions."""
    with keeping_modes(policy), torch.no_grad(), deterministic(policy.device):
        batch = policy.eval().batch_reader(acted.table)(acted.rows)
        if isinstance(policy, QPolicy | OnlineQPolicy):
            found = _of_q_policy(policy, batch)
        elif isinstance(policy, ContinuousPolicy):
            found = _of_continuous_policy(policy, batch, acted)
        elif isinstance(policy, SearchPolicy):  # it has neither values nor a distribution
            found = {}
        else:
            assert isinstance(policy, ActorCritic)
            found = _of_actor_critic(policy, batch, acted)
            if not has_trained_critic:
                found.pop("value", None)
    arrays = {name: tensor.float().cpu().numpy().copy() for name, tensor in found.items()}
    if not acted.is_batch:
        arrays = {name: values[0] for name, values in arrays.items()}
    return Inspection(acted.action, acted.state, **arrays)


def _of_actor_critic(policy: ActorCritic, batch: PolicyBatch, acted: ActedRows) -> dict[str, Tensor]:
    if not acted.has_critic_inputs:
        return _of_distribution(policy.action_distribution(batch), policy, acted)
    distribution, value = policy(batch)
    return {"value": value, **_of_distribution(distribution, policy, acted)}


def _of_q_policy(policy: QPolicy | OnlineQPolicy, batch: PolicyBatch) -> dict[str, Tensor]:
    q_values = policy.acting_outputs(batch, greedy=True).outputs
    if "mask" in batch:
        q_values = q_values.masked_fill(~batch["mask"], -math.inf)
    return {"q_values": q_values, "value": q_values.amax(1)}


def _of_continuous_policy(policy: ContinuousPolicy, batch: PolicyBatch, acted: ActedRows) -> dict[str, Tensor]:
    spec = policy.space_spec.action
    _, reals = _choices_and_reals(spec, acted)
    units = torch.from_numpy(_to_units(spec, reals).astype(np.float32)).to(policy.device)
    found = {"q_values": policy.q_values(batch, units).T} if acted.has_critic_inputs else {}
    if isinstance(policy, SquashedPolicy):
        outputs = policy.acting_outputs(batch, greedy=True)
        if outputs.log_std is None:
            mean, log_std = outputs.outputs.chunk(2, dim=1)
            log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
        else:  # gSDE
            mean = outputs.outputs
            log_std = outputs.log_std
        found |= _of_distribution(Distribution(spec, mean, log_std, mask=None, squashed=True), policy, acted)
    return found


def _of_distribution(distribution: Distribution, policy: Policy, acted: ActedRows) -> dict[str, Tensor]:
    spec = policy.space_spec.action
    choices, reals = _choices_and_reals(spec, acted)
    if distribution.squashed:
        reals = np.arctanh(np.clip(_to_units(spec, reals), -_NEARLY_ONE, _NEARLY_ONE))
    draws = torch.from_numpy(reals.astype(np.float32)).to(policy.device)
    log_prob = distribution.log_prob((torch.from_numpy(choices).to(policy.device), draws))
    found = {"log_prob": log_prob.masked_fill(log_prob <= ILLEGAL / 2, -math.inf)}
    if spec.n_options:
        found["probs"] = distribution.logits.exp()
    if spec.n_reals:
        found["mean"] = distribution.mean
        found["std"] = distribution.log_std.exp()
    return found


def _choices_and_reals(spec: ActionSpec, acted: ActedRows) -> tuple[Array, Array]:
    """The actions as each choice's index from 0, `[B, choices]`, and the real numbers, `[B, reals]`."""
    n_rows = len(acted.rows)
    choices = [np.zeros((n_rows, 0), np.int64)]
    reals = [np.zeros((n_rows, 0))]
    leaves = spec.clip([column[acted.rows] for column in acted.table.leaves("action")])
    for leaf, values in zip(spec.tree.leaves, leaves, strict=True):
        values = values.reshape(n_rows, leaf.size)
        starts = [start for start, _ in leaf.categories()]
        if starts:
            choices.append(values.astype(np.int64) - starts)
        else:
            reals.append(values)
    return np.concatenate(choices, axis=1), np.concatenate(reals, axis=1)


def _to_units(spec: ActionSpec, reals: Array) -> Array:
    """Real numbers mapped from their limits to [-1, 1]. One whose limits are equal becomes 0."""
    span = spec.high - spec.low
    return np.where(span > 0, 2 * (reals - spec.low) / np.where(span > 0, span, 1) - 1, 0)
