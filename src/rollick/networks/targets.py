"""Target networks: copies that lag behind."""

import copy

import torch
from torch import nn

from rollick.networks.inputs import Inputs


class Target(nn.Module):
    """A frozen copy of `online`, as its child `net`. It is always in evaluation mode."""

    def __init__(self, online: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.net = copy.deepcopy(online, {id(inputs): inputs}).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Target":
        return super().train(False)

    @torch.no_grad()
    def follow(self, online: nn.Module, tau: float) -> None:
        """Move the share `tau` of the way to `online`. `kernels.optimisers.polyak` is the fused form."""
        own: list[torch.Tensor] = list(self.net.parameters())
        if own:
            torch._foreach_lerp_(own, list(online.parameters()), tau)
        for lagging, buffer in zip(self.net.buffers(), online.buffers(), strict=True):
            lagging.copy_(buffer)
