"""Batch renormalisation (Ioffe, 2017), in the form that sb3-contrib's CrossQ has."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

LONGEST_WARMUP = 2**24 - 1
"""A layer counts its steps in float32, which stops rising just beyond this."""

_MOST_RATIO = 3.0
_MOST_SHIFT = 5.0
_LEAST_VARIANCE = 1e-30  # the root of 0 has no derivative


class BatchRenorm(nn.Module):
    """Standardises each feature of `[B, features]`, and then scales and shifts it by learnt weights.

    It uses its running statistics, in training mode too. Only within `batch_statistics` does it use those of the
    batch, and move the running ones toward them. After the warm-up the batch's are corrected toward the running ones,
    and no gradient goes through that correction.

    Args:
        momentum: How far the running statistics move toward each batch's.
        eps: What is added to a variance before its root is taken.
        warmup_steps: For how many batches there is no correction.
    """

    running_mean: Tensor
    running_var: Tensor
    steps: Tensor

    def __init__(self, n_features: int, momentum: float, eps: float, warmup_steps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(n_features))
        self.bias = nn.Parameter(torch.zeros(n_features))
        self.register_buffer("running_mean", torch.zeros(n_features))
        self.register_buffer("running_var", torch.ones(n_features))
        self.register_buffer("steps", torch.zeros(()))
        self.momentum = momentum
        self.eps = eps
        self.warmup_steps = warmup_steps
        self.uses_batch = False

    def forward(self, x: Tensor) -> Tensor:
        """The result, in the shape of `x`."""
        x = x.float()  # under autocast too
        if not self.uses_batch:
            scale = self.weight * (self.running_var + self.eps).rsqrt()
            return torch.addcmul(self.bias, x - self.running_mean, scale)

        mean = x.mean(0)
        centred = x - mean
        variance = (centred * centred).sum(0) / (len(x) - 1)
        with torch.no_grad():
            ratio, shift = self._correction(mean, variance)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance, self.momentum)
            self.steps.add_(1)
        scale = self.weight * (variance / ratio.square() + self.eps).rsqrt()
        offset = shift * variance.clamp(min=_LEAST_VARIANCE).sqrt() / ratio
        return torch.addcmul(self.bias + offset * scale, centred, scale)

    def _correction(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The paper's r and d: the batch's deviation, and how far its mean is off, in running deviations."""
        running_std = (self.running_var + self.eps).sqrt()
        ratio = ((variance + self.eps).sqrt() / running_std).clamp(1 / _MOST_RATIO, _MOST_RATIO)
        shift = ((mean - self.running_mean) / running_std).clamp(-_MOST_SHIFT, _MOST_SHIFT)
        is_warm = self.steps > self.warmup_steps
        return torch.where(is_warm, ratio, 1.0), torch.where(is_warm, shift, 0.0)


def _layers_of(network: nn.Module) -> list[BatchRenorm]:
    return [module for module in network.modules() if isinstance(module, BatchRenorm)]


def running_statistics(network: nn.Module) -> list[Tensor]:
    """The running means and variances of all `BatchRenorm` layers of `network`."""
    return [statistic for layer in _layers_of(network) for statistic in (layer.running_mean, layer.running_var)]


@contextlib.contextmanager
def batch_statistics(network: nn.Module) -> Iterator[None]:
    """A context in which the `BatchRenorm` layers of `network` use, and learn from, each batch's statistics."""
    layers = _layers_of(network)
    for layer in layers:
        layer.uses_batch = True
    try:
        yield
    finally:
        for layer in layers:
            layer.uses_batch = False
