"""Every rule of the compiler against eager torch: values, gradients and second derivatives."""

import functools
import itertools
import math
import operator
import textwrap
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from compiled import Compiled, assert_agrees, assert_close, with_derivatives
from torch import distributions as dist
from torch import nn
from torch.nn import functional as F

from rollick.engines.fused import rules
from rollick.engines.fused.rules import RULES, pointwise
from rollick.kernels.instructions import BAD_INDEX, INVALID
from rollick.networks import recurrent

aten = torch.ops.aten


def normal(*shape, scale=1.0):
    return lambda: torch.randn(shape) * scale


def between(low, high, *shape):
    return lambda: torch.rand(shape) * (high - low) + low


def positive(*shape):
    return between(0.3, 3, *shape)


def whole(low, high, *shape):
    return lambda: torch.randint(low, high, shape)


def flags(*shape):
    return lambda: torch.rand(shape) < 0.5


def tied(*shape):
    return lambda: torch.randint(-2, 3, shape).float()


def distinct(size, count):
    return lambda: torch.randperm(size)[:count].clone()


class Case(NamedTuple):
    """With `is_module`, the function makes a module, whose parameters get gradients too."""

    function: Callable
    makers: tuple
    order: int
    tolerance: float
    is_module: bool


CASES: dict[str, Case] = {}


def case(name, function, *makers, order=2, tolerance=2e-5, is_module=False):
    assert name not in CASES
    CASES[name] = Case(function, makers, order, tolerance, is_module)


def cases(*makers, order=2, tolerance=2e-5, **functions):
    for name, function in functions.items():
        case(name, function, *makers, order=order, tolerance=tolerance)


def modules(*makers, order=2, tolerance=1e-4, **factories):
    for name, factory in factories.items():
        case(name, factory, *makers, order=order, tolerance=tolerance, is_module=True)


def named(space, names):
    return {name: getattr(space, name) for name in names.split()}


def on_copy(change):
    """A function that changes a copy of its first argument in place, and returns that copy."""

    def changed(x, *others):
        copy = x * 1
        change(copy, *others)
        return copy

    return changed


# Element-wise functions.

ANY_NUMBER = named(
    torch,
    "neg abs floor ceil trunc round frac sign sgn exp expm1 exp2 tanh sigmoid erf erfc sin cos atan sinh cosh asinh "
    "square deg2rad rad2deg isnan isinf isposinf isneginf isfinite logical_not nan_to_num",
)
ABOVE_ZERO = named(torch, "sqrt rsqrt reciprocal log log2 log10 log1p lgamma") | {"entr": torch.special.entr}
WITHIN_ONE = named(torch, "tan asin acos atanh erfinv")
ACTIVATIONS = named(
    F,
    "relu relu6 elu selu celu gelu silu mish softplus softsign leaky_relu rrelu hardtanh hardswish hardshrink "
    "softshrink tanhshrink logsigmoid",
) | {
    "elu_alpha": lambda x: F.elu(x, 0.3),
    "elu_scales": lambda x: aten.elu(x, 0.7, 1.3, 0.4),
    "celu_alpha": lambda x: F.celu(x, 2.5),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, 3, 4),
    "leaky_relu_slope": lambda x: F.leaky_relu(x, 0.3),
    "hardtanh_ends": lambda x: F.hardtanh(x, -0.5, 2),
    "softshrink_edge": lambda x: F.softshrink(x, 1.0),
    "threshold": lambda x: F.threshold(x, 0.5, -2),
}
PAIRS = named(torch, "add sub mul maximum minimum fmax fmin logaddexp eq ne lt le gt ge")
PAIRS |= named(torch, "logical_and logical_or logical_xor")
QUOTIENTS = named(torch, "div fmod remainder atan2 hypot")

cases(normal(5, 7, scale=2), **ANY_NUMBER)
cases(normal(9, 13, scale=3), **ACTIVATIONS)
cases(positive(5, 7), **ABOVE_ZERO, acosh=lambda x: torch.acosh(x + 1))
cases(between(-0.95, 0.95, 5, 7), **WITHIN_ONE)
cases(normal(5, 1, 7), normal(3, 1), **PAIRS)
cases(normal(5, 1, 7, scale=4), positive(3, 1), **QUOTIENTS)
case("hardsigmoid", F.hardsigmoid, normal(9, 13, scale=3), order=1)
case("digamma", torch.digamma, positive(5, 7), order=1)
case("trigamma", lambda x: torch.polygamma(1, x), positive(5, 7), order=0)
case("logit", lambda x: (x.logit(), x.logit(0.2)), between(0.05, 0.95, 5, 7))
case("round_decimals", lambda x: (x.round(decimals=2), x.round(decimals=-1)), normal(5, 7, scale=20))
case("prelu", F.prelu, normal(4, 3, 5), normal(3))
case("prelu_shared", F.prelu, normal(4, 3), normal(1))
case("glu", lambda x: (F.glu(x), F.glu(x, 0)), normal(4, 6))
case("dropout_backward", lambda x, kept: aten.native_dropout_backward(x, kept, 2.0), normal(7), flags(7))
for exponent in (-2, -1, -0.5, 0, 0.5, 1, 1.7, 2, 3, 4, 5):
    case(f"pow_{exponent}", lambda x, exponent=exponent: x**exponent, positive(5, 7))
cases(
    positive(5, 7),
    positive(7),
    pow=torch.pow,
    pow_of_number=lambda a, b: 1.5**a + (-b) ** 3,
    xlogy=lambda a, b: (torch.xlogy(a, b), torch.xlogy(2, b), torch.xlogy(a, 2), torch.special.xlog1py(a, b)),
    with_numbers=lambda a, b: (1 - a, a - 1, 2 / a, a / 3, 2 * a + 1, 3 % a.detach(), a % -0.7),
    with_alpha=lambda a, b: (a.add(b, alpha=2), a.sub(b, alpha=-3), torch.rsub(a, b, alpha=0.5)),
    addcmul=lambda a, b: (a.addcmul(b, a, value=0.3), b.addcdiv(a, b, value=-2)),
    lerp=lambda a, b: (a.lerp(b, 0.3), a.lerp(b, 0.9), a.lerp(b, a / 3)),
    clamp=lambda a, b: (a.clamp(1, 2), a.clamp(min=1), a.clamp(max=2), a.clamp(2, 1), a.clamp_min(b), a.clamp_max(b)),
    clamp_tensors=lambda a, b: (a.clamp(b - 0.5, b), a.clamp(min=b), a.clamp(max=b)),
    where=lambda a, b: (torch.where(a > b, a, b), torch.where(a > 1, 0.5, b), torch.where(b > 1, a, -1)),
    masked_fill=lambda a, b: (a.masked_fill(b > 1, -3), a.masked_fill(a > 1, b[0])),
)
cases(
    normal(5, 7, scale=4),
    normal(7),
    order=0,
    floor_divide=lambda a, b: (a // b, a // 2, a.div(b, rounding_mode="floor"), a.div(b, rounding_mode="trunc")),
    casts=lambda a, b: (a.long(), a.int().float(), a.long().bool(), (a > b).float(), (a > b).long(), a.clone()),
    sums_with_dtype=lambda a, b: (
        a.sum(1, dtype=torch.int64),
        b.mul(3).prod(dtype=torch.int64),
        a.cumsum(1, dtype=torch.int64),
        a[:, :3].cumprod(1, dtype=torch.int64),
        (a > 0).sum(1, dtype=torch.bool),
    ),
    isclose=lambda a, b: torch.isclose(a, b, atol=2),
    bucketize=lambda a, b: [torch.bucketize(a.round(), torch.arange(-3.0, 4), right=right) for right in (False, True)],
    searchsorted=lambda a, b: (
        torch.searchsorted(a.sort().values, a[:, :3].contiguous()),
        torch.searchsorted(b.sort().values, b, side="right"),
    ),
)
cases(
    whole(-9, 10, 5, 7),
    whole(1, 5, 7),
    whole_arithmetic=lambda a, b: (a + b, a * b, a - 2, a / b, a // b, a % b, a // -b, a % -b, a.fmod(b), abs(a)),
    whole_powers=lambda a, b: (a**2, a**b, b**-b),
    whole_reductions=lambda a, b: (a.sum(), a.amax(0), a.cumsum(1), b.prod(), a.count_nonzero(1)),
    whole_fillings=lambda a, b: (
        a.masked_fill(a > b, 2.5),
        F.pad(a, (1, 1), value=-1.5),
        a.scatter(1, b[None], 3.7),
        F.hardtanh(a, -2.5, 2.5),
    ),
)
cases(
    flags(5, 7),
    flags(7),
    bitwise=lambda a, b: (~a, a & b, a | b, a ^ b, a & True, a + b, a * b, a == b),
    bitwise_in_place=lambda a, b: [change(a.clone(), b) for change in (operator.iand, operator.ior, operator.ixor)],
    any_and_all=lambda a, b: (a.any(), a.all(), a.any(0), a[:2].all(0, keepdim=True), a.sum(1), a.any((0, 1))),
    flag_fillings=lambda a, b: [
        result.float()
        for result in (
            a.masked_fill(b, 2),
            F.pad(a, (1, 1), value=2),
            a.index_put((b.long(),), b, accumulate=True),
            a.scatter_add(0, a.long(), a),
        )
    ],
)

# Work in place, and writes through views.

cases(
    normal(5, 7),
    positive(5, 7),
    arithmetic_in_place=on_copy(lambda x, y: x.add_(y).mul_(2).sub_(1).div_(y).clamp_(-3, 3).addcmul_(y, y).tanh_()),
    activations_in_place=lambda x, y: [
        function(x * 1, inplace=True)
        for function in (F.relu, F.relu6, F.elu, F.selu, F.celu, F.silu, F.mish, F.leaky_relu, F.hardswish, F.rrelu)
    ],
    write_row=on_copy(lambda x, y: x[1].copy_(y[2])),
    write_column=on_copy(lambda x, y: x[:, -2].mul_(y[:, 0])),
    write_strided=on_copy(lambda x, y: x[::2, 1::3].add_(y[:3, :2])),
    write_transposed=on_copy(lambda x, y: x.T.add_(y[:, 0])),
    write_diagonal=on_copy(lambda x, y: x.diagonal(1).copy_(y[0, :5])),
    write_flat=on_copy(lambda x, y: x.view(-1)[3:20].zero_()),
    write_number=on_copy(lambda x, y: (x[0].fill_(3), x[1:, 2].fill_(y[0, 0]), operator.setitem(x, (4, 4), 7.0))),
    write_own_part=on_copy(lambda x, y: x[:2].copy_(x[3:])),
    write_twice=on_copy(lambda x, y: (x[:3].add_(y[:3]), x[2:].add_(x[:3].clone()))),
    write_into_constant=lambda x, y: torch.zeros(5, 9).index_add_(1, torch.arange(2, 9), x).add_(1),
    write_into_part_of_constant=lambda x, y: on_copy(lambda z: z[1:6, :7].copy_(x))(torch.ones(7, 8)),
    write_into_broadcast=lambda x, y: on_copy(lambda z: z[1].add_(y[0]))(x[0].expand(3, 7).clone()),
    write_into_permuted=lambda x, y: on_copy(lambda z: z[1].add_(y[:, 0]))(x.T),
    write_where_true=on_copy(lambda x, y: operator.setitem(x, y > 1, 0.5)),
    write_rows_where_true=on_copy(lambda x, y: operator.setitem(x, y[:, 0] > 1, 0.5)),
    transpose_in_place=lambda x, y: (x * 1).t_().unsqueeze_(0) + y.T,
)


def _earlier_results_stay(x):
    first = x + 1
    view, copy, same = first[1], first.clone(), first * 1
    first.add_(x)
    return first, view, copy, same, x + 1


case("earlier_results_stay", _earlier_results_stay, normal(3, 4))
cases(
    normal(5, 7),
    order=0,
    out=lambda x: (torch.add(x, 1, out=torch.empty(7, 5).T), torch.gt(x, 0, out=torch.empty(5, 7))),
    out_pair=lambda x: torch.max(x, 1, out=(torch.empty(5), torch.empty(5, dtype=torch.int64))),
    write_with_cast=lambda x: (torch.zeros(5, 7, dtype=torch.int64).copy_(3 * x), x.long().fill_(2.5)),
    lift_fresh_copy=aten.lift_fresh_copy,
)

# Reductions.

for name in ("sum", "mean", "amax", "amin", "var", "std", "var_mean", "std_mean", "logsumexp", "nansum"):
    case(
        name,
        lambda x, name=name: [
            getattr(torch, name)(x, axes, keepdim=keep)
            for axes, keep in ((0, False), (1, True), (-1, False), ((0, 2), True), ((2, 1), False), ((0, 1, 2), False))
        ],
        normal(3, 5, 19),
        tolerance=5e-5,
    )
for name in ("max", "min", "argmax", "argmin"):
    case(
        name,
        lambda x, name=name: [getattr(x, name)(), getattr(x, name)(0), getattr(x.mT, name)(1, True)],
        tied(3, 5, 7),
    )
for name in ("softmax", "log_softmax", "cumsum", "cumprod", "prod"):
    case(name, lambda x, name=name: [getattr(x, name)(axis) for axis in (0, 1, -1)], normal(3, 5, 7))
for norm in (0, 1, 2, 3, 0.5, -1, math.inf, -math.inf):
    case(f"norm_{norm}", lambda x, p=norm: (x.norm(p), x.norm(p, 1), x.norm(p, (0, 2), True)), between(-3, -1, 3, 5, 7))
for norm in (1, 2, 3, math.inf):
    case(f"cdist_{norm}", lambda a, b, p=norm: torch.cdist(a, b, p), normal(2, 4, 3), normal(5, 3), order=1)
case("cdist_by_product", torch.cdist, normal(30, 6), normal(27, 6), order=1, tolerance=1e-4)
case("aminmax", lambda x: (x.aminmax(), x.aminmax(dim=1, keepdim=True)), normal(3, 5), order=0)
case("prod_with_zeros", lambda x: (x.prod(1), x.cumprod(1), x[0].prod()), tied(6, 4))
case("stable_sort", lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)), tied(6, 9))
case("long_sums", lambda x: (x.sum(), x.mean(0), x.sum(1), x.var(0)), normal(700, 301), order=1, tolerance=1e-4)
cases(
    normal(5, 7),
    normal(5, 7),
    corrections=lambda x, y: (x.var(), x.std(0, correction=0), x.var(1, unbiased=False), x.var(1, correction=2.5)),
    sort=lambda x, y: (x.sort(), x.sort(0, descending=True), x.argsort(0)),
    topk=lambda x, y: (x.topk(3), x.topk(2, 0, largest=False)),
    trace=lambda x, y: (x.trace(), x.T.trace()),
    normalize=lambda x, y: (F.normalize(x), F.cosine_similarity(x, y)),
    distances=lambda x, y: (F.pairwise_distance(x, y), x.dist(y), x.dist(y, 3)),
    softmin=lambda x, y: F.softmin(x, 1),
)

# Losses.

for reduction in ("none", "mean", "sum"):
    for name, loss in {
        **named(F, "mse_loss l1_loss smooth_l1_loss huber_loss"),
        "smooth_l1_beta": functools.partial(F.smooth_l1_loss, beta=0.4),
        "huber_delta": functools.partial(F.huber_loss, delta=1.7),
    }.items():
        case(f"{name}_{reduction}", functools.partial(loss, reduction=reduction), normal(5, 7), normal(5, 7))
    case(
        f"binary_cross_entropy_{reduction}",
        lambda p, target, reduction=reduction: [
            F.binary_cross_entropy(p, target.detach(), weight, reduction=reduction) for weight in (None, p[0].detach())
        ],
        *[between(0.05, 0.95, 5, 7)] * 2,
    )
    case(
        f"binary_cross_entropy_with_logits_{reduction}",
        lambda x, target, reduction=reduction: [
            F.binary_cross_entropy_with_logits(x, target, weight, reduction=reduction, pos_weight=weight)
            for weight in (None, target[0].detach())
        ],
        normal(5, 7, scale=4),
        between(0, 1, 5, 7),
    )
    case(
        f"cross_entropy_{reduction}",
        lambda x, target, weight, reduction=reduction: [
            F.cross_entropy(*inputs, reduction=reduction, **options)
            for inputs in ((x, target), (x[..., 0], target[:, 0]), (x[0, :, 0], target[0, 0] * 0))
            for options in ({}, {"weight": weight.detach(), "ignore_index": 2, "label_smoothing": 0.0})
        ],
        normal(9, 4, 3),
        whole(0, 4, 9, 3),
        positive(4),
    )
case("smoothed_labels", functools.partial(F.cross_entropy, label_smoothing=0.1), normal(9, 4), whole(0, 4, 9))
cases(
    normal(5, 7),
    normal(5, 7),
    soft_targets=lambda x, y: F.cross_entropy(x, y.softmax(1)),
    kl_div=lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    gaussian_nll=lambda x, y: F.gaussian_nll_loss(x, y, (x * y).exp()),
    triplet=lambda x, y: F.triplet_margin_loss(x, y, y.flip(0) + 0.1),
)

# Joining, rearranging and indexing.

cases(
    normal(3, 4, 5),
    normal(3, 4, 5),
    cat=lambda a, b: (torch.cat([a, b]), torch.cat([a, b[:, :1], a], 1), torch.cat([a[..., :0], b], -1)),
    stack=lambda a, b: [torch.stack([a, b, a], axis) for axis in (0, 2, -1)],
    split=lambda a, b: (a.split(2, 2), b.chunk(2, 1), a.unbind(1), b.split([1, 4], -1), a.tensor_split(3, 2)),
    slices=lambda a, b: (a[1], a[:, -1], a[..., 1:4], a[::2, -3:, ::3], a[:, 7:], a[None, ..., :-1] * b[..., 1:]),
    reshapes=lambda a, b: (a.mT.reshape(6, 10) * 2, a.flatten(1) * 2, (a * b).permute(2, 0, 1).flatten()),
    expand=lambda a, b: (a[:, :1].expand(2, 3, 4, 5) * 2, a[0, 0, 0].expand(4, 4).sum(0)),
    pad=lambda a, b: (F.pad(a, (1, 2)), F.pad(a, (-1, 2, 3, -2), value=1.5), F.pad(a, (0, 0, 0, 0, 1, 0))),
    pad_1d=lambda a, b: [F.pad(a, (2, 3), mode) for mode in ("reflect", "replicate", "circular")],
    pad_2d=lambda a, b: [F.pad(a, (2, 3, 0, 1), mode) for mode in ("reflect", "replicate", "circular")],
    repeat=lambda a, b: (a.repeat(2, 1, 3), a.repeat(2, 1, 1, 2), a.repeat_interleave(2, 1), a.tile(2)),
    flip=lambda a, b: (a.flip(0), a.flip(1, -1), a.rot90(1, (1, 2)), a.rot90(2)),
    roll=lambda a, b: (a.roll(7), a.roll(-1, 1), a.roll((1, 2), (0, -1))),
    triangles=lambda a, b: (a.tril(), a.triu(1), a.tril(-2)),
    diagonals=lambda a, b: (a.diagonal(1, 1, 2), a.diagonal(-1, 2, 0), a.diag_embed(), a.diag_embed(-1, 0, 2)),
    diag=lambda a, b: (a[0].diag(), a[0, 0].diag(1)),
    unfold=lambda a, b: (a.unfold(2, 3, 1), a.unfold(-2, 2, 2)),
    upsample=lambda a, b: [
        F.interpolate(x, **options) for x in (a, b[None]) for options in ({"scale_factor": 2}, {"size": 7})
    ],
    shuffles=lambda a, b: (F.pixel_shuffle(a.movedim(1, 0), 2), F.channel_shuffle(b, 2)),
    unshuffle=lambda a, b: F.pixel_unshuffle(a[..., :4], 2),
    constant_masks=lambda a, b: (a[torch.tensor([True, False, True])], a[:, torch.ones(4, 5).tril() > 0]),
)
case("six_axes", lambda x: (x.permute(5, 3, 1, 4, 2, 0).flatten() * 2, x.sum((0, 2, 4))), normal(2, 3, 4, 2, 3, 2))
cases(
    normal(4, 5, 6),
    whole(0, 4, 3, 2, 5),
    gather=lambda x, i: [x.gather(axis, i) for axis in (0, 1, -1)],
    take_along_dim=lambda x, i: (x.take_along_dim(i[:1, :, :1], 1), x.take(i - 2)),
    scatter_number=lambda x, i: [x.scatter(axis, i, 2.5) for axis in (0, 1, -1)],
    scatter_add=lambda x, i: [x.scatter_add(axis, i, x[:3, :2, :5] * 2) for axis in (0, 1, -1)],
    index_select=lambda x, i: [x.index_select(axis, i[0, 0]) for axis in (0, 1, -1)],
    index_add=lambda x, i: x.index_add(1, i[0, 0], x.sin(), alpha=2),
    index_fill=lambda x, i: (x.index_fill(1, i[0, 0] - 2, 3.0), x.index_fill(-1, i[0, 0, :1], x[0, 0, 0].detach())),
    index=lambda x, i: (x[i], x[:, i - 2], x[..., i[0]], x[[0, 2]]),
    index_pairs=lambda x, i: (x[i, i[0]], x[:, i[0], i[1]], x[i[0], :, i[1, :1]], x[torch.arange(3), i[:, 0, 0], 1:]),
    index_put_adding=lambda x, i: x.index_put((i[0, 0], i[1, 0] - 2), x[0], accumulate=True),
    index_put_impl=on_copy(lambda x, i: aten._index_put_impl_(x, [i[0, 0]], x[0].clone(), True)),
    one_hot=lambda x, i: F.one_hot(i, 6) * x[0, 0],
    embedding=lambda x, i: (F.embedding(i, x[0]), F.embedding(i, x[1], padding_idx=2)),
)
cases(
    normal(4, 5, 6),
    distinct(4, 3),
    scatter=lambda x, i: x.scatter(2, i.expand(4, 5, 3), x[..., :3].sin()),
    index_copy=lambda x, i: x.index_copy(1, i, x[:, :3].sin()),
    set_rows=lambda x, i: on_copy(lambda y: operator.setitem(y, i, x[0].sin()))(x),
    set_apart=lambda x, i: on_copy(lambda y: operator.setitem(y, (i, slice(None), i), x[0, :3, :5].sin()))(x),
    set_middle=lambda x, i: on_copy(lambda y: operator.setitem(y, (slice(None), i), 2.0))(x),
)

# Products and layers.

for m, k, n in ((1, 1, 1), (1, 33, 70), (37, 5, 3), (5, 40, 2), (37, 67, 131), (9, 300, 17), (64, 1, 9)):
    case(
        f"linear_{m}_{k}_{n}",
        lambda x, weight, bias: (F.linear(x, weight, bias), x.T.contiguous().T @ weight.T.contiguous()),
        normal(m, k),
        normal(n, k),
        normal(n),
        tolerance=5e-5,
    )
cases(
    normal(3, 5, 7),
    normal(3, 7, 5),
    bmm=lambda a, b: (a @ b, b.mT @ a.mT, a[:1] @ b, a @ b[0], a[:, ::2, ::2] @ b[:, ::2, ::3]),
    addmm=lambda a, b: (a[0, :, :5].addmm(a[0], b[0], beta=0.5, alpha=2), a[0, 0, :1].addmm(a[0], b[0])),
    baddbmm=lambda a, b: (a[..., :5].baddbmm(a, b, beta=0.5, alpha=2), a[0, 0, :5].baddbmm(a, b, beta=0)),
    vectors=lambda a, b: (a[0] @ b[0, :, 0], a[0, 0] @ b[0], a[0, 0] @ b[0, :, 0], a[0, 0].vdot(a[1, 0])),
    addmv=lambda a, b: (
        b[0, 0].addmv(a[0], a[1, 0], beta=2, alpha=3),
        (b[0, 0].detach() / 0).addmv(a[0], a[1, 0], beta=0),
    ),
    einsum=lambda a, b: (torch.einsum("bij,bjk->ik", a, b), torch.outer(a[0, 0], b[0, 0])),
    cross=lambda a, b: torch.linalg.cross(a, b.mT, dim=0),
)
for upper, left, unit in itertools.product((False, True), repeat=3):
    case(
        f"solve_triangular_{upper}_{left}_{unit}",
        lambda a, b, upper=upper, left=left, unit=unit: torch.linalg.solve_triangular(
            a + 3 * torch.eye(3), b, upper=upper, left=left, unitriangular=unit
        ),
        between(-1, 1, 3, 3),
        normal(2, 3, 3),
    )
case(
    "cholesky",
    lambda a: [torch.linalg.cholesky(a @ a.mT + torch.eye(4), upper=upper) for upper in (False, True)],
    normal(2, 4, 4),
    tolerance=1e-4,
)
modules(normal(5, 3), normal(5, 4), bilinear=lambda: nn.Bilinear(3, 4, 2))
modules(
    normal(5, 6, 7),
    layer_norm=lambda: nn.LayerNorm(7),
    layer_norm_two_axes=lambda: nn.LayerNorm((6, 7), bias=False),
    layer_norm_plain=lambda: nn.LayerNorm(7, elementwise_affine=False),
    rms_norm=lambda: nn.RMSNorm(7),
    batch_norm=lambda: nn.BatchNorm1d(6),
    batch_norm_plain=lambda: nn.BatchNorm1d(6, affine=False, track_running_stats=False),
    batch_norm_eval=lambda: nn.BatchNorm1d(6).eval(),
    group_norm=lambda: nn.GroupNorm(2, 6),
    group_norm_plain=lambda: nn.GroupNorm(6, 6, affine=False),
    instance_norm=lambda: nn.InstanceNorm1d(6, affine=True),
    weight_norm=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(7, 3)),
    weight_norm_last_axis=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(7, 3), dim=1),
    spectral_norm_eval=lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(7, 3)).eval(),
)
modules(
    normal(3, 4, 3),
    lstm=lambda: nn.LSTM(3, 5),
    lstm_deep=lambda: nn.LSTM(3, 2, 2, bias=False, batch_first=True, bidirectional=True),
    gru=lambda: nn.GRU(3, 5),
    gru_deep=lambda: nn.GRU(3, 2, 2, batch_first=True, bidirectional=True),
    rnn=lambda: nn.RNN(3, 5, nonlinearity="relu"),
    order=1,
)
modules(normal(4, 3), lstm_cell=lambda: nn.LSTMCell(3, 5), gru_cell=lambda: nn.GRUCell(3, 5))
modules(normal(4, 3), lstm_unbatched=lambda: nn.LSTM(3, 5), order=1)
for kind, gates in (("lstm", 4), ("gru", 3)):
    case(
        f"unroll_{kind}",
        lambda drive, weight, bias, first: recurrent._Unrolled.apply(
            drive, weight, bias, first.detach(), torch.tensor([1.0, 0, 0, 1, 0, 0, 0])
        ),
        normal(7, gates * 5),
        normal(gates * 5, 5, scale=0.5),
        normal(gates * 5),
        normal(7, (gates - 2) * 5),
        order=1,
    )


class Calling(nn.Module):
    """A module that is called in a way of the test's own."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner = inner
        self.call = call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def _padding(mask):
    """A mask of keys that leaves each row its first."""
    return mask & (torch.arange(mask.shape[-1]) > 0)


def _encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True, **options)


modules(
    normal(3, 5, 8),
    flags(3, 5),
    order=1,
    multihead=lambda: Calling(nn.MultiheadAttention(8, 2), lambda inner, x, mask: inner(x, x, x)),
    multihead_masked=lambda: Calling(
        nn.MultiheadAttention(8, 4, batch_first=True),
        lambda inner, x, mask: [
            inner(x[:, :2], x, x.sin(), _padding(mask), need_weights=weights) for weights in (False, True)
        ],
    ),
    encoder=lambda: Calling(_encoder(), lambda inner, x, mask: inner(x, src_key_padding_mask=_padding(mask))),
    encoder_causal=lambda: Calling(
        _encoder(activation="gelu", norm_first=True),
        lambda inner, x, mask: inner(x, nn.Transformer.generate_square_subsequent_mask(5), is_causal=True),
    ),
    encoder_acting=lambda: Calling(_encoder().eval(), lambda inner, x, mask: torch.no_grad()(inner)(x)),
    lstm_with_state=lambda: Calling(nn.LSTM(8, 8), lambda inner, x, mask: inner(x, (x[:1].sin(), x[1:2].cos()))),
)
attend = F.scaled_dot_product_attention
cases(
    normal(2, 3, 4, 5),
    normal(2, 3, 6, 5),
    flags(4, 6),
    order=1,
    attention=lambda q, k, mask: (attend(q, k, k.sin()), attend(q, k, k, scale=0.7)),
    attention_causal=lambda q, k, mask: (attend(q, k, k, is_causal=True), attend(k, q, q, is_causal=True)),
    attention_masked=lambda q, k, mask: (attend(q, k, k, mask), attend(q, k, k, mask.float())),
    attention_to_nothing=lambda q, k, mask: attend(q, k, k, mask & (torch.arange(4) > 0)[:, None]),
)
case("attention_written_out", attend, normal(3, 4, 5), normal(3, 6, 5), normal(3, 6, 2), flags(4, 6))

for index, options in enumerate(
    [
        {"kernel_size": 3},
        {"kernel_size": 1, "bias": False},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": 2, "stride": 3, "padding": 2, "dilation": 2},
        {"kernel_size": 3, "groups": 2, "padding": 1},
    ]
):
    for layer, shape in (
        (nn.Conv1d, [11]),
        (nn.Conv2d, [7, 6]),
        (nn.ConvTranspose1d, [5]),
        (nn.ConvTranspose2d, [4, 3]),
    ):
        modules(normal(3, 4, *shape), **{f"{layer.__name__}_{index}": functools.partial(layer, 4, 6, **options)})
modules(
    normal(3, 4, 7, 6),
    conv_uneven=lambda: nn.Conv2d(4, 5, (3, 2), (2, 1), (0, 1), (1, 2)),
    conv_same=lambda: nn.Conv2d(4, 5, 3, padding="same", padding_mode="reflect"),
    conv_depthwise=lambda: nn.Conv2d(4, 8, 3, groups=4),
    conv_output_padding=lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    conv_3d=lambda: nn.Conv3d(3, 2, 2),
    conv_channels_last=lambda: Calling(nn.Conv2d(6, 5, 2), lambda inner, x: inner(x.permute(0, 3, 1, 2))),
    batch_norm_2d=lambda: nn.BatchNorm2d(4),
)
cases(
    normal(2, 3, 7, 9),
    max_pool=lambda x: (F.max_pool2d(x, 2), F.max_pool2d(x, (3, 2), 2, 1, ceil_mode=True, return_indices=True)),
    max_pool_dilated=lambda x: (F.max_pool2d(x, 2, 1, dilation=2), F.max_pool2d(x[0].relu(), 3, 1)),
    avg_pool=lambda x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x[0], (2, 3), divisor_override=2)),
    avg_pool_edges=lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    adaptive_pool=lambda x: (
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, 4),
    ),
    pool_1d=lambda x: [
        pool(x[0], 3) for pool in (F.max_pool1d, F.avg_pool1d, F.adaptive_avg_pool1d, F.adaptive_max_pool1d)
    ],
)

# Distributions, each made from two tensors of any numbers.


def _lower(a, b):
    return (a.unsqueeze(-1) * b.unsqueeze(-2)).tril(-1) / 2 + b.sigmoid().add(0.5).diag_embed()


def _squashed(a, b):
    return dist.TransformedDistribution(dist.Normal(a, b.exp()), [dist.TanhTransform(), dist.AffineTransform(0, 2)])


DISTRIBUTIONS = {
    "Normal": (lambda a, b: dist.Normal(a, b.exp()), normal(5, 3)),
    "Independent": (lambda a, b: dist.Independent(dist.Normal(a, b[0].exp()), 1), normal(5, 3)),
    "LogNormal": (lambda a, b: dist.LogNormal(a, b.exp()), positive(5, 3)),
    "Laplace": (lambda a, b: dist.Laplace(a, b.exp()), normal(5, 3)),
    "Cauchy": (lambda a, b: dist.Cauchy(a, b.exp()), normal(5, 3)),
    "Gumbel": (lambda a, b: dist.Gumbel(a, b.exp()), normal(5, 3)),
    "Exponential": (lambda a, b: dist.Exponential(a.exp()), positive(5, 3)),
    "Uniform": (lambda a, b: dist.Uniform(-a.exp(), b.exp() + 1), between(0, 1, 5, 3)),
    "Gamma": (lambda a, b: dist.Gamma(a.exp(), b.exp()), positive(5, 3)),
    "Beta": (lambda a, b: dist.Beta(a.exp(), b.exp()), between(0.1, 0.9, 5, 3)),
    "Dirichlet": (lambda a, b: dist.Dirichlet(a.exp()), lambda: torch.randn(5, 3).softmax(1)),
    "Categorical": (lambda a, b: dist.Categorical(logits=a), whole(0, 3, 5)),
    "Categorical_probs": (lambda a, b: dist.Categorical(a.exp()), whole(0, 3, 2, 5)),
    "OneHotCategorical": (lambda a, b: dist.OneHotCategorical(logits=a), lambda: F.one_hot(torch.randint(3, [5]), 3)),
    "Bernoulli": (lambda a, b: dist.Bernoulli(logits=a), whole(0, 2, 5, 3)),
    "Bernoulli_probs": (lambda a, b: dist.Bernoulli(a.sigmoid()), whole(0, 2, 5, 3)),
    "MultivariateNormal": (lambda a, b: dist.MultivariateNormal(a, scale_tril=_lower(a, b)), normal(5, 3)),
    "covariance": (lambda a, b: dist.MultivariateNormal(a, _lower(a, b) @ _lower(a, b).mT), normal(5, 3)),
    "precision": (lambda a, b: dist.MultivariateNormal(a, None, _lower(a, b) @ _lower(a, b).mT), normal(5, 3)),
}


def _measures(make, a, b, value):
    p, q = make(a, b), make(b, a)
    return (
        p.log_prob(value if isinstance(p, dist.Categorical) else value.float()),
        p.entropy(),
        dist.kl_divergence(p, q),
    )


for name, (make, values) in DISTRIBUTIONS.items():
    case(name, functools.partial(_measures, make), *[normal(5, 3, scale=0.6)] * 2, values, order=1, tolerance=1e-4)
cases(
    normal(5, 3),
    normal(5, 3, scale=0.5),
    between(0.05, 0.95, 5, 3),
    tolerance=1e-4,
    squashed_normal=lambda a, b, x: _squashed(a, b).log_prob(x),
    normal_quantiles=lambda a, b, x: (dist.Normal(a, b.exp()).cdf(x), dist.Normal(a, b.exp()).icdf(x)),
    mixture=lambda a, b, x: dist.MixtureSameFamily(dist.Categorical(x), dist.Normal(a, b.exp())).log_prob(x[:, 0]),
    fisher_of_categorical=lambda a, b, x: dist.kl_divergence(dist.Categorical(logits=a), dist.Categorical(x)),
    fisher_of_normal=lambda a, b, x: dist.kl_divergence(dist.Normal(a, b.exp()), dist.Normal(b, x)),
)


@functools.cache
def rules_of_checked(name):
    """Check a case, and return the names of the rules that it used."""
    function, makers, order, tolerance, is_module = CASES[name]
    used, parameters = set(), []

    def noting(rule_name, rule, *args, **kwargs):
        used.add(rule_name)
        return rule(*args, **kwargs)

    if is_module:
        torch.manual_seed(1)
        function = function()
        parameters = list(function.parameters())
        for tensor in function.state_dict().values():  # ones and zeros would hide a missing factor or term
            if tensor.is_floating_point():
                tensor += 0.2 * torch.rand(tensor.shape)
    with mock.patch.dict(RULES, {key: functools.partial(noting, key, rule) for key, rule in RULES.items()}):
        assert_agrees(function, *makers, order=order, parameters=parameters, tolerance=tolerance)
    return used


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    rules_of_checked(name)


def test_the_cases_reach_every_rule():
    assert set(RULES) - set().union(*map(rules_of_checked, CASES)) == set()


def test_the_example_of_a_new_rule_works():
    start, end = rules.__doc__.index("def _sinc"), rules.__doc__.index("It is built from")
    example = textwrap.dedent(rules.__doc__[rules.__doc__.rindex("\n", 0, start) : end])
    with mock.patch.dict(RULES):
        exec(example, vars(pointwise).copy())
        assert_agrees(torch.sinc, normal(3, 4))


LAYOUTS = {
    "permuted": (lambda x: x.permute(2, 0, 1), (4, 19, 3)),
    "sliced": (lambda x: x[1:, ::2, 2:-1], (4, 7, 22)),
    "expanded": (lambda x: x.expand(3, 4, 19), (3, 1, 19)),
    "one_number": (lambda x: x.expand(3, 4, 19), ()),
    "overlapping": (lambda x: x.unfold(1, 19, 2), (3, 25)),
    "unit_axes": (lambda x: x, (1, 5, 1)),
    "one_element": (lambda x: x, (1, 1, 1)),
}
ON_ANY_LAYOUT = {
    "arithmetic": lambda x: (x.tanh() * x[:1] + x.mT.contiguous().mT, torch.where(x > 0, x, x[..., :1]), x.sin()),
    "reductions": lambda x: [(x.sum(axis), x.amax(axis), x.argmax(axis)) for axis in (0, 1, 2)] + [x.argmax()],
    "softmax": lambda x: (x.softmax(0), x.log_softmax(1), x.logsumexp(2), x.cumsum(1)),
    "products": lambda x: (x @ x.mT, x.mT @ x, x[0] @ x[-1].T, x[:, 0].T @ x[:, -1], x[0] @ x[0, 0]),
    "copies": lambda x: (torch.cat([x, x], 1), x.flatten(), x.repeat(1, 2, 1), F.pad(x, (1, 0)), x.flip(1)),
    "indexing": lambda x: (x[torch.tensor([0, -1])], x.gather(2, x.argmin(2, keepdim=True))),
    "writes": on_copy(lambda x: x[:, -1].mul_(3)),
    "convolution": lambda x: (F.conv1d(x, x[..., :2]), F.max_pool1d(x, 2, padding=1), F.avg_pool1d(x, 2, padding=1)),
}


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ON_ANY_LAYOUT)
def test_strides(name, layout, is_computed):
    view, shape = LAYOUTS[layout]
    function = ON_ANY_LAYOUT[name]
    assert_agrees(lambda x: function(view(x * 2 if is_computed else x)), normal(*shape), order=1, tolerance=5e-5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_axes(shape):
    def function(empty, x):
        sums = empty.sum(), empty.sum(0), empty.mean(1), empty.prod(0), empty.logsumexp(1), empty.tanh()
        joined = torch.cat([empty.reshape(0, 3), x]), x[:0].sum() + x, x[torch.zeros(0, dtype=torch.int64)]
        return sums, joined, empty @ empty.T, F.linear(x[:, :0], x[:, :0], x[0]), (empty > 0).all(1), (empty > 0).any(0)

    assert_agrees(function, normal(*shape), normal(3, 3), order=1)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, 129])
def test_sizes_around_those_of_vectors(size):
    def function(x, weight):
        return F.layer_norm(x @ weight, [size]).exp().sum(0), x.T.contiguous(), x.sum(1), (x @ weight.T).amax(1)

    assert_agrees(function, normal(size + 2, size), normal(size, size), order=1, tolerance=2e-3 if size < 3 else 1e-4)


SPECIAL = torch.tensor(
    [math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5, -0.5, 3, -3, 6, 1e-20, 60, -60, 1e30, -1e30]
)


def assert_same_on_special(function, *inputs, order=0):
    extended = with_derivatives(lambda: function(*inputs), inputs, order)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # on some processors its gelu(inf) is NaN
        by_torch = extended()
    for found, expected in zip(Compiled(extended).run(), by_torch, strict=True):
        np.testing.assert_allclose(found, expected.detach().float(), rtol=2e-5, atol=1e-6)


UNARY = ANY_NUMBER | ABOVE_ZERO | WITHIN_ONE | ACTIVATIONS | named(torch, "acosh logit digamma")


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_nan_and_infinities(name):
    assert_same_on_special(UNARY[name], SPECIAL + 0 if name == "digamma" else SPECIAL)  # it takes -0 for 0


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_at_kinks_and_far_out(name):
    assert_same_on_special(ACTIVATIONS[name], SPECIAL[3:-2].clone().requires_grad_(), order=1)


@pytest.mark.parametrize("name", [*PAIRS, *QUOTIENTS, "pow", "xlogy", "floor_divide"])
def test_pairs_with_nan_and_infinities(name):
    values = SPECIAL[:12]
    assert_same_on_special(getattr(torch, name), values[:, None], values)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "max", "min", "argmax", "argmin", "logsumexp", "softmax", "log_softmax", "cumsum", "nansum"]
)
def test_reductions_of_nan_and_infinities(name):
    rows = torch.cartesian_prod(*[torch.tensor([math.nan, math.inf, -math.inf, 1, 0])] * 3)
    assert_same_on_special(lambda x: (getattr(x, name)(1), getattr(x.T.contiguous(), name)(0)), rows)


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_nan_and_infinities(descending):
    rows = torch.cartesian_prod(*[torch.tensor([math.nan, math.inf, -math.inf, 1])] * 3)
    assert_same_on_special(lambda x: x.sort(descending=descending, stable=True), rows)


def test_masked_logits_have_finite_gradients():
    def function(logits, mask):
        choice = dist.Categorical(logits=logits.masked_fill(_padding(mask), -math.inf))
        return choice.entropy(), choice.log_prob(torch.zeros(6, dtype=torch.int64))

    assert_agrees(function, normal(6, 5), flags(6, 5), order=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.pad(x[0], (1, 1), "replicate"),
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: F.interpolate(x, scale_factor=2),
    ],
    ids=["max_pool", "pad", "pad_2d", "upsample"],
)
def test_an_infinite_pixel_reaches_only_its_own_windows(function):
    image = torch.ones(1, 1, 4, 4)
    image[0, 0, 0, 0] = -math.inf
    assert_same_on_special(function, image)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4, momentum=0.3),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)),
    ],
    ids=["batch_norm", "instance_norm", "spectral_norm"],
)
def test_buffers_move_as_in_torch(make):
    layers = []
    for _ in range(2):
        torch.manual_seed(0)
        layers.append(make())
    x = torch.randn(6, 4, 5)
    compiled = Compiled(lambda: (layers[0](x), layers[0](x * 2)))
    for _ in range(3):
        x.normal_(1, 2)
        for found, expected in zip(compiled.run(), (layers[1](x), layers[1](x * 2)), strict=True):
            assert_close(found, expected)
    for found, expected in zip(layers[0].buffers(), layers[1].buffers(), strict=True):
        assert_close(found.numpy(), expected)


INDEXED = {
    "index": (lambda x, i: x[i], [4, -5]),
    "index_of_pair": (lambda x, i: x[i * 0, i], [4, -5]),
    "gather": (lambda x, i: x.gather(1, i[None]), [4, -1]),
    "index_select": (lambda x, i: x.index_select(1, i), [4, -1]),
    "embedding": (lambda x, i: F.embedding(i, x), [4, -1, 2**40]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.0), [4, -1]),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), [4, -5]),
    "one_hot": (lambda x, i: F.one_hot(i, 4), [4, -1]),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:2], i), [4, -1]),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_ends_the_program(name):
    function, bad_values = INDEXED[name]
    x, index = torch.ones(4, 4), torch.tensor([1, 3])
    compiled = Compiled(lambda: function(x, index))
    for bad in bad_values:
        index[0] = bad
        with pytest.raises((IndexError, RuntimeError)):
            function(x, index)
        assert compiled.status() == BAD_INDEX


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dist.Normal(x, x).entropy(),
        lambda x: dist.Exponential(x.abs()).log_prob(x),
        lambda x: dist.MultivariateNormal(x, x.diag()).entropy(),
        lambda x: torch.linalg.cholesky(x.diag()),
        lambda x: F.gaussian_nll_loss(x, x, x),
        lambda x: torch.multinomial(x, 1),
    ],
    ids=["scale", "support", "covariance", "cholesky", "variance", "weights"],
)
def test_an_invalid_argument_ends_the_program(function):
    x = torch.ones(3)
    compiled = Compiled(lambda: function(x))
    compiled.run()
    x[1] = -1
    with pytest.raises((ValueError, RuntimeError)):
        function(x)
    assert compiled.status() == INVALID
