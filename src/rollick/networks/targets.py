"""Target networks: copies that lag behind."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class Target(nn.Module):
    """A frozen copy of the module `online`, as its child `net`. It is always in evaluation mode.

    Calling it calls that copy. Any `shared` modules within `online` are used as they are, and not copied.
    """

    def __init__(self, online: nn.Module, *shared: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(online, {id(module): module for module in shared}).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Target":
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.net(*args, **kwargs)

    @torch.no_grad()
    def follow(self, online: nn.Module, tau: float | Tensor) -> None:
        """Move each weight the share `tau` of the way to that of `online`, and copy its buffers."""
        for lagging, weight in zip(self.net.parameters(), online.parameters(), strict=True):
            if isinstance(tau, Tensor):
                lagging.lerp_(weight, tau)
            else:  # torch's lerp rounds otherwise at the ends of each thread's share
                lagging.mul_(1 - tau).add_(weight * tau)
        for (name, own), buffer in zip(self.net.named_buffers(), online.buffers(), strict=True):
            # Only training reads batch norm's counter, and programs can't copy stored integers.
            if not name.endswith("num_batches_tracked"):
                own.copy_(buffer)
