"""Giving a network's batch renormalisation the statistics of a data set."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rollick.networks.renorm import BatchRenorm


def has_running_statistics(network: nn.Module) -> bool:
    """Whether the network has layers that `calibrating` would set."""
    return any(isinstance(module, BatchRenorm) for module in network.modules())


@contextlib.contextmanager
def calibrating(network: nn.Module, keeps_outputs: bool) -> Iterator[None]:
    """A context in which each `BatchRenorm` that runs takes its input's statistics for its running ones.

    A batch's own statistics are too noisy to clone a teacher precisely. So cloning uses fixed ones, and these must
    end up as those that later training will find, or it would shift the clone.

    Args:
        keeps_outputs: Change each layer's weight and bias too, so that it computes the same function as before.
    """

    @torch.no_grad()
    def take_statistics(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0].float(), dim=0)
        if keeps_outputs:
            slope = layer.weight * (layer.running_var + layer.eps).rsqrt()
            layer.bias += slope * (mean - layer.running_mean)
            layer.weight.copy_(slope * (variance + layer.eps).sqrt())
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, BatchRenorm):
                hooks.enter_context(module.register_forward_pre_hook(take_statistics))
        yield
