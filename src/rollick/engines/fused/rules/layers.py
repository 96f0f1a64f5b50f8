"""Matrix products, normalisation layers, attention, and the unrolling of LSTM and GRU layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollick.engines.fused.arrays import MULTIPLY_ADD, concatenate, matmul, mean, sum_to, total
from rollick.engines.fused.graph import Op, UntraceableError, Value
from rollick.engines.fused.rules.activations import safe_softmax, softmax_backward
from rollick.engines.fused.rules.pointwise import reciprocal_root
from rollick.engines.fused.rules.reductions import log_sum_exp
from rollick.engines.fused.rules.registry import Call, rule, simple_rules
from rollick.kernels.recurrent import TAPE_PARTS, room_for


def _add_product(start: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if a.ndim == 2 and start.ndim == 1 and beta == alpha == 1:
        return matmul(a, b, start)
    return matmul(a, b) * alpha + start * beta if beta else matmul(a, b) * alpha


def _add_product_with_vector(start: Value, a: Value, vector: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _add_product(start.unsqueeze(-1), a, vector.unsqueeze(1), beta, alpha).select(1, 0)


def _dot(a: Value, b: Value) -> Value:
    return matmul(a.unsqueeze(0), b.unsqueeze(1)).reshape()


def _solve_triangular(a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    """By substitution, one row of the solution after another."""
    if not left:
        return _solve_triangular(a.transposed, b.transposed, not upper, True, unitriangular).transposed
    size, rows = a.shape[-1], []
    for i in reversed(range(size)) if upper else range(size):
        row = b.narrow(-2, i, 1)
        rows.append(row if unitriangular else row / a.narrow(-2, i, 1).narrow(-1, i, 1))
        b = b - a.narrow(-1, i, 1) * rows[-1]
    shape = rows[-1].shape
    return concatenate([row.expand(shape) for row in (rows[::-1] if upper else rows)], -2)


def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    """The factor, column by column, and the order of the first leading minor that isn't positive, or else 0."""
    if check_errors:
        raise UntraceableError("it uses cholesky_ex with check_errors=True")
    rest, size = a.transposed if upper else a, a.shape[-1]
    columns, failed = [], a.graph.constant(0)
    for i in range(size):
        pivot = rest.select(-1, i).select(-1, i)
        failed = failed.choose(failed, (pivot > 0).choose(0, i + 1))
        column = rest.narrow(-1, i, 1) / pivot.apply("sqrt").unsqueeze(-1).unsqueeze(-1)
        columns.append(a.graph.constant(np.arange(size)[:, None] >= i).choose(column, 0))
        rest = rest - columns[-1] * columns[-1].transposed
    factor = concatenate(columns, -1)
    return factor.transposed if upper else factor, failed


def _trilinear(a: Value, b: Value, c: Value, *axes: Any) -> Value:
    """The sum of a product of three. `axes` lists those that each of them lacks, and then those of the sum."""
    factors = []
    for factor, lacking in zip((a, b, c), axes, strict=False):
        rank = factor.ndim + len(lacking)
        for axis in sorted(axis % rank for axis in lacking):
            factor = factor.unsqueeze(axis)
        factors.append(factor)
    product = factors[0] * factors[1] * factors[2]
    return total(product, axes[3]) if axes[3] else product


def _cross(a: Value, b: Value, dim: int = -1) -> Value:
    first, second = ([value.narrow(dim, i, 1) for i in range(3)] for value in (a, b))
    return concatenate([first[i - 2] * second[i - 1] - first[i - 1] * second[i - 2] for i in range(3)], dim)


simple_rules(
    mm=matmul,
    bmm=matmul,
    addmm=_add_product,
    baddbmm=_add_product,
    mv=lambda a, vector: matmul(a, vector.unsqueeze(1)).select(1, 0),
    addmv=_add_product_with_vector,
    dot=_dot,
    vdot=_dot,
    _trilinear=_trilinear,
    linalg_cross=_cross,
    linalg_solve_triangular=_solve_triangular,
    linalg_cholesky_ex=_cholesky,
)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    centre = mean(x, axes, keep=True)
    return centre, mean((x - centre) * (x - centre), axes, keep=True)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None and bias is not None:
        return x.apply("multiply_add", weight, bias)
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _through_moments(slope: Value, normal: Value, inverse: Value, axes: Sequence[int]) -> Value:
    """From the gradient by a standardised value, that by the value whose own moments were used."""
    along_normal = mean(slope * normal, axes, keep=True)
    return (normal.apply("multiply_add", -along_normal, slope) - mean(slope, axes, keep=True)) * inverse


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    centre, variance = _moments(x, range(-len(shape), 0))
    inverse = reciprocal_root(variance + eps)
    return _affine((x - centre) * inverse, weight, bias), centre, inverse


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    call: Call,
    slope: Value,
    x: Value,
    shape: Sequence[int],
    centre: Value,
    inverse: Value,
    weight: Value | None,
    *_: Any,
) -> tuple[Value, Value, Value]:
    normal = (x - centre) * inverse
    by_input = _through_moments(_affine(slope, weight, None), normal, inverse, range(-len(shape), 0))
    return by_input, sum_to(slope * normal, tuple(shape)), sum_to(slope, tuple(shape))


def _by_channel(vector: Value | None, x: Value) -> Any:
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def _but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule("native_batch_norm")
def _batch_norm(
    call: Call, x: Value, weight: Value | None, bias: Value | None, running_mean: Value | None,
    running_variance: Value | None, training: bool, momentum: float, eps: float,
) -> tuple[Value, ...]:  # fmt: skip
    """After torch's three results come the new running statistics, which the tracer stores."""
    centre, variance = _by_channel(running_mean, x), _by_channel(running_variance, x)
    if training:
        centre, variance = _moments(x, _but_channels(x))
    inverse = reciprocal_root(variance + eps)
    result = _affine((x - centre) * inverse, _by_channel(weight, x), _by_channel(bias, x))
    results = result, centre.reshape(-1), inverse.reshape(-1)
    if not training or running_mean is None or running_variance is None:
        return results
    count = x.size // x.shape[1]
    unbiased = variance.reshape(-1) * (count / (count - 1))
    return (
        *results,
        running_mean.apply("lerp", results[1], momentum),
        running_variance.apply("lerp", unbiased, momentum),
    )


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    call: Call, slope: Value, x: Value, weight: Value | None, running_mean: Value, running_variance: Value,
    centre: Value, inverse: Value, training: bool, eps: float, wanted: Any,
) -> tuple[Value, Value, Value]:  # fmt: skip
    if not training:
        centre, inverse = running_mean, reciprocal_root(running_variance + eps)
    inverse, axes = _by_channel(inverse, x), _but_channels(x)
    normal, scaled = (x - _by_channel(centre, x)) * inverse, _affine(slope, _by_channel(weight, x), None)
    by_input = _through_moments(scaled, normal, inverse, axes) if training else scaled * inverse
    return by_input, total(slope * normal, axes), total(slope, axes)


@rule("native_group_norm")
def _group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    n: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Value, Value, Value]:
    normal, centre, inverse = _layer_norm(call, x.reshape(n, groups, -1), [-1], None, None, eps)
    result = _affine(normal.reshape(*x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return result, centre.select(2, 0), inverse.select(2, 0)


@rule("native_group_norm_backward")
def _group_norm_backward(
    call: Call, slope: Value, x: Value, centre: Value, inverse: Value, weight: Value | None, *sizes: Any
) -> tuple[Value, Value, Value]:
    normal = (x.reshape(*centre.shape, -1) - centre.unsqueeze(2)) * inverse.unsqueeze(2)
    scaled = _affine(slope, _by_channel(weight, x), None).reshape(*normal.shape)
    by_input = _through_moments(scaled, normal, inverse.unsqueeze(2), [2]).reshape(*x.shape)
    return by_input, total(slope * normal.reshape(*x.shape), _but_channels(x)), total(slope, _but_channels(x))


def _weight_norm(direction: Value, length: Value, axis: int = 0) -> tuple[Value, Value]:
    norm = sum_to(direction * direction, length.shape).apply("sqrt")
    return direction * (length / norm), norm


def _weight_norm_backward(slope: Value, direction: Value, length: Value, norm: Value, axis: int) -> tuple[Value, Value]:
    by_length = sum_to(slope * direction, length.shape) / norm
    return (slope - direction * (by_length / norm)) * (length / norm), by_length


simple_rules(_weight_norm_interface=_weight_norm, _weight_norm_interface_backward=_weight_norm_backward)


def _by_head(a: Value, b: Value) -> Value:
    """The matrix products of `[batch, heads, ...]`."""
    if a.shape[:2] != b.shape[:2]:
        raise UntraceableError("its attention has fewer key heads than query heads")
    return matmul(a.reshape(-1, *a.shape[2:]), b.reshape(-1, *b.shape[2:])).reshape(*a.shape[:3], b.shape[3])


def _scores(query: Value, key: Value, is_causal: bool, mask: Value | None, scale: float) -> Value:
    scores = _by_head(query, key.transposed) * scale + (0 if mask is None else mask)
    if not is_causal:
        return scores
    return query.graph.constant(np.tri(scores.shape[2], scores.shape[3])).choose(scores, -math.inf)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call, query: Value, key: Value, value: Value, dropout: float = 0, is_causal: bool = False,
    attn_mask: Value | None = None, scale: float | None = None,
) -> tuple[Value, Value]:  # fmt: skip
    scores = _scores(query, key, is_causal, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale)
    return _by_head(safe_softmax(scores, -1), value), log_sum_exp(scores, -1)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call, slope: Value, query: Value, key: Value, value: Value, out: Value, log_sum: Value, dropout: float,
    is_causal: bool, attn_mask: Value | None = None, scale: float | None = None,
) -> tuple[Value, Value, Value]:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = safe_softmax(_scores(query, key, is_causal, attn_mask, scale), -1)
    by_score = softmax_backward(_by_head(slope, value.transposed), weights, -1) * scale
    return _by_head(by_score, key), _by_head(by_score.transposed, query), _by_head(weights.transposed, slope)


def _recurrent(name: str, widths: tuple[int, int], weight_shape: Sequence[int], *inputs: Value) -> list[Value]:
    """One of `kernels.recurrent`'s operations: two results with these widths, as long as the last input."""
    graph, n, (gates, size) = inputs[0].graph, inputs[-1].size, weight_shape
    results = [graph.blank((n, width)) for width in widths]
    operands = [value.contiguous().operand() for value in (*results, graph.blank((room_for(n, size),)), *inputs)]
    graph.emit(Op(name, operands, [n, size, gates], (0, 1, 2), n * gates * (2 * size * MULTIPLY_ADD + 0.6)))
    return results


@rule("unroll")
def _unroll(call: Call, drive: Value, weight: Value, bias: Value, first: Value, opens: Value) -> list[Value]:
    widths = weight.shape[1], TAPE_PARTS * weight.shape[1]
    return _recurrent("unroll", widths, weight.shape, drive, weight.transposed, bias, first, opens)


@rule("unroll_backward")
def _unroll_backward(call: Call, slope: Value, weight: Value, tape: Value, opens: Value) -> list[Value]:
    widths = call.result[0].shape[1], call.result[1].shape[1]
    return _recurrent("unroll_backward", widths, weight.shape, slope, weight, tape, opens)
