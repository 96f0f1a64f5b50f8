"""Torch's random operations, written with uniform and normal numbers that come from the run's seed.

Each function takes the `Noise` and then the ATen operation's arguments, and returns its result. They run under the
tracer, so they give both the program and the eager values that it is checked against.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Noise(Protocol):
    def random(self, shape: Sequence[int], gaussian: bool) -> Tensor:
        """New numbers at every call: standard normal, or else uniform on (0, 1)."""


def _as(values: Tensor, options: dict[str, Any], default: torch.dtype = torch.float32) -> Tensor:
    return values.to(options.get("dtype") or default)


def _normal(noise: Noise, mean: Any, std: Any = 1.0, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    shapes = [part.shape for part in (mean, std) if isinstance(part, Tensor)]
    shape = torch.broadcast_tensors(*map(torch.empty, shapes))[0].shape if size is None else size
    return _as(noise.random(shape, True) * std + mean, options)


def _whole_numbers(noise: Noise, *arguments: Any, **options: Any) -> Tensor:
    *ends, size = arguments
    low, high = ends if len(ends) == 2 else (0, *ends)
    return _as((noise.random(size, False) * (high - low)).floor().clamp(max=high - low - 1) + low, options, torch.int64)


def _multinomial(noise: Noise, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """Each option waits for an exponential time at the rate of its weight, and the earliest are drawn."""
    if replacement and count > 1:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / -noise.random(weights.shape, False).log()
    if count == 1 or replacement:
        return speeds.argmax(-1, keepdim=count == 1)
    return speeds.topk(count).indices


def _dropout(noise: Noise, x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = noise.random(x.shape, False) >= (0 if training is False else p)
    return x if training is False else x * kept * (0 if p == 1 else 1 / (1 - p)), kept


DRAWS: dict[str, Callable[..., Any]] = {
    "rand": lambda noise, size, **options: _as(noise.random(size, False), options),
    "randn": lambda noise, size, **options: _as(noise.random(size, True), options),
    "rand_like": lambda noise, x, **options: _as(noise.random(x.shape, False), options, x.dtype),
    "randn_like": lambda noise, x, **options: _as(noise.random(x.shape, True), options, x.dtype),
    "randint": _whole_numbers,
    "randint_like": lambda noise, x, *ends, **options: _whole_numbers(noise, *ends, x.shape, dtype=x.dtype),
    "randperm": lambda noise, n, **options: _as(noise.random((n,), False).argsort(), options, torch.int64),
    "normal": _normal,
    "normal_": lambda noise, x, mean=0.0, std=1.0: x.copy_(noise.random(x.shape, True) * std + mean),
    "uniform_": lambda noise, x, low=0.0, high=1.0: x.copy_(noise.random(x.shape, False) * (high - low) + low),
    "exponential_": lambda noise, x, rate=1.0: x.copy_(noise.random(x.shape, False).log() / -rate),
    "cauchy_": lambda noise, x, median=0.0, scale=1.0: x.copy_(
        ((noise.random(x.shape, False) - 0.5) * math.pi).tan() * scale + median
    ),
    "bernoulli": lambda noise, x, p=None: (noise.random(x.shape, False) < (x if p is None else p)).to(x.dtype),
    "bernoulli_": lambda noise, x, p=0.5: x.copy_(noise.random(x.shape, False) < p),
    "multinomial": _multinomial,
    "native_dropout": _dropout,
}
