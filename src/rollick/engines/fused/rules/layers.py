"""Normalisation layers, attention, and the unrolling of LSTM and GRU layers.

`grad` is the gradient by the result. In a normalisation, `normalised` is `(x - centre) * inverse_std`.
"""

import math
from collections.abc import Sequence

import numpy as np

from rollick.engines.fused.arrays import MULTIPLY_ADD, matmul, mean, sum_to, total
from rollick.engines.fused.graph import UntraceableError, Value
from rollick.engines.fused.ops import Op
from rollick.engines.fused.rules.activations import safe_softmax, softmax_backward
from rollick.engines.fused.rules.pointwise import reciprocal_root
from rollick.engines.fused.rules.reductions import log_sum_exp
from rollick.engines.fused.rules.registry import Call, rule, simple_rules
from rollick.kernels.recurrent import TAPE_PARTS, scratch_floats


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance along these axes, which stay with a length of 1."""
    centre = mean(x, axes, keep=True)
    return centre, mean((x - centre) * (x - centre), axes, keep=True)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    """`x * weight + bias`, where either may be missing."""
    if weight is not None and bias is not None:
        return x.apply("multiply_add", weight, bias)
    scaled = x * (1 if weight is None else weight)
    return scaled + (0 if bias is None else bias)


def _through_moments(grad: Value, normalised: Value, inverse_std: Value, axes: Sequence[int]) -> Value:
    """The gradient by `x` from that by `normalised`, where the moments are those of `x` along these axes."""
    projection = mean(grad * normalised, axes, keep=True)
    return (normalised.apply("multiply_add", -projection, grad) - mean(grad, axes, keep=True)) * inverse_std


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    centre, variance = _moments(x, range(-len(shape), 0))
    inverse_std = reciprocal_root(variance + eps)
    return _affine((x - centre) * inverse_std, weight, bias), centre, inverse_std


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    shape: Sequence[int],
    centre: Value,
    inverse_std: Value,
    weight: Value | None,
    *_: object,
) -> tuple[Value, Value, Value]:
    normalised = (x - centre) * inverse_std
    scaled = _affine(grad, weight, bias=None)
    grad_input = _through_moments(scaled, normalised, inverse_std, range(-len(shape), 0))
    return grad_input, sum_to(grad * normalised, tuple(shape)), sum_to(grad, tuple(shape))


def _by_channel(vector: Value, x: Value) -> Value:
    """A number for each channel, in the shape that broadcasts against `x` `[batch, channels, ...]`."""
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _affine_by_channel(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    """`_affine` of `[batch, channels, ...]`, with a weight and a bias for each channel."""
    if weight is not None:
        weight = _by_channel(weight, x)
    if bias is not None:
        bias = _by_channel(bias, x)
    return _affine(x, weight, bias)


def _other_than_channels(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule("native_batch_norm")
def _batch_norm(
    call: Call, x: Value, weight: Value | None, bias: Value | None, running_mean: Value | None,
    running_variance: Value | None, training: bool, momentum: float, eps: float,
) -> tuple[Value, ...]:  # fmt: skip
    """After torch's three results come the new running statistics, which the tracer stores."""
    if training or running_mean is None or running_variance is None:
        centre, variance = _moments(x, _other_than_channels(x))
    else:
        centre = _by_channel(running_mean, x)
        variance = _by_channel(running_variance, x)
    inverse_std = reciprocal_root(variance + eps)
    result = _affine_by_channel((x - centre) * inverse_std, weight, bias)
    centre = centre.reshape(-1)
    results = result, centre, inverse_std.reshape(-1)
    if not training or running_mean is None or running_variance is None:
        return results
    count = x.size // x.shape[1]
    unbiased = variance.reshape(-1) * (count / (count - 1))
    new_mean = running_mean.apply("lerp", centre, momentum)
    new_variance = running_variance.apply("lerp", unbiased, momentum)
    return *results, new_mean, new_variance


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    call: Call, grad: Value, x: Value, weight: Value | None, running_mean: Value, running_variance: Value,
    centre: Value, inverse_std: Value, training: bool, eps: float, wanted: object,
) -> tuple[Value, Value, Value]:  # fmt: skip
    if not training:
        centre = running_mean
        inverse_std = reciprocal_root(running_variance + eps)
    inverse_std = _by_channel(inverse_std, x)
    axes = _other_than_channels(x)
    normalised = (x - _by_channel(centre, x)) * inverse_std
    scaled = _affine_by_channel(grad, weight)
    grad_input = _through_moments(scaled, normalised, inverse_std, axes) if training else scaled * inverse_std
    return grad_input, total(grad * normalised, axes), total(grad, axes)


@rule("native_group_norm")
def _group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Value, Value, Value]:
    grouped = x.reshape(batch, groups, -1)
    normalised, centre, inverse_std = _layer_norm(call, grouped, grouped.shape[-1:], weight=None, bias=None, eps=eps)
    result = _affine_by_channel(normalised.reshape(*x.shape), weight, bias)
    return result, centre.select(2, 0), inverse_std.select(2, 0)


@rule("native_group_norm_backward")
def _group_norm_backward(
    call: Call, grad: Value, x: Value, centre: Value, inverse_std: Value, weight: Value | None, *sizes: object
) -> tuple[Value, Value, Value]:
    normalised = (x.reshape(*centre.shape, -1) - centre.unsqueeze(2)) * inverse_std.unsqueeze(2)
    scaled = _affine_by_channel(grad, weight).reshape(*normalised.shape)
    grad_input = _through_moments(scaled, normalised, inverse_std.unsqueeze(2), [2]).reshape(*x.shape)
    axes = _other_than_channels(x)
    return grad_input, total(grad * normalised.reshape(*x.shape), axes), total(grad, axes)


def _weight_norm(direction: Value, length: Value, axis: int = 0) -> tuple[Value, Value]:
    norm = sum_to(direction * direction, length.shape).apply("sqrt")
    return direction * (length / norm), norm


def _weight_norm_backward(grad: Value, direction: Value, length: Value, norm: Value, axis: int) -> tuple[Value, Value]:
    grad_length = sum_to(grad * direction, length.shape) / norm
    return (grad - direction * (grad_length / norm)) * (length / norm), grad_length


simple_rules(_weight_norm_interface=_weight_norm, _weight_norm_interface_backward=_weight_norm_backward)


def _by_head(a: Value, b: Value) -> Value:
    """The matrix products of `[batch, heads, ...]`."""
    if a.shape[:2] != b.shape[:2]:
        raise UntraceableError("its attention has fewer key heads than query heads")
    return matmul(a.reshape(-1, *a.shape[2:]), b.reshape(-1, *b.shape[2:])).reshape(*a.shape[:3], b.shape[3])


def _scores(query: Value, key: Value, is_causal: bool, mask: Value | None, scale: float) -> Value:
    """The scaled and masked attention logits, `[batch, heads, queries, keys]`."""
    scores = _by_head(query, key.transposed) * scale + (0 if mask is None else mask)
    if not is_causal:
        return scores
    return query.graph.constant(np.tri(scores.shape[2], scores.shape[3])).choose(scores, -math.inf)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call, query: Value, key: Value, value: Value, dropout: float = 0, is_causal: bool = False,
    attn_mask: Value | None = None, scale: float | None = None,
) -> tuple[Value, Value]:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, key, is_causal, attn_mask, scale)
    return _by_head(safe_softmax(scores, -1), value), log_sum_exp(scores, -1)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call, grad: Value, query: Value, key: Value, value: Value, out: Value, log_sum: Value, dropout: float,
    is_causal: bool, attn_mask: Value | None = None, scale: float | None = None,
) -> tuple[Value, Value, Value]:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = safe_softmax(_scores(query, key, is_causal, attn_mask, scale), -1)
    grad_scores = softmax_backward(_by_head(grad, value.transposed), weights, -1) * scale
    grad_query = _by_head(grad_scores, key)
    grad_key = _by_head(grad_scores.transposed, query)
    grad_value = _by_head(weights.transposed, grad)
    return grad_query, grad_key, grad_value


def _recurrent(name: str, widths: tuple[int, int], weight_shape: Sequence[int], *inputs: Value) -> list[Value]:
    """One of `kernels.recurrent`'s operations: two results with these widths, as long as the last input."""
    graph = inputs[0].graph
    rows = inputs[-1].size
    gates, size = weight_shape
    results = [graph.blank((rows, width)) for width in widths]
    scratch = graph.blank((scratch_floats(rows, size),))
    operands = [value.contiguous().operand() for value in (*results, scratch, *inputs)]
    cost = rows * gates * (2 * size * MULTIPLY_ADD + 0.6)
    graph.emit(Op(name, operands, [rows, size, gates], written=(0, 1, 2), cost=cost))
    return results


@rule("unroll")
def _unroll(call: Call, drive: Value, weight: Value, bias: Value, first: Value, opens: Value) -> list[Value]:
    """Rollick's own operation for a recurrent layer, from `networks.recurrent`. Returns the outputs and the tape."""
    widths = weight.shape[1], TAPE_PARTS * weight.shape[1]
    inputs = drive, weight.transposed, bias, first, opens
    return call.graph.once("unroll", inputs, lambda: _recurrent("unroll", widths, weight.shape, *inputs))


@rule("unroll_backward")
def _unroll_backward(call: Call, grad: Value, weight: Value, tape: Value, opens: Value) -> list[Value]:
    widths = call.result[0].shape[1], call.result[1].shape[1]
    return _recurrent("unroll_backward", widths, weight.shape, grad, weight, tape, opens)
