"""Torch's random operations, written with uniform and normal numbers that come from the run's seed.

Each function takes the `RandomSource` and then the ATen operation's arguments, and returns its result. They run
under the tracer, so they give both the program and the eager values that it is checked against.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

_TINY = torch.finfo(torch.float32).tiny
_GAMMA_TRIES = 6  # each passes with a probability over 0.95, so all fail in fewer than 2e-8 of the draws


class RandomSource(Protocol):
    """Where the random numbers of a traced or checked function come from."""

    def random(self, shape: Sequence[int], gaussian: bool) -> Tensor:
        """New numbers at every call: standard normal, or else uniform on (0, 1)."""


def _uniform(source: RandomSource, shape: Sequence[int]) -> Tensor:
    return source.random(shape, gaussian=False)


def _gaussian(source: RandomSource, shape: Sequence[int]) -> Tensor:
    return source.random(shape, gaussian=True)


def _in_dtype(values: Tensor, options: dict[str, Any], default: torch.dtype = torch.float32) -> Tensor:
    """The values in the type that the operation's `dtype` option asks for, or else in the default."""
    return values.to(options.get("dtype") or default)


def _normal(
    source: RandomSource,
    mean: Tensor | float,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    if size is None:
        shapes = [part.shape for part in (mean, std) if isinstance(part, Tensor)]
        size = torch.broadcast_tensors(*map(torch.empty, shapes))[0].shape
    return _in_dtype(_gaussian(source, size) * std + mean, options)


def _whole_numbers(source: RandomSource, *arguments: Any, **options: Any) -> Tensor:
    """The arguments are `low, high, size`, or only `high, size`."""
    *limits, size = arguments
    low = limits[0] if len(limits) == 2 else 0
    count = limits[-1] - low
    numbers = (_uniform(source, size) * count).floor().clamp(max=count - 1) + low
    return _in_dtype(numbers, options, torch.int64)


def _multinomial(source: RandomSource, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """Each option waits for an exponential time at the rate of its weight, and the earliest are drawn."""
    totals = weights.sum(-1, keepdim=True)
    is_valid = (weights >= 0) & (totals > 0) & (totals < math.inf)
    if not torch._is_all_true(is_valid):  # noqa: SLF001 (the one branch on data that the tracer follows)
        raise RuntimeError(
            "The weights of multinomial must be finite and not negative, and each row needs one above 0."
        )
    if replacement and count > 1:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / -_uniform(source, weights.shape).log()
    if count == 1 or replacement:
        return speeds.argmax(-1, keepdim=count == 1)
    return speeds.topk(count).indices


def _dropout(source: RandomSource, x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    """The result, and which elements were kept. A `training` of None counts as true."""
    numbers = _uniform(source, x.shape)
    if training is False:
        return x, numbers >= 0
    kept = numbers >= p
    scale = 0 if p == 1 else 1 / (1 - p)
    return x * kept * scale, kept


def _log_gamma(source: RandomSource, alpha: Tensor) -> Tensor:
    """The logs of gamma draws, by the rejection method of Marsaglia and Tsang (2000) with a fixed number of tries.

    It draws with the shape alpha + 1, and brings that down to alpha with a uniform number to the power 1 / alpha.
    """
    shape = (*alpha.shape, _GAMMA_TRIES)
    scale = (alpha + 2 / 3).unsqueeze(-1)
    normal = _gaussian(source, shape)
    log_cube = 3 * (normal * (9 * scale).rsqrt()).clamp(min=-1).log1p()
    passes = _uniform(source, shape).log() < normal * normal / 2 + scale * (log_cube - log_cube.expm1())
    logs = torch.where(passes, log_cube, 0) + scale.log()
    first = logs.gather(-1, passes.float().argmax(-1, keepdim=True)).squeeze(-1)
    return first + _uniform(source, alpha.shape).log() / alpha


def _implicit_gradient(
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


def _gamma_gradient(source: RandomSource, alpha: Tensor, draw: Tensor) -> Tensor:
    """The derivative of a gamma draw by its shape, by way of the draw's log."""
    alpha = alpha.unsqueeze(-1)
    x = draw.unsqueeze(-1)

    def log_ratio_and_score(shifts: Tensor) -> tuple[Tensor, Tensor]:
        return alpha * shifts - x * shifts.expm1(), x.log() - alpha.digamma() + shifts

    return draw * _implicit_gradient(alpha - x, x, log_ratio_and_score)


def _dirichlet_gradient(source: RandomSource, draw: Tensor, alpha: Tensor, total: Tensor) -> Tensor:
    """The derivative of a beta draw x by alpha, over 1 - x, by way of the draw's logit."""
    x = draw.unsqueeze(-1)
    alpha = alpha.unsqueeze(-1)
    total = total.unsqueeze(-1)

    def log_ratio_and_score(shifts: Tensor) -> tuple[Tensor, Tensor]:
        logits = x.logit() + shifts
        log = functional.logsigmoid(logits)
        log_rest = functional.logsigmoid(-logits)
        log_ratio = alpha * (log - x.log()) + (total - alpha) * (log_rest - (-x).log1p())
        return log_ratio, log + (total.digamma() - alpha.digamma())

    return draw * _implicit_gradient(alpha - total * x, total * x * (1 - x), log_ratio_and_score)


DRAWS: dict[str, Callable[..., Any]] = {
    "rand": lambda source, size, **options: _in_dtype(_uniform(source, size), options),
    "randn": lambda source, size, **options: _in_dtype(_gaussian(source, size), options),
    "rand_like": lambda source, x, **options: _in_dtype(_uniform(source, x.shape), options, x.dtype),
    "randn_like": lambda source, x, **options: _in_dtype(_gaussian(source, x.shape), options, x.dtype),
    "randint": _whole_numbers,
    "randint_like": lambda source, x, *ends, **options: _whole_numbers(
        source, *ends, x.shape, dtype=options.get("dtype", x.dtype)
    ),
    "randperm": lambda source, n, **options: _in_dtype(_uniform(source, (n,)).argsort(), options, torch.int64),
    "normal": _normal,
    "normal_": lambda source, x, mean=0.0, std=1.0: x.copy_(_gaussian(source, x.shape) * std + mean),
    "uniform_": lambda source, x, low=0.0, high=1.0: x.copy_(_uniform(source, x.shape) * (high - low) + low),
    "exponential_": lambda source, x, rate=1.0: x.copy_(_uniform(source, x.shape).log() / -rate),
    "cauchy_": lambda source, x, median=0.0, scale=1.0: x.copy_(
        ((_uniform(source, x.shape) - 0.5) * math.pi).tan() * scale + median
    ),
    "bernoulli": lambda source, x, p=None: (_uniform(source, x.shape) < (x if p is None else p)).to(x.dtype),
    "bernoulli_": lambda source, x, p=0.5: x.copy_(_uniform(source, x.shape) < p),
    "multinomial": _multinomial,
    "_standard_gamma": lambda source, alpha: _log_gamma(source, alpha).exp().clamp(min=_TINY),
    "_standard_gamma_grad": _gamma_gradient,
    "_sample_dirichlet": lambda source, alpha: _log_gamma(source, alpha).softmax(-1).clamp(_TINY, 1 - 2**-24),
    "_dirichlet_grad": _dirichlet_gradient,
    "native_dropout": _dropout,
}
"""The stand-in for each random ATen operation, by its name."""
