"""Fitting outputs of any size, such as a power from 0 to 1,000 watts or a return of 2,000.

Adam moves each weight by about its learning rate in a step. So within pretraining's steps, a last layer would never
reach outputs that are far above 1, and would overshoot those that are far below.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from rollick.networks.actor_critic import ActorCritic
from rollick.networks.policy import Policy
from rollick.networks.search_policy import SearchPolicy
from rollick.spaces.tree import Array


class OutputUnits:
    """Has a network's last layer take gradient steps in the units of its targets. What it computes stays the same.

    Within `divided`, the weights of each output are divided by its unit. Within `multiplied`, the layer multiplies that
    output by the unit again. Units are powers of two, so neither rounds anything.

    Args:
        layer: The last layer. With None, nothing is changed.
        sizes: The size of the targets of the layer's last `len(sizes)` outputs. Any before those keep a unit of 1.
    """

    def __init__(self, layer: nn.Linear | None, sizes: Array) -> None:
        self._layer = layer
        if layer is not None:
            self._units = torch.ones(layer.out_features, device=layer.weight.device)
            self._units[layer.out_features - len(sizes) :] = torch.from_numpy(np.exp2(np.log2(sizes).round())).float()

    @contextlib.contextmanager
    def divided(self) -> Iterator[None]:
        """The context for a run of gradient steps."""
        self._scale_weights(power=-1)
        try:
            yield
        finally:
            self._scale_weights(power=1)

    @contextlib.contextmanager
    def multiplied(self) -> Iterator[None]:
        """The context for the forward pass of one gradient step."""
        with contextlib.ExitStack() as hooks:
            if self._layer is not None:
                hook = self._layer.register_forward_hook(lambda _, __, output: output * self._units, prepend=True)
                hooks.enter_context(hook)
            yield

    @torch.no_grad()
    def _scale_weights(self, power: int) -> None:
        if self._layer is None:
            return
        self._layer.weight.mul_(self._units[:, None] ** power)
        if self._layer.bias is not None:
            self._layer.bias.mul_(self._units**power)


def layer_of_reals(policy: Policy) -> nn.Linear | None:
    """The layer whose last outputs are real actions in the environment's units. None if there is none to train."""
    if not isinstance(policy, ActorCritic | SearchPolicy):
        return None
    if policy.action_head.squashed or not policy.space_spec.action.n_reals:
        return None
    return _trainable_last_layer(policy.actor)


def layer_of_values(policy: Policy) -> nn.Linear | None:
    """The last layer of an on-policy critic, whose inputs tanh keeps small. None if there is none to train."""
    return _trainable_last_layer(policy.critic) if isinstance(policy, ActorCritic) else None


def _trainable_last_layer(network: nn.Module) -> nn.Linear | None:
    layer = network[-1] if isinstance(network, nn.Sequential) else network
    # A subclass, as weight normalisation makes one, may derive its weights from others.
    if type(layer) is nn.Linear and all(parameter.requires_grad for parameter in layer.parameters()):
        return layer
    return None


@torch.no_grad()
def restart_from_means(layer: nn.Linear, outputs: Tensor, targets: Tensor) -> Tensor:
    """Have each output that explains under half of its targets' variance give their mean, as a better start.

    Args:
        outputs: `[rows, n]`: the last n outputs of `layer`, for some rows.
        targets: `[rows, n]`: what they should be.

    Returns:
        bool `[n]`: which outputs were changed.
    """
    variance, mean = torch.var_mean(targets, dim=0, correction=0)
    is_poor = (outputs - targets).square().mean(0) > variance / 2
    first = layer.out_features - len(is_poor)
    layer.weight[first:][is_poor] = 0
    if layer.bias is not None:
        layer.bias[first:][is_poor] = mean[is_poor]
    return is_poor


@torch.no_grad()
def scale_deviations(policy: Policy, log_factors: Tensor) -> None:
    """Multiply the standard deviation of each real action by `exp(log_factors)`, if the policy has one to train."""
    if not isinstance(policy, ActorCritic):
        return
    log_std = policy.log_std if policy.sde is None else policy.sde.log_std
    if log_std.requires_grad:  # gSDE may have one deviation for all actions
        log_std.add_(log_factors if log_std.shape[-1] == len(log_factors) else log_factors.mean())
