"""Target networks: copies that lag behind."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn


class Target(nn.Module):
    """A frozen copy of a module, which `follow` moves toward the original. It is always in evaluation mode.

    Args:
        online: The module to copy.
        shared: Modules within `online` that the copy uses as they are, so that they aren't copied.

    Attributes:
        net: The copy. Calling the `Target` calls it.
    """

    def __init__(self, online: nn.Module, *shared: nn.Module) -> None:
        super().__init__()
        already_copied = {id(module): module for module in shared}
        self.net = copy.deepcopy(online, already_copied).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever `mode` is."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the copy."""
        return self.net(*args, **kwargs)

    @torch.no_grad()
    def follow(self, online: nn.Module, tau: float | Tensor) -> None:
        """Set each weight to `(1 - tau) * weight + tau * online_weight`, and copy the buffers of `online`."""
        for weight, online_weight in zip(self.net.parameters(), online.parameters(), strict=True):
            if isinstance(tau, Tensor):
                weight.lerp_(online_weight, tau)
            else:  # torch's lerp rounds differently at the ends of each thread's share
                weight.mul_(1 - tau).add_(online_weight * tau)
        for (name, buffer), online_buffer in zip(self.net.named_buffers(), online.buffers(), strict=True):
            # Only training reads batch norm's counter, and programs can't copy stored integers.
            if not name.endswith("num_batches_tracked"):
                buffer.copy_(online_buffer)
