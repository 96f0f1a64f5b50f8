"""Torch's random operations, written with uniform and normal numbers that come from the run's seed.

Each function takes the `Noise` and then the ATen operation's arguments, and returns its result. They run under the
tracer, so they give both the program and the eager values that it is checked against.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

_TINY = torch.finfo(torch.float32).tiny
_GAMMA_TRIES = 6  # each passes with a probability over 0.95, so all fail in fewer than 2e-8 of the draws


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
    totals = weights.sum(-1, keepdim=True)
    if not torch._is_all_true((weights >= 0) & (totals > 0) & (totals < math.inf)):
        raise RuntimeError(
            "The weights of multinomial must be finite and not negative, and each row needs one above 0."
        )
    if replacement and count > 1:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / -noise.random(weights.shape, False).log()
    if count == 1 or replacement:
        return speeds.argmax(-1, keepdim=count == 1)
    return speeds.topk(count).indices


def _dropout(noise: Noise, x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = noise.random(x.shape, False) >= (0 if training is False else p)
    return x if training is False else x * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _log_gamma(noise: Noise, alpha: Tensor) -> Tensor:
    """The logs of gamma draws, by the rejection method of Marsaglia and Tsang (2000) with a fixed number of tries.

    It draws with the shape alpha + 1, and brings that down to alpha with a uniform number to the power 1 / alpha.
    """
    shape, scale = (*alpha.shape, _GAMMA_TRIES), (alpha + 2 / 3).unsqueeze(-1)
    normal = noise.random(shape, True)
    log_cube = 3 * (normal * (9 * scale).rsqrt()).clamp(min=-1).log1p()
    passes = noise.random(shape, False).log() < normal * normal / 2 + scale * (log_cube - log_cube.expm1())
    logs = torch.where(passes, log_cube, 0) + scale.log()
    first = logs.gather(-1, passes.float().argmax(-1, keepdim=True)).squeeze(-1)
    return first + noise.random(alpha.shape, False).log() / alpha


def _implicit_slope(
    rise: Tensor, curvature: Tensor, log_ratio_and_score: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """How a draw y of a log-concave density q moves with a parameter while its quantile stays (Figurnov et al., 2018).

    That is the integral of score(t) q(t) / q(y) from y to either infinity, where the score is the derivative of log q
    by the parameter. It is summed at doubly exponential distances on the side where q falls. `rise` and `curvature`
    are the first derivative of log q at y, and minus the second. The function is given t - y.
    """
    nodes = torch.arange(-2.5, 5.6, 0.25)
    unit = torch.where(rise > 0, -1.0, 1.0) * (rise * rise + curvature).rsqrt()
    shifts = unit * (nodes - (-nodes).exp()).exp()
    log_ratio, score = log_ratio_and_score(shifts)
    return (score * log_ratio.exp() * shifts * (0.25 + 0.25 * (-nodes).exp())).sum(-1)


def _gamma_slope(noise: Noise, alpha: Tensor, draw: Tensor) -> Tensor:
    """The derivative of a gamma draw by its shape, by way of the draw's log."""
    alpha, x = alpha.unsqueeze(-1), draw.unsqueeze(-1)

    def log_ratio_and_score(shifts: Tensor) -> tuple[Tensor, Tensor]:
        return alpha * shifts - x * shifts.expm1(), x.log() - alpha.digamma() + shifts

    return draw * _implicit_slope(alpha - x, x, log_ratio_and_score)


def _dirichlet_slope(noise: Noise, draw: Tensor, alpha: Tensor, total: Tensor) -> Tensor:
    """The derivative of a beta draw x by alpha, over 1 - x, by way of the draw's logit."""
    x, alpha, total = draw.unsqueeze(-1), alpha.unsqueeze(-1), total.unsqueeze(-1)

    def log_ratio_and_score(shifts: Tensor) -> tuple[Tensor, Tensor]:
        logits = x.logit() + shifts
        log, log_rest = functional.logsigmoid(logits), functional.logsigmoid(-logits)
        log_ratio = alpha * (log - x.log()) + (total - alpha) * (log_rest - (-x).log1p())
        return log_ratio, log + (total.digamma() - alpha.digamma())

    return draw * _implicit_slope(alpha - total * x, total * x * (1 - x), log_ratio_and_score)


DRAWS: dict[str, Callable[..., Any]] = {
    "rand": lambda noise, size, **options: _as(noise.random(size, False), options),
    "randn": lambda noise, size, **options: _as(noise.random(size, True), options),
    "rand_like": lambda noise, x, **options: _as(noise.random(x.shape, False), options, x.dtype),
    "randn_like": lambda noise, x, **options: _as(noise.random(x.shape, True), options, x.dtype),
    "randint": _whole_numbers,
    "randint_like": lambda noise, x, *ends, **options: _whole_numbers(
        noise, *ends, x.shape, dtype=options.get("dtype", x.dtype)
    ),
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
    "_standard_gamma": lambda noise, alpha: _log_gamma(noise, alpha).exp().clamp(min=_TINY),
    "_standard_gamma_grad": _gamma_slope,
    "_sample_dirichlet": lambda noise, alpha: _log_gamma(noise, alpha).softmax(-1).clamp(_TINY, 1 - 2**-24),
    "_dirichlet_grad": _dirichlet_slope,
    "native_dropout": _dropout,
}
