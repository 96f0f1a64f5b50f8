"""Sums, extremes, moments, norms, running sums and sorting."""

import math

import torch

from rollick.engines.fused.arrays import Axes, along, axes_of, mean, reduce, scan, total
from rollick.engines.fused.graph import Value
from rollick.engines.fused.rules.pointwise import Number, cast, is_finite, power, sign, truth
from rollick.engines.fused.rules.registry import simple_rules


def _smallest(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return -reduce("max", -x, axes, keep)


def _max(x: Value, axis: int | None = None, keep: bool = False) -> Value | tuple[Value, Value]:
    """The largest of all elements, or the largest along an axis together with its index."""
    largest = reduce("max", x, axis, keep)
    return largest if axis is None else (largest, reduce("argmax", x, axis, keep))


def _min(x: Value, axis: int | None = None, keep: bool = False) -> Value | tuple[Value, Value]:
    """The smallest of all elements, or the smallest along an axis together with its index."""
    smallest = _smallest(x, axis, keep)
    return smallest if axis is None else (smallest, reduce("argmax", -x, axis, keep))


def _variance(x: Value, axes: Axes = None, correction: float | None = None, keepdim: bool = False) -> Value:
    centred = x - mean(x, axes, keep=True)
    count = math.prod(x.shape[axis] for axis in axes_of(x, axes))
    if correction is None:
        correction = 1
    return total(centred * centred, axes, keepdim) / max(0, count - correction)


def _with_mean(
    spread: Value, x: Value, axes: Axes = None, keepdim: bool = False, **options: object
) -> tuple[Value, Value]:
    """A variance or standard deviation of `x`, together with its mean."""
    return spread, mean(x, axes, keepdim)


def log_sum_exp(x: Value, axes: Axes, keep: bool = False) -> Value:
    """log(sum(exp(x))) along these axes, without overflow. With `keep`, they stay with a length of 1."""
    top = reduce("max", x, axes, keep=True)
    top = is_finite(top).choose(top, 0)
    result = total((x - top).apply("exp"), axes, keep)
    return result.apply("log") + top.reshape(*result.shape)


def _norm(x: Value, order: float = 2, axes: Axes = None, keep: bool = False, dtype: torch.dtype | None = None) -> Value:
    if math.isinf(order):
        return reduce("max", abs(x), axes, keep) if order > 0 else _smallest(abs(x), axes, keep)
    if order == 0:
        return total(truth(x), axes, keep)
    base = x if order == 2 else abs(x)
    return power(total(power(base, order), axes, keep), 1 / order)


def _distances(a: Value, b: Value, order: float = 2, mode: int | None = None) -> Value:
    """The distance of each row of `a` from each row of `b`, in the norm of that order."""
    return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


def _distances_backward(grad: Value, a: Value, b: Value, order: float, distances: Value) -> Value:
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    distances = distances.unsqueeze(-1)
    if math.isinf(order):
        shares = abs(gaps).apply("eq", distances)
    else:
        shares = gaps.choose(power(abs(gaps) / distances, order - 1), 0)
        if order == 0:  # a count of differences has no gradient
            shares = shares * 0
    return total(grad.unsqueeze(-1) * sign(gaps) * shares, -2)


def _search(edges: Value, x: Number, right: bool = False, side: str | None = None, out_int32: bool = False) -> Value:
    """How many of the sorted edges each value would be put after."""
    values = edges.graph.lift(x).unsqueeze(-1)
    edges = edges.unsqueeze(-2) if edges.ndim > 1 else edges
    goes_right = right or side == "right"
    is_later_edge = values < edges if goes_right else values <= edges
    return edges.shape[-1] - total(is_later_edge, -1)


def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Value, Value]:
    keys = x
    if descending:  # NaN comes first, even before infinity
        keys = x.apply("ne", x).choose(-math.inf, (-x).apply("maximum", torch.finfo(torch.float32).min))
    order = scan("argsort", keys, dim)
    return along(x.shape, dim, order).take(x), order


def _top(x: Value, k: int, axis: int = -1, largest: bool = True, in_order: bool = True) -> tuple[Value, ...]:
    return tuple(part.narrow(axis, 0, k) for part in _sort(x, axis, largest))


def _all(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return total(x.apply("eq", 0), axes, keep).apply("eq", 0)


simple_rules(
    sum=lambda x, axes=None, keep=False, dtype=None: total(cast(x, dtype), axes, keep),
    nansum=lambda x, axes=None, keep=False, dtype=None: total(x.apply("ne", x).choose(0, cast(x, dtype)), axes, keep),
    trace=lambda x: total(x.strided([min(x.shape)], [sum(x.strides)])),
    mean=lambda x, axes=None, keep=False, dtype=None: mean(x, axes, keep),
    prod=lambda x, axis=None, keep=False, dtype=None: reduce("prod", cast(x, dtype), axis, keep),
    max=_max,
    min=_min,
    amax=lambda x, axes=None, keep=False: reduce("max", x, axes, keep),
    amin=_smallest,
    aminmax=lambda x, dim=None, keepdim=False: (_smallest(x, dim, keepdim), reduce("max", x, dim, keepdim)),
    argmax=lambda x, axis=None, keep=False: reduce("argmax", x, axis, keep),
    argmin=lambda x, axis=None, keep=False: reduce("argmax", -x, axis, keep),
    any=lambda x, axes=None, keep=False: reduce("max", truth(x), axes, keep),
    all=_all,
    _is_all_true=_all,
    count_nonzero=lambda x, axes=None: total(truth(x), axes),
    var=_variance,
    std=lambda x, *args, **kwargs: _variance(x, *args, **kwargs).apply("sqrt"),
    var_mean=lambda x, *args, **kwargs: _with_mean(_variance(x, *args, **kwargs), x, *args, **kwargs),
    std_mean=lambda x, *args, **kwargs: _with_mean(_variance(x, *args, **kwargs).apply("sqrt"), x, *args, **kwargs),
    logsumexp=log_sum_exp,
    linalg_vector_norm=_norm,
    norm=lambda x, order=2, axes=None, keep=False, dtype=None: _norm(x, 2 if order is None else order, axes, keep),
    dist=lambda a, b, order=2: _norm(a - b, order),
    _cdist_forward=_distances,
    _euclidean_dist=_distances,
    _cdist_backward=_distances_backward,
    searchsorted=_search,
    bucketize=lambda x, edges, **options: _search(edges, x, **options),
    cumsum=lambda x, axis, dtype=None: scan("cumsum", cast(x, dtype), axis) if x.ndim else cast(x, dtype),
    cumprod=lambda x, axis, dtype=None: scan("cumprod", cast(x, dtype), axis) if x.ndim else cast(x, dtype),
    sort=_sort,
    topk=_top,
)
